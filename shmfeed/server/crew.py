"""The server's processes: starts templates and workers, watches them, and replaces those that die or hang."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shmfeed.arena.memory import memfd
from shmfeed.errors import ServerError, UserCodeError
from shmfeed.pipeline.work import SPOT, Done, Grant, Need, Plan, Stage, Task
from shmfeed.server import forking
from shmfeed.server.control import BOX_SIZE, DUMP_OFFSET, TO_SERVER, Boot, Born, Fork, Ready, Reaped, Settings
from shmfeed.server.dispatcher import Dispatcher
from shmfeed.server.link import Link, Poller

PR_SET_CHILD_SUBREAPER = 36
# Deaths in a row before a process is ready, after which it is not bad luck.
MAX_FAILED_BOOTS = 12
MIN_BOOT_SECONDS = 10
# A stopped process is not working, so there is no need to wait out the timeout.
STOPPED_SECONDS = 1.0
ENVIRONMENT = {
    # Workers are the parallelism, and a native thread pool would not survive a fork.
    **{f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "BLOSC")},
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # The accelerators belong to the trainer.
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    # TensorFlow would report in each process, as an error, that it finds none.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # Workers only read, and the trainer may have the same file open for writing.
    "HDF5_USE_FILE_LOCKING": "FALSE",
    # The order of a set of strings is then the same in a replaced template.
    "PYTHONHASHSEED": "0",
    # Workers leave without flushing.
    "PYTHONUNBUFFERED": "1",
    # Large temporaries reuse the heap, and do not fault in fresh pages each time. Idle workers trim it.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@dataclass(eq=False)
class Process:
    version: int
    #: None for a template.
    slot: int | None
    parent: "Process | None"
    link: Link = None  # type: ignore[assignment]
    pid: int = 0
    ready: bool = False
    #: When it was given what it has not yet answered.
    since: float | None = None
    #: Whether it has been asked for its stack, before being killed.
    condemned: bool = False


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or none."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


class Crew:
    def __init__(self, poller: Poller, settings: Settings, cores: int, on_plan: Callable[[Plan], None]) -> None:
        self._poller, self._settings, self._cores, self._on_plan = poller, settings, cores, on_plan
        self.templates: dict[int, Process] = {}
        self.workers: dict[int, Process] = {}
        self._dispatcher: Dispatcher | None = None
        self._plan: Plan | None = None
        self._roots: list[subprocess.Popen[bytes]] = []
        self._fingerprints: dict[int, int] = {}
        self._exits: dict[int, int] = {}
        self._failed_boots = 0
        self._boot_seconds = 0.0
        self._tether, self._our_end = os.pipe()
        self._box = memfd("box")
        # Workers whose template has died become our children, so none is left as a zombie.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._template(0)

    def hire(self, dispatcher: Dispatcher, arena: int) -> None:
        self._dispatcher, self._arena = dispatcher, arena
        os.ftruncate(self._box, BOX_SIZE * len(dispatcher.versions))
        for slot, version in enumerate(dispatcher.versions):
            self.respawn(slot, version)

    def send(self, slot: int, message: Task | Grant, now: float) -> None:
        worker = self.workers[slot]
        worker.since = worker.since or now
        worker.link.send(message)

    def respawn(self, slot: int, version: int) -> None:
        if old := self.workers.get(slot):
            self._kill(old)
        os.pwrite(self._box, bytes(BOX_SIZE if old else DUMP_OFFSET), slot * BOX_SIZE)
        self.workers[slot] = self._fork(self._template(version), slot, version)

    def _template(self, version: int) -> Process:
        if version not in self.templates:
            if version:
                self._prune()
                parent = self._template(max((earlier for earlier in self.templates if earlier < version), default=0))
                self.templates[version] = self._fork(parent, None, version)
            else:
                self.templates[0] = self._start_root()
        return self.templates[version]

    def _prune(self) -> None:
        """Keep the first template, those that are in use, and the latest from which each stream can go on."""
        assert self._dispatcher is not None
        kept = {0, *self._dispatcher.versions}
        for stream in self._dispatcher.streams:
            kept.add(max((version for version in self.templates if version <= stream.taken_epoch), default=0))
            kept.update(range(stream.taken_epoch, stream.epoch + 1))
        kept.update(p.parent.version for p in self.templates.values() if p.parent and not p.ready)
        for version in self.templates.keys() - kept:
            self._kill(self.templates.pop(version))
        # An epoch that was only read ahead may come out differently next time.
        kept |= self._dispatcher.commons.delivered
        self._fingerprints = {version: value for version, value in self._fingerprints.items() if version in kept}

    def _watch(self, process: Process, sock: socket.socket) -> Process:
        process.since = time.monotonic()
        process.link = Link(self._poller, sock, TO_SERVER, partial(self._hear, process), partial(self._bury, process))
        return process

    def _start_root(self) -> Process:
        settings, (ours, theirs) = self._settings, socket.socketpair()
        boot = Boot(
            settings.pipeline,
            settings.workers or self._cores,
            settings.timeout,
            theirs.fileno(),
            self._tether,
            self._box,
        )
        with theirs:
            self._roots.append(
                subprocess.Popen(
                    boot.command(),
                    pass_fds=boot.descriptors(),
                    env={**os.environ, **ENVIRONMENT},
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
            )
        return self._watch(Process(0, None, None, pid=self._roots[-1].pid), ours)

    def _fork(self, parent: Process, slot: int | None, version: int) -> Process:
        ours, theirs = socket.socketpair()
        with theirs:
            parent.link.send(Fork(slot, version), (theirs.fileno(), self._arena))
        return self._watch(Process(version, slot, parent), ours)

    def _hear(self, process: Process, message: Any) -> None:
        dispatcher, slot = self._dispatcher, process.slot
        if isinstance(message, Done) and dispatcher and slot is not None:
            process.since, process.condemned = None, False
            dispatcher.done(slot, message)
        elif isinstance(message, Need) and dispatcher and slot is not None:
            dispatcher.need(slot, message.size)
        elif isinstance(message, Born):
            process.pid, process.since = message.pid, time.monotonic()
            self._exits.pop(message.pid, None)
        elif isinstance(message, Reaped):
            self._note_exit(message.pid, message.code)
        elif isinstance(message, Ready):
            took, self._failed_boots = time.monotonic() - (process.since or 0), 0
            process.ready, process.since, process.parent = True, None, None
            if dispatcher and slot is not None:
                dispatcher.ready(slot)
            else:
                self._boot_seconds = max(self._boot_seconds, took)
                self._check_template(process, message)

    def _check_template(self, template: Process, ready: Ready) -> None:
        if ready.failure:
            raise ready.failure.error()
        if ready.plan and self._plan is None:
            self._plan = ready.plan
            self._on_plan(ready.plan)
        elif ready.plan and self._plan and ready.plan.info.identity != self._plan.info.identity:
            raise ServerError(
                "The template died, and the pipeline is another since it was loaded again: its module has changed, "
                "or its order has randomness of its own. Restart."
            )
        if self._fingerprints.setdefault(template.version, ready.fingerprint) != ready.fingerprint:
            assert self._dispatcher is not None
            self._fingerprints[template.version] = ready.fingerprint
            error = UserCodeError(
                f"To reach epoch {template.version} again (its template died, or a client is epochs behind), the epoch "
                "hooks were run again, and gave another result. Draw their randomness from random, np.random or "
                "shmfeed.rng(), which are seeded."
            )
            self._dispatcher.fail(error, template.version)
            for worker in list(self.workers.values()):
                if worker.version == template.version and worker.ready:
                    self._bury(worker, blameless=True)

    def _note_exit(self, pid: int, code: int) -> None:
        self._exits[pid] = code
        if len(self._exits) > 256:
            del self._exits[next(iter(self._exits))]

    def _kill(self, process: Process) -> None:
        process.link.close()
        if process.pid and process.pid not in self._exits:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    def _cause(self, process: Process) -> str:
        if process.condemned:
            return f"passed the timeout of {self._settings.timeout:g} s"
        status = _status(process.pid)
        if not status and process.pid not in self._exits:
            # Its template has reaped it, and is about to say how it ended.
            time.sleep(0.002)
            for template in [template for template in self.templates.values() if template.ready]:
                template.link.drain()
        code = os.waitstatus_to_exitcode(int(status[-1])) if status else self._exits.get(process.pid)
        if code is None or code >= 0:
            return "died" if code is None else f"exited with status {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}" + " (as the kernel does when memory runs out)" * (name == "SIGKILL")

    def _bury(self, process: Process, *, blameless: bool = False) -> None:
        cause, dispatcher = self._cause(process), self._dispatcher
        self._kill(process)
        # A process that never came up may only have lost its parent.
        self._failed_boots += not process.ready and bool(process.pid)
        if dispatcher is None or self._failed_boots > (1 if process.condemned else MAX_FAILED_BOOTS):
            doing = "ran an epoch hook" if process.version and process.slot is None else "loaded the pipeline"
            raise ServerError(f"A process of the server {cause} while it {doing}. Its output may say more.")
        if process.slot is None:
            if self.templates.get(process.version) is process:
                del self.templates[process.version]
            return
        box = os.pread(self._box, BOX_SIZE, process.slot * BOX_SIZE)
        stack = box[DUMP_OFFSET:].rstrip(b"\0").decode(errors="replace")
        spot = (Stage.NONE, 0, 0) if blameless else SPOT.unpack_from(box)
        dispatcher.lost(process.slot, spot, f"{cause}.\n\n{stack}".strip(), hung=process.condemned)
        self.respawn(process.slot, process.version)

    def reap(self) -> None:
        for pid, code in forking.reap():
            self._note_exit(pid, code)

    @property
    def busy(self) -> bool:
        return any(process.since for group in (self.workers, self.templates) for process in group.values())

    def check(self, now: float) -> None:
        """Replace what is stopped or past its time."""
        for process in [*self.templates.values(), *self.workers.values()]:
            if process.since is None or not process.link.open:
                continue
            # One that is not yet born is waiting for its parent.
            culprit = process if process.pid or process.parent is None else process.parent
            took = now - process.since
            slow = took > min(STOPPED_SECONDS, self._settings.timeout)
            if slow and culprit.link.open and _status(culprit.pid)[:1] == ["T"]:
                self._bury(culprit, blameless=True)
            elif process.condemned:
                self._bury(process)
            elif self._dispatcher and (process.pid or culprit.ready) and took > self._allowance(process):
                process.condemned = True
                if process.ready:
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGUSR2)

    def _allowance(self, process: Process) -> float:
        """The seconds for a task, or else for starting up, which may mean running the hooks of many epochs."""
        if process.ready:
            return self._settings.timeout
        epochs = max(process.version - (process.parent or process).version, 1)
        return max(self._settings.timeout + 3 * self._boot_seconds, MIN_BOOT_SECONDS) * epochs

    def dismiss(self) -> None:
        """End every process, and wait until it is gone."""
        os.close(self._our_end)
        for root in self._roots[-1:]:
            with suppress(ProcessLookupError):
                os.killpg(root.pid, signal.SIGKILL)
        deadline = time.monotonic() + 2
        with suppress(ChildProcessError):
            while time.monotonic() < deadline:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.001)
