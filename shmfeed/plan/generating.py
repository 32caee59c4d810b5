"""The route of a generator's items, from its shards in turn. A run is one call of its function for each shard."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import ClassVar

from msgspec.structs import replace

from shmfeed.errors import UserCodeError
from shmfeed.plan.items import LEAST_WINDOW
from shmfeed.plan.phased import PhasedPlanner
from shmfeed.plan.phases import Phase
from shmfeed.plan.planner import Context, Planner, Route, Start, Steps
from shmfeed.plan.regions import Job
from shmfeed.plan.shares import RankShare
from shmfeed.plan.tasks import Generate, Span
from shmfeed.protocol import MAX_STEPS

# Shards take turns, this many at a time. It is fixed, since it sets the order.
OPEN_SHARDS = 32
# Groups of items that each shard may be ahead.
SHARD_DEPTH = 3
# A named server's runs that stay open with no reader, since a client that peeks or restarts comes back to one.
IDLE_RUNS = 2

_tags = count(1)


class Runs:
    """The clients of a named server must agree, so they share a run for each epoch. A private stream has its own."""

    def __init__(self, context: Context) -> None:
        self._context, self._numbers = context, count(1)
        self._by_epoch: dict[int, int] = {}
        self._readers: Counter[int] = Counter()
        self._least_epoch, self._any_has_ended = MAX_STEPS, False

    def note_end(self) -> None:
        self._any_has_ended = True

    def follows_cut(self, epoch: int) -> bool:
        return epoch > self._least_epoch and not self._any_has_ended

    def open(self, epoch: int) -> int:
        self._least_epoch = min(self._least_epoch, epoch)
        if not self._context.shared:
            return next(self._numbers)
        self._by_epoch[epoch] = run = self._by_epoch.pop(epoch, None) or next(self._numbers)
        self._readers[run] += 1
        return run

    def close(self, run: int) -> None:
        if not self._context.shared:
            self._context.finish_run(run)
            return
        self._readers -= Counter([run])
        idle = [epoch for epoch, other in self._by_epoch.items() if not self._readers[other]]
        for epoch in idle[:-IDLE_RUNS]:
            self._context.finish_run(self._by_epoch.pop(epoch))


class GeneratorRoute(Route, frozen=True, kw_only=True):
    """With a `total`, one run is endless and goes on through all epochs."""

    shards: int
    #: Whether all shards take turns from the start, however many they are.
    opens_all: bool = False
    #: The positions that a run has by the word of the user's `__len__`, which it is held to.
    stated_total: int | None = None
    #: Whether last batches with fewer samples than there are ranks join the round before. Its Batcher must know that.
    joins_short_tail: bool = False

    @property
    def known_total(self) -> int | None:
        return self.total or self.stated_total

    has_like_tasks: ClassVar[bool] = False

    def planners(self, context: Context) -> Callable[[Start], Planner]:
        return partial(GeneratorPlanner, self, context, Runs(context))

    def least_window(self, batch_bytes: int) -> int:
        # An item must find room beside those that are read ahead, which take half.
        return max(4 * self.input_bytes + 2 * batch_bytes * bool(self.batch_size), LEAST_WINDOW)

    def useful_window(self, least: int, arena: int, workers: int, *, shared: bool) -> int:
        return arena * 2 // 5

    @property
    def open_shards(self) -> int:
        # An endless shard never makes way for another.
        return min(self.shards, OPEN_SHARDS) if self.total is None and not self.opens_all else self.shards


@dataclass
class _Shard:
    number: int
    #: The groups of items that are wanted, and how many items of the first are used up.
    groups: deque[Job]
    used: int = 0


class GeneratorPlanner(PhasedPlanner):
    def __init__(self, route: GeneratorRoute, context: Context, runs: Runs, start: Start) -> None:
        super().__init__(route, context, start)
        self._stated_total = route.stated_total
        self._run_epoch = start.epoch if route.total is None else 0
        self._runs, self._run = runs, runs.open(self._run_epoch)
        self._follows_cut = runs.follows_cut(self._run_epoch)
        # The ranks of an endless run may as well draw samples of their own.
        self._must_repeat = route.total is None and bool(start.view.world_size > 1 or start.view.base or start.step)
        #: The samples in the latest items, where a short tail may have to join the round before.
        self._latest = deque[int](maxlen=start.view.world_size) if route.joins_short_tail else None
        #: Shards that proved endless, so that another was opened beside them.
        self._extra_shards = 0
        self._unopened = iter(range(route.shards))
        self._shards = deque(self._open(route.open_shards))
        self._phase_numbers = count()

    def _share_of(self, total: int | None) -> RankShare:
        if self._latest is None:
            return super()._share_of(total)
        drop_last, latest = self.route.drop_last, list(self._latest)
        return RankShare(total, self.start.view, None, drop_last=drop_last, cuts_batches=True, last_lengths=latest)

    def _want(self, shard: int, start: int, digest: int) -> Job:
        planned = self.route.open_shards
        group = max(self.context.input_estimate.group * planned // (planned + self._extra_shards), 1)
        checks = {"must_repeat": self._must_repeat, "follows_cut": self._follows_cut}
        work = Generate(self._run_epoch, self._run, shard, start, group, digest, **checks)
        return self.context.inputs.want((self._run, shard, start), work, tag=next(_tags))

    def _open(self, how_many: int) -> list[_Shard]:
        return [_Shard(number, deque([self._want(number, 0, 0)])) for number in islice(self._unopened, how_many)]

    def _extend(self, shard: _Shard) -> None:
        if not 0 < len(shard.groups) < SHARD_DEPTH:
            return
        work, done = shard.groups[-1].work, shard.groups[-1].done
        if done and done.items and not (done.ended or done.failure):
            assert isinstance(work, Generate)
            shard.groups.append(self._want(shard.number, work.start + done.count, done.items.digest))

    def _enter_next_phase(self) -> bool:
        if not self._shards:
            self._ended = True
            self._runs.note_end()
            return False
        shard = self._shards[0]
        if not shard.groups:
            # It has ended, and the next takes its turn.
            self._shards.popleft()
            self._shards.extendleft(self._open(1))
            return True
        job = shard.groups[0]
        if (done := job.done) is None:
            return False
        if done.items and shard.used < done.count:
            slices, rows = [(job.tag, 0, 1)], [done.items.rows[shard.used]]
            self.context.inputs.want_again([job])
            self._enter(Phase.of(next(self._phase_numbers), self._reach, slices, rows, shard.used), [job])
            if self._latest is not None:
                self._latest.append(done.items.samples[shard.used])
            shard.used += 1
            self._shards.rotate(-1)
            if done.items.endless and shard.used == 1:
                self._extra_shards += 1
                self._shards.extend(self._open(1))
        elif done.failure:
            raise done.failure.error()
        # At once, since a group that waited for its shard's next turn would keep its room for a whole round.
        if shard.used == done.count and not done.failure:
            self._extend(shard)
            self.context.inputs.drop([shard.groups.popleft()])
            shard.used = 0
        return True

    def _span(self, count: int) -> Span:
        span = super()._span(count)
        return span if self.route.total is None else replace(span, epoch=0, start=span.start + self._epochs_before())

    def _steps_for(self, span: Span) -> Steps | None:
        """Where the length is unknown, a rank gets a step only once that is sure to be a whole round for all."""
        share, stated = self.share, self._stated_total
        if share.is_final or (share.view.world_size == 1 and stated is None):
            return super()._steps_for(span)
        needed, count = share.least_total(self.step), span.count
        if stated is not None:
            # A trainer stops at the last step that it was told of, so that one must be known to be the last.
            before_last = self.route.share(stated, share.view).steps - 1 - self.step
            needed, count = (needed, min(count, before_last)) if before_last > 0 else (stated + 1, 1)
        self._cover(share.round_start(self.step), needed, needed + (count - 1) * share.round)
        if self._reach < needed:
            return self._fell_short(count) if self._ended else None
        if stated is not None and needed > stated:
            raise self._wrong_length("more")
        return super()._steps_for(span.first(min(count, 1 + (self._reach - needed) // share.round)))

    def _counted(self) -> int:
        if self._stated_total not in (None, total := super()._counted()):
            raise self._wrong_length(total)
        return total

    def _wrong_length(self, found: object) -> UserCodeError:
        return UserCodeError(
            f"By its __len__, the iterable has {self._stated_total} samples, but it gave {found} in epoch "
            f"{self.start.epoch}. Correct its __len__, or remove it."
        )

    def _epochs_before(self) -> int:
        """The positions that earlier epochs took of an endless run."""
        return self.start.epoch * (self.route.total or 0)

    def _fell_short(self, count: int) -> Steps | None:
        if self.route.total is None:
            return super()._fell_short(count)
        total, view = self._counted(), self.start.view
        left = total - self._epochs_before()
        # One rank may still have a last, short batch.
        if left > view.base + self.step * self.share.round and view.world_size == 1 and not self.route.drop_last:
            self.share = self.route.share(left, view)
            return self.next_steps(count)
        raise UserCodeError(
            f"The generator ended after {-(-total // self.share.unit)} batches, in epoch {self.start.epoch}. With "
            "steps=, it is called once and must go on for every epoch. Loop inside it, or leave steps out."
        )

    def count_steps(self) -> int | None:
        total = self.route.known_total or self._count_rows()
        return None if total is None else self._share_of(total).steps

    def awaited(self) -> list[Job]:
        return list(islice(self._shards[0].groups, 1)) if self._shards else []

    def shortfall(self) -> float:
        if self.share.is_final:
            return 1
        start = self.share.round_start(self.step)
        return max((self.share.least_total(self.step) - start) / (self._reach - start), 1) if self._reach > start else 1

    def upcoming(self) -> Iterable[Job]:
        by_depth: list[list[Job]] = [[] for _ in range(SHARD_DEPTH)]
        for shard in self._shards:
            self._extend(shard)
            # A shard's next group must wait for the one before it, so only the first that is missing counts.
            for depth, job in enumerate(shard.groups):
                if job.done is None:
                    by_depth[depth].append(job)
                    break
        return [job for jobs in by_depth for job in jobs]

    def following(self, make: Callable[[Start], Planner]) -> Planner:
        if self.route.total is None or self.start.repeat:
            return super().following(make)
        self.start, self.step = self.start.following(), 0
        self.share = self.route.share(self.route.total, self.start.view)
        return self

    def close(self) -> None:
        super().close()
        while self._shards:
            self.context.inputs.drop(self._shards.pop().groups)
        self._runs.close(self._run)
