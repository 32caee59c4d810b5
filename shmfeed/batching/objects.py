"""Walks the user's objects, and sums up their state so that a change to it shows.

The walk follows attributes, containers, closures, and the globals that the user's functions name. It has a bound, so
very large arrays and containers are only sampled.
"""

import ctypes
import dis
import marshal
import mmap
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

_OURS = f"{Path(__file__).parents[1]}/"
_NOT_USERS = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen", _OURS)
_SCALARS = (str, bytes, int, float, complex, type(None), np.generic, np.dtype, range, slice, PurePath, Enum, date)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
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
# Up to this many entries of a container, or cells of an array, stand for one that is too large.
SAMPLED_ENTRIES, SAMPLED_CELLS = 256, 4096


class Effort(NamedTuple):
    objects: int
    hashed_bytes: int


THOROUGH = Effort(20_000, 128 << 20)
# For a worker, in which every object that is looked at stops being shared.
QUICK = Effort(400, 256 << 10)


class Sign(NamedTuple):
    """What is known of one object, apart from its parts."""

    content: Hashable
    #: The object, where nothing can be seen of it but whether it is still the same one.
    opaque: object = None


#: By the way in which each object is reached, such as `Photos.transform.size`.
State = dict[str, Sign]


def is_users_file(path: object) -> bool:
    return isinstance(path, str) and not path.startswith(_NOT_USERS) and "site-packages" not in path


def is_users_class(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    return home is None or kind.__module__ == "__main__" or is_users_file(vars(home).get("__file__"))


def travels_by_value(function: FunctionType) -> bool:
    """Whether a pickle holds its code and the globals that it names, and not only its name."""
    return function.__module__ == "__main__" or "<" in function.__qualname__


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


def parts(holder: Any) -> list[tuple[str, Any]]:
    """What an object holds directly, each with the step that leads to it."""
    kind = type(holder)
    if kind is FunctionType:
        return _parts_of_function(holder)
    if issubclass(kind, type):
        members = [(f".{name}", part) for name, part in vars(holder).items() if name != "__init__"]
        members = [(step, part) for step, part in members if not step.startswith(".__") or type(part) is FunctionType]
        return [*members, (".__bases__", holder.__bases__)] if is_users_class(holder) else []
    if issubclass(kind, (*_SCALARS, ModuleType, np.ndarray)) or _is_machinery(kind) or hasattr(kind, "iloc"):
        return []
    if issubclass(kind, MethodType | partial | property | staticmethod | classmethod):
        names = ("__self__", "__func__", "func", "args", "keywords", "fget")
        return [(f".{name}", getattr(holder, name)) for name in names if hasattr(holder, name)]
    if str(kind.__module__).startswith("keras") and hasattr(kind, "weights"):
        return [(".weights", holder.weights)]
    found = [(f".{name}", part) for name, part in list(attributes(holder).items())]
    for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
        for name, slot in vars(base).items():
            with suppress(AttributeError):
                found += [(f".{name}", slot.__get__(holder))] if type(slot) is MemberDescriptorType else []
    if issubclass(kind, _CONTAINERS):
        found += [(f"[{key!r:.60}]", part) for key, part in _sampled_entries(holder)]
    return [*found, (".__class__", kind)] if is_users_class(kind) else found


def _is_machinery(kind: type) -> bool:
    home = f"{kind.__module__}."
    return home.startswith(tuple(f"{name}." for name in _MACHINERY))


def _parts_of_function(function: FunctionType) -> list[tuple[str, Any]]:
    used = named_globals(function) if is_users_file(function.__code__.co_filename) else {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            used[name] = cell.cell_contents
    for name, module in [(name, part) for name, part in used.items() if isinstance(part, ModuleType)]:
        taken = (name for action, name in instructions(function.__code__) if action in ("LOAD_ATTR", "LOAD_METHOD"))
        used |= {f"{name}.{member}": vars(module)[member] for member in taken if member in vars(module)}
    found = [(f" (which uses {name!r})", part) for name, part in used.items()]
    return [*found, (".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]


def _base_of(container: object) -> Any:
    """The built-in class whose methods see its entries, whatever a subclass overrides."""
    return next(kind for kind in _CONTAINERS if issubclass(type(container), kind))


def _sampled_entries(container: Any) -> list[tuple[Any, Any]]:
    base = _base_of(container)
    length = base.__len__(container)
    step = length // SAMPLED_ENTRIES + 1
    if base in (list, tuple):
        return [(index, base.__getitem__(container, index)) for index in range(0, length, step)]
    entries = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    # Passing over an entry writes to it, so only the first are looked at.
    return list(islice(entries, SAMPLED_ENTRIES))


def walk(roots: dict[str, object], most: int) -> Iterator[object]:
    queue, seen = deque(roots.values()), dict[int, object]()
    while queue and len(seen) < most:
        if id(found := queue.popleft()) not in seen:
            seen[id(found)] = found
            yield found
            queue += [
                part for _, part in parts(found) if not issubclass(type(part), _SCALARS) or isinstance(part, Enum)
            ]


def state_of(roots: dict[str, object], effort: Effort, ignored: Collection[str] = ()) -> State:
    queue, state, seen, bytes_left = deque(roots.items()), State(), dict[int, object](), effort.hashed_bytes
    while queue and len(state) < effort.objects:
        path, found = queue.popleft()
        if path in ignored:
            continue
        if issubclass(type(found), _SCALARS):
            state[path] = Sign(found if type(found) in (int, str, bytes) else repr(found))
        elif id(found) in seen:
            state[path] = Sign(type(found).__qualname__)
        else:
            seen[id(found)] = found
            if (data := _data_of(found, bytes_left, effort)) is not None:
                bytes_left -= data.nbytes
                is_one_number = data.size == 1 and data.dtype.kind in "iu"
                state[path] = Sign(data.item() if is_one_number else _hash(data))
                children = (
                    [(f".{name}", part) for name, part in attributes(found).items()]
                    if isinstance(found, _CONTAINERS)
                    else []
                )
            else:
                children = parts(found)
                state[path] = _sign_of(found, has_parts=bool(children))
            queue += [(path + step, part) for step, part in children]
    return state


def _sign_of(found: Any, *, has_parts: bool) -> Sign:
    kind = type(found)
    if kind is FunctionType:
        constants = [each for each in found.__code__.co_consts if isinstance(each, _SCALARS)]
        return Sign(repr((found.__code__.co_code, found.__code__.co_names, constants)))
    if issubclass(kind, _CONTAINERS):
        return Sign((kind.__qualname__, _base_of(found).__len__(found)))
    if issubclass(kind, type):
        return Sign(found.__qualname__)
    is_builtin_iterator = kind.__module__ == "builtins" and hasattr(kind, "__next__")
    return Sign(
        (kind.__qualname__, operator.length_hint(found) if is_builtin_iterator else 0), None if has_parts else found
    )


def _data_of(found: Any, most_bytes: int, effort: Effort) -> np.ndarray[Any, Any] | None:
    """Its values, or past `most_bytes` a sample of them. None unless it is an array, or a long list of plain values."""
    kind = type(found)
    if issubclass(kind, _CONTAINERS):
        return _marshalled(found, most_bytes)
    values: Any = None
    with suppress(TypeError, RuntimeError, ValueError):
        if issubclass(kind, np.ndarray) and memmap_under(found) is None:
            values = found
        elif issubclass(kind, ctypes.Array | ctypes._SimpleCData | bytearray):
            values = np.asarray(memoryview(found))
        elif hasattr(kind, "iloc"):
            values = found.iloc[:: found.size * 64 // max(most_bytes, 64 * SAMPLED_CELLS) + 1].to_numpy()
        elif hasattr(kind, "is_cuda"):
            values = found.detach().numpy() if found.is_cpu else np.array([found._version, found.data_ptr()])
        elif kind.__name__ == "Variable" and hasattr(kind, "numpy") and effort is THOROUGH:
            values = found.numpy()
        elif kind.__module__.startswith("PIL.") and hasattr(kind, "__array_interface__"):
            values = np.asarray(found)
    if values is None:
        return None
    # An object stands for more bytes than its pointer has.
    is_small = values.nbytes * (8 if values.dtype.hasobject else 1) <= most_bytes
    return np.asarray(values if is_small else values.flat[:: values.size // SAMPLED_CELLS | 1])


def _marshalled(container: Any, most_bytes: int) -> np.ndarray[Any, Any] | None:
    base = _base_of(container)
    if (length := base.__len__(container)) <= 32:
        return None
    sample = [part for _, part in _sampled_entries(container)[:16]]
    # Arrays would be marshalled too, and each might be large.
    if any(not issubclass(type(part), _SCALARS + _CONTAINERS) for each in sample for part in walk({"": each}, 64)):
        return None
    with suppress(ValueError):
        # Version 2 gives the same bytes every time, and writes to no entry.
        if len(marshal.dumps(sample, 2)) * length // len(sample) <= most_bytes:
            whole = (
                container
                if type(container) is base
                else base(dict.items(container) if base is dict else base.__iter__(container))
            )
            return np.frombuffer(marshal.dumps(whole, 2), np.uint8)
    return None


def memmap_under(values: object) -> "np.memmap[Any, Any] | None":
    """The mapping of a file that an array is a view of."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap):
            return values
        values = values.base
    return None


def _hash(values: np.ndarray[Any, Any]) -> Hashable:
    if values.dtype.hasobject:
        cells = [cell if isinstance(cell, _SCALARS) else type(cell).__qualname__ for cell in values.ravel().tolist()]
        return values.shape, xxh3_64_intdigest(ascii(cells).encode())
    return (
        values.shape,
        values.dtype.str,
        xxh3_64_intdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data),
    )


def changes(before: State, after: State) -> list[str]:
    """The paths that differ, nearest first."""
    paths: Iterable[str] = before | after
    return [path for path in paths if path not in before or path not in after or not _agree(before[path], after[path])]


def _agree(one: Sign, other: Sign) -> bool:
    return one.content == other.content and one.opaque is other.opaque


def digest(state: State) -> int:
    """Equal in any process for equal states."""
    return xxh3_64_intdigest(ascii([(path, sign.content) for path, sign in state.items()]).encode())
