"""Seeds every generator that user code might draw from, so that forked workers do not repeat each other."""

import ctypes
import os
import random
import sys
from collections.abc import Hashable, Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from shmfeed.pipeline.held_generators import HeldGenerator, find_generators

_key: int | None = None
_rng: np.random.Generator | None = None
# The generators that are seeded only once in a process, and have been.
_seeded_once: set[str] = set()
os.register_at_fork(after_in_child=_seeded_once.clear)


def rng() -> np.random.Generator:
    """A Generator that depends only on the seed, the epoch and the position of what is being made.

    Outside a worker, as when you call your map by hand, it is seeded by the operating system.
    """
    global _rng
    if _rng is None or _key is None:
        _rng = np.random.default_rng(_key)
    return _rng


class Seeder:
    """Generators that were once seen in the same state are twins, and get the same seeds from then on.

    People seed two alike, one for images and one for masks, so that both are changed in the same way.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._roots = list(roots)
        self._held: list[HeldGenerator] = []
        #: For each generator, the place in that list of the first of its twins.
        self._numbers: list[int] = []
        self.search()

    def search(self) -> None:
        """Look for generators, and again after user code has run and may have made some."""
        groups = {id(held.generator): number for held, number in zip(self._held, self._numbers, strict=True)}
        found = find_generators(self._roots)
        self._numbers = _first_places([groups.get(id(held.generator), object()) for held in found])
        self._held = found
        self.match_twins()

    def match_twins(self) -> None:
        """Call it after user code that may have seeded generators alike."""
        for place, first in enumerate(_first_places([held.state() for held in self._held])):
            kept, joining = sorted((self._numbers[first], self._numbers[place]))
            if kept != joining:
                self._numbers = [kept if number == joining else number for number in self._numbers]

    def seed(self, key: int) -> None:
        _seed_globals(key)
        for place, held in enumerate(self._held):
            held.seed(xxh3_64_intdigest(key.to_bytes(8), self._numbers[place]))


def _first_places(values: list[Hashable]) -> list[int]:
    """For each value, the place of the first that equals it."""
    places: dict[Hashable, int] = {}
    return [places.setdefault(value, place) for place, value in enumerate(values)]


def _seed_globals(key: int) -> None:
    global _key, _rng
    _key, _rng = key, None
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    if (torch := sys.modules.get("torch")) is not None:
        # It keeps the low 32 bits, and the same ones would give the same stream as np.random.
        torch.default_generator.manual_seed(key >> 32)
    if (cv2 := sys.modules.get("cv2")) is not None:
        cv2.setRNGSeed((key >> 32) - (1 << 31))
    if (keras_state := sys.modules.get("keras.src.backend.common.global_state")) is not None:
        # Keras makes another when it is next needed, from `random`.
        keras_state.set_global_attribute("global_seed_generator", None)
    # Every worker would otherwise draw the same numbers from these two.
    if "libc" not in _seeded_once:
        # Doing it for each call would add a tenth to the cost of a cheap sample.
        _seeded_once.add("libc")
        ctypes.CDLL(None).srand(key >> 33)
    if "tensorflow" in sys.modules and "tensorflow" not in _seeded_once:
        # Doing it for each call would rewind every tf.function, which would then always draw the same.
        _seeded_once.add("tensorflow")
        if sys.modules["tensorflow.python.eager.context"].global_seed() is not None:
            sys.modules["tensorflow"].random.set_seed(key >> 33)
