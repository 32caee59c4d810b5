"""The one interface behind every format: an array whose first axis is the sample axis."""

import math
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shmfeed.errors import UsageError

Indices: TypeAlias = NDArray[np.int64]
AnyArray: TypeAlias = NDArray[Any]


class Array(ABC):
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

    def describe(self, row: int) -> str:
        """Where a row comes from, for a message."""
        return f"row {row} of {self.label}"

    def prepare(self) -> None:  # noqa: B027
        """Import and load, once in the template, what workers should share instead of loading each."""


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
