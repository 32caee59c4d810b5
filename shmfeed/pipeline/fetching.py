"""Finds the rows at given positions of an epoch: straight from the source, or from blocks in the arena."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shmfeed.arena import layout
from shmfeed.arena.space import ALIGNMENT
from shmfeed.errors import DataError, UserCodeError
from shmfeed.formats.array import AnyArray, Indices
from shmfeed.pipeline import collate, window
from shmfeed.pipeline.collate import Batch
from shmfeed.pipeline.guard import Guard
from shmfeed.pipeline.permutation import Permutation
from shmfeed.pipeline.reading import Reading
from shmfeed.pipeline.work import Held, Phase, Stage, Task, derive, phases_over
from shmfeed.protocol import Failure
from shmfeed.storage.files import SourceChangedError

Outs = Sequence[AnyArray | None]


def held_batches(arena: AnyArray, held: Held) -> list[Batch]:
    runs = layout.read(held.layout, arena[held.offset : held.offset + held.size].data)
    return [Batch(run.structure, list(leaves)) for run, columns in runs for leaves in zip(*columns, strict=True)]


class Direct:
    """Rows that are cheap to read alone, in an exact order: the source's, a permutation, or a listed one."""

    def __init__(self, reading: Reading, seed: int, shuffle: bool) -> None:
        self.rows, self._seed, self._shuffle = reading.rows, seed, shuffle
        self.arena: AnyArray = np.empty(0, np.uint8)
        #: The result of the user's `order` for epoch 0. Later ones come with each task.
        self.first_order: AnyArray | None = None
        self._permutation: tuple[int, Permutation] | None = None

    def samples(self, task: Task, epoch: int, start: int, end: int) -> Indices:
        """The source's index of each position."""
        if self.first_order is not None:
            order = held_batches(self.arena, task.held[epoch])[0].leaves[0] if epoch else self.first_order
            return order[start:end].astype(np.int64)
        if not self._shuffle:
            return np.arange(start, end)
        if self._permutation is None or self._permutation[0] != epoch:
            self._permutation = epoch, Permutation(len(self.rows), derive(self._seed, Stage.SHUFFLE, epoch))
        return self._permutation[1].between(start, end)

    def read_into(self, task: Task, epoch: int, start: int, end: int, outs: Outs) -> None:
        samples = self.samples(task, epoch, start, end)
        for column, out in zip(self.rows.columns, outs, strict=True):
            if out is not None:
                column.read_into(samples, out)


class Mixer:
    """Maps positions to rows of the blocks in a task's phases."""

    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed, self._shuffle = seed, shuffle
        self._key: object = None

    def spans(self, phases: list[Phase], epoch: int, start: int, end: int) -> Iterator[tuple[Phase, Indices, Indices]]:
        """For each phase in the range: the place in `phase.blocks`, and the row in that block, of each position."""
        for phase in phases_over(phases, start, end):
            low, high = max(start, phase.start) - phase.start, min(end, phase.end) - phase.start
            if not self._shuffle:
                yield phase, np.zeros(high - low, np.int64), np.arange(low, high)
            else:
                self._enter(epoch, phase)
                places = self._permutation.between(low, high)
                owners = self._owners.take(places).astype(np.int64)
                yield phase, owners, self._firsts.take(owners) + places * self._moduli.take(owners)

    def _enter(self, epoch: int, phase: Phase) -> None:
        if self._key != (epoch, phase):
            self._key, self._moduli, residues = (
                (epoch, phase),
                np.array(phase.moduli),
                np.array(phase.residues),
            )
            counts = (np.array(phase.rows) - residues + self._moduli - 1) // self._moduli
            self._owners = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
            self._firsts = residues - (counts.cumsum() - counts) * self._moduli
            self._permutation = Permutation(len(self._owners), derive(self._seed, Stage.MIX, epoch, phase.number))


class Blocks(Direct):
    """Built-in rows that one worker decodes into the arena, a block at a time, for any worker to gather.

    Each column of a block starts at a multiple of its row size. The whole arena is then one array of such rows,
    and a batch from 128 blocks is a single `take`.

    Where the rows are mapped, blocks would only cost a copy. Tasks then come with no phases, and the same order is
    worked out here.
    """

    def __init__(self, reading: Reading, seed: int, shuffle: bool) -> None:
        super().__init__(reading, seed, shuffle)
        assert reading.edges is not None
        self.edges, self._mixer = reading.edges, Mixer(seed, shuffle)
        self._width = reading.window
        self._known: tuple[int, list[Phase]] = -1, []
        most = int(np.diff(self.edges).max())
        self._starts: dict[int, int] = {}
        self.block_bytes = 0
        for index in reading.blocked:
            self._starts[index] = self.block_bytes
            size = self.rows.columns[index].row_bytes
            # Blocks are all of one size, from offset 0 on, so a lone column may need no room to find its place.
            self.block_bytes += (most + (len(reading.blocked) > 1 or most * size % ALIGNMENT > 0)) * size

    def _first_row(self, index: int, offset: Any) -> Any:
        return -(-(offset + self._starts[index]) // self.rows.columns[index].row_bytes)

    def will_need(self, block: int) -> None:
        for index in self._starts:
            self.rows.columns[index].will_need(self.edges[block], self.edges[block + 1] - 1)

    def decode(self, block: int, offset: int, guard: Guard) -> list[tuple[int, int, Failure]]:
        """Fill a block's region. Returns the ranges of its rows that could not be read."""
        samples, bad = np.arange(*self.edges[block : block + 2]), []
        for index in self._starts:
            column = self.rows.columns[index]
            at = self._first_row(index, offset) * column.row_bytes
            out = np.ndarray((len(samples), *column.row_shape), column.dtype, self.arena, at)
            ranges = [(Stage.READ_MANY, 0, len(samples))]
            for stage, low, high in ranges:
                where = lambda: column.describe(int(samples[low]))  # noqa: B023, E731
                spot = stage, -1 - index, int(samples[low])
                try:
                    guard.read(
                        spot,
                        column.shards[0].decoded,
                        where,
                        column.read_into,
                        samples[low:high],
                        out[low:high],
                    )
                except SourceChangedError:
                    raise
                except DataError as error:
                    if stage == Stage.READ_ONE:
                        bad.append((low, high, Failure.of(error)))
                    else:
                        ranges += [(Stage.READ_ONE, *ends) for ends in pairwise(column.chunk_edges(samples))]
        return bad

    def samples(self, task: Task, epoch: int, start: int, end: int) -> Indices:
        spans = self._mixer.spans(task.phases or self._phases(epoch), epoch, start, end)
        return np.concatenate([self.edges[phase.blocks].take(owners) + rows for phase, owners, rows in spans])

    def _phases(self, epoch: int) -> list[Phase]:
        if self._known[0] != epoch:
            rows, phases = np.diff(self.edges).tolist(), list[Phase]()
            key = derive(self._seed, Stage.SHUFFLE, epoch)
            for number, slices in enumerate(window.phases(len(rows), self._width, key)):
                start = phases[-1].end if phases else 0
                phases.append(Phase.of(number, start, slices, [rows[block] for block, _, _ in slices]))
            self._known = epoch, [phase for phase in phases if phase.end > phase.start]
        return self._known[1]

    def read_into(self, task: Task, epoch: int, start: int, end: int, outs: Outs) -> None:
        if not task.phases:
            return super().read_into(task, epoch, start, end, outs)
        done = 0
        for phase, owners, rows in self._mixer.spans(task.phases, epoch, start, end):
            for block, ranges in task.bad.items():
                wanted = rows[np.take(phase.blocks, owners) == block]
                for low, high, failure in ranges:
                    if ((low <= wanted) & (wanted < high)).any():
                        raise failure.error()
            offsets = np.array([task.offsets[block] for block in phase.blocks])
            for index, (column, out) in enumerate(zip(self.rows.columns, outs, strict=True)):
                if out is None:
                    continue
                target = out[done : done + len(rows)]
                if index in self._starts:
                    table = np.ndarray((len(self.arena) // column.row_bytes, column.row_bytes), np.uint8, self.arena)
                    places = self._first_row(index, offsets).take(owners) + rows
                    table.take(places, 0, target.reshape(len(rows), -1).view(np.uint8), "clip")
                else:
                    column.read_into(self.edges[phase.blocks].take(owners) + rows, target)
            done += len(rows)


class Pieces:
    """The user's own batches, lying in the arena, from which new ones are cut."""

    #: As for Direct. A source that is cut anew refuses an `order`.
    first_order: AnyArray | None = None

    def __init__(self, seed: int, shuffle: bool, pad: Any) -> None:
        self.arena: AnyArray = np.empty(0, np.uint8)
        self._mixer, self._shuffle, self._pad = Mixer(seed, shuffle), shuffle, pad
        # Text is decoded out of the arena, so an entry is good for one result only, wherever the next one lies.
        self._opened: dict[int, tuple[Held, list[Batch]]] = {}

    def piece(self, task: Task, block: int, item: int) -> Batch:
        held = task.held[block]
        if block not in self._opened or self._opened[block][0] != held:
            if len(self._opened) > 2 * len(task.held):
                self._opened = {key: value for key, value in self._opened.items() if key in task.held}
            self._opened[block] = held, held_batches(self.arena, held)
        return self._opened[block][1][item]

    def cut(self, task: Task, epoch: int, start: int, end: int) -> Batch:
        """May be a view of a piece, which must not be written to."""
        if not self._shuffle:
            phases = phases_over(task.phases, start, end)
            parts = [self._rows(task, p, 0, slice(max(start - p.start, 0), end - p.start)) for p in phases]
            return collate.join(parts, self._pad)
        parts, places = [], list[Indices]()
        for phase, owners, rows in self._mixer.spans(task.phases, epoch, start, end):
            order = owners.argsort(kind="stable")
            places.append(order + sum(map(len, places)))
            groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
            parts += [self._rows(task, phase, owners[group[0]], rows[group]) for group in groups]
        return collate.join(parts, self._pad).take(np.concatenate(places).argsort())

    def _rows(self, task: Task, phase: Phase, owner: int, rows: Any) -> Batch:
        piece = self.piece(task, phase.blocks[owner], phase.item)
        if piece.rows() != phase.rows[owner]:
            raise UserCodeError(
                f"Item {phase.blocks[owner]} had {phase.rows[owner]} rows, and {piece.rows()} when it was loaded "
                "again. Draw its randomness from np.random or shmfeed.rng(), which are seeded."
            )
        return piece.take(rows)

    def blocks_at(self, task: Task, epoch: int, start: int, end: int) -> list[tuple[int, int]]:
        """The block and row of each position."""
        spans = self._mixer.spans(task.phases, epoch, start, end)
        return [(p.blocks[o], row) for p, owners, rows in spans for o, row in zip(owners, rows.tolist(), strict=True)]
