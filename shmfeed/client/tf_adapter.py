"""A feed as a `tf.data.Dataset`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from shmfeed import casting, nest
from shmfeed.client import groups, keras_frames, shapes
from shmfeed.client.core import FeedCore
from shmfeed.errors import ShmfeedError, UsageError
from shmfeed.values.parts import PLAIN
from shmfeed.values.sealed import opening


def _check_whole_numbers(batch: Any, element_spec: Any) -> None:
    """A cast that was asked for may lose a float's precision, but TensorFlow would also wrap or round an ID."""
    # TensorFlow itself reports a structure that differs.
    for leaf, spec in zip(tf.nest.flatten(batch), tf.nest.flatten(element_spec), strict=False):
        dtype = np.dtype(spec.dtype.as_numpy_dtype)
        if leaf.dtype.kind == "f" and dtype.kind in "iu":
            whole, limits = np.trunc(leaf.astype(np.float64)), np.iinfo(dtype)
            altered = next(iter(leaf[(whole < limits.min) | (whole >= limits.max + 1)]), None)
        else:
            altered = casting.first_altered(leaf, dtype)
        if altered is not None:
            raise UsageError(
                f"element_spec asks for {dtype}, which cannot hold the value {altered} in a batch. "
                f"Ask for {leaf.dtype}, or convert that field in map_batch."
            )


def dataset(core: FeedCore, element_spec: Any) -> Any:
    core.follow_group()
    group, view = groups.current(), core.share.view
    if view.world_size > 1 and group and group.name == "keras.distribution" and group.divides:
        raise UsageError(
            "Keras would divide this dataset among the processes a second time, and lose rows. "
            "Use feed.keras(), or give the distribution auto_shard_dataset=False and the Pipeline drop_last=True."
        )
    fields = None
    if element_spec is None:
        structure, fields = shapes.look(core, core.bookmark.handed_out)
        specs = (tf.TensorSpec(shape, tf.string if dtype.kind in "OSU" else dtype) for shape, dtype in fields.values())
        element_spec = nest.unflatten(structure, specs)

    # A pass that resumes in mid-epoch is shorter than the rest, and TensorFlow would hold that against it.
    counted = core.info.known_length and not core.bookmark.is_resuming

    def generate() -> Iterator[Any]:
        try:
            core.follow_group()
            if core.share.view != view:
                raise UsageError("This dataset was made before the process joined its group. Call tf_dataset() after.")
            if counted and core.bookmark.is_resuming:
                raise UsageError("This dataset expects whole epochs. Call load_state_dict before tf_dataset().")
            if not counted:
                keras_frames.let_keras_2_finish_the_pass()
            for batch in core.next_pass(partial(opening, style=PLAIN), python_loop=False):
                if fields and not core.info.fixed_shapes:
                    shapes.check(batch, fields, "Pass tf_dataset(element_spec=...) with None for the axes that vary.")
                if fields is None:
                    _check_whole_numbers(batch, element_spec)
                yield batch
        except ShmfeedError as error:
            # TensorFlow turns every exception into one of its own, and keeps only the text.
            raise error.with_traceback(None) from None

    result = tf.data.Dataset.from_generator(generate, output_signature=element_spec)
    if counted:
        result = result.apply(tf.data.experimental.assert_cardinality(core.share.count()))
    options = tf.data.Options()
    # The ranks have divided the data already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # Workers read ahead. If TensorFlow did too, a peek would look like a pass that was broken off.
    options.experimental_optimization.inject_prefetch = False
    return result.with_options(options)
