"""The batch function: load, map and collate, into a sink. Subclasses say only how a kind of source is loaded."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from shmfeed import nest
from shmfeed.arena.layout import Sink
from shmfeed.batching import collate, converting, copying, modules, purity
from shmfeed.batching.collate import Batch, Stack
from shmfeed.batching.guard import Guard, Unlocated
from shmfeed.errors import ShmfeedError, Unusable, UserCodeError
from shmfeed.plan import padding
from shmfeed.plan.keys import Stage
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.tasks import Span
from shmfeed.sources.rows import Rows
from shmfeed.sources.user import Items
from shmfeed.storage.files import SourceChangedError
from shmfeed.values.packing import pack

# A group of batches is cut short after this long, so that one which turns slow does not stall a client.
MAX_GROUP_SECONDS = 0.05
# A position of a whole batch stands for this many of its rows, so that each row has a seed of its own.
ROWS_PER_POSITION = 1 << 28


class Samples(NamedTuple):
    """Those of one batch, for the user's `collate`."""

    values: Any
    rows: int


#: A batch, or a part of one, up to but not including collate and map_batch.
Gathered: TypeAlias = Batch | Samples


def _arguments(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def put(batch: Batch | None, sink: Sink) -> bool:
    """False if it does not fit. None stands for a batch that failed whole."""
    if batch is None:
        sink.add_gap()
    return batch is None or sink.add(*batch)


class Batcher:
    def __init__(self, recipe: Recipe, guard: Guard) -> None:
        self.recipe, self.guard = recipe, guard
        #: What `on_error="skip"` has passed over in this task: a number of samples, and why.
        self.skipped: list[tuple[int, str]] = []
        #: The axes that `pad` was seen to fill, by the path of their field.
        self.padded: dict[str, list[int]] = {}
        #: By the `id` of the user's object.
        self.watches: dict[int, purity.Watch] = {}
        self._reorders = bool(recipe.source.hooked)
        self._map_sample, self._map_batch = modules.adapted(recipe.map_sample), modules.adapted(recipe.map_batch)
        self._pad_is_unchecked = padding.is_nest(recipe.pad)

    def gather(self, epoch: int, start: int, end: int, sink: Sink | None = None) -> Gathered | None:
        """Those positions, or None if all were skipped.

        With a `sink`, it may be built in the place that the sink offers.
        """
        raise NotImplementedError

    def describe(self, epoch: int, start: int, end: int) -> str:
        raise NotImplementedError

    def writable(self, batch: Batch) -> Batch:
        """What `gather` gave, as a map may write to it."""
        return batch

    def positions(self, span: Span, index: int) -> tuple[int, int]:
        """What `gather` is asked for, for that batch of the span."""
        return span.bounds(index)

    def make(self, span: Span, sink: Sink) -> None:
        """The span's first batch, and as many more as have room and time."""
        deadline, direct = perf_counter() + MAX_GROUP_SECONDS, sink if self.recipe.map_batch is None else None
        for index in range(span.count):
            start, end = self.positions(span, index)
            part = self.gather(span.epoch, start, end, direct)
            if not self.finish([part] if part else [], span.epoch, start, end, sink):
                self.skipped.clear()
                return
            # Reports are counted when their group is taken, so none may belong to a later batch.
            if self.skipped or perf_counter() > deadline:
                return

    def finish(self, parts: Sequence[Gathered], epoch: int, start: int, end: int, sink: Sink) -> bool:
        """Join what was gathered, map it, and put it in the sink. False if it does not fit."""
        return put(self.mapped(parts, epoch, start, end), sink)

    def mapped(self, parts: Sequence[Gathered], epoch: int, start: int, end: int) -> Batch | None:
        if not parts:
            return None
        if isinstance(parts[0], Samples):
            return self._collated(parts[0], epoch, start, end)
        pad = self.recipe.pad
        try:
            batch = result = collate.join(cast(Sequence[Batch], parts), pad)
        except Unusable as error:
            raise Unlocated(error).at("Batching", self.describe(epoch, start, end)) from None
        if self._map_batch is not None:
            try:
                result = converting.to_batch(self._call_map_batch(self.writable(batch).value(), epoch, start), pad)
            except (Unlocated, Unusable) as error:
                self.fail(Unlocated(error).at("map_batch", self.describe(epoch, start, end)), batch.rows() or 1)
                return None
        if self._pad_is_unchecked:
            padding.require_known_fields(pad, batch.structure, result.structure)
            self._pad_is_unchecked = False
        return result

    def _call_map_batch(self, batch: Any, epoch: int, start: int) -> Any:
        assert self._map_batch is not None
        return self.guard.call((Stage.MAP_BATCH, epoch, start), epoch, start, self._map_batch, *_arguments(batch))

    def _collated(self, samples: Samples, epoch: int, start: int, end: int) -> Batch | None:
        what, function = "collate", self.recipe.collate
        assert function is not None
        try:
            batch = self.guard.call((Stage.COLLATE, epoch, start), epoch, start, function, samples.values)
            if self._map_batch is not None:
                what, batch = "map_batch", self._call_map_batch(batch, epoch, start)
            if batch is None and not self.recipe.loader:
                raise Unusable("it returned None. Is a return statement missing?")
            return Batch(nest.PACKED, pack(batch).leaves)
        except (Unlocated, Unusable) as error:
            self.fail(Unlocated(error).at(what, self.describe(epoch, start, end)), samples.rows)
            return None

    def own(self, sample: Any) -> Any:
        """For `collate`, which may write to it. The user's code may still hold it, or use its buffer again."""
        loader = self.recipe.loader
        return sample if loader and loader.only_reads_samples else copying.private(sample)

    def fail(self, error: ShmfeedError, samples: int = 1) -> None:
        if self.recipe.on_error == "raise" or isinstance(error, SourceChangedError):
            raise error from None
        self.skipped.append((samples, str(error).partition("\n")[0]))

    def stack(
        self,
        count: int,
        epoch: int,
        sample: Callable[[int], tuple[int, Any]],
        where: Callable[[int], str],
        sink: Sink | None,
    ) -> Gathered | None:
        """Map `count` samples, and stack or list them. `sample(i)` gives the position and value of each."""
        function, pad, listed = self._map_sample, self.recipe.pad, []
        # The shape of a padded batch is known only at its end.
        stack = Stack(count, pad, None if self.padded else sink)
        for place in range(count):
            what = "Loading"
            try:
                position, value = sample(place)
                if function is not None:
                    what, call = "map_sample", (Stage.MAP_SAMPLE, epoch, position)
                    value = self.guard.call(call, epoch, position, function, *_arguments(value))
                if self.recipe.collate is not None:
                    listed.append(self.own(value))
                    continue
                converted = converting.to_arrays(value, pad)
            except (Unlocated, Unusable) as error:
                self.fail(Unlocated(error).at(what, where(place)))
                continue
            try:
                stack.add(*converted)
            except Unusable as error:
                raise Unlocated(error).at(what, where(place)) from None
        if listed:
            return Samples(listed, len(listed))
        try:
            batch = stack.batch() if stack.count else None
        except Unusable as error:
            raise Unlocated(error).at("Batching", f"the samples from {where(0)} on") from None
        self.padded |= stack.ragged
        return batch

    def map_rows(
        self, batch: Batch, epoch: int, first: int, where: Callable[[int], str], sink: Sink | None
    ) -> Gathered | None:
        """A whole batch, taken row by row where there is a map_sample or a collate."""
        if self.recipe.collate is not None and batch.rows() == 0:
            return Samples([], 0)
        if (self.recipe.map_sample is None and self.recipe.collate is None) or batch.rows() == 0:
            return batch
        count, batch = batch.rows(), self.writable(batch)
        if count is None:
            needy = "collate" if self.recipe.map_sample is None else "map_sample"
            raise UserCodeError(f"{needy} needs rows, but {where(0)} has a scalar field. Use map_batch.")
        return self.stack(count, epoch, lambda row: (first + row, batch.take(row).value()), where, sink)

    def load(self, items: Items, epoch: int, position: int, row: int) -> Any:
        # A bad item is the same one in every epoch, unless a hook reorders them.
        item = self.guard.call((Stage.LOAD, epoch if self._reorders else 0, row), epoch, position, items.get, row)
        if watch := self.watches.get(id(items.owner)):
            watch.note(epoch, position, row, item)
        return item

    def load_batch(self, rows: Rows, epoch: int, index: int, position: int) -> Batch | None:
        """One of the user's whole batches."""
        column = rows.columns[0]
        items, row = column.shards[0], int(column.locate(np.array([index]))[0]) if column.picks else index
        assert isinstance(items, Items)
        try:
            batch = converting.to_batch(self.load(items, epoch, position, row), self.recipe.pad)
        except (Unlocated, Unusable) as error:
            items.require_unchanged(row, failed=True)
            self.fail(Unlocated(error).at("Loading", items.describe(row)))
            return None
        items.require_unchanged(row, failed=False)
        return batch
