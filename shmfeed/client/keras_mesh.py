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
    # A proxy, or a reference cycle would keep the stream open until the next garbage collection.
    iterator: Any = weakref.proxy(keras_frames.epoch_iterator_being_made())
    if hasattr(iterator, "_get_distributed_iterator"):
        iterator._get_distributed_iterator = lambda _: _on_devices(iterator.data_adapter.get_jax_iterator(), spread)
    if spread._is_multi_process and sum(map(len, shards := groups.mesh_shards(spread))) > 1:
        return Mesh(spread, shards, steps_per_execution, iterator)
    replicas = _count_replicas(spread)
    spread.get_data_layout = lambda shape: _layout(spread, shape, whole=bool(shape and shape[0] % replicas))
    return None


def _count_replicas(spread: Any) -> int:
    return int(groups.jax_mesh(spread).shape[spread.batch_dim_name])


def _layout(spread: Any, shape: tuple[int, ...], *, whole: bool) -> Any:
    if whole:
        return keras.distribution.TensorLayout([None] * len(shape), spread.device_mesh)
    return type(spread).get_data_layout(spread, shape)


def _on_devices(batches: Iterator[Any], spread: Any) -> Iterator[Any]:
    """For Keras before 3.16, which would lay out every batch as it did the first."""
    jax, mesh = import_module("jax"), groups.jax_mesh(spread)

    def place(leaf: AnyArray) -> Any:
        axes = jax.sharding.PartitionSpec(*spread.get_data_layout(leaf.shape).axes)
        return jax.make_array_from_process_local_data(jax.sharding.NamedSharding(mesh, axes), leaf)

    return (jax.tree.map(place, batch) for batch in batches)


class Mesh:
    """Every process makes the same calls in the same order, so each comes to the same decision, or error."""

    def __init__(self, spread: Any, shards: list[frozenset[int]], steps_per_execution: int, iterator: Any) -> None:
        self._spread, self._together = spread, steps_per_execution
        #: One process for each share of a batch.
        self._speakers = [min(processes) for processes in shards]
        self._local_replicas = _count_replicas(spread) // len(shards)
        self._allgather = import_module("jax.experimental.multihost_utils").process_allgather
        #: Whether the latest batch from `evened` has all processes' rows, which its shape does not show.
        self._is_whole = False
        laid_out = iterator.__class__._get_iterator
        iterator._get_iterator = lambda: self._with_our_layout(laid_out(iterator))

    def _with_our_layout(self, laid_out: Iterator[Any]) -> Iterator[Any]:
        """Only while Keras takes one of our batches, since other data goes through the same distribution."""
        while True:
            self._spread.get_data_layout = lambda shape: _layout(self._spread, shape, whole=self._is_whole)
            try:
                data = next(laid_out, None)
            finally:
                del self._spread.get_data_layout
            if data is None:
                return
            yield data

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
            self._is_whole = whole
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
