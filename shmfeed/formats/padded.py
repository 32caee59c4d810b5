"""An array that is stored smaller than it is, as a NetCDF 4 variable that stops short of an unlimited dimension."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmfeed.formats.array import AnyArray, Array, CorruptError, Indices, Piece
from shmfeed.formats.flat import boxes
from shmfeed.storage.files import StoredFile


class Padded(Array):
    """`source` in the first corner of `shape`, and elsewhere `fill`, an array without axes, or with None an error."""

    def __init__(self, source: Array, shape: tuple[int, ...], fill: AnyArray | None) -> None:
        self.source, self.shape, self.fill = source, shape, fill
        self.path, self.label, self.dtype = source.path, source.label, source.dtype
        self.chunk_rows, self.decoded = source.chunk_rows, source.decoded
        self.scratch_bytes = source.scratch_bytes + source.chunk_rows * source.row_bytes

    def prepare(self) -> None:
        self.source.prepare()

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        files, tag = self.source.origin()
        return files, f"{tag} padded to {self.shape}"

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        present = rows < len(self.source)
        if present.all() and self.shape[1:] == self.source.shape[1:]:
            self.source.read_into(rows, out)
            return
        if self.fill is None:
            raise self._unwritten()
        values = np.empty((present.sum(), *self.source.shape[1:]), self.dtype)
        self.source.read_into(rows[present], values)
        out[...] = self.fill
        out[:, *(slice(size) for size in self.source.shape[1:])][present] = values

    def pieces(self, cells: int) -> Iterator[Piece]:
        yield from self.source.pieces(cells)
        for axis, end in enumerate(self.source.shape):
            # What lies past the end of this axis, and within the axes before it.
            margin = (*self.source.shape[:axis], self.shape[axis] - end, *self.shape[axis + 1 :])
            for box in boxes(margin, [1] * len(margin), cells):
                lengths = [side.stop - side.start for side in box]
                values = self._unwritten() if self.fill is None else np.broadcast_to(self.fill, lengths)
                moved = slice(box[axis].start + end, box[axis].stop + end)
                yield (*box[:axis], moved, *box[axis + 1 :]), values

    def _unwritten(self) -> CorruptError:
        return CorruptError(
            f"{self.label} has the shape {self.shape}, but only {self.source.shape} was written, and its integers "
            "have no _FillValue to mark the rest as missing. Slice the source to the written rows, or add a _FillValue."
        )
