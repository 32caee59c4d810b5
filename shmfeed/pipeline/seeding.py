"""Seeds every generator that user code might draw from, so that forked workers do not repeat each other."""

import gc
import random
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

# The search for generators stays out of data: large containers, and whatever lies past this many objects.
MAX_CONTAINER = 2000
MAX_OBJECTS = 200_000
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")

_key: int | None = None
_rng: np.random.Generator | None = None


def rng() -> np.random.Generator:
    """A Generator that depends only on the seed, the epoch and the position of what is being made.

    Outside a worker, as when you call your map by hand, it is seeded by the operating system.
    """
    global _rng
    if _rng is None or _key is None:
        _rng = np.random.default_rng(_key)
    return _rng


class Seeder:
    def __init__(self, roots: Iterable[object]) -> None:
        self._setters = [setter for found in _reachable(roots) if (setter := _setter(found))]

    def seed(self, key: int) -> None:
        global _key, _rng
        _key, _rng = key, None
        random.seed(key)
        np.random.seed(key & 0xFFFFFFFF)
        if (torch := sys.modules.get("torch")) is not None:
            # It keeps the low 32 bits, and the same ones would give the same stream as np.random.
            torch.default_generator.manual_seed(key >> 32)
        for number, setter in enumerate(self._setters):
            setter(xxh3_64_intdigest(key.to_bytes(8), number))


def _setter(found: Any) -> Callable[[int], object] | None:
    kind = type(found)
    if issubclass(kind, np.random.RandomState):
        return (
            _setter(found._bit_generator)
            if type(found._bit_generator) is not np.random.MT19937
            else (lambda key: found.seed(key & 0xFFFFFFFF))
        )
    if issubclass(kind, np.random.Generator):
        return _setter(found.bit_generator)
    if kind is np.random.PCG64:
        state = found.state | {"has_uint32": 0, "uinteger": 0}

        def set_state(key: int) -> None:
            found.state = state | {"state": {"state": xxh3_128_intdigest(b"", key), "inc": key << 1 | 1}}

        return set_state
    if issubclass(kind, np.random.BitGenerator):
        return lambda key: setattr(found, "state", kind(key).state)
    if issubclass(kind, random.Random):
        return found.seed  # type: ignore[no-any-return]
    if kind.__name__ == "Generator" and kind.__module__.startswith("torch"):
        return found.manual_seed  # type: ignore[no-any-return]
    if kind.__name__ == "SeedGenerator" and kind.__module__.startswith("keras"):
        return lambda key: found.state.assign(np.array([key >> 33, 0], found.state.dtype))
    return None


def _reachable(roots: Iterable[object]) -> list[object]:
    """Objects that user code holds, through attributes, closures and the globals of its own modules."""
    found = list(roots)
    seen = set(map(id, found))
    for holder in found:
        if len(found) > MAX_OBJECTS:
            break
        for child in _children(holder):
            if id(child) not in seen and not issubclass(type(child), str | bytes | int | float):
                seen.add(id(child))
                found.append(child)
    return found


def _children(holder: Any) -> Iterable[object]:
    kind = type(holder)
    if _setter(holder):
        return ()
    if kind is FunctionType:
        used = holder.__globals__.values() if _is_users(holder.__code__.co_filename) else ()
        return (holder.__closure__, holder.__defaults__, holder.__kwdefaults__, *used)
    if issubclass(kind, ModuleType):
        return vars(holder).values() if _is_users(vars(holder).get("__file__")) else ()
    if issubclass(kind, type):
        home = sys.modules.get(holder.__module__)
        mine = home is None or holder.__module__ == "__main__" or _is_users(vars(home).get("__file__"))
        return (*vars(holder).values(), *holder.__bases__) if mine else ()
    if issubclass(kind, list | tuple | dict | set) and len(holder) > MAX_CONTAINER:
        return ()
    return gc.get_referents(holder)


def _is_users(path: str | None) -> bool:
    ours = __file__.removesuffix("pipeline/seeding.py")
    return isinstance(path, str) and not path.startswith((*_LIBRARIES, ours)) and "site-packages" not in path
