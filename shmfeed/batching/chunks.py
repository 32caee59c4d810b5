"""A chunk: consecutive samples of an iterable, on their way from one worker to another. No client ever opens one.

Each sample is pickled as it comes, which is several times quicker than walking lists of tokens in Python. That is
also its copy, both from an iterable that reuses its buffer and for a map that writes to it.
"""

import io
import pickle
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from shmfeed import nest
from shmfeed.batching.collate import Batch
from shmfeed.errors import Unusable
from shmfeed.formats.array import AnyArray
from shmfeed.values.packing import pack
from shmfeed.values.parts import AS_GIVEN_IN_WORKER
from shmfeed.values.sealed import Sealed


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """It is asked about all but Python's own plain types."""
        if type(value) is np.ndarray:
            return (value if value.flags.writeable else value.copy()).__reduce_ex__(5)
        if isinstance(value, type | FunctionType | BuiltinFunctionType | np.dtype | np.generic):
            return NotImplemented
        # Pickle would take all of the storage that a tensor is a view of, and refuse a class made in a function.
        return _unpacked, (pack(value, may_pickle=True).leaves,)


def _unpacked(leaves: list[AnyArray]) -> Any:
    return Sealed(nest.PACKED, leaves).open(AS_GIVEN_IN_WORKER)


class ChunkWriter:
    def __init__(self) -> None:
        self._file, self._edges = io.BytesIO(), [0]
        self._pickler = _Pickler(self._file, 5)
        # With no memo, each sample can be read by itself, and equal samples give equal bytes.
        self._pickler.fast = True

    def __len__(self) -> int:
        return len(self._edges) - 1

    def add(self, sample: Any) -> None:
        try:
            self._pickler.dump(sample)
        except (pickle.PicklingError, AttributeError, ValueError, RecursionError) as error:
            raise Unusable(f"it cannot go to another worker ({error}). Yield arrays, numbers and text") from None
        self._edges.append(self._file.tell())

    def chunk(self) -> Batch:
        return Batch([None, None], [np.array(self._edges), np.frombuffer(self._file.getbuffer(), np.uint8)])


def length_of(chunk: Batch) -> int:
    return len(chunk.leaves[0]) - 1


def sample_of(chunk: Batch, place: int) -> Any:
    """A new copy each time."""
    edges, data = chunk.leaves
    return pickle.loads(data.data[edges[place] : edges[place + 1]])
