"""Where a feed is in its data. Nothing here does I/O: whoever needs an epoch's length is given it.

A feed has two places. What was *handed out* is where a loop of the user's own goes on, and what `state_dict` saves.
What was *trained* is where a trainer goes on, which reads ahead and peeks, and so cannot be followed batch by batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmfeed.errors import UsageError

# A server drops a client that asks for a step or an epoch past this.
STEP_LIMIT = 1 << 36


class Position(NamedTuple):
    """A step of one share. `step_rows` below is the rows of an epoch's order that all ranks together take in one."""

    epoch: int
    step: int = 0
    #: The rows of the epoch that were used up before a resume. Steps count from there.
    base: int = 0

    @classmethod
    def after_rows(cls, epoch: int, rows: int, *, step_rows: int, length: int) -> "Position":
        """The inverse of `rows_before`, whatever the world size was then. A whole epoch now has `length` steps."""
        steps, off_step = divmod(rows, step_rows)
        # A short tail has joined the round before, so the last step may start earlier than `steps` says.
        return cls(epoch, base=rows) if off_step or steps >= length else cls(epoch, steps)

    def rows_before(self, step_rows: int) -> int:
        return self.base + self.step * step_rows

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.step or self.base)

    @property
    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1)

    def later(self, steps: int, *, left: int = STEP_LIMIT, length: int = STEP_LIMIT) -> "Position":
        """So many steps on, where `left` are left of this epoch, and each epoch after it has `length`."""
        if steps < left:
            return self._replace(step=self.step + steps)
        epochs, step = divmod(steps - left, length)
        return Position(self.epoch + 1 + epochs, step)


@dataclass
class Pass:
    start: Position
    #: Whether it starts where the one before did, which was a peek.
    is_second_try: bool = False
    taken: int = 0
    complete: bool = False
    is_closed: bool = False

    @property
    def is_peek(self) -> bool:
        return self.taken <= 1 and not self.is_second_try


class JoinedStart(NamedTuple):
    """Where a fit starts that joins the feed's epochs end to end, and cuts them into its own."""

    at: Position
    #: The fit's steps from the start of epoch 0, which count where lengths are unknown.
    steps_before: int
    #: Those of its first epoch that were trained before a resume.
    steps_done: int = 0
    #: How many steps after `at` it is, where only reading them can tell which epoch that is.
    steps_to_skip: int = 0


class Bookmark:
    """The one owner of a feed's position. Others read its fields, and tell it what has happened."""

    def __init__(self) -> None:
        #: After the last batch handed out.
        self.handed_out = Position(0)
        self._pass: Pass | None = None
        #: Where the next `fit` goes on from, if later than its first epoch.
        self.trained = Position(0)
        #: Its steps from the start of epoch 0, where epochs of unknown length were joined.
        self._trained_steps = 0
        #: Whether it was loaded, and not reached by training.
        self.is_loaded = False
        #: The steps that were left there of the trainer's epoch, where what was loaded says so.
        self._steps_left: int | None = None
        #: Whether it is the epoch after one that a loop had broken off, or whose length is unknown.
        self._follows_break = False
        #: The Keras fit that is under way, or was interrupted.
        self.unfinished_fit: Any = None

    def load(self, at: Position, *, steps_left: int | None = None, follows_break: bool = False) -> None:
        """Make the next pass, or the next `fit`, go on from `at`."""
        self.note_trained(at, unfinished_fit=self.unfinished_fit)
        self.is_loaded, self._steps_left, self._follows_break = True, steps_left, follows_break

    def change_share(self, convert: Callable[[Position], Position]) -> None:
        """Count in the steps of another share, in which `convert` finds the same rows."""
        at = self.handed_out
        if self._pass:
            # No rank has trained on a pass that was left unfinished outside the group.
            at = self._pass.start.next_epoch if self._pass.complete else self._pass.start
        self.handed_out, self.trained, self._pass = convert(at), convert(self.trained), None

    # ---- The user's own passes

    @property
    def is_resuming(self) -> bool:
        """Whether the next pass starts in mid-epoch."""
        return self._pass is None and self.handed_out.is_mid_epoch

    @property
    def is_broken_off(self) -> bool:
        """Whether a loop has left its pass in mid-epoch, so that a lone rank's next pass is the epoch after."""
        last = self._pass
        return last is not None and last.is_closed and not (last.complete or last.is_peek)

    def set_epoch(self, epoch: int) -> None:
        self._follows_break = False
        if not (self.is_resuming and self.handed_out.epoch == epoch):
            self.handed_out, self._pass = Position(epoch), None

    def begin_pass(self, *, several_ranks: bool, epoch_is_over: bool = False) -> Pass:
        """Where a pass starts follows from how far the one before it got.

        `epoch_is_over` says that no batch is left where a resumed pass would start.
        """
        before = self._pass
        if before is None:
            this = Pass(self.handed_out.next_epoch if epoch_is_over else self.handed_out)
        elif before.complete:
            this = Pass(before.start.next_epoch)
        elif several_ranks and before.is_second_try:
            raise UsageError(
                "Two passes in a row were left unfinished, so ranks could fall out of step, or never get "
                "past this epoch. Choose the epoch yourself: call set_epoch(e) before each pass."
            )
        elif several_ranks or before.is_peek:
            this = Pass(before.start, is_second_try=True)
        else:
            this = Pass(before.start.next_epoch)
        self._pass, self.handed_out = this, this.start
        return this

    def skip(self, this: Pass, steps: int, *, length: int) -> None:
        """Start a pass after so many steps of its epoch, of which a whole one has `length`."""
        epoch = this.start.epoch
        # What was saved once an epoch was over says the next one, where the caller counts the steps of that one.
        is_at_loaded_edge = self.is_loaded and epoch > 0 and this.start == self.trained == Position(epoch)
        if is_at_loaded_edge and (steps == length or (steps and self._follows_break)):
            epoch -= 1
        this.start = self.handed_out = Position(epoch, min(steps, length))

    def hand_out(self, this: Pass, after: Position) -> None:
        self.handed_out = after
        this.taken += 1
        # One batch may be only a peek, also where it is the whole epoch.
        this.complete = after.epoch > this.start.epoch and this.taken > 1

    def close_pass(self, this: Pass) -> None:
        this.is_closed = True

    def end_pass(self, this: Pass) -> None:
        self.handed_out, this.complete = this.start.next_epoch, True

    # ---- Trainers

    def fit_start(self, first_epoch: int) -> Position:
        """Where a fit of whole epochs starts: at its first epoch, or where the feed has trained to if that is later."""
        # An epoch that an earlier fit broke off is left behind. One that was loaded is finished.
        broken_off = self.trained.is_mid_epoch and not self.is_loaded
        return max(Position(first_epoch), self.trained.next_epoch if broken_off else self.trained)

    def joined_start(self, first_epoch: int, steps: int, *, together: int, length: int | None) -> JoinedStart:
        """The same for a fit whose epochs have `steps`, run `together` at a time. Ours have `length`, if known."""
        before = first_epoch * steps
        if self.is_loaded and self.trained != Position(0):
            done = max(steps - self._steps_left, 0) if self._steps_left else 0
            done -= done % together
            return JoinedStart(self.trained, before + done, steps_done=done)
        if length is not None:
            return JoinedStart(max(Position(0).later(before, left=length, length=length), self.trained), before)
        skip = max(before - self._trained_steps, 0)
        return JoinedStart(self.trained, self._trained_steps + skip, steps_to_skip=skip)

    def note_trained(self, at: Position, *, steps: int = 0, unfinished_fit: Any = None) -> None:
        """All before `at` counts as trained on, by any later pass or `fit`."""
        self.handed_out, self.trained, self._trained_steps = at, at, steps
        self.is_loaded, self.unfinished_fit = False, unfinished_fit
        self._pass = self._steps_left = None

    def hand_to_trainer(self, epoch: int, after: Position) -> None:
        """A trainer has had a batch of that epoch, so the user's next pass is the epoch after."""
        self.handed_out, self._pass = after, Pass(Position(epoch), complete=True)
