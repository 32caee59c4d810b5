"""Watching and tying processes, and their heaps."""

import ctypes
import fcntl
import mmap
import os
import select
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
FUTEX_PRIVATE = 128
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

libc = ctypes.CDLL(None)
# Called with the interpreter's lock held.
_fork = ctypes.PyDLL(None, use_errno=True).fork


def adopt_orphans() -> None:
    """Descendants whose parent has died become our children, so that none is left as a zombie."""
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def bare_fork() -> int:
    """A fork with none of Python's handlers, which write to 0.5 MB of pages. Only for one thread, and no user code."""
    if (pid := _fork()) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(pid)


def reap() -> Iterator[tuple[int, int]]:
    """The pid and exit code of each child that has ended."""
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            yield child[0], os.waitstatus_to_exitcode(child[1])


def wait_for_children(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.001)


def die_with(tether: int) -> int:
    """Lead a new process group, which the kernel kills when the pipe's other end closes, whatever we are doing then.

    Returns the descriptor that must stay open for that.
    """
    os.setpgid(0, 0)
    # Opened anew, since the owner belongs to the open file and an earlier template may still use the old one.
    own = os.open(f"/proc/self/fd/{tether}", os.O_RDONLY | os.O_NONBLOCK)
    os.close(tether)
    fcntl.fcntl(own, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(own, 1)
        os._exit(1)
    return own


def is_readable(descriptor: int, seconds: float) -> bool:
    """Unlike `select`, for a descriptor of any number."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or none. It may be the id of a thread too."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def is_deadlocked(pid: int) -> bool:
    """Whether every thread of a descendant waits for another of the same process."""

    def waits() -> list[str] | None:
        seen = []
        for thread in Path(f"/proc/{pid}/task").iterdir():
            if "futex" not in (thread / "wchan").read_text():
                return None
            _, _, operation, _, timeout, *_ = (thread / "syscall").read_text().split()
            # JAX waits for its threads in short turns, by an operation that Python and the C library never time.
            is_endless = not int(timeout, 16) or int(operation, 16) == FUTEX_PRIVATE
            if not (int(operation, 16) & FUTEX_PRIVATE and is_endless):
                return None
            seen.append((thread / "schedstat").read_text())
        return seen

    with suppress(OSError, ValueError):
        # Threads that hand work to each other could each be caught waiting, but would have run in between.
        return bool((first := waits()) and first == waits())
    return False


def page_table_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next((int(line.split()[1]) for line in lines if line.startswith("VmPTE:")), 0)


# ---- A worker's share of the machine


def keep_heap() -> None:
    """Large temporaries reuse the heap, and do not fault in fresh pages each time, until `trim_heap`."""
    if hasattr(libc, "mallopt"):
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)


def trim_heap() -> None:
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def yield_to_others() -> None:
    """The trainer and the server then never wait behind this process when it has just been woken."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Gauges:
    """Readings that are cheap enough to take around each task. Each is 0 where the kernel does not tell."""

    def __init__(self) -> None:
        self._files = {}
        for name in ("schedstat", "statm"):
            with suppress(OSError):
                self._files[name] = os.open(f"/proc/self/{name}", os.O_RDONLY)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _field(self, name: str, index: int) -> int:
        return int(os.pread(self._files[name], 128, 0).split()[index]) if name in self._files else 0

    def seconds_waited_for_a_core(self) -> float:
        return self._field("schedstat", 1) / 1e9

    def mapped_bytes(self) -> int:
        """The part of the resident set that is files and shared memory."""
        return self._field("statm", 2) * mmap.PAGESIZE
