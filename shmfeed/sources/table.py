"""`table`: columns of CSV, TSV and Parquet files, converted once into the disk cache."""

import codecs
import io
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import numpy as np

from shmfeed import nest
from shmfeed.errors import UsageError
from shmfeed.formats.tables import process, readers
from shmfeed.formats.tables.request import Field, Key, Request
from shmfeed.sources.column import Column
from shmfeed.sources.rows import Rows
from shmfeed.storage import cache
from shmfeed.storage.files import StoredFile
from shmfeed.storage.paths import Paths, expand

# Raise it whenever the same request would be converted differently.
VERSION = 3


def table(
    paths: Paths,
    columns: Any = None,
    *,
    header: bool | int | None = None,
    skip_lines: int = 0,
    sep: str | None = None,
    quotes: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    text: Iterable[Key] = (),
    numbers: Iterable[Key] = (),
    missing: Iterable[str | float] = (),
    encoding: str = "utf-8",
    keep_empty: bool | None = None,
    keep_total: bool = False,
) -> Rows:
    """Rows of CSV, TSV or Parquet files, joined end to end.

    In `columns`, a name or position gives a vector, a list of them a matrix, and a tuple or dict of those a
    structure. None gives a dict of all columns. `header` is True (the first row), False (none) or the number
    of lines above it. It, `sep` and `decimal` are worked out where the file leaves no doubt. `text` names
    columns to keep as text, `numbers` those whose leading zeros mean nothing, and `missing` adds to the values
    that stand for a missing number. `keep_empty` keeps or drops empty rows, and `keep_total` keeps a last row of
    totals. `skip_lines` leaves out the first lines of each file. With `quotes=False`, a quote is plain text.
    """
    structure, leaves = nest.flatten(columns, (tuple,))
    fields = None if columns is None else _check_fields(leaves)
    _check_layout(header, skip_lines, sep)
    _check_choice("decimal", decimal, ".", ",")
    _check_choice("quotes", quotes, True, False)
    _check_choice("keep_empty", keep_empty, True, False)
    listing = expand(paths)
    files = [StoredFile.at(path) for path in listing.paths]
    request = Request(
        paths=listing.paths,
        fields=fields,
        header=header if header is None else header is not False,
        sep=sep,
        decimal=decimal,
        text=[_check_key(key) for key in _listed(text)],
        numbers=[_check_key(key) for key in _listed(numbers)],
        missing=[str(marker).strip() for marker in _listed(missing)],
        encoding=_check_encoding(encoding),
        skip_lines=max(skip_lines, 0 if header is None or header is True else header),
        quotes=quotes,
        keep_empty=keep_empty,
        keep_total=bool(keep_total),
    )
    label = files[0].path + (f" and {len(files) - 1} more files" if len(files) > 1 else "")
    fill = partial(process.run, request, label=label)
    folder = cache.cached(files, f"table {VERSION} {request}", label, sum(file.size for file in files), fill)
    stored = readers.open_fields(folder, listing.paths)
    found = [(field, Column.of(shards, ambiguous=listing.ambiguous)) for field, shards in stored]
    return Rows.of(nest.unflatten(structure, (column for _, column in found)) if fields else dict(found), kind="table")


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]


def _check_fields(leaves: list[Any]) -> list[Field]:
    fields: list[Field] = []
    for leaf in leaves:
        several = isinstance(leaf, Iterable) and not isinstance(leaf, str | bytes | set)
        fields.append([_check_key(key) for key in leaf] if several else _check_key(leaf))
    if not fields or [] in fields:
        raise UsageError("columns has an empty list, tuple or dict. Name a column, or pass None for all.")
    return fields


def _check_key(key: Any) -> Key:
    if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
        raise UsageError(
            f"A column is chosen by its name or position, not by {key!r:.60}. A list of them gives a matrix, "
            'and a tuple or dict a structure: (["a", "b"], "label").'
        )
    return str(key) if isinstance(key, str) else int(key)


def _check_layout(header: Any, skip_lines: Any, sep: Any) -> None:
    if header is not None and not (isinstance(header, int) and 0 <= header < 1000):
        raise UsageError(
            f"header must be True, False or the number of lines above it (under 1000), but is {header!r:.60}."
        )
    if not (isinstance(skip_lines, int) and 0 <= skip_lines < 1000):
        raise UsageError(f"skip_lines must be a number of lines under 1000, but is {skip_lines!r:.60}.")
    if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and "\0" < sep < "\x7f" and sep not in '"\r\n'):
        raise UsageError(f"sep must be one ASCII character, such as ';' or '\\t', but is {sep!r:.60}.")


def _check_choice(name: str, given: Any, one: Any, other: Any) -> None:
    if given is not None and not (isinstance(given, type(one)) and given in (one, other)):
        raise UsageError(f"{name} must be {one!r} or {other!r}, but is {given!r:.60}.")


def _check_encoding(encoding: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
        name = codecs.lookup(encoding).name
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"encoding must name a text encoding, such as 'cp1252', but is {encoding!r:.60}.") from None
    # This one reads UTF-8 with or without a byte-order mark.
    return "utf-8-sig" if name == "utf-8" else name
