"""Takes back what epoch hooks did to the user's objects, where they ran in the user's own process."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from shmfeed.batching import objects

_ABSENT = object()
#: What names one change, and what takes it back.
Change = tuple[Hashable, Callable[[], object]]


class UndoLog:
    def __init__(self, roots: dict[str, object]) -> None:
        self._roots = roots
        self._undos: dict[Hashable, Callable[[], object]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Only what changes inside it is taken back, so the user's own changes stay."""
        watchers = [each for found in objects.walk(self._roots) for each in _watchers(found)]
        for watcher in watchers:
            next(watcher, None)
        try:
            yield
        finally:
            for change in (change for watcher in watchers for change in watcher if change):
                self._undos.setdefault(*change)

    def undo(self) -> None:
        while self._undos:
            self._undos.popitem()[1]()


# A watcher copies its object, yields None, and then yields what has changed since.
def _watchers(found: Any) -> Iterator[Iterator[Change | None]]:
    if isinstance(found, FunctionType):
        yield _watch_keys(found.__globals__, list(objects.named_globals(found)))
        for cell in found.__closure__ or ():
            yield _watch_attributes(cell, ["cell_contents"])
    elif isinstance(found, type):
        if objects.is_users_class(found):
            yield _watch_attributes(found, [name for name in vars(found) if not name.startswith("__")])
    elif isinstance(found, dict):
        yield _watch_keys(found, None)
    elif isinstance(found, list | deque | set):
        yield _watch_entries(found)
    elif isinstance(found, np.ndarray) or (getattr(type(found), "is_cpu", None) and found.is_cpu):
        with suppress(TypeError, RuntimeError):
            yield _watch_cells(found if isinstance(found, np.ndarray) else found.detach().numpy())
    if not isinstance(found, type) and objects.parts(found):
        yield _watch_keys(objects.attributes(found), None)


def _watch_keys(mapping: dict[Any, Any], only: list[str] | None) -> Iterator[Change | None]:
    before = dict.copy(mapping)
    yield None
    for key in before.keys() | dict.keys(mapping) if only is None else only:
        if key not in before:
            yield (id(mapping), key), partial(mapping.pop, key, None)
        elif dict.get(mapping, key, _ABSENT) is not before[key]:
            yield (id(mapping), key), partial(mapping.__setitem__, key, before[key])


def _watch_attributes(holder: object, names: list[str]) -> Iterator[Change | None]:
    def values() -> dict[str, Any]:
        with suppress(ValueError):
            return {
                name: vars(holder).get(name) if isinstance(holder, type) else getattr(holder, name) for name in names
            }
        return {}

    before = values()
    yield None
    for name, value in values().items():
        if name in before and value is not before[name]:
            yield (id(holder), name), partial(setattr, holder, name, before[name])


def _watch_entries(container: Any) -> Iterator[Change | None]:
    def restore() -> None:
        container.clear()
        refill(before)

    before, refill = list(container.copy()), container.update if isinstance(container, set) else container.extend
    yield None
    if list(map(id, before)) != list(map(id, container.copy())):
        yield id(container), restore


def _watch_cells(values: np.ndarray[Any, Any]) -> Iterator[Change | None]:
    if values.flags.writeable and objects.memmap_under(values) is None:
        before = values.copy()
        yield None
        if before.tobytes() != values.tobytes():
            yield (values.ctypes.data, values.shape), partial(np.copyto, values, before)
