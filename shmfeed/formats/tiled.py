"""Arrays that are stored as a grid of chunks, whoever decodes them."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmfeed.formats import boxes
from shmfeed.formats.array import AnyArray, CorruptError, FileArray, Piece, native
from shmfeed.formats.boxes import Box
from shmfeed.storage.files import StoredFile


class Grid(NamedTuple):
    """An array as it is stored."""

    #: Its own file, and then any that hold its data.
    files: tuple[StoredFile, ...]
    #: Tells it from the other arrays of those files.
    name: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]


class Tiled(FileArray):
    """`order` gives the stored axis behind each of ours. `shape` and `chunks` are in ours."""

    def __init__(self, grid: Grid, label: str, order: tuple[int, ...]) -> None:
        self.grid, self.path, self.label, self.order = grid, grid.files[0].path, label, order
        self.shape = tuple(grid.shape[axis] for axis in order)
        self.chunks = tuple(grid.chunks[axis] for axis in order)
        self.dtype = native(grid.dtype)
        self.chunk_rows = max(1, min(self.chunks[0], len(self)))
        self.chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize

    @abstractmethod
    def read_box(self, box: Box) -> AnyArray:
        """Only the chunks that it touches are decoded."""

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return self.grid.files, f"{self.grid.name} {self.order}"

    def pieces(self, cells: int) -> Iterator[Piece]:
        for box in boxes.cover(self.shape, self.chunks, cells):
            try:
                yield box, self.read_box(box)
            except CorruptError:
                # Chunk by chunk, so that only the rows of the bad ones are lost.
                for place in boxes.places(box, self.chunks):
                    chunk = boxes.overlap(box, place, self.chunks)
                    try:
                        yield chunk, self.read_box(chunk)
                    except CorruptError as error:
                        yield chunk, error

    def corrupt(self, low: int, high: int, cause: object) -> CorruptError:
        for file in self.grid.files:
            file.check_path()
        height = self.chunks[0]
        first, last = low - low % height, min(high + -high % height, len(self)) - 1
        return CorruptError(
            f"{self.label} has a corrupt chunk in rows {first} to {last}: {cause}. "
            'Copy or write the file again, or give the Pipeline on_error="skip" to train without them.'
        )
