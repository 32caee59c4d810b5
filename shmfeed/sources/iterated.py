"""An object that only iterates over single samples, as a source."""

import inspect
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shmfeed.errors import UsageError, import_extra, name_of
from shmfeed.sources.generated import Generated, checked_steps

# Each shard is a copy of the object, and all are open at once.
MAX_SHARDS = 1024


@dataclass(frozen=True)
class LoaderRules:
    """How a DataLoader batches an iterable: each of its workers by itself."""

    batch_size: int
    drop_last: bool
    worker_init_fn: Callable[[int], object] | None
    #: Whether its next pass is over the same copies, and so sees what this one has changed.
    keeps_copies: bool


@dataclass(frozen=True, eq=False)
class Iterated(Generated):
    """Its `function` is the iterable, or a function that returns one. Each item is a chunk of samples."""

    #: With these, each chunk is a batch.
    loader: LoaderRules | None = None
    kind = "samples"

    @property
    def whole(self) -> bool:
        return self.loader is not None

    @property
    def dataset(self) -> object:
        return self.function if is_iterable(self.function) else None

    @property
    def label(self) -> str:
        return type(self.function).__name__ if is_iterable(self.function) else name_of(self.function)

    def code(self) -> list[tuple[str, object]]:
        return [(self.label, self.function), ("worker_init_fn", self.loader and self.loader.worker_init_fn)]

    def describe(self, shard: int, item: int) -> str:
        return f"sample {item} of {self.label}" + ("" if self.shards is None else f" in shard {shard}")

    def stated_samples(self) -> int | None:
        """By the object's `__len__`."""
        samples = 0
        # A chain of datasets has `__len__` even where its parts do not.
        with suppress(TypeError, NotImplementedError, AssertionError):
            samples = len(self.function) if isinstance(self.function, Sized) and self.steps is None else 0
        return samples or None


def is_iterable(found: object) -> bool:
    return hasattr(type(found), "__iter__")


def iterated(obj: Any, shards: int | None, steps: int | None) -> Iterated:
    name = type(obj).__name__
    # A class of the user's may be its own iterator, and start again in `__iter__`.
    if isinstance(obj, Iterator) and not inspect.isfunction(type(obj).__iter__):
        call = f"{obj.__name__}(args)" if inspect.isgenerator(obj) else "make_it(args)"
        raise UsageError(
            f"shmfeed.samples got a {name} object, which can be gone through only once. Give a function that makes "
            f"it anew for each epoch: shmfeed.samples(lambda: {call})."
        )
    if isinstance(obj, set | frozenset):
        raise UsageError("A set has another order in each process. Write shmfeed.samples(sorted(that)).")
    if shards is not None:
        if isinstance(shards, bool) or not isinstance(shards, int | np.integer) or not 1 <= shards <= MAX_SHARDS:
            raise UsageError(f"shards is a number of copies, from 1 to {MAX_SHARDS}, but is {shards!r:.60}.")
        import_extra("torch", "torch", "shmfeed.samples(shards=), which get_worker_info() reports,")
    return Iterated(obj, None if shards is None else list(range(shards)), checked_steps(steps))


def as_a_dataloader_batches(
    iterable: Any,
    batch_size: int,
    *,
    workers: int,
    drop_last: bool,
    worker_init_fn: Callable[[int], object] | None = None,
    persistent_workers: bool = False,
) -> Iterated:
    """A source with the batches of `DataLoader(iterable, batch_size, num_workers=workers, ...)`, in their order.

    Its positions are those batches, so build `Pipeline(source, None, shuffle=False, collate=fn, drop_last=drop_last)`.
    `fn` gets each batch's list of samples. The Pipeline's own `drop_last` only matters to several ranks, where it
    leaves out the batches that do not make a round. For a loader with `batch_size=None`, give 1 here, and a `collate`
    that takes the one item out of its list.
    """
    # With no workers, a DataLoader calls no worker_init_fn, and iterates over the object itself.
    rules = LoaderRules(batch_size, drop_last, worker_init_fn if workers else None, persistent_workers or not workers)
    return replace(iterated(iterable, workers or None, None), loader=rules)
