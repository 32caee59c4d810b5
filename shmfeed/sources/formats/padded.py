"""An array that is stored smaller than it is, as a NetCDF 4 variable that stops short of an unlimited dimension."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmfeed.sources.array import AnyArray, Array, Indices, Piece
from shmfeed.sources.formats.flat import boxes
from shmfeed.sources.stored import StoredFile


class Padded(Array):
    """`source` in the first corner of `shape`, and elsewhere `fill`, which is an array without axes."""

    def __init__(self, source: Array, shape: tuple[int, ...], fill: AnyArray) -> None:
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
                values = np.broadcast_to(self.fill, [side.stop - side.start for side in box])
                moved = slice(box[axis].start + end, box[axis].stop + end)
                yield (*box[:axis], moved, *box[axis + 1 :]), values
