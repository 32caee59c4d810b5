"""One field of a row source: shards joined end to end, seen through selections and a sliding window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from shmfeed import nest
from shmfeed.errors import DataError
from shmfeed.formats import packed
from shmfeed.formats.array import MAX_ROWS_AT_ONCE, AnyArray, Array, Forgetful, Indices
from shmfeed.formats.joined import Joined


@dataclass(frozen=True, eq=False)
class Runs:
    """Evenly spaced rows from each of several runs: where sliding samples start, with no entry for each."""

    starts: Indices
    #: The number of samples before each run, and then their total.
    edges: Indices
    stride: int

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.edges.nbytes

    def __getitem__(self, samples: Indices) -> Indices:
        run = self.edges.searchsorted(samples, "right") - 1
        return self.starts[run] + (samples - self.edges[run]) * self.stride


Pick: TypeAlias = "range | AnyArray | Runs"


@dataclass(frozen=True, eq=False)
class Column(Forgetful):
    #: Thousands are packed, and costly to go through. `joined.traits` tells about all of them at once.
    shards: Sequence[Array]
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
        return cls(packed.compact(shards, len(shards)), ambiguous=ambiguous, names=names)

    @cached_property
    def joined(self) -> Joined:
        return Joined(self.shards)

    @property
    def edges(self) -> Indices:
        """The first row of each shard, and then the total."""
        return self.joined.edges

    def __len__(self) -> int:
        return len(self.picks[0]) if self.picks else len(self.joined)

    @property
    def label(self) -> str:
        return self.joined.label

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.joined.dtype

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        return (() if self.offsets is None else self.offsets.shape) + self.joined.shape[1:]

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        return self.joined.chunk_rows

    @property
    def decoded(self) -> bool:
        return self.joined.decoded

    def shard_paths(self) -> list[str | None]:
        return packed.paths_of(self.shards)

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
        # Rows of chunks come a block at a time, which must not be divided.
        if len(samples) > MAX_ROWS_AT_ONCE and self.chunk_rows == 1:
            for low in range(0, len(samples), MAX_ROWS_AT_ONCE):
                self.read_into(samples[low : low + MAX_ROWS_AT_ONCE], out[low : low + MAX_ROWS_AT_ONCE])
        elif self.offsets is None:
            self.joined.read_runs(self.locate(samples), 1, out)
        else:
            rows = out.reshape(len(samples) * len(self.offsets), *self.row_shape[1:])
            if self._consecutive:
                self.joined.read_runs(self.locate(samples), len(self.offsets), rows)
            else:
                self.joined.read_spread(self.locate(samples), self.offsets, rows)

    @cached_property
    def _consecutive(self) -> bool:
        return self.offsets is not None and np.array_equal(self.offsets, np.arange(len(self.offsets)))

    def will_need(self, first: int, last: int) -> None:
        """Hint at the ascending samples from one to another, unless they are far apart."""
        low, high = self.locate(np.array([first, last])).tolist()
        if high - low < 4 * (last - first + 1):
            self.joined.will_need(low, high + 1)

    def chunk_edges(self, samples: Indices) -> list[int]:
        """Where ascending samples pass from one chunk to the next, with 0 and their number."""
        rows = self.locate(samples)
        owners = self.joined.owners(rows)
        chunks = (rows - self.edges[owners]) // self.joined.traits["chunk_rows"][owners]
        return [0, *(np.flatnonzero(np.diff(chunks) | np.diff(owners)) + 1).tolist(), len(rows)]

    def describe(self, sample: int) -> str:
        return self.joined.describe(int(self.locate(np.array([sample]))[0]))

    def samples(self, numbers: Indices) -> list[Any]:
        """Each of these samples, as a value that shares nothing with the source or with the others."""
        if not self.dtype.hasobject:
            values = self.read(numbers)
            return [values[0]] if len(values) == 1 else [value.copy() for value in values]
        objects = [self.joined.sample(row) for row in self.spanned(numbers).ravel().tolist()]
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
