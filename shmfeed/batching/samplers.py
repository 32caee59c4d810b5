"""A torch sampler as a pipeline's `order`.

A sampler may carry state from one pass to the next, as in its generator or a count of its own. So only copies of it are
iterated, and unless it is known to have none, an epoch is reached by going through those before it.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shmfeed.batching import objects, snapshots
from shmfeed.batching.held_generators import as_generator
from shmfeed.errors import name_of

# A sampler is taken to be endless once it has gone this many times through the dataset, beyond its own length.
MOST_REPEATS = 100
LEAST_LIMIT = 1 << 20
# A length from here on is a sampler's way of saying that it has none.
ENDLESS_LENGTH = (1 << 31) - 1
# Past this many entries, a list is not searched for samplers.
MOST_WRAPPED = 64
_WITHOUT_STATE = ("torch.utils.data.", "builtins", "numpy")


def layers(sampler: Any) -> list[Any]:
    """It, and the samplers that it wraps."""
    found, base = [sampler], sys.modules["torch"].utils.data.Sampler
    for layer in found:
        for name, part in objects.named_attributes(layer).items():
            for each in part[:MOST_WRAPPED] if isinstance(part, list | tuple) else [part]:
                is_sampler = isinstance(each, base) or ("sampler" in name and hasattr(each, "__iter__"))
                if is_sampler and not any(each is known for known in found):
                    found.append(each)
    return found


def holds_generators(sampler: Any) -> bool:
    return any(as_generator(part) for layer in layers(sampler) for _, part in objects.parts(layer))


@dataclass(frozen=True, eq=False)
class SamplerOrder:
    sampler: Any
    dataset: Any
    #: The loader's own, from which it draws a seed for its workers before each pass, or only before the first.
    generator: Any = None
    draws_once: bool = False
    #: Turns the keys of a pass into what an `order` returns.
    arrange: Callable[[list[Any]], Any] = list

    def __call__(self, epoch: int, rng: np.random.Generator) -> Any:
        epochs = SamplerEpochs(self)
        while (earlier := epochs.due_before(epoch)) is not None:
            epochs(earlier, rng)
        return epochs(epoch, rng)

    @cached_property
    def told(self) -> list[Any]:
        """The samplers that are told of each epoch."""
        return [layer for layer in layers(self.sampler) if hasattr(layer, "set_epoch")]

    def set_epoch(self, epoch: int) -> None:
        for layer in self.told:
            layer.set_epoch(epoch)

    def copy(self) -> "SamplerOrder":
        datasets = sys.modules["torch"].utils.data.Dataset
        held = (part for layer in layers(self.sampler) for _, part in objects.parts(layer))
        shared = [self.dataset, *(part for part in held if isinstance(part, datasets))]
        return copy.deepcopy(self, {id(each): each for each in shared})

    def keys(self, epoch: int) -> Iterator[Any]:
        """One pass, as a DataLoader begins it."""
        keys: Iterator[Any] = iter(self.sampler)
        if self.generator is not None and not (epoch and self.draws_once):
            torch = sys.modules["torch"]
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        return keys


class SamplerEpochs:
    """One process's way through the epochs of a sampler."""

    def __init__(self, order: SamplerOrder) -> None:
        self._order = order
        #: A copy that has been through the epochs before `_next_epoch`, and the digest of the original meanwhile.
        self._advanced: SamplerOrder | None = None
        self._next_epoch = self._original = 0
        is_torchs = all(type(each).__module__.startswith(_WITHOUT_STATE) for each in layers(order.sampler))
        self._may_have_state = not is_torchs or holds_generators(order.sampler)

    def _digest(self) -> int:
        return snapshots.digest(snapshots.take({"": self._order.sampler}, snapshots.THOROUGH))

    def due_before(self, epoch: int) -> int | None:
        """An earlier epoch that must be listed first."""
        if self._advanced and (epoch < self._next_epoch or self._digest() != self._original):
            self._advanced, self._next_epoch = None, 0
        return self._next_epoch if self._may_have_state and self._next_epoch < epoch else None

    def __call__(self, epoch: int, rng: np.random.Generator) -> Any:
        order, self._advanced, self._next_epoch = self._advanced or self._order.copy(), None, 0
        order.set_epoch(epoch)
        dataset_before = snapshots.take({"dataset": order.dataset}, snapshots.QUICK)
        keys = _listed(order, epoch)
        _refuse_changes(order, dataset_before)
        if self._may_have_state:
            self._advanced, self._next_epoch, self._original = order, epoch + 1, self._digest()
        return order.arrange(keys)


def own_copy(key: Any) -> Any:
    """A batch sampler may fill one list or array again and again."""
    return list(key) if isinstance(key, list) else key.tolist() if hasattr(key, "tolist") else key


def _refuse_changes(order: SamplerOrder, before: snapshots.Snapshot) -> None:
    """What a sampler does to the dataset would reach only one worker. It may fill a cache there."""
    for path in snapshots.changes(before, snapshots.take({"dataset": order.dataset}, snapshots.QUICK)):
        if path in before and not isinstance(before[path].content, snapshots.Length | None):
            raise ValueError(
                f"{name_of(order.sampler)} changes {path}, which other workers would not see. Make that change in a "
                "set_epoch(epoch) method of the dataset"
            )


def _listed(order: SamplerOrder, epoch: int) -> list[Any]:
    own_length = 0
    with suppress(TypeError, NotImplementedError, OverflowError):
        own_length = len(order.sampler) if len(order.sampler) < ENDLESS_LENGTH else 0
    keys, rows_left = [], max(MOST_REPEATS * len(order.dataset), LEAST_LIMIT)
    for key in map(own_copy, order.keys(epoch)):
        keys.append(key)
        if len(keys) > own_length:
            rows_left -= len(key) if isinstance(key, list) else 1
            if rows_left < 0:
                raise ValueError(f"{name_of(order.sampler)} does not end. Let each pass over it stop after one epoch")
    return keys
