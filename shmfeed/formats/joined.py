"""The reader of a virtual dataset whose sources join end to end."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmfeed.formats.array import AnyArray, Array, Indices, Piece
from shmfeed.formats.library import Address
from shmfeed.sources.column import Column
from shmfeed.storage.files import StoredFile


class Part(Array):
    """A run of the rows of `source`, or, where `stacked`, all of them as one row."""

    def __init__(self, source: Array, run: range, stacked: bool) -> None:
        self.source, self.run, self.stacked = source, run, stacked
        self.label, self.dtype = source.label, source.dtype
        self.shape = (1, *source.shape) if stacked else (len(run), *source.shape[1:])
        self.chunk_rows = 1 if stacked else min(source.chunk_rows, len(run))

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if not self.stacked:
            self.source.read_into(rows + self.run.start, out)
        elif len(rows):
            self.source.read_into(np.arange(len(self.source)), out[0])
            out[1:] = out[0]


class Joined(Array):
    def __init__(self, address: Address, label: str, parts: Sequence[Part]) -> None:
        self.address, self.path, self.label, self.parts = address, address.files[0].path, label, parts
        self.column = Column.of(parts)
        self.shape, self.dtype = (len(self.column), *self.column.row_shape), self.column.dtype
        self.chunk_rows = self.column.chunk_rows
        self.decoded = any(part.source.decoded for part in parts)
        self.scratch_bytes = max(part.source.scratch_bytes for part in parts)

    def prepare(self) -> None:
        for part in self.parts:
            part.source.prepare()

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        files = [*self.address.files, *(file for part in self.parts for file in part.source.origin()[0])]
        return list(dict.fromkeys(files)), f"{self.address.name} joined"

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if len(rows):
            self.column.read_into(rows, out)

    def pieces(self, cells: int) -> Iterator[Piece]:
        for part, first in zip(self.parts, self.column.edges.tolist(), strict=False):
            whole = not part.stacked and len(part) == len(part.source)
            for (along, *across), values in (part.source if whole else part).pieces(cells):
                yield (slice(along.start + first, along.stop + first), *across), values
