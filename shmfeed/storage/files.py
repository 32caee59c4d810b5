"""Ranges of bytes from files, as they were when the source was made. "Has it changed?" is answered here alone.

Another size or modification time is a change. A file can also be replaced and keep both, so three more signs are
weighed, none of which settles it alone:

- The inode number, which FUSE, SMB and FAT mounts make up anew whenever the kernel has forgotten the file.
- The change time, which a rewrite cannot keep, but which `chmod`, a new link and a backup tool move too.
- A hash of the first bytes, which is compared where just one of the other two differs. Those mounts may show
  neither sign, so there each process compares it once in any case.
"""

import mmap
import os
import socket
import stat
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from random import SystemRandom
from typing import Any

from xxhash import xxh3_64_intdigest

from shmfeed.errors import DataError
from shmfeed.linux import disk
from shmfeed.linux.mounts import mounts
from shmfeed.storage import in_use
from shmfeed.storage.blobs import Blobs
from shmfeed.storage.recent import Recent

# Thousands of shards must work under a limit of 256 descriptors, beside those of libhdf5 and user code.
MAX_OPEN = 96
# One read returns at most 2 GiB.
MAX_READ = 1 << 30
# The kernel reads this much anyway for a file's header.
HEAD_BYTES = 16 << 10
# The kinds of file system, by how their names begin, on which a file need not keep its inode number.
RENUMBERING = ("fuse", "cifs", "smb", "vfat", "exfat", "msdos", "9p", "virtiofs", "vboxsf")
_open: "Recent[StoredFile, _Descriptor]" = Recent(MAX_OPEN)
# Past this many, a process forgets which files it has compared, so that its memory does not grow with their number.
MAX_HEADS_COMPARED = 1024
_heads_compared: "set[StoredFile]" = set()
#: Whether this process's last scattered read went to the disk. Bytes in the page cache need no hints.
_cold = True


class SourceChangedError(DataError):
    """A file changed under a run, or its storage failed. No sample is at fault, so `skip` does not cover it."""


def storage_failure(label: str, error: OSError) -> SourceChangedError:
    """What to raise where the system refuses to open or read a source's file."""
    if isinstance(error, FileNotFoundError):
        return SourceChangedError(f"{label} was removed after its source was made. Leave files alone during a run.")
    cause = os.strerror(error.errno) if error.errno else error
    return SourceChangedError(f"Cannot read {label}: {cause}. Check the file's permissions, and its disk or mount.")


class _Descriptor(int):
    """It closes with its last reference. Closed any sooner, its number could mean another file to a reading thread."""

    @classmethod
    def open(cls, path: str) -> "_Descriptor":
        # Opening must not block if a pipe has taken the file's place.
        return cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def __del__(self, close: Any = os.close) -> None:
        close(self)


@dataclass(frozen=True)
class StoredFile:
    """A read does not check the file, so that many can share one check: call `check` after the last."""

    path: str
    size: int
    mtime_ns: int
    # These differ from one look at a file to the next, so they stay out of the names made from its repr.
    inode: int = field(repr=False)
    ctime_ns: int = field(repr=False)
    #: The hash of the first HEAD_BYTES, or None where they were not read.
    head: int | None = field(default=None, repr=False)

    @classmethod
    def at(cls, path: str) -> "StoredFile":
        """It reads the file's first bytes. For a file for each sample, use `StoredFiles`."""
        status = status_of(path)
        try:
            head = _head_of(_Descriptor.open(path))
        except OSError as error:
            raise storage_failure(path, error) from None
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns, head)

    def __hash__(self) -> int:
        # Every read looks its descriptor up, and a string knows its hash.
        return hash(self.path)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A server may open it long after the process that filled the cache has ended.
        in_use.hold(os.path.dirname(self.path))

    def descriptor(self) -> int:
        """A read-only descriptor, good for as long as this very object is referred to."""
        return _open.use(self, StoredFile._open_checked)

    def _open_checked(self) -> _Descriptor:
        try:
            descriptor = _Descriptor.open(self.path)
        except OSError as error:
            raise storage_failure(self.path, error) from None
        # Whatever has taken the file's place would fail to be read, or to be parsed, in more confusing ways.
        self._check(descriptor)
        return descriptor

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes where the file ends, and none from outside it, where a damaged header may point."""
        if offset < 0:
            return b""
        try:
            return _read(self.descriptor(), offset, min(size, self.size - offset))
        except OSError as error:
            raise storage_failure(self.path, error) from None

    def read_into(self, offset: int, buffer: Any) -> None:
        """Fill a flat buffer of bytes."""
        descriptor, rest = self.descriptor(), memoryview(buffer)
        while rest:
            try:
                count = os.preadv(descriptor, (rest[:MAX_READ],), offset)
            except OSError as error:
                raise storage_failure(self.path, error) from None
            if not count:
                self.check()
                raise SourceChangedError(f"{self.path} ends early, at byte {offset:,}. Copy the file again.")
            offset, rest = offset + count, rest[count:]

    def read_ranges(self, offsets: Sequence[int], buffers: Iterable[Any], total: int) -> None:
        """Fill each flat buffer from its offset, `total` bytes in all. The disk works on all of them at once."""
        global _cold
        before = disk.activity()
        if _cold:
            for offset, buffer in zip(offsets, buffers, strict=True):
                self.will_need(offset, len(buffer))
        try:
            count = sum(map(os.preadv, repeat(self.descriptor()), zip(buffers), offsets))
        except OSError as error:
            raise storage_failure(self.path, error) from None
        if count != total:
            for offset, buffer in zip(offsets, buffers, strict=True):
                self.read_into(offset, buffer)
        _cold = disk.activity() != before

    def will_need(self, offset: int, size: int) -> None:
        """A hint, so any error is left to the read."""
        if offset >= 0:
            with suppress(OSError, DataError):
                disk.will_need(self.descriptor(), offset, min(offset + size, self.size))

    def is_cached(self, offset: int, size: int) -> bool:
        """Whether those bytes seem to be in the page cache, judging by a few places."""
        descriptor, chance = self.descriptor(), SystemRandom()
        # At random places, since looking brings them into the cache.
        places = [offset + chance.randrange(max(size, 1)) for _ in range(16)]
        before = disk.activity()
        try:
            return all(os.pread(descriptor, 1, place) and disk.activity() == before for place in places)
        except OSError:
            return False

    def map(self, offset: int, size: int) -> memoryview:
        """A read-only mapping. Call `check` before each use: touching it past a truncation would be a SIGBUS."""
        skip = offset % mmap.ALLOCATIONGRANULARITY
        self.check()
        mapping = mmap.mmap(self.descriptor(), skip + size, prot=mmap.PROT_READ, offset=offset - skip)
        mapping.madvise(mmap.MADV_WILLNEED)
        return memoryview(mapping)[skip:]

    def map_private(self) -> mmap.mmap:
        """All of it. Writes to the mapping stay in this process, and never reach the file."""
        self.check()
        try:
            return mmap.mmap(self.descriptor(), 0, mmap.MAP_PRIVATE | disk.MAP_NORESERVE)
        except OSError as error:
            raise storage_failure(self.path, error) from None

    def check(self) -> None:
        """Raise unless the open file is as it was. Call it after a read, which it then vouches for."""
        self._check(self.descriptor())

    def check_path(self) -> None:
        """As `check`, for a reader that opens the file by its name."""
        self._check(None)

    def read_all(self) -> bytes:
        """The whole file as it was, with no descriptor kept."""
        try:
            descriptor = _Descriptor.open(self.path)
            data = _read(descriptor, 0, self.size)
        except OSError as error:
            self.check_path()
            raise storage_failure(self.path, error) from None
        self._check(descriptor)
        return data

    def identity(self) -> list[Any]:
        """What no other file at this path has, on any host, now or later. It raises if the file has changed."""
        self.check_path()
        status = status_of(self.path)
        # Where inode numbers tell nothing, the mount itself must be the same one.
        which = [socket.gethostname(), status.st_dev] if renumbers(status.st_dev) else status.st_ino
        return [self.path, self.size, self.mtime_ns, which, status.st_ctime_ns, self.head]

    def _check(self, descriptor: int | None) -> None:
        try:
            status = os.stat(self.path) if descriptor is None else os.fstat(descriptor)
            if self._matches(status, descriptor):
                return
        except OSError as error:
            raise storage_failure(self.path, error) from None
        what = "truncated" if status.st_size < self.size else "rewritten or replaced"
        raise SourceChangedError(
            f"{self.path} was {what} after its source was made. "
            "Leave files alone during a run, and make the source again after they change."
        )

    def _matches(self, status: os.stat_result, descriptor: int | None) -> bool:
        if status.st_size != self.size or status.st_mtime_ns != self.mtime_ns:
            return False
        same_inode, same_ctime = status.st_ino == self.inode, status.st_ctime_ns == self.ctime_ns
        if same_inode and same_ctime and (not renumbers(status.st_dev) or self in _heads_compared):
            return True
        if not same_inode and not (same_ctime and renumbers(status.st_dev)):
            return False
        if descriptor is None:
            # Opening it also shows whether it may still be read.
            descriptor = _Descriptor.open(self.path)
        if self.head is not None:
            if self.head != _head_of(descriptor):
                return False
            if len(_heads_compared) >= MAX_HEADS_COMPARED:
                _heads_compared.clear()
            _heads_compared.add(self)
        return True


class StoredFiles:
    """Any number of files below `root`, in a few flat buffers. None is opened until it is read."""

    def __init__(self, root: str) -> None:
        self.root = os.path.join(root, "")
        self._names = Blobs()
        self.sizes, self._mtimes, self._inodes, self._ctimes = array("q"), array("q"), array("Q"), array("q")

    def add(self, relative: str) -> None:
        status = status_of(self.root + relative)
        self._names.append(os.fsencode(relative))
        self.sizes.append(status.st_size)
        self._mtimes.append(status.st_mtime_ns)
        self._inodes.append(status.st_ino)
        self._ctimes.append(status.st_ctime_ns)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def nbytes(self) -> int:
        return self._names.nbytes + 4 * 8 * len(self)

    def relative(self, row: int) -> str:
        return os.fsdecode(bytes(self._names[row]))

    def path(self, row: int) -> str:
        return self.root + self.relative(row)

    def file(self, row: int) -> StoredFile:
        return StoredFile(self.path(row), self.sizes[row], self._mtimes[row], self._inodes[row], self._ctimes[row])


def status_of(path: str) -> os.stat_result:
    """Raises DataError unless there is a regular file at `path`."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise DataError(f"Cannot read {path}: {error}. Check the path.") from None
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is not a regular file. Give a file, a glob or a list of files.")
    return status


@cache
def renumbers(device: int) -> bool:
    """Whether an untouched file on this device may get another inode number."""
    return any(mount.device == device and mount.kind.startswith(RENUMBERING) for mount in mounts())


def close_all() -> None:
    """Close this process's descriptors, after it has read a source for itself and not for a server."""
    _heads_compared.clear()
    _open.clear()


def _read(descriptor: int, offset: int, size: int) -> bytes:
    data = b""
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def _head_of(descriptor: int) -> int:
    return xxh3_64_intdigest(os.pread(descriptor, HEAD_BYTES, 0))
