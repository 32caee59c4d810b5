"""The arena: one sealed memfd. It has no name, so it needs no /dev/shm and goes with its last holder."""

import ctypes
import fcntl
import mmap
import os

# Python lacks these, and memfd_create, where it was built for an old C library, as conda's is.
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1033, 1, 2, 4


def memfd(name: str) -> int:
    """An empty file in memory, with no path."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(f"shmfeed-{name}".encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING)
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
