"""A feed's passes for a Lightning Trainer, and their place in its checkpoints.

They are counted apart from the feed's own passes, so a loop that one rank runs by itself leaves the ranks in step.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from shmfeed.client.cursor import Position
from shmfeed.client.steps import Steps
from shmfeed.protocol import View

if TYPE_CHECKING:
    from shmfeed.client.feed import Feed

Through = Callable[[Iterator[Any]], Iterator[Any]]
# More than the batches that are read and not yet trained on: Lightning and our copier each hold some.
MAX_AHEAD = 8


class Progress:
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
    def __init__(self, trainer: Any, steps: Steps, start: Position) -> None:
        self.steps, self.start, self.position = steps, start, start
        self.counter = trainer.fit_loop.epoch_loop.batch_progress
        self._processed_before = Progress(trainer).total["processed"]
        self._kept = MAX_AHEAD + trainer.accumulate_grad_batches
        self.taken = 0
        #: The position after so many batches. Steps that failed whole lie between some.
        self.after = {0: start}

    def read(self, feed: "Feed") -> Iterator[Any]:
        count = 0
        with closing(feed.read(self.start, plain=True, track=self, share=self.steps)) as batches:
            for batch in batches:
                count += 1
                self.after[count] = self.position
                self.after.pop(count - self._kept, None)
                yield batch
                del batch

    def trained_to(self, trainer: Any) -> Position:
        """After the last batch that has reached the weights, which is not the last one taken if its step raised."""
        fetcher, trained = trainer.fit_loop._data_fetcher, self.taken
        # A `training_step` that is given the iterator takes as many batches as it likes.
        if not hasattr(fetcher, "iterator_wrapper"):
            trained = min(self.counter.total.processed - self._processed_before, self.taken)
        # With `limit_train_batches`, Lightning's epoch ends before ours.
        if self.counter.is_last_batch and 0 < trained >= self.taken - len(getattr(fetcher, "batches", ())):
            return Position(self.start.epoch + 1)
        # A checkpoint does not hold the gradients that are being accumulated.
        accumulated = self.counter.current.processed % trainer.accumulate_grad_batches
        return self.after[max(trained - accumulated, min(self.after))]


class LightningPasses:
    def __init__(self) -> None:
        #: Whether a Trainer has divided the feed. Like a DataLoader, one with no rank stays whole for other readers.
        self.has_divided = False
        self._evaluations: Counter[View] = Counter()
        self._training: TrainingPass | None = None
        self._restored: object = None

    def next_pass(self, feed: "Feed", trainer: Any, through: Through) -> Iterator[Any]:
        """Lightning makes iterators that it never reads, so a pass takes its place only at its first batch."""
        steps = feed.share(for_trainer=True)
        self.has_divided = self.has_divided or steps.view.world_size > 1
        if not trainer.training:
            return through(self._evaluate(feed, trainer, steps))
        if trainer.fit_loop._combined_loader is not None:
            self._restore(feed, trainer, steps)
        return self._train(feed, trainer, steps, through)

    def _evaluate(self, feed: "Feed", trainer: Any, steps: Steps) -> Iterator[Any]:
        epoch = 0 if trainer.overfit_batches else self._evaluations[steps.view]
        self._evaluations[steps.view] += 1
        yield from feed.read(Position(epoch), plain=True, share=steps)

    def _train(self, feed: "Feed", trainer: Any, steps: Steps, through: Through) -> Iterator[Any]:
        start = steps.past_end(steps.taken_over(feed.trained, feed.steps))
        # After a stop at `max_steps`, Lightning finishes the epoch that was broken off, under the next one's number.
        is_finishing = feed.loaded and start != Position(start.epoch) and Progress(trainer).current["processed"]
        if not is_finishing:
            start = max(start, Position(trainer.current_epoch))
        if trainer.overfit_batches:
            start = start._replace(epoch=0)
        this = self._training = TrainingPass(trainer, steps, start)
        following = Position(start.epoch + 1)
        # Where the length is unknown, Lightning takes a batch ahead from iterators that it then drops.
        spent_at = 1 if feed.info.known_length else 2
        for batch in through(this.read(feed)):
            this.taken += 1
            if this.taken == spent_at:
                feed.go_to(following, loaded=False)
            at = this.after[this.taken]
            in_rows = Position(at.epoch, base=steps.rows_before(at))
            feed.note_handed_out(start.epoch, at if steps is feed.steps else in_rows)
            yield batch
            del batch
        feed.go_to(following, loaded=False)

    def state(self, feed: "Feed", trainer: Any) -> dict[str, Any]:
        this = self._training
        if this is None or feed.loaded or this.counter is not trainer.fit_loop.epoch_loop.batch_progress:
            return feed.save(feed.trained)
        return feed.save(this.trained_to(trainer), this.steps)

    def _restore(self, feed: "Feed", trainer: Any, steps: Steps) -> None:
        """Make the feed and Lightning agree on where a checkpoint goes on."""
        progress, loaders = Progress(trainer), trainer.fit_loop._combined_loader
        # Lightning does not pass on a state from the end of an epoch, nor any once it has set up its loaders early.
        stateful = [loader for loader in loaders.flattened if hasattr(loader, "load_state_dict")]
        for loader, saved in zip(stateful, progress.loader_states, strict=False):
            is_ours = getattr(loader, "_feed", loader) is feed and saved.get("pipeline") == feed.info.identity
            if is_ours and saved is not self._restored:
                self._restored = saved
                feed.load_state_dict(saved)
        if not (progress.is_restored and feed.loaded):
            return
        progress.forget_unfinished_step()
        at = steps.taken_over(feed.trained, feed.steps)
        if at != Position(at.epoch):
            progress.flags["is_last_batch"] = False
        # Its count is in the steps of the world size that saved it. Of several loaders, one sets the epoch's length.
        length = min(loaders.limits) if loaders._mode == "min_size" else max(loaders.limits)
        if not feed.info.known_length or length == math.inf:
            return
        if progress.flags["is_last_batch"]:
            progress.set_steps(length)
        elif len(loaders.flattened) == 1 or steps.count() == length:
            steps_left = steps.count(at.base) - at.step
            progress.set_steps(min(steps.count() - steps_left, length - 1))
