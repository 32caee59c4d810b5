"""A feed as a Keras PyDataset, and the adapter through which Keras reads it.

Keras's own adapter would shuffle and shard what is already so, and cannot tell a dataset which call is reading it.
Importing this module therefore wraps the one function in which Keras chooses an adapter. All other data passes through.
Giving `fit` an adapter directly would lose `class_weight`, and have training and validation share it.
"""

import sys
from collections.abc import Iterator
from functools import wraps
from typing import Any

import keras

from shmfeed import nest
from shmfeed.client import keras_frames, keras_mesh, shapes
from shmfeed.client.core import FeedCore
from shmfeed.client.indexed import IndexedBatches
from shmfeed.client.keras_epochs import Evaluation, Training
from shmfeed.client.position import Position
from shmfeed.errors import UsageError

try:
    _adapters = keras.src.trainers.epoch_iterator.data_adapters
    _get_keras_adapter, _KerasAdapter = _adapters.get_data_adapter, _adapters.PyDatasetAdapter
    _get_tensor_spec = _adapters.data_adapter_utils.get_tensor_spec
    _ = _KerasAdapter._get_iterator, _KerasAdapter._standardize_batch
except AttributeError as error:
    raise keras_frames.unsupported(str(error)) from None


class FeedDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """Read by hand, and not by Keras, it gives one epoch after another, each once the one before is finished."""

    def __init__(self, core: FeedCore) -> None:
        super().__init__()
        self._core, self._share = core, core.share
        self._batches, self._finished = IndexedBatches(core, Position(0)), False

    def __len__(self) -> int:
        return self._core.share_now(for_trainer=True).count()

    @keras.utils.PyDataset.workers.setter  # type: ignore[untyped-decorator]
    def workers(self, _: int) -> None:
        raise UsageError("The feed has workers of its own. Set them with shmfeed.start(pipeline, workers=N).")

    @property
    def next(self) -> None:
        """Keras 2 asks for this while it looks for an adapter. It would find none, and name no remedy."""
        if sys._getframe(1).f_globals.get("__name__", "").endswith(".engine.data_adapter"):
            raise keras_frames.too_old("feed.keras()")
        raise AttributeError("next")

    def __getitem__(self, index: int) -> Any:
        self._core.follow_group()
        length = self._core.share.count()
        if not 0 <= index < length:
            raise IndexError(index)
        if self._share is not self._core.share:
            self._batches.close()
            self._share = self._core.share
        if self._finished and index == 0:
            self._batches.close()
            self._batches = IndexedBatches(self._core, self._batches.origin.next_epoch)
        self._finished = index == length - 1
        return self._batches.get(index)


class FeedAdapter(_KerasAdapter):  # type: ignore[misc, valid-type]
    """For one `fit`, `evaluate`, `predict` or validation."""

    def __init__(self, dataset: FeedDataset, call: keras_frames.Call, steps: int | None, class_weight: Any) -> None:
        super().__init__(dataset, class_weight=class_weight)
        core = self._core = dataset._core
        core.follow_group(for_trainer=True)
        if call.kind == "predict" and core.info.reorders:
            raise UsageError(
                f"This feed {core.info.reorders}, so predictions would not line up with the rows. Give predict a "
                'feed with shuffle=False, drop_last=False and on_error="raise".'
            )
        self._model, together = call.model, call.model.steps_per_execution
        self._mesh = keras_mesh.prepare(together)
        #: What TensorFlow was told of the batches.
        self._fields: dict[str, shapes.Field] = {}
        self._epochs: Training | Evaluation
        # A fit that has its iterator already is making the one for validation.
        if call.kind == "fit" and call.epoch_iterator is None:
            self._epochs = Training(core, steps, first_epoch=call.initial_epoch, steps_per_execution=together)
        else:
            self._epochs = Evaluation(core, steps)

    @property
    def num_batches(self) -> int | None:
        return self._epochs.length

    def on_epoch_begin(self) -> None:
        training, call = self._epochs, keras_frames.calling()
        if not isinstance(training, Training) or call is None or call.epoch is None:
            return
        if not training.has_begun:
            call.callbacks.callbacks.append(keras.callbacks.LambdaCallback(on_train_end=lambda _: _finish(training)))
        training.begin_epoch(call.epoch)
        keras_frames.set_steps_in_epoch(call, len(training.epoch) or training.steps_per_epoch)

    def _get_iterator(self) -> Iterator[Any]:
        batches = self._mesh.evened(self._batches(), self._may_differ) if self._mesh else self._batches()
        return map(self._standardize_batch, batches)

    def _batches(self) -> Iterator[Any]:
        """It takes its place at its first batch, since Keras makes some iterators ahead of time."""
        batches = self._epochs.batches
        for index in self._epochs.indices:
            try:
                batch = batches.get(index)
            except StopIteration:
                return
            if self._fields and not self._core.info.fixed_shapes:
                shapes.check(batch, self._fields, "Declare the axes that vary as None in the model's keras.Input.")
            yield batch

    def _may_differ(self, first: int, steps: int) -> bool:
        """Whether the ranks' batches may differ in shape, in any of these steps of an iterator."""
        if not self._core.info.fixed_shapes:
            return True
        places = map(self._epochs.batches.locate, self._epochs.indices[first : first + steps])
        return any(self._core.share.steps_left(at) <= 1 for at in places)

    def get_tf_dataset(self) -> Any:
        from shmfeed.client import keras_tf

        batches = self._epochs.batches
        structure, self._fields = shapes.look(self._core, batches.origin, repeat=batches.repeat)
        if not self._core.info.fixed_shapes:
            self._fields = _loosened(structure, self._fields, self._model)
        # Keras leaves open each axis in which its examples differ.
        examples = [keras_tf.example(structure, self._fields, open_size) for open_size in (1, 2)]
        return keras_tf.dataset(self._get_iterator, _get_tensor_spec(list(map(self._standardize_batch, examples))))


def _finish(training: Training) -> None:
    call = keras_frames.calling()
    training.finish(call.steps_trained if call and call.model.stop_training else None)


def _loosened(structure: nest.Structure, fields: dict[str, shapes.Field], model: Any) -> dict[str, shapes.Field]:
    """The fields, with None too where the model's own inputs and outputs have it."""
    parts = structure if isinstance(structure, list) else [structure]
    for place, (part, name) in enumerate(zip(parts, ("inputs", "outputs"), strict=False)):
        paths = nest.paths(part, f"[{place}]" if parts is structure else "")
        tensors = getattr(model, name, None) or ()
        for path, tensor in zip(sorted(paths) if isinstance(part, dict) else paths, tensors, strict=False):
            declared = dict(enumerate(tensor.shape))
            shape = tuple(
                size if declared.get(axis, 0) is not None else None for axis, size in enumerate(fields[path].shape)
            )
            fields[path] = fields[path]._replace(shape=shape)
    return fields


@wraps(_get_keras_adapter)
def _get_adapter(x: Any, *arguments: Any, **options: Any) -> Any:
    call = keras_frames.calling() if isinstance(x, FeedDataset) else None
    # Keras refuses targets or weights beside a PyDataset, in its own words.
    if call is None or options.get("y") is not None or options.get("sample_weight") is not None:
        return _get_keras_adapter(x, *arguments, **options)
    if arguments or not {"steps_per_epoch", "class_weight"} <= options.keys():
        raise keras_frames.unsupported("get_data_adapter has other arguments")
    return FeedAdapter(x, call, options["steps_per_epoch"], options["class_weight"])


_adapters.get_data_adapter = _get_adapter
