"""Notices an object whose `__getitem__` changes what its later calls return.

Each worker has a copy of it, and is asked for other items, so they would repeat some rows and miss others. A cache that
the object fills changes its state too, but not its answers, so answers are what is compared.
"""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from shmfeed.batching import snapshots
from shmfeed.batching.guard import Guard, Unlocated
from shmfeed.errors import ITERATE_INSTEAD, UsageError
from shmfeed.plan.keys import Stage
from shmfeed.sources.user import Items

# All of this many items must have changed. Fewer might have, where the object has randomness that we cannot seed.
WITNESSES = 3
# Looking takes at most this share of a worker's time, apart from a look after the first and the last item.
TIME_SHARE = 0.01
LEAST_PAUSE_SECONDS = 0.1

#: Whether a function gives the same result each time that it starts from the present state.
Repeatable = Callable[[Callable[[], list[int]]], bool]


class KnownItem(NamedTuple):
    epoch: int
    position: int
    row: int
    digest: int


def answer(items: Items, guard: Guard, epoch: int, position: int, row: int) -> int:
    """The digest of an item, or 0 if it fails."""
    try:
        return _digest(guard.call((Stage.LOAD, 0, row), epoch, position, items.get, row))
    except Unlocated:
        return 0


def _digest(item: object) -> int:
    return snapshots.digest(snapshots.take({"": item}, snapshots.QUICK))


def refusal(items: Items, evidence: str) -> UsageError:
    return UsageError(
        f"{items.label} walks a cursor of its own, or reorders itself as it is read: {evidence}. Each worker has a "
        "copy of it, so rows would be repeated and lost. Follow the index, move any reshuffle into on_epoch_end, "
        f"or {ITERATE_INSTEAD}."
    )


class Watch:
    """Watches one object in one process, within one epoch of its hooks."""

    def __init__(self, items: Items, guard: Guard) -> None:
        self._items, self._guard = items, guard
        self._state = self._state_now()
        self._witnesses: list[KnownItem] = []
        self._wanted, self._ends = min(WITNESSES, len(items)), (0, len(items) - 1)
        self._due = 0.0
        self._paused_at: snapshots.Snapshot | None = None

    def _state_now(self) -> snapshots.Snapshot:
        return snapshots.take({"": self._items.owner}, snapshots.QUICK)

    def note_pause(self) -> None:
        """In the user's own process, where they may change the object between two tasks."""
        self._paused_at = self._state_now()

    def note_resume(self) -> None:
        if self._paused_at is not None and snapshots.changes(self._paused_at, now := self._state_now()):
            self._state, self._witnesses = now, []

    @property
    def wants_witnesses(self) -> bool:
        return len(self._witnesses) < self._wanted

    def note(self, epoch: int, position: int, row: int, item: object) -> None:
        if self.wants_witnesses:
            if all(row != witness.row for witness in self._witnesses):
                self._witnesses.append(KnownItem(epoch, position, row, _digest(item)))
        elif row in self._ends:
            # This is where an object reshuffles itself.
            self._due = 0.0

    def first_answer_holds(self) -> bool:
        """Whether the first item that it gave comes again, after the last of all has been read."""
        answer(self._items, self._guard, 0, 0, self._ends[1])
        return all(self._answer(witness) == witness.digest for witness in self._witnesses[:1])

    def check(self, is_repeatable: Repeatable) -> None:
        began = perf_counter()
        if began < self._due or not 0 < self._wanted == len(self._witnesses):
            return
        before, self._state = self._state, self._state_now()
        if changed := snapshots.changes(before, self._state):
            if all(self._answer(witness) != witness.digest for witness in self._witnesses):
                if is_repeatable(lambda: [self._answer(witness) for witness in 4 * self._witnesses]):
                    evidence = f"index {self._witnesses[0].row} gives another item since its {changed[0]} has changed"
                    raise refusal(self._items, evidence)
                # It has randomness of its own, so nothing can be told.
                self._wanted, self._witnesses = 0, []
            self._state = self._state_now()
        self._due = began + max((perf_counter() - began) / TIME_SHARE, LEAST_PAUSE_SECONDS)

    def _answer(self, witness: KnownItem) -> int:
        self._guard.seeder.set_epoch(witness.epoch)
        return answer(self._items, self._guard, witness.epoch, witness.position, witness.row) or witness.digest
