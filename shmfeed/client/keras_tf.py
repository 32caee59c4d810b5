"""The dataset through which Keras reads a feed on TensorFlow.

Keras's own is `Dataset.from_generator`. That takes longer for each step, changes malloc's settings for the whole
process, and prints a traceback for an iterator that `fit` has abandoned.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from shmfeed import nest
from shmfeed.client.shapes import Field

PREFETCH = 2
# TensorFlow does not say when it has dropped an iterator. Keras reads only its latest, so older ones are ended.
MAX_ITERATORS = 8


def example(structure: nest.Structure, fields: dict[str, Field], open_size: int) -> Any:
    """A batch for Keras to take its signature from. It knows text only as a tensor."""
    leaves = []
    for field in fields.values():
        shape = [open_size if size is None else size for size in field.shape]
        is_text = field.dtype.kind in "OSU"
        leaves.append(tf.fill(shape, "") if is_text else np.broadcast_to(np.zeros((), field.dtype), shape))
    return nest.unflatten([None] if structure is None else structure, leaves)


def dataset(batches: Callable[[], Iterator[Any]], signature: Any) -> Any:
    specs, numbers = tf.nest.flatten(signature), count()
    # For text that is `object`, which TensorFlow encodes as UTF-8. NumPy's own text it would take for ASCII.
    types = [spec.dtype.as_numpy_dtype for spec in specs]
    nothing = [np.zeros([size or 0 for size in spec.shape], kind) for spec, kind in zip(specs, types, strict=True)]
    iterators: dict[int, Iterator[Any]] = {}

    def begin() -> Any:
        number = next(numbers)
        iterators[number] = batches()
        iterators.pop(number - MAX_ITERATORS, None)
        return np.int64(number)

    def step(number: Any) -> list[Any]:
        batch = next(iterators.get(int(number), iter(())), None)
        return [False, *nothing] if batch is None else [True, *map(np.asarray, tf.nest.flatten(batch), types)]

    def shaped(_: Any, *leaves: Any) -> Any:
        return tf.nest.pack_sequence_as(signature, list(map(tf.ensure_shape, leaves, (spec.shape for spec in specs))))

    def one_pass(_: Any) -> Any:
        outputs = [tf.bool, *(spec.dtype for spec in specs)]
        steps = tf.data.Dataset.from_tensors(tf.reshape(tf.numpy_function(begin, [], tf.int64), ())).repeat()
        flat = steps.map(lambda number: tuple(tf.numpy_function(step, [number], outputs)))
        return flat.take_while(lambda more, *_: tf.reshape(more, ())).map(shaped)

    options = tf.data.Options()
    # There is nothing to tune. The tuner's thread can also sleep through its iterator's end, which stalls the process.
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensors(0).flat_map(one_pass).prefetch(PREFETCH).with_options(options)
