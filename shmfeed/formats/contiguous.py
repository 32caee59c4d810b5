"""The tuned path: rows that lie one after another in a file, read by the kernel straight into place."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, FileArray, Indices
from shmfeed.formats.boxes import Box
from shmfeed.storage.files import StoredFile

# Below this, a system call costs more than the row's copy, and a disk reads a whole page anyway.
TINY_ROW = 4096
# Ascending tiny rows are read as one span, and picked from it, where the span is no larger than this.
MAX_SPAN = 1 << 20


class Contiguous(FileArray):
    """C-ordered rows from byte `offset` of a file. `stride` is the bytes between rows, where they have gaps."""

    verbatim = ready = True
    _mapping: AnyArray | None = None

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
        if self.stride == self.row_bytes:
            self.mappable_bytes = len(self) * self.stride
        end = offset + (len(self) - 1) * self.stride + self.row_bytes
        if len(self) and end > file.size:
            raise DataError(
                f"{label} should end at byte {end:,}, but the file has {file.size:,}. "
                "It is truncated or its header is damaged: copy or write it again."
            )

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return [self.file], f"{self.offset} {self.stride} {self.shape} {self.stored_dtype}"

    def is_cached(self) -> bool:
        return self.file.is_cached(self.offset, self.mappable_bytes)

    def mapped(self) -> Self:
        own = copy.copy(self)
        if self.mappable_bytes:
            mapping = self.file.map(self.offset, self.mappable_bytes)
            own._mapping = np.ndarray((len(self), self.stride), np.uint8, mapping)
        return own

    def will_need(self, low: int, high: int) -> None:
        self.file.will_need(self.offset + low * self.stride, (high - low) * self.stride)

    def read_box(self, box: Box) -> AnyArray:
        """Of each row, only the stretch that the box's second axis spans is read."""
        if len(box) == 1 or box[1] == slice(0, self.shape[1]):
            return super().read_box(box)
        start = self.offset + box[1].start * math.prod(self.shape[2:]) * self.dtype.itemsize
        shape = (len(self), box[1].stop - box[1].start, *self.shape[2:])
        narrower = Contiguous(self.file, self.label, start, shape, self.stored_dtype, self.stride)
        return narrower.read_box((box[0], slice(0, shape[1]), *box[2:]))

    def read_runs(self, starts: Indices, length: int, out: AnyArray) -> None:
        if self.mappable_bytes:
            self.read_into(starts, out)
        else:
            super().read_runs(starts, length, out)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        """Where `out` has room for more, each of `rows` starts a stretch of the file that fills its share."""
        if not out.size:
            return
        raw = out.reshape(len(rows), -1).view(np.uint8)
        if self._mapping is None:
            self._read(rows, raw)
        else:
            self.file.check()
            self._gather(self._mapping, rows, raw)
        self.file.check()
        if self.stored_dtype != self.dtype:
            out[...] = out.view(self.stored_dtype)

    def _gather(self, mapping: AnyArray, rows: Indices, raw: AnyArray) -> None:
        width = raw.shape[1]
        if width == self.stride:
            mapping.take(rows, 0, raw, "clip")
        else:
            source, target = mapping.reshape(-1).data, raw.reshape(-1).data
            for place, start in zip(range(0, raw.size, width), (rows * self.stride).tolist(), strict=True):
                target[place : place + width] = source[start : start + width]

    def _read(self, rows: Indices, raw: AnyArray) -> None:
        first, span = int(rows[0]), int(rows[-1] - rows[0]) + 1
        if 0 < span < 64 * len(rows) and raw.shape[1] == self.stride:
            steps = rows[1:] - rows[:-1]
            if span == len(rows) and (steps == 1).all():
                self.file.read_into(self.offset + first * self.stride, raw.reshape(-1))
                return
            if self.stride < TINY_ROW and span * self.stride <= MAX_SPAN and (steps >= 0).all():
                scratch = np.empty((span, self.stride), np.uint8)
                self.file.read_into(self.offset + first * self.stride, scratch.reshape(-1))
                scratch.take(rows - first, 0, raw, "clip")
                return
        self.file.read_ranges((rows * self.stride + self.offset).tolist(), raw, raw.size)
