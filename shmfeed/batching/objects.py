"""Walks the user's objects: through attributes, containers, closures, and the globals that their functions name."""

import dis
import mmap
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from shmfeed.values.tensors import is_tensor

_OURS = f"{Path(__file__).parents[1]}/"
_NOT_USERS = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen", _OURS)
SCALARS = (str, bytes, int, float, complex, type(None), np.generic, np.dtype, range, slice, PurePath, Enum, date)
CONTAINERS = (list, tuple, set, frozenset, deque, dict)
# What these hold changes by itself, or is seeded anew for each call, and is no part of a sample.
_MACHINERY = (
    *("shmfeed", "logging", "threading", "queue", "concurrent", "asyncio", "tempfile", "random", "numpy.random"),
    *(
        "multiprocessing.managers",
        "multiprocessing.queues",
        "multiprocessing.pool",
        "h5py",
        "tqdm",
        "tensorflow",
        "jax",
    ),
)
# This many entries of a container stand for one that has more.
SAMPLED_ENTRIES = 256
MAX_OBJECTS = 20_000


def is_users_file(path: object) -> bool:
    return isinstance(path, str) and not path.startswith(_NOT_USERS) and "site-packages" not in path


def is_users_class(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return home is None or kind.__module__ == "__main__" or is_users_file(vars(home).get("__file__"))


def travels_by_value(code: FunctionType | type) -> bool:
    """Whether a pickle holds its code and the globals that it names, and not only its name."""
    return code.__module__ == "__main__" or "<" in code.__qualname__


@lru_cache(1024)
def instructions(code: CodeType) -> list[tuple[str, Any]]:
    """The name and argument of each, in nested functions too."""
    nested = [each for constant in code.co_consts if isinstance(constant, CodeType) for each in instructions(constant)]
    return [(each.opname, each.argval) for each in dis.get_instructions(code)] + nested


def named_globals(function: FunctionType) -> dict[str, Any]:
    names = (name for action, name in instructions(function.__code__) if action.endswith("_GLOBAL"))
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def attributes(holder: object) -> dict[str, Any]:
    """Its own `__dict__`, with none of its code run."""
    try:
        found = object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def slots(holder: object) -> dict[str, Any]:
    found = {}
    for base in type(holder).__mro__ if hasattr(type(holder), "__slots__") else ():
        for name, slot in vars(base).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(holder)
    return found


def named_attributes(holder: object) -> dict[str, Any]:
    return attributes(holder) | slots(holder)


def parts(holder: Any, entries: int = SAMPLED_ENTRIES) -> list[tuple[str, Any]]:
    """What an object holds directly, each with the step that leads to it."""
    kind = type(holder)
    if kind is FunctionType:
        return _parts_of_function(holder)
    if issubclass(kind, type):
        members = [(f".{name}", part) for name, part in vars(holder).items() if name != "__init__"]
        members = [(step, part) for step, part in members if not step.startswith(".__") or type(part) is FunctionType]
        return [*members, (".__bases__", holder.__bases__)] if is_users_class(holder) else []
    if kind is ModuleType and holder.__name__ != "__main__" and is_users_file(vars(holder).get("__file__")):
        return [
            (f".{name}", part) for name, part in list(vars(holder).items()) if name[0] != "_" and not callable(part)
        ]
    if hasattr(kind, "iloc") and holder.ndim == 2:
        return _parts_of_frame(holder, entries)
    if issubclass(kind, (*SCALARS, ModuleType, np.ndarray)) or is_machinery(kind) or hasattr(kind, "iloc"):
        return []
    if issubclass(kind, MethodType | partial | property | staticmethod | classmethod):
        names = ("__self__", "__func__", "func", "args", "keywords", "fget")
        return [(f".{name}", getattr(holder, name)) for name in names if hasattr(holder, name)]
    if str(kind.__module__).startswith("keras") and hasattr(kind, "weights"):
        public = [(f".{name}", part) for name, part in attributes(holder).items() if name[0] != "_"]
        settings = [(step, part) for step, part in public if isinstance(part, SCALARS)]
        return [*settings, (".weights", holder.weights), (".layers", getattr(holder, "layers", None))]
    found = [(f".{name}", part) for name, part in named_attributes(holder).items()]
    if str(kind.__module__).startswith("scipy.sparse"):
        # It notes what it has found out about itself whenever it is read.
        found = [(step, part) for step, part in found if not step.startswith("._has_")]
    if issubclass(kind, CONTAINERS):
        found += [(f"[{key!r:.200}]", part) for key, part in sampled_entries(holder, entries)]
    return [*found, (".__class__", kind)] if is_users_class(kind) else found


def _parts_of_frame(frame: Any, entries: int) -> list[tuple[str, Any]]:
    found = [(".index", frame.index.to_series())]
    for name, column in islice(frame.items(), entries):
        found.append((f"[{name!r:.60}]", column))
        if column.dtype.name == "category":
            found.append((f"[{name!r:.60}].cat.categories", column.cat.categories.to_series()))
    return found


def is_machinery(kind: type) -> bool:
    home = f"{kind.__module__}."
    return home.startswith(tuple(f"{name}." for name in _MACHINERY))


def _parts_of_function(function: FunctionType) -> list[tuple[str, Any]]:
    used = named_globals(function) if is_users_file(function.__code__.co_filename) else {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            used[name] = cell.cell_contents
    taken = [name for action, name in instructions(function.__code__) if action in ("LOAD_ATTR", "LOAD_METHOD")]
    modules = [(name, part) for name, part in used.items() if isinstance(part, ModuleType)]
    for name, module in modules:
        members = {f"{name}.{member}": vars(module)[member] for member in taken if member in vars(module)}
        used |= members
        known = [each for _, each in modules]
        modules += [
            (path, part) for path, part in members.items() if isinstance(part, ModuleType) and part not in known
        ]
    found = [(f" (which uses {name!r})", part) for name, part in used.items()]
    return [*found, (".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]


def base_of(container: object) -> Any:
    """The built-in class whose methods see its entries, whatever a subclass overrides."""
    return next(kind for kind in CONTAINERS if issubclass(type(container), kind))


def sampled_entries(container: Any, most: int) -> list[tuple[Any, Any]]:
    base = base_of(container)
    length = base.__len__(container)
    step = length // most + 1
    if base in (list, tuple):
        return [(index, base.__getitem__(container, index)) for index in range(0, length, step)]
    entries = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    # Passing over an entry writes to it, so only the first are looked at.
    return list(islice(entries, most))


def walk(
    roots: dict[str, object],
    most: int = MAX_OBJECTS,
    entries: int = SAMPLED_ENTRIES,
    is_unused: Callable[[object, str], bool] = lambda holder, step: False,
) -> Iterator[object]:
    """Each object but plain values, once. `is_unused(holder, step)` names parts to leave out."""
    queue, seen = deque(roots.values()), dict[int, object]()
    while queue and len(seen) < most:
        if id(found := queue.popleft()) not in seen:
            seen[id(found)] = found
            yield found
            for step, part in parts(found, entries):
                if (not issubclass(type(part), SCALARS) or isinstance(part, Enum)) and not is_unused(found, step):
                    queue.append(part)


def is_dense_tensor_on_cpu(found: Any) -> bool:
    return is_tensor(found) and found.is_cpu and str(found.layout) == "torch.strided" and not found.is_nested


def memmap_under(values: object) -> "np.memmap[Any, Any] | None":
    """The mapping of a file that an array is a view of."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap):
            return values
        values = values.base
    return None
