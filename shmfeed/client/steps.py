"""One rank's steps through the epochs: how many there are, which rows they stand for, and cursors on them."""

import threading
from typing import Any

from shmfeed.client import state
from shmfeed.client.cursor import END, Cursor, Position, Record, log
from shmfeed.client.supplier import Supplier
from shmfeed.errors import ServerError, UsageError
from shmfeed.protocol import View

# A server drops a client that asks for a step or an epoch past this.
STEP_LIMIT = 1 << 36


class Steps:
    def __init__(self, connection: Supplier, record: Record, view: View) -> None:
        self._connection, self._record, self._info, self.view = connection, record, connection.info, view
        self._lock = threading.Lock()
        self._parked: Cursor | None = None
        self._counts: dict[int, int] = {}
        #: The first batch of the latest pass over an object with hooks, by its epoch.
        self._witnesses: dict[int, state.Witness] = {}
        if self._info.hooked and view.world_size > 1 and not connection.shared:
            raise UsageError(
                "An object with epoch hooks may have shuffled itself differently in each rank. Run it once, with "
                "`shmfeed serve`, and use shmfeed.connect in each rank."
            )
        if view.world_size > 1 and not self._info.known_length:
            raise UsageError(
                "Several ranks need equal steps, but this generator's length is unknown. "
                "Give shmfeed.generator(fn, steps=N), with N a multiple of the world size."
            )
        if view.world_size > 1 or not self._info.counts:
            self.count()

    def count(self, base: int = 0) -> int:
        """The steps of an epoch from position `base`. Where that is unknown, those of epoch 0, by a pass over it."""
        if base not in self._counts:
            if self._info.counts and not self._counts:
                log.warning("shmfeed: counting the steps of an epoch, in one pass over the source.")
            self._counts[base] = self._measure(View(self.view.rank, self.view.world_size, base))
        return self._counts[base]

    @property
    def is_counted(self) -> bool:
        """Whether `count` holds for every epoch, and takes no pass over the source."""
        return self._info.known_length and bool(self._counts)

    def _measure(self, view: View) -> int:
        return self._connection.measure(view)

    # ---- Cursors

    def cursor(self, at: Position, repeat: bool) -> Cursor:
        self._connection.check()
        with self._lock:
            cursor, self._parked = self._parked, None
        if cursor and cursor.repeat == repeat and cursor.seek(at):
            return cursor
        if cursor:
            cursor.close()
        return Cursor(self._connection, self._record, self.view, at, repeat)

    def park(self, cursor: Cursor | None) -> None:
        """Its read-ahead serves the next pass, if that starts where this one stopped."""
        self._parked = cursor

    def is_end(self, at: Position) -> bool:
        """Whether the epoch has no batch at `at`."""
        if self.is_counted:
            return at.step >= self.count(at.base)
        cursor = self.cursor(at, False)
        ended = cursor.at_end()
        self.park(cursor)
        return ended

    def past_end(self, at: Position) -> Position:
        """The next epoch, where `at` is after the last batch of one whose end is learnt only by reaching it."""
        if self._info.counts and at != Position(at.epoch) and self.is_end(at):
            return Position(at.epoch + 1)
        return at

    # ---- Steps and rows

    def rows_before(self, at: Position) -> int:
        """The positions of the epoch's order that all ranks together have had."""
        return at.base + at.step * self._info.unit * self.view.world_size

    def after_rows(self, epoch: int, rows: int) -> Position:
        """The inverse of `rows_before`, whatever the world size was then."""
        steps, off_step = divmod(rows, self._info.unit * self.view.world_size)
        # A short tail has joined the round before, so the last step may start earlier than `steps` says.
        limit = self.count() if self.view.world_size > 1 else STEP_LIMIT
        at = Position(epoch, 0, rows) if off_step or steps >= limit else Position(epoch, steps)
        if rows and self.is_end(at):
            self._check_reached(epoch, rows)
            return Position(epoch + 1) if self._info.counts else at
        return at

    def taken_over(self, at: Position, other: "Steps") -> Position:
        """A position among the steps of another share, as one among these."""
        return at if other is self else self.after_rows(at.epoch, other.rows_before(at))

    def _check_reached(self, epoch: int, rows: int) -> None:
        """Raise if no pass gets that far. A short last batch counts as a whole one in a saved position."""
        unit = self._info.unit
        in_whole_batches = rows % unit == 0 or self._info.identity["drop_last"]
        last = max(rows - unit, 0) if in_whole_batches else rows - 1
        # Asked for a single rank, since one batch may not divide among several.
        missing = self._measure(View(base=last)) == 0 if self.is_counted else self.is_end(Position(epoch, 0, last))
        if missing:
            raise UsageError(
                f"Position {rows} is past the end of epoch {epoch}. The source has shrunk since it was saved, or "
                "the position was changed. Use the same source, or start without it."
            )

    # ---- Witnesses, for an object that may reorder itself

    def note_witness(self, at: Position, batch: Any) -> None:
        # The last step's batches depend on the world size.
        if self.view.world_size == 1 or at.step + 1 < self.count(at.base):
            position = self.rows_before(at) + self.view.rank * self._info.unit
            self._witnesses = {at.epoch: state.Witness(position, state.digest(batch))}

    def witness(self, epoch: int, position: int) -> state.Witness:
        try:
            return state.Witness(position, self.digest_at(epoch, position))
        except (ServerError, UsageError):
            # The server is gone, which is when a position is needed most.
            if epoch not in self._witnesses:
                raise
            return self._witnesses[epoch]

    def digest_at(self, epoch: int, position: int) -> str:
        cursor = Cursor(self._connection, self._record, View(), Position(epoch, 0, position), True)
        try:
            batch = cursor.next()
        finally:
            cursor.close()
        return state.digest(() if batch is None or batch is END else batch)
