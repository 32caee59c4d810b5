"""Runs the user's generators. A lane is one call of the function, kept alive in one worker between tasks."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shmfeed.errors import UserCodeError
from shmfeed.pipeline import collate
from shmfeed.pipeline.collate import Batch, Unusable
from shmfeed.pipeline.endless import never_ends
from shmfeed.pipeline.guard import Guard, Unlocated
from shmfeed.pipeline.work import OPEN_SHARDS, Pull, Stage
from shmfeed.sources.user import Generated

_END = object()
# An endless shard may look just like a long one. Past this many batches, the user is told what is at stake.
SUSPICIOUS_LENGTH = 256


@dataclass
class Lane:
    iterator: Iterator[Any]
    #: Items handed over so far, and their digest.
    position: int = 0
    digest: int = 0
    #: An item that was yielded but found no room.
    pending: Batch | None = None
    #: Items in a row that had no rows.
    empty: int = 0
    #: Whether it is known never to end, where other shards wait for it.
    endless: bool = False

    def advance(self) -> None:
        assert self.pending is not None
        self.position, self.digest, self.pending = self.position + 1, self.pending.digest(self.digest), None


class Lanes:
    def __init__(self, source: Generated, guard: Guard, pad: Any) -> None:
        self._source, self._guard, self._pad = source, guard, pad
        self._lanes: dict[tuple[int, int, int], Lane] = {}
        self._latest: dict[int, object] = {}

    def open(self, pull: Pull, runs: list[int]) -> Lane:
        """The lane at `pull.start`. If it is not there, as after a worker's death, it is replayed."""
        self._lanes = {key: lane for key, lane in self._lanes.items() if key[0] in runs}
        key = pull.run, pull.epoch, pull.lane
        lane = self._lanes.get(key)
        if lane is None or lane.position > pull.start:
            lane = self._lanes[key] = Lane(self._call(pull))
        while lane.position < pull.start and self.peek(pull, lane) is not None:
            lane.advance()
        if (lane.position, lane.digest) != (pull.start, pull.digest):
            self._lanes.pop(key, None)
            raise UserCodeError(
                f"To reach {self._source.describe(pull.lane, pull.start)} again (its worker died, or another client "
                "is far ahead), the generator was replayed, but it yielded other batches. Draw its randomness from "
                "random, np.random or shmfeed.rng(), which are seeded."
            )
        return lane

    def peek(self, pull: Pull, lane: Lane) -> Batch | None:
        """The lane's next item, or None at its end."""
        if lane.pending is None:
            spot = Stage.GENERATE, pull.lane, lane.position
            try:
                item = self._guard.call(spot, pull.epoch, lane.position + 1, next, lane.iterator, _END)
                lane.pending = None if item is _END else collate.to_batch(item, self._pad)
            except (Unlocated, Unusable) as error:
                raise Unlocated(error).at("The generator", self._source.describe(pull.lane, lane.position)) from None
            finally:
                if lane.pending is None:
                    self._lanes.pop((pull.run, pull.epoch, pull.lane), None)
            self._observe(pull, lane)
        return lane.pending

    def _observe(self, pull: Pull, lane: Lane) -> None:
        shards = len(self._source.shards or ())
        others_wait = shards > OPEN_SHARDS and self._source.steps is None
        if not lane.position:
            self._guard.seeder.match_twins()
            lane.endless = others_wait and never_ends(lane.iterator)
        elif lane.position == SUSPICIOUS_LENGTH and others_wait and not (lane.endless or pull.lane or pull.epoch):
            logging.getLogger("shmfeed").warning(
                "shmfeed: %d of %d shards wait until another ends, and the first has not after %d batches. If they are "
                "endless, give shmfeed.generator(fn, shards=..., steps=N), or those are never read.",
                *(shards - OPEN_SHARDS, shards, SUSPICIOUS_LENGTH),
            )

    def _call(self, pull: Pull) -> Iterator[Any]:
        function, shards = self._source.function, self._source.shards
        arguments = () if shards is None else (shards[pull.lane],)
        where = self._source.describe(pull.lane, 0)
        try:
            spot = Stage.GENERATE, pull.lane, -1
            iterator: Iterator[Any] = self._guard.call(spot, pull.epoch, 0, lambda: iter(function(*arguments)))
        except Unlocated as error:
            raise error.at("The generator", where) from None
        if shards is None and self._latest.get(pull.lane) is iterator and not hasattr(iterator, "__len__"):
            raise UserCodeError(
                f"The generator failed on {where}: the function returned the same iterator as before, which is "
                "already exhausted or part-way through. Make a new one in each call: lambda: gen(args)."
            )
        if shards is None:
            self._latest[pull.lane] = iterator
        return iterator
