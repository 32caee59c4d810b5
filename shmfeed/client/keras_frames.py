"""All that is read from Keras's internals.

A PyDataset's hooks cannot tell an epoch from a peek or a validation, and `initial_epoch` and `steps_per_epoch`
never reach it. They are read from the frame of the calling `fit` instead.
"""

import copy
import sys
from collections.abc import Iterator
from importlib import import_module
from types import FrameType
from typing import Any, NamedTuple

from shmfeed.errors import UsageError


class Call(NamedTuple):
    #: "fit", "evaluate" (which stands for validation too) or "predict".
    kind: str
    model: Any
    steps: int | None = None
    initial_epoch: int = 0
    #: None until the first epoch begins, while Keras only peeks.
    epoch: int | None = None
    callbacks: Any = None
    #: The steps that the current epoch has trained, once it has trained any.
    trained: int | None = None
    epoch_iterator: Any = None


def unsupported(what: str) -> UsageError:
    return UsageError(
        f"This version of Keras has changed ({what}), so feed.keras() cannot keep epochs right. "
        "Upgrade shmfeed, or install Keras 3.16."
    )


def calling(*, new_adapter: bool = False) -> Call | None:
    """The innermost `fit`, `evaluate` or `predict` on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (
        frame.f_code.co_name in ("fit", "evaluate", "predict")
        and frame.f_globals.get("__name__", "").startswith("keras.src.backend.")
    ):
        frame = frame.f_back
    if frame is None:
        return None
    kind, names = frame.f_code.co_name, frame.f_locals
    if kind != "fit":
        return Call(kind, names["self"], names.get("steps"))
    expected = {"epoch", "initial_epoch", "steps_per_epoch", "epoch_iterator", "callbacks", "end_step"}
    if missing := expected.difference(frame.f_code.co_varnames, frame.f_code.co_cellvars):
        raise unsupported(f"fit has no {', '.join(sorted(missing))}")
    if new_adapter and "epoch_iterator" in names:
        return Call("evaluate", names["self"], names.get("validation_steps"))
    trained = names["end_step"] + 1 if "end_step" in names else None
    return Call(
        kind,
        names["self"],
        names["steps_per_epoch"],
        names["initial_epoch"],
        names.get("epoch"),
        names["callbacks"],
        trained,
        names.get("epoch_iterator"),
    )


def set_steps_in_epoch(call: Call, steps: int) -> None:
    """Keras reads these after it has told the dataset that an epoch begins."""
    iterator = call.epoch_iterator
    if call.steps:
        iterator.steps_per_epoch = steps
    if iterator._num_batches is not None:
        iterator._num_batches = steps


def adapter_being_made(dataset: object) -> Any:
    """The PyDatasetAdapter whose constructor is asking `dataset` for a property, or None."""
    frame = sys._getframe(2)
    adapter = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
    if type(adapter).__name__ != "PyDatasetAdapter":
        return None
    if getattr(adapter, "py_dataset", None) is not dataset or not all(
        hasattr(adapter, name) for name in ("_get_iterator", "_standardize_batch")
    ):
        raise unsupported("its PyDatasetAdapter is another")
    return adapter


def epoch_iterator_being_made() -> Any:
    """The EpochIterator whose constructor is on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "keras.src.trainers.epoch_iterator":
        frame = frame.f_back
    if frame is None or not hasattr(frame.f_locals.get("self"), "_get_iterator"):
        raise unsupported("its EpochIterator is another")
    return frame.f_locals["self"]


def take_over(adapter: Any, run: Any) -> None:
    """Have the adapter read from `run`. Its own iterator would shuffle, and shard, what is already so."""
    # A copy's methods, or a reference cycle would keep the run's stream open until the next garbage collection.
    original = copy.copy(adapter)
    original.py_dataset = adapter.py_dataset = run
    adapter._num_data_shards, adapter._data_shard_id = 1, 0

    def batches() -> Iterator[Any]:
        return map(original._standardize_batch, run.batches())

    def tf_dataset() -> Any:
        signature = original.get_tf_dataset().element_spec
        return import_module("shmfeed.client.keras_tf").dataset(batches, signature)

    adapter._get_iterator = batches
    adapter.get_tf_dataset = tf_dataset
