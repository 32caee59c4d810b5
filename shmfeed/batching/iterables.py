"""Runs the shards of an iterable of samples, and refuses one that would give other data than it does by itself."""

import inspect
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from shmfeed.batching import chunks, objects, snapshots
from shmfeed.batching.collate import Batch
from shmfeed.batching.generators import Generators, Shard
from shmfeed.batching.guard import Guard
from shmfeed.batching.passes import Original, Pass
from shmfeed.errors import UsageError, UserCodeError
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.tasks import Generate

# Two passes that take a few files in random order often start alike, so one trial would not do.
REPEATS = 3


class Iterables(Generators):
    def __init__(self, recipe: Recipe, guard: Guard) -> None:
        super().__init__(recipe, guard)
        self.original = Original(recipe, guard)
        #: Whether a whole pass has shown that the next may start from a fresh copy.
        self._is_forgetful = recipe.source.steps is not None
        self._repeatable_shards: set[int] = set()

    def _call(self, work: Generate) -> Iterator[Any]:
        self._set_epoch(work, 0)
        return self._chunks(work)

    def _chunks(self, work: Generate) -> Iterator[Batch]:
        with closing(Pass(self.original, work.epoch, work.shard)) as this:
            this.set_epoch()
            memory = None if work.shard or self._is_forgetful else Memory(this)
            for number, chunk in enumerate(this):
                if not number:
                    self._require_own_share(this)
                if memory:
                    memory.check_beginning(follows_cut=work.follows_cut)
                if work.must_repeat and not number:
                    self._require_repeatable(this)
                yield chunk
            if memory:
                memory.check_end()
                self._is_forgetful = True

    def _take(self, work: Generate, shard: Shard) -> Batch | None:
        return next(shard.iterator, None)

    def _positions(self, work: Generate, shard: Shard, batch: Batch) -> int:
        return 1 if self._source.whole else chunks.length_of(batch)

    def _samples_in(self, batch: Batch) -> list[int]:
        return [chunks.length_of(batch)]

    def _describe(self, shard: int, item: int) -> str:
        return self._source.describe(shard, item * self.original.chunk_size)

    def _observe(self, work: Generate, shard: Shard) -> None:
        """All its shards are open at once, so none waits for an endless one."""

    def _require_repeatable(self, this: Pass) -> None:
        if this.shard in self._repeatable_shards:
            return
        why = self.original.seeds.unrepeatable
        if not why and any(_first_digest(this) != this.first_digest for _ in range(REPEATS)):
            why = (
                "gives other samples each time that an epoch is made. Seed what it draws from, as in "
                "default_rng(shmfeed.epoch()) or WebDataset's shuffle(size, seed=0), or augment in map_sample"
            )
        if why:
            raise UsageError(
                "Dividing an epoch among ranks, or starting in the middle of one, would lose and repeat rows: "
                f"{self.original.source.label} {why}. If it is endless, use shmfeed.samples(that, steps=N). A "
                "position that was saved with no seed is of no use: call feed.set_epoch with the next epoch."
            )
        self._repeatable_shards.add(this.shard)

    def _require_own_share(self, this: Pass) -> None:
        source, count = self.original.source, len(self._source.shards or ())
        if count < 2 or source.loader or this.knows_its_shard:
            return
        # An endless stream of random samples needs no shares.
        if source.steps is None or (this.shard == 1 and _first_digest(this, shard=0) == this.first_digest):
            raise UsageError(
                f"{source.label} does not ask get_worker_info() for its id, so with shards={count} it would give every "
                f"sample {count} times. Leave shards out, or have each copy take its own part in __iter__, as with "
                "islice(samples, info.id, None, info.num_workers)."
            )


class Number(NamedTuple):
    """An attribute that a pass has changed, of the object with that key among a Clone's pairs."""

    holder: int
    name: str
    value: float
    is_one_more: bool


class Memory:
    """Finds out whether a pass leaves something in the object by which the next would differ.

    Every pass here starts from a fresh copy, which would lose that. Only a pass that has changed the object is tried
    again, as far as its first chunk.
    """

    def __init__(self, this: Pass) -> None:
        self._pass, self._original, self._has_begun = this, this.original, False
        self._copy_before, self._shared_before = this.original.snapshot(this.clone.value), this.original.snapshot()
        loader = this.original.source.loader
        self._keeps_copy = loader is None or loader.keeps_copies

    def check_beginning(self, *, follows_cut: bool) -> None:
        """A pass may never reach its end. After two samples, a count of passes can be told from a cursor.

        A cursor may be rewound at the end, and so counts here only once passes are known to be cut short.
        """
        if not self._has_begun and self._pass.taken > 1:
            self._has_begun = True
            numbers = [number for number in self._numbers() if number.is_one_more or follows_cut]
            self._check(numbers, has_ended=follows_cut)

    def check_end(self) -> None:
        self._check(self._numbers(), has_ended=True)

    def _numbers(self) -> list[Number]:
        return [
            Number(key, name, value, value - 1 == before)
            for key, (original, copy) in self._pass.clone.pairs.items()
            for name, value in objects.attributes(copy).items()
            if self._keeps_copy and isinstance(value, int | float)
            if isinstance(before := inspect.getattr_static(original, name, None), int | float | None)
            if value != before
        ]

    def _check(self, numbers: list[Number], *, has_ended: bool) -> None:
        this, first = self._pass, self._pass.first_digest
        changed = snapshots.changes(self._copy_before, self._original.snapshot(this.clone.value))
        shared = snapshots.changes(self._shared_before, self._original.snapshot())
        if not (changed and first):
            return
        differs = bool(numbers or shared) and _first_digest(this, numbers=numbers) != first
        if not differs and has_ended and self._keeps_copy:
            # A list that is shuffled in place with our seeds is in as new an order when it starts afresh.
            differs = _first_digest(this, goes_on=True) != first and _first_digest(this, later=1) == first
        # Randomness that we cannot seed makes any two passes differ.
        if differs and (shared or any(number.is_one_more for number in numbers) or _first_digest(this) == first):
            raise UserCodeError(
                f"A pass changes {(shared or changed)[0]}, and the next pass depends on that. Each epoch starts from a "
                "fresh copy of the object, and so would repeat the first. Take the epoch from shmfeed.epoch() or a "
                "set_epoch(epoch) method, keep a cursor in a local variable, and shuffle a copy of a list. For one "
                "pass that goes on through all epochs, use shmfeed.samples(that, steps=N)."
            )


def _first_digest(
    like: Pass, *, shard: int | None = None, later: int = 0, numbers: list[Number] | None = None, goes_on: bool = False
) -> int:
    """Of another pass, which differs from that one in just these ways. 0 if it fails or is empty."""
    shard, start = like.shard if shard is None else shard, like.clone.value if goes_on else None
    with (
        suppress(UserCodeError),
        closing(Pass(like.original, like.epoch + later, shard, going_on_from=start)) as other,
    ):
        for number in numbers or ():
            objects.attributes(other.clone.pairs[number.holder][1])[number.name] = number.value
        other.set_epoch()
        next(other, None)
        return other.first_digest
    return 0
