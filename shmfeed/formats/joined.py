"""Arrays joined end to end: the shards of a source, or the sources of a virtual dataset."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from shmfeed.formats.array import AnyArray, Array, Indices
from shmfeed.formats.packed import traits_of

# Rows of this size are read where they belong. Smaller ones are read a part at a time, and then moved.
LARGE_ROW = 16 << 10
MAX_MOVED = 1 << 20


class Joined(Array):
    """The parts must agree in the shape and type of their rows."""

    def __init__(self, parts: Sequence[Array]) -> None:
        first = parts[0]
        #: A record for each part: see `packed.TRAITS`.
        self.parts, self.traits = parts, traits_of(parts)
        #: The first row of each part, and then the total.
        self.edges: Indices = np.concatenate([[0], self.traits["rows"].cumsum()])
        self.label = first.label + (f" and {len(parts) - 1} more shards" if len(parts) > 1 else "")
        self.shape, self.dtype = (int(self.edges[-1]), *first.shape[1:]), first.dtype
        self.chunk_rows = int(self.traits["chunk_rows"].max())
        self.scratch_bytes = int(self.traits["scratch_bytes"].max())
        self.decoded = bool(self.traits["decoded"].any())

    @cached_property
    def gaps(self) -> Indices:  # type: ignore[override]
        return np.concatenate([part.gaps + first for part, first in zip(self.parts, self.edges, strict=False)])

    def owners(self, rows: Indices) -> Indices:
        """The number of the part that has each row."""
        return self.edges.searchsorted(rows, "right") - 1

    def _owner(self, row: int) -> tuple[Array, int]:
        """The part that has a row, and the row's number there."""
        number = int(self.edges.searchsorted(row, "right")) - 1
        return self.parts[number], row - int(self.edges[number])

    def describe(self, row: int) -> str:
        part, row = self._owner(row)
        return part.describe(row)

    def sample(self, row: int) -> object:
        part, row = self._owner(row)
        return part.sample(row)

    def will_need(self, low: int, high: int) -> None:
        part, first = self._owner(low)
        if first + high - low <= len(part):
            part.will_need(first, first + high - low)

    def prepare(self) -> None:
        for number in np.flatnonzero(~self.traits["ready"]).tolist():
            self.parts[number].prepare()

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        self.read_runs(rows, 1, out)

    def read_runs(self, starts: Indices, length: int, out: AnyArray) -> None:
        if len(self.parts) == 1:
            self.parts[0].read_runs(starts, length, out)
        elif len(starts):
            owners = self.owners(starts)
            if length > 1 and (starts + length > self.edges[owners + 1]).any():
                super().read_runs(starts, length, out)
            elif (length * self.row_bytes >= LARGE_ROW and self.chunk_rows == 1) or (owners[1:] >= owners[:-1]).all():
                self._read_in_turn(owners, starts, length, out)
            else:
                self._read_by_part(owners, starts, length, out)

    def _read_in_turn(self, owners: Indices, starts: Indices, length: int, out: AnyArray) -> None:
        starts = starts - self.edges[owners]
        cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(starts)]
        for low, high in pairwise(cuts):
            self.parts[owners[low]].read_runs(starts[low:high], length, out[low * length : high * length])

    def _read_by_part(self, owners: Indices, starts: Indices, length: int, out: AnyArray) -> None:
        order, runs = owners.argsort(kind="stable"), out.reshape(len(starts), length, *out.shape[1:])
        # A chunk must not be decoded once for each step.
        step = max(1, MAX_MOVED // max(1, runs[0].nbytes)) if self.chunk_rows == 1 else len(order)
        for low in range(0, len(order), step):
            places = order[low : low + step]
            moved = np.empty((len(places) * length, *out.shape[1:]), out.dtype)
            self._read_in_turn(owners[places], starts[places], length, moved)
            runs[places] = moved.reshape(len(places), *runs.shape[1:])
