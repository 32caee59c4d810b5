"""A feed's batches by index, for Keras, which peeks at them, reads ahead and starts over as it likes."""

import threading
from contextlib import closing
from typing import Any

from shmfeed.client.core import FeedCore
from shmfeed.client.position import Position
from shmfeed.client.share import Steps
from shmfeed.values.parts import PLAIN
from shmfeed.values.sealed import opened


class IndexedBatches:
    """The batches from `origin` on. They come quickly where they are asked for in order, on one stream.

    With `joined`, the epochs follow each other end to end. With `repeat`, the first is read ahead again.
    """

    def __init__(self, core: FeedCore, origin: Position, *, joined: bool = False, repeat: bool = False) -> None:
        self._core, self.origin, self._joined, self.repeat = core, origin, joined, repeat
        # TensorFlow asks from its own threads.
        self._lock = threading.RLock()
        self._steps: Steps | None = None
        #: The index and the epoch that `_steps` has reached.
        self._next = self._epoch = 0
        #: For each epoch of unknown length that has been reached: the index at which it starts, and that position.
        self._starts = [(0, origin)]

    def locate(self, index: int) -> Position:
        """The position of a step, or of the end of an epoch where the epoch is not known to end there."""
        share = self._core.share
        if self._joined and self._core.info.known_length:
            return self.origin.later(index, left=share.steps_left(self.origin), length=share.count())
        first, at = self._start_before(index)
        return at.later(index - first)

    def _start_before(self, index: int) -> tuple[int, Position]:
        return next(start for start in reversed(self._starts) if start[0] <= index)

    def _read_from(self, index: int, at: Position) -> None:
        self.close()
        self._next, self._epoch, self._steps = index, at.epoch, self._core.read(at, repeat=self.repeat)

    def get(self, index: int) -> Any:
        """Raises StopIteration past the end of the epoch, unless epochs are joined."""
        with self._lock:
            # Where lengths are unknown, the only way to a step is through those before it.
            walks = self._joined and not self._core.info.known_length
            if self._steps is None or index < self._next or (index > self._next and not walks):
                first, at = self._start_before(index) if walks else (index, self.locate(index))
                self._read_from(first, at)
            try:
                while self._next < index:
                    self._take()
                return self._take()
            except BaseException:
                self.close()
                raise

    def _take(self) -> Any:
        while self._steps and (step := next(self._steps, None)) is None:
            if not self._joined:
                raise StopIteration
            following = Position(self._epoch + 1)
            if not self._core.info.known_length and following > self._starts[-1][1]:
                self._starts.append((self._next, following))
            self._read_from(self._next, following)
        assert step is not None
        self._next += 1
        return opened(step[0], PLAIN)

    def close(self) -> None:
        with self._lock:
            if self._steps:
                self._steps.close()
            self._steps = None


def position_after(core: FeedCore, origin: Position, steps: int) -> Position:
    """So many steps on, through as many epochs as that takes. Those of unknown length are read to find their ends."""
    with closing(IndexedBatches(core, origin, joined=True)) as batches:
        if steps and not core.info.known_length:
            batches.get(steps)
        return batches.locate(steps)
