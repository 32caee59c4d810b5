"""The server's processes: starts templates and workers, watches them, and replaces those that die or hang."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from shmfeed import interpreter
from shmfeed.batching.progress import RECORD, call_in
from shmfeed.errors import ForkError, ServerError
from shmfeed.linux import memory, processes
from shmfeed.plan.summary import Plan
from shmfeed.plan.tasks import CloseRun, Done, NeedRoom, Task
from shmfeed.processes import control
from shmfeed.processes.control import BOX_SIZE, DUMP_OFFSET, Born, Examine, Fork, Ready, Reaped, Settings, Stuck
from shmfeed.server.dispatcher import NO_CALL
from shmfeed.server.link import Link, Poller
from shmfeed.server.scheduler import Scheduler

# Deaths in a row before a process is ready, after which it is not bad luck.
MAX_FAILED_BOOTS = 12
MAX_IDLE_DEATHS = 200
MIN_BOOT_SECONDS = 10
# A process that has been silent for this long is looked at. One that is stopped or deadlocked is not waited for.
SILENT_SECONDS = 0.25
STOPPED_SECONDS = 1.0
FINISH_SECONDS, EXIT_SECONDS = 1.5, 2


@dataclass(eq=False)
class Process:
    epoch: int
    #: None for a template or the origin.
    slot: int | None
    parent: "Process | None"
    box: int
    link: Link = None  # type: ignore[assignment]
    pid: int = 0
    ready: bool = False
    #: The tasks that it has not answered, and since when it has shown no progress on them or on starting up.
    tasks: int = 0
    since: float | None = None
    progress: bytes = b""
    #: Whether it has been asked for its stack, before being killed.
    condemned: bool = False


class Crew:
    def __init__(self, poller: Poller, settings: Settings, on_plan: Callable[[Plan], tuple[Scheduler, int]]) -> None:
        """`on_plan` returns the scheduler, and the arena's descriptor."""
        self._poller, self._settings, self._on_plan = poller, settings, on_plan
        self.templates: dict[int, Process] = {}
        self.workers: dict[int, Process] = {}
        self.origin: Process | None = None
        self._scheduler: Scheduler | None = None
        self._interpreters: list[subprocess.Popen[bytes]] = []
        self._exits: dict[int, int] = {}
        self._failed_boots, self._idle_deaths, self._boot_seconds = 0, 0, 0.0
        # The kernel kills every template and worker when our end of this pipe closes.
        self._tether, self._our_end = os.pipe()
        processes.adopt_orphans()
        if settings.origin is not None:
            self.origin = self._watch(Process(0, None, None, -1, ready=True), socket.socket(fileno=settings.origin))
        self.template(0)

    # ---- Starting

    def send(self, slot: int, message: Task | CloseRun, now: float) -> None:
        worker = self.workers[slot]
        if type(message) is Task:
            worker.tasks += 1
            worker.since = worker.since or now
        worker.link.send(message)

    def spawn(self, slot: int, epoch: int) -> None:
        if old := self.workers.get(slot):
            self._kill(old)
        self.workers[slot] = self._fork(self.template(epoch), slot, epoch)

    def template(self, epoch: int) -> Process:
        """That of an epoch, which is started if there is none."""
        if epoch not in self.templates:
            if epoch:
                self._prune()
                parent = self.template(max((earlier for earlier in self.templates if earlier < epoch), default=0))
                self.templates[epoch] = self._fork(parent, None, epoch)
            elif self.origin:
                self.templates[0] = self._fork(self.origin, None, 0)
            else:
                self.templates[0] = self._start_interpreter()
        return self.templates[epoch]

    def _prune(self) -> None:
        """Keep the first template, those that are in use, and the latest from which each stream can go on."""
        assert self._scheduler is not None
        kept = {0, *(worker.epoch for worker in self._scheduler.dispatcher.roster.workers)}
        for stream in self._scheduler.streams:
            kept.add(max((epoch for epoch in self.templates if epoch <= stream.taken_epoch), default=0))
            kept.update(filter(stream.covers, self.templates))
        kept.update(each.parent.epoch for each in self.templates.values() if each.parent)
        for epoch in self.templates.keys() - kept:
            self._kill(self.templates.pop(epoch))

    def _watch(self, process: Process, sock: socket.socket) -> Process:
        process.since = None if process.ready else time.monotonic()
        hear, bury = partial(self._hear, process), partial(self._bury, process)
        process.link = Link(self._poller, sock, control.TO_SERVER, hear, bury)
        return process

    def _start_interpreter(self) -> Process:
        (ours, theirs), box = socket.socketpair(), memory.create("box", BOX_SIZE)
        settings = msgspec.structs.replace(self._settings, owner=None)
        descriptors = theirs.fileno(), box, self._tether
        arguments = msgspec.json.encode(settings).decode(), *map(str, descriptors)
        with theirs:
            template = subprocess.Popen(
                interpreter.command("shmfeed.processes.template", *arguments),
                pass_fds=(*descriptors, *settings.descriptors()),
                env={**os.environ, **control.ENVIRONMENT},
                stdin=subprocess.DEVNULL,
            )
        self._interpreters.append(template)
        return self._watch(Process(0, None, None, box, pid=template.pid), ours)

    def _fork(self, parent: Process, slot: int | None, epoch: int) -> Process:
        if parent is self.origin and not parent.link.open:
            raise ServerError("The template died, and so did the fork of your process that it came from. Start again.")
        (ours, theirs), box = socket.socketpair(), memory.create("box", BOX_SIZE)
        with theirs:
            other = self._tether if slot is None else self._arena
            parent.link.send(
                Fork(is_worker=slot is not None, epoch=epoch, slot=slot or 0), (theirs.fileno(), box, other)
            )
        return self._watch(Process(epoch, slot, parent, box), ours)

    # ---- Listening

    def _hear(self, process: Process, message: Any) -> None:
        scheduler, slot, kind = self._scheduler, process.slot, type(message)
        if kind is Done and scheduler and slot is not None:
            process.tasks, self._idle_deaths = process.tasks - 1, 0
            process.since, process.condemned = time.monotonic() if process.tasks else None, False
            scheduler.dispatcher.done(slot, message)
        elif kind is NeedRoom and scheduler and slot is not None:
            process.link.send(scheduler.dispatcher.need_room(slot, message.size))
        elif kind is Born:
            process.pid, process.since = message.pid, process.since and time.monotonic()
            self._exits.pop(message.pid, None)
        elif kind is Reaped:
            self._note_exit(message.pid, message.code)
        elif kind is Stuck:
            self._do_without_forks()
        elif kind is Ready:
            took, self._failed_boots = time.monotonic() - (process.since or 0), 0
            process.ready, process.since, process.parent = True, None, None
            if scheduler and slot is not None:
                scheduler.dispatcher.ready(slot)
            else:
                self._boot_seconds = max(self._boot_seconds, took)
                self._check_template(process, message)

    def _check_template(self, template: Process, ready: Ready) -> None:
        if ready.failure:
            raise ready.failure.error()
        if self._scheduler is None:
            assert ready.plan is not None
            self._scheduler, self._arena = self._on_plan(ready.plan)
        elif ready.plan and ready.plan.info.identity != self._scheduler.plan.info.identity:
            raise ServerError(
                "The template died, and the pipeline is another since it was loaded again: its module has changed, "
                "or its order has randomness of its own. Restart."
            )
        if not self._scheduler.accepts_hooks(template.epoch, ready.digest):
            for worker in [
                worker for worker in self.workers.values() if worker.epoch == template.epoch and worker.ready
            ]:
                self._bury(worker, blameless=True)

    def _do_without_forks(self) -> None:
        """The user's code waits for threads that were left behind by a fork."""
        if self.origin or self._settings.pickled:
            raise ForkError(
                "Your code waits for a thread or a GPU that its worker does not have, such as a thread pool that was "
                "started before the worker was. Start it on first use, inside __getitem__ or the map."
            )
        self._settings = msgspec.structs.replace(self._settings, pickled=True)
        for template in self.templates.values():
            self._kill(template)
        self.templates.clear()
        self.template(0)
        for worker in [worker for worker in self.workers.values() if worker.link.open]:
            self._bury(worker, blameless=True)

    # ---- Ending

    def _note_exit(self, pid: int, code: int) -> None:
        self._exits[pid] = code
        if len(self._exits) > 256:
            del self._exits[next(iter(self._exits))]

    def reap(self) -> None:
        for pid, code in processes.reap():
            self._note_exit(pid, code)

    def _kill(self, process: Process) -> None:
        process.link.close()
        if process.box >= 0:
            os.close(process.box)
            process.box, process.since = -1, None
            if process.pid and process.pid not in self._exits:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)

    def _cause(self, process: Process) -> str:
        if process.condemned:
            return f"passed the timeout of {self._settings.timeout:g} s"
        status = processes.status(process.pid)
        if not status and process.pid not in self._exits:
            # Its parent has reaped it, and is about to say how it ended.
            time.sleep(0.002)
            for parent in [each for each in (*self.templates.values(), self.origin) if each and each.ready]:
                parent.link.drain()
        code = os.waitstatus_to_exitcode(int(status[-1])) if status else self._exits.get(process.pid)
        if code is None or code >= 0:
            return "died" if code is None else f"exited with status {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}" + (" (as the kernel does when memory runs out)" if name == "SIGKILL" else "")

    def _bury(self, process: Process, *, blameless: bool = False) -> None:
        if process is self.origin:
            # Nothing is lost with it, as long as the first template lives.
            process.pid = 0
            return process.link.close()
        box, cause = os.pread(process.box, BOX_SIZE, 0), self._cause(process)
        self._kill(process)
        # A process that never came up may only have lost its parent.
        if process.pid and not process.ready:
            self._failed_boots += 1
        if process.ready and not process.tasks and process.slot is not None and not blameless:
            self._idle_deaths += 1
            if self._idle_deaths > MAX_IDLE_DEATHS + len(self.workers):
                raise ServerError(f"Workers keep dying before they get a task. The last {cause}. See their output.")
        if self._scheduler is None or self._failed_boots > (1 if process.condemned else MAX_FAILED_BOOTS):
            doing = "ran an epoch hook" if process.epoch and process.slot is None else "loaded the pipeline"
            raise ServerError(f"A process of the server {cause} while it {doing}. Its output may say more.")
        if process.slot is not None:
            how = f"{cause}.\n\n" + box[DUMP_OFFSET:].rstrip(b"\0").decode(errors="replace")
            self._scheduler.dispatcher.lost(
                process.slot, call_in(box), how.strip(), hung=process.condemned, blameless=blameless
            )
        elif self.templates.get(process.epoch) is process:
            del self.templates[process.epoch]
        return None

    def dismiss(self) -> None:
        """End every process, and wait until it is gone."""
        if self.origin:
            # One that is killed inside the user's code may hold a lock that it shares with the caller.
            deadline = time.monotonic() + FINISH_SECONDS
            for worker in self.workers.values():
                if worker.tasks and worker.link.open:
                    worker.link.wait_for_end(max(deadline - time.monotonic(), 0.001))
        os.close(self._our_end)
        for template in self._interpreters[-1:]:
            template.kill()
        processes.wait_for_children(EXIT_SECONDS)
        if self.origin and self.origin.link.open:
            # It is the one that waits for the rest.
            self.origin.link.wait_for_end(EXIT_SECONDS)

    # ---- Watching

    @property
    def busy(self) -> bool:
        return any(process.since for group in (self.workers, self.templates) for process in group.values())

    def check(self, now: float) -> None:
        """Replace what is stopped or past its time. `timeout` is for one call, so any new call resets the clock."""
        silent = min(SILENT_SECONDS, self._settings.timeout / 4)
        for process in [*self.templates.values(), *self.workers.values()]:
            if process.since is None or now < process.since + silent:
                continue
            progress = os.pread(process.box, RECORD.size, 0)
            if progress != process.progress and not process.condemned:
                process.progress, process.since = progress, now - silent
            else:
                self._look_at(process, now - process.since)

    def _look_at(self, process: Process, silence: float) -> None:
        # One that is not yet born is waiting for its parent.
        culprit = process if process.pid or process.parent is None else process.parent
        is_in_call = call_in(process.progress or bytes(RECORD.size)) != NO_CALL
        if silence > min(STOPPED_SECONDS, self._settings.timeout) and processes.status(culprit.pid)[:1] == ["T"]:
            if culprit is self.origin:
                os.kill(culprit.pid, signal.SIGCONT)
            else:
                self._bury(culprit, blameless=True)
        elif process.condemned:
            self._bury(process)
        elif (self._scheduler or is_in_call) and (process.pid or culprit.ready) and silence > self._allowance(process):
            process.condemned = True
            if process.ready:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGUSR2)
        elif process.pid and self.origin:
            self.origin.link.send(Examine(process.pid))
        elif process.pid and not self._settings.pickled and processes.is_deadlocked(process.pid):
            self._do_without_forks()

    def _allowance(self, process: Process) -> float:
        """A template keeps its own time limits, so this is for when it cannot."""
        timeout = self._settings.timeout
        return timeout + SILENT_SECONDS if process.ready else max(3 * (timeout + self._boot_seconds), MIN_BOOT_SECONDS)
