"""The arena: one sealed memfd. It has no name, so it needs no /dev/shm and goes with its last holder."""

import fcntl
import mmap
import os


def create(name: str, size: int) -> int:
    """Pages are allocated as they are first written. The seals stop anyone truncating it under a mapping."""
    descriptor = os.memfd_create(f"shmfeed-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return descriptor


def attach(descriptor: int, *, writable: bool = True) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ))


def copy_on_write(descriptor: int, offset: int, size: int) -> memoryview:
    """A view whose writes nobody else sees."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    return memoryview(mmap.mmap(descriptor, skip + size, access=mmap.ACCESS_COPY, offset=offset - skip))[skip:]
