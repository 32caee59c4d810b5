"""Keeps the most recently used of things that are costly to hold, such as open files."""

from collections.abc import Callable
from operator import itemgetter
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """Values whose weights add up to `room` at most.

    A value is dropped, never closed: it must close with its last reference, so that no thread loses one that it is
    using. Each step is a single operation on a dict, since a lock could be held by another thread at a fork.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._held: dict[Key, tuple[Value, int]] = {}

    def get(self, key: Key, make: Callable[[Key], Value], weight: int = 1) -> Value:
        entry = self._held.pop(key, None)
        if entry is None:
            self._make_room(weight)
            entry = make(key), weight
        self._held[key] = entry
        return entry[0]

    def _make_room(self, weight: int) -> None:
        held = self._held.copy()
        excess = weight + sum(map(itemgetter(1), held.values())) - self._room
        for key, (_, freed) in held.items():
            if excess <= 0:
                break
            self._held.pop(key, None)
            excess -= freed

    def clear(self) -> None:
        self._held.clear()
