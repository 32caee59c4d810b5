"""Seeds every generator that user code might draw from, so that forked workers do not repeat each other."""

import os
import random
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shmfeed.batching.held_generators import (
    GLOBAL_GENERATORS,
    HeldGenerator,
    as_generator,
    find_generators,
    global_generator,
)
from shmfeed.errors import UsageError
from shmfeed.linux import processes

_KERAS_STATE = "keras.src.backend.common.global_state"


@dataclass(slots=True)
class Making:
    """The call of user code that is under way."""

    key: int | None = None
    rng: np.random.Generator | None = None
    #: None where it is not known yet in which epoch the result will be used.
    epoch: int | None = 0


_making = Making()


def epoch() -> int:
    """In your code, the epoch that is being made. Outside a feed, as when you call your map by hand, it is 0."""
    if _making.epoch is None:
        raise UsageError(
            "With steps=, one call of a generator goes on through all epochs, and with shards or a batch_size it is "
            "not known in which an item will end up. Call shmfeed.epoch() in map_batch, or leave steps out."
        )
    return _making.epoch


def rng() -> np.random.Generator:
    """A Generator that depends only on the seed, the epoch and the position of what is being made.

    Outside a worker, as when you call your map by hand, it is seeded by the operating system.
    """
    if _making.rng is None or _making.key is None:
        _making.rng = np.random.default_rng(_making.key)
    return _making.rng


class Saved(NamedTuple):
    held: HeldGenerator
    state: Any

    def restore(self) -> None:
        self.held.restore(self.state)


class Seeder:
    """Generators that were once seen in the same state are twins, and get the same seeds from then on.

    People seed two alike, one for images and one for masks, so that both are changed in the same way.
    """

    def __init__(self, roots: Iterable[object], *, is_imported: bool = False) -> None:
        self._roots, self._is_imported = list(roots), is_imported
        self._tensorflow_is_due = False
        self._held: list[HeldGenerator] = []
        #: For each generator, the place in that list of the first of its twins.
        self._numbers: list[int] = []
        self.search()

    def search(self) -> None:
        """Look for generators, and again after user code has run and may have made some."""
        groups = {id(held.generator): number for held, number in zip(self._held, self._numbers, strict=True)}
        found = find_generators(self._roots, is_imported=self._is_imported)
        self._numbers = _first_places([groups.get(id(held.generator), object()) for held in found])
        self._held = found
        self.match_twins()

    def match_twins(self) -> None:
        """Call it after user code that may have seeded generators alike."""
        for place, first in enumerate(_first_places([held.state() for held in self._held])):
            kept, joining = sorted((self._numbers[first], self._numbers[place]))
            if kept != joining:
                self._numbers = [kept if number == joining else number for number in self._numbers]

    def __len__(self) -> int:
        return len(self._held)

    def set_epoch(self, number: int | None) -> None:
        _making.epoch = number

    def begin_worker(self) -> None:
        """Every worker would otherwise draw the same numbers from the C library, and from TensorFlow."""
        # Doing it for each call would add a tenth to the cost of a cheap sample.
        processes.libc.srand(int.from_bytes(os.urandom(4)) >> 1)
        self._tensorflow_is_due = True

    def generators(self) -> list[object]:
        return [*(held.generator for held in self._held), *_global_generators()]

    def save_held(self) -> list[Saved]:
        """Code may hold a global generator too, as after `from random import shuffle`. Those are left out."""
        shared = set(map(id, _global_generators()))
        return [Saved(held, held.save()) for held in self._held if id(held.generator) not in shared]

    def save_globals(self) -> list[Saved]:
        return [Saved(held, held.save()) for held in map(as_generator, _global_generators()) if held]

    @contextmanager
    def preserving(self) -> Iterator[None]:
        """Put every generator back as it was, for calls in the user's own process."""
        cv2, keras_state = map(sys.modules.get, ("cv2", _KERAS_STATE))
        with ExitStack() as restoring:
            for saved in (*self.save_held(), *self.save_globals()):
                restoring.callback(saved.restore)
            if cv2:
                # Its state cannot be read, so it goes on from one of its own draws.
                restoring.callback(cv2.setRNGSeed, int(cv2.randu(np.zeros(1, np.int32), 1, 1 << 30).flat[0]))
            if keras_state:
                name = "global_seed_generator"
                restoring.callback(keras_state.set_global_attribute, name, keras_state.get_global_attribute(name))
            for name in Making.__slots__:
                restoring.callback(setattr, _making, name, getattr(_making, name))
            yield

    def seed(self, key: int) -> None:
        _seed_globals(key)
        self._seed_tensorflow()
        self._seed_held(key)

    def seed_apart(self, key: int, *, held_key: int) -> None:
        """The held generators from a key of their own."""
        self._seed_held(held_key)
        _seed_globals(key)
        self._seed_tensorflow()

    def _seed_held(self, key: int) -> None:
        for place, held in enumerate(self._held):
            held.seed(xxh3_64_intdigest(key.to_bytes(8), self._numbers[place]))

    def _seed_tensorflow(self) -> None:
        if self._tensorflow_is_due and (eager := sys.modules.get("tensorflow.python.eager.context")):
            # Doing it for each call would rewind every tf.function, which would then always draw the same.
            self._tensorflow_is_due = False
            if eager.context_safe() and eager.global_seed() is not None:
                sys.modules["tensorflow"].random.set_seed(int.from_bytes(os.urandom(4)) >> 1)


def seed_as_a_loader_does(seed: int) -> None:
    """People subtract a worker's id from `torch.initial_seed()`, for a seed that all workers share."""
    random.seed(seed)
    sys.modules["torch"].default_generator.manual_seed(seed)


def _global_generators() -> list[object]:
    torch = sys.modules.get("torch")
    return [*map(global_generator, GLOBAL_GENERATORS), *([torch.default_generator] if torch else [])]


def _first_places(values: list[Hashable]) -> list[int]:
    """For each value, the place of the first that equals it."""
    places: dict[Hashable, int] = {}
    return [places.setdefault(value, place) for place, value in enumerate(values)]


def _seed_globals(key: int) -> None:
    _making.key, _making.rng = key, None
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    if (torch := sys.modules.get("torch")) is not None:
        # It keeps the low 32 bits, and the same ones would give the same stream as np.random.
        torch.default_generator.manual_seed(key >> 32)
    if (cv2 := sys.modules.get("cv2")) is not None:
        cv2.setRNGSeed((key >> 32) - (1 << 31))
    if (keras_state := sys.modules.get(_KERAS_STATE)) is not None:
        # Keras makes another when it is next needed, from `random`.
        keras_state.set_global_attribute("global_seed_generator", None)
