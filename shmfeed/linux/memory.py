"""Shared memory. The arena is one sealed memfd: with no name, it needs no /dev/shm and goes with its last holder."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress

from shmfeed.linux.disk import MAP_NORESERVE

#: The first byte of a stretch, and the one after its last.
Stretch = tuple[int, int]

# Python lacks these, and memfd_create, where it was built for an old C library, as conda's is.
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1033, 1, 2, 4
MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


def memfd(name: str) -> int:
    """An empty file in memory, with no path."""
    descriptor: int = _libc.memfd_create(f"shmfeed-{name}".encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def create(name: str, size: int) -> int:
    """Pages are allocated as they are first written. The seals stop anyone truncating it under a mapping."""
    descriptor = memfd(name)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
    return descriptor


def attach(descriptor: int, *, writable: bool = True) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ))


def copy_on_write(descriptor: int, offset: int, size: int) -> memoryview:
    """A view whose writes nobody else sees."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    return memoryview(mmap.mmap(descriptor, skip + size, access=mmap.ACCESS_COPY, offset=offset - skip))[skip:]


def _page_start(offset: int) -> int:
    return offset - offset % mmap.PAGESIZE


def _page_end(offset: int) -> int:
    return offset + -offset % mmap.PAGESIZE


def free(memory: memoryview, low: int, high: int) -> None:
    """Give the kernel back the whole pages in that stretch of an attached arena. They become zeros for everyone."""
    assert isinstance(memory.obj, mmap.mmap)
    low, high = _page_end(low), _page_start(high)
    if low < high:
        # Some sandboxes lack the call. The pages then go with the arena's last holder.
        with suppress(OSError):
            memory.obj.madvise(mmap.MADV_REMOVE, low, high - low)


def free_all_but(memory: memoryview, kept: Iterable[Stretch]) -> None:
    reached = 0
    for low, high in sorted(kept):
        free(memory, reached, low)
        reached = max(reached, high)
    free(memory, reached, len(memory))


def read_pages(addresses: Iterable[Stretch]) -> list[tuple[int, bytes]]:
    """The address and content of each run of pages that those stretches of this process's memory touch."""
    runs: list[list[int]] = []
    for low, high in sorted(addresses):
        if runs and _page_start(low) <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], _page_end(high))
        else:
            runs.append([_page_start(low), _page_end(high)])
    return [(low, bytes((ctypes.c_char * (high - low)).from_address(low))) for low, high in runs]


def replace_pages(pages: Iterable[tuple[int, bytes]]) -> None:
    """Put private memory with that content at each address, in place of what is mapped there."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
    for address, content in pages:
        if _libc.mmap(address, len(content), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        ctypes.memmove(address, content, len(content))


def map_privately(path: str, offset: int, address: int, size: int) -> None:
    """Put a mapping of a file whose writes stay in this process, in place of a shared one."""
    flags = mmap.MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE
    with open(path, "rb") as file:
        if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), offset) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
