"""The descriptors that a fork inherits, and what it takes for several forks not to disturb each other through them."""

import fcntl
import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Readers of LMDB, SQLite and our cache write to these, and expect other processes to. Our own memfds are no user's.
_MEANT_FOR_SHARING = re.compile(r"(lock[^/]*|-shm|/in-use)$|^/memfd:shmfeed")


class Inherited(NamedTuple):
    #: Regular files, each with the flags with which a fork opens it anew.
    files: list[tuple[int, int]]
    #: Sockets and pipes, and the kernel's own kinds, such as epoll.
    streams: list[int]

    def make_own(self, *, keep_streams: bool = False) -> None:
        """Forks would move each other's position in a file, write over each other, and get each other's answers."""
        for descriptor, flags in self.files:
            _reopen(descriptor, flags)
        for descriptor in () if keep_streams else self.streams:
            _disable(descriptor)


def _modes() -> dict[int, int]:
    """Of each but the standard three."""
    modes = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            modes[int(name)] = os.fstat(int(name)).st_mode
    return {descriptor: mode for descriptor, mode in modes.items() if descriptor > 2}


def count_handles() -> int:
    """The number of things that a fork would share or lose: descriptors and threads."""
    return len(os.listdir("/proc/self/task")) + len(_modes())


def inherited(kept: Collection[int], *, with_kernel_objects: bool = False) -> Inherited:
    """What a fork would inherit now, apart from those that are `kept` as they are."""
    found = Inherited([], [])
    for descriptor, mode in _modes().items():
        if descriptor in kept:
            continue
        if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or (with_kernel_objects and not stat.S_IFMT(mode)):
            found.streams.append(descriptor)
        elif stat.S_ISREG(mode) and (flags := _flags_for_forks(descriptor)) is not None:
            found.files.append((descriptor, flags))
    return found


def _flags_for_forks(descriptor: int) -> int | None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT)
    if flags & os.O_ACCMODE == os.O_WRONLY:
        # Lines of a log follow each other through a shared position. But a lock would last as long as any fork.
        return flags if "lock:" in Path(f"/proc/self/fdinfo/{descriptor}").read_text() else None
    return flags if _MEANT_FOR_SHARING.search(os.readlink(f"/proc/self/fd/{descriptor}")) else flags & os.O_DIRECT


def _reopen(descriptor: int, flags: int) -> None:
    try:
        own = os.open(f"/proc/self/fd/{descriptor}", flags)
    except OSError:
        return _disable(descriptor)
    with suppress(OSError):
        os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=False)
    return os.close(own)


def _disable(descriptor: int) -> None:
    """Any use of it now fails. Were it closed, its number would come to mean another file."""
    dead = os.open(os.devnull, os.O_PATH)
    os.dup2(dead, descriptor, inheritable=False)
    os.close(dead)
