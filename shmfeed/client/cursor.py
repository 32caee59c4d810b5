"""A cursor: one open stream, read a batch at a time. It runs on from one epoch into the next."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from shmfeed import nest
from shmfeed.client.position import Position
from shmfeed.client.supplier import Series, Supplier
from shmfeed.errors import DataError, UserCodeError
from shmfeed.protocol import Failure, View
from shmfeed.values.sealed import Sealed

# Keras reads this many batches before it starts again from the first.
PEEKS = 2
# With this many batches in a row lost whole, and none delivered, the source is taken to be broken.
MAX_FAILED_AT_START = 100
MAX_LOGGED = 100
END = object()

log = logging.getLogger("shmfeed")


class BatchHistory:
    """What a feed has been sent, on any of its cursors: the structure of its batches, and reports of bad data."""

    def __init__(self) -> None:
        self.has_batch = False
        self.structure: nest.Structure = None
        self.last_report = ""
        self._reports, self._has_warned = 0, False

    def is_like_the_first(self, structure: nest.Structure) -> bool:
        if not self.has_batch:
            self.structure, self.has_batch = structure, True
        return structure == self.structure

    def report(self, report: str) -> None:
        self._reports, self.last_report = self._reports + 1, report
        level = logging.WARNING if self._reports <= MAX_LOGGED else logging.INFO
        more = " (further reports are at level INFO)" if self._reports == MAX_LOGGED else ""
        log.log(level, "shmfeed skipped bad data: %s%s", report, more)

    def warn_once(self, warning: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("shmfeed: %s", warning)


def _copied(batch: Any) -> Any:
    if isinstance(batch, Sealed):
        return Sealed(batch.structure, [leaf.copy() for leaf in batch.leaves])
    return nest.map_leaves(lambda leaf: leaf.copy(), batch)


class Cursor:
    def __init__(self, supplier: Supplier, history: BatchHistory, view: View, at: Position, *, repeat: bool) -> None:
        self._supplier, self._history, self._view, self.repeat = supplier, history, view, repeat
        #: What is left of the latest delivery. After that may come the end of the epoch, or a failure.
        self._batches: Iterator[Any] = iter(())
        self._left = 0
        self._begin_epoch(at)
        self._open()

    def _begin_epoch(self, at: Position) -> None:
        self.epoch, self.step, self.base = self._start = at
        self._failure: Failure | None = None
        self._ends_epoch, self._failed = False, 0
        # A generator cannot go back without being replayed, so copies of the first batches are kept for a peek.
        self._peeked: list[Any] | None = [] if self._supplier.info.replays else None

    def _open(self) -> None:
        view = View(self._view.rank, self._view.world_size, self.base)
        self._stream = self._supplier.open(view, self.epoch, self.step, repeat=self.repeat)
        self.close = weakref.finalize(self, self._supplier.shut, self._stream)

    @property
    def position(self) -> Position:
        """Of the next batch."""
        if self._ends_epoch and not self._left:
            return Position(self.epoch if self.repeat else self.epoch + 1)
        # This runs for each batch, and takes half the time of calling the class.
        return tuple.__new__(Position, (self.epoch, self.step, self.base))

    def seek(self, target: Position) -> bool:
        """Go to `target`, if that is cheaper than opening another stream."""
        if self._peeked and target == self._start:
            again = [_copied(batch) for batch in self._peeked[: self.step - target.step]]
            self._batches, self._left, self.step = chain(again, self._batches), self._left + len(again), target.step
        while self._supplier.info.endless and not self.repeat and self.position < target and not target.base:
            self.next()
        if self.position != target:
            return False
        if self.position != (self.epoch, self.step, self.base):
            self.next()
        return True

    def at_end(self) -> bool:
        """Whether the epoch has no further batch."""
        while not (self._left or self._ends_epoch or self._failure):
            self._take()
        return self._ends_epoch and not self._left

    def next(self) -> Any:
        """The next batch, None for one that failed whole and was skipped, or END once at each end of an epoch."""
        if not self._left:
            if self.at_end():
                if self._failed == self.step > 0:
                    raise self._all_failed()
                self._begin_epoch(self.position)
                return END
            if self._failure and not self._left:
                error = self._failure.error()
                error.add_note(f"This was step {self.step} of epoch {self.epoch}.")
                raise error
        batch = next(self._batches)
        self._left -= 1
        self.step += 1
        if not self._left:
            self._batches = iter(())
        if self._peeked is not None:
            taken = self.step - self._start.step
            if taken > PEEKS or batch is None:
                self._peeked = None
            elif taken > len(self._peeked):
                self._peeked.append(_copied(batch))
        if batch is None:
            self._failed += 1
            if self._failed == self.step >= MAX_FAILED_AT_START and not self._history.has_batch:
                raise self._all_failed()
        return batch

    def _all_failed(self) -> DataError:
        return DataError(
            f'Every sample of {self._failed} batches failed, which on_error="skip" does not cover. Fix the source. '
            f"The last failure: {self._history.last_report}"
        )

    def _take(self) -> None:
        while (delivery := self._supplier.take(self._stream)) is None:
            self.close()
            self._open()
        for report in delivery.reports:
            self._history.report(report)
        for warning in delivery.warnings:
            self._history.warn_once(warning)
        self._left, self._ends_epoch, self._failure = delivery.size, delivery.ends_epoch, delivery.failure
        self._batches = chain.from_iterable([self._checked(series) for series in delivery.series])

    def _checked(self, series: Series) -> Iterator[Any]:
        """Its batches, or an iterator that raises in their turn."""
        if series.is_gap or self._history.is_like_the_first(series.structure):
            return series.batches
        return map(self._refuse_structure, [series.structure])

    def _refuse_structure(self, structure: nest.Structure) -> None:
        raise UserCodeError(
            f"The structure of the batches changed at step {self.step} of epoch {self.epoch}, from "
            f"{nest.sketch(self._history.structure)} to {nest.sketch(structure)}. "
            "Return the same tuples and keys every time."
        )


class CursorPool:
    """Keeps each share's last cursor open. Its read-ahead serves the next pass, if that starts where it stopped."""

    def __init__(self, supplier: Supplier) -> None:
        self._supplier, self.history = supplier, BatchHistory()
        self._idle: dict[View, Cursor] = {}

    @contextmanager
    def borrow(self, view: View, at: Position, *, repeat: bool = False) -> Iterator[Cursor]:
        self._supplier.check()
        idle = self._idle
        cursor = idle.pop(view, None)
        try:
            if not (cursor and cursor.repeat == repeat and cursor.seek(at)):
                if cursor:
                    cursor.close()
                cursor = Cursor(self._supplier, self.history, view, at, repeat=repeat)
            yield cursor
        except BaseException as error:
            # A loop that stops early leaves its cursor sound. An error may come from the middle of a step.
            if cursor and not isinstance(error, GeneratorExit):
                cursor.close()
            raise
        finally:
            if cursor and cursor.close.alive and idle is self._idle and not self._supplier.closed:
                idle[view] = cursor

    def drop(self, view: View) -> None:
        self._idle.pop(view, None)

    def drop_all(self) -> None:
        """Those that are borrowed now are not taken back either."""
        stale, self._idle = self._idle, {}
        stale.clear()
