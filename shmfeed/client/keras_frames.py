"""What is read from the frame of a running `fit`, `evaluate` or `predict`.

A dataset's hooks cannot tell an epoch from a peek or a validation, and `initial_epoch` never reaches them.
"""

import re
import sys
from traceback import walk_stack
from typing import Any, NamedTuple

from shmfeed.errors import UsageError, import_extra

OLDEST = (3, 8)


class Call(NamedTuple):
    #: "fit", "evaluate" or "predict". The fields after `model` are those of a fit, once it has got that far.
    kind: str
    model: Any
    initial_epoch: int = 0
    epoch_iterator: Any = None
    callbacks: Any = None
    #: None until the first epoch begins, while Keras only peeks.
    epoch: int | None = None
    #: In the current epoch. A callback could not count them, since Keras may call it late, on other threads.
    steps_trained: int | None = None


def require_keras(purpose: str) -> None:
    version = import_extra("keras", "tensorflow", purpose).__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise too_old(purpose, f"this is Keras {version}")


def too_old(purpose: str, found: str = "this model is of Keras 2 (tf_keras)") -> UsageError:
    oldest = ".".join(map(str, OLDEST))
    return UsageError(
        f"{purpose} needs Keras {oldest} or later, and {found}. Pass feed.tf_dataset() to the model, with no "
        f'keras_callback. Or run pip install "keras>={oldest}", and build the model with `import keras`.'
    )


def unsupported(what: str) -> UsageError:
    return UsageError(
        f"This version of Keras has changed ({what}), so feed.keras() cannot keep epochs right. "
        "Upgrade shmfeed, or install Keras 3.16."
    )


def calling() -> Call | None:
    """The innermost `fit`, `evaluate` or `predict` on this thread's stack."""
    for frame, _ in walk_stack(sys._getframe()):
        in_trainer = frame.f_globals.get("__name__", "").startswith("keras.src.backend.")
        if in_trainer and frame.f_code.co_name in ("fit", "evaluate", "predict"):
            break
    else:
        return None
    kind, names = frame.f_code.co_name, frame.f_locals
    if kind != "fit":
        return Call(kind, names["self"])
    variables = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}
    # The first step of the current execution, which Keras 3.11 renamed.
    step = "begin_step" if "begin_step" in variables else "step"
    if missing := {"epoch", "initial_epoch", "epoch_iterator", "callbacks", step} - variables:
        raise unsupported(f"fit has no {', '.join(sorted(missing))}")
    return Call(
        kind,
        names["self"],
        initial_epoch=names["initial_epoch"],
        epoch_iterator=names.get("epoch_iterator"),
        callbacks=names["callbacks"],
        epoch=names.get("epoch"),
        steps_trained=names[step] + names["self"].steps_per_execution if step in names else None,
    )


def set_steps_in_epoch(call: Call, steps: int) -> None:
    """Keras reads these after it has told the dataset that an epoch begins."""
    iterator = call.epoch_iterator
    if iterator.steps_per_epoch:
        iterator.steps_per_epoch = steps
    if iterator._num_batches is not None:
        iterator._num_batches = steps


def epoch_iterator_being_made() -> Any:
    """The EpochIterator whose constructor is on this thread's stack."""
    for frame, _ in walk_stack(sys._getframe()):
        in_module = frame.f_globals.get("__name__") == "keras.src.trainers.epoch_iterator"
        if in_module and hasattr(frame.f_locals.get("self"), "_get_iterator"):
            return frame.f_locals["self"]
    raise unsupported("its EpochIterator is another")


def let_keras_2_finish_the_pass() -> None:
    """Keras 2 ends each pass of unknown length after as many steps as the first had, unless it forgets that number.

    TensorFlow begins the pass on a thread of its own, while the thread of `fit` waits for the first batch.
    """
    for top in sys._current_frames().values():
        for frame, _ in walk_stack(top):
            in_keras_2 = frame.f_globals.get("__name__", "").endswith("keras.src.engine.training")
            handler = frame.f_locals.get("data_handler") if in_keras_2 else None
            if handler and handler._steps_per_epoch is None and handler._adapter.should_recreate_iterator():
                handler._inferred_steps = None
