"""Jobs, and the regions that their results occupy. No I/O."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from shmfeed.arena.space import ALIGNMENT, Space, aligned
from shmfeed.pipeline.work import Done, Spot, Work
from shmfeed.server.parts import Parts


@dataclass(eq=False, slots=True)
class Job:
    """One result, which any number of streams may want. It is made again if it has to give up its region."""

    store: "Store"
    key: Hashable
    work: Work
    #: The number by which tasks refer to it, where it is a block.
    tag: int = 0
    #: The size that it is known to need, or 0.
    size: int = 0
    offset: int | None = None
    extent: int = 0
    done: Done | None = None
    #: A number that no other result has.
    serial: int = 0
    parts: Parts | None = None
    #: Streams that will use it, workers that are making it, and workers or clients that are reading it.
    wanted: int = 0
    running: int = 0
    pins: int = 0
    #: The spots at which it has lost workers.
    deaths: list[Spot] = field(default_factory=list)
    #: Whether the disk has been asked for its bytes.
    hinted: bool = False

    @property
    def startable(self) -> bool:
        return self.done is None and (not self.running or (self.parts is not None and self.parts.has_next))


class Store:
    """A stretch of the arena. Results that nobody wants stay, if `keep`, until their room is needed."""

    def __init__(self, start: int, size: int, *, keep: bool, newest_first: bool = False) -> None:
        self.space, self._keep, self._newest_first = Space(start, size), keep, newest_first
        self.jobs: dict[Hashable, Job] = {}
        self._spare: dict[Job, None] = {}
        #: Counts the times that a job which was started or done may have become startable again.
        self.setbacks = 0

    def want(self, key: Hashable, work: Work, tag: int = 0) -> Job:
        if (job := self.jobs.get(key)) is None:
            job = self.jobs[key] = Job(self, key, work, tag)
        job.wanted += 1
        self._spare.pop(job, None)
        return job

    def drop(self, job: Job) -> None:
        job.wanted -= 1
        if not job.wanted:
            self.settle(job)

    def unpin(self, job: Job) -> None:
        job.pins -= 1
        if not job.wanted:
            self.settle(job)

    def settle(self, job: Job) -> None:
        """Keep or free a job, if nobody has a use for it now."""
        if job.wanted or job.running or job.pins:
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

    def place(self, job: Job, size: int, within: int) -> bool:
        size = max(aligned(size), ALIGNMENT)
        while (offset := self.space.take(size, within)) is None:
            if not self._spare:
                return False
            victim = next(reversed(self._spare) if self._newest_first else iter(self._spare))
            del self._spare[victim]
            self.forget(victim)
            self.vacate(victim)
        job.offset, job.extent = offset, size
        return True

    def shrink(self, job: Job, used: int) -> None:
        assert job.offset is not None
        used = min(max(aligned(used), ALIGNMENT), job.extent)
        self.space.touched = max(self.space.touched, job.offset + used - self.space.start)
        self.space.give(job.offset + used, job.extent - used)
        job.extent = used

    def vacate(self, job: Job) -> None:
        """Take its region, and with it any result."""
        if job.offset is not None:
            self.space.give(job.offset, job.extent)
        self.setbacks += job.wanted > 0
        job.offset, job.extent, job.done, job.parts = None, 0, None, None
