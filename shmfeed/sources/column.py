"""One field of a row source: shards joined end to end, seen through selections and a sliding window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from shmfeed import nest
from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, Array, Forgetful, Indices
from shmfeed.formats.contiguous import Contiguous


@dataclass(frozen=True, eq=False)
class Runs:
    """Evenly spaced rows from each of several runs: where sliding samples start, with no entry for each."""

    starts: Indices
    #: The number of samples before each run, and then their total.
    edges: Indices
    stride: int

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, samples: Indices) -> Indices:
        run = self.edges.searchsorted(samples, "right") - 1
        return self.starts[run] + (samples - self.edges[run]) * self.stride


Pick: TypeAlias = "range | AnyArray | Runs"


@dataclass(frozen=True, eq=False)
class Column(Forgetful):
    shards: tuple[Array, ...]
    #: Each maps a sample's number to a number of the next; the last maps to a row of the joined shards.
    picks: tuple[Pick, ...] = ()
    #: Where it slides, the rows of a sample, counted from the one that `picks` gives.
    offsets: Indices | None = None
    #: See `Listing.ambiguous`.
    ambiguous: str | None = None
    #: What must be equal, in order, in every column that is paired with this one and has names too.
    names: Sequence[str] | None = None

    @classmethod
    def of(
        cls, shards: Sequence[Array], *, ambiguous: str | None = None, names: Sequence[str] | None = None
    ) -> "Column":
        """Join shards, which must agree in the shape and type of their rows."""
        first = shards[0]
        for shard in shards:
            if (shard.shape[1:], shard.dtype) != (first.shape[1:], first.dtype):
                raise DataError(
                    f"{shard.label} has rows of {shard.shape[1:]} {shard.dtype}, but {first.label} has rows "
                    f"of {first.shape[1:]} {first.dtype}. Shards must agree: convert one, or leave it out."
                )
        return cls(tuple(shards), ambiguous=ambiguous, names=names)

    @cached_property
    def edges(self) -> Indices:
        """The first row of each shard, and then the total."""
        return np.cumsum([0, *map(len, self.shards)], dtype=np.int64)

    def gaps(self) -> Indices:
        """See `Array.gaps`. These count through the joined shards."""
        return np.concatenate([shard.gaps + first for shard, first in zip(self.shards, self.edges, strict=False)])

    def __len__(self) -> int:
        return len(self.picks[0]) if self.picks else int(self.edges[-1])

    @property
    def label(self) -> str:
        more = f" and {len(self.shards) - 1} more shards" if len(self.shards) > 1 else ""
        return self.shards[0].label + more

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.shards[0].dtype

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        return (() if self.offsets is None else self.offsets.shape) + self.shards[0].shape[1:]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @cached_property
    def chunk_rows(self) -> int:
        return max(shard.chunk_rows for shard in self.shards)

    def select(self, pick: Pick) -> "Column":
        return replace(self, picks=(pick, *self.picks))

    def locate(self, samples: Indices) -> Indices:
        """The row of the joined shards at which each sample starts."""
        for pick in self.picks:
            if isinstance(pick, range):
                samples = samples * pick.step + pick.start
            else:
                samples = pick[samples].astype(np.int64, copy=False)
        return samples

    def spanned(self, samples: Indices) -> Indices:
        """All the rows of each sample: one, or where it slides, an axis of them."""
        return self.locate(samples) if self.offsets is None else self.locate(samples)[:, None] + self.offsets

    def unbroken(self) -> bool:
        """Whether the samples are known, without listing them, to be consecutive rows."""
        return all(isinstance(pick, range) and pick.step == 1 for pick in self.picks)

    def read(self, samples: Indices) -> AnyArray:
        out = np.empty((len(samples), *self.row_shape), self.dtype)
        self.read_into(samples, out)
        return out

    def read_into(self, samples: Indices, out: AnyArray) -> None:
        rows = self.locate(samples)
        if self.offsets is not None and not self._one_read(rows):
            rows = self.spanned(samples).reshape(-1)
            out = out.reshape(len(rows), *self.row_shape[1:])
        if len(self.shards) == 1:
            return self.shards[0].read_into(rows, out)
        owners = self.edges.searchsorted(rows, "right") - 1
        rows = rows - self.edges[owners]
        # Large plain rows are read where they belong. The rest are read a shard at a time, and then moved.
        in_place = self.row_bytes >= 16384 and self.chunk_rows == 1
        order = None if in_place or (owners[1:] >= owners[:-1]).all() else owners.argsort(kind="stable")
        if order is not None:
            owners, rows = owners[order], rows[order]
        target = out if order is None else np.empty_like(out)
        cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        for low, high in pairwise(cuts):
            self.shards[owners[low]].read_into(rows[low:high], target[low:high])
        if order is not None:
            out[order] = target
        return None

    @cached_property
    def _consecutive(self) -> bool:
        return (
            self.offsets is not None
            and np.array_equal(self.offsets, np.arange(len(self.offsets)))
            and all(isinstance(shard, Contiguous) and shard.stride == shard.row_bytes for shard in self.shards)
        )

    def _one_read(self, rows: Indices) -> bool:
        """Whether each of these sliding samples is one stretch of one file."""
        if not self._consecutive or len(self.shards) == 1:
            return self._consecutive
        last = rows + (self.row_shape[0] - 1)
        return np.array_equal(self.edges.searchsorted(rows, "right"), self.edges.searchsorted(last, "right"))

    def will_need(self, first: int, last: int) -> None:
        """Hint at the ascending samples from one to another, unless they are far apart."""
        low, high = self.locate(np.array([first, last])).tolist()
        shard = int(self.edges.searchsorted(low, "right")) - 1
        if high - low < 4 * (last - first + 1) and high < self.edges[shard + 1]:
            self.shards[shard].will_need(low - int(self.edges[shard]), high + 1 - int(self.edges[shard]))

    def chunk_edges(self, samples: Indices) -> list[int]:
        """Where ascending samples pass from one chunk to the next, with 0 and their number."""
        rows = self.locate(samples)
        owners = self.edges.searchsorted(rows, "right") - 1
        chunks = (rows - self.edges[owners]) // np.array([shard.chunk_rows for shard in self.shards])[owners]
        return [0, *(np.flatnonzero(np.diff(chunks) | np.diff(owners)) + 1).tolist(), len(rows)]

    def _owner(self, row: int) -> tuple[Array, int]:
        """The shard that has a row of the joined shards, and the row's number there."""
        shard = int(self.edges.searchsorted(row, "right")) - 1
        return self.shards[shard], row - int(self.edges[shard])

    def describe(self, sample: int) -> str:
        shard, row = self._owner(int(self.locate(np.array([sample]))[0]))
        return shard.describe(row)

    def samples(self, numbers: Indices) -> list[Any]:
        """Each of these samples, as a value that shares nothing with the source or with the others."""
        if not self.dtype.hasobject:
            values = self.read(numbers)
            return [values[0]] if len(values) == 1 else [value.copy() for value in values]
        owners = map(self._owner, self.spanned(numbers).ravel().tolist())
        objects = [shard.sample(row) for shard, row in owners]
        if self.offsets is None:
            return objects
        span = len(self.offsets)
        return [_stacked(objects[low : low + span]) for low in range(0, len(objects), span)]

    def sample_paths(self) -> list[str] | None:
        """The file of each sample, where every row is a file of its own."""
        first = self.shards[0]
        if first.row_paths(np.empty(0, np.int64)) is None:
            return None
        return first.row_paths(self.locate(np.arange(len(self))))


def _stacked(frames: list[Any]) -> Any:
    """The rows of a sliding sample, with each field along a new first axis. One whose shapes differ is a list."""
    structures, leaves = zip(*(nest.flatten(frame, (tuple,)) for frame in frames), strict=True)
    if any(structure != structures[0] for structure in structures):
        return frames
    fields = zip(*leaves, strict=True)
    stacks = (np.stack(field) if len(set(map(np.shape, field))) == 1 else list(field) for field in fields)
    return nest.unflatten(structures[0], stacks)
