"""Finds the rows of a source of rows at given positions of an epoch, and reads them: one class for each route."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from shmfeed.arena.space import ALIGNMENT
from shmfeed.batching.guard import Guard
from shmfeed.batching.inputs import Inputs, Mixer
from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, Indices
from shmfeed.plan.blocks import BlockRoute
from shmfeed.plan.keys import Stage, derive
from shmfeed.plan.permutation import Permutation
from shmfeed.plan.phases import Phase, phases_of
from shmfeed.plan.planner import Route
from shmfeed.plan.reading import Reading
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.tasks import BadRows, Span
from shmfeed.protocol import Failure
from shmfeed.storage.files import SourceChangedError

#: An array to fill for each column, or None for one that is not wanted.
Outs = Sequence[AnyArray | None]


class ComputedOrder:
    """Rows that are cheap to read alone, in the source's order or an exact permutation."""

    def __init__(self, recipe: Recipe, reading: Reading, guard: Guard, inputs: Inputs) -> None:
        self.recipe, self.reading, self.rows, self.guard, self.inputs = recipe, reading, reading.rows, guard, inputs
        self._permutation: tuple[int, Permutation] | None = None

    def __len__(self) -> int:
        """The positions in an epoch."""
        return len(self.rows)

    @property
    def largest_batch(self) -> int:
        return self.recipe.batch_size or 1

    def positions(self, span: Span, index: int) -> tuple[int, int]:
        """Those of the rows in that batch of the span."""
        return span.bounds(index)

    def samples(self, epoch: int, start: int, end: int) -> Indices:
        """The index in `rows` of each position."""
        if not self.recipe.shuffle:
            return np.arange(start, end)
        if self._permutation is None or self._permutation[0] != epoch:
            self._permutation = epoch, Permutation(len(self.rows), derive(self.recipe.seed, Stage.SHUFFLE, epoch))
        return self._permutation[1].between(start, end)

    def read_into(self, epoch: int, start: int, end: int, outs: Outs) -> None:
        samples = self.samples(epoch, start, end)
        for column, out in zip(self.rows.columns, outs, strict=True):
            if out is not None:
                column.read_into(samples, out)

    def source_rows(self, epoch: int, start: int, end: int) -> Indices:
        """The same in the user's source, whose selection may have been sorted for reading."""
        samples, picks = self.samples(epoch, start, end), self.rows.columns[0].picks
        was_sorted = len(picks) > len(self.recipe.source.columns[0].picks)
        return np.array(picks[0][samples] if was_sorted else samples, np.int64)

    def unshuffled(self) -> "ComputedOrder":
        recipe = replace(self.recipe, batch_size=self.largest_batch, shuffle=False, order=None, shuffle_window=None)
        return ComputedOrder(recipe, self.reading, self.guard, self.inputs)

    def route(self, **common: Any) -> Route:
        return Route(total=len(self), **common)

    def identity(self) -> dict[str, Any]:
        """What a saved position records of the order, where that is more than `shuffle`."""
        return {}

    @property
    def held_bytes(self) -> int:
        return self.reading.held_bytes


class BlockOrder(ComputedOrder):
    """Built-in rows that one worker decodes into the arena, a block at a time, for any worker to gather.

    Each column of a block starts at a multiple of its row size. The whole arena is then one array of such rows,
    and a batch from 128 blocks is a single `take`.

    Where the rows are mapped, blocks would only cost a copy. Tasks then come with no phases, and the same order is
    worked out here.
    """

    def __init__(self, recipe: Recipe, reading: Reading, guard: Guard, inputs: Inputs) -> None:
        super().__init__(recipe, reading, guard, inputs)
        assert reading.edges is not None
        self.edges, self._mixer = reading.edges, Mixer(recipe.seed, shuffle=bool(recipe.shuffle))
        self._known_phases: tuple[int, list[Phase]] = -1, []
        most_rows = int(np.diff(self.edges).max())
        #: Where each blocked column begins in a block.
        self._starts: dict[int, int] = {}
        self.block_bytes = 0
        for index in reading.blocked:
            self._starts[index] = self.block_bytes
            size = self.rows.columns[index].row_bytes
            # Blocks are all of one size, from offset 0 on, so a lone column may need no room to find its place.
            needs_spare_row = len(reading.blocked) > 1 or most_rows * size % ALIGNMENT > 0
            self.block_bytes += (most_rows + 1 if needs_spare_row else most_rows) * size

    def route(self, **common: Any) -> Route:
        if self.reading.mapped:
            return super().route(**common)
        return BlockRoute(
            total=len(self),
            input_bytes=self.block_bytes,
            width=self.recipe.window,
            keeps_inputs=self.reading.keeps_blocks,
            block_rows=np.diff(self.edges).tobytes(),
            **common,
        )

    def identity(self) -> dict[str, Any]:
        return {"window": [self.recipe.window, len(self.edges) - 1]} if self.recipe.window else {}

    @property
    def held_bytes(self) -> int:
        # The server and the plan each hold the rows of every block.
        return self.reading.held_bytes + 2 * self.edges.nbytes

    def _first_row(self, index: int, offset: Any) -> Any:
        return -(-(offset + self._starts[index]) // self.rows.columns[index].row_bytes)

    def will_need(self, block: int) -> None:
        for index in self._starts:
            self.rows.columns[index].will_need(self.edges[block], self.edges[block + 1] - 1)

    def decode(self, block: int, offset: int) -> list[BadRows]:
        """Fill a block's region. Returns the ranges of its rows that could not be read."""
        samples, bad_rows = np.arange(*self.edges[block : block + 2]), []
        for index in self._starts:
            column = self.rows.columns[index]
            place = self._first_row(index, offset) * column.row_bytes
            out = np.ndarray((len(samples), *column.row_shape), column.dtype, self.inputs.arena, place)
            if self._try_to_read(Stage.READ_MANY, index, samples, out):
                for low, high in pairwise(column.chunk_edges(samples)):
                    if error := self._try_to_read(Stage.READ_ONE, index, samples[low:high], out[low:high]):
                        bad_rows.append((low, high, Failure.of(error)))
        return bad_rows

    def _try_to_read(self, stage: Stage, index: int, samples: Indices, out: AnyArray) -> DataError | None:
        column, first = self.rows.columns[index], int(samples[0])
        try:
            self.guard.read(
                (stage, -1 - index, first),
                lambda: column.read_into(samples, out),
                lambda: column.describe(first),
                decodes=column.decoded,
            )
        except SourceChangedError:
            raise
        except DataError as error:
            return error
        return None

    def samples(self, epoch: int, start: int, end: int) -> Indices:
        spans = self._mixer.spans(self.inputs.phases or self._phases(epoch), epoch, start, end)
        return np.concatenate([self.edges[phase.blocks].take(owners) + rows for phase, owners, rows in spans])

    def _phases(self, epoch: int) -> list[Phase]:
        if self._known_phases[0] != epoch:
            phases = phases_of(np.diff(self.edges).tolist(), self.recipe.window, self.recipe.seed, epoch)
            self._known_phases = epoch, list(phases)
        return self._known_phases[1]

    def read_into(self, epoch: int, start: int, end: int, outs: Outs) -> None:
        if not self.inputs.phases:
            return super().read_into(epoch, start, end, outs)
        done, arena = 0, self.inputs.arena
        for phase, owners, rows in self._mixer.spans(self.inputs.phases, epoch, start, end):
            blocks = [self.inputs.stored[block] for block in phase.blocks]
            for owner, block in enumerate(blocks):
                for low, high, failure in block.bad_rows:
                    if ((owners == owner) & (low <= rows) & (rows < high)).any():
                        raise failure.error()
            offsets = np.array([block.offset for block in blocks])
            for index, (column, out) in enumerate(zip(self.rows.columns, outs, strict=True)):
                if out is None:
                    continue
                target = out[done : done + len(rows)]
                if index in self._starts:
                    table = np.ndarray((len(arena) // column.row_bytes, column.row_bytes), np.uint8, arena)
                    places = self._first_row(index, offsets).take(owners) + rows
                    table.take(places, 0, target.reshape(len(rows), -1).view(np.uint8), "clip")
                else:
                    column.read_into(self.edges[phase.blocks].take(owners) + rows, target)
            done += len(rows)
        return None
