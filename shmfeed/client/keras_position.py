"""The callback that keeps the data's position beside Keras's checkpoints.

Weights are saved at moments that we do not choose, and a process may die between their file and ours. So just
before each save, the file gains the position under a fingerprint of those weights, and restored weights are looked
up there. Weights that were saved in a way that we cannot see are placed by their optimizer's step count, but only
over steps at which that count was seen to follow the batches.
"""

import os
from typing import Any

import keras

from shmfeed.client import groups, keras_frames, keras_weights
from shmfeed.client.core import FeedCore
from shmfeed.client.indexed import position_after
from shmfeed.client.keras_checkpoint import Anchor, CheckpointFile, Save
from shmfeed.client.keras_epochs import Training
from shmfeed.client.position import Position
from shmfeed.errors import UsageError


class SavePosition(keras.callbacks.Callback):  # type: ignore[misc]
    # Methods that run at each step use `_model`: under JAX, `model` puts every variable back first.

    def __init__(self, core: FeedCore, path: "str | os.PathLike[str]") -> None:
        super().__init__()
        self._core, self._file = core, CheckpointFile(path)
        #: From the fit's first step on.
        self._training: Training | None = None
        self._backup: Any = None
        self._anchored = False

    def set_model(self, model: Any) -> None:
        if not isinstance(model, keras.Model):
            raise keras_frames.too_old("feed.keras_callback()")
        super().set_model(model)

    def on_train_begin(self, logs: object = None) -> None:
        if call := keras_frames.calling():
            # Last of all, once other callbacks have restored the weights.
            call.callbacks.callbacks.append(keras.callbacks.LambdaCallback(on_train_begin=lambda _: self._begin(call)))

    def _begin(self, call: keras_frames.Call) -> None:
        others = [other for other in call.callbacks.callbacks if other is not self]
        # From now on first of all, so that each step is noted before another callback saves it.
        call.callbacks.callbacks = [self, *others]
        # Keras would report the end of a step late, from other threads, where `callbacks` is not a flat list.
        call.callbacks._async_train = False
        self._backup = next((other for other in others if isinstance(other, keras.callbacks.BackupAndRestore)), None)
        self._saved, self._training = self._file.read(), None
        self._is_shared = self._core.share.view.world_size > 1 or groups.current() is not None
        self._restore(call)
        keras_weights.before_saving(self.model, self._note_save)

    # ---- Restoring

    def _restore(self, call: keras_frames.Call) -> None:
        bookmark, model, anchors = self._core.bookmark, self.model, self._saved.anchors
        from_backup = self._backup is not None and keras_weights.has_backup(self._backup)
        has_trained = any(map(keras_weights.has_stepped, keras_weights.optimizers(model)))
        # A feed that was given a position, or has trained in this process and was not interrupted, knows its place.
        knows_its_place = not from_backup and bookmark.trained != Position(0) and not bookmark.unfinished_fit
        if knows_its_place and bookmark.is_loaded:
            return
        save = self._find_save()
        # Unless the weights have gone back since.
        if knows_its_place and (save is None or save.state == self._core.share.save(bookmark.trained)):
            return
        if not (save or from_backup) and (not anchors or (self._backup and not has_trained)):
            return
        if save:
            self._core.load(save.state, steps_left=save.steps_left)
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
        core, world_size = self._core, self._core.share.view.world_size
        if steps and anchor.world_size not in (None, world_size):
            raise UsageError(
                f"{self._file.path} counts the steps of {anchor.world_size} ranks, and there are now "
                f"{world_size}. Restore weights that model.save, model.save_weights or a Keras callback "
                "wrote, or resume with as many ranks as before."
            )
        core.load(anchor.state)
        at = position_after(core, core.bookmark.trained, steps)
        # Keras repeats the epoch in which the weights were saved. If none of that is left, it goes on to the next.
        if anchor.length is None:
            has_our_epochs = core.info.known_length and call.epoch_iterator.num_batches == core.share.count()
            is_over = has_our_epochs and not at.is_mid_epoch
        else:
            is_over = steps >= anchor.length
        if from_backup and anchor.epoch == self.model._initial_epoch and steps and is_over:
            self.model._initial_epoch = anchor.epoch + 1
        core.bookmark.load(at, steps_left=None if anchor.length is None or is_over else anchor.length - steps)

    # ---- Saving

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._epoch, self._anchored = epoch, False

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        # At its end, Keras names an execution by its first step up to 3.10, and by its last from 3.11.
        self._steps_after_execution = batch + self._model.steps_per_execution
        if self._anchored:
            return
        share, training = self._core.share, self._core.bookmark.unfinished_fit
        if training is None:
            raise UsageError(
                "keras_callback belongs to a feed that this fit does not train on. Pass its keras() to fit."
            )
        self._training, self._anchored = training, True
        anchor = Anchor(
            self._epoch,
            keras_weights.iterations(self._model),
            share.save(training.position(0)),
            counted_steps=0,
            world_size=share.view.world_size,
            length=len(training.epoch),
        )
        self._saved.add_anchor(anchor)
        self._file.write(self._saved, durable=True, shared=self._is_shared)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        assert self._training is not None
        steps = min(self._steps_after_execution, len(self._training.epoch))
        self._saved.note_steps(steps, keras_weights.iterations(self._model))
        if not self._backup:
            self._file.write(self._saved, durable=False, shared=self._is_shared)

    def on_train_end(self, logs: object = None) -> None:
        # For weights that are saved after the fit. After one that was interrupted, the model stays watched.
        self._note_save(self.model)
        keras_weights.stop_watching(self.model)
        self._training = None

    def _note_save(self, part: Any) -> None:
        training, saved, model = self._training, self._saved, self.model
        if training is None or self._core.bookmark.unfinished_fit is not training:
            return
        anchor, steps = saved.anchors[-1], saved.steps
        # An interruption may come between a step and our note of it.
        counted = keras_weights.iterations(model) - anchor.iterations
        if not anchor.miscounts and steps < counted <= steps + model.steps_per_execution:
            steps = counted
        left = max(len(training.epoch) - steps, 0)
        save = Save(
            *keras_weights.fingerprint(model, part),
            epoch=anchor.epoch if left else anchor.epoch + 1,
            state=self._core.share.save(training.position(steps)),
            steps_left=left or None,
        )
        saved.add_save(save)
        self._file.write(saved, durable=True, shared=self._is_shared)
