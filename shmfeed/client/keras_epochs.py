"""Which of a feed's batches make up the epochs of one `fit`, `evaluate`, `predict` or validation.

Within that call, an index always means the same batch. Whatever Keras peeks at, prefetches or abandons then makes no
difference to what it trains on. Each class has the `batches`, the `indices` that a new iterator of Keras's is to read,
and the `length` that Keras is told.
"""

import math

from shmfeed.client import groups
from shmfeed.client.core import FeedCore
from shmfeed.client.indexed import IndexedBatches, position_after
from shmfeed.client.position import STEP_LIMIT, Position
from shmfeed.errors import UsageError


class Evaluation:
    """Epoch 0, from its start, every time."""

    def __init__(self, core: FeedCore, steps: int | None) -> None:
        self.length = steps if steps and not core.info.known_length else core.share.count()
        self.indices = range(self.length)
        self.batches = IndexedBatches(core, Position(0), repeat=True)


class Training:
    """The feed's epochs end to end, cut into Keras's: at the same places, or else every `steps`."""

    def __init__(self, core: FeedCore, steps: int | None, *, first_epoch: int, steps_per_execution: int) -> None:
        self._core, self._together = core, 1
        self.length: int | None = None
        if steps and not (core.info.known_length and steps == core.share.count()):
            # Told no length, Keras goes on with one iterator from epoch to epoch, and finishes each execution.
            self._together = steps_per_execution
            self.steps_per_epoch = math.ceil(steps / steps_per_execution) * steps_per_execution
        else:
            self.length = self.steps_per_epoch = core.share.count()
        self.has_begun = False
        self._place(first_epoch)

    def _place(self, first_epoch: int) -> None:
        core, steps = self._core, self.steps_per_epoch
        our_length = core.share.count() if core.info.known_length else None
        if our_length is not None and self.length is not None:
            origin, self._steps_before = core.bookmark.fit_start(first_epoch), 0
            steps = core.share.steps_left(origin)
        else:
            start = core.bookmark.joined_start(first_epoch, steps, together=self._together, length=our_length)
            origin, self._steps_before = position_after(core, start.at, start.steps_to_skip), start.steps_before
            steps -= start.steps_done
        self.batches = IndexedBatches(core, origin, joined=True)
        #: The indices of Keras's current epoch.
        self.epoch = range(steps)

    @property
    def indices(self) -> range:
        return range(STEP_LIMIT) if self.length is None else self.epoch

    def begin_epoch(self, epoch: int) -> None:
        if self.has_begun:
            self.epoch = range(self.epoch.stop, self.epoch.stop + self.steps_per_epoch)
        else:
            # Callbacks may have restored the epoch, or the position, since the peek.
            self.batches.close()
            self._place(epoch)
            self._check_ranks_agree()
            self.has_begun = True
        # Nobody tells us of an interruption, after which the whole epoch counts as trained.
        self._note_trained(len(self.epoch), unfinished_fit=self)

    def finish(self, steps: int | None) -> None:
        """The fit has ended, after so many steps of its epoch, or after all."""
        if self._core.bookmark.unfinished_fit is self:
            self._note_trained(len(self.epoch) if steps is None else steps, unfinished_fit=None)
        self.batches.close()

    def position(self, steps: int) -> Position:
        """After so many steps of Keras's current epoch."""
        return self.batches.locate(self.epoch[:steps].stop)

    def _note_trained(self, steps: int, *, unfinished_fit: "Training | None") -> None:
        total = self._steps_before + self.epoch[:steps].stop
        self._core.bookmark.note_trained(self.position(steps), steps=total, unfinished_fit=unfinished_fit)

    def _check_ranks_agree(self) -> None:
        group, share, origin = groups.current(), self._core.share, self.batches.origin
        if group is None or group.name != "keras.distribution" or group.share != share.view:
            return
        places = groups.from_each_keras_process([origin.epoch, share.rows_before(origin)])
        if any(place != places[0] for place in places):
            raise UsageError(
                f"The processes would go on from different places in the data: {places}, as epoch and position. "
                "Restore the same weights in each, and give each one's keras_callback the file of the process that "
                "saved them, or a copy of it."
            )
