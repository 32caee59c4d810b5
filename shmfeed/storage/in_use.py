"""Keeps the cache entries that a process uses from being deleted by another, on any host that shares the cache.

Each entry has one byte of one lock file, so thousands of entries cost a single descriptor. Its users hold a shared
lock on that byte, which ends when they do.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

LOCK_FILE = "in-use"
# The cache's folder, and then an entry: see cache.py.
_ENTRY = re.compile(r"(?P<root>.*)/[0-9a-f]{32}/(?P<state>[0-9a-f]{32})-(?P<tag>[0-9a-f]{32})", re.DOTALL)
#: The open lock file, by its path. Closing any descriptor of it would end all of this process's locks.
_descriptors: dict[str, int] = {}


def hold(folder: str) -> None:
    """Mark an entry as in use until this process ends. Any other folder is left alone."""
    # A file system that has no locks can still be read.
    with suppress(OSError):
        _lock(folder, fcntl.LOCK_SH)


@contextmanager
def unused(folder: str) -> Iterator[bool]:
    """Whether no other process uses an entry. If so, none can begin to until the block ends."""
    try:
        _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        yield False
        return
    except OSError:
        pass  # The file system has no locks.
    try:
        yield True
    finally:
        with suppress(OSError):
            _lock(folder, fcntl.LOCK_UN)


def _lock(folder: str, how: int) -> None:
    if entry := _ENTRY.fullmatch(folder):
        # 60 bits of its name.
        byte = int(entry["state"][:15], 16) ^ int(entry["tag"][:15], 16)
        fcntl.lockf(_descriptor(os.path.join(entry["root"], LOCK_FILE)), how, 1, byte)


def _descriptor(path: str) -> int:
    if path not in _descriptors or not os.fstat(_descriptors[path]).st_nlink:
        # The cache has moved, or was deleted by hand.
        while _descriptors:
            os.close(_descriptors.popitem()[1])
        _descriptors[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    return _descriptors[path]
