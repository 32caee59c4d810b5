"""One batch of a pipeline, or its rows, worked out in the caller's process."""

from contextlib import closing
from typing import Any, NamedTuple

from shmfeed.batching.makers import IndexedMaker
from shmfeed.batching.undoing import UndoLog
from shmfeed.batching.user_code import UserCode
from shmfeed.errors import DataError, SelectionError, UsageError
from shmfeed.formats.array import Indices
from shmfeed.local import LocalSupplier
from shmfeed.plan.recipe import Recipe, whole_number
from shmfeed.protocol import MAX_RANKS, MAX_STEPS, View
from shmfeed.sources.generated import Generated
from shmfeed.values.parts import own_style
from shmfeed.values.sealed import opened


class BatchPlace(NamedTuple):
    epoch: int
    step: int
    view: View

    @classmethod
    def checked(cls, epoch: int, step: int, rank: int, world_size: int) -> "BatchPlace":
        view = View(whole_number("rank", rank, 0), whole_number("world_size", world_size, 1))
        if not view.rank < view.world_size <= MAX_RANKS:
            raise UsageError(
                f"rank must be below world_size, and that at most {MAX_RANKS}, not {rank} and {world_size}."
            )
        place = cls(whole_number("epoch", epoch, 0), whole_number("step", step, 0), view)
        if max(place.epoch, place.step) >= MAX_STEPS:
            raise place.past_the_end("fewer")
        return place

    def past_the_end(self, steps: object) -> SelectionError:
        return SelectionError(f"Step {self.step} is past the end: epoch {self.epoch} has {steps} steps.")


def batch(recipe: Recipe, place: BatchPlace) -> Any:
    # A generator may change what it reads, as by shuffling a list in place.
    log = UndoLog(UserCode(recipe).roots if isinstance(recipe.source, Generated) else {})
    try:
        with log.recording():
            return _batch(recipe, place)
    finally:
        log.undo()


def _batch(recipe: Recipe, place: BatchPlace) -> Any:
    with closing(LocalSupplier(recipe)) as supplier:
        info = supplier.info
        # With several ranks, rows that are not known beforehand must be counted first.
        needs_count = info.known_length and (place.view.world_size > 1 or not info.counts)
        if needs_count and place.step >= (steps := supplier.measure(place.view)):
            raise place.past_the_end(steps)
        delivery = supplier.take(supplier.open(place.view, place.epoch, place.step, repeat=False))
    if delivery.size and (made := next(delivery.series[0].batches)) is not None:
        return opened(made, own_style(keeps_types=info.keeps_types))
    if delivery.failure:
        raise delivery.failure.error()
    if delivery.size:
        raise DataError(f"Every sample of step {place.step} in epoch {place.epoch} failed. {delivery.reports[-1]}")
    raise place.past_the_end("fewer")


def indices(recipe: Recipe, place: BatchPlace) -> Indices:
    with closing(LocalSupplier(recipe)) as supplier:
        maker = supplier.maker
        if not isinstance(maker, IndexedMaker):
            raise UsageError(
                "The rows of a generator, and of batches or files that are cut to a new batch_size, have no index. "
                "Return an id as a field of each batch."
            )
        share = supplier.route.share(len(maker.order), place.view)
        if place.step >= share.steps:
            raise place.past_the_end(share.steps)
        span = share.span(place.epoch, place.step, 1)
        with supplier.running(place.epoch if recipe.order else 0):
            return maker.order.source_rows(place.epoch, *maker.order.positions(span, 0))
