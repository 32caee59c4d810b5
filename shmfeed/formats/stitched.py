"""The reader of a virtual dataset whose sources join end to end. It needs no libhdf5."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmfeed.formats import packed
from shmfeed.formats.array import AnyArray, FileArray, Indices, Piece
from shmfeed.formats.derived import Derived
from shmfeed.formats.joined import Joined
from shmfeed.formats.library import Address
from shmfeed.storage.files import StoredFile


class Part(Derived):
    """A run of the rows of `source`, or, where `stacked`, all of them as one row."""

    def __init__(self, source: FileArray, run: range, stacked: bool) -> None:
        super().__init__([source], f"{run} {stacked}")
        self.source, self.run, self.stacked = source, run, stacked
        self.shape = (1, *source.shape) if stacked else (len(run), *source.shape[1:])
        self.chunk_rows = 1 if stacked else min(source.chunk_rows, len(run))

    def will_need(self, low: int, high: int) -> None:
        if not self.stacked:
            self.source.will_need(low + self.run.start, high + self.run.start)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if not self.stacked:
            self.source.read_into(rows + self.run.start, out)
        elif len(rows):
            self.source.read_into(np.arange(len(self.source)), out[0])
            out[1:] = out[0]

    def pieces(self, cells: int) -> Iterator[Piece]:
        whole = not self.stacked and len(self) == len(self.source)
        return self.source.pieces(cells) if whole else super().pieces(cells)


class Stitched(Joined, FileArray):
    parts: Sequence[Part]

    def __init__(self, address: Address, label: str, parts: Sequence[Part]) -> None:
        super().__init__(packed.compact(parts, len(parts)))
        self.address, self.path, self.label = address, address.files[0].path, label
        self.ready = all(part.ready for part in parts)
        self.table_bytes = packed.shared_bytes(self.parts) + packed.private_bytes(self.parts)
        self.scratch_bytes += packed.private_bytes(self.parts)

    # A row is named as the virtual dataset's, not as its source's.
    describe = FileArray.describe

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        files = [*self.address.files, *(file for part in self.parts for file in part.origin()[0])]
        return list(dict.fromkeys(files)), f"{self.address.name} joined"

    def pieces(self, cells: int) -> Iterator[Piece]:
        for part, first in zip(self.parts, self.edges.tolist(), strict=False):
            for (along, *across), values in part.pieces(cells):
                yield (slice(along.start + first, along.stop + first), *across), values
