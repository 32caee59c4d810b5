"""The Maker of each kind of source, and the one place where a pipeline's kind is asked."""

from contextlib import suppress
from time import perf_counter
from typing import Any

from xxhash import xxh3_64_intdigest

from shmfeed.arena.layout import Sink, size_of
from shmfeed.batching.batcher import put
from shmfeed.batching.collate import Batch
from shmfeed.batching.generator_maker import GeneratorMaker, IterableMaker
from shmfeed.batching.listing import ListedBatches, ListedOrder
from shmfeed.batching.maker import FirstRows, Maker, Sizes, arrangement
from shmfeed.batching.orders import BlockOrder, ComputedOrder
from shmfeed.batching.recutting import ItemBatcher, positions_in
from shmfeed.batching.rows import IndexedBatcher, RowBatcher, WholeBatcher
from shmfeed.errors import BudgetError, ShmfeedError
from shmfeed.plan.estimates import COLLATING_TASK_SECONDS, TASK_SECONDS
from shmfeed.plan.items import ItemRoute
from shmfeed.plan.planner import Route
from shmfeed.plan.reading import MAX_WINDOW, arrange
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.summary import Plan
from shmfeed.plan.tasks import DecodeBlock, ItemFacts, LoadItem, Task
from shmfeed.protocol import Info
from shmfeed.sources.generated import Generated
from shmfeed.sources.iterated import Iterated
from shmfeed.sources.user import Files

# A guess, until the first tasks are timed.
DECODE_BYTES_A_SECOND = 100e6
# The user's code is called only so often to measure its batches, however fast it is.
MEASURED_ITEMS_A_SECOND = 200


def maker_for(recipe: Recipe, workers: int) -> Maker:
    if isinstance(recipe.source, Generated):
        return IterableMaker(recipe) if isinstance(recipe.source, Iterated) else GeneratorMaker(recipe)
    if not recipe.whole:
        return RowMaker(recipe, workers)
    return ItemMaker(recipe) if recipe.batch_size else WholeMaker(recipe, workers)


class IndexedMaker(Maker):
    batcher: IndexedBatcher

    def __init__(self, recipe: Recipe, workers: int) -> None:
        super().__init__(recipe)
        self.reading = arrange(recipe, workers)
        kind: type[ComputedOrder] = ComputedOrder if self.reading.edges is None else BlockOrder
        if recipe.order is not None:
            kind = ListedBatches if recipe.lists_batches else ListedOrder
        self.order = kind(recipe, self.reading, self.guard, self.inputs)

    def route(self, sizes: Sizes, **common: Any) -> Route:
        return self.order.route(**common)

    def identity(self) -> dict[str, Any]:
        return _identity_of_rows(self) | self.order.identity()

    def plan_fields(self) -> dict[str, Any]:
        return {"scratch_bytes": self.reading.scratch_bytes, "held_bytes": self.order.held_bytes}

    def list_first_order(self) -> None:
        len(self.order)

    def close_files(self) -> None:
        self.reading.close()

    def make_input(self, task: Task, sink: Sink) -> dict[str, Any]:
        work, order = task.work, self.order
        if isinstance(order, ListedOrder):
            listed = order.listed(work.epoch)
            sink.add(None, [listed])
            return {"witness": xxh3_64_intdigest(listed.data)}
        assert isinstance(order, BlockOrder) and isinstance(work, DecodeBlock)
        for block in work.hints:
            order.will_need(block)
        bad_rows = order.decode(work.index, task.offset)
        sink.note_filled()
        return {"bad_rows": bad_rows}


class WholeMaker(IndexedMaker):
    def __init__(self, recipe: Recipe, workers: int) -> None:
        super().__init__(recipe, workers)
        self.batcher = WholeBatcher(self.order)

    def first_rows(self, seconds: float) -> FirstRows:
        return _largest_item(self, seconds)


class RowMaker(IndexedMaker):
    batcher: RowBatcher

    def __init__(self, recipe: Recipe, workers: int) -> None:
        super().__init__(recipe, workers)
        self.batcher = RowBatcher(self.order)
        self.is_plain, self.can_be_tried = self.batcher.reads_in_place, not self.batcher.reads_in_place

    def plan_fields(self) -> dict[str, Any]:
        return super().plan_fields() | {"divisible": self.batcher.has_costly_samples and self.stacks_rows}

    def trial_rows(self) -> int:
        return min(self.order.largest_batch, len(self.order.rows))

    def measure(self, seconds: float) -> Sizes:
        if not self.is_plain:
            return super().measure(seconds)
        batch_bytes = size_of(self.batcher.specs(min(self.recipe.batch_size or 1, len(self.order))))
        decoding = batch_bytes / DECODE_BYTES_A_SECOND if self.reading.decodes_rows else 0.0
        return Sizes(batch_bytes, size_of(self.batcher.specs(1)), seconds=decoding)

    def first_rows(self, seconds: float) -> FirstRows:
        # In the source's own order, since the pipeline's may need inputs.
        batcher = RowBatcher(self.order.unshuffled())
        batcher.padded, batcher.watches = self.batcher.padded, self.batcher.watches
        size, began = self.trial_rows(), perf_counter()
        parts, made = [], 0
        while made < size and (not made or perf_counter() < began + seconds):
            end = min(2 * made + 1, size) if batcher.has_costly_samples and not batcher.gets_its_own_form else size
            parts += [part] if (part := batcher.gather(self.epoch, made, end)) else []
            made = end
        return FirstRows(parts, perf_counter() - began)


class ItemMaker(Maker):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.batcher = ItemBatcher(recipe, self.guard, self.inputs)

    def first_rows(self, seconds: float) -> FirstRows:
        return _largest_item(self, seconds)

    def route(self, sizes: Sizes, **common: Any) -> Route:
        items, width = len(self.recipe.source), self.recipe.window
        needed = min(width, items) * sizes.item_bytes
        if needed > MAX_WINDOW and not self.recipe.shuffle_window:
            raise BudgetError(
                f"Mixing rows needs {min(width, items)} of the source's batches at once, {needed >> 20} MiB in all. "
                "Set shuffle_window=N to mix N of them (fewer is a weaker shuffle, more needs more memory), "
                "or leave batch_size out to shuffle whole batches."
            )
        return ItemRoute(
            total=None,
            input_bytes=sizes.item_bytes,
            largest_input_bytes=sizes.largest_item_bytes,
            width=width,
            items=items,
            **common,
        )

    def identity(self) -> dict[str, Any]:
        width = self.recipe.window
        return _identity_of_rows(self) | {"window": [width, len(self.recipe.source)] if width else None}

    def make_input(self, task: Task, sink: Sink) -> dict[str, Any]:
        work, source = task.work, self.recipe.source
        assert isinstance(work, LoadItem)
        batch = self.batcher.load_batch(source, work.epoch, work.index, work.index)
        rows = positions_in(batch, self.recipe, source.describe(work.index)) if batch else 0
        put(batch, sink)
        return {"items": ItemFacts([rows])}


def _largest_item(maker: Maker, seconds: float) -> FirstRows:
    """Of the first of the user's whole batches, and others from all over the source for as long as there is time."""
    source, began, sizes = maker.recipe.source, perf_counter(), list[int]()
    largest: Batch | None = None
    for turn in range(min(len(source), 1 + int(seconds * MEASURED_ITEMS_A_SECOND))):
        # Each index comes once, since no length is a multiple of this prime.
        index = turn * 2_654_435_761 % len(source)
        with suppress(ShmfeedError):
            if batch := maker.batcher.load_batch(source, maker.epoch, index, index):
                largest = batch.copy() if batch.size() > max(sizes, default=-1) else largest
                sizes.append(batch.size())
        if perf_counter() > began + seconds:
            break
    if largest is None:
        return FirstRows([], 0.0)
    seconds_each, began = (perf_counter() - began) / len(sizes), perf_counter()
    mapped = maker.batcher.map_rows(largest, maker.epoch, 0, "row {} of a trial batch".format, None)
    return FirstRows(
        [mapped] if mapped else [], seconds_each + perf_counter() - began, sum(sizes) // len(sizes), max(sizes)
    )


def _identity_of_rows(maker: Maker) -> dict[str, Any]:
    source = maker.recipe.source
    lists = [column.shard_paths() for column in source.columns]
    lists += [items.paths if isinstance(items, Files) else items.owner for items in maker.code.items]
    return {
        "length": len(source),
        "keys": source.fields(),
        "selection": source.selection_digest(),
        "file_order": arrangement(lists),
    }


def make_plan(maker: Maker, sizes: Sizes, *, page_table_bytes: int = 0, **learnt: Any) -> Plan:
    """`learnt` are the fields of Info that only a trial tells."""
    recipe, source = maker.recipe, maker.recipe.source
    route = maker.route(sizes, seed=recipe.seed, batch_size=recipe.batch_size, drop_last=recipe.drop_last)
    total, generated = route.known_total, isinstance(source, Generated)
    identity = {
        "source": source.kind,
        "batch_size": recipe.batch_size,
        "order": bool(recipe.shuffle),
        "seed": recipe.seed,
        "drop_last": recipe.drop_last,
        "window": None,
    }
    reasons = {
        "shuffles": recipe.shuffle,
        "has an order of its own": recipe.order,
        "drops its last rows": recipe.drop_last and recipe.batch_size and (total is None or total % recipe.batch_size),
        "skips bad rows": recipe.on_error == "skip",
    }
    loader = maker.traits()
    info = Info(
        identity | maker.identity(),
        unit=recipe.batch_size or 1,
        known_length=not generated or total is not None,
        counts=total is None,
        reorders=next((reason for reason, holds in reasons.items() if holds), None),
        replays=generated,
        endless=generated and route.total is not None,
        hooked=bool(source.hooked),
        fixed_shapes=maker.is_plain,
        padded=sizes.padded,
        indivisible=loader.indivisible,
        may_divide_itself=loader.may_divide_itself,
        names_a_rank=loader.names_a_rank,
        hinted_samples=loader.hinted_samples,
        keeps_types=recipe.loader is not None,
        **learnt,
    )
    return Plan(
        info=info,
        route=route,
        workers_have_epochs=bool(maker.code.told),
        task_seconds=COLLATING_TASK_SECONDS if recipe.collate else TASK_SECONDS,
        batch_bytes=sizes.batch_bytes,
        row_bytes=sizes.row_bytes,
        batch_seconds=sizes.seconds,
        page_table_bytes=page_table_bytes,
        **maker.plan_fields(),
    )
