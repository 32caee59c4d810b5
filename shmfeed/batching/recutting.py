"""Batches cut from the user's own, which lie in the arena: the items of an object, of files, or of a generator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmfeed.arena.layout import Sink
from shmfeed.batching import chunks, collate, single_samples
from shmfeed.batching.batcher import ROWS_PER_POSITION, Batcher, Gathered
from shmfeed.batching.collate import Batch
from shmfeed.batching.guard import Guard, Unlocated
from shmfeed.batching.inputs import Inputs, Mixer
from shmfeed.errors import Unusable, UsageError, UserCodeError
from shmfeed.formats.array import Indices
from shmfeed.plan.phases import Phase, phases_over
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.shares import even_part, piece_of
from shmfeed.plan.tasks import Span


def positions_in(batch: Batch, recipe: Recipe, where: str) -> int:
    """How many positions one of the user's batches takes."""
    if recipe.batch_size is None:
        return 1
    if (rows := batch.rows()) is None:
        raise UserCodeError(
            f"Batching failed on {where}: it has a scalar field, so its rows cannot be cut to a batch_size. "
            "If it is one sample, use shmfeed.samples, which takes a dataset, or a function that yields samples. Or "
            "give every field a first axis of rows, as in value[None]."
        )
    return rows


class ItemBatcher(Batcher):
    def __init__(self, recipe: Recipe, guard: Guard, inputs: Inputs) -> None:
        super().__init__(recipe, guard)
        self._inputs, self._mixer = inputs, Mixer(recipe.seed, shuffle=bool(recipe.shuffle))

    def writable(self, batch: Batch) -> Batch:
        return Batch(batch.structure, [leaf if leaf.flags.owndata else leaf.copy() for leaf in batch.leaves])

    def describe(self, epoch: int, start: int, end: int) -> str:
        if not self._inputs.phases:
            return "a trial batch"
        spans = self._mixer.spans(self._inputs.phases, epoch, start, min(end, start + 3))
        places = [(phase.blocks[owner], row) for phase, *span in spans for owner, row in zip(*span, strict=True)]
        listed = ", ".join(f"row {row} of {self.recipe.source.describe(block)}" for block, row in places)
        return listed if end - start == 1 else f"the batch of {listed} and others"

    def gather(self, epoch: int, start: int, end: int, sink: Sink | None = None) -> Gathered | None:
        def where(row: int) -> str:
            return self.describe(epoch, start + row, start + row + 1)

        parts, order = self._mixed(epoch, start, end) if self.recipe.shuffle else (self._consecutive(start, end), None)
        try:
            batch = collate.join(parts, self.recipe.pad)
        except Unusable as error:
            if self.recipe.map_sample is None and self.recipe.collate is None:
                raise Unlocated(error).at("Batching", self.describe(epoch, start, end)) from None
            # Rows that do not fit together are what those two are there for.
            rows = [part.take(row).value() for part in map(self.writable, parts) for row in range(part.rows() or 0)]
            rows = rows if order is None else [rows[place] for place in order]
            return self.stack(len(rows), epoch, lambda row: (start + row, rows[row]), where, sink)
        return self.map_rows(batch if order is None else batch.take(order), epoch, start, where, sink)

    def _consecutive(self, start: int, end: int) -> list[Batch]:
        phases = phases_over(self._inputs.phases, start, end)
        return [self._rows(phase, 0, slice(max(start - phase.start, 0), end - phase.start)) for phase in phases]

    def _mixed(self, epoch: int, start: int, end: int) -> tuple[list[Batch], Indices]:
        """The rows from each item, and the order in which to take them once they are joined."""
        parts, places = [], list[Indices]()
        for phase, owners, rows in self._mixer.spans(self._inputs.phases, epoch, start, end):
            order = owners.argsort(kind="stable")
            places.append(order + sum(map(len, places)))
            groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
            parts += [self._rows(phase, owners[group[0]], rows[group]) for group in groups]
        return parts, np.concatenate(places).argsort()

    def _rows(self, phase: Phase, owner: int, rows: Any) -> Batch:
        item = self._inputs.batches(phase.blocks[owner])[phase.item]
        if item.rows() != phase.rows[owner]:
            raise UserCodeError(
                f"Item {phase.blocks[owner]} had {phase.rows[owner]} rows, and {item.rows()} when it was loaded "
                "again. Draw its randomness from np.random or shmfeed.rng(), which are seeded."
            )
        return item.take(rows)


class GeneratorBatcher(ItemBatcher):
    #: The latest epoch in which it has asked whether the items are single samples.
    _doubted_in = -1

    def describe(self, epoch: int, start: int, end: int) -> str:
        what = "row" if self.recipe.batch_size else "batch"
        return f"{what} {start}{f' to {end - 1}' if end > start + 1 else ''} of the generator's output"

    def gather(self, epoch: int, start: int, end: int, sink: Sink | None = None) -> Gathered | None:
        if self.recipe.batch_size is not None:
            return super().gather(epoch, start, end, sink)
        return self._mapped_rows(epoch, start, None, sink)

    def make(self, span: Span, sink: Sink) -> None:
        if span.piece is None:
            return super().make(span, sink)
        part = self._piece(span, *span.piece)
        # The position that the rank would have in a whole round, so that map_batch draws anew for each piece.
        position = span.start + span.piece[0]
        # It is the task's only batch, and so it fits.
        super().finish([part] if part else [], span.epoch, position, position + 1, sink)
        self._doubt(self._item(span.start))
        return None

    def _piece(self, span: Span, rank: int, world_size: int) -> Gathered | None:
        lengths = [self._length(span.epoch, position) for position in range(span.start, span.end)]
        batch, rows = piece_of(lengths, rank, world_size)
        return self._mapped_rows(span.epoch, span.start + batch, rows, None)

    def finish(self, parts: Sequence[Gathered], epoch: int, start: int, end: int, sink: Sink) -> bool:
        fits = super().finish(parts, epoch, start, end, sink)
        if fits and epoch != self._doubted_in and single_samples.cuts_items(self.recipe):
            self._doubted_in = epoch
            self._doubt(self._item(start))
        return fits

    def _doubt(self, item: Batch) -> None:
        """Have the client warn, if an item that is being cut may be one sample."""
        is_cut = not self.recipe.source.batched and (item.rows() or 0) > 1
        if is_cut and (looks := single_samples.resemblance(item)):
            warning = f"An item of the generator {looks}, and its first axis is cut into rows. {single_samples.REMEDY}"
            self.skipped.append((0, warning))

    def _item(self, position: int) -> Batch:
        (phase,) = phases_over(self._inputs.phases, position, position + 1)
        return self._inputs.batches(phase.blocks[0])[phase.item]

    def _length(self, epoch: int, position: int) -> int:
        if (rows := self._item(position).rows()) is None:
            raise UsageError(
                f"The epoch ends with too few batches for all ranks, and {self.describe(epoch, position, position + 1)}"
                " cannot be cut among them, since it has a scalar field. Set drop_last=True to leave them out."
            )
        return rows

    def _mapped_rows(self, epoch: int, position: int, rows: slice | None, sink: Sink | None) -> Gathered | None:
        """Those rows of one whole batch, or all, after map_sample."""
        batch, first = (self._item(position).take(rows), rows.start) if rows else (self._item(position), 0)

        def where(row: int) -> str:
            return f"row {first + row} of {self.describe(epoch, position, position + 1)}"

        return self.map_rows(batch, epoch, position * ROWS_PER_POSITION + first, where, sink)


class ChunkBatcher(GeneratorBatcher):
    """The items are chunks of an iterable's samples. Positions are samples, or with no batch_size whole chunks."""

    def describe(self, epoch: int, start: int, end: int) -> str:
        what = "sample" if self.recipe.batch_size else "batch"
        return f"{what} {start}{f' to {end - 1}' if end > start + 1 else ''} of {self.recipe.source.label}"

    def gather(self, epoch: int, start: int, end: int, sink: Sink | None = None) -> Gathered | None:
        if self.recipe.batch_size is None:
            return self._mapped_rows(epoch, start, None, sink)
        places = []
        for phase in phases_over(self._inputs.phases, start, end):
            chunk, positions = self._item(phase.start), range(max(start, phase.start), min(end, phase.end))
            places += [(chunk, position - phase.start) for position in positions]
        return self.stack(
            end - start,
            epoch,
            lambda nth: (start + nth, chunks.sample_of(*places[nth])),
            lambda nth: self.describe(epoch, start + nth, start + nth + 1),
            sink,
        )

    def _length(self, epoch: int, position: int) -> int:
        return chunks.length_of(self._item(position))

    def _mapped_rows(self, epoch: int, position: int, rows: slice | None, sink: Sink | None) -> Gathered | None:
        return self._stacked(epoch, self._places(position, position + 1)[rows or slice(None)], sink)

    def _piece(self, span: Span, rank: int, world_size: int) -> Gathered | None:
        if span.size < world_size:
            return super()._piece(span, rank, world_size)
        # A short tail has joined the round before it.
        places = self._places(span.start, span.end)
        return self._stacked(span.epoch, places[even_part(len(places), rank, world_size)], None)

    def _places(self, start: int, end: int) -> list[tuple[int, Batch, int]]:
        """For each sample of those whole chunks: the chunk's position, the chunk, and its own place in that."""
        items = [(position, self._item(position)) for position in range(start, end)]
        return [(position, chunk, place) for position, chunk in items for place in range(chunks.length_of(chunk))]

    def _stacked(self, epoch: int, places: list[tuple[int, Batch, int]], sink: Sink | None) -> Gathered | None:
        def sample(nth: int) -> tuple[int, Any]:
            position, chunk, place = places[nth]
            return position * ROWS_PER_POSITION + place, chunks.sample_of(chunk, place)

        def where(nth: int) -> str:
            position, _, place = places[nth]
            return f"sample {place} of {self.describe(epoch, position, position + 1)}"

        return self.stack(len(places), epoch, sample, where, sink)

    def own(self, sample: Any) -> Any:
        # What comes out of a chunk is a copy already.
        return sample if self.recipe.map_sample is None else super().own(sample)

    def _doubt(self, item: Batch) -> None:
        """No sample is cut."""
