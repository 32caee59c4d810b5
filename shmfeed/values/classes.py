"""Names a class in one process, and finds it in another among those that are loaded. Nothing is imported for that."""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import msgspec


class ClassName(msgspec.Struct, array_like=True, frozen=True, gc=False):
    module: str
    name: str
    #: Those of a namedtuple or dataclass.
    fields: tuple[str, ...]
    #: 0 where that name leads to it. Else its `id`, which a fork shares, and which tells it from others of its name.
    address: int


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


@lru_cache(256)
def _fields(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()


def _look_up(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for step in name.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found


def name_of(kind: Any) -> ClassName:
    address = 0 if _look_up(kind.__module__, kind.__qualname__) is kind else id(kind)
    return ClassName(kind.__module__, kind.__qualname__, _fields(kind), address)


def _descendants(base: type) -> Iterator[type]:
    seen, waiting = {id(base)}, [base]
    for kind in waiting:
        yield kind
        direct: list[type] = type.__subclasses__(kind)
        children = [child for child in direct if id(child) not in seen]
        seen.update(map(id, children))
        waiting += children


def find(wanted: ClassName, base: type = object) -> Any:
    """That subclass of `base`, or None."""
    kind = None if wanted.address else _look_up(wanted.module, wanted.name)
    return kind if isinstance(kind, type) and _fields(kind) == wanted.fields else _search(wanted, base)


@lru_cache(256)
def _search(wanted: ClassName, base: type) -> type | None:
    """A script that is also served as a module has its classes under `__main__`."""
    named = [
        kind
        for kind in _descendants(base)
        if kind.__qualname__ == wanted.name
        and kind.__module__ in (wanted.module, "__main__")
        and _fields(kind) == wanted.fields
    ]
    return max(
        reversed(named), key=lambda kind: (id(kind) == wanted.address, kind.__module__ == wanted.module), default=None
    )


@lru_cache(256)
def _stand_in(wanted: ClassName, base: type) -> type:
    name = wanted.name.rpartition(".")[2]
    return namedtuple(name, wanted.fields, rename=True) if base is tuple else type(name, (SimpleNamespace,), {})


def make_namedtuple(wanted: ClassName, items: Iterable[Any]) -> Any:
    return tuple.__new__(find(wanted, tuple) or _stand_in(wanted, tuple), items)


def make_object(wanted: ClassName, attributes: Mapping[str, Any]) -> Any:
    """None of its own code runs: a check in `__post_init__` is for one sample, and may not hold for a batch."""
    kind = find(wanted)
    return with_attributes(object.__new__(kind) if kind else _stand_in(wanted, object)(), attributes)


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its slots too."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def with_attributes(value: Any, attributes: Mapping[str, Any]) -> Any:
    for name, attribute in attributes.items():
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            object.__setattr__(value, name, attribute)
        else:
            vars(value)[name] = attribute
    return value
