"""Arrays whose values come from other arrays: by a cast, a scale, a field, a transpose, or with padding."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from shmfeed.formats import boxes
from shmfeed.formats.array import AnyArray, CorruptError, FileArray, Indices, Piece, grouped
from shmfeed.storage.files import StoredFile

# Rows are converted this many bytes at a time, which stays in the processor's cache and bounds the heap.
STEP_BYTES = 1 << 19


class Derived(FileArray):
    """It is stored as its parts are, and keeps their fast paths. `tag` tells it from all else made of those parts."""

    def __init__(self, parts: Sequence[FileArray], tag: str) -> None:
        first = parts[0]
        self.parts, self.tag = parts, tag
        self.path, self.label, self.shape, self.dtype = first.path, first.label, first.shape, first.dtype
        self.chunk_rows, self.decoded = first.chunk_rows, first.decoded
        self.ready = all(part.ready for part in parts)
        self.scratch_bytes = sum(part.scratch_bytes for part in parts)
        self.mappable_bytes = sum(part.mappable_bytes for part in parts)
        self.table_bytes = sum(part.table_bytes for part in parts)

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        files, tag = self.parts[0].origin()
        return files, f"{tag} {self.tag} {self.dtype}"

    def prepare(self) -> None:
        for part in self.parts:
            part.prepare()

    def will_need(self, low: int, high: int) -> None:
        for part in self.parts:
            part.will_need(low, high)

    def is_cached(self) -> bool:
        return all(part.is_cached() for part in self.parts)

    def mapped(self) -> Self:
        own = copy.copy(self)
        own.parts = [part.mapped() for part in self.parts]
        return own


class Converted(Derived):
    """`convert(*parts)`, element by element. It must be picklable."""

    def __init__(
        self,
        parts: Sequence[FileArray],
        convert: Callable[..., AnyArray],
        dtype: np.dtype[Any],
        tag: str,
        label: str | None = None,
    ) -> None:
        super().__init__(parts, tag)
        self.convert, self.label, self.must_unpack = convert, label or self.label, parts[0].must_unpack
        self.shape, self.dtype = self.shape + dtype.shape, dtype.base
        widest = max(1, self.row_bytes, *(part.row_bytes for part in parts))
        unit = 1 if self.must_unpack else self.chunk_rows
        self.step = max(1, STEP_BYTES // (widest * unit)) * unit
        self.scratch_bytes += 3 * self.step * widest

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        for chosen in self._steps(rows):
            out[chosen] = self._converted(rows[chosen], 1)

    def read_runs(self, starts: Indices, length: int, out: AnyArray) -> None:
        count = self.step // length
        if not count or not self.mappable_bytes:
            super().read_runs(starts, length, out)
            return
        for low in range(0, len(starts), count):
            out[low * length : (low + count) * length] = self._converted(starts[low : low + count], length)

    def _converted(self, starts: Indices, length: int) -> AnyArray:
        values = [np.empty((len(starts) * length, *part.shape[1:]), part.dtype) for part in self.parts]
        for part, target in zip(self.parts, values, strict=True):
            part.read_runs(starts, length, target)
        return self.convert(*values)

    def _steps(self, rows: Indices) -> Sequence[slice | Indices]:
        """Positions in `rows`, divided so that no chunk is decoded twice."""
        if self.must_unpack and len(rows) == len(self):
            return [slice(None)]
        if self.chunk_rows == 1 or self.must_unpack:
            return [slice(low, low + self.step) for low in range(0, len(rows), self.step)]
        return [positions for _, positions in grouped(rows // self.step)]

    def pieces(self, cells: int) -> Iterator[Piece]:
        added = boxes.whole(self.shape[len(self.parts[0].shape) :])
        cells = max(1, cells * self.dtype.itemsize // max(self.dtype.itemsize, self.parts[0].dtype.itemsize))
        for pieces in zip(*(part.pieces(cells) for part in self.parts), strict=True):
            values = [piece[1] for piece in pieces]
            errors = [value for value in values if isinstance(value, CorruptError)]
            yield pieces[0][0] + added, errors[0] if errors else self.convert(*values)


class Reshaped(Converted):
    """As `Converted`, for a function of whole rows, which may change their shape."""

    def __init__(
        self, part: FileArray, convert: Callable[[AnyArray], AnyArray], shape: tuple[int, ...], tag: str
    ) -> None:
        super().__init__([part], convert, part.dtype, tag)
        self.shape = shape

    def pieces(self, cells: int) -> Iterator[Piece]:
        return FileArray.pieces(self, cells)


class Padded(Derived):
    """`source` in the first corner of `shape`, and elsewhere `fill`, an array without axes, or with None an error.

    A NetCDF 4 variable is stored so where it stops short of an unlimited dimension.
    """

    def __init__(self, source: FileArray, shape: tuple[int, ...], fill: AnyArray | None) -> None:
        super().__init__([source], f"padded to {shape}")
        self.shape, self.fill = shape, fill
        self.scratch_bytes += source.chunk_rows * source.row_bytes

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        (source,) = self.parts
        present = rows < len(source)
        if present.all() and self.shape[1:] == source.shape[1:]:
            source.read_into(rows, out)
            return
        if self.fill is None:
            raise self._unwritten()
        out[...] = self.fill
        out[:, *boxes.whole(source.shape[1:])][present] = source.read(rows[present])

    def pieces(self, cells: int) -> Iterator[Piece]:
        (source,) = self.parts
        yield from source.pieces(cells)
        for axis, end in enumerate(source.shape):
            # What lies past the end of this axis, and within the axes before it.
            margin = (*source.shape[:axis], self.shape[axis] - end, *self.shape[axis + 1 :])
            for box in boxes.cover(margin, [1] * len(margin), cells):
                values = self._unwritten() if self.fill is None else np.broadcast_to(self.fill, boxes.shape_of(box))
                moved = slice(box[axis].start + end, box[axis].stop + end)
                yield (*box[:axis], moved, *box[axis + 1 :]), values

    def _unwritten(self) -> CorruptError:
        return CorruptError(
            f"{self.label} has the shape {self.shape}, but only {self.parts[0].shape} was written, and its integers "
            "have no _FillValue to mark the rest as missing. Slice the source to the written rows, or add a _FillValue."
        )
