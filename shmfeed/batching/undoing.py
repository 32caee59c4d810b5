"""Takes back what the user's code did to the user's objects, where it ran in the user's own process.

Containers, arrays and attributes are put back in place, so that whatever else refers to them sees that too. An
attribute that this does not restore, such as a DataFrame, is replaced by a copy from a pickle.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from shmfeed.batching import objects, snapshots
from shmfeed.batching.held_generators import as_generator
from shmfeed.errors import UserCodeError

# A larger array is not copied. If it is changed, that is an error.
MAX_ARRAY_BYTES = 1 << 30
MAX_PICKLED_ENTRIES = 50_000
_ABSENT = object()
#: What names one change, and what takes it back.
Change = tuple[Hashable, Callable[[], object]]
#: Made before the code runs, and called after it for what has changed.
Watcher = Callable[[], list[Change]]


class UndoLog:
    def __init__(self, roots: dict[str, object]) -> None:
        self._roots = roots
        self._in_place: dict[Hashable, Callable[[], object]] = {}
        self._by_copy: dict[Hashable, Callable[[], object]] = {}
        self._before: dict[str, Hashable] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Only what changes inside it is taken back, so the user's own changes stay."""
        found = objects.walk(self._roots, entries=snapshots.THOROUGH.entries)
        watchers = [(self._in_place, watcher) for each in found for watcher in _watchers(each)]
        for root in self._roots.values():
            watchers += [(self._by_copy, _watch_pickle(root, name)) for name in objects.named_attributes(root)]
        before = self._snapshot()
        try:
            yield
        finally:
            for undos, watcher in watchers:
                for name, undo in watcher():
                    undos.setdefault(name, undo)
            for path in snapshots.changes(before, self._snapshot()):
                self._before.setdefault(path, before[path].content if path in before else _ABSENT)

    def _snapshot(self) -> snapshots.Snapshot:
        return snapshots.take(self._roots, snapshots.THOROUGH)

    def undo(self) -> None:
        for undos in (self._in_place, self._by_copy):
            while undos:
                undos.popitem()[1]()
        before, self._before = self._before, {}
        now = self._snapshot() if before else {}
        for path, content in before.items():
            if (
                content is not _ABSENT
                and path in now
                and now[path].content != content
                and "same as" not in str(content)
            ):
                raise UserCodeError(
                    f"Your code has changed {path} in this process, and that cannot be taken back, so another batch "
                    "or feed from the object would not start from epoch 0. Change a copy of it, and assign that "
                    "in its place."
                )


def _watchers(found: Any) -> Iterator[Watcher]:
    if isinstance(found, FunctionType):
        yield _watch_keys(found.__globals__, list(objects.named_globals(found)))
        for cell in found.__closure__ or ():
            yield _watch_attributes(cell, partial(_contents, cell))
    elif isinstance(found, type):
        if objects.is_users_class(found):
            yield _watch_attributes(
                found, lambda: {name: part for name, part in vars(found).items() if name[:2] != "__"}
            )
        return
    elif isinstance(found, dict | list | deque | set):
        yield _watch_entries(found)
    elif isinstance(found, np.ndarray):
        yield _watch_cells(found)
    elif objects.is_dense_tensor_on_cpu(found):
        with suppress(TypeError, RuntimeError):
            yield _watch_cells(found.detach().numpy())
    if objects.parts(found) and not hasattr(type(found), "iloc"):
        yield _watch_keys(objects.attributes(found), None)
        yield _watch_attributes(found, partial(objects.slots, found))


def _contents(cell: Any) -> dict[str, Any]:
    with suppress(ValueError):
        return {"cell_contents": cell.cell_contents}
    return {}


def _watch_keys(mapping: dict[Any, Any], only: list[str] | None) -> Watcher:
    def restore(key: Any) -> None:
        if key in before:
            mapping[key] = before[key]
        else:
            mapping.pop(key, None)

    def changes() -> list[Change]:
        keys = before | mapping if only is None else only
        changed = [key for key in keys if mapping.get(key, _ABSENT) is not before.get(key, _ABSENT)]
        return [((id(mapping), key), partial(restore, key)) for key in changed]

    before = dict(mapping)
    return changes


def _watch_attributes(holder: object, values: Callable[[], dict[str, Any]]) -> Watcher:
    def changes() -> list[Change]:
        changed = [name for name, value in values().items() if value is not before.get(name, value)]
        return [((id(holder), name), partial(setattr, holder, name, before[name])) for name in changed]

    before = values()
    return changes


def _watch_entries(container: Any) -> Watcher:
    def entries() -> list[Any]:
        if isinstance(container, dict):
            return [part for pair in container.items() for part in pair]
        return list(objects.base_of(container).__iter__(container))

    def restore() -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(before[::2], before[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)

    before = entries()
    return lambda: [] if list(map(id, before)) == list(map(id, entries())) else [(id(container), restore)]


def _watch_cells(values: np.ndarray[Any, Any]) -> Watcher:
    if not values.flags.writeable or values.nbytes > MAX_ARRAY_BYTES or objects.memmap_under(values) is not None:
        return list
    before = values.copy()
    change = (values.ctypes.data, values.shape), partial(np.copyto, values, before)
    return lambda: [] if before.tobytes() == values.tobytes() else [change]


class _Pickler(pickle.Pickler):
    """Keeps code, random generators, mapped files and the object itself as they are."""

    def __init__(self, file: io.BytesIO, kept: dict[int, object]) -> None:
        super().__init__(file, 5)
        self.kept = kept

    def persistent_id(self, obj: object) -> int | None:
        if isinstance(obj, type | FunctionType | ModuleType | np.memmap) or id(obj) in self.kept or as_generator(obj):
            self.kept[id(obj)] = obj
            return id(obj)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: dict[int, object]) -> None:
        super().__init__(file)
        self.kept = kept

    def persistent_load(self, pid: int) -> object:
        return self.kept[pid]


def _watch_pickle(root: object, name: str) -> Watcher:
    def pickled() -> bytes | None:
        with suppress(Exception):
            _Pickler(file := io.BytesIO(), kept).dump(objects.named_attributes(root)[name])
            return file.getvalue()
        return None

    def restore() -> None:
        if pickled() != before:
            setattr(root, name, _Unpickler(io.BytesIO(before or b""), kept).load())

    value, kept = objects.named_attributes(root)[name], {id(root): root}
    is_seen_in_place = isinstance(value, (np.ndarray, *objects.SCALARS)) or (
        type(value) in objects.CONTAINERS and len(value) > MAX_PICKLED_ENTRIES
    )
    before = None if is_seen_in_place else pickled()
    return lambda: [((id(root), name), restore)] if before and pickled() != before else []
