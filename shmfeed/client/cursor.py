"""A cursor: one open stream, read a batch at a time. It runs on from one epoch into the next."""

import logging
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from shmfeed import nest
from shmfeed.client.supplier import Delivery, Series, Supplier
from shmfeed.errors import DataError, UserCodeError
from shmfeed.protocol import View

# Keras reads this many batches before it starts again from the first.
PEEKS = 2
# With this many batches in a row lost whole, and none delivered, the source is taken to be broken.
MAX_FAILED_AT_START = 100
MAX_LOGGED = 100
END = object()

log = logging.getLogger("shmfeed")


class Position(NamedTuple):
    epoch: int
    step: int = 0
    #: The positions of the epoch that were used up before a resume. Steps count from there.
    base: int = 0


class Record:
    """What a feed has seen, on any of its cursors."""

    def __init__(self) -> None:
        self.structure: nest.Structure = None
        self.has_batch = False
        self.reports = 0
        self.last_report = ""


class Cursor:
    def __init__(self, connection: Supplier, record: Record, view: View, at: Position, repeat: bool) -> None:
        self._connection, self._record, self._view, self.repeat = connection, record, view, repeat
        self.epoch, self.step, self.base = at
        self._open()
        self._failed = 0
        # A generator cannot go back without being replayed, so copies of the first batches are kept for a peek.
        self._start, self._first = at, list[Any]() if connection.info.replays else None

    def _open(self) -> None:
        view = View(self._view.rank, self._view.world_size, self.base)
        self._number = self._connection.open(view, self.epoch, self.step, repeat=self.repeat)
        self.close = weakref.finalize(self, self._connection.shut, self._number)
        self._batches: Iterator[Any] = iter(())
        self._parcel: Delivery | None = None
        self._left = 0

    @property
    def position(self) -> Position:
        """Of the next batch."""
        if self._parcel and self._parcel.ends_epoch and not self._left:
            return Position(self.epoch + (not self.repeat))
        return Position(self.epoch, self.step, self.base)

    def seek(self, target: Position) -> bool:
        """Go to `target`, if that is cheaper than opening another stream."""
        if self._first and target == self._start and self.epoch == target.epoch:
            again = [
                nest.map_leaves(lambda leaf: leaf.copy(), batch) for batch in self._first[: self.step - target.step]
            ]
            self._batches, self._left, self.step = (
                chain(again, self._batches),
                self._left + len(again),
                target.step,
            )
        while self._connection.info.endless and not self.repeat and self.position < target and not target.base:
            self.next()
        if self.position != target:
            return False
        if self.position != (self.epoch, self.step, self.base):
            self.next()
        return True

    def at_end(self) -> bool:
        """Whether the epoch has no further batch."""
        while not (self._left or (self._parcel and (self._parcel.ends_epoch or self._parcel.failure))):
            self._take()
        return not self._left and self._parcel is not None and self._parcel.ends_epoch

    def next(self) -> Any:
        """The next batch, None for one that failed whole and was skipped, or END once at each end of an epoch."""
        if not self._left:
            if self.at_end():
                return self._turn()
            if not self._left and self._parcel and self._parcel.failure:
                error = self._parcel.failure.error()
                error.add_note(f"This was step {self.step} of epoch {self.epoch}.")
                raise error
        batch = next(self._batches)
        self._left -= 1
        self.step += 1
        if not self._left:
            self._batches = iter(())
        if self._first is not None:
            self._keep(batch)
        if batch is None:
            self._failed += 1
            if self._failed == self.step >= MAX_FAILED_AT_START and not self._record.has_batch:
                raise self._all_failed()
        return batch

    def _keep(self, batch: Any) -> None:
        assert self._first is not None
        taken = self.step - self._start.step
        if taken > PEEKS or batch is None:
            self._first = None
        elif taken > len(self._first):
            self._first.append(nest.map_leaves(lambda leaf: leaf.copy(), batch))

    def _turn(self) -> object:
        if self._failed == self.step > 0:
            raise self._all_failed()
        self.epoch, self.step, self.base = self.position
        self._parcel, self._failed = None, 0
        self._start, self._first = self.position, [] if self._connection.info.replays else None
        return END

    def _all_failed(self) -> DataError:
        return DataError(
            f'Every sample of {self._failed} batches failed, which on_error="skip" does not cover. Fix the source. '
            f"The last failure: {self._record.last_report}"
        )

    def _take(self) -> None:
        while (parcel := self._connection.take(self._number)) is None:
            self.close()
            self._open()
        for report in parcel.reports:
            self._report(report)
        self._parcel, self._left = parcel, parcel.size
        self._batches = chain.from_iterable([self._checked(series) for series in parcel.series])

    def _checked(self, series: Series) -> Iterator[Any]:
        record = self._record
        if not (series.is_gap or record.has_batch):
            record.structure, record.has_batch = series.structure, True
        if series.is_gap or series.structure == record.structure:
            return series.batches
        return iter(lambda: self._changed_structure(series.structure), END)

    def _changed_structure(self, structure: nest.Structure) -> None:
        raise UserCodeError(
            f"The structure of the batches changed at step {self.step} of epoch {self.epoch}, from "
            f"{nest.sketch(self._record.structure)} to {nest.sketch(structure)}. "
            "Return the same tuples and keys every time."
        )

    def _report(self, report: str) -> None:
        record = self._record
        record.reports, record.last_report = record.reports + 1, report
        if record.reports <= MAX_LOGGED:
            more = " (further reports are at level INFO)" if record.reports == MAX_LOGGED else ""
            log.warning("shmfeed skipped bad data: %s%s", report, more)
        else:
            log.info("shmfeed skipped bad data: %s", report)
