"""The route of built-in rows that are decoded into the arena a block at a time, and mixed there."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import dropwhile, islice
from typing import ClassVar

from shmfeed.arena.space import aligned
from shmfeed.plan.phased import PhasedPlanner
from shmfeed.plan.phases import Phase, phases_of
from shmfeed.plan.planner import Context, Planner, Route, Start
from shmfeed.plan.regions import Job
from shmfeed.plan.tasks import DecodeBlock
from shmfeed.plan.window import LIFE

# Blocks that the disk is asked for ahead of the workers.
HINTS = 32


def phases_ahead(width: int, workers: int) -> int:
    """Enough to hold two new blocks for each worker."""
    return 2 + (2 * workers * LIFE // width if width else 2 * workers)


class BlockRoute(Route, frozen=True, kw_only=True):
    #: The rows in each block, as int64.
    block_rows: bytes
    evicts_newest: ClassVar[bool] = True
    has_like_tasks: ClassVar[bool] = False

    def planners(self, context: Context) -> Callable[[Start], Planner]:
        return partial(BlockPlanner, self, context)

    def least_window(self, batch_bytes: int) -> int:
        assert self.total and self.batch_size
        blocks = len(self.block_rows) // 8
        turnover = -(-3 * self.batch_size * blocks // self.total)
        return aligned(self.input_bytes) * min(self.width + -(-self.width // LIFE) + turnover + 2, blocks)

    def useful_window(self, least: int, arena: int, workers: int, *, shared: bool) -> int:
        block = aligned(self.input_bytes)
        # Twice the least lets the next epoch's window fill while this one drains.
        wanted = arena if self.keeps_inputs or shared else 2 * least + 2 * workers * block
        return min(wanted, len(self.block_rows) // 8 * block)


class BlockPlanner(PhasedPlanner):
    route: BlockRoute

    def __init__(self, route: BlockRoute, context: Context, start: Start) -> None:
        super().__init__(route, context, start)
        phases = phases_of(memoryview(route.block_rows).cast("q"), route.width, route.seed, start.epoch)
        # A short tail joins the round before it, so this is never past the first step's start.
        first = start.view.base + start.step * (route.batch_size or 1) * start.view.world_size
        self._future = dropwhile(lambda phase: phase.end <= first, phases)
        self._ahead: deque[tuple[Phase, list[Job]]] = deque()
        self._depth = phases_ahead(route.width, context.workers)
        self._next_epoch: BlockPlanner | None = None
        self._hinted: deque[int] = deque(maxlen=4 * HINTS)

    def _look_ahead(self) -> None:
        want = self.context.inputs.want
        for phase in islice(self._future, self._depth - len(self._ahead)):
            self._ahead.append((phase, [want(block, DecodeBlock(0, block), tag=block) for block in phase.blocks]))

    def _enter_next_phase(self) -> bool:
        self._look_ahead()
        self._enter(*self._ahead.popleft())
        return True

    def _unmade(self) -> list[Job]:
        self._look_ahead()
        return [job for _, inputs in self._ahead for job in inputs if job.done is None]

    def upcoming(self) -> Iterable[Job]:
        yield from self._unmade()
        if self._reach and len(self._ahead) < self._depth:
            self._next_epoch = self._next_epoch or BlockPlanner(self.route, self.context, self.start.following())
            yield from self._next_epoch._unmade()

    def with_hints(self, job: Job, soon: Iterable[Job]) -> DecodeBlock:
        unstarted = dict.fromkeys(other.tag for other in islice(soon, HINTS) if not other.makers)
        hints = [block for block in unstarted if block not in self._hinted]
        self._hinted += hints
        return DecodeBlock(0, job.tag, hints)

    def following(self, make: Callable[[Start], Planner]) -> Planner:
        begun, self._next_epoch = self._next_epoch, None
        self.close()
        return begun or make(self.start.following())

    def close(self) -> None:
        super().close()
        while self._ahead:
            self.context.inputs.drop(self._ahead.popleft()[1])
        if self._next_epoch:
            self._next_epoch.close()
