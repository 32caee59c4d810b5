"""Sums up the state of the user's objects, so that a change to it shows. Very large values are only sampled."""

import ctypes
import marshal
import operator
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shmfeed.batching.objects import (
    CONTAINERS,
    MAX_OBJECTS,
    SCALARS,
    attributes,
    base_of,
    memmap_under,
    parts,
    sampled_entries,
    walk,
)

SAMPLED_CELLS = 4096


class Effort(NamedTuple):
    objects: int
    hashed_bytes: int


THOROUGH = Effort(MAX_OBJECTS, 128 << 20)
# For a worker, in which every object that is looked at stops being shared.
QUICK = Effort(400, 256 << 10)


class Sign(NamedTuple):
    """What is known of one object, apart from its parts."""

    content: Hashable
    #: The object, where nothing can be seen of it but whether it is still the same one.
    opaque: object = None


#: By the way in which each object is reached, such as `Photos.transform.size`.
Snapshot = dict[str, Sign]


def take(roots: dict[str, object], effort: Effort, ignored: Collection[str] = ()) -> Snapshot:
    queue, snapshot, bytes_left = deque(roots.items()), Snapshot(), effort.hashed_bytes
    seen: dict[int, object] = {}
    while queue and len(snapshot) < effort.objects:
        path, found = queue.popleft()
        if path in ignored:
            continue
        if issubclass(type(found), SCALARS):
            snapshot[path] = Sign(found if type(found) in (int, str, bytes) else repr(found))
            continue
        if id(found) in seen:
            snapshot[path] = Sign(type(found).__qualname__)
            continue
        seen[id(found)] = found
        if (values := _data_of(found, bytes_left, effort)) is None:
            children = parts(found)
            snapshot[path] = _sign_of(found, has_parts=bool(children))
        else:
            bytes_left -= values.nbytes
            is_one_number = values.size == 1 and values.dtype.kind in "iu"
            snapshot[path] = Sign(values.item() if is_one_number else _hash(values))
            # A subclass of list may have attributes beside its entries.
            own = attributes(found) if isinstance(found, CONTAINERS) else {}
            children = [(f".{name}", part) for name, part in own.items()]
        queue += [(path + step, part) for step, part in children]
    return snapshot


def _sign_of(found: Any, *, has_parts: bool) -> Sign:
    kind = type(found)
    if kind is FunctionType:
        constants = [each for each in found.__code__.co_consts if isinstance(each, SCALARS)]
        return Sign(repr((found.__code__.co_code, found.__code__.co_names, constants)))
    if issubclass(kind, CONTAINERS):
        return Sign((kind.__qualname__, base_of(found).__len__(found)))
    if issubclass(kind, type):
        return Sign(found.__qualname__)
    is_builtin_iterator = kind.__module__ == "builtins" and hasattr(kind, "__next__")
    return Sign(
        (kind.__qualname__, operator.length_hint(found) if is_builtin_iterator else 0), None if has_parts else found
    )


def _data_of(found: Any, most_bytes: int, effort: Effort) -> np.ndarray[Any, Any] | None:
    """Its values, or past `most_bytes` a sample of them. None unless it is an array, or a long list of plain values."""
    kind = type(found)
    if issubclass(kind, CONTAINERS):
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
    base = base_of(container)
    if (length := base.__len__(container)) <= 32:
        return None
    sample = [part for _, part in sampled_entries(container)[:16]]
    # Arrays would be marshalled too, and each might be large.
    if any(not issubclass(type(part), SCALARS + CONTAINERS) for each in sample for part in walk({"": each}, 64)):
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


def _hash(values: np.ndarray[Any, Any]) -> Hashable:
    if values.dtype.hasobject:
        cells = [cell if isinstance(cell, SCALARS) else type(cell).__qualname__ for cell in values.ravel().tolist()]
        return values.shape, xxh3_64_intdigest(ascii(cells).encode())
    return (
        values.shape,
        values.dtype.str,
        xxh3_64_intdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data),
    )


def changes(before: Snapshot, after: Snapshot) -> list[str]:
    """The paths that differ, nearest first."""
    paths: Iterable[str] = before | after
    return [path for path in paths if path not in before or path not in after or not _agree(before[path], after[path])]


def _agree(one: Sign, other: Sign) -> bool:
    return one.content == other.content and one.opaque is other.opaque


def digest(state: Snapshot) -> int:
    """Equal in any process for equal states."""
    return xxh3_64_intdigest(ascii([(path, sign.content) for path, sign in state.items()]).encode())
