"""Gives jobs their regions. No I/O.

Space is granted in the order of each stream, and two things make sure that a stream's next batch can always be
made. The last third of the room for batches is the reserve: it is never leased, and is given only to a batch that is
needed next. And any result can be made again, so that batch may take the regions of results that are needed later.
"""

from shmfeed.errors import BudgetError
from shmfeed.plan.budget import Budget
from shmfeed.plan.estimates import Estimate
from shmfeed.plan.parts import Parts
from shmfeed.plan.planner import Context
from shmfeed.plan.regions import Job
from shmfeed.plan.tasks import Done, MakeBatches
from shmfeed.server.roster import Roster
from shmfeed.server.stream import Limits, Stream

# A part should take long enough to be worth a task of its own.
PART_SECONDS = 0.002
# Streams that take each other's inputs this many times over in one epoch will not get through it.
MAX_WINDOWS_EVICTED = 4


class Placer:
    def __init__(self, budget: Budget, context: Context, roster: Roster, streams: list[Stream]) -> None:
        self._budget, self._context, self._roster, self._streams = budget, context, roster, streams
        plan = budget.demand.plan
        room = budget.largest_batch // (2 * budget.workers + 2)
        self.batch_estimate, self.row_estimate = (
            Estimate(plan.batch_bytes, plan.batch_seconds, room, plan.task_seconds),
            Estimate(plan.row_bytes),
        )
        self._is_first_batch, self._input_row_bytes = True, 0
        #: The stream that last evicted inputs. Two at once would only evict each other's.
        self._evictor: Stream | None = None

    def is_in_reserve(self, job: Job) -> bool:
        return job.offset is not None and job.offset + job.size > self._budget.arena - self._budget.largest_batch

    def place_batches(self, stream: Stream, job: Job, work: MakeBatches, limits: Limits, *, urgent: bool) -> int | None:
        """Give the job a region. Returns how far into its stretch of the arena it may lie, or None if there is none."""
        largest, regions = self._budget.largest_batch, job.regions
        may_use_reserve = limits.fills_reserve or (urgent and (stream.is_waiting or not self._context.shared))
        within = (3 if may_use_reserve else 2) * largest
        if job.offset is not None:
            return within
        parts = self._divide(work) if limits.crowded or self._is_first_batch else None
        size = min(max(job.known_size, self.batch_estimate.size * work.span.count, parts.size if parts else 0), largest)
        victims = None
        while not regions.place(job, size, within, parts):
            victims = self._later_results(stream) if victims is None and urgent else victims
            if not victims:
                return None
            regions.vacate(victims.pop())
        self._is_first_batch = False
        return within

    def _divide(self, work: MakeBatches) -> Parts | None:
        if not self._budget.demand.plan.divisible or work.span.count > 1:
            return None
        workers = len(self._roster.workers) + self._roster.vacancies
        count = min(work.span.size, workers, int(self.batch_estimate.seconds / PART_SECONDS))
        parts = Parts(work, count, self.row_estimate.size) if count > 1 else None
        return parts if parts and parts.size <= self._budget.largest_batch else None

    def _later_results(self, stream: Stream) -> list[Job]:
        """The results that no client is waiting for, once nothing else can make room for this stream's."""
        if not stream.is_waiting or any(steps.job.makers for steps in stream.queue if steps.job):
            return []
        awaited = {other.queue[0].job for other in self._streams if other.is_waiting and other.queue}
        jobs = {steps.job: None for other in self._streams for steps in other.queue if steps.job}
        return [job for job in jobs if job.is_evictable and job not in awaited]

    def place_input(self, stream: Stream, job: Job, *, urgent: bool) -> int | None:
        """The same for an input. Raises BudgetError where there will never be room."""
        window = self._budget.window
        size = min(job.known_size or self._context.input_estimate.size * job.work.results, window)
        # What a generator has yielded is costly to make again, so it is never read far enough ahead to be evicted.
        within = window // 2 if job.work.replays and not urgent else window
        if job.offset is not None or job.regions.place(job, size, within):
            return within
        return within if urgent and self._evict_for(stream, job, size) else None

    def _evict_for(self, stream: Stream, job: Job, size: int) -> bool:
        """Evict inputs that are needed later, or by others, for a client that is waiting."""
        regions, evictor = job.regions, self._evictor
        if not stream.is_waiting or (job.work.replays and self._roster.tasks):
            return False
        if evictor is not None and evictor is not stream and evictor.is_waiting and evictor in self._streams:
            return False
        self._evictor = stream
        needed = set(stream.queue[0].inputs if stream.queue else stream.planner.in_play())
        victims = [other for other in regions.jobs.values() if other.is_evictable and other not in needed]
        width = stream.planner.route.width
        while victims:
            regions.vacate(victims.pop())
            if len(self._streams) > 1 and 0 < width * MAX_WINDOWS_EVICTED < stream.note_eviction():
                windows = len(self._streams) * max(self._budget.window, 2 * sum(other.size for other in needed))
                raise self._full("Jobs at different points of an epoch each need a shuffle window", windows, size)
            if regions.place(job, size, self._budget.window):
                return True
        if self._roster.tasks:
            return False
        if not job.work.replays and sum(other.size for other in needed) + size <= self._budget.window * 9 // 10:
            # Results that came out smaller than expected have left gaps. Made again at their sizes, they leave none.
            for other in [other for other in needed if other.is_evictable]:
                regions.vacate(other)
            if regions.place(job, size, self._budget.window):
                return True
        at_once = int(2 * sum(other.size or size for other in {*needed, job}) * stream.planner.shortfall())
        raise self._full("One batch needs several of the source's own batches or chunks at once", at_once, size)

    def note_input(self, done: Done) -> None:
        if done.items and (rows := sum(done.items.rows)):
            self._input_row_bytes = max(self._input_row_bytes, done.used_bytes // rows)

    def _enough_for_inputs(self, size: int, window: int = 0) -> str:
        """A budget for inputs like those so far and one of that size, and for the batches that will be made of them."""
        plan, estimate = self._budget.demand.plan, self._context.input_estimate
        largest, batch_bytes = max(size, estimate.largest), self.batch_estimate.largest
        if not batch_bytes:
            batch_bytes = max(self._input_row_bytes * (plan.route.batch_size or 1), largest) * plan.growth_by_maps
        return self._budget.enough_for(
            window=max(window, 4 * largest),
            # The few that have been seen may be smaller than the rest.
            input_bytes=2 * (estimate.mean or size),
            batch_bytes=batch_bytes * 5 // 4,
        )

    def _full(self, cause: str, window: int, size: int) -> BudgetError:
        memory = self._enough_for_inputs(size, window)
        return BudgetError(
            f"{cause}, and the arena's {self._budget.window / 1e6:.3g} MB for that is full. "
            f"Give memory={memory} or more."
        )

    def refuse_if_too_large(self, job: Job, size: int) -> None:
        is_input = job.regions is self._context.inputs
        most = self._budget.window if is_input else self._budget.largest_batch
        if size > most:
            # Batches that vary seldom show their largest first.
            memory = (
                self._enough_for_inputs(size * 3 // 2)
                if is_input
                else self._budget.enough_for(batch_bytes=size * 3 // 2)
            )
            raise BudgetError(
                f"A batch of {size / 1e6:.3g} MB is larger than the {most / 1e6:.3g} MB that the arena has for one. "
                f"Give memory={memory} or more, or make smaller batches."
            )
