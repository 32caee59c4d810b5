"""What a Keras model's weights say of where they came from, and a way to hear that they are being saved."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple

import keras
import numpy as np
from xxhash import xxh3_64

SAVING_METHODS = ("save", "save_weights")


class Fingerprint(NamedTuple):
    weights: str
    #: Apart, since weights may be restored without it. It tells apart steps that left the weights as they were.
    optimizers: str


def fingerprint(model: Any) -> Fingerprint:
    # An optimizer's counters and settings are enough, and its slots would be twice the size of the weights.
    scalars = [variable for each in optimizers(model) for variable in each.variables if not variable.shape]
    return Fingerprint(_digest(model.weights), _digest(scalars))


def _digest(variables: Iterable[Any]) -> str:
    state = xxh3_64()
    for variable in variables:
        state.update(np.ravel(keras.ops.convert_to_numpy(variable)).view(np.uint8).data)
    return state.hexdigest()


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


def before_saving(model: Any, notify: Callable[[], None]) -> None:
    """Have `notify` called whenever the model is about to be saved, whichever callback does that."""

    def notifying(method: Any) -> Any:
        @wraps(method)
        def save(*arguments: Any, **options: Any) -> Any:
            notify()
            return method(model, *arguments, **options)

        return save

    for name in SAVING_METHODS:
        vars(model)[name] = notifying(getattr(type(model), name))


def is_watched(model: Any) -> bool:
    return all(name in vars(model) for name in SAVING_METHODS)


def stop_watching(model: Any) -> None:
    for name in SAVING_METHODS:
        vars(model).pop(name, None)
