"""Finds the random generators that user code holds, and knows how to read and seed each kind."""

import gc
import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache, partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_intdigest

from shmfeed.batching.objects import (
    SCALARS,
    attributes,
    base_of,
    is_users_class,
    is_users_file,
    named_globals,
    travels_by_value,
)

# The search stays out of data: large containers, and whatever lies past this many objects.
MAX_CONTAINER = 2000
MAX_OBJECTS, MAX_DEPTH = 200_000, 100
# Packages whose own generators are seeded by name, or give no data. Looking through them would slow every start.
_NOT_SEARCHED = {"shmfeed", "numpy", "scipy", "pandas", "h5py", "torch", "tensorflow", "keras", "jax"}


#: The modules whose functions are methods of one global generator.
GLOBAL_GENERATORS = ("random", "numpy.random")


def global_generator(module: str) -> object:
    return import_module(module).random.__self__


class HeldGenerator(NamedTuple):
    generator: object
    seed: Callable[[int], object]
    #: Its state, which `restore` takes. It is equal for two generators that would draw the same numbers.
    save: Callable[[], Any]
    restore: Callable[[Any], object]

    def state(self) -> Hashable:
        return _hashable(self.save())


def find_generators(roots: Iterable[object], *, is_imported: bool) -> list[HeldGenerator]:
    """In a fixed order. A generator's place in it goes into its seeds, and so is part of what makes a stream.

    That order is the same for the user's own objects and for a pickle of them. `is_imported` means that they come
    from `shmfeed serve`'s import, for which it is the order in which a module's objects hold them.
    """
    roots = list(roots)
    reachable = _reachable(roots, _as_imported if is_imported else AsPickled(roots).children)
    found = {id(each): held for each in reachable if (held := as_generator(each))}
    globals_ = {id(global_generator(name)) for name in GLOBAL_GENERATORS}
    for each in _held_by_libraries(reachable):
        if id(each) not in globals_ and (held := as_generator(each)):
            found.setdefault(id(each), held)
    return list(found.values())


def as_generator(found: Any) -> HeldGenerator | None:
    kind = type(found)
    home = str(kind.__module__)
    if issubclass(kind, np.random.RandomState):
        bits = found._bit_generator
        seed = (lambda key: found.seed(key & 0xFFFFFFFF)) if type(bits) is np.random.MT19937 else _bit_seeder(bits)
        return HeldGenerator(found, seed, partial(found.get_state, legacy=False), found.set_state)
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        bits = found if issubclass(kind, np.random.BitGenerator) else found._bit_generator
        return HeldGenerator(found, _bit_seeder(bits), lambda: bits.state, partial(setattr, bits, "state"))
    if issubclass(kind, random.SystemRandom):
        return HeldGenerator(found, found.seed, object, id)
    if issubclass(kind, random.Random):
        return HeldGenerator(found, found.seed, found.getstate, found.setstate)
    if kind.__name__ == "Generator" and home.startswith("torch"):
        return HeldGenerator(found, found.manual_seed, found.get_state, found.set_state)
    if kind.__name__ == "Generator" and home.startswith("tensorflow"):
        return HeldGenerator(found, found.reset_from_seed, found.state.numpy, found.reset)
    if kind.__name__ == "SeedGenerator" and home.startswith("keras"):
        assign = found.state.assign
        return HeldGenerator(
            found, lambda key: assign(np.array([key >> 33, 0], found.state.dtype)), found.state.numpy, assign
        )
    if home.startswith(("keras", "tf_keras")) and "total_batches_seen" in attributes(found):
        # Keras's image iterators seed np.random with their `seed` plus this count of their calls.
        count = partial(setattr, found, "total_batches_seen")
        return HeldGenerator(
            found,
            lambda key: count(key >> 34),
            lambda: (found.seed, found.total_batches_seen),
            lambda old: count(old[1]),
        )
    return None


def _hashable(state: Any) -> Hashable:
    if isinstance(state, dict):
        # NumPy's two kinds of generator are twins if their bits are.
        return tuple(_hashable(part) for name, part in state.items() if "gauss" not in name)
    return np.asarray(state).tobytes() if hasattr(state, "shape") else state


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
    packages.discard("__main__")
    modules = module_names(len(sys.modules)).split() if packages else []
    for name in (name for name in modules if name.partition(".")[0] in packages):
        names = getattr(sys.modules.get(name), "__dict__", {})
        if names.get("__file__") and not is_users_file(names["__file__"]):
            for value in list(names.values()):
                yield from vars(value).values() if issubclass(type(value), type) else (value,)


@lru_cache(1)
def module_names(count: int) -> str:
    """Sorted, and kept as one text: going through a framework's 4,000 would unshare 10 MB of a fork's pages."""
    return " ".join(sorted(sys.modules))


def _module_of(found: Any) -> str:
    kind = type(found)
    if issubclass(kind, ModuleType):
        return str(vars(found).get("__name__"))
    return str(found.__module__ if issubclass(kind, type | FunctionType) else kind.__module__)


def _reachable(roots: Iterable[object], children: Callable[[Any], Iterable[object]]) -> list[object]:
    """Objects that user code holds, through attributes, closures and the globals of its own modules."""
    found = list(roots)
    seen = set(map(id, found))
    for holder in found:
        if len(found) > MAX_OBJECTS:
            break
        for child in children(holder):
            if id(child) not in seen and not issubclass(type(child), str | bytes | int | float):
                seen.add(id(child))
                found.append(child)
    return found


def _children(holder: Any) -> list[object]:
    kind = type(holder)
    if as_generator(holder) and "total_batches_seen" not in attributes(holder):
        return []
    if kind is FunctionType:
        used = holder.__globals__ if is_users_file(holder.__code__.co_filename) else {}
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, *used.values()]
    if issubclass(kind, ModuleType):
        return list(vars(holder).values()) if is_users_file(vars(holder).get("__file__")) else []
    if issubclass(kind, type):
        return [*vars(holder).values(), *holder.__bases__] if is_users_class(holder) else []
    if issubclass(kind, list | tuple | dict | set) and base_of(holder).__len__(holder) > MAX_CONTAINER:
        return []
    # Python keeps attributes inside an object until its `__dict__` is asked for, as unpickling does.
    attributes(holder)
    return gc.get_referents(holder)


def _as_imported(holder: Any) -> list[object]:
    own = {} if isinstance(holder, FunctionType | ModuleType) else attributes(holder)
    return [part for each in _children(holder) for part in (own.values() if each is own else (each,))]


class AsPickled:
    """What each object would hold after a trip through cloudpickle, which copies the code of a script.

    The functions of one script then share the globals that any of them names, and no others. The script's model, or a
    generator with which it only made its data, so has no part in the stream.
    """

    def __init__(self, roots: list[object]) -> None:
        self._globals: dict[int, dict[str, object]] = {}
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root, MAX_DEPTH)

    def _visit(self, found: Any, depth: int) -> None:
        """In the order of a pickle, in which a function is complete only after all that it names."""
        is_code = isinstance(found, FunctionType | type)
        is_named = isinstance(found, ModuleType) or (is_code and not travels_by_value(found))
        if (
            is_named
            or not depth
            or id(found) in self._seen
            or len(self._seen) > MAX_OBJECTS
            or isinstance(found, SCALARS)
        ):
            return
        self._seen.add(id(found))
        if isinstance(found, FunctionType):
            for part in (found.__kwdefaults__, found.__defaults__, found.__closure__, *named_globals(found).values()):
                self._visit(part, depth - 1)
            self._globals.setdefault(id(found.__globals__), {}).update(named_globals(found))
        else:
            first = found.__bases__ if is_code else (type(found),)
            for part in (*first, *self.children(found)):
                self._visit(part, depth - 1)

    def children(self, holder: Any) -> list[object]:
        kind = type(holder)
        if kind is FunctionType and travels_by_value(holder) and is_users_file(holder.__code__.co_filename):
            used = self._globals.get(id(holder.__globals__)) or named_globals(holder)
            return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, *used.values()]
        if issubclass(kind, type) and travels_by_value(holder):
            return [*(vars(holder)[name] for name in sorted(vars(holder))), *holder.__bases__]
        if hasattr(kind, "__slots__") and travels_by_value(kind) and not issubclass(kind, tuple):
            pickled = object.__getstate__(holder)
            return [*pickled[1].values(), kind] if isinstance(pickled, tuple) and not pickled[0] else _children(holder)
        return _children(holder)
