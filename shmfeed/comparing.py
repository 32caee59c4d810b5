"""Compares the first batch of a server that has loaded the pipeline afresh with the caller's own."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from shmfeed.client.supplier import Supplier
from shmfeed.errors import UsageError
from shmfeed.local import LocalSupplier
from shmfeed.plan.recipe import Recipe
from shmfeed.protocol import View
from shmfeed.values.sealed import sealed

# Before two first batches are said to differ, each is made this often, in case its code has randomness of its own.
COMPARISONS = 8
# The caller may compute on a GPU, and workers never do.
TOLERANCE = 0.02


def _first_batches(supplier: Supplier) -> Iterator[Any]:
    """The first batch, made again and again. None where there is none."""
    while True:
        delivery = supplier.take(stream := supplier.open(View(), 0, 0, repeat=True))
        supplier.shut(stream)
        yield next(delivery.series[0].batches) if delivery and delivery.size else None


def require_same_first_batch(recipe: Recipe, server: Supplier) -> None:
    """A fresh interpreter has only what pickles with the pipeline, so a setting may have been left behind."""
    with closing(LocalSupplier(recipe)) as local:
        ours, theirs = _first_batches(local), _first_batches(server)
        expected = next(ours)
        if expected is None or any(_agree(expected, batch) for batch in islice(theirs, COMPARISONS)):
            return
        if not all(_agree(expected, batch) for batch in islice(ours, COMPARISONS)):
            return
    raise UsageError(
        "Your code needs threads that a fork does not carry (as TensorFlow, JAX and polars do), so each worker loads "
        "it afresh. There its first batch fails, or differs from that made here: it depends on something that does "
        "not pickle with it, such as a setting that your script changes in a module. Keep that in the object, or "
        "use workers=0."
    )


def _agree(one: Any, other: Any) -> bool:
    ours, theirs = sealed(one), sealed(other)
    if other is None or (ours.structure, len(ours.leaves)) != (theirs.structure, len(theirs.leaves)):
        return False
    for leaf, other_leaf in zip(ours.arrays, theirs.arrays, strict=True):
        if (leaf.shape, leaf.dtype) != (other_leaf.shape, other_leaf.dtype):
            return False
        if leaf.dtype.kind == "f" or leaf.dtype == np.uint8:
            values = leaf.astype(float)
            margin = TOLERANCE * np.abs(values[np.isfinite(values)]).max(initial=0)
            if not np.allclose(values, other_leaf, 0, margin, equal_nan=True):
                return False
        elif leaf.tolist() != other_leaf.tolist():
            return False
    return True
