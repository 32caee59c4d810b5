"""Gives jobs their regions. No I/O.

Space is granted in the order of each stream, and two things make sure that a stream's next batch can always be
made. The last third of the room for batches is never leased, and is given only to a batch that is needed next.
And any result can be made again, so that batch may take the regions of results that are needed later.
"""

from collections.abc import Sized

from shmfeed.arena.space import aligned
from shmfeed.errors import BudgetError
from shmfeed.pipeline.work import Cut, Pull
from shmfeed.server.budget import least_window
from shmfeed.server.parts import Parts
from shmfeed.server.store import Job
from shmfeed.server.stream import Commons, Entry, Stream

# A part should take long enough to be worth a task of its own.
PART_SECONDS = 0.002


class Placer:
    def __init__(self, commons: Commons, streams: list[Stream], busy: Sized) -> None:
        """`streams` and `busy`, the tasks under way, are the dispatcher's own, and change with it."""
        self.commons, self._streams, self._busy = commons, streams, busy
        #: The stream that last evicted blocks. Two at once would only evict each other's.
        self._thief: Stream | None = None

    def batch(self, stream: Stream, entry: Entry, urgent: bool) -> int | None:
        """Give the job a region. Returns how far into the store it may lie, or None if there is no room."""
        job = entry.job
        assert job is not None
        commons, store, largest = self.commons, job.store, self.commons.budget.largest_batch
        reserve = stream.may_fill_reserve or (urgent and (stream.waiting or not commons.shared))
        within = store.space.size if reserve else 2 * largest
        if not job.parts:
            job.work = entry.cut
        if job.offset is not None:
            return within
        parts = self._divide(stream, entry.cut)
        size = min(max(job.size, commons.batch.size * entry.cut.count, parts.size if parts else 0), largest)
        victims = self._later_results() if urgent and stream.waiting and not self._is_running(stream) else []
        while not store.place(job, size, within):
            if not victims:
                stream.starved |= urgent
                return None
            store.vacate(victims.pop())
        job.parts = parts
        return within

    def _divide(self, stream: Stream, cut: Cut) -> Parts | None:
        """Where there is too little room for each worker to make a batch, and for the first batch of all."""
        commons = self.commons
        if not commons.plan.divisible or cut.count > 1 or not (stream.crowded or not commons.batches_made):
            return None
        count = min(cut.size, commons.budget.workers, int(commons.batch.seconds / PART_SECONDS))
        parts = Parts(cut.size, count, commons.row.size) if count > 1 else None
        return parts if parts and parts.size <= commons.budget.largest_batch else None

    def _later_results(self) -> list[Job]:
        """The results that hold a region, and that no client is waiting for."""
        awaited = {stream.queue[0].job for stream in self._streams if stream.waiting and stream.queue}
        jobs = {entry.job: None for stream in self._streams for entry in stream.queue if entry.job}
        return [job for job in jobs if job.offset is not None and not (job.running or job.pins or job in awaited)]

    def _is_running(self, stream: Stream) -> bool:
        return any(entry.job.running for entry in stream.queue if entry.job)

    def block(self, stream: Stream, job: Job, urgent: bool) -> int | None:
        """The same for a block. Raises BudgetError where there will never be room."""
        commons, store = self.commons, job.store
        size = commons.block.size * (job.work.count if isinstance(job.work, Pull) else 1)
        size = min(job.size or size, store.space.size)
        # What a generator has yielded is costly to make again, so it is never read far enough ahead to be evicted.
        within = store.space.size // (2 if isinstance(job.work, Pull) and not urgent else 1)
        if (
            job.offset is not None
            or store.place(job, size, within)
            or (urgent and self._take_blocks(stream, job, size))
        ):
            return within
        return None

    def _take_blocks(self, stream: Stream, job: Job, size: int) -> bool:
        """Evict blocks that are needed later, or by others, for a client that is waiting."""
        commons, store, head = self.commons, job.store, stream.queue[0] if stream.queue else None
        stream.starved = True
        thief = self._thief
        if not stream.waiting or (thief and thief is not stream and thief.waiting and thief in self._streams):
            return False
        self._thief = stream
        needed = set(head.needs if head else [])
        if stream.timeline and not head:
            needed = {
                *stream.timeline.blocking(),
                *(block for jobs in stream.timeline.jobs.values() for block in jobs),
            }
        victims = [
            other
            for other in store.jobs.values()
            if other.offset is not None and not (other.pins or other.running) and other not in needed
        ]
        while victims:
            store.vacate(victims.pop())
            stream.thefts += len(self._streams) > 1
            if stream.thefts > 4 * commons.plan.window > 0:
                break
            if store.place(job, size, store.space.size):
                return True
        if victims or not self._busy:
            windows = len(self._streams) if victims else 1
            wanted = max(
                least_window(commons.plan),
                2 * (sum(block.extent for block in needed) + aligned(size)) * (not victims),
            )
            budget = commons.budget
            memory = budget.scaled_by(max(windows * wanted / budget.window, 1.25))
            cause = (
                "Jobs at different points of an epoch each need a shuffle window"
                if victims
                else "One batch needs several of the source's own batches or chunks at once"
            )
            raise BudgetError(
                f"{cause}, and the arena's {budget.window / 1e6:.3g} MB for that is full. Give memory={memory} or more."
            )
        return False
