"""A feed's passes for a Lightning Trainer, and their place in its checkpoints.

They are counted apart from the feed's own passes, so a loop that one rank runs by itself leaves the ranks in step.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from operator import itemgetter
from typing import Any

from shmfeed.client.core import Convert, FeedCore
from shmfeed.client.position import Position
from shmfeed.client.share import Share
from shmfeed.protocol import View

# More than the batches that Lightning has taken and not yet trained on.
MAX_AHEAD = 8


class BatchProgress:
    """Lightning's count of training batches, to read and to change.

    Reading `estimated_stepping_batches` makes it set up its loaders early, while the count is still in the checkpoint.
    """

    def __init__(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        if saved := trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop"):
            self.flags = saved["epoch_loop.batch_progress"]
            self.total, self.current = self.flags["total"], self.flags["current"]
            self.loader_states = saved["state_dict"].get("combined_loader", [])
        else:
            self.flags = vars(loop.epoch_loop.batch_progress)
            self.total, self.current = vars(self.flags["total"]), vars(self.flags["current"])
            self.loader_states = loop._combined_loader_states_to_load
        self.is_restored = bool(saved) or loop.is_resuming

    def forget_unfinished_step(self) -> None:
        """Lightning would keep it in its totals, and then misread every later checkpoint."""
        if self.current["ready"] > self.current["processed"]:
            self.flags["is_last_batch"] = False
            for counts in (self.total, self.current):
                counts.update(dict.fromkeys(counts, counts["processed"]))

    def set_steps(self, steps: int) -> None:
        shift = steps - self.current["processed"]
        self.current.update({stage: count + shift for stage, count in self.current.items()})


class TrainingPass:
    def __init__(self, trainer: Any, share: Share, start: Position) -> None:
        self.share, self.start = share, start
        self.counter = trainer.fit_loop.epoch_loop.batch_progress
        self._processed_before = BatchProgress(trainer).total["processed"]
        self._kept = MAX_AHEAD + trainer.accumulate_grad_batches
        self.taken = 0
        #: The position after so many batches. Steps that failed whole lie between some.
        self._after = {0: start}

    def note_taken(self, after: Position) -> None:
        self.taken += 1
        self._after[self.taken] = after
        self._after.pop(self.taken - self._kept, None)

    def trained_to(self, trainer: Any) -> Position:
        """After the last batch that has reached the weights, which is not the last one taken if its step raised."""
        fetcher, trained = trainer.fit_loop._data_fetcher, self.taken
        # A `training_step` that is given the iterator takes as many batches as it likes.
        if not hasattr(fetcher, "iterator_wrapper"):
            trained = min(self.counter.total.processed - self._processed_before, self.taken)
        # With `limit_train_batches`, Lightning's epoch ends before ours.
        if self.counter.is_last_batch and 0 < trained >= self.taken - len(getattr(fetcher, "batches", ())):
            return self.start.next_epoch
        # A checkpoint does not hold the gradients that are being accumulated.
        accumulated = self.counter.current.processed % trainer.accumulate_grad_batches
        return self._after[max(trained - accumulated, min(self._after))]


class LightningPasses:
    def __init__(self, core: FeedCore) -> None:
        self._core = core
        self._evaluations: Counter[View] = Counter()
        self._training: TrainingPass | None = None
        self._restored: object = None

    def next_pass(self, trainer: Any, convert: Convert) -> Iterator[Any]:
        """Lightning makes iterators that it never reads, so a pass takes its place only at its first batch."""
        share = self._core.share_now(for_trainer=True)
        if share.view.world_size > 1:
            self._core.request.note_divided()
        if not trainer.training:
            return self._evaluate(trainer, share, convert)
        if trainer.fit_loop._combined_loader is not None:
            self._restore(trainer, share)
        return self._train(trainer, share, convert)

    def _evaluate(self, trainer: Any, share: Share, convert: Convert) -> Iterator[Any]:
        epoch = 0 if trainer.overfit_batches else self._evaluations[share.view]
        self._evaluations[share.view] += 1
        with closing(share.read(Position(epoch), may_skip=True)) as steps:
            yield from map(itemgetter(0), convert(steps))

    def _start(self, trainer: Any, share: Share) -> Position:
        bookmark = self._core.bookmark
        start = share.taken_over(bookmark.trained, self._core.share)
        if share.is_over(start):
            start = start.next_epoch
        # After a stop at `max_steps`, Lightning finishes the epoch that was broken off, under the next one's number.
        is_finishing = bookmark.is_loaded and start.is_mid_epoch and BatchProgress(trainer).current["processed"]
        if not is_finishing:
            start = max(start, Position(trainer.current_epoch))
        return start._replace(epoch=0) if trainer.overfit_batches else start

    def _train(self, trainer: Any, share: Share, convert: Convert) -> Iterator[Any]:
        core, start = self._core, self._start(trainer, share)
        this = self._training = TrainingPass(trainer, share, start)
        # Where the length is unknown, Lightning takes a batch ahead from iterators that it then drops.
        spent_at = 1 if core.has_length else 2
        with closing(share.read(start, may_skip=True)) as steps:
            for batch, after in convert(steps):
                this.note_taken(after)
                if this.taken == spent_at:
                    core.bookmark.note_trained(start.next_epoch)
                in_rows = Position(after.epoch, base=share.rows_before(after))
                core.bookmark.hand_to_trainer(start.epoch, after if share is core.share else in_rows)
                yield batch
                del batch
        core.bookmark.note_trained(start.next_epoch)

    def state(self, trainer: Any) -> dict[str, Any]:
        this, bookmark = self._training, self._core.bookmark
        if this is None or bookmark.is_loaded or this.counter is not trainer.fit_loop.epoch_loop.batch_progress:
            return self._core.share.save(bookmark.trained)
        return this.share.save(this.trained_to(trainer))

    def _restore(self, trainer: Any, share: Share) -> None:
        """Make the feed and Lightning agree on where a checkpoint goes on."""
        core, progress, loaders = self._core, BatchProgress(trainer), trainer.fit_loop._combined_loader
        # Lightning does not pass on a state from the end of an epoch, nor any once it has set up its loaders early.
        stateful = [loader for loader in loaders.flattened if hasattr(loader, "load_state_dict")]
        for loader, saved in zip(stateful, progress.loader_states, strict=False):
            is_ours = getattr(loader, "_core", None) is core and saved.get("pipeline") == core.info.identity
            if is_ours and saved is not self._restored:
                self._restored = saved
                core.load(saved)
        if not (progress.is_restored and core.bookmark.is_loaded):
            return
        progress.forget_unfinished_step()
        at = share.taken_over(core.bookmark.trained, core.share)
        if at.is_mid_epoch:
            progress.flags["is_last_batch"] = False
        # Its count is in the steps of the world size that saved it. Of several loaders, one sets the epoch's length.
        length = min(loaders.limits) if loaders._mode == "min_size" else max(loaders.limits)
        if not core.info.known_length or length == math.inf:
            return
        if progress.flags["is_last_batch"]:
            progress.set_steps(length)
        elif len(loaders.flattened) == 1 or share.count() == length:
            progress.set_steps(min(share.count() - share.steps_left(at), length - 1))
