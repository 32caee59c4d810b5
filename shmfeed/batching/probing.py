"""Tries the user's objects on copies, before any batch of theirs is delivered."""

from collections.abc import Callable
from functools import partial
from typing import Any

from shmfeed.batching import purity
from shmfeed.batching.maker import Maker

# An object is refused once this many copies have shown the same. Randomness that we cannot seed would not last so long.
CONFIRMATIONS = 10

#: A function's result on a copy of the maker, which it may spoil. None if it crashed or hung.
OnCopy = Callable[[Callable[[Maker], Any]], Any]


def trial_seconds(maker: Maker, memory: int | None) -> float:
    """Slow samples are not all made for the trial. Under a budget of the user's, more of their batches are measured."""
    return 0.25 if memory is not None and maker.recipe.whole else 0.02


def refuse_cursors(maker: Maker, on_copy: OnCopy) -> None:
    for place, items in enumerate(maker.code.items):
        if items.runs_code and len(items) > 1 and _depends_on_earlier_calls(partial(on_copy, partial(_probe, place))):
            raise purity.refusal(items, "index 1 gives another item once others have been read")


def _probe(place: int, maker: Maker) -> list[int]:
    """The digests of one item, with the same seeds, at three points among other calls."""
    items = maker.code.items[place]
    answer = partial(purity.answer, items, maker.guard, 0, 0)
    # A first call may make a generator that the next needs seeded.
    answer(1)
    maker.guard.seeder.search()
    # Many a cursor rewinds, and many an object reshuffles, at its first or its last index.
    before, _, _, after, again = map(answer, (1, 0, len(items) - 1, 1, 1))
    return [before, after, again]


def _depends_on_earlier_calls(probe: Callable[[], list[int] | None]) -> bool:
    """Whether the item changes in the same way in every copy, or at least at the same points."""

    def pattern(digests: list[int]) -> list[int]:
        return [digests.index(digest) for digest in digests]

    first = probe()
    if not first or 0 in first or len(set(first)) == 1:
        return False
    same_values, same_points = True, len(set(first)) < len(first)
    for _ in range(CONFIRMATIONS - 1):
        again = probe() or []
        same_values, same_points = same_values and again == first, same_points and pattern(again) == pattern(first)
        if not (same_values or same_points):
            return False
    return True
