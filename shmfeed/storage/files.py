"""Source files, as they were when the source was made. "Has it changed?" is answered here alone.

Another size or modification time is a change. A file can also be replaced and keep both, so three more signs are
weighed, none of which settles it alone:

- The inode number, which FUSE, SMB and FAT mounts make up anew whenever the kernel has forgotten the file.
- The change time, which a rewrite cannot keep, but which `chmod`, a new link and a backup tool move too.
- A hash of the first bytes, which is compared where just one of the other two differs. Those mounts may show
  neither sign, so there each process compares it once in any case.
"""

import os
import socket
import stat
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from xxhash import xxh3_64_intdigest

from shmfeed.errors import DataError
from shmfeed.linux.mounts import mounts
from shmfeed.storage import in_use

# Thousands of shards must work under a limit of 256 descriptors, beside those of libhdf5 and user code.
MAX_OPEN = 96
# The kernel cuts a hint short at the device's read-ahead size, which is often this.
MAX_HINT = 128 << 10
# The kernel reads this much anyway for a file's header.
HEAD_BYTES = 16 << 10
# The kinds of file system, by how their names begin, on which a file need not keep its inode number.
RENUMBERING = ("fuse", "cifs", "smb", "vfat", "exfat", "msdos", "9p", "virtiofs", "vboxsf")
_open: "OrderedDict[StoredFile, int]" = OrderedDict()
_heads_compared: "set[StoredFile]" = set()


class SourceChangedError(DataError):
    """A file changed under a run, or its storage failed. No sample is at fault, so `skip` does not cover it."""


def storage_failure(label: str, error: OSError) -> SourceChangedError:
    """What to raise where the system refuses to open or read a source's file."""
    if isinstance(error, FileNotFoundError):
        return SourceChangedError(f"{label} was removed after its source was made. Leave files alone during a run.")
    cause = os.strerror(error.errno) if error.errno else error
    return SourceChangedError(f"Cannot read {label}: {cause}. Check the file's permissions, and its disk or mount.")


@dataclass(frozen=True)
class StoredFile:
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
            with _opened(path) as descriptor:
                head = _head_of(descriptor)
        except OSError as error:
            raise storage_failure(path, error) from None
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns, head)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A server may open it long after the process that filled the cache has ended.
        in_use.hold(os.path.dirname(self.path))

    def descriptor(self) -> int:
        """A read-only descriptor, good until MAX_OPEN other files have been used."""
        descriptor = _open.get(self)
        if descriptor is not None:
            _open.move_to_end(self)
            return descriptor
        if len(_open) >= MAX_OPEN:
            os.close(_open.popitem(last=False)[1])
        try:
            descriptor = _open[self] = _open_for_reading(self.path)
        except OSError as error:
            raise storage_failure(self.path, error) from None
        # Whatever has taken the file's place would fail to be read, or to be parsed, in more confusing ways.
        self._check(descriptor)
        return descriptor

    def will_need(self, offset: int, size: int) -> None:
        """A hint, so any error is left to the read."""
        with suppress(OSError, DataError):
            for start in range(offset, min(offset + size, self.size), MAX_HINT) if offset >= 0 else ():
                os.posix_fadvise(self.descriptor(), start, min(offset + size - start, MAX_HINT), os.POSIX_FADV_WILLNEED)

    def check(self) -> None:
        """Raise unless the file behind `descriptor()` is as it was. Call it after a read, which it then vouches for."""
        self._check(self.descriptor())

    def check_path(self) -> None:
        """As `check`, for a reader that opens the file by its name."""
        self._check(None)

    def read_all(self) -> bytes:
        """The whole file as it was, with no descriptor kept."""
        try:
            with _opened(self.path) as descriptor:
                data = b""
                while len(data) < self.size and (more := os.read(descriptor, self.size - len(data))):
                    data += more
                self._check(descriptor)
        except OSError as error:
            raise storage_failure(self.path, error) from None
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
            with _opened(self.path) as own:
                return self._matches(status, own)
        if self.head is not None:
            if self.head != _head_of(descriptor):
                return False
            _heads_compared.add(self)
        return True


class StoredFiles:
    """Any number of files below `root`, in a few flat buffers. None is opened until it is read.

    A million Python objects would be copied into every worker, page by page, as their reference counts changed.
    """

    def __init__(self, root: str) -> None:
        self.root = os.path.join(root, "")
        self._text, self._edges = bytearray(), array("q", [0])
        self.sizes, self._mtimes, self._inodes, self._ctimes = array("q"), array("q"), array("Q"), array("q")

    def add(self, relative: str) -> None:
        status = status_of(self.root + relative)
        self._text += os.fsencode(relative)
        self._edges.append(len(self._text))
        self.sizes.append(status.st_size)
        self._mtimes.append(status.st_mtime_ns)
        self._inodes.append(status.st_ino)
        self._ctimes.append(status.st_ctime_ns)

    def __len__(self) -> int:
        return len(self.sizes)

    def relative(self, row: int) -> str:
        return os.fsdecode(bytes(self._text[self._edges[row] : self._edges[row + 1]]))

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
    while _open:
        os.close(_open.popitem()[1])


def _open_for_reading(path: str) -> int:
    # Opening must not block if a pipe has taken the file's place.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = _open_for_reading(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _head_of(descriptor: int) -> int:
    return xxh3_64_intdigest(os.pread(descriptor, HEAD_BYTES, 0))
