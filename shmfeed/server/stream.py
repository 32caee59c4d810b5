"""A stream: one client's walk through its steps, epoch after epoch, planned a little ahead. No I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice

from msgspec.structs import replace

from shmfeed.errors import DataError, ShmfeedError, UserCodeError
from shmfeed.pipeline.shares import UNKNOWN, Share
from shmfeed.pipeline.work import Cut, Order, Phase, Plan, phases_over
from shmfeed.protocol import Failure, View
from shmfeed.server.budget import Budget
from shmfeed.server.estimates import Estimate
from shmfeed.server.store import Job, Store
from shmfeed.server.timeline import Generating, Indexed, Timeline, open_lanes

WAKEFUL = 32
# Blocks that the disk is asked for ahead of the workers.
HINTS = 32
NO_STEPS = Cut(0, 0, 0, 0, 0)


class Commons:
    """What all streams share."""

    def __init__(self, plan: Plan, budget: Budget, *, shared: bool) -> None:
        self.plan, self.budget, self.shared = plan, budget, shared
        #: The positions in an epoch, once known.
        self.total = plan.total
        self.batches = Store(budget.window, budget.arena - budget.window, keep=shared)
        # In a random order, evicting the oldest block would keep almost none until its next use.
        self.blocks = Store(0, budget.window, keep=shared or plan.keep_blocks, newest_first=plan.route == "blocks")
        self.batch = Estimate(plan.batch_bytes, plan.batch_seconds, budget.largest_batch // (2 * budget.workers + 2))
        self.block = Estimate(plan.block_bytes, 0.0, budget.window // (16 * open_lanes(plan)))
        self.row = Estimate(plan.row_bytes, 0.0, 0)
        self._runs = count(1)
        self.batches_made = 0
        #: The epochs of which a client has taken a batch, where the user's code sets their order.
        self.delivered: set[int] = set()
        #: Tasks since the last in which a worker slept.
        self.wakeful_tasks = WAKEFUL
        #: For how many more blocks the data is taken to be on the disk, and not in the page cache.
        self.on_disk = 0

    @property
    def useful_workers(self) -> int:
        """Workers that never sleep gain nothing by outnumbering the cores, and would crowd the caches."""
        return min(self.budget.workers, 2 * self.budget.cores) if self.wakeful_tasks >= WAKEFUL else self.budget.workers

    def is_reserved(self, job: Job) -> bool:
        """Whether its result reaches into the last third of the room for batches, which is never leased."""
        return job.offset is not None and job.offset + job.extent > self.budget.arena - self.budget.largest_batch

    def timeline(self, epoch: int) -> Timeline | None:
        if self.plan.route == "generator":
            # Clients of a named server must agree, so they share one run. A private stream starts its own.
            run = 0 if self.shared else next(self._runs)
            return Generating(self.blocks, self.plan, epoch, run, lambda: self.block.group)
        if self.plan.route in ("blocks", "items"):
            return Indexed(self.blocks, self.plan, epoch, self.budget.workers)
        return None


@dataclass(eq=False, slots=True)
class Entry:
    """Consecutive steps of a stream. One with no job only marks the end of an epoch, or a failure."""

    epoch: int
    step: int
    last: bool = False
    cut: Cut = NO_STEPS
    job: Job | None = None
    phases: list[Phase] = field(default_factory=list)
    needs: list[Job] = field(default_factory=list)
    #: The bytes that it is expected to take.
    weight: int = 0
    skipped: list[tuple[int, str]] = field(default_factory=list)
    failure: Failure | None = None


class Stream:
    def __init__(self, commons: Commons, view: View, epoch: int, step: int, *, repeat: bool) -> None:
        self.commons, self.view, self._repeat = commons, view, repeat
        #: The next step to plan.
        self.epoch, self.step = epoch, step
        #: What is planned and not yet sent, and the bytes of all that is planned and not yet taken.
        self.queue: deque[Entry] = deque()
        self.weight = 0
        #: How many of the first entries need no worker, as of that count of the store's setbacks.
        self.started = self._setbacks = 0
        #: Epoch ends that are planned and not yet taken.
        self.turns = 0
        self.taken_epoch = epoch
        self.stopped = False
        #: Its next batch lacks room; the client has been told so; the client has answered that it is waiting.
        self.starved = self.told = self.waiting = False
        #: Blocks that it has taken from others in this epoch.
        self.thefts = 0
        #: Whether it has too little room for a batch in each worker, may use the reserve freely, and goes first.
        self.crowded = self.may_fill_reserve = self.favoured = False
        self._endless = commons.plan.info.endless
        self.timeline = commons.timeline(0 if self._endless else epoch)
        self._following: Timeline | None = None
        self._share: Share | None = None

    def plan(self) -> bool:
        """Add an entry to the queue. False if there is none to add for now."""
        if self.stopped or self.turns > 1:
            return False
        try:
            entry = self._next_entry()
        except ShmfeedError as error:
            entry = Entry(self.epoch, self.step, failure=Failure.of(error))
        if entry is None:
            return False
        if self.timeline:
            entry.skipped, self.timeline.skipped = self.timeline.skipped, []
        self.queue.append(entry)
        self.weight += entry.weight
        self.step += entry.cut.count
        self.stopped = entry.failure is not None
        if entry.last:
            self._turn()
        return True

    def _turn(self) -> None:
        self.turns += 1
        self.epoch, self.step, self._share = self.epoch + (not self._repeat), 0, None
        self.view = replace(self.view, base=0)
        if self.timeline and (self._repeat or not self._endless):
            self.timeline.close()
            following, self._following = self._following, None
            self.timeline = following or self.commons.timeline(0 if self._endless else self.epoch)

    def _next_entry(self) -> Entry | None:
        commons, timeline, plan = self.commons, self.timeline, self.commons.plan
        share = self._share = self._share or Share(plan, commons.total, self.view)
        if self.step >= share.steps:
            return self._end_of_epoch()
        group = commons.batch.group
        cut = share.cut(self.epoch, self.step, group - self.step % group)
        if self._endless:
            assert plan.total is not None
            cut = replace(cut, epoch=0, start=cut.start + self.epoch * plan.total)
        if (made := commons.batches.jobs.get((cut.epoch, cut.start, cut.size, cut.stride))) and cut.stride:
            assert isinstance(made.work, Cut)
            cut = replace(cut, count=min(made.work.count, share.rounds - self.step))
        entry = Entry(self.epoch, self.step, cut=cut)
        if timeline:
            timeline.cover(cut.start, cut.start + cut.size if plan.window else cut.end)
            if timeline.reach < cut.start + cut.size:
                return self._fell_short(timeline)
            self._attach(entry, timeline)
        elif plan.route == "listed" and self.epoch:
            entry.needs = [commons.blocks.want(self.epoch, Order(self.epoch), self.epoch)]
        # Where rows were counted beforehand, the epoch is over only once that proves to be all of them.
        entry.last = self.step + entry.cut.count == share.steps and plan.route != "items"
        entry.weight = entry.cut.count * commons.batch.size
        entry.job = self.want(entry.cut)
        return entry

    def want(self, cut: Cut) -> Job:
        # A private server's client writes straight into a batch's region, so no result may be handed out twice.
        key = (cut.epoch, cut.start, cut.size, cut.stride) if self.commons.shared else object()
        return self.commons.batches.want(key, cut)

    def _attach(self, entry: Entry, timeline: Timeline) -> None:
        """Give the entry its phases and blocks, and shorten it to the batches that those cover."""
        cut, phases = entry.cut, dict[int, Phase]()
        needs: dict[Job, None] = {}
        room, taken = self.commons.budget.window // 4, 0
        while taken < cut.count and (start := cut.start + taken * cut.stride) + cut.size <= timeline.reach:
            if taken and len(needs) * self.commons.block.size > room and not self.commons.plan.window:
                break
            for phase in (over := phases_over(timeline.phases, start, start + cut.size)):
                if phase.number not in phases:
                    phases[phase.number] = phase
                    needs |= dict.fromkeys(timeline.jobs[phase.number])
            # Every further batch that ends within the same phase needs nothing more.
            taken += 1 + (over[-1].end - start - cut.size) // (cut.stride or UNKNOWN)
        entry.cut, entry.phases, entry.needs = (
            replace(cut, count=min(taken, cut.count)),
            [*phases.values()],
            [*needs],
        )
        for job in needs:
            job.wanted += 1

    def _end_of_epoch(self) -> Entry | None:
        if self.commons.plan.route == "items" and self.timeline:
            self.timeline.cover(UNKNOWN, UNKNOWN)
            if not self.timeline.ended or self.timeline.reach != self.commons.total:
                return self._fell_short(self.timeline)
        return Entry(self.epoch, self.step, last=True)

    def _fell_short(self, timeline: Timeline) -> Entry | None:
        if timeline.failure:
            return Entry(self.epoch, self.step, failure=timeline.failure)
        if not timeline.ended:
            return None
        commons, share = self.commons, self._share
        assert share is not None
        total = self.learn_total(timeline)
        if self._endless:
            left = total - self.epoch * (commons.plan.total or 0)
            self._share = (
                Share(commons.plan, left, self.view)
                if left > self.step * share.round and self.view.world_size == 1 and not commons.plan.drop_last
                else None
            )
            if self._share is None or self._share.steps <= self.step:
                raise UserCodeError(
                    f"The generator ended after {-(-total // share.unit)} batches, in epoch {self.epoch}. With "
                    "steps=, it is called once and must go on for every epoch. Loop inside it, or leave steps out."
                )
        else:
            self._share = Share(commons.plan, total, self.view)
        return self._next_entry()

    def learn_total(self, timeline: Timeline) -> int:
        """The positions in a timeline that has ended."""
        commons = self.commons
        if not timeline.reach:
            why = f" The first failure: {timeline.skipped[0][1]}" if timeline.skipped else ""
            raise DataError(
                f"The source is empty: it gave no rows in epoch {self.epoch}. If it is a generator, check that its "
                f"function makes a new iterator in each call, and does not return an exhausted one.{why}"
            )
        if commons.plan.route == "items":
            if commons.total not in (None, timeline.reach):
                raise UserCodeError(
                    f"The source had {commons.total} rows when they were counted, but {timeline.reach} in epoch "
                    f"{self.epoch}. Give the same number in every epoch, or use shmfeed.generator. An item that "
                    "is skipped in only some epochs changes the count too: fix it, or leave batch_size out."
                )
            commons.total = timeline.reach
        return timeline.reach

    def startable(self) -> Iterator[Entry]:
        """The entries that need a worker. With many workers, looking at all of them each time would be slow."""
        if self._setbacks != self.commons.batches.setbacks:
            self.started, self._setbacks = 0, self.commons.batches.setbacks
        for index, entry in enumerate(islice(self.queue, self.started, None), self.started):
            if entry.job and entry.job.startable:
                yield entry
            elif index == self.started:
                self.started += 1

    def upcoming(self) -> Iterator[Job]:
        """Blocks to make ahead, on into the next epoch."""
        if self.timeline and not self.stopped:
            yield from self.timeline.upcoming()
            if self.commons.plan.route == "blocks" and isinstance(self.timeline, Indexed) and self.timeline.nearly_over:
                self._following = self._following or self.commons.timeline(self.epoch + (not self._repeat))
                yield from self._following.upcoming() if self._following else ()

    def hints(self) -> list[int]:
        """The next blocks that the disk has not been asked for."""
        soon = islice(
            chain((job for entry in self.queue for job in entry.needs if job.done is None), self.upcoming()), HINTS
        )
        jobs = {job: None for job in soon if not (job.hinted or job.running)}
        for job in jobs:
            job.hinted = True
        return [job.tag for job in jobs]

    def discard(self, entry: Entry) -> None:
        for job in entry.needs:
            job.store.drop(job)
        if entry.job:
            entry.job.store.drop(entry.job)

    def stop(self) -> None:
        self.stopped, self.started = True, 0
        while self.queue:
            self.discard(self.queue.pop())
        for timeline in (self.timeline, self._following):
            if timeline:
                timeline.close()
        self.timeline = self._following = None
