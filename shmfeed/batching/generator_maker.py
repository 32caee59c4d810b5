"""The Maker of a source that can only be iterated."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from shmfeed.arena.layout import Sink
from shmfeed.batching import self_dividing
from shmfeed.batching.generators import Generators
from shmfeed.batching.iterables import Iterables
from shmfeed.batching.maker import Maker, Sizes, arrangement
from shmfeed.batching.recutting import ChunkBatcher, GeneratorBatcher
from shmfeed.errors import ShmfeedError
from shmfeed.plan.generating import GeneratorRoute
from shmfeed.plan.loader_traits import LoaderTraits
from shmfeed.plan.planner import Route
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.tasks import AnyWork, Generate, MakeBatches, Task
from shmfeed.protocol import Failure
from shmfeed.sources.iterated import Iterated


class GeneratorMaker(Maker):
    can_be_tried = False
    batcher_class, runner_class = GeneratorBatcher, Generators

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.batcher = self.batcher_class(recipe, self.guard, self.inputs)
        self._generators = self.runner_class(recipe, self.guard)
        self.is_cold = bool(recipe.map_sample or recipe.map_batch or recipe.collate)

    def route(self, sizes: Sizes, **common: Any) -> Route:
        source = self.recipe.source
        total = source.steps and source.steps * (self.recipe.batch_size or 1)
        return GeneratorRoute(total=total, shards=len(source.shards or [None]), cuts_batches=not total, **common)

    def plan_fields(self) -> dict[str, Any]:
        # As from bytes to float64.
        return super().plan_fields() | {
            "growth_by_maps": 8 if self.recipe.map_sample or self.recipe.map_batch or self.recipe.collate else 1
        }

    def identity(self) -> dict[str, Any]:
        source = self.recipe.source
        shards = source.shards or []
        return {"length": source.steps, "keys": len(shards), "selection": None, "file_order": arrangement([shards])}

    def traits(self) -> LoaderTraits:
        source, traits = self.recipe.source, super().traits()
        is_iterable = isinstance(source, Iterated)
        # A trainer divides a generator with `steps` unasked.
        is_doubtful = source.steps is None or is_iterable
        return self_dividing.noted_in(traits, source.function, is_iterable=is_iterable) if is_doubtful else traits

    def warm_up(self, work: AnyWork | None = None) -> None:
        """A generator's items cannot be taken for a trial, so the maps are tried on the first that comes."""
        if isinstance(work, MakeBatches):
            span = work.span.epoch, work.span.start, work.span.start + 1
            with suppress(ShmfeedError):
                self.batcher.mapped([part] if (part := self.batcher.gather(*span)) else [], *span)
            self.batcher.skipped.clear()
            self.note_warm()

    def make_input(self, task: Task, sink: Sink) -> dict[str, Any]:
        assert isinstance(task.work, Generate)
        items, error = self._generators.generate(task.work, sink)
        return {"items": items, "failure": error and Failure.of(error)}

    def close_run(self, run: int | None) -> None:
        self._generators.close_run(run)


class IterableMaker(GeneratorMaker):
    batcher_class, runner_class = ChunkBatcher, Iterables

    def route(self, sizes: Sizes, **common: Any) -> Route:
        source = self.recipe.source
        if source.loader is None:
            return super().route(sizes, opens_all=True, stated_total=source.stated_samples(), **common)
        # A collate function for one sample may not take two.
        return super().route(sizes, opens_all=True, joins_short_tail=source.loader.batch_size > 1, **common)

    def traits(self) -> LoaderTraits:
        source = self.recipe.source
        return replace(super().traits(), hinted_samples=source.loader and source.stated_samples())

    def identity(self) -> dict[str, Any]:
        loader = self.recipe.source.loader
        return super().identity() | {"loader": loader and [loader.batch_size, loader.drop_last]}
