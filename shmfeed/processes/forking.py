"""Forking a process that has run the user's code, and how each process talks to the server."""

import mmap
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from shmfeed.batching.progress import RECORD
from shmfeed.errors import NeedsThreads, ShmfeedError
from shmfeed.linux import descriptors, memory, processes
from shmfeed.linux.descriptors import Inherited
from shmfeed.processes.control import BOX_SIZE, TO_CHILD, Born, Examine, Fork, Reaped, Stuck
from shmfeed.protocol import Channel, Failure, frame

T = TypeVar("T")
LOOK_SECONDS = 0.2


class ServerLine(Channel[Any]):
    """A process's socket to the server, and its black box."""

    def __init__(self, descriptor: int, box: int | None = None) -> None:
        os.set_inheritable(descriptor, False)
        super().__init__(socket.socket(fileno=descriptor), TO_CHILD)
        self.box, self.record = box, mmap.mmap(-1 if box is None else box, BOX_SIZE)

    def send(self, message: object) -> None:
        self.socket.sendall(frame(message))

    def close(self) -> None:
        for descriptor in (*self.descriptors, *([] if self.box is None else [self.box])):
            os.close(descriptor)
        self.socket.close()


#: This process's own, once it has one.
_own: list[ServerLine] = []
_tether: list[int] = []


def connect(descriptor: int, box: int | None = None) -> ServerLine:
    _own[:] = [line := ServerLine(descriptor, box)]
    line.send(Born(os.getpid()))
    return line


def _hang_up_in_child() -> None:
    """A process that the user's code forks must not keep the socket open, or this one's death would go unseen."""
    for line in _own:
        line.socket.close()


os.register_at_fork(after_in_child=_hang_up_in_child)


def run_and_exit(function: Callable[[], object]) -> NoReturn:
    """A fork never returns into the code of its parent, and cleans up nothing of it."""
    status = 0
    try:
        function()
    except NeedsThreads:
        for line in _own:
            line.send(Stuck())
    except (EOFError, ConnectionError):
        pass  # The server has let go of this process.
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        os._exit(status)


def die_with(tether: int) -> None:
    _tether[:] = [processes.die_with(tether)]


def inherited(*kept: int, with_kernel_objects: bool = False) -> Inherited:
    """What a fork must make its own. The queues of `multiprocessing` are made for many writers, as of log records."""
    registry = getattr(sys.modules.get("multiprocessing.util"), "_afterfork_registry", {})
    queues = [each for each in list(registry.values()) if type(each).__module__ == "multiprocessing.queues"]
    writers = [each._writer.fileno() for each in queues if not each._writer.closed]
    lines = [line.socket.fileno() for line in _own]
    return descriptors.inherited([*kept, *writers, *lines, *_tether], with_kernel_objects=with_kernel_objects)


def fork(make_own: Callable[[], None], *, bare: bool = False) -> int:
    """As `os.fork`, but the child can use its thread pools and proxies, once `make_own` has dealt with its files."""
    pools = _thread_pools()
    if pid := processes.bare_fork() if bare and threading.active_count() == 1 else os.fork():
        return pid
    try:
        make_own()
        for pool in pools:
            # With no thread on its books, it starts new ones.
            pool._threads, pool._work_queue = set(), queue.SimpleQueue()
            pool._idle_semaphore, pool._shutdown_lock = threading.Semaphore(0), threading.Lock()
        if multiprocessing := sys.modules.get("multiprocessing.util"):
            multiprocessing._run_after_forkers()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    return 0


def _thread_pools() -> list[Any]:
    """Each ThreadPoolExecutor that has threads."""
    futures = sys.modules.get("concurrent.futures.thread")
    threads: list[Any] = threading.enumerate() if futures else []
    arguments = [vars(thread).get("_args") for thread in threads if vars(thread).get("_target") is futures._worker]  # type: ignore[union-attr]
    return [pool for each in arguments if each and (pool := each[0]())]


class Child(NamedTuple):
    order: Fork
    line: ServerLine
    #: The arena for a worker, and the tether for a template.
    descriptor: int


def fork_on_request(line: ServerLine, *, has_user_code: bool = True) -> Child:
    """Serve the server's requests for ever. It returns only in each child, so no epoch deepens the stack."""

    def reap(*_: object) -> None:
        with suppress(OSError):
            for pid, code in processes.reap():
                line.send(Reaped(pid, code))

    # Listed once, since every page that is written to around a fork becomes that worker's own.
    handles = inherited()
    signal.signal(signal.SIGCHLD, reap)
    while True:
        order = line.next(descriptors=True)
        if isinstance(order, Examine):
            if processes.is_deadlocked(order.pid):
                line.send(Stuck())
            continue
        own, box, other = (line.descriptors.pop(0) for _ in range(3))
        # The hook of a later epoch may go on with a socket that an earlier one opened.
        if not fork(partial(handles.make_own, keep_streams=not order.is_worker), bare=not has_user_code):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            line.close()
            return Child(order, connect(own, box), other)
        for descriptor in (own, box, other):
            os.close(descriptor)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """For the user's code in a template. If it is stuck outside Python, the server ends the process."""

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"it passed the timeout of {seconds:g} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def in_child(function: Callable[[], T], record: mmap.mmap, timeout: float) -> T | None:
    """The function's result or error from a throwaway child. None if that crashed, or one call passed the timeout."""

    def answer() -> None:
        outcome: object
        try:
            outcome = function()
        except ShmfeedError as error:
            outcome = Failure.of(error)
        except NeedsThreads:
            outcome = Stuck()
        pickle.dump(outcome, results)
        results.flush()
        os.write(writer, b".")

    handles, (reader, writer) = inherited(), os.pipe()
    with open(memory.memfd("result"), "w+b") as results:
        if not (pid := fork(handles.make_own)):
            run_and_exit(answer)
        os.close(writer)
        try:
            if not (_finishes(pid, reader, record, timeout) and os.read(reader, 1)):
                return None
        finally:
            os.close(reader)
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            record[: RECORD.size] = bytes(RECORD.size)
        results.seek(0)
        outcome = pickle.load(results)
    if isinstance(outcome, Failure | Stuck):
        raise outcome.error() if isinstance(outcome, Failure) else NeedsThreads
    return outcome  # type: ignore[no-any-return]


def _finishes(pid: int, reader: int, record: mmap.mmap, timeout: float) -> bool:
    seen, since = b"", time.monotonic()
    while not processes.is_readable(reader, LOOK_SECONDS):
        if processes.is_deadlocked(pid):
            raise NeedsThreads
        # Loading the pipeline, between calls, has no limit.
        if (now := record[: RECORD.size]) != seen or not RECORD.unpack(now)[1]:
            seen, since = now, time.monotonic()
        elif time.monotonic() > since + timeout:
            return False
    return True
