"""Batches that do not divide among the devices of a Keras distribution on JAX.

JAX makes one array of all the processes' batches, and needs as many rows on each device. A step that cannot have
that is computed whole on every device, which counts each row once, with its usual weight.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import islice
from typing import Any

import keras
import numpy as np

from shmfeed import nest
from shmfeed.arena.layout import AnyArray
from shmfeed.client import groups, keras_frames
from shmfeed.errors import UsageError


def prepare(steps_per_execution: int) -> "Mesh | None":
    """Called while Keras makes an iterator. Returns a Mesh where the batches of several processes are joined."""
    spread = keras.distribution.distribution()
    if spread is None or keras.backend.backend() != "jax":
        return None
    if spread._is_multi_process and sum(map(len, shards := groups.mesh_shards(spread))) > 1:
        return Mesh(spread, shards, steps_per_execution)
    replicas = spread.num_model_replicas

    def layout(shape: tuple[int, ...]) -> Any:
        uneven = shape and shape[0] and shape[0] % replicas
        return _replicated(spread, shape) if uneven else type(spread).get_data_layout(spread, shape)

    spread.get_data_layout = layout
    return None


def _replicated(spread: Any, shape: tuple[int, ...]) -> Any:
    return keras.distribution.TensorLayout([None] * len(shape), spread.device_mesh)


class Mesh:
    """Every process makes the same calls in the same order, so each comes to the same decision, or error."""

    def __init__(self, spread: Any, shards: list[frozenset[int]], steps_per_execution: int) -> None:
        self._spread, self._together = spread, steps_per_execution
        #: One process for each share of a batch.
        self._speakers = [min(processes) for processes in shards]
        self._local_replicas = spread.num_model_replicas // len(shards)
        self._allgather = import_module("jax.experimental.multihost_utils").process_allgather
        # A proxy, or a reference cycle would keep the stream open until the next garbage collection.
        iterator = keras_frames.epoch_iterator_being_made()
        laid_out, proxy = type(iterator)._get_iterator, weakref.proxy(iterator)
        iterator._get_iterator = lambda: self._with_layout_reset(laid_out(proxy))

    def _with_layout_reset(self, laid_out: Iterator[Any]) -> Iterator[Any]:
        """A batch's shape does not show that it is whole, so `evened` sets the layout, until Keras has used it."""
        while True:
            try:
                data = next(laid_out, None)
            finally:
                self._set_layout(whole=False)
            if data is None:
                return
            yield data

    def _set_layout(self, *, whole: bool) -> None:
        if whole:
            self._spread.get_data_layout = lambda shape: _replicated(self._spread, shape)
        else:
            vars(self._spread).pop("get_data_layout", None)

    def evened(self, batches: Iterator[Any], may_differ: Callable[[int, int], bool]) -> Iterator[Any]:
        """The batches, with all processes' rows in those that do not divide. Steps that run together go alike."""
        first = 0
        while execution := list(islice(batches, self._together)):
            structure, leaves = nest.flatten(execution)
            shapes = [[leaf.shape] * len(self._speakers) for leaf in leaves]
            if len(self._speakers) > 1 and may_differ(first, len(execution)):
                shapes = self._shapes_in_each_share(leaves)
            whole = any(len(set(each)) > 1 or each[0][0] % self._local_replicas for each in shapes)
            if whole:
                execution = list(nest.unflatten(structure, map(self._joined, leaves, shapes)))
            self._set_layout(whole=whole)
            first += len(execution)
            yield from execution

    def _shapes_in_each_share(self, leaves: list[AnyArray]) -> list[list[tuple[int, ...]]]:
        sizes = np.array([size for leaf in leaves for size in leaf.shape], np.int32)
        gathered = self._allgather(sizes)[self._speakers]
        by_leaf = np.split(gathered, np.cumsum([leaf.ndim for leaf in leaves])[:-1], axis=1)
        return [[tuple(shape) for shape in shapes.tolist()] for shapes in by_leaf]

    def _joined(self, leaf: AnyArray, shapes: list[tuple[int, ...]]) -> AnyArray:
        if len({shape[1:] for shape in shapes}) > 1:
            raise UsageError(
                f"In one step a field has the shapes {shapes} in different processes, which JAX cannot join. "
                "Give every row the same shape, in map_sample or map_batch."
            )
        # As bytes, since JAX would cut 64-bit values to 32.
        sizes = [math.prod(shape) * leaf.itemsize for shape in shapes]
        ours = np.zeros(max(sizes), np.uint8)
        ours[: leaf.nbytes] = np.frombuffer(leaf.tobytes(), np.uint8)
        gathered = self._allgather(ours)[self._speakers]
        rows = np.concatenate([part[:size] for part, size in zip(gathered, sizes, strict=True)])
        return rows.view(leaf.dtype).reshape(sum(shape[0] for shape in shapes), *leaf.shape[1:])
