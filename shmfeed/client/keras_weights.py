"""What a Keras model's weights say of where they came from, and a way to hear that they are being saved."""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple

import keras
import numpy as np
from xxhash import xxh3_64

# The functions of `keras.saving` call only the last, and saving in the old HDF5 format only the first.
SAVING_METHODS = ("save", "save_weights", "save_own_variables")


class Fingerprint(NamedTuple):
    weights: str
    #: Apart, since weights may be restored without it. It tells apart steps that left the weights as they were.
    optimizers: str


def fingerprint(model: Any, part: Any) -> Fingerprint:
    """`part` is the model, or one within it."""
    # An optimizer's counters and settings are enough, and its slots would be twice the size of the weights.
    scalars = [variable for each in optimizers(model) for variable in each.variables if not variable.shape]
    return Fingerprint(_digest(part.weights), _digest(scalars))


def _digest(variables: Iterable[Any]) -> str:
    state = xxh3_64()
    for variable in variables:
        state.update(np.ravel(keras.ops.convert_to_numpy(variable)).view(np.uint8).data)
    return state.hexdigest()


def parts(model: Any) -> list[Any]:
    """The model, and then those within it, which can be saved by themselves."""
    within = model._flatten_layers(include_self=False)
    return [model, *(layer for layer in within if isinstance(layer, keras.Model) and layer.weights)]


def optimizers(model: Any) -> list[Any]:
    """The compiled one, and any that the model or its layers keep for a train step of their own."""
    attributes = [value for layer in model._flatten_layers() for _, value in sorted(vars(layer).items())]
    listed = [item for value in attributes if isinstance(value, list | tuple) for item in value]
    named = [item for value in attributes if isinstance(value, dict) for item in value.values()]
    found = [value for value in (*attributes, *listed, *named) if isinstance(value, keras.optimizers.Optimizer)]
    return list(dict.fromkeys(found))


def _counter(optimizer: Any) -> Any:
    # `iterations` counts updates, which are fewer than batches where gradients accumulate.
    return getattr(optimizer, "inner_optimizer", optimizer)._iterations


def has_stepped(optimizer: Any) -> bool:
    return bool(keras.ops.convert_to_numpy(_counter(optimizer)))


def iterations(model: Any) -> int:
    """The steps that the compiled optimizer has taken."""
    if not isinstance(model.optimizer, keras.optimizers.Optimizer):
        return 0
    counter = _counter(model.optimizer)
    # During an epoch JAX keeps the values apart from the model, and putting them all back would slow each step.
    if getattr(model, "_jax_state", None) and not model._jax_state_synced:
        pairs = zip(model.optimizer.variables, model._jax_state["optimizer_variables"], strict=False)
        counter = next(value for variable, value in pairs if variable is counter)
    return int(keras.ops.convert_to_numpy(counter))


def has_backup(backup: Any) -> bool:
    """Whether that BackupAndRestore has weights to restore."""
    return bool(keras.src.utils.file_utils.exists(backup._weights_path))


def before_saving(model: Any, notify: Callable[[Any], None]) -> None:
    """Have `notify` called once with the model, or the part of it, that is about to be saved."""
    is_saving = False

    def notifying(part: Any, method: Any) -> Any:
        @wraps(method)
        def save(*arguments: Any, **options: Any) -> Any:
            nonlocal is_saving
            # Keras walks down from what it was asked to save, and has a path for everything below that.
            if is_saving or (method.__name__ == "save_own_variables" and sys._getframe(1).f_locals.get("inner_path")):
                return method(part, *arguments, **options)
            notify(part)
            is_saving = True
            try:
                return method(part, *arguments, **options)
            finally:
                is_saving = False

        return save

    for part in parts(model):
        for name in SAVING_METHODS:
            vars(part)[name] = notifying(part, getattr(type(part), name))


def is_watched(model: Any) -> bool:
    return all(name in vars(model) for name in SAVING_METHODS)


def stop_watching(model: Any) -> None:
    for part in parts(model):
        for name in SAVING_METHODS:
            vars(part).pop(name, None)
