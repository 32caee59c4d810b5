"""What `table` asks the converter for, and the record that the converter leaves in the cache."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from shmfeed.errors import DataError, UsageError

#: A column's name or position.
Key: TypeAlias = str | int
#: One column for a vector, or several for a matrix.
Field: TypeAlias = Key | list[Key]

CONTENTS = "contents.json"


@dataclass(frozen=True)
class Request:
    paths: list[str]
    #: None means every column.
    fields: list[Field] | None
    header: bool | None
    sep: str | None
    decimal: str | None
    text: list[Key]
    missing: list[str]
    encoding: str
    numbers: list[Key]
    skip_lines: int
    quotes: bool | None
    keep_empty: bool | None
    keep_total: bool

    @property
    def quote(self) -> str | None:
        return None if self.quotes is False else '"'


class DoubtError(DataError):
    #: For each column that could be read as text instead, its doubtful value and the remedy.
    doubts: dict[Key, str]


@dataclass
class Shard:
    #: Those that are stored, which the malformed are not.
    rows: int = 0
    #: The place of each malformed row among all of the file's rows, and its error.
    malformed: list[tuple[int, str]] = field(default_factory=list)
    #: See `Array.gaps`.
    gaps: list[int] = field(default_factory=list)


@dataclass
class Contents:
    """Field `i` is in the file `i`, shard after shard. For text, that has offsets into the file `i.text`."""

    fields: list[Field]
    dtypes: list[str]
    row_shapes: list[tuple[int, ...]]
    shards: list[Shard]


def keys_of(field: Field) -> list[Key]:
    return field if isinstance(field, list) else [field]


def positions(keys: Sequence[Key], names: list[str], path: str) -> list[int]:
    """Where each of `keys` is among a file's columns."""
    places: dict[Key, list[int]] = {place: [place % len(names)] for place in range(-len(names), len(names))}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    for key in keys:
        if key not in places:
            close = difflib.get_close_matches(str(key), names, 1)
            raise UsageError(
                f"{path} has no column {key!r}. It has {len(names)}: {', '.join(map(repr, names[:40])):.900}."
                + (f" Did you mean {close[0]!r}?" if close and isinstance(key, str) else "")
            )
        if len(places[key]) > 1:
            raise DataError(
                f"{path} has {len(places[key])} columns named {key!r}. Choose columns by position: "
                f"these are {', '.join(map(str, places[key][:10]))}."
            )
    return [places[key][0] for key in keys]
