"""Arrays stored as one run of elements: read in place where rows are whole, else streamed to the cache."""

import math
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import methodcaller
from typing import Any, Protocol

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, Array, Box, Indices, Piece
from shmfeed.formats.container import MAX_DEFLATE_RATIO, Variable, axis_order, native, reading
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.converted import Reshaped
from shmfeed.storage.files import StoredFile

STEP_BYTES = 1 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Packing(ABC):
    """A stretch of a file that holds bytes, perhaps compressed. Its `repr` is part of a key in the cache."""

    file: StoredFile

    @abstractmethod
    def open(self) -> AbstractContextManager[Readable]: ...

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The most bytes that it could hold."""


@dataclass(frozen=True)
class Plain(Packing):
    """`size` bytes from `start`. With `gaps`, in runs of `gaps[0]` bytes that begin `gaps[1]` apart."""

    file: StoredFile
    start: int
    size: int
    gaps: tuple[int, int] | None = None

    @property
    def capacity(self) -> int:
        return max(0, min(self.size, self.file.size - self.start))

    def open(self) -> "AbstractContextManager[PlainStream]":
        return nullcontext(PlainStream(self))


class PlainStream:
    def __init__(self, plain: Plain) -> None:
        self.plain, self.position = plain, 0

    def read(self, size: int) -> bytes:
        plain, parts = self.plain, []
        end = min(self.position + size, plain.capacity)
        run, stride = plain.gaps or (plain.size, 0)
        while self.position < end:
            index, within = divmod(self.position, run)
            offset = plain.start + index * stride + within
            parts.append(os.pread(plain.file.descriptor(), min(end - self.position, run - within), offset))
            if not parts[-1]:
                break
            self.position += len(parts[-1])
        return b"".join(parts)


@dataclass(frozen=True)
class Deflated(Packing):
    """A zlib stream of `size` bytes from `start`."""

    file: StoredFile
    start: int
    size: int

    @property
    def capacity(self) -> int:
        return self.size * MAX_DEFLATE_RATIO

    def open(self) -> AbstractContextManager[Readable]:
        return nullcontext(_Inflating(PlainStream(Plain(self.file, self.start, self.size))))


class _Inflating:
    def __init__(self, packed: Readable) -> None:
        self.packed, self.inflater = packed, zlib.decompressobj()

    def read(self, size: int) -> bytes:
        parts = []
        while size and not self.inflater.eof:
            data = self.inflater.unconsumed_tail or self.packed.read(1 << 15)
            parts.append(self.inflater.decompress(data, size))
            if not (data or parts[-1] or self.inflater.eof):
                raise EOFError("the compressed data ends early")
            size -= len(parts[-1])
        return b"".join(parts)


def exactly(stream: Readable, size: int) -> bytes:
    data = stream.read(size) if size >= 0 else b""
    if len(data) != size:
        raise EOFError(f"it ends early, with {len(data):,} bytes where {size:,} should follow")
    return data


def skip(stream: Readable, size: int) -> None:
    if isinstance(stream, PlainStream):
        stream.position += size
    else:
        for done in range(0, size, STEP_BYTES):
            exactly(stream, min(STEP_BYTES, size - done))


def finish(stream: Readable) -> None:
    """Read on to the end of a compressed stream, where its checksum is."""
    while not isinstance(stream, PlainStream) and stream.read(STEP_BYTES):
        pass


def boxes(shape: Sequence[int], unit: Sequence[int], cells: int) -> Iterator[Box]:
    """Cover `shape` in C order with boxes of whole `unit`s, each of at most `cells` elements or one unit."""
    tile = [max(1, min(pair)) for pair in zip(shape, unit, strict=True)]
    for axis in reversed(range(len(shape))):
        tile[axis] = max(1, min(shape[axis], tile[axis] * max(1, cells // math.prod(tile))))
        if tile[axis] < shape[axis]:
            break
    for corner in product(*map(range, [0] * len(shape), shape, tile)):
        yield tuple(slice(low, min(low + t, size)) for low, t, size in zip(corner, tile, shape, strict=True))


class Sequential(Array):
    """An array that can be read only from start to end, by `pieces`. Rows come from its copy in the cache."""

    decoded = must_unpack = True

    def __init__(self, file: StoredFile, label: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.file, self.path, self.label, self.shape, self.dtype = (
            file,
            file.path,
            label,
            shape,
            native(dtype),
        )
        self.chunk_rows = max(1, shape[0])

    @cached_property
    def _copy(self) -> Array:
        from shmfeed.storage.cache import unpacked  # Readers that need no cache do not pay for its imports.

        return unpacked(self)

    def prepare(self) -> None:
        _ = self._copy

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if self.dtype.hasobject or len(rows) != len(self) or (rows != np.arange(len(rows))).any():
            return self._copy.read_into(rows, out)
        # Whoever wants all of it at once needs no copy on disk.
        for box, values in self.pieces(max(1, STEP_BYTES // self.dtype.itemsize)):
            out[box] = values
        return self.file.check()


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
            for box in boxes(self.stored_shape, [1] * len(self.shape), cells):
                sides = [side.stop - side.start for side in box]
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

    def along(axis: int) -> Array:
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
    return Variable(label, shape, native(dtype), layout + ", Fortran order" * fortran, along)


def _in_place(
    plain: Plain,
    label: str,
    offset: int,
    stored_shape: tuple[int, ...],
    dtype: np.dtype[Any],
    order: tuple[int, ...],
) -> Array | None:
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
