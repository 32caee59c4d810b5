"""Finds the random generators that user code holds, and knows how to read and seed each kind."""

import gc
import random
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Iterator
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_intdigest

# The search stays out of data: large containers, and whatever lies past this many objects.
MAX_CONTAINER = 2000
MAX_OBJECTS = 200_000
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")
# Packages whose own generators are seeded by name, or give no data. Looking through them would slow every start.
_NOT_SEARCHED = {"shmfeed", "numpy", "scipy", "pandas", "h5py", "torch", "tensorflow", "keras", "jax"}


#: The modules whose functions are methods of one global generator.
GLOBAL_GENERATORS = ("random", "numpy.random")


def global_generator(module: str) -> object:
    return import_module(module).random.__self__


class HeldGenerator(NamedTuple):
    generator: object
    seed: Callable[[int], object]
    #: Equal for two generators that would draw the same numbers.
    state: Callable[[], Hashable]


def find_generators(roots: Iterable[object]) -> list[HeldGenerator]:
    """In a fixed order. A generator's place in it goes into its seeds, and so is part of what makes a stream."""
    reachable = _reachable(roots)
    found = {id(each): held for each in reachable if (held := _as_generator(each))}
    globals_ = {id(global_generator(name)) for name in GLOBAL_GENERATORS}
    for each in _held_by_libraries(reachable):
        if id(each) not in globals_ and (held := _as_generator(each)):
            found.setdefault(id(each), held)
    return list(found.values())


def _as_generator(found: Any) -> HeldGenerator | None:
    kind = type(found)
    if issubclass(kind, np.random.RandomState) and type(found._bit_generator) is np.random.MT19937:
        return HeldGenerator(found, lambda key: found.seed(key & 0xFFFFFFFF), lambda: _state_of(found._bit_generator))
    if issubclass(kind, np.random.RandomState | np.random.Generator | np.random.BitGenerator):
        bits = found if issubclass(kind, np.random.BitGenerator) else found._bit_generator
        return HeldGenerator(found, _bit_seeder(bits), lambda: _state_of(bits))
    if issubclass(kind, random.Random):
        return HeldGenerator(found, found.seed, object if issubclass(kind, random.SystemRandom) else found.getstate)
    if kind.__name__ == "Generator" and kind.__module__.startswith("torch"):
        return HeldGenerator(found, found.manual_seed, lambda: found.get_state().numpy().tobytes())
    if kind.__name__ == "Generator" and kind.__module__.startswith("tensorflow"):
        return HeldGenerator(found, found.reset_from_seed, lambda: found.state.numpy().tobytes())
    if kind.__name__ == "SeedGenerator" and kind.__module__.startswith("keras"):
        return HeldGenerator(
            found,
            lambda key: found.state.assign(np.array([key >> 33, 0], found.state.dtype)),
            lambda: found.state.numpy().tobytes(),
        )
    return None


def _state_of(bits: np.random.BitGenerator) -> Hashable:
    state = dict(bits.state)
    parts = [*state.pop("state").values(), *state.values()]
    return tuple(part.tobytes() if isinstance(part, np.ndarray) else part for part in parts)


def _bit_seeder(bits: Any) -> Callable[[int], None]:
    if type(bits) is not np.random.PCG64:
        return lambda key: setattr(bits, "state", type(bits)(key).state)
    # The usual kind, whose state is ten times quicker to write than to derive.
    state: dict[str, Any] = {**bits.state, "has_uint32": 0, "uinteger": 0}
    return lambda key: setattr(
        bits, "state", state | {"state": {"state": xxh3_128_intdigest(b"", key), "inc": key << 1 | 1}}
    )


def _held_by_libraries(reachable: list[object]) -> Iterator[object]:
    """The globals and class attributes of each installed package that user code reaches into."""
    packages = {_module_of(each).partition(".")[0] for each in reachable} - _NOT_SEARCHED - sys.stdlib_module_names
    for name in sorted(name for name in list(sys.modules) if name.partition(".")[0] in packages):
        names = getattr(sys.modules[name], "__dict__", {})
        if names.get("__file__") and not _is_users(names["__file__"]):
            for value in list(names.values()):
                yield from vars(value).values() if issubclass(type(value), type) else (value,)


def _module_of(found: Any) -> str:
    kind = type(found)
    if issubclass(kind, ModuleType):
        return str(vars(found).get("__name__"))
    return str(found.__module__ if issubclass(kind, type | FunctionType) else kind.__module__)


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
    if _as_generator(holder):
        return ()
    if kind is FunctionType:
        used = holder.__globals__.values() if _is_users(holder.__code__.co_filename) else ()
        return (holder.__closure__, holder.__defaults__, holder.__kwdefaults__, *used)
    if issubclass(kind, ModuleType):
        return vars(holder).values() if _is_users(vars(holder).get("__file__")) else ()
    if issubclass(kind, type):
        return (*vars(holder).values(), *holder.__bases__) if is_users_class(holder) else ()
    if issubclass(kind, list | tuple | dict | set) and len(holder) > MAX_CONTAINER:
        return ()
    return gc.get_referents(holder)


def is_users_class(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return home is None or kind.__module__ == "__main__" or _is_users(vars(home).get("__file__"))


def _is_users(path: str | None) -> bool:
    ours = __file__.removesuffix("pipeline/held_generators.py")
    return isinstance(path, str) and not path.startswith((*_LIBRARIES, ours)) and "site-packages" not in path
