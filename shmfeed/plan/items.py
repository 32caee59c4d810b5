"""The route of the user's own batches, from an object or a list of files, that are cut to a new size."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import ClassVar

from shmfeed.arena.space import aligned
from shmfeed.errors import UserCodeError
from shmfeed.plan.blocks import phases_ahead
from shmfeed.plan.phased import PhasedPlanner
from shmfeed.plan.phases import Phase, mixing
from shmfeed.plan.planner import Context, Planner, Route, Start, Steps
from shmfeed.plan.regions import Job
from shmfeed.plan.tasks import LoadItem, MakeBatches
from shmfeed.plan.window import Slice

LEAST_WINDOW = 1 << 20


class RowCount:
    """The rows of an epoch, once one stream has counted them."""

    def __init__(self) -> None:
        self.total: int | None = None

    def note(self, rows: int, epoch: int) -> None:
        if self.total not in (None, rows):
            raise UserCodeError(
                f"The source had {self.total} rows when they were counted, but {rows} in epoch {epoch}. "
                "Give the same number in every epoch, or use shmfeed.generator. An item that "
                "is skipped in only some epochs changes the count too: fix it, or leave batch_size out."
            )
        self.total = rows


class ItemRoute(Route, frozen=True, kw_only=True):
    items: int
    largest_input_bytes: int = 0
    has_like_tasks: ClassVar[bool] = False

    def planners(self, context: Context) -> Callable[[Start], Planner]:
        return partial(ItemPlanner, self, context, RowCount())

    def least_window(self, batch_bytes: int) -> int:
        # Items vary in size, and leave gaps.
        at_once = aligned(self.input_bytes) * min(self.width + 2, self.items) * 3 // 2
        return max(at_once + self.largest_input_bytes + 2 * batch_bytes, LEAST_WINDOW)

    def useful_window(self, least: int, arena: int, workers: int, *, shared: bool) -> int:
        return max(arena * 2 // 5, 2 * least)


class ItemPlanner(PhasedPlanner):
    def __init__(self, route: ItemRoute, context: Context, row_count: RowCount, start: Start) -> None:
        super().__init__(route, context, start)
        self._row_count = row_count
        self._future = mixing(route.items, route.width, route.seed, start.epoch)
        self._ahead: deque[tuple[int, list[Slice], list[Job]]] = deque()
        self._depth = phases_ahead(route.width, context.workers)
        self._reported: set[int] = set()

    def next_steps(self, count: int) -> Steps | None:
        if self.step == self.start.step and not self._ended:
            self.share = self.route.share(self._row_count.total, self.start.view)
        return super().next_steps(count)

    def _look_ahead(self) -> None:
        epoch, want = self.start.epoch, self.context.inputs.want
        for number, slices in islice(self._future, self._depth - len(self._ahead)):
            inputs = [want((epoch, index), LoadItem(epoch, index), tag=index) for index, _, _ in slices]
            self._ahead.append((number, slices, inputs))

    def _enter_next_phase(self) -> bool:
        self._look_ahead()
        if not self._ahead:
            self._ended = True
            return False
        number, slices, inputs = self._ahead[0]
        results = [job.done for job in inputs if job.done]
        if failure := next((done.failure for done in results if done.failure), None):
            raise failure.error()
        if len(results) < len(inputs):
            return False
        for job, done in zip(inputs, results, strict=True):
            if done.skipped and job.tag not in self._reported:
                self._reported.add(job.tag)
                self._skipped += done.skipped
        self._ahead.popleft()
        rows = [done.items.rows[0] for done in results if done.items]
        self._enter(Phase.of(number, self._reach, slices, rows), inputs)
        self._look_ahead()
        return True

    def _planned(self, work: MakeBatches, inputs: list[Job] | tuple[()]) -> Steps:
        steps = super()._planned(work, inputs)
        # Even where rows were counted beforehand, the epoch is over only once that proves to be all of them.
        steps.ends_epoch = False
        return steps

    def _end_of_epoch(self) -> Steps | None:
        if self._count_rows() is None:
            return None
        return self._with_reports(Steps(self.start.epoch, self.step, ends_epoch=True))

    def _counted(self) -> int:
        self._row_count.note(super()._counted(), self.start.epoch)
        return self._reach

    def count_steps(self) -> int | None:
        total = self._row_count.total or self._count_rows()
        return None if total is None else self.route.share(total, self.start.view).steps

    def awaited(self) -> list[Job]:
        return self._ahead[0][2] if self._ahead else []

    def upcoming(self) -> Iterable[Job]:
        self._look_ahead()
        return [job for _, _, inputs in self._ahead for job in inputs if job.done is None]

    def close(self) -> None:
        super().close()
        while self._ahead:
            self.context.inputs.drop(self._ahead.popleft()[2])
