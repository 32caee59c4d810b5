"""Sums up the state of the user's objects, so that a change to it shows. Very large values are only sampled."""

import ctypes
import heapq
import io
import marshal
import operator
import os
import sqlite3
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import count
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shmfeed.batching import objects
from shmfeed.batching.objects import CONTAINERS, SCALARS
from shmfeed.values.tensors import is_tensor

SAMPLED_CELLS = 4096
# Going through Python objects is this many times slower than hashing as many bytes.
OBJECT_COST = 8


class Effort(NamedTuple):
    objects: int
    #: Of a container that has to be gone through.
    entries: int
    hashed_bytes: int


THOROUGH = Effort(objects.MAX_OBJECTS, 4096, 128 << 20)
# For a worker, in which every object that is looked at stops being shared.
QUICK = Effort(400, 64, 256 << 10)


class Length(NamedTuple):
    """Of a container."""

    kind: str
    entries: int


class Sign(NamedTuple):
    """What is known of one object, apart from its parts."""

    content: Hashable
    #: The object, where nothing can be seen of it but whether it is still the same one.
    opaque: object = None


#: By the way in which each object is reached, such as `Photos.transform.size`.
Snapshot = dict[str, Sign]


def take(roots: dict[str, object], effort: Effort, is_unused: Callable[[object, str], bool] | None = None) -> Snapshot:
    """`is_unused(holder, step)` names parts to leave out."""
    snapshot, bytes_left, turns = Snapshot(), effort.hashed_bytes, count()
    # Settings come before data: an entry of a long list counts for less than an attribute.
    queue = [(1, next(turns), path, found) for path, found in roots.items()]
    seen: dict[int, tuple[str, object]] = {}
    while queue and len(snapshot) < effort.objects:
        siblings, _, path, found = heapq.heappop(queue)
        if issubclass(type(found), SCALARS):
            snapshot[path] = Sign(_plain(found))
            continue
        if id(found) in seen:
            snapshot[path] = Sign(("the same as", seen[id(found)][0]))
            continue
        seen[id(found)] = path, found
        if (values := _values_of(found, bytes_left, effort)) is None:
            parts = objects.parts(found, effort.entries)
            snapshot[path] = _sign_of(found, has_parts=bool(parts))
        else:
            bytes_left -= values.nbytes
            # A tensor that NumPy cannot see may be replaced by one that has been written to as often.
            is_opaque = is_tensor(found) and not _is_plain_tensor(found)
            snapshot[path] = Sign(_hash(values), found if is_opaque else None)
            # A subclass of list may have attributes beside its entries.
            own = objects.attributes(found) if isinstance(found, CONTAINERS) else {}
            parts = [(f".{name}", part) for name, part in own.items()]
        siblings *= max(len(parts) // 16, 1)
        for step, part in parts:
            if not (is_unused and is_unused(found, step)):
                heapq.heappush(queue, (siblings, next(turns), path + step, part))
    return snapshot


def _plain(scalar: object) -> Hashable:
    if isinstance(scalar, np.integer):
        return int(scalar)
    return scalar if type(scalar) in (int, str, bytes, type(None)) else repr(scalar)


def _sign_of(found: Any, *, has_parts: bool) -> Sign:
    kind = type(found)
    if kind is FunctionType:
        steps = [step for step in objects.instructions(found.__code__) if not isinstance(step[1], CodeType)]
        return Sign(("code", xxh3_64_intdigest(ascii(steps).encode())))
    if issubclass(kind, CONTAINERS):
        return Sign(Length(kind.__qualname__, objects.base_of(found).__len__(found)))
    if issubclass(kind, type):
        return Sign(("class", found.__qualname__))
    return Sign((kind.__qualname__, _progress_of(found)), None if has_parts else found)


def _progress_of(found: Any) -> Hashable:
    """What moves as an iterator is used, or as a file is written to through a handle that can also read it."""
    kind = type(found)
    with suppress(OSError, ValueError, sqlite3.Error):
        if kind.__module__ == "builtins" and hasattr(kind, "__next__"):
            return operator.length_hint(found)
        if issubclass(kind, sqlite3.Connection):
            return int(found.total_changes)
        if issubclass(kind, io.IOBase) and found.readable():
            return os.fstat(found.fileno()).st_mtime_ns
        if kind.__module__.startswith("h5py") and hasattr(kind, "file") and found and found.file.mode != "r":
            return os.stat(found.file.filename).st_mtime_ns
    return None


def _values_of(found: Any, most_bytes: int, effort: Effort) -> np.ndarray[Any, Any] | None:
    """Its values, or past `most_bytes` a sample of them. None unless it is an array, or a long list of plain values."""
    kind = type(found)
    if issubclass(kind, CONTAINERS):
        return _as_bytes(found, most_bytes)
    values: Any = None
    with suppress(TypeError, RuntimeError, ValueError):
        if issubclass(kind, np.ndarray):
            mapped = objects.memmap_under(found)
            values = found if mapped is None or mapped.mode != "r" else None
        elif issubclass(kind, ctypes.Array | ctypes._SimpleCData | bytearray):
            values = np.asarray(memoryview(found))
        elif hasattr(kind, "iloc") and found.ndim == 1:
            values = found.iloc[:: len(found) * 8 * OBJECT_COST // max(most_bytes, 1 << 18) + 1].to_numpy()
        elif is_tensor(found):
            # The count of writes stands in for values that NumPy cannot see.
            values = np.array([found._version, found.numel()])
            values = found.detach().numpy() if _is_plain_tensor(found) else values
        elif kind.__name__ == "Variable" and hasattr(kind, "numpy") and effort is THOROUGH:
            values = found.numpy()
        elif kind.__module__.startswith("PIL.") and hasattr(kind, "__array_interface__"):
            values = np.asarray(found)
    if values is None:
        return None
    cost = values.nbytes * OBJECT_COST if values.dtype.hasobject else values.nbytes
    return np.asarray(values if cost <= most_bytes else values.flat[:: values.size // SAMPLED_CELLS | 1])


def _is_plain_tensor(tensor: Any) -> bool:
    return objects.is_dense_tensor_on_cpu(tensor) and "bfloat" not in str(tensor.dtype)


def _as_bytes(container: Any, most_bytes: int) -> np.ndarray[Any, Any] | None:
    base = objects.base_of(container)
    if (length := base.__len__(container)) <= 32:
        return None
    sample = objects.sampled_entries(container, 16)
    # An array in it might be large, and an object of the user's has parts.
    if not all(issubclass(type(part), SCALARS + CONTAINERS) for part in objects.walk({"": sample}, 256)):
        return None
    size = len(ascii(sample)) * length // len(sample)
    if size > most_bytes:
        return None
    if type(container) is not base:
        container = base(dict.items(container) if base is dict else base.__iter__(container))
    with suppress(ValueError):
        # Version 2 gives the same bytes every time, and writes to no entry.
        return np.frombuffer(marshal.dumps(container, 2), np.uint8)
    return np.frombuffer(ascii(container).encode(), np.uint8) if size * OBJECT_COST <= most_bytes else None


def _hash(values: np.ndarray[Any, Any]) -> Hashable:
    if values.size == 1 and values.dtype.kind in "iu":
        return int(values.item())
    if not values.dtype.hasobject:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        return values.shape, values.dtype.str, xxh3_64_intdigest(data)
    cells = values.ravel().tolist()
    try:
        text = marshal.dumps(cells, 2)
    except ValueError:
        text = ascii(list(map(_cell, cells))).encode()
    return values.shape, xxh3_64_intdigest(text)


def _cell(cell: object) -> object:
    if isinstance(cell, SCALARS):
        return cell
    # Its entries are not gone through again, since an array of objects may hold itself.
    values = _values_of(cell, 1 << 16, QUICK)
    if values is not None and not values.dtype.hasobject:
        return _hash(values)
    return f"{cell!r:.1000}" if type(cell) in CONTAINERS else type(cell).__qualname__


def changes(before: Snapshot, after: Snapshot) -> list[str]:
    """The paths that differ, nearest first."""
    return [path for path in before | after if not _agree(before.get(path), after.get(path))]


def _agree(one: Sign | None, other: Sign | None) -> bool:
    return bool(one and other and one.content == other.content and one.opaque is other.opaque)


def digest(snapshot: Snapshot) -> int:
    """Equal in any process for equal states."""
    return xxh3_64_intdigest(ascii([(path, sign.content) for path, sign in snapshot.items()]).encode())


def settings(snapshot: Snapshot) -> dict[str, Hashable]:
    """The single values that are reached through a global or a class, and so may not travel in a pickle."""
    reached = {path: sign.content for path, sign in snapshot.items() if "(which uses" in path or ".__class__" in path}
    return {path: content for path, content in reached.items() if isinstance(content, int | str | bytes)}
