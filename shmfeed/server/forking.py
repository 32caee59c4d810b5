"""What makes forking a process that has run the user's code safe."""

import faulthandler
import fcntl
import os
import select
import signal
import stat
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def die_with(tether: int) -> None:
    """Have the kernel kill this process group when the pipe's other end closes, whatever we are doing then."""
    # Opened anew, since the owner belongs to the open file and an earlier template may still use the old one.
    own = os.open(f"/proc/self/fd/{tether}", os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(own, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    if select.select([tether], [], [], 0)[0]:
        os._exit(1)


def _descriptors() -> dict[int, int]:
    modes = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            modes[int(name)] = os.fstat(int(name)).st_mode
    return modes


def unforkable() -> int:
    """The number of things that a fork would break or wrongly share: threads, sockets and pipes."""
    streams = sum(stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) for mode in _descriptors().values())
    return len(os.listdir("/proc/self/task")) + streams


def framework_is_running() -> bool:
    """Whether TensorFlow or JAX has started its threads, which both name alike."""
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            names.append((task / "comm").read_bytes())
    return any(name.startswith(b"tf_") for name in names)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """For the user's code where it cannot run in a child. If it is stuck outside Python, the process ends."""

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"it passed the timeout of {seconds:g} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    faulthandler.dump_traceback_later(3 * seconds + 1, exit=True)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


def files_being_read() -> list[tuple[int, int]]:
    """The descriptor and flags of each file that is open for reading alone."""
    files = (descriptor for descriptor, mode in _descriptors().items() if descriptor > 2 and stat.S_ISREG(mode))
    opened = [(descriptor, fcntl.fcntl(descriptor, fcntl.F_GETFL)) for descriptor in files]
    return [(descriptor, flags) for descriptor, flags in opened if flags & os.O_ACCMODE == os.O_RDONLY]


def _unshare_offsets(files: list[tuple[int, int]]) -> None:
    """Give this process its own position in each, or workers would move each other's."""
    for descriptor, flags in files:
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)


def fork(function: Callable[[], object], files: list[tuple[int, int]]) -> int:
    """Run a function in a child, which never returns into its parent's code. `files` are `files_being_read()`."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _unshare_offsets(files)
        function()
    except (EOFError, ConnectionError):
        pass  # The server has let go of this process.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def reap() -> Iterator[tuple[int, int]]:
    """The pid and exit code of each child that has ended."""
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            yield child[0], os.waitstatus_to_exitcode(child[1])


def in_child(function: Callable[[], T], kind: type[T], timeout: float) -> T | None:
    """The function's result from a throwaway child, or None if that crashed or hung."""
    reader, writer = os.pipe()
    pid = fork(lambda: os.write(writer, msgspec.msgpack.encode(function())), files_being_read())
    os.close(writer)
    try:
        data = os.read(reader, 1 << 16) if select.select([reader], [], [], timeout)[0] else b""
        return msgspec.msgpack.decode(data, type=kind) if data else None
    finally:
        os.close(reader)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
