"""Jobs, and the regions that their results occupy. `Regions` alone writes a job's fields."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import count

from shmfeed.arena.space import ALIGNMENT, Space, aligned
from shmfeed.plan.parts import Parts
from shmfeed.plan.tasks import AnyWork, Done, MakeBatches, Stored


@dataclass(eq=False, slots=True)
class Job:
    """One result, which any number of streams may want. It is made again if it has to give up its region."""

    regions: "Regions"
    #: By which others find it. None where it is one stream's own.
    key: Hashable
    work: AnyWork
    #: The number by which tasks refer to it, where they read it.
    tag: int = 0
    #: The size that it is known to need, or 0.
    known_size: int = 0
    offset: int | None = None
    size: int = 0
    done: Done | None = None
    parts: Parts | None = None
    #: Streams that will use it, workers that are making it, and workers or clients that are reading it.
    wanted: int = 0
    makers: int = 0
    readers: int = 0
    _stored: Stored | None = None

    @property
    def is_startable(self) -> bool:
        return self.done is None and (not self.makers or (self.parts is not None and self.parts.unstarted > 0))

    @property
    def is_evictable(self) -> bool:
        return self.offset is not None and not (self.makers or self.readers)


class Regions:
    """A stretch of the arena. Results that nobody wants stay, if `keep`, until their room is needed."""

    def __init__(self, start: int, size: int, *, keep: bool, newest_first: bool = False) -> None:
        self.space, self._keep, self._newest_first = Space(start, size), keep, newest_first
        self.jobs: dict[Hashable, Job] = {}
        self._spare: dict[Job, None] = {}
        self._serials = count(1)
        #: Counts the times that a job which was started or done may have become startable again.
        self.setbacks = 0

    # ---- Reference counts

    def want(self, key: Hashable, work: AnyWork, tag: int = 0) -> Job:
        job = self.jobs.get(key)
        if job is None:
            job = Job(self, key, work, tag)
            if key is not None:
                self.jobs[key] = job
        else:
            self._spare.pop(job, None)
        job.wanted += 1
        return job

    def want_again(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.wanted += 1

    def drop(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.wanted -= 1
            if not job.wanted:
                self._settle(job)

    def begin_reading(self, job: Job) -> None:
        job.readers += 1

    def end_reading(self, job: Job) -> None:
        job.readers -= 1
        if not job.wanted:
            self._settle(job)

    def lend_to_task(self, jobs: list[Job]) -> dict[int, Stored]:
        """Begin reading them, and say where they lie."""
        inputs = {}
        for job in jobs:
            job.readers += 1
            if job._stored is None:
                assert job.done is not None and job.offset is not None
                job._stored = Stored(job.offset, job.size, job.done.layout, next(self._serials), job.done.bad_rows)
            inputs[job.tag] = job._stored
        return inputs

    def begin_making(self, job: Job) -> None:
        job.makers += 1

    def end_making(self, job: Job) -> None:
        job.makers -= 1
        if job.parts:
            self.setbacks += 1
        if not job.wanted:
            self._settle(job)

    def _settle(self, job: Job) -> None:
        """Keep or free a job that no stream wants, unless it is in use."""
        if job.makers or job.readers:
            return
        if self._keep and job.done and self.jobs.get(job.key) is job:
            self._spare[job] = None
        else:
            self.forget(job)
            self.vacate(job)

    def forget(self, job: Job) -> None:
        """Let nobody else find it."""
        if self.jobs.get(job.key) is job:
            del self.jobs[job.key]

    # ---- Room

    def place(self, job: Job, size: int, within: int, parts: Parts | None = None) -> bool:
        """Give it a region among the first `within` bytes, or return False."""
        size = aligned(size) or ALIGNMENT
        while (offset := self.space.take(size, within)) is None:
            if not self._spare:
                return False
            victim = next(reversed(self._spare) if self._newest_first else iter(self._spare))
            del self._spare[victim]
            self.forget(victim)
            self.vacate(victim)
        job.offset, job.size, job.parts = offset, size, parts
        return True

    def enlarge(self, job: Job, size: int, within: int) -> int | None:
        """Trade its region for one of that size. If there is none, it is left with none."""
        parts = job.parts
        self.vacate(job)
        job.known_size = size
        return job.offset if self.place(job, size, within, parts) else None

    def finish(self, job: Job, done: Done) -> None:
        """Take its result, and give back the room that this does not fill."""
        job.done, job.parts, job.known_size = done, None, 0
        if job.offset is not None:
            job.size = self.space.shrink(job.offset, job.size, aligned(done.used_bytes) or ALIGNMENT)
        if done.failure:
            # Whoever asks next tries afresh.
            self.forget(job)
        if done.count and not isinstance(job.work, MakeBatches):
            job.work, job.known_size = job.work.repeated(done), done.used_bytes

    def vacate(self, job: Job) -> None:
        """Take its region, and with it any result."""
        if job.offset is not None:
            self.space.give(job.offset, job.size)
        if job.wanted:
            self.setbacks += 1
        job.offset = job.done = job.parts = job._stored = None
        job.size = 0
