"""A Pipeline's `pad`: one value for every field, or a nest of values with the structure of a sample."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from shmfeed import nest
from shmfeed.errors import UsageError
from shmfeed.values.classes import attributes_of

#: Stands for the value of a field that a nest of them leaves out.
NO_ENTRY: Any = object()


def _entries(pad: Any) -> Mapping[Any, Any] | None:
    """None for a single value."""
    if isinstance(pad, tuple | list):
        return dict(enumerate(pad))
    return pad if isinstance(pad, Mapping) else attributes_of(pad) if is_dataclass(pad) else None


def is_nest(pad: Any) -> bool:
    return _entries(pad) is not None


def check(pad: Any, depth: int = 0) -> None:
    entries = _entries(pad)
    if not (entries and depth < nest.MAX_DEPTH) and not (pad is None or np.isscalar(pad)):
        raise UsageError(
            f'pad is the value to fill with, such as 0, or one for each field, such as {{"ids": 0, "labels": -100}}, '
            f"but has {pad!r:.60}."
        )
    for entry in (entries or {}).values():
        check(entry, depth + 1)


def _children(structure: nest.Structure, entries: Mapping[Any, Any]) -> dict[Any, nest.Structure]:
    """By the keys that `entries` would use for them. A namedtuple's may be names."""
    if isinstance(structure, nest.Named) and all(isinstance(key, str) for key in entries):
        return dict(zip(structure.owner.fields, structure, strict=True))
    return structure if isinstance(structure, dict) else dict(enumerate(structure or ()))


def for_each_field(pad: Any, structure: nest.Structure) -> list[Any]:
    if structure is None:
        return [NO_ENTRY if is_nest(pad) else pad]
    entries = _entries(pad)
    values = []
    for key, child in _children(structure, entries or {}).items():
        entry = pad if entries is None else entries.get(key)
        values += for_each_field(NO_ENTRY if entries and entry is None else entry, child)
    return values


def _strays(pad: Any, structure: nest.Structure, path: str = "") -> Iterator[str]:
    """The entries that lead to no field."""
    entries = _entries(pad) or {}
    children = _children(structure, entries)
    for key, entry in entries.items():
        if key in children:
            yield from _strays(entry, children[key], f"{path}[{key!r}]")
        else:
            yield f"{path}[{key!r}]"


def require_known_fields(pad: Any, *structures: nest.Structure) -> None:
    """Each entry must name a field of one of them: the samples, or what map_batch makes of those."""
    strays = [list(_strays(pad, structure)) for structure in structures]
    unknown = [path for paths in strays for path in paths if all(path.startswith(tuple(other)) for other in strays)]
    if unknown:
        known = " and then ".join(dict.fromkeys(map(nest.sketch, structures)))
        raise UsageError(
            f"pad{unknown[0]} names no field: the samples are {known:.400}. Give pad their structure, or one value."
        )
