"""The user's code as a source that can only be iterated."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from shmfeed.errors import DataError, UsageError, name_of, remedy_for_a_loader


@dataclass(frozen=True, eq=False)
class Generated:
    function: Any
    shards: list[Any] | None
    steps: int | None
    #: Whether the user has stated that its items are batches, however much they look like samples.
    batched: bool = False
    kind = "generator"
    hooked = ()

    @property
    def whole(self) -> bool:
        """Whether its items are whole batches."""
        return True

    @property
    def dataset(self) -> object:
        return None

    def code(self) -> list[tuple[str, object]]:
        """What it holds of the user's, by name."""
        return [("the generator", self.function), ("shards", self.shards)]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UsageError(
            "A generator or iterable cannot be indexed, so it refuses selection, split and sliding. Make one "
            "for each part, or use shmfeed.files, or an object with __len__ and __getitem__."
        )

    __getitem__ = split = sliding = _refuse

    def describe(self, shard: int, item: int) -> str:
        argument = "" if self.shards is None else f"{self.shards[shard]!r:.200}"
        return f"item {item} of {name_of(self.function)}({argument})"


def generator(
    fn: Callable[..., Iterable[Any]],
    *,
    shards: Iterable[Any] | None = None,
    steps: int | None = None,
    batched: bool = False,
) -> Generated:
    """The batches that `fn()` yields, or that each `fn(shard)` yields, in turn.

    `fn` is called anew each epoch. With `steps` it is called once, and an epoch is the next `steps` batches.
    `batched=True` states that its items are batches, where they look like single samples.
    """
    if isinstance(fn, Iterable) and not isinstance(fn, Iterator) and not callable(fn):
        remedy = remedy_for_a_loader(fn) or (
            "If it yields single samples, write shmfeed.samples(that). If it yields batches, write "
            "shmfeed.generator(lambda: that, batched=True)."
        )
        raise UsageError(f"shmfeed.generator needs a function, but got a {type(fn).__name__}. {remedy}")
    if isinstance(fn, Iterator) or not callable(fn):
        call = f"{fn.__name__}(args)" if inspect.isgenerator(fn) else "gen(args)"
        raise UsageError(
            f"shmfeed.generator needs a function that it can call in a worker, but got a {type(fn).__name__} "
            f"object. Write shmfeed.generator(lambda: {call})"
            + ("." if call == "gen(args)" else ", as in lambda: gen(args).")
        )
    if shards is not None and (isinstance(shards, str) or not isinstance(shards, Iterable)):
        raise UsageError(f"shards must be a list with a value for each call, such as range(8), not {shards!r}.")
    if isinstance(shards, set | frozenset):
        # Its order differs from one process, and so from one rank, to the next.
        shards = sorted(shards, key=repr)
    listed = None if shards is None else list(shards)
    if listed == []:
        raise DataError("shards is empty, so the generator would yield nothing. Give at least one.")
    return Generated(fn, listed, checked_steps(steps), bool(batched))


def checked_steps(steps: int | None) -> int | None:
    if steps is not None and (not isinstance(steps, int | np.integer) or not 1 <= steps < 1 << 36):
        raise UsageError(f"steps must be a whole number from 1 to 2**36, but is {steps!r}.")
    return None if steps is None else int(steps)
