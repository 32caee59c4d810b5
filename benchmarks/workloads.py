"""What the contestants load. Files are opened lazily, in whichever process reads them."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import shmfeed
from benchmarks.peers import Batch, Indexed, Workload


@cache
def _open(path: str, pid: int) -> Any:
    import h5py

    file = h5py.File(path)
    return file["x"], file["y"]


def opened(path: str) -> Any:
    return _open(path, os.getpid())


@cache
def mapped(path: str) -> tuple[Any, ...]:
    """The file's arrays as plain views of a mapping, which is the fastest way to gather rows."""
    if path.endswith(".npy"):
        return (np.asarray(np.load(path, mmap_mode="r")),)
    import h5py

    with h5py.File(path) as file:
        return tuple(
            np.asarray(np.memmap(path, each.dtype, "r", each.id.get_offset(), each.shape))
            for each in (file["x"], file["y"])
        )


@cache
def _permutation(rows: int) -> Any:
    return np.random.default_rng(0).permutation(rows)


def picks(rows: int, size: int, step: int) -> Any:
    start = step % (rows // size) * size
    return _permutation(rows)[start : start + size]


def source(path: str) -> Any:
    return shmfeed.arrays(path) if path.endswith(".npy") else shmfeed.arrays(path, ("x", "y"))


def shuffled_rows(path: str, size: int = 64, transform: Callable[..., Batch] | None = None) -> Workload:
    rows, apply = len(source(path)), transform or (lambda *fields: fields)

    def sample(index: int) -> Batch:
        return apply(*(each[index] for each in (mapped(path) if path.endswith(".npy") else opened(path))))

    def batch(step: int) -> Batch:
        # `take` releases the GIL.
        chosen = picks(rows, size, step)
        return apply(*(each.take(chosen, axis=0) for each in mapped(path)))

    return Workload(
        rows,
        size,
        sample,
        batch,
        lambda: shmfeed.Pipeline(source(path), size, shuffle=True, map_batch=transform),
    )


def user_code(sample: Callable[[int], Batch], batch: Callable[[int], Batch], size: int, steps: int) -> Workload:
    return Workload(
        steps * size,
        size,
        sample,
        batch,
        lambda: shmfeed.Pipeline(shmfeed.batches(Indexed(batch, steps)), shuffle=False),
    )


def filled(shape: tuple[int, ...], steps: int, effort: int = 0) -> Workload:
    """Batches of float32 that hold their step's number, each after `effort` turns of a pure-Python loop."""

    def make(shape: tuple[int, ...], turns: int, index: int) -> Batch:
        total = 0
        for turn in range(turns):
            total += turn * turn % 7
        return (np.full(shape, index, "float32"),)

    return user_code(
        lambda index: make(shape[1:], effort // shape[0], index),
        lambda step: make(shape, effort, step),
        shape[0],
        steps,
    )
