"""The one interface behind every format: an array whose first axis is the sample axis."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shmfeed.errors import DataError, UsageError
from shmfeed.storage.files import StoredFile

Indices: TypeAlias = NDArray[np.int64]
AnyArray: TypeAlias = NDArray[Any]
#: A part of an array: one slice, with a start and a stop, for each axis.
Box: TypeAlias = tuple[slice, ...]


class CorruptError(DataError):
    """Some stored bytes do not decode. It will be so on every try, and the rest of the file may be sound."""


Piece: TypeAlias = tuple[Box, AnyArray | CorruptError]


class Forgetful:
    """Pickles and copies leave out cached properties, so that reading a source does not change how it travels."""

    def __getstate__(self) -> dict[str, Any]:
        kind = type(self)
        return {
            key: value for key, value in vars(self).items() if type(getattr(kind, key, None)) is not cached_property
        }


class Array(Forgetful, ABC):
    """One array of one file, described when the source is made and read in the workers.

    It is pickled to the template, and workers inherit it by fork, so it holds no open file until it is read.
    """

    #: The file, or None for what has none. Paired shards are matched by it.
    path: str | None = None
    #: The array's name in messages, such as `train.h5['images']`.
    label: str
    shape: tuple[int, ...]
    #: In native byte order. `object` means that each row is a Python value: an array of any shape, or text.
    dtype: np.dtype[Any]
    #: Consecutive rows, counted from row 0, that are decoded together. 1 where a row can be read alone.
    chunk_rows: int = 1
    #: Whether rows are costly to decode, so that it pays to keep them and to split a batch among workers.
    decoded: bool = False
    #: Heap that one worker needs to read it: a decoder's buffers and its library's state.
    scratch_bytes: int = 0
    #: Whether it has no random access at all, so that it must be read from `cache.unpacked(array)`.
    must_unpack: bool = False
    #: The rows that follow an empty row of the file, which was dropped. No sliding sample spans such a gap.
    gaps: Indices = np.empty(0, np.int64)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @abstractmethod
    def read_into(self, rows: Indices, out: AnyArray) -> None:
        """Fill the C-contiguous `out` with `rows`, which come in any order and may repeat.

        Raises DataError, naming the file and the place, for what cannot be read.
        """

    def get(self, row: int, /) -> Any:
        """One row. Where rows are objects, it may be the very one that the source holds."""
        out = np.empty((1, *self.shape[1:]), self.dtype)
        self.read_into(np.array([row]), out)
        return out[0]

    def sample(self, row: int) -> Any:
        """One row, which the caller may write to."""
        value = self.get(row)
        if self.dtype.hasobject:
            # What cannot be copied, such as an open file, is handed over as it is.
            with suppress(TypeError, RuntimeError, copy.Error):
                return copy.deepcopy(value)
        return value

    def row_paths(self, rows: Indices) -> list[str] | None:
        """The file of each of these rows, where every row is a file of its own."""
        return None

    def will_need(self, low: int, high: int) -> None:
        """Have the kernel start reading those rows from the disk."""

    def describe(self, row: int) -> str:
        """Where a row comes from, for a message."""
        return f"row {row} of {self.label}"

    def prepare(self) -> None:
        """Import and load, once in the template, what workers should share instead of loading each."""

    def paired_with(self, others: "Sequence[Array]") -> "Array":
        """This array, or a copy that checks each row against the same row of the others."""
        return self

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        """The files that its values come from, and a tag that no other array of those files has."""
        files = [StoredFile.at(self.path)] if self.path else []
        return files, f"{type(self).__name__} {self.label} {self.shape} {self.dtype}"

    def pieces(self, cells: int) -> Iterator[Piece]:
        """All of the array, in the order cheapest to read, in boxes of about `cells` elements at most."""
        unit = 1 if self.must_unpack else self.chunk_rows
        # The size of a ragged row is unknown until it is read.
        count = 1 if self.dtype.hasobject else cells // max(1, math.prod(self.shape[1:]) * unit)
        step = max(1, count) * unit
        for low in range(0, len(self), step):
            yield from self._row_pieces(low, min(low + step, len(self)))

    def _row_pieces(self, low: int, high: int) -> Iterator[Piece]:
        box = (slice(low, high), *(slice(0, size) for size in self.shape[1:]))
        values = np.empty((high - low, *self.shape[1:]), self.dtype)
        try:
            self.read_into(np.arange(low, high), values)
        except CorruptError as error:
            if high - low <= self.chunk_rows:
                yield box, error
            else:
                for start in range(low, high, self.chunk_rows):
                    yield from self._row_pieces(start, min(start + self.chunk_rows, high))
        else:
            yield box, values


class InMemory(Array):
    """A NumPy array that is already in memory."""

    def __init__(self, values: AnyArray, label: str = "a NumPy array") -> None:
        if values.ndim == 0:
            raise UsageError(f"{label} is a scalar, which has no rows. Give an array with a sample axis.")
        self.values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        self.label, self.shape, self.dtype = label, values.shape, self.values.dtype

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        # The default mode would gather into a temporary first.
        self.values.take(rows, 0, out, "clip")
