"""Arrays stored as one run of elements: read in place where rows are whole, else streamed to the cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats import boxes
from shmfeed.formats.array import AnyArray, FileArray, Indices, Piece, native
from shmfeed.formats.container import Variable, axis_order, reading
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.derived import Reshaped
from shmfeed.formats.unpack import unpacked
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import STEP_BYTES, Packing, Plain, exactly, finish, skip


class Sequential(FileArray):
    """An array that can be read only from start to end, by `pieces`. Rows come from its copy in the cache."""

    decoded = must_unpack = True

    def __init__(self, file: StoredFile, label: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.file, self.path, self.label = file, file.path, label
        self.shape, self.dtype = shape, native(dtype)
        self.chunk_rows = max(1, shape[0])

    @cached_property
    def _copy(self) -> FileArray:
        return unpacked(self)

    def prepare(self) -> None:
        _ = self._copy

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if self.dtype.hasobject or len(rows) != len(self) or (rows != np.arange(len(rows))).any():
            return self._copy.read_into(rows, out)
        # Whoever wants all of it at once needs no copy on disk.
        for box, values in self.pieces(max(1, STEP_BYTES // self.dtype.itemsize)):
            out[box] = values
        # A zip archive is opened by its name, which may since have passed to another file than the one kept open.
        return self.file.check_path()


class Streamed(Sequential):
    def __init__(
        self,
        packing: Packing,
        label: str,
        offset: int,
        stored_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        order: tuple[int, ...],
    ) -> None:
        super().__init__(packing.file, label, tuple(stored_shape[axis] for axis in order), dtype)
        self.packing, self.offset, self.order = packing, offset, order
        self.stored_shape, self.stored_dtype = stored_shape, dtype

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return [self.file], f"{self.packing} {self.offset} {self.shape} {self.order} {self.stored_dtype}"

    def pieces(self, cells: int) -> Iterator[Piece]:
        with reading(self.label), self.packing.open() as stream:
            skip(stream, self.offset)
            for box in boxes.cover(self.stored_shape, [1] * len(self.shape), cells):
                sides = boxes.shape_of(box)
                raw = exactly(stream, math.prod(sides) * self.dtype.itemsize)
                values = np.frombuffer(raw, self.stored_dtype).reshape(sides).transpose(self.order)
                yield tuple(box[axis] for axis in self.order), values
            finish(stream)


class Produced(Sequential):
    """The rows that `produce()` yields. It must be picklable, and `tag` tell it from others of this label."""

    def __init__(
        self,
        file: StoredFile,
        label: str,
        length: int,
        dtype: np.dtype[Any],
        produce: Callable[[], Iterator[Any]],
        tag: str = "",
    ) -> None:
        super().__init__(file, label, (length,), dtype)
        self.produce, self.tag = produce, tag

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return [self.file], f"{self.label} {self.tag}"

    def pieces(self, cells: int) -> Iterator[Piece]:
        with reading(self.label):
            rows = self.produce()
            step = 1 if self.dtype.hasobject else cells
            for low in range(0, len(self), step):
                values = np.fromiter(rows, self.dtype, min(step, len(self) - low))
                yield (slice(low, low + len(values)),), values
            # Running to its end lets it verify a checksum.
            next(rows, None)


def flat_variable(
    packing: Packing,
    label: str,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    fortran: bool = False,
) -> Variable:
    """The array whose elements begin `offset` bytes into `packing`."""
    stored_shape = shape[::-1] if fortran else shape

    def along(axis: int) -> FileArray:
        if (size := math.prod(shape) * dtype.itemsize) and offset + size > packing.capacity:
            raise DataError(
                f"{label} claims {size:,} bytes for {shape} {dtype}, more than the file holds. "
                "It is truncated or its header is damaged: copy or write it again."
            )
        order = axis_order(len(shape), axis, fortran)
        if isinstance(packing, Plain) and (array := _in_place(packing, label, offset, stored_shape, dtype, order)):
            return array
        return Streamed(packing, label, offset, stored_shape, dtype, order)

    layout = "contiguous" if isinstance(packing, Plain) else "one compressed stream"
    return Variable(label, shape, native(dtype), f"{layout}, Fortran order" if fortran else layout, along)


def _in_place(
    plain: Plain,
    label: str,
    offset: int,
    stored_shape: tuple[int, ...],
    dtype: np.dtype[Any],
    order: tuple[int, ...],
) -> FileArray | None:
    """A reader of the file itself, where each row is one stretch of it."""
    shape = tuple(stored_shape[axis] for axis in order)
    if order[0] and (plain.gaps or math.prod(stored_shape[: order[0]]) > 1):
        return None
    start, stride = plain.start + offset, plain.gaps[1] if plain.gaps else None
    moved = [axis for axis in order[1:] if stored_shape[axis] > 1]
    if moved == sorted(moved):
        return Contiguous(plain.file, label, start, shape, dtype, stride)
    kept = [order[0], *sorted(order[1:])]
    rows = Contiguous(plain.file, label, start, tuple(stored_shape[axis] for axis in kept), dtype, stride)
    return Reshaped(rows, methodcaller("transpose", [kept.index(axis) for axis in order]), shape, str(order))
