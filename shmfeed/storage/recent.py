"""Keeps the most recently used of things that are costly to hold, such as open files."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(dict[Key, Value]):
    """A value is dropped, never closed: it must close with its last reference, so that no thread loses one in use.

    Each step is a single operation on the dict, since a lock could be held by another thread at a fork.
    """

    def __init__(self, room: int) -> None:
        self._room = room

    def use(self, key: Key, make: Callable[[Key], Value]) -> Value:
        value = self.pop(key, None)
        if value is None:
            if len(self) >= self._room:
                for oldest in list(self)[: len(self) - self._room + 1]:
                    self.pop(oldest, None)
            value = make(key)
        self[key] = value
        return value
