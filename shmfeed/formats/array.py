"""The interfaces between formats and sources: an array whose first axis is the sample axis."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shmfeed.errors import DataError, UsageError
from shmfeed.formats import boxes
from shmfeed.formats.boxes import Box
from shmfeed.storage.files import StoredFile

Indices: TypeAlias = NDArray[np.int64]
AnyArray: TypeAlias = NDArray[Any]

# Reading needs a few numbers of heap for each row, so no more rows than this are asked for at once.
MAX_ROWS_AT_ONCE = 1 << 15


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
    """Rows, wherever they come from: described when the source is made, and read in the workers.

    It may be pickled, and workers inherit it by fork, so it holds no open file. Each way to read faster is a method
    with a default that is right for any array.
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
    #: Whether it has no random access at all, so that it must be read from `unpack.unpacked(array)`.
    must_unpack: bool = False
    #: Whether a row is one stretch of a file, delivered as it is. Tiny rows of this kind are shuffled in blocks.
    verbatim: bool = False
    #: What `mapped` would map, or 0 if it has nothing to map.
    mappable_bytes: int = 0
    #: The size of the tables that describe it, such as that of its chunks.
    table_bytes: int = 0
    #: Whether `prepare` is known to have nothing to do.
    ready: bool = False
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

    def read_runs(self, starts: Indices, length: int, out: AnyArray) -> None:
        """As `read_into`, for `length` consecutive rows from each of `starts`."""
        if length == 1:
            self.read_into(starts, out)
        else:
            self.read_spread(starts, np.arange(length), out)

    def read_spread(self, starts: Indices, offsets: Indices, out: AnyArray) -> None:
        """As `read_into`, for the rows at `offsets` from each of `starts`."""
        span = len(offsets)
        step = max(1, MAX_ROWS_AT_ONCE // span)
        for low in range(0, len(starts), step):
            self.read_into((starts[low : low + step, None] + offsets).ravel(), out[low * span : (low + step) * span])

    def read(self, rows: Indices) -> AnyArray:
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        self.read_into(rows, out)
        return out

    def get(self, row: int, /) -> Any:
        """One row. Where rows are objects, it may be the very one that the source holds."""
        return self.read(np.array([row]))[0]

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

    def is_cached(self) -> bool:
        """Whether what `mapped` would map seems to be in the page cache."""
        return False

    def mapped(self) -> Self:
        """A copy that gathers rows from a mapping, which costs no system call for each row."""
        return self

    def describe(self, row: int) -> str:
        """Where a row comes from, for a message."""
        return f"row {row} of {self.label}"

    def prepare(self) -> None:
        """Import and load, once in the template, what workers should share instead of loading each."""

    def paired_with(self, others: "Sequence[Array]") -> "Array":
        """This array, or a copy that checks each row against the same row of the others."""
        return self


class FileArray(Array):
    """What a format makes of a header: values that lie in files, which can be read by boxes and copied to the cache."""

    @abstractmethod
    def origin(self) -> tuple[Sequence[StoredFile], str]:
        """The files that its values come from, and a tag that no other array of those files has."""

    def read_box(self, box: Box) -> AnyArray:
        return self.read(np.arange(box[0].start, box[0].stop))[:, *box[1:]]

    def pieces(self, cells: int) -> Iterator[Piece]:
        """All of the array, in the order cheapest to read, in boxes of about `cells` elements at most."""
        unit = 1 if self.must_unpack else self.chunk_rows
        # The size of a ragged row is unknown until it is read.
        count = 1 if self.dtype.hasobject else cells // max(1, math.prod(self.shape[1:]) * unit)
        step = max(1, count) * unit
        for low in range(0, len(self), step):
            yield from self._row_pieces(low, min(low + step, len(self)))

    def _row_pieces(self, low: int, high: int) -> Iterator[Piece]:
        box = (slice(low, high), *boxes.whole(self.shape[1:]))
        try:
            values = self.read(np.arange(low, high))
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

    ready = True

    def __init__(self, values: AnyArray, label: str = "a NumPy array") -> None:
        if values.ndim == 0:
            raise UsageError(f"{label} is a scalar, which has no rows. Give an array with a sample axis.")
        self.values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        self.label, self.shape, self.dtype = label, values.shape, self.values.dtype

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        # The default mode would gather into a temporary first.
        self.values.take(rows, 0, out, "clip")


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


def bare(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Without the notes that h5py attaches."""
    plain: np.dtype[Any] = np.lib.format.drop_metadata(dtype)  # type: ignore[attr-defined,unused-ignore]
    return plain


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return bare(dtype).newbyteorder("=")
