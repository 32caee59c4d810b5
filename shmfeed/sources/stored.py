"""A source file, as it was when the source was made: its descriptor, and the check that it has not changed."""

import os
import stat
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from shmfeed.errors import DataError

# Thousands of shards must work under a limit of 256 descriptors, beside those of libhdf5 and user code.
MAX_OPEN = 96
# The kernel cuts a hint short at the device's read-ahead size, which is often this.
MAX_HINT = 128 << 10
_open: "OrderedDict[StoredFile, int]" = OrderedDict()


@dataclass(frozen=True)
class StoredFile:
    path: str
    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def at(cls, path: str) -> "StoredFile":
        try:
            status = os.stat(path)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except ValueError as error:
            raise DataError(f"Cannot read {path}: {error}. Check the path.") from None
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is not a regular file. Give a file, a glob or a list of files.")
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ino)

    def descriptor(self) -> int:
        """A read-only descriptor, good until MAX_OPEN other files have been used."""
        if self in _open:
            _open.move_to_end(self)
            return _open[self]
        if len(_open) >= MAX_OPEN:
            os.close(_open.popitem(last=False)[1])
        try:
            # Opening must not block if a pipe has taken the file's place.
            _open[self] = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise DataError(
                f"Cannot read {self.path}: {error.strerror}. Leave the file in place during a run."
            ) from None
        return _open[self]

    def will_need(self, offset: int, size: int) -> None:
        """A hint, so any error is left to the read."""
        with suppress(OSError, DataError):
            for start in range(offset, min(offset + size, self.size), MAX_HINT) if offset >= 0 else ():
                os.posix_fadvise(self.descriptor(), start, min(offset + size - start, MAX_HINT), os.POSIX_FADV_WILLNEED)

    def check(self) -> None:
        """Raise unless the file is as it was. Call it after a read, which it then vouches for."""
        status = os.fstat(self.descriptor())
        if (status.st_size, status.st_mtime_ns, status.st_ino) != (self.size, self.mtime_ns, self.inode):
            what = "truncated" if status.st_size < self.size else "rewritten or replaced"
            raise SourceChangedError(
                f"{self.path} was {what} after its source was made. "
                "Leave files alone during a run, and make the source again after they change."
            )


class SourceChangedError(DataError):
    """A file changed under a run. No sample is at fault, so `on_error="skip"` does not cover it."""


def close_all() -> None:
    """Close this process's descriptors, after it has read a source for itself and not for a server."""
    while _open:
        os.close(_open.popitem()[1])
