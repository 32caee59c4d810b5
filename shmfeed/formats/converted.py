"""Readers whose values are a function of other readers' values: a cast, a scale, a field, a transpose."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, Array, CorruptError, Indices, Piece
from shmfeed.storage.files import StoredFile

# Rows are converted this many bytes at a time, which stays in the processor's cache and bounds the heap.
STEP_BYTES = 1 << 19


class Converted(Array):
    """`convert(*parts)`, element by element. It must be picklable, and `tag` must tell it from any other."""

    def __init__(
        self,
        parts: Sequence[Array],
        convert: Callable[..., AnyArray],
        dtype: np.dtype[Any],
        tag: str,
        label: str | None = None,
    ) -> None:
        first = parts[0]
        self.parts, self.convert, self.tag = parts, convert, tag
        self.path, self.label = first.path, label or first.label
        self.shape, self.dtype = first.shape + dtype.shape, dtype.base
        self.chunk_rows, self.decoded, self.must_unpack = first.chunk_rows, first.decoded, first.must_unpack
        self._measure()

    def _measure(self) -> None:
        widest = max(1, self.row_bytes, *(part.row_bytes for part in self.parts))
        unit = 1 if self.must_unpack else self.chunk_rows
        self.step = max(1, STEP_BYTES // (widest * unit)) * unit
        self.scratch_bytes = sum(part.scratch_bytes for part in self.parts) + 3 * self.step * widest

    def prepare(self) -> None:
        for part in self.parts:
            part.prepare()

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        files, tag = self.parts[0].origin()
        return files, f"{tag} {self.tag} {self.dtype}"

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        for chosen in self._steps(rows):
            some = rows[chosen]
            values = [np.empty((len(some), *part.shape[1:]), part.dtype) for part in self.parts]
            for part, target in zip(self.parts, values, strict=True):
                part.read_into(some, target)
            out[chosen] = self.convert(*values)

    def _steps(self, rows: Indices) -> Sequence[slice | Indices]:
        """Positions in `rows`, divided so that no chunk is decoded twice."""
        if self.must_unpack and len(rows) == len(self):
            return [slice(None)]
        if self.chunk_rows == 1 or self.must_unpack:
            return [slice(low, low + self.step) for low in range(0, len(rows), self.step)]
        return [positions for _, positions in grouped(rows // self.step)]

    def pieces(self, cells: int) -> Iterator[Piece]:
        added = tuple(slice(0, size) for size in self.shape[len(self.parts[0].shape) :])
        cells = max(1, cells * self.dtype.itemsize // max(self.dtype.itemsize, self.parts[0].dtype.itemsize))
        for pieces in zip(*(part.pieces(cells) for part in self.parts), strict=True):
            values = [piece[1] for piece in pieces]
            errors = [value for value in values if isinstance(value, CorruptError)]
            yield pieces[0][0] + added, errors[0] if errors else self.convert(*values)


class Reshaped(Converted):
    """As `Converted`, for a function of whole rows, which may change their shape."""

    def __init__(self, part: Array, convert: Callable[[AnyArray], AnyArray], shape: tuple[int, ...], tag: str) -> None:
        super().__init__([part], convert, part.dtype, tag)
        self.shape = shape
        self._measure()

    def pieces(self, cells: int) -> Iterator[Piece]:
        return Array.pieces(self, cells)


def grouped(keys: Indices) -> Iterator[tuple[int, slice | Indices]]:
    """Each distinct key, ascending, with its positions: a slice wherever `keys` are sorted."""
    if not len(keys):
        return
    order = None if (keys[1:] >= keys[:-1]).all() else keys.argsort(kind="stable")
    if order is not None:
        keys = keys[order]
    cuts = (np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()
    for low, high in zip([0, *cuts], [*cuts, len(keys)], strict=True):
        yield int(keys[low]), slice(low, high) if order is None else order[low:high]


def stack_objects(label: str, rows: AnyArray) -> AnyArray:
    """Rows that each hold several strings or sequences, as one array a row."""
    out = np.empty(len(rows), object)
    for index, row in enumerate(rows):
        try:
            out[index] = row.flat[0] if row.size == 1 else np.array(row.tolist())
        except ValueError:
            raise DataError(
                f"A row of {label} holds several sequences of unequal lengths, which make no array. "
                "Store one sequence a row, or read the file with shmfeed.samples."
            ) from None
    return out
