"""A stream: one client's walk through its steps, epoch after epoch, planned a little ahead. No I/O."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum
from itertools import islice
from typing import NamedTuple

from shmfeed.errors import ShmfeedError
from shmfeed.plan.planner import Context, Planner, Start, Steps
from shmfeed.plan.tasks import MakeBatches
from shmfeed.protocol import Failure, Parcel

# A stream plans to the end of the epoch after the one that its client is in, and no further.
MAX_EPOCH_ENDS_AHEAD = 2


class Limits(NamedTuple):
    """How far each stream may be ahead of its client, and how its batches are to be made."""

    #: The batches in one task.
    group: int
    #: It is always this many groups ahead, and up to that many while their batches are within the last figure.
    least_groups: int
    most_groups: int
    most_batches: int
    #: Whether there is too little room for a batch in each worker.
    crowded: bool
    #: Whether work is so slow that it may fill the reserve, at the price of a copy.
    fills_reserve: bool
    #: Whether inputs are made before they are needed.
    reads_ahead: bool = True


class Wait(Enum):
    """Some room goes only to a client that is known to be waiting, since one that is not might keep it for ever.

    FLOWING --its next batch lacks room--> ASKED --the client answers--> WAITING --a parcel is sent--> FLOWING
    """

    FLOWING = 1
    ASKED = 2
    WAITING = 3


class Stream:
    def __init__(self, number: int, start: Start, planners: Callable[[Start], Planner], context: Context) -> None:
        self.number, self._planners, self._context = number, planners, context
        self.planner = planners(start)
        #: What is planned and not yet sent, and what is sent and not yet taken.
        self.queue: deque[Steps] = deque()
        self.sent: deque[Parcel] = deque()
        #: The epoch that its client is in.
        self.taken_epoch = start.epoch
        self.wait = Wait.FLOWING
        self.stopped = False
        self._batches_ahead = self._epoch_ends_ahead = self._evictions = 0
        #: How many of the first in the queue need no worker, as of that count of setbacks.
        self._started = self._setbacks = 0

    @property
    def is_waiting(self) -> bool:
        return self.wait is Wait.WAITING

    def covers(self, epoch: int) -> bool:
        return self.taken_epoch <= epoch <= self.planner.start.epoch

    # ---- Planning

    def plan_ahead(self, limits: Limits) -> None:
        group, groups = limits.group, len(self.queue) + len(self.sent)
        least = max(limits.least_groups, self.wait is Wait.WAITING)
        while not self.stopped and self._epoch_ends_ahead < MAX_EPOCH_ENDS_AHEAD:
            has_room = groups < limits.most_groups and self._batches_ahead + group <= limits.most_batches
            if groups >= least and not has_room:
                return
            planner = self.planner
            try:
                steps = planner.next_steps(group - planner.step % group)
            except ShmfeedError as error:
                steps = Steps(planner.start.epoch, planner.step, failure=Failure.of(error))
                self.stopped = True
            if steps is None:
                return
            self.queue.append(steps)
            groups += 1
            if steps.work:
                self._batches_ahead += steps.work.span.count
            if steps.ends_epoch:
                self._epoch_ends_ahead += 1
                self.planner = planner.following(self._planners)

    def startable(self) -> Iterator[Steps]:
        """The steps that need a worker. With many workers, looking at all of them each time would be slow."""
        if self._setbacks != self._context.batches.setbacks:
            self._started, self._setbacks = 0, self._context.batches.setbacks
        for index, steps in enumerate(islice(self.queue, self._started, None), self._started):
            if steps.job and steps.job.is_startable:
                yield steps
            if index == self._started and not (steps.job and steps.job.is_startable):
                self._started += 1

    # ---- Delivery

    def make_first_again(self) -> None:
        """Have the first steps made anew, for this stream alone to start with."""
        steps = self.queue.popleft()
        assert steps.job and steps.work
        self._context.batches.forget(steps.job)
        self._context.batches.drop([steps.job])
        self._put_back(steps, steps.work, steps.step)

    def _put_back(self, steps: Steps, work: MakeBatches, step: int) -> None:
        job = self.planner.job_for(work, steps.run)
        self.queue.appendleft(replace(steps, step=step, work=work, job=job))
        self._started = 0

    def note_sent(self, parcel: Parcel) -> None:
        """The parcel has some or all of the first steps."""
        steps = self.queue.popleft()
        self._started = max(self._started - 1, 0)
        if (work := steps.work) and parcel.count < work.span.count and not parcel.failure:
            rest = MakeBatches(work.epoch, work.span.after(parcel.count), work.phases)
            self._put_back(replace(steps, skipped=()), rest, steps.step + parcel.count)
            steps = replace(steps, inputs=())
        self._discard(steps)
        self.sent.append(parcel)
        self.wait = Wait.FLOWING
        if parcel.failure:
            self.close()

    def note_taken(self) -> Parcel:
        parcel = self.sent.popleft()
        self._batches_ahead -= parcel.count
        if parcel.ends_epoch:
            self._epoch_ends_ahead -= 1
            self._evictions = 0
        self.taken_epoch = parcel.epoch
        return parcel

    def note_eviction(self) -> int:
        """How many inputs it has taken from others in this epoch."""
        self._evictions += 1
        return self._evictions

    def should_ask(self) -> bool:
        """Its next batch lacks room. True if the client is now to be asked whether it waits."""
        if self.wait is Wait.FLOWING and not self.sent:
            self.wait = Wait.ASKED
            return True
        return False

    def note_waiting(self) -> None:
        # The answer may have crossed with the parcel that ends the wait.
        self.wait = Wait.FLOWING if self.sent else Wait.WAITING

    # ---- Ending

    def abort(self, error: ShmfeedError) -> None:
        """Deliver that error in place of the next step."""
        first = self.queue[0] if self.queue else Steps(self.planner.start.epoch, self.planner.step)
        self.close()
        self.queue.append(Steps(first.epoch, first.step, failure=Failure.of(error)))

    def _discard(self, steps: Steps) -> None:
        if steps.inputs:
            self._context.inputs.drop(steps.inputs)
        if steps.job:
            self._context.batches.drop((steps.job,))

    def close(self) -> None:
        self.stopped, self._started = True, 0
        while self.queue:
            self._discard(self.queue.pop())
        # A planner is closed once, so one that holds nothing takes its place.
        self.planner.close()
        self.planner = Planner(self.planner.route, self._context, self.planner.start)
