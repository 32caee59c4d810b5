"""The half of the scheduler that gives jobs to workers, and takes their results. No I/O."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from shmfeed.errors import BudgetError, ServerError, ShmfeedError, UserCodeError
from shmfeed.plan.budget import Budget
from shmfeed.plan.estimates import Estimate
from shmfeed.plan.keys import Stage
from shmfeed.plan.planner import Context, Steps
from shmfeed.plan.regions import Job, Regions
from shmfeed.plan.tasks import AnyWork, Call, CloseRun, Done, Grant, Task, Usage
from shmfeed.protocol import Failure
from shmfeed.server.placing import Placer
from shmfeed.server.roster import Assignment, Roster, Worker
from shmfeed.server.stream import Limits, Stream
from shmfeed.server.witnesses import Witnesses

# A sample is blamed once it has lost this many workers. Kills can be chance; each hang costs a whole timeout.
TRIES, HANG_TRIES = 5, 2
# Losses that no sample can be blamed for, before a job is given up.
MAX_LOSSES = 50
# Hints go on for this many inputs after a worker last waited for the disk, since good hints end the waiting.
DISK_MEMORY = 256
# A worker is sent its next task ahead only where tasks are so short that the round trip counts.
SHORT_TASK_SECONDS = 0.02
NO_CALL: Call = (Stage.NONE, 0, 0)


class Send(NamedTuple):
    slot: int
    message: Task | CloseRun


class Spawn(NamedTuple):
    """Start a worker that has run the epoch hooks up to `epoch`, in place of any in that slot."""

    slot: int
    epoch: int


class Totals:
    """What the workers have done since the server started."""

    def __init__(self) -> None:
        self.batches = self.inputs = self.lost_workers = 0
        self.seconds = self.disk_seconds = self.decode_seconds = self.user_seconds = 0.0

    def add(self, usage: Usage) -> None:
        self.seconds += usage.seconds
        self.disk_seconds += usage.disk_seconds
        self.decode_seconds += usage.decode_seconds
        self.user_seconds += usage.user_seconds


class Dispatcher:
    def __init__(self, budget: Budget, streams: list[Stream], witnesses: Witnesses) -> None:
        """`streams` is the scheduler's list of those that are open."""
        plan, shared = budget.demand.plan, budget.demand.shared
        route = plan.route
        self.context = Context(
            batches=Regions(budget.window, budget.arena - budget.window, keep=shared),
            inputs=Regions(0, budget.window, keep=shared or route.keeps_inputs, newest_first=route.evicts_newest),
            input_estimate=Estimate(
                route.input_bytes, room=budget.window // (16 * route.open_shards), task_seconds=plan.task_seconds
            ),
            workers=budget.workers if route.width else budget.most_workers,
            shared=shared,
            finish_run=self._close_run,
        )
        self._streams, self._witnesses, self._by_epoch = streams, witnesses, budget.demand.plan.workers_have_epochs
        self.roster, self.totals = Roster(budget), Totals()
        self.placer = Placer(budget, self.context, self.roster, streams)
        self._commands: list[Send | Spawn] = [Spawn(worker.slot, 0) for worker in self.roster.workers]
        self._deaths: dict[Job, Counter[Call]] = {}
        self._fatal_calls: list[tuple[Call, str]] = []
        self._refusals: dict[Job, BudgetError] = {}
        self._inputs_on_disk = 0
        #: Of the latest `dispatch`: the streams whose next batch lacks room, and the epochs of jobs that lack a worker.
        self.starved: list[Stream] = []
        self._unserved: list[int] = []
        self._has_news = False

    def take_commands(self) -> list[Send | Spawn]:
        commands, self._commands = self._commands, []
        return commands

    def _close_run(self, run: int) -> None:
        self._commands += [Send(worker.slot, CloseRun(run)) for worker in self.roster.close_run(run)]

    # ---- Events from workers

    def ready(self, slot: int) -> None:
        self.roster.note_ready(self.roster.workers[slot])

    def need_room(self, slot: int, size: int) -> Grant:
        job, _, within, part = self.roster.workers[slot].assignments[0]
        offset = None
        if job.parts and part is not None:
            job.parts.note_overflow()
            self.placer.row_estimate.note_size(job.parts.bytes_a_row(part, size))
        else:
            try:
                self.placer.refuse_if_too_large(job, size)
                offset = job.regions.enlarge(job, size, within)
            except BudgetError as error:
                self._refusals[job] = error
        return Grant(offset)

    def done(self, slot: int, done: Done) -> None:
        assignment = self.roster.note_done(self.roster.workers[slot], done.usage)
        job = assignment.job
        self.totals.add(done.usage)
        if done.usage.disk_seconds:
            self._inputs_on_disk = DISK_MEMORY
        if job in self._refusals:
            self._finish(job, Done(failure=Failure.of(self._refusals.pop(job))))
        elif job.parts and assignment.part is not None:
            job.parts.note_done(assignment.part, done)
            if done.count:
                self.placer.row_estimate.note_size(job.parts.bytes_a_row(assignment.part, done.largest_bytes))
            self._review_parts(job)
        elif done.count or done.failure or done.ended:
            self._finish(job, done)
        else:
            job.regions.vacate(job)
        self._end(assignment)

    def lost(self, slot: int, call: Call, how: str, *, hung: bool = False, blameless: bool = False) -> None:
        """The worker in a slot is dead. `call` is what it was doing."""
        self.totals.lost_workers += 1
        worker = self.roster.workers[slot]
        self._commands.append(Spawn(slot, worker.epoch))
        for place, assignment in enumerate(self.roster.note_lost(worker)):
            job = assignment.job
            deaths = self._deaths.setdefault(job, Counter())
            # A task that was only waiting its turn is not to blame.
            if place == 0 and not blameless:
                deaths[call] += 1
                if call != NO_CALL and deaths[call] >= (HANG_TRIES if hung else TRIES):
                    self._fatal_calls = [
                        *self._fatal_calls,
                        (call, f"it lost {deaths[call]} workers in a row. The last {how}"),
                    ]
            if job.parts and assignment.part is not None:
                job.parts.note_lost(assignment.part)
                self._review_parts(job)
            elif deaths[NO_CALL] >= MAX_LOSSES:
                error = ServerError(f"{MAX_LOSSES} workers in a row died on {job.work!r:.300}. The last {how}")
                self._finish(job, Done(failure=Failure.of(error)))
            else:
                job.regions.vacate(job)
            self._end(assignment)
        self._deaths = {job: deaths for job, deaths in self._deaths.items() if job.wanted}

    def _end(self, assignment: Assignment) -> None:
        for job in assignment.inputs:
            job.regions.end_reading(job)
        assignment.job.regions.end_making(assignment.job)

    def _review_parts(self, job: Job) -> None:
        """Called as a part ends, which still counts among the makers."""
        if job.makers > 1 or not (parts := job.parts):
            return
        if parts.overflowed:
            job.regions.vacate(job)
        elif not parts.unstarted and (
            failure := next((done.failure for done in parts.results() if done.failure), None)
        ):
            self._finish(job, Done(failure=failure))

    def _finish(self, job: Job, done: Done) -> None:
        epoch, seconds = job.work.epoch, done.usage.seconds
        if done.witness is not None and not self._witnesses.agrees("order", epoch, done.witness):
            error = UserCodeError(
                f"order was called again for epoch {epoch}, to go back to it, and listed other rows. Make it depend "
                "only on its arguments, or on random, np.random or torch's generator, which are seeded."
            )
            done = Done(failure=Failure.of(error))
        if job.parts:
            parts = job.parts.results()
            done = replace(done, skipped=[report for part in parts for report in part.skipped] + done.skipped)
            seconds += sum(part.usage.seconds for part in parts)
        job.regions.finish(job, done)
        self._deaths.pop(job, None)
        if done.failure:
            self._fatal_calls = []
        if job.regions is self.context.batches:
            if done.count:
                self.totals.batches += done.count
                self.placer.batch_estimate.note(done.largest_bytes, seconds, done.count)
                self._witnesses.note_made(epoch)
            return
        if done.count:
            self.totals.inputs += done.count
            self.placer.note_input(done)
            self.context.input_estimate.note(done.largest_bytes, seconds, done.count)
            self._inputs_on_disk = max(self._inputs_on_disk - 1, 0)
        if done.ended:
            self.roster.close_home(job.work.home)

    # ---- Starting jobs

    def dispatch(self, streams: list[Stream], favoured: list[Stream], limits: Limits) -> bool:
        """Start all that can be: first for the favoured, then a job for each stream in turn.

        True if something failed meanwhile, so that there is more to deliver.
        """
        roster, self._has_news = self.roster, False
        self.starved.clear()
        self._unserved.clear()
        estimate = self.placer.batch_estimate
        is_short = estimate.seconds * estimate.group < SHORT_TASK_SECONDS and not (roster.vacancies or limits.crowded)
        for group in (*([stream] for stream in favoured), streams):
            turns = deque([self._start_jobs(stream, limits, is_short) for stream in group])
            while turns and (roster.idle or roster.vacancies or (is_short and roster.finishing)):
                if next(turns[0], False):
                    turns.rotate(-1)
                else:
                    turns.popleft()
        if self._unserved:
            self._commands += [Spawn(worker.slot, worker.epoch) for worker in roster.provide_for(self._unserved)]
        return self._has_news

    def _candidates(self, stream: Stream, limits: Limits) -> Iterator[tuple[Job, Steps | None, bool]]:
        """A stream's jobs in order, each with its steps if it makes batches, and whether the client needs it next."""
        for steps in stream.startable():
            assert steps.job is not None
            urgent = steps is stream.queue[0]
            if steps.inputs and (missing := [job for job in steps.inputs if job.done is None]):
                yield from ((job, None, urgent) for job in missing)
            else:
                yield steps.job, steps, urgent
        if self.roster.idle or self.roster.vacancies:
            if not stream.queue and (limits.reads_ahead or stream.is_waiting):
                yield from ((job, None, True) for job in stream.planner.awaited())
            if limits.reads_ahead and not stream.stopped:
                yield from ((job, None, False) for job in stream.planner.upcoming())

    def _start_jobs(self, stream: Stream, limits: Limits, is_short: bool) -> Iterator[bool]:
        """Yields after each job that it starts."""
        # Nothing may take the room that an earlier job of the same stream is waiting for.
        full: set[Regions] = set()
        seen: set[Job] = set()
        for job, steps, urgent in self._candidates(stream, limits):
            if job in seen or not job.is_startable:
                continue
            seen.add(job)
            if steps and steps.inputs and self._fails_with_an_input(job, steps):
                return
            within = None
            try:
                if job.regions not in full:
                    within = self._place(stream, job, steps, limits, urgent)
            except BudgetError as error:
                self.abort([stream], error)
                return
            if within is None:
                full.add(job.regions)
                if urgent:
                    self.starved.append(stream)
                elif job.work.replays and not job.known_size and (worker := self._worker_for(job, may_queue=False)):
                    # With no region at all, a generator can still make its next item, and keep it until there is one.
                    self._assign(worker, stream, job, steps, 0, is_short=False)
                    yield True
                continue
            # It has its region first, so that no worker is started for a job that then cannot be.
            may_queue = is_short and steps is not None and not job.parts
            while job.is_startable and (worker := self._worker_for(job, may_queue=may_queue)):
                self._assign(worker, stream, job, steps, within, is_short=may_queue)
                yield True

    def _place(self, stream: Stream, job: Job, steps: Steps | None, limits: Limits, urgent: bool) -> int | None:
        if steps and steps.work:
            return self.placer.place_batches(stream, job, steps.work, limits, urgent=urgent)
        return self.placer.place_input(stream, job, urgent=urgent)

    def _worker_for(self, job: Job, *, may_queue: bool) -> Worker | None:
        worker = self.roster.choose(job.work, may_queue=may_queue)
        if worker is None and not self.roster.has_home(job.work) and not self.roster.is_saturated:
            workers = max(job.parts.unstarted, 1) if job.parts else 1
            self._unserved += [job.work.epoch if self._by_epoch else 0] * workers
        return worker

    def _fails_with_an_input(self, job: Job, steps: Steps) -> bool:
        failed = [other.done for other in steps.inputs if other.done and not other.done.count]
        if failed and not job.makers:
            self._finish(job, Done(failure=failed[0].failure))
            self._has_news = True
        return bool(failed)

    def abort(self, streams: list[Stream], error: ShmfeedError) -> None:
        for stream in streams:
            stream.abort(error)
        self._has_news = True

    def _assign(
        self, worker: Worker, stream: Stream, job: Job, steps: Steps | None, within: int, *, is_short: bool
    ) -> None:
        offset, size, part = job.offset or 0, job.size, None
        work: AnyWork = steps.work if steps and steps.work else job.work
        if (parts := job.parts) and parts.unstarted:
            part, work = parts.start_next()
            offset, size = offset + part * parts.slice_bytes, parts.slice_bytes
        elif parts:
            work = parts.joining(offset)
        elif self._inputs_on_disk and not steps:
            needed = (other for queued in stream.queue for other in queued.inputs if other.done is None)
            work = stream.planner.with_hints(job, chain(needed, stream.planner.upcoming()))
        inputs = steps.inputs if steps else ()
        stored = self.context.inputs.lend_to_task(inputs) if inputs else {}
        job.regions.begin_making(job)
        self.roster.assign(worker, Assignment(job, inputs, within, part), is_short=is_short)
        self._commands.append(Send(worker.slot, Task(work, offset, size, stored, self._fatal_calls)))
