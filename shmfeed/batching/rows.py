"""Batches from a source that is indexed: of its single rows, or its whole batches as they are."""

from contextlib import suppress
from typing import Any

import numpy as np

from shmfeed import nest
from shmfeed.arena.layout import Sink, Spec
from shmfeed.batching import converting, copying
from shmfeed.batching.batcher import ROWS_PER_POSITION, Batcher, Gathered, Samples
from shmfeed.batching.collate import Batch, Stack
from shmfeed.batching.guard import Unlocated
from shmfeed.batching.orders import ComputedOrder, Outs
from shmfeed.errors import DataError
from shmfeed.plan import padding
from shmfeed.plan.keys import Stage
from shmfeed.plan.tasks import Span
from shmfeed.sources.user import Items
from shmfeed.storage.files import SourceChangedError

# Working out where a row lies takes some 60 bytes of temporaries, which the budget does not pay for a million times.
MAX_POSITIONS_AT_ONCE = 1 << 13


class IndexedBatcher(Batcher):
    def __init__(self, order: ComputedOrder) -> None:
        super().__init__(order.recipe, order.guard)
        self.order, self.rows = order, order.rows

    def positions(self, span: Span, index: int) -> tuple[int, int]:
        return self.order.positions(span, index)

    def describe(self, epoch: int, start: int, end: int) -> str:
        samples = self.order.samples(epoch, start, min(end, start + 256)).tolist()
        listed = ", ".join(map(self.rows.describe, samples[:3]))
        others = f" (rows {', '.join(map(str, samples))} of the source)" if len(samples) > 3 else ""
        return listed if len(samples) == 1 else f"the batch of {listed}{others}"


class WholeBatcher(IndexedBatcher):
    def writable(self, batch: Batch) -> Batch:
        return batch.copy()

    def gather(self, epoch: int, start: int, end: int, sink: Sink | None = None) -> Gathered | None:
        index = int(self.order.samples(epoch, start, end)[0])
        if (batch := self.load_batch(self.rows, epoch, index, start)) is None:
            return None
        first = start * ROWS_PER_POSITION
        return self.map_rows(batch, epoch, first, lambda row: f"row {row} of {self.rows.describe(index)}", sink)


class RowBatcher(IndexedBatcher):
    def __init__(self, order: ComputedOrder) -> None:
        super().__init__(order)
        self._columns = self.rows.columns
        firsts = enumerate(column.shards[0] for column in self._columns)
        self._items = {index: first for index, first in firsts if isinstance(first, Items)}
        self._decodes = order.reading.decodes_rows
        recipe, has_objects = self.recipe, any(column.dtype.hasobject for column in self._columns)
        self._by_sample = has_objects or recipe.map_sample is not None or recipe.collate is not None
        #: Whether rows are read straight into their region, with no user code between.
        self.reads_in_place = not (self._by_sample or recipe.map_batch or recipe.lists_batches)
        if self.reads_in_place:
            padding.require_known_fields(recipe.pad, self.rows.structure)
        is_one_object = bool(self._items) and self.rows.structure is None and not self.rows.slides
        may_load_many = recipe.collate is not None and recipe.map_sample is None and recipe.on_error == "raise"
        #: Whether one call of the user's object loads a batch's samples.
        self._loads_many = may_load_many and is_one_object and self._items[0].loads_many
        #: Whether they may then come in a form of that object's own, which cannot be joined with others.
        self.gets_its_own_form = self._loads_many and self._items[0].has_own_form
        #: Whether its samples cost enough for several workers to share a batch.
        self.has_costly_samples = self._by_sample or self._decodes

    def specs(self, size: int) -> list[Spec]:
        return [((size, *column.row_shape), column.dtype) for column in self._columns]

    def make(self, span: Span, sink: Sink) -> None:
        if self.reads_in_place:
            try:
                return self._read_in_place(span, sink)
            except BaseException as error:
                sink.clear()
                # Which row is bad, and whether it may be skipped, is found out a batch at a time.
                if not isinstance(error, DataError):
                    raise
        return super().make(span, sink)

    def _read_in_place(self, span: Span, sink: Sink) -> None:
        outs = sink.reserve(self.rows.structure, self.specs(span.size), span.count)
        if span.stride != span.size:
            for index in range(sink.count):
                start = span.start + index * span.stride
                self._read_into(span.epoch, start, start + span.size, [out[index] for out in outs])
            return
        # Padding to the alignment may lie between small batches. One read and a move beat a read for each.
        rows = sink.count * span.size
        flat = [
            out.reshape(rows, *out.shape[2:]) if out.flags.c_contiguous else np.empty((rows, *out.shape[2:]), out.dtype)
            for out in outs
        ]
        self._read_into(span.epoch, span.start, span.start + rows, flat)
        for out, values in zip(outs, flat, strict=True):
            if not out.flags.c_contiguous:
                out[...] = values.reshape(out.shape)

    def _read_into(self, epoch: int, start: int, end: int, outs: Outs) -> None:
        def read() -> None:
            for low in range(start, end, MAX_POSITIONS_AT_ONCE):
                high = min(low + MAX_POSITIONS_AT_ONCE, end)
                self.order.read_into(epoch, low, high, _rows_of(outs, low - start, high - start))

        call = Stage.READ_MANY if end - start > 1 else Stage.READ_ONE, epoch, start
        self.guard.read(call, read, lambda: self.describe(epoch, start, end), decodes=self._decodes)

    def _read_good(self, epoch: int, start: int, end: int, outs: Outs) -> list[int] | range:
        """The places that were read. Where the whole fails, rows are read singly to find which is at fault."""
        try:
            self._read_into(epoch, start, end, outs)
            return range(end - start)
        except SourceChangedError:
            raise
        except DataError:
            good = []
        for place in range(end - start):
            try:
                self._read_into(epoch, start + place, start + place + 1, _rows_of(outs, place, place + 1))
                good.append(place)
            except DataError as error:
                self.fail(error)
        return good

    def gather(self, epoch: int, start: int, end: int, sink: Sink | None = None) -> Gathered | None:
        if self._loads_many:
            return self._load_many(self._items[0], epoch, start, end)
        specs = self.specs(end - start)
        in_place = sink.offer(self.rows.structure, specs) if sink and not self._by_sample else None
        outs: Outs = in_place or [None if index in self._items else np.empty(*spec) for index, spec in enumerate(specs)]
        good = self._read_good(epoch, start, end, outs) if len(self._items) < len(outs) else range(end - start)
        if not self._by_sample:
            batch = Batch(self.rows.structure, [out for out in outs if out is not None])
            return batch if len(good) == end - start else batch.take(good) if good else None
        samples, structure = self.order.samples(epoch, start, end), self.rows.structure
        rows = {index: self._columns[index].spanned(samples).tolist() for index in self._items}

        def field(index: int, place: int) -> Any:
            if (out := outs[index]) is None:
                return self._load_field(self._items[index], epoch, start + place, rows[index][place])
            # A column of objects gives the very ones that it holds.
            return copying.private(out[place]) if out.dtype.hasobject and self.recipe.map_sample else out[place]

        def sample(nth: int) -> tuple[int, Any]:
            place = good[nth]
            if structure is None:
                return start + place, field(0, place)
            return start + place, nest.unflatten(structure, [field(index, place) for index in range(len(outs))])

        return self.stack(len(good), epoch, sample, lambda nth: self.rows.describe(int(samples[good[nth]])), sink)

    def _load_many(self, items: Items, epoch: int, start: int, end: int) -> Samples:
        rows = self._columns[0].locate(self.order.samples(epoch, start, end)).tolist()
        if (watch := self.watches.get(id(items.owner))) and watch.wants_witnesses:
            with suppress(Unlocated):
                self.load(items, epoch, start, rows[0])
        try:
            call = Stage.LOAD_MANY, epoch, start
            values = self.guard.call(call, epoch, start, items.get_many, rows, self.guard.note_progress)
        except Unlocated as error:
            raise error.at("Loading", self.describe(epoch, start, end)) from None
        if type(values) is not list:
            return Samples(self.own(values), len(rows))
        # One at a time, so that the batch is not held twice.
        values = values.copy()
        for place in range(len(values)):
            values[place] = self.own(values[place])
        return Samples(values, len(rows))

    def _load_field(self, items: Items, epoch: int, position: int, row: int | list[int]) -> Any:
        if isinstance(row, int):
            value = self.load(items, epoch, position, row)
            return copying.private(value) if self.recipe.map_sample else value
        frames = Stack(len(row), self.recipe.pad)
        for one in row:
            frames.add(*converting.to_arrays(self.load(items, epoch, position, one), self.recipe.pad))
        return frames.batch().value()


def _rows_of(outs: Outs, low: int, high: int) -> Outs:
    return [None if out is None else out[low:high] for out in outs]
