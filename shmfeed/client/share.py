"""One rank's share of the epochs: how many steps it has, which rows they stand for, and its batches."""

from collections.abc import Generator
from contextlib import closing
from typing import Any, TypeAlias

from shmfeed.client import state
from shmfeed.client.cursor import END, Cursor, CursorPool, log
from shmfeed.client.position import STEP_LIMIT, Position
from shmfeed.client.supplier import Supplier
from shmfeed.errors import DataError, ServerError, UsageError
from shmfeed.protocol import View

#: Batches, each with the position after it. That lets an adapter read ahead, and still say what it has handed out.
Steps: TypeAlias = Generator[tuple[Any, Position], None, None]


class Share:
    def __init__(self, supplier: Supplier, cursors: CursorPool, view: View) -> None:
        self._supplier, self._cursors, self._info, self.view = supplier, cursors, supplier.info, view
        self._step_rows = self._info.unit * view.world_size
        self._counts: dict[int, int] = {}
        #: The first batch of the latest pass over an object with hooks, by its epoch.
        self._witnesses: dict[int, state.Witness] = {}
        if self._info.hooked and view.world_size > 1 and not supplier.shared:
            raise UsageError(
                "An object with epoch hooks may have shuffled itself differently in each rank. Run it once, with "
                "`shmfeed serve`, and use shmfeed.connect in each rank."
            )
        if self._info.indivisible and view.world_size > 1:
            raise UsageError(self._info.indivisible)
        if self._info.known_length and (view.world_size > 1 or not self._info.counts):
            self.count()

    def read(self, at: Position, *, repeat: bool = False, may_skip: bool = False) -> Steps:
        """From `at` to the end of its epoch.

        With `repeat`, the same epoch is read ahead again, and not the next. With `may_skip`, a lone rank passes over
        a batch that failed whole.
        """
        if self._supplier.begin_pass(at.epoch):
            self._cursors.drop_all()
        hooked, counts, hinted = self._info.hooked, self._info.counts, self.hinted_steps
        with self._cursors.borrow(self.view, at, repeat=repeat) as cursor:
            while (batch := cursor.next()) is not END:
                if batch is None:
                    if may_skip and self.view.world_size == 1:
                        continue
                    raise DataError(
                        f"Every sample of step {cursor.step - 1} in epoch {cursor.epoch} failed, and only a plain "
                        "loop on one rank may pass over a step. Fix the data, or use larger batches. "
                        f"{self._cursors.history.last_report}"
                    )
                if hooked and cursor.step == at.step + 1:
                    self._note_witness(at, batch)
                if cursor.step == hinted or (counts and self.is_counted and cursor.step == self.count(at.base)):
                    # The end comes in a notice of its own, which a loop that stops here would never take.
                    cursor.at_end()
                yield batch, cursor.position
                del batch

    # ---- Lengths

    def count(self, base: int = 0) -> int:
        """The steps of an epoch from row `base`. Where that is unknown, those of epoch 0, by a pass over it."""
        if base not in self._counts:
            if self._info.counts and not self._counts:
                log.warning("shmfeed: counting the steps of an epoch, in one pass over the source.")
            self._counts[base] = self._supplier.measure(View(self.view.rank, self.view.world_size, base))
        return self._counts[base]

    @property
    def is_counted(self) -> bool:
        """Whether `count` holds for every epoch, and takes no pass over the source."""
        return self._info.known_length and bool(self._counts)

    @property
    def hinted_steps(self) -> int | None:
        """What a DataLoader over an iterable would give as its length. The epoch ends where the iterable does."""
        if self._info.hinted_samples is None:
            return None
        batch_size, drop_last = self._info.identity["loader"]
        rounds, rest = divmod(self._info.hinted_samples, batch_size * self.view.world_size)
        return int(rounds + (rest >= self.view.world_size and not drop_last))

    def steps_left(self, at: Position) -> int:
        return self.count(at.base) - at.step

    def is_end(self, at: Position) -> bool:
        """Whether the epoch has no batch at `at`."""
        if self.is_counted:
            return self.steps_left(at) <= 0
        with self._cursors.borrow(self.view, at) as cursor:
            return cursor.at_end()

    def is_over(self, at: Position) -> bool:
        """Whether `at` is after the last batch of an epoch whose end is learnt only by reaching it."""
        return self._info.counts and at.is_mid_epoch and self.is_end(at)

    # ---- Steps and rows

    def rows_before(self, at: Position) -> int:
        """The rows of the epoch's order that all ranks together have had."""
        return at.rows_before(self._step_rows)

    def after_rows(self, epoch: int, rows: int) -> Position:
        length = STEP_LIMIT
        if self.view.world_size > 1:
            # Where the length is unknown, any step may be the last, and so the steps count from these rows.
            length = self.count() if self._info.known_length else 0
        at = Position.after_rows(epoch, rows, step_rows=self._step_rows, length=length)
        if rows and self.is_end(at):
            self._check_reached(epoch, rows)
            return at.next_epoch if self._info.counts else at
        return at

    def taken_over(self, at: Position, other: "Share") -> Position:
        """A position among the steps of another share, as one among these."""
        return at if other is self else self.after_rows(at.epoch, other.rows_before(at))

    def _check_reached(self, epoch: int, rows: int) -> None:
        """Raise if no pass gets that far. A short last batch counts as a whole one in a saved position."""
        unit = self._info.unit
        in_whole_batches = rows % unit == 0 or self._info.identity["drop_last"]
        last = Position(epoch, base=max(rows - unit, 0) if in_whole_batches else rows - 1)
        # Asked for a single rank, since one batch may not divide among several.
        if self.is_counted:
            missing = self._supplier.measure(View(base=last.base)) == 0
        else:
            with closing(self._lone_cursor(last)) as cursor:
                missing = cursor.at_end()
        if missing:
            raise UsageError(
                f"Position {rows} is past the end of epoch {epoch}. The source has shrunk since it was saved, or "
                "the position was changed. Use the same source, or start without it."
            )

    def _lone_cursor(self, at: Position) -> Cursor:
        return Cursor(self._supplier, self._cursors.history, View(), at, repeat=True)

    # ---- Saved positions. An object with hooks may reorder itself, so its positions have a witness.

    def save(self, at: Position) -> dict[str, Any]:
        rows = self.rows_before(at)
        witness = self._witness(at.epoch, rows) if self._info.hooked and rows else None
        return state.dump(state.State(state.VERSION, at.epoch, rows, self._info.identity, witness))

    def find(self, saved: state.State) -> Position:
        at = self.after_rows(saved.epoch, saved.position)
        if saved.witness and saved.witness.digest != self._digest_at(saved.epoch, saved.witness.position):
            raise UsageError(
                "The source's next item is not the one that followed when this position was saved: it has "
                "reordered itself. Seed it before it is made (`shmfeed serve` does), or start at a new epoch."
            )
        return at

    def _note_witness(self, at: Position, batch: Any) -> None:
        # The last step's batches depend on the world size.
        if self.view.world_size == 1 or self.steps_left(at) > 1:
            row = self.rows_before(at) + self.view.rank * self._info.unit
            self._witnesses = {at.epoch: state.Witness(row, state.digest(batch))}

    def _witness(self, epoch: int, row: int) -> state.Witness:
        try:
            return state.Witness(row, self._digest_at(epoch, row))
        except (ServerError, UsageError):
            # The server is gone, which is when a position is needed most.
            if epoch not in self._witnesses:
                raise
            return self._witnesses[epoch]

    def _digest_at(self, epoch: int, row: int) -> str:
        with closing(self._lone_cursor(Position(epoch, base=row))) as cursor:
            batch = cursor.next()
        return state.digest(() if batch is None or batch is END else batch)
