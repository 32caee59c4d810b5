"""One stream's walk through the blocks of one epoch: which are needed for which positions, and which come next.

The rows in a built-in block are known beforehand. Those in one of the user's batches are known only once it is
loaded, so a timeline may have to wait, and an epoch's length may be learnt only at its end.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, islice

from shmfeed.pipeline import window
from shmfeed.pipeline.work import OPEN_SHARDS, Block, Done, Item, Phase, Plan, Pull, Stage, derive
from shmfeed.protocol import Failure
from shmfeed.server.store import Job, Store

# Groups of items that each shard may be ahead.
LANE_DEPTH = 3

_tags = count(1)


def open_lanes(plan: Plan) -> int:
    """With `steps`, a shard may never end, so none can wait for another to."""
    return plan.blocks if plan.info.endless else min(plan.blocks or 1, OPEN_SHARDS)


class Timeline:
    def __init__(self, store: Store) -> None:
        self.store = store
        #: The positions that are accounted for, and whether that is all of them.
        self.reach = 0
        self.ended = False
        #: What stands in the way of going past `reach`.
        self.failure: Failure | None = None
        self.skipped: list[tuple[int, str]] = []
        #: The phases that are entered and not yet passed, and the jobs of each.
        self.phases: list[Phase] = []
        self.jobs: dict[int, list[Job]] = {}

    def cover(self, start: int, end: int) -> None:
        """Let go of what lies before `start`, and go on towards `end` as far as is known."""
        self._pass(start)
        while self.reach < end and not (self.ended or self.failure) and self._advance(start):
            self._pass(start)

    def _enter(self, phase: Phase, jobs: list[Job]) -> None:
        """The timeline takes over one want of each job."""
        self.reach = phase.end
        if phase.end > phase.start:
            self.phases.append(phase)
            self.jobs[phase.number] = jobs
        else:
            self._drop(jobs)

    def _pass(self, position: int) -> None:
        passed = next((n for n, phase in enumerate(self.phases) if phase.end > position), len(self.phases))
        for phase in self.phases[:passed]:
            self._drop(self.jobs.pop(phase.number))
        del self.phases[:passed]

    def _drop(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.store.drop(job)

    def close(self) -> None:
        self._pass(self.reach)

    def _advance(self, start: int) -> bool:
        """Enter the next phase, or return False if that has to wait."""
        raise NotImplementedError

    def blocking(self) -> list[Job]:
        """What `_advance` needs."""
        raise NotImplementedError

    def upcoming(self) -> list[Job]:
        """What is worth making ahead, soonest first."""
        raise NotImplementedError


class Indexed(Timeline):
    """Blocks of built-in rows, or the items of an object or list of files."""

    def __init__(self, store: Store, plan: Plan, epoch: int, workers: int) -> None:
        super().__init__(store)
        self._epoch, self._rows = epoch, memoryview(plan.block_rows).cast("q")
        self._future = enumerate(window.phases(plan.blocks, plan.window, derive(plan.seed, Stage.SHUFFLE, epoch)))
        self._ahead: deque[tuple[int, list[window.Slice], list[Job]]] = deque()
        self._depth = 2 + 2 * workers * window.LIFE // plan.window if plan.window else 2 + 2 * workers
        self._reported: set[int] = set()

    def _want(self, block: int) -> Job:
        if self._rows:
            return self.store.want(block, Block(block), block)
        return self.store.want((self._epoch, block), Item(self._epoch, block), block)

    def _look_ahead(self) -> None:
        for number, slices in islice(self._future, self._depth - len(self._ahead)):
            self._ahead.append((number, slices, [self._want(block) for block, _, _ in slices]))

    def _advance(self, start: int) -> bool:
        # Known sizes let a resumed stream pass what lies behind it by arithmetic alone.
        while self._rows and not self._ahead and (coming := next(self._future, None)):
            phase = Phase.of(coming[0], self.reach, coming[1], [self._rows[block] for block, _, _ in coming[1]])
            if phase.end > start:
                self._ahead.append((*coming, [self._want(block) for block in phase.blocks]))
            else:
                self.reach = phase.end
        self._look_ahead()
        if not self._ahead:
            self.ended = True
            return False
        number, slices, jobs = self._ahead[0]
        if self._rows:
            rows = [self._rows[job.tag] for job in jobs]
        else:
            results = [job.done for job in jobs if job.done]
            if len(results) < len(jobs):
                return False
            if failure := next((done.failure for done in results if done.failure), None):
                self.failure = failure
                return False
            rows = [done.rows[0] for done in results]
            for job, done in zip(jobs, results, strict=True):
                if done.skipped and job.tag not in self._reported:
                    self._reported.add(job.tag)
                    self.skipped += done.skipped
        self._ahead.popleft()
        self._enter(Phase.of(number, self.reach, slices, rows), jobs)
        self._look_ahead()
        return True

    @property
    def nearly_over(self) -> bool:
        return self.reach > 0 and len(self._ahead) < self._depth

    def blocking(self) -> list[Job]:
        return self._ahead[0][2] if self._ahead else []

    def upcoming(self) -> list[Job]:
        self._look_ahead()
        return [job for _, _, jobs in self._ahead for job in jobs if job.done is None]

    def close(self) -> None:
        super().close()
        while self._ahead:
            self._drop(self._ahead.popleft()[2])


@dataclass
class _Lane:
    number: int
    #: The groups of items that are wanted, and how many of the first are used up.
    pulls: deque[Job] = field(default_factory=deque)
    used: int = 0


class Generating(Timeline):
    """A generator's items, from its shards in turn."""

    def __init__(self, store: Store, plan: Plan, epoch: int, run: int, group: Callable[[], int]) -> None:
        super().__init__(store)
        self._epoch, self.run, self._group = epoch, run, group
        #: The shards that groups are sized for, and those that have been opened beside them.
        self._planned, self._extra = open_lanes(plan), 0
        self._unopened = iter(range(plan.blocks))
        self._lanes = deque(map(self._open, islice(self._unopened, self._planned)))
        self._numbers = count()

    def _want(self, lane: int, start: int, digest: int) -> Job:
        group = max(self._group() * self._planned // (self._planned + self._extra), 1)
        pull = Pull(self._epoch, self.run, lane, start, group, digest)
        return self.store.want((self._epoch, self.run, lane, start), pull, next(_tags))

    def _open(self, number: int) -> _Lane:
        return _Lane(number, deque([self._want(number, 0, 0)]))

    def _extend(self, lane: _Lane) -> None:
        last = lane.pulls[-1]
        if last.done and not (last.done.ended or last.done.failure) and len(lane.pulls) < LANE_DEPTH:
            assert isinstance(last.work, Pull)
            lane.pulls.append(self._want(lane.number, last.work.start + last.done.count, last.done.digest))

    def _advance(self, start: int) -> bool:
        if not self._lanes:
            self.ended = True
            return False
        lane = self._lanes[0]
        job = lane.pulls[0]
        done: Done | None = job.done
        if done is None:
            return False
        if lane.used < done.count:
            rows = done.rows[lane.used]
            job.wanted += 1
            self._enter(
                Phase(next(self._numbers), self.reach, self.reach + rows, [job.tag], [rows], [0], [1], lane.used),
                [job],
            )
            lane.used += 1
            self._lanes.rotate(-1)
            if done.endless and lane.used == 1:
                # It will never make way for another, so it does not count among those that are open.
                self._extra += 1
                self._lanes.extend(map(self._open, islice(self._unopened, 1)))
        elif done.failure:
            self.failure = done.failure
        else:
            self._extend(lane)
            self.store.drop(lane.pulls.popleft())
            lane.used = 0
            if not lane.pulls:
                self._lanes.popleft()
                self._lanes.extendleft(map(self._open, islice(self._unopened, 1)))
        return True

    def blocking(self) -> list[Job]:
        return [self._lanes[0].pulls[0]] if self._lanes else []

    def upcoming(self) -> list[Job]:
        for lane in self._lanes:
            self._extend(lane)
        # A lane's next group must wait for the one before it, so only the first that is missing counts.
        missing = [
            next(((n, job) for n, job in enumerate(lane.pulls) if job.done is None), None) for lane in self._lanes
        ]
        return [job for _, job in sorted(filter(None, missing), key=lambda pair: pair[0])]

    def close(self) -> None:
        super().close()
        while self._lanes:
            self._drop(list(self._lanes.pop().pulls))
