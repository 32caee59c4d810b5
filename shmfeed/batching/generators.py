"""Runs the user's generators. A shard is one call of the function, kept alive in one worker between tasks."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from shmfeed.arena.layout import NoRoom, Sink
from shmfeed.batching import converting, single_samples
from shmfeed.batching.batcher import MAX_GROUP_SECONDS
from shmfeed.batching.collate import Batch
from shmfeed.batching.endless import never_ends
from shmfeed.batching.guard import Guard, Unlocated
from shmfeed.batching.recutting import positions_in
from shmfeed.errors import ShmfeedError, Unusable, UserCodeError
from shmfeed.plan.generating import OPEN_SHARDS
from shmfeed.plan.keys import Stage
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.tasks import Generate, ItemFacts
from shmfeed.sources.generated import Generated

_END = object()
# An endless shard may look just like a long one. Past this many batches, the user is told what is at stake.
SUSPICIOUS_LENGTH = 256
# A generator that only yields empty batches would keep its client waiting for ever.
MAX_EMPTY = 20_000


@dataclass
class Shard:
    iterator: Iterator[Any]
    #: Items handed over so far, and their digest.
    position: int = 0
    digest: int = 0
    #: An item that was yielded but found no room.
    pending: Batch | None = field(default=None, repr=False)
    #: Items in a row that had no rows.
    empty: int = 0
    #: Whether it is known never to end, where other shards wait for it.
    endless: bool = False

    def advance(self) -> None:
        assert self.pending is not None
        self.position, self.digest, self.pending = self.position + 1, self.pending.digest(self.digest), None


class Generators:
    def __init__(self, recipe: Recipe, guard: Guard) -> None:
        self._recipe, self._guard = recipe, guard
        self._source: Generated = recipe.source
        self._shards: dict[tuple[int, int], Shard] = {}
        self._latest_iterator: object = None

    def generate(self, work: Generate, sink: Sink) -> tuple[ItemFacts, ShmfeedError | None]:
        """Put the shard's next items in the sink. An error comes after those that were yielded before it."""
        shard, rows, samples = self._reach(work), list[int](), list[int]()
        deadline, ended, failure = perf_counter() + MAX_GROUP_SECONDS, False, None
        try:
            while len(rows) < work.count and (not rows or work.exact or perf_counter() < deadline):
                if (batch := self._peek(work, shard)) is None:
                    ended = True
                    break
                count = self._positions(work, shard, batch)
                if not self._put(shard, batch, sink):
                    break
                rows.append(count)
                samples += self._samples_in(batch)
                shard.advance()
                shard.empty = 0 if count else shard.empty + 1
                if shard.empty == MAX_EMPTY:
                    raise UserCodeError(
                        f"The generator has yielded {MAX_EMPTY:,} batches in a row with no rows. Fix it."
                    )
        except ShmfeedError as error:
            failure = error
        return ItemFacts(rows, ended, shard.digest, shard.endless and not work.start, samples), failure

    def _put(self, shard: Shard, batch: Batch, sink: Sink) -> bool:
        with suppress(NoRoom):
            if sink.add(*batch):
                return True
        # Until its next turn, another shard may fill a buffer that both use.
        shard.pending = batch.copy()
        return False

    def close_run(self, run: int | None) -> None:
        """Let the generators of that run, or of all, run their `finally` clauses."""
        for key in [key for key in self._shards if run in (None, key[0])]:
            if close := getattr(self._shards.pop(key).iterator, "close", None):
                with suppress(Unlocated):
                    self._guard.call((Stage.NONE, 0, 0), 0, 0, close)

    def _reach(self, work: Generate) -> Shard:
        """The shard at `work.start`. If it is not there, as after a worker's death, it is replayed."""
        shard = self._shards.get(work.home)
        if shard is None or shard.position > work.start:
            shard = self._shards[work.home] = Shard(self._call(work))
        while shard.position < work.start and self._peek(work, shard) is not None:
            shard.advance()
        if (shard.position, shard.digest) != (work.start, work.digest):
            self._shards.pop(work.home, None)
            raise UserCodeError(
                f"To reach {self._describe(work.shard, work.start)} again (its worker died, or another client "
                "is far ahead), the generator was replayed, but it yielded other batches. Draw its randomness from "
                "random, np.random or shmfeed.rng(), which are seeded."
            )
        return shard

    def _peek(self, work: Generate, shard: Shard) -> Batch | None:
        """The shard's next item, or None at its end."""
        if shard.pending is None:
            self._set_epoch(work, shard.position)
            try:
                shard.pending = self._take(work, shard)
            finally:
                if shard.pending is None:
                    self._shards.pop(work.home, None)
            self._observe(work, shard)
        return shard.pending

    def _take(self, work: Generate, shard: Shard) -> Batch | None:
        call = Stage.GENERATE, work.shard, shard.position
        try:
            item = self._guard.call(call, work.epoch, shard.position + 1, next, shard.iterator, _END)
            batch = None if item is _END else converting.to_batch(item, self._recipe.pad)
        except (Unlocated, Unusable) as error:
            raise Unlocated(error).at("The generator", self._describe(work.shard, shard.position)) from None
        if batch and not shard.position:
            self._refuse_a_sample(work, shard, item, batch)
        return batch

    def _positions(self, work: Generate, shard: Shard, batch: Batch) -> int:
        return positions_in(batch, self._recipe, self._describe(work.shard, shard.position))

    def _samples_in(self, batch: Batch) -> list[int]:
        """Its entry in `ItemFacts.samples`, if it has one."""
        return []

    def _describe(self, shard: int, item: int) -> str:
        return self._source.describe(shard, item)

    def _refuse_a_sample(self, work: Generate, shard: Shard, item: Any, batch: Batch) -> None:
        if self._source.batched or not single_samples.cuts_items(self._recipe):
            return
        from_dataset = single_samples.iterates_a_dataset(self._source.function, shard.iterator)
        if why := single_samples.evidence(item, batch, from_dataset=from_dataset):
            raise UserCodeError(
                f"A generator must yield batches, whose first axis is cut into rows, but "
                f"{self._source.describe(work.shard, 0)} {why}. {single_samples.REMEDY}"
            )

    def _set_epoch(self, work: Generate, position: int) -> None:
        steps = self._source.steps
        is_known = self._source.shards is None and self._recipe.batch_size is None
        self._guard.seeder.set_epoch(work.epoch if steps is None else position // steps if is_known else None)

    def _observe(self, work: Generate, shard: Shard) -> None:
        shards = len(self._source.shards or ())
        others_wait = shards > OPEN_SHARDS and self._source.steps is None
        if not shard.position:
            self._guard.seeder.match_twins()
            shard.endless = others_wait and never_ends(shard.iterator)
        elif shard.position == SUSPICIOUS_LENGTH and others_wait and not (shard.endless or work.shard or work.epoch):
            # Not logged, since the handlers in a fork may lead nowhere.
            print(
                f"shmfeed: {shards - OPEN_SHARDS} of {shards} shards wait until another ends, and the first has not "
                f"after {SUSPICIOUS_LENGTH} batches. If they are endless, give "
                "shmfeed.generator(fn, shards=..., steps=N), or those are never read.",
                file=sys.stderr,
            )

    def _call(self, work: Generate) -> Iterator[Any]:
        function, shards = self._source.function, self._source.shards
        arguments, where = () if shards is None else (shards[work.shard],), self._source.describe(work.shard, 0)
        self._set_epoch(work, 0)
        try:
            call = Stage.GENERATE, work.shard, -1
            iterator: Iterator[Any] = self._guard.call(call, work.epoch, 0, lambda: iter(function(*arguments)))
        except Unlocated as error:
            raise error.at("The generator", where) from None
        if shards is None:
            if self._latest_iterator is iterator and not hasattr(iterator, "__len__"):
                raise UserCodeError(
                    f"The generator failed on {where}: the function returned the same iterator as before, which is "
                    "already exhausted or part-way through. Make a new one in each call: lambda: gen(args)."
                )
            self._latest_iterator = iterator
        return iterator
