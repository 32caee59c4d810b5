"""The half of the scheduler that gives jobs to workers, and takes their results. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from shmfeed.errors import BudgetError, ServerError, ShmfeedError, UserCodeError
from shmfeed.pipeline.work import Block, Cut, Done, Grant, Held, Order, Pull, Spot, Stage, Task
from shmfeed.protocol import Failure
from shmfeed.server.placing import Placer
from shmfeed.server.store import Job
from shmfeed.server.stream import Commons, Entry, Stream
from shmfeed.server.timeline import Generating

# A sample is blamed once it has lost this many workers. Kills can be chance; each hang costs a whole timeout.
TRIES, HANG_TRIES = 5, 2
# Losses that no sample can be blamed for, before a job is given up.
MAX_LOSSES = 50
# Hints go on for this many blocks after a worker last waited for the disk, since good hints end the waiting.
DISK_MEMORY = 256


class Send(NamedTuple):
    slot: int
    message: Task | Grant


class Respawn(NamedTuple):
    """Replace the worker in a slot with one that has run the epoch hooks up to `version`."""

    slot: int
    version: int


@dataclass(eq=False, slots=True)
class Assignment:
    job: Job
    reads: list[Job]
    #: How far into its store the result may lie.
    within: int
    part: int | None = None
    refusal: ShmfeedError | None = None


class Dispatcher:
    def __init__(self, commons: Commons) -> None:
        self.commons, self.streams = commons, list[Stream]()
        #: For the caller to carry out, and clear.
        self.commands: list[Send | Respawn] = []
        self.versions = [0] * commons.budget.workers
        self.busy: dict[int, Assignment] = {}
        #: The last is used first: it is warm, and the rest stay small.
        self.idle: list[int] = []
        self.blocks_made = self.losses = 0
        self.seconds = [0.0] * 4
        self._poison: dict[Spot, str] = {}
        self._placer = Placer(commons, self.streams, self.busy)
        self._orders: dict[int, int] = {}
        self._unserved: list[int] = []
        self._serials = count(1)
        self._failed = False

    # ---- Events from workers

    def ready(self, slot: int) -> None:
        self.idle.append(slot)

    def need(self, slot: int, size: int) -> None:
        assignment, budget = self.busy[slot], self.commons.budget
        job, offset = assignment.job, None
        if assignment.part is not None:
            assert job.parts is not None
            job.parts.overflowed = True
            low, high = job.parts.ranges[assignment.part]
            self.commons.row.note_size(-(-size // (high - low)))
        elif size > (most := budget.largest_batch if isinstance(job.work, Cut) else budget.window):
            # Two of the user's batches must fit at once, and so must what is made of them.
            enough = max(size / most, 0 if isinstance(job.work, Cut) else 6 * size / budget.arena)
            assignment.refusal = BudgetError(
                f"A batch of {size / 1e6:.3g} MB is larger than the {most / 1e6:.3g} MB that the arena has for one. "
                f"Give memory={budget.scaled_by(enough)} or more, or make smaller batches."
            )
        else:
            job.size, parts = size, job.parts
            job.store.vacate(job)
            if job.store.place(job, size, assignment.within):
                offset, job.parts = job.offset, parts
        self.commands.append(Send(slot, Grant(offset)))

    def done(self, slot: int, done: Done) -> None:
        assignment = self._end(slot)
        self.idle.append(slot)
        self.commons.wakeful_tasks = 0 if done.slept else self.commons.wakeful_tasks + 1
        if done.seconds[1]:
            self.commons.on_disk = DISK_MEMORY
        elif self.commons.on_disk and isinstance(assignment.job.work, Block):
            self.commons.on_disk -= 1
        self.seconds = [total + more for total, more in zip(self.seconds, done.seconds, strict=True)]
        job = assignment.job
        if assignment.refusal:
            done = Done(failure=Failure.of(assignment.refusal))
        if assignment.part is not None:
            self._part_done(job, assignment.part, done)
        elif done.count or done.failure or done.ended:
            self._finish(job, done)
        else:
            job.store.vacate(job)
        job.store.settle(job)

    def lost(self, slot: int, spot: Spot, how: str, *, hung: bool = False) -> None:
        """The worker in a slot is dead, and its replacement is on the way."""
        self.losses += 1
        if slot in self.idle:
            self.idle.remove(slot)
        if slot not in self.busy:
            return
        assignment = self._end(slot)
        job = assignment.job
        job.deaths.append(spot)
        if spot[0] != Stage.NONE and (tries := job.deaths.count(spot)) >= (HANG_TRIES if hung else TRIES):
            self._poison[spot] = f"it lost {tries} workers in a row. The last {how}"
        if assignment.part is not None and job.parts:
            job.parts.waiting.append(assignment.part)
            self._review_parts(job)
        elif job.deaths.count((Stage.NONE, 0, 0)) >= MAX_LOSSES:
            error = ServerError(f"{MAX_LOSSES} workers in a row died on {job.work}. The last {how}")
            self._finish(job, Done(failure=Failure.of(error)))
        else:
            job.store.vacate(job)
        job.store.settle(job)

    def fail(self, error: ShmfeedError, version: int) -> None:
        """End the streams that have reached that epoch of a source with hooks."""
        for stream in self.streams:
            if stream.taken_epoch <= version <= stream.epoch:
                self._abort(stream, error)

    def _end(self, slot: int) -> Assignment:
        assignment = self.busy.pop(slot)
        assignment.job.running -= 1
        assignment.job.store.setbacks += assignment.part is not None
        for block in assignment.reads:
            block.store.unpin(block)
        return assignment

    def _finish(self, job: Job, done: Done) -> None:
        commons = self.commons
        if isinstance(job.work, Order) and done.count:
            done = self._unless_changed(job.work.epoch, done)
        if parts := job.parts:
            done = replace(done, skipped=[skip for part in parts.in_order() for skip in part.skipped] + done.skipped)
        seconds = done.seconds[0] + sum(part.seconds[0] for part in (parts.in_order() if parts else ()))
        job.done, job.parts, job.size = done, None, 0
        job.serial = next(self._serials)
        job.deaths.clear()
        if job.offset is not None:
            job.store.shrink(job, done.used)
        if done.failure:
            # Whoever asks next tries afresh.
            job.store.forget(job)
            self._poison.clear()
        if isinstance(job.work, Cut):
            commons.batches_made += done.count
            if done.count:
                commons.batch.note(done.largest, seconds, done.count)
        elif done.count:
            self.blocks_made += done.count
            commons.block.note(done.largest or done.used, seconds, done.count)
            if isinstance(job.work, Pull):
                job.work, job.size = replace(job.work, count=done.count + done.ended, exact=True), done.used

    def _unless_changed(self, epoch: int, done: Done) -> Done:
        if epoch not in self.commons.delivered or self._orders.get(epoch, done.digest) == done.digest:
            self._orders[epoch] = done.digest
            return done
        error = UserCodeError(
            f"order was called again for epoch {epoch}, to go back to it, and listed other rows. Make it depend only "
            "on its arguments, or on random, np.random or torch's generator, which are seeded."
        )
        return Done(failure=Failure.of(error))

    def _part_done(self, job: Job, index: int, done: Done) -> None:
        assert job.parts is not None
        job.parts.results[index] = done
        if done.count:
            low, high = job.parts.ranges[index]
            self.commons.row.note_size(-(-done.largest // (high - low)))
        self._review_parts(job)

    def _review_parts(self, job: Job) -> None:
        if job.running or not (parts := job.parts):
            return
        if parts.overflowed:
            job.store.vacate(job)
        elif not parts.waiting and (failure := next((part.failure for part in parts.in_order() if part.failure), None)):
            self._finish(job, Done(failure=failure))

    # ---- Starting jobs

    def dispatch(self) -> bool:
        """Start all that can be started, a job for each stream in turn. True if a stream was ended by an error."""
        self._failed = False
        waiting = sorted(self.streams, key=lambda stream: not stream.favoured)
        self._unserved.clear()
        while self.idle and waiting:
            stream = waiting.pop(0)
            if self._start_one(stream):
                waiting.insert(0 if stream.favoured else len(waiting), stream)
                self.streams.append(self.streams.pop(self.streams.index(stream)))
        if self._unserved:
            self._convert_workers()
        return self._failed

    def _convert_workers(self) -> None:
        """Idle workers of one epoch are replaced by workers of the epoch that jobs are waiting for."""
        starting = [
            version for slot, version in enumerate(self.versions) if slot not in self.busy and slot not in self.idle
        ]
        for version in self._unserved:
            if version in starting:
                starting.remove(version)
            elif slots := [slot for slot in self.idle if self.versions[slot] != version]:
                self.idle.remove(slots[0])
                self.versions[slots[0]] = version
                self.commands.append(Respawn(slots[0], version))

    def _candidates(self, stream: Stream) -> Iterator[tuple[Job, Entry | None, bool]]:
        """A stream's jobs in order, each with its entry if it is a batch, and whether the client needs it next."""
        for entry in stream.startable():
            assert entry.job is not None
            first = entry is stream.queue[0]
            if missing := [block for block in entry.needs if block.done is None]:
                yield from ((block, None, first) for block in missing if not block.running)
            else:
                yield entry.job, entry, first
        if stream.timeline:
            if not stream.queue:
                yield from ((block, None, True) for block in stream.timeline.blocking() if block.startable)
            yield from ((block, None, False) for block in stream.upcoming() if block.startable)

    def _start_one(self, stream: Stream) -> bool:
        hooked, full = self.commons.plan.info.hooked, set[object]()
        unserved: dict[Job, int] = {}
        for job, entry, urgent in self._candidates(stream):
            slot = self._worker_for(job)
            # Nothing may take the room that an earlier job of the same stream is waiting for.
            if job.store in full or (slot is None and not hooked):
                continue
            if entry and (failed := [block.done for block in entry.needs if block.done and not block.done.count]):
                if not job.running:
                    self._finish(job, Done(failure=failed[0].failure))
                    self._failed = True
                return False
            try:
                within = self._placer.batch(stream, entry, urgent) if entry else self._placer.block(stream, job, urgent)
            except BudgetError as error:
                self._abort(stream, error)
                return False
            if within is None:
                full.add(job.store)
            elif slot is None:
                # It has its region first, so that no worker is replaced for a job that then cannot start.
                unserved[job] = len(job.parts.waiting) or 1 if job.parts else 1
            else:
                self._assign(slot, stream, job, entry, within)
                return True
        self._unserved += [self._version(job) for job, workers in unserved.items() for _ in range(workers)]
        return False

    def _version(self, job: Job) -> int:
        return job.work.epoch if self.commons.plan.info.hooked and not isinstance(job.work, Block) else 0

    def _worker_for(self, job: Job) -> int | None:
        if self.commons.plan.info.hooked:
            version = self._version(job)
            return next((slot for slot in reversed(self.idle) if self.versions[slot] == version), None)
        if isinstance(job.work, Pull | Order):
            # A generator lives in one worker, and any state that `order` keeps should too.
            slot = job.work.lane % len(self.versions) if isinstance(job.work, Pull) else 0
            return slot if slot in self.idle else None
        if self.commons.plan.route == "generator":
            return max(self.idle)
        return self.idle[-1]

    def _abort(self, stream: Stream, error: ShmfeedError) -> None:
        first = stream.queue[0] if stream.queue else stream
        stream.stop()
        stream.queue.append(Entry(first.epoch, first.step, failure=Failure.of(error)))
        self._failed = True

    def _assign(self, slot: int, stream: Stream, job: Job, entry: Entry | None, within: int) -> None:
        assert job.offset is not None
        needs, parts = entry.needs if entry else [], job.parts
        task = Task(
            job.work,
            job.offset,
            job.extent,
            entry.phases if entry else [],
            {},
            {},
            {},
            poison=[*self._poison.items()],
        )
        for block in needs:
            assert block.done is not None and block.offset is not None
            block.pins += 1
            if not isinstance(block.work, Block):
                task.held[block.tag] = Held(block.offset, block.extent, block.done.layout, block.serial)
                continue
            task.offsets[block.tag] = block.offset
            if block.done.bad:
                task.bad[block.tag] = block.done.bad
        part = parts.waiting.pop() if parts and parts.waiting else None
        if parts and part is not None:
            task = replace(task, offset=job.offset + part * parts.slice, size=parts.slice, part=parts.ranges[part])
        elif parts:
            task = replace(task, parts=parts.held(job.offset))
        elif isinstance(job.work, Pull):
            task = replace(task, runs=[s.timeline.run for s in self.streams if isinstance(s.timeline, Generating)])
        elif isinstance(job.work, Block) and self.commons.on_disk:
            task = replace(task, hints=stream.hints())
        job.running += 1
        self.idle.remove(slot)
        self.busy[slot] = Assignment(job, needs, within, part)
        self.commands.append(Send(slot, task))
