"""What the first template finds out about the user's code, before any worker runs it."""

from functools import partial

import numpy as np

from shmfeed.errors import UsageError
from shmfeed.pipeline import planning
from shmfeed.pipeline.maker import Maker
from shmfeed.pipeline.work import Plan
from shmfeed.server import forking
from shmfeed.server.holding import Loaded
from shmfeed.sources.user import Files


def _refuse_cursors(held: Loaded) -> None:
    """An object walks a cursor if an item differs from the one before it, but not with the index asked for."""

    def fetch(which: int, *rows: int) -> tuple[int, int] | None:
        return held.trial(partial(planning.last_digests, which=which, rows=rows), tuple[int, int])

    for which, items in enumerate(held.loaded.items):
        if len(items) > 1 and not isinstance(items, Files) and type(items.owner) not in (list, tuple, np.ndarray):
            # Index 1 is the one repeated, since many a cursor rewinds at index 0.
            again = fetch(which, 0, 1, 1)
            if again and again[0] != again[1] and fetch(which, 0, 1, 2 % len(items)) == again:
                raise UsageError(
                    f"{items.label} ignores its index and walks a cursor of its own, so each worker would "
                    "repeat the same items. Use the index, or wrap it in shmfeed.generator."
                )
            # The other way to depend on what came before is to reshuffle on being asked for index 0.
            alone = fetch(which, 1, 1) if again and again[0] == again[1] != 0 else again
            if alone != again and alone and alone[0] == alone[1] != 0 and fetch(which, 1, 1) == alone:
                raise UsageError(
                    f"{items.label} walks a cursor of its own: index 1 gives another item once index 0 has been "
                    "read, which only one worker would see. Move any reshuffle into on_epoch_end."
                )


def _try_out(maker: Maker) -> tuple[planning.Trial, bool]:
    before = forking.unforkable()
    return planning.try_out(maker), forking.unforkable() == before and not forking.framework_is_running()


def prepare(held: Loaded) -> Plan:
    """Bring the pipeline to the start of epoch 0, and sum it up."""
    maker, trial = held.loaded, planning.Trial()
    if maker.pipeline.source.hooked or maker.pipeline.order:
        with forking.time_limit(held.boot.timeout):
            maker.run_hooks(-1, 0)
            if maker.pipeline.order:
                maker.batcher.fetcher.first_order = maker.order(0)
    # On a copy first, since the user's code may crash, or start threads that a fork would not carry.
    tries = not maker.plain and maker.pipeline.source.kind != "generator"
    if tries and (result := held.trial(_try_out, tuple[planning.Trial, bool])):
        trial, harmless = result
        if harmless:
            # What the user's code loads on first use is then loaded once, and shared.
            planning.try_out(maker, whole_batch=False)
            maker.guard.seeder.search()
        _refuse_cursors(held)
    return planning.make_plan(maker, trial)
