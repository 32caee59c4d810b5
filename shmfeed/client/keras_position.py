"""The callback that keeps the data's position beside Keras's checkpoints.

Weights are saved at moments that we do not choose, and a process may die between their file and ours. So just
before each save, the file gains the position under a fingerprint of those weights, and restored weights are looked
up there. Weights that were saved in a way that we cannot see are placed by their optimizer's step count, but only
over steps at which that count was seen to follow the batches.
"""

import os
from contextlib import closing
from typing import Any

import keras

from shmfeed.client import groups, keras_frames, keras_weights
from shmfeed.client.cursor import Position
from shmfeed.client.feed import Feed
from shmfeed.client.keras_adapter import Reader, Run
from shmfeed.client.keras_checkpoint import MAX_ANCHORS, MAX_SAVES, Anchor, CheckpointFile, Save
from shmfeed.errors import UsageError


class SavePosition(keras.callbacks.Callback):  # type: ignore[misc]
    # Methods that run at each step use `_model`: under JAX, `model` puts every variable back first.

    def __init__(self, feed: Feed, path: "str | os.PathLike[str]") -> None:
        super().__init__()
        self._feed, self._file = feed, CheckpointFile(path)
        #: The fit's Run, from its first step on.
        self._run: Run | None = None
        self._backup: Any = None
        self._anchored = False

    def on_train_begin(self, logs: object = None) -> None:
        if call := keras_frames.calling():
            # Last of all, once other callbacks have restored the weights.
            call.callbacks.callbacks.append(keras.callbacks.LambdaCallback(on_train_begin=lambda _: self._begin(call)))

    def _begin(self, call: keras_frames.Call) -> None:
        others = [other for other in call.callbacks.callbacks if other is not self]
        # From now on first of all, so that each step is noted before another callback saves it.
        call.callbacks.callbacks = [self, *others]
        self._backup = next((other for other in others if isinstance(other, keras.callbacks.BackupAndRestore)), None)
        self._saved, self._run = self._file.read(), None
        self._is_shared = self._feed.view.world_size > 1 or groups.current() is not None
        self._restore(call)
        keras_weights.before_saving(self.model, self._note_save)

    # ---- Restoring

    def _restore(self, call: keras_frames.Call) -> None:
        feed, model, anchors = self._feed, self.model, self._saved.anchors
        from_backup = self._backup is not None and keras_weights.has_backup(self._backup)
        has_trained = any(map(keras_weights.has_stepped, keras_weights.optimizers(model)))
        # A feed that was given a position, or has trained in this process and was not interrupted, knows its place.
        knows_its_place = not from_backup and feed.trained != Position(0) and not feed.fitting
        if knows_its_place and feed.loaded:
            return
        save = self._find_save()
        # Unless the weights have gone back since.
        if knows_its_place and (save is None or save.state == feed.save(feed.trained)):
            return
        if not (save or from_backup) and (not anchors or (self._backup and not has_trained)):
            return
        if save:
            feed.load_state_dict(save.state)
            feed.steps_left = save.steps_left
            if from_backup:
                # Keras writes its own number after the weights, and forgets it in the epoch that follows a restore.
                model._initial_epoch = save.epoch
        elif found := self._find_by_count(model._initial_epoch if from_backup else None):
            self._go_on_from(*found, call, from_backup=from_backup)
        elif not from_backup and (not has_trained or keras_weights.is_watched(model)):
            # A new model, or the very one whose fit was interrupted.
            self._go_on_from(anchors[-1], self._saved.steps, call, from_backup=False)
        elif not (from_backup and self._backup.save_freq == "epoch"):
            raise UsageError(
                f"{self._file.path} does not say which batches these weights have seen. Restore weights that "
                "model.save, model.save_weights or a Keras callback wrote while keras_callback was in use. Or go on "
                "from the start of an epoch: load the weights yourself, move that file and any backup away, and pass "
                "initial_epoch to fit."
            )

    def _find_save(self) -> Save | None:
        if not self._saved.saves:
            return None
        model, *within = keras_weights.parts(self.model)
        if whole := self._find_save_of(model):
            return whole
        saves = [save for part in within if (save := self._find_save_of(part))]
        if any(save.state != saves[0].state for save in saves):
            raise UsageError(
                f"{self._file.path} says that the parts of this model were saved at different steps, so no position "
                "suits them all. Restore parts that were saved together, or move that file away and pass "
                "initial_epoch to fit."
            )
        return saves[0] if saves else None

    def _find_save_of(self, part: Any) -> Save | None:
        weights, optimizers = keras_weights.fingerprint(self.model, part)
        alike = [save for save in self._saved.saves if save.weights == weights]
        exact = [save for save in alike if save.optimizers == optimizers]
        return (exact or alike)[-1] if alike else None

    def _find_by_count(self, last_epoch: int | None) -> tuple[Anchor, int] | None:
        """The anchor before these weights and the steps from it, where the optimizer's count shows them."""
        model, iterations = self.model, keras_weights.iterations(self.model)
        earlier = [anchor for anchor in self._saved.anchors if anchor.iterations <= iterations]
        if last_epoch is not None:
            earlier = [anchor for anchor in earlier if anchor.epoch <= last_epoch or anchor.counted_steps is not None]
        if not (iterations and earlier):
            return None
        anchor = earlier[-1]
        steps = iterations - anchor.iterations
        if anchor.counted_steps is None:
            # Format 1 holds no evidence, and its counts are right only for a lone optimizer that skips no step.
            stepped = list(filter(keras_weights.has_stepped, keras_weights.optimizers(model)))
            is_sure = len(stepped) == 1 and not isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        elif anchor.miscounts:
            is_sure = steps < anchor.counted_steps
        else:
            # An interruption may come between a step and our note of it.
            is_sure = steps <= anchor.counted_steps + model.steps_per_execution
        return (anchor, steps) if is_sure else None

    def _go_on_from(self, anchor: Anchor, steps: int, call: keras_frames.Call, *, from_backup: bool) -> None:
        feed = self._feed
        if steps and anchor.world_size not in (None, feed.view.world_size):
            raise UsageError(
                f"{self._file.path} counts the steps of {anchor.world_size} ranks, and there are now "
                f"{feed.view.world_size}. Restore weights that model.save, model.save_weights or a Keras callback "
                "wrote, or resume with as many ranks as before."
            )
        feed.load_state_dict(anchor.state)
        reader = Reader(feed, feed.trained, joined=True)
        if steps and not feed.info.known_length:
            with closing(reader):
                reader.get(steps)
        at = reader.locate(steps)
        # Keras repeats the epoch in which the weights were saved. If none of that is left, it goes on to the next.
        if anchor.length is None:
            is_over = feed.info.known_length and at == Position(at.epoch) and call.steps in (None, feed.count())
        else:
            is_over = steps >= anchor.length
        if from_backup and anchor.epoch == self.model._initial_epoch and steps and is_over:
            self.model._initial_epoch = anchor.epoch + 1
        feed.go_to(at, loaded=True)
        feed.steps_left = None if anchor.length is None or is_over else anchor.length - steps

    # ---- Saving

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._epoch, self._anchored = epoch, False

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self._anchored:
            return
        if self._feed.fitting is None:
            raise UsageError(
                "keras_callback belongs to a feed that this fit does not train on. Pass its keras() to fit."
            )
        self._run, self._anchored = self._feed.fitting, True
        iterations, state = keras_weights.iterations(self._model), self._feed.save(self._feed.fitting.position(0))
        length, world_size = self._feed.fitting.steps_in_epoch(), self._feed.view.world_size
        anchor = Anchor(self._epoch, iterations, state, counted_steps=0, world_size=world_size, length=length)
        earlier = [other for other in self._saved.anchors if other.iterations < iterations]
        self._saved.anchors, self._saved.steps = [*earlier[-MAX_ANCHORS:], anchor], 0
        self._file.write(self._saved, durable=True, shared=self._is_shared)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        assert self._run is not None
        anchor, steps = self._saved.anchors[-1], min(batch + 1, self._run.steps_in_epoch())
        self._saved.steps = steps
        anchor.miscounts = anchor.miscounts or keras_weights.iterations(self._model) != anchor.iterations + steps
        if not anchor.miscounts:
            anchor.counted_steps = steps
        if not self._backup:
            self._file.write(self._saved, durable=False, shared=self._is_shared)

    def on_train_end(self, logs: object = None) -> None:
        # For weights that are saved after the fit. After one that was interrupted, the model stays watched.
        self._note_save(self.model)
        keras_weights.stop_watching(self.model)
        self._run = None

    def _note_save(self, part: Any) -> None:
        run, saved, model = self._run, self._saved, self.model
        if run is None or self._feed.fitting is not run:
            return
        anchor, steps = saved.anchors[-1], saved.steps
        # An interruption may come between a step and our note of it.
        counted = keras_weights.iterations(model) - anchor.iterations
        if not anchor.miscounts and steps < counted <= steps + model.steps_per_execution:
            steps = counted
        left = max(run.steps_in_epoch() - steps, 0)
        save = Save(
            *keras_weights.fingerprint(model, part),
            epoch=anchor.epoch if left else anchor.epoch + 1,
            state=self._feed.save(run.position(steps)),
            steps_left=left or None,
            number=saved.saves[-1].number + 1 if saved.saves else 0,
        )
        saved.saves = [*saved.saves[1 - MAX_SAVES :], save]
        self._file.write(saved, durable=True, shared=self._is_shared)
