"""What the planners share whose batches are gathered from inputs, a phase at a time.

The rows in a built-in block are known beforehand. Those in one of the user's batches are known only once it is
loaded, so a planner may have to wait, and an epoch's length may be learnt only at its end.
"""

from collections.abc import Iterable

from shmfeed.errors import DataError
from shmfeed.plan.phases import Phase, phases_over
from shmfeed.plan.planner import Context, Planner, Route, Start, Steps
from shmfeed.plan.regions import Job
from shmfeed.plan.shares import UNKNOWN
from shmfeed.plan.tasks import MakeBatches, Span


class PhasedPlanner(Planner):
    def __init__(self, route: Route, context: Context, start: Start) -> None:
        super().__init__(route, context, start)
        #: The positions that are accounted for, and whether that is all of them.
        self._reach, self._ended = 0, False
        #: The phases that are entered and not yet passed, and the inputs of each.
        self._phases: list[Phase] = []
        self._inputs: dict[int, list[Job]] = {}
        #: Reports of whole items that were skipped, for the next steps to carry.
        self._skipped: list[tuple[int, str]] = []

    def _enter_next_phase(self) -> bool:
        """False if that has to wait, or the input has ended. Raises the failure of an input."""
        raise NotImplementedError

    def _fell_short(self, count: int) -> Steps | None:
        """The input has ended before the next step's last position."""
        self.share = self._share_of(self._counted())
        return self.next_steps(count)

    def _enter(self, phase: Phase, inputs: list[Job]) -> None:
        """The planner takes over one want of each input."""
        self._reach = phase.end
        if phase.end > phase.start:
            self._phases.append(phase)
            self._inputs[phase.number] = inputs
        else:
            self.context.inputs.drop(inputs)

    def _leave_behind(self, position: int) -> None:
        while self._phases and self._phases[0].end <= position:
            self.context.inputs.drop(self._inputs.pop(self._phases.pop(0).number))

    def _cover(self, start: int, end: int, wished_end: int = 0) -> None:
        """Let go of what lies before `start`, and go on towards `end`, and then `wished_end`, as far as is known."""
        self._leave_behind(start)
        while self._reach < max(end, wished_end):
            # A failure belongs to the step that needs the input.
            if self._reach >= end and any(job.done and job.done.failure for job in self.awaited()):
                break
            if not self._enter_next_phase():
                break
            self._leave_behind(start)

    def _steps_for(self, span: Span) -> Steps | None:
        # Each further phase of a window would hold on to a quarter of it.
        self._cover(span.start, span.start + span.size, 0 if self.route.width else span.end)
        if self._reach < span.start + span.size:
            return self._fell_short(span.count) if self._ended else None
        phases: dict[int, Phase] = {}
        inputs: dict[Job, None] = {}
        most_inputs = self.context.inputs.space.size / 4 / max(self.context.input_estimate.size, 1)
        count = 0
        while count < span.count and (start := span.start + count * span.stride) + span.size <= self._reach:
            if count and len(inputs) > most_inputs and not self.route.width:
                break
            covering = phases_over(self._phases, start, start + span.size)
            for phase in covering:
                if phase.number not in phases:
                    phases[phase.number] = phase
                    inputs |= dict.fromkeys(self._inputs[phase.number])
            # Every further batch that ends within the same phase needs nothing more.
            count += 1 + (covering[-1].end - start - span.size) // (span.stride or UNKNOWN)
        self.context.inputs.want_again(inputs)
        work = MakeBatches(self.start.epoch, span.first(min(count, span.count)), list(phases.values()))
        return self._with_reports(self._planned(work, list(inputs)))

    def _with_reports(self, steps: Steps) -> Steps:
        steps.skipped, self._skipped = self._skipped, []
        return steps

    def _count_rows(self) -> int | None:
        """The positions of the epoch, by going through all its inputs. None while that is under way."""
        self._cover(UNKNOWN, UNKNOWN)
        return self._counted() if self._ended else None

    def _counted(self) -> int:
        if not self._reach:
            why = f" The first failure: {self._skipped[0][1]}" if self._skipped else ""
            raise DataError(
                f"The source is empty: it gave no rows in epoch {self.start.epoch}. If it is a generator, check that "
                f"its function makes a new iterator in each call, and does not return an exhausted one.{why}"
            )
        return self._reach

    def in_play(self) -> Iterable[Job]:
        return [*self.awaited(), *(job for inputs in self._inputs.values() for job in inputs)]

    def close(self) -> None:
        self._leave_behind(UNKNOWN)
