"""Routes and their planners. A route is how a position finds its row.

A planner takes one stream through one epoch. It turns the stream's next steps into work, and names the inputs that
this work reads, such as decoded blocks. The base classes here are the direct route, whose batches need no input.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from shmfeed.arena.space import aligned
from shmfeed.plan.estimates import Estimate
from shmfeed.plan.regions import Job, Regions
from shmfeed.plan.shares import RankShare
from shmfeed.plan.tasks import AnyWork, ListOrder, MakeBatches, Span
from shmfeed.protocol import Failure, Message, View


class Start(NamedTuple):
    view: View
    epoch: int
    step: int
    #: Whether the same epoch follows again, and not the next.
    repeat: bool

    def following(self) -> "Start":
        return Start(replace(self.view, base=0), self.epoch if self.repeat else self.epoch + 1, 0, self.repeat)


@dataclass(eq=False)
class Context:
    """What the planners of all streams work with."""

    batches: Regions
    inputs: Regions
    input_estimate: Estimate
    workers: int
    #: Whether several clients may read the same batches.
    shared: bool
    #: Called once nobody wants more of a run of a generator.
    finish_run: Callable[[int], None]


@dataclass(eq=False, slots=True)
class Steps:
    """Consecutive steps of a stream. With no work, they only mark the end of an epoch, or a failure."""

    epoch: int
    step: int
    ends_epoch: bool = False
    work: MakeBatches | None = None
    #: The job that makes them, and the inputs that it reads. Each is wanted once on their behalf.
    job: Job | None = None
    inputs: list[Job] | tuple[()] = ()
    skipped: list[tuple[int, str]] | tuple[()] = ()
    failure: Failure | None = None
    #: Tells their job from those of the same span in another run of a generator.
    run: int = 0


class Route(Message, frozen=True, kw_only=True):
    """Rows are read where they lie, in an order that is computed."""

    seed: int
    batch_size: int | None
    drop_last: bool
    #: The positions in an epoch, or None until they are counted.
    total: int | None
    #: The size of one input, as far as it is known.
    input_bytes: int = 0
    #: How many inputs are mixed at once, or 0.
    width: int = 0
    #: Whether inputs are worth keeping for the next epoch.
    keeps_inputs: bool = False
    #: Whether whole batches that do not make a round are cut among the ranks. Its Batcher must know `Span.piece`.
    cuts_batches: bool = False
    #: Whether each kept input is used once an epoch in a random order, so that evicting the oldest would keep none.
    evicts_newest: ClassVar[bool] = False
    #: Whether nearly all its tasks make batches, so that the latest tell how much the next will sleep.
    has_like_tasks: ClassVar[bool] = True

    def planners(self, context: Context) -> "Callable[[Start], Planner]":
        return partial(Planner, self, context)

    @property
    def known_total(self) -> int | None:
        """The positions of every epoch, where that is known at the start."""
        return self.total

    def share(self, total: int | None, view: View) -> RankShare:
        return RankShare(total, view, self.batch_size, drop_last=self.drop_last, cuts_batches=self.cuts_batches)

    def least_window(self, batch_bytes: int) -> int:
        """The bytes of input that one batch can need at once."""
        return 0

    def useful_window(self, least: int, arena: int, workers: int, *, shared: bool) -> int:
        return 0

    @property
    def open_shards(self) -> int:
        """How many series of inputs are made side by side."""
        return 1


class Planner:
    def __init__(self, route: Route, context: Context, start: Start) -> None:
        self.route, self.context, self.start = route, context, start
        #: The next step to plan.
        self.step = start.step
        self._run = 0

    @cached_property
    def share(self) -> RankShare:
        return self._share_of(self.route.total)

    def _share_of(self, total: int | None) -> RankShare:
        return self.route.share(total, self.start.view)

    def next_steps(self, count: int) -> Steps | None:
        """Up to `count` steps, or None while that depends on an input which is not yet made."""
        share = self.share
        if self.step >= share.steps:
            return self._end_of_epoch()
        span = self._span(count)
        if self.context.shared and (other := self.context.batches.jobs.get(self._key(span, self._run))):
            # Streams that keep to the same groups go on sharing them.
            assert isinstance(other.work, MakeBatches)
            span = self._span(other.work.span.count)
        return self._steps_for(span)

    def _span(self, count: int) -> Span:
        return self.share.span(self.start.epoch, self.step, count)

    def _steps_for(self, span: Span) -> Steps | None:
        return self._planned(MakeBatches(self.start.epoch, span), ())

    def _planned(self, work: MakeBatches, inputs: list[Job] | tuple[()]) -> Steps:
        first = self.step
        self.step += work.span.count
        job = self.job_for(work, self._run)
        return Steps(work.epoch, first, self.step == self.share.steps, work, job, inputs, run=self._run)

    def _end_of_epoch(self) -> Steps | None:
        return Steps(self.start.epoch, self.step, ends_epoch=True)

    def _key(self, span: Span, run: int) -> Hashable:
        return run, span.epoch, span.start, span.size, span.stride, span.piece

    def job_for(self, work: MakeBatches, run: int) -> Job:
        # A private server's client writes straight into a batch's region, so no result may be handed out twice.
        return self.context.batches.want(self._key(work.span, run) if self.context.shared else None, work)

    def count_steps(self) -> int | None:
        """The steps of this epoch, or None while that depends on an input which is not yet made."""
        return self.share.steps

    def awaited(self) -> list[Job]:
        """The inputs without which no further step can be planned."""
        return []

    def upcoming(self) -> Iterable[Job]:
        """The inputs that are worth making ahead, soonest first."""
        return ()

    def in_play(self) -> Iterable[Job]:
        """The inputs that the next step may read."""
        return ()

    def shortfall(self) -> float:
        """How many times as much input as is in play must be held to plan the next step."""
        return 1

    def with_hints(self, job: Job, soon: Iterable[Job]) -> AnyWork:
        """An input's work, for storage that is slow. `soon` are the inputs that come after it."""
        return job.work

    def following(self, make: "Callable[[Start], Planner]") -> "Planner":
        """The planner that takes over at the end of the epoch."""
        self.close()
        return make(self.start.following())

    def close(self) -> None:
        """Let go of every input."""


class ListedRoute(Route, frozen=True, kw_only=True):
    """The user's `order` lists the rows. The template holds the list of epoch 0, and later ones are inputs."""

    def planners(self, context: Context) -> Callable[[Start], Planner]:
        return partial(ListedPlanner, self, context)

    def least_window(self, batch_bytes: int) -> int:
        return 2 * aligned(self.input_bytes)

    def useful_window(self, least: int, arena: int, workers: int, *, shared: bool) -> int:
        return least * (4 if shared else 2)


class ListedPlanner(Planner):
    def _steps_for(self, span: Span) -> Steps:
        epoch = span.epoch
        inputs = [self.context.inputs.want(epoch, ListOrder(epoch), tag=epoch)] if epoch else []
        return self._planned(MakeBatches(epoch, span), inputs)
