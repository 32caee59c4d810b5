"""The tuned path: rows that lie one after another in a file, read by the kernel straight into place."""

import mmap
import os
from itertools import repeat
from random import SystemRandom
from resource import RUSAGE_THREAD, getrusage
from typing import Any

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, Array, Indices
from shmfeed.storage.files import SourceChangedError, StoredFile, storage_failure

# Below this, a system call costs more than the row's copy, and a disk reads a whole page anyway.
TINY_ROW = 4096
# A mapping costs each worker page tables of 1/512 of its size. This much is affordable at any worker count.
MAX_MAPPED = 256 << 20
# Ascending tiny rows are read as one span, and picked from it, where the span is no larger than this.
MAX_SPAN = 1 << 20
# One read returns at most 2 GiB.
MAX_READ = 1 << 30


def _disk_activity() -> int:
    """Grows when this thread reads from storage, or waits for it."""
    usage = getrusage(RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw


class Contiguous(Array):
    """C-ordered rows from byte `offset` of a file. `stride` is the bytes between rows, where they have gaps."""

    #: Whether this process's last read went to the disk. Rows in the page cache need no hints.
    _cold = True

    def __init__(
        self,
        file: StoredFile,
        label: str,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        stride: int | None = None,
    ) -> None:
        self.file, self.path, self.label, self.offset, self.shape = file, file.path, label, offset, shape
        self.stored_dtype, self.dtype = dtype, dtype.newbyteorder("=")
        self.stride = self.row_bytes if stride is None else stride
        self.end = offset + (len(self) - 1) * self.stride + self.row_bytes
        self._mapped: AnyArray | None = None
        if len(self) and self.end > file.size:
            raise DataError(
                f"{label} should end at byte {self.end:,}, but the file has {file.size:,}. "
                "It is truncated or its header is damaged: copy or write it again."
            )

    def is_cached(self) -> bool:
        """Whether the rows seem to be in the page cache, judging by a few places."""
        before, chance = _disk_activity(), SystemRandom()
        try:
            # At random places, since looking brings them into the cache.
            places = (chance.randint(self.offset, max(self.end - 1, self.offset)) for _ in range(16))
            return all(os.pread(self.file.descriptor(), 1, at) and _disk_activity() == before for at in places)
        except OSError:
            return False

    def map(self) -> None:
        """Gather from a mapping from now on, which costs no system call for each row."""
        if self.row_bytes and len(self) and self.stride == self.row_bytes:
            skip = self.offset % mmap.ALLOCATIONGRANULARITY
            start = self.offset - skip
            self.file.check()
            mapping = mmap.mmap(self.file.descriptor(), self.end - start, prot=mmap.PROT_READ, offset=start)
            mapping.madvise(mmap.MADV_WILLNEED)
            self._mapped = np.ndarray((len(self), self.row_bytes), np.uint8, mapping, skip)

    def will_need(self, low: int, high: int) -> None:
        self.file.will_need(self.offset + low * self.stride, (high - low) * self.stride)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        """As for any Array. Where `out` has room for more, each of `rows` starts a run that fills its share."""
        if not out.size:
            return
        raw = out.reshape(len(rows), -1).view(np.uint8)
        try:
            if self._mapped is not None:
                # Touching a mapping past the end of a truncated file would be a SIGBUS.
                self.file.check()
                self._gather(self._mapped, rows, raw)
            else:
                self._read(rows, raw)
        except OSError as error:
            raise storage_failure(self.label, error) from None
        self.file.check()
        if self.stored_dtype != self.dtype:
            out[...] = out.view(self.stored_dtype)

    def _gather(self, mapped: AnyArray, rows: Indices, raw: AnyArray) -> None:
        width = raw.shape[1]
        if width == self.row_bytes:
            mapped.take(rows, 0, raw, "clip")
        else:
            source, target = mapped.reshape(-1).data, raw.reshape(-1).data
            for place, start in zip(range(0, raw.size, width), (rows * self.stride).tolist(), strict=True):
                target[place : place + width] = source[start : start + width]

    def _read(self, rows: Indices, raw: AnyArray) -> None:
        first, span = int(rows[0]), int(rows[-1] - rows[0]) + 1
        if 0 < span < 64 * len(rows) and raw.shape[1] == self.stride:
            steps = rows[1:] - rows[:-1]
            if span == len(rows) and (steps == 1).all():
                return self._fill(raw.reshape(-1), self.offset + first * self.stride)
            if self.stride < TINY_ROW and span * self.stride <= MAX_SPAN and (steps >= 0).all():
                scratch = np.empty((span, self.stride), np.uint8)
                self._fill(scratch.reshape(-1), self.offset + first * self.stride)
                scratch.take(rows - first, 0, raw, "clip")
                return None
        descriptor, offsets = self.file.descriptor(), (rows * self.stride + self.offset).tolist()
        before = _disk_activity()
        for offset in offsets if Contiguous._cold else ():
            self.file.will_need(offset, raw.shape[1])
        if sum(map(os.preadv, repeat(descriptor), zip(raw), offsets)) != raw.size:
            for row, offset in zip(raw, offsets, strict=True):
                self._fill(row, offset)
        Contiguous._cold = _disk_activity() != before
        return None

    def _fill(self, raw: AnyArray, offset: int) -> None:
        descriptor, done = self.file.descriptor(), 0
        while done < raw.size:
            count = os.preadv(descriptor, (raw[done : done + MAX_READ].data,), offset + done)
            if not count:
                self.file.check()
                raise SourceChangedError(f"{self.label} ends early, at byte {offset + done:,}. Copy the file again.")
            done += count
