"""`table`: columns of CSV, TSV and Parquet files, converted once into the disk cache."""

import codecs
import io
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import numpy as np

from shmfeed import nest
from shmfeed.errors import UsageError
from shmfeed.sources import cache
from shmfeed.sources.paths import Paths, expand
from shmfeed.sources.rows import Rows
from shmfeed.sources.stored import StoredFile
from shmfeed.sources.tables import process, readers
from shmfeed.sources.tables.request import Field, Key, Request

# Raise it whenever the same request would be converted differently.
VERSION = 2


def table(
    paths: Paths,
    columns: Any = None,
    *,
    header: bool | int | None = None,
    sep: str | None = None,
    decimal: Literal[".", ","] | None = None,
    text: Iterable[Key] = (),
    numbers: Iterable[Key] = (),
    missing: Iterable[str | float] = (),
    encoding: str = "utf-8",
    keep_empty: bool = False,
    keep_total: bool = False,
) -> Rows:
    """Rows of CSV, TSV or Parquet files, joined end to end.

    In `columns`, a name or position gives a vector, a list of them a matrix, and a tuple or dict of those a
    structure. None gives a dict of all columns. `header` is True (the first row), False (none) or the number
    of lines above it. It, `sep` and `decimal` are worked out where the file leaves no doubt. `text` names
    columns to keep as text, `numbers` those whose leading zeros mean nothing, and `missing` adds to the values
    that stand for a missing number. `keep_empty` keeps empty rows, and `keep_total` a last row of totals.
    """
    structure, leaves = nest.flatten(columns, (tuple,))
    fields = None if columns is None else _check_fields(leaves)
    _check_options(header, sep, decimal)
    listing = expand(paths)
    files = [StoredFile.at(path) for path in listing.paths]
    request = Request(
        paths=listing.paths,
        fields=fields,
        header=header,
        sep=sep,
        decimal=decimal,
        text=[_check_key(key) for key in _listed(text)],
        numbers=[_check_key(key) for key in _listed(numbers)],
        missing=[str(marker).strip() for marker in _listed(missing)],
        encoding=_check_encoding(encoding),
        keep_empty=bool(keep_empty),
        keep_total=bool(keep_total),
    )
    label = files[0].path + (f" and {len(files) - 1} more files" if len(files) > 1 else "")
    fill = partial(process.run, request, label=label)
    folder = cache.cached(files, f"table {VERSION} {request}", label, sum(file.size for file in files), fill)
    found, arrays = readers.open_columns(folder, listing)
    joined = nest.unflatten(structure, arrays) if fields else dict(zip(found, arrays, strict=True))
    return Rows.of(joined, kind="table")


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


def _check_options(header: Any, sep: Any, decimal: Any) -> None:
    if header is not None and not (isinstance(header, int) and 0 <= header < 1000):
        raise UsageError(
            f"header must be True, False or the number of lines above it (under 1000), but is {header!r:.60}."
        )
    if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and "\0" < sep < "\x7f" and sep not in '"\r\n'):
        raise UsageError(f"sep must be one ASCII character, such as ';' or '\\t', but is {sep!r:.60}.")
    if decimal not in (None, ".", ","):
        raise UsageError(f"decimal must be '.' or ',', but is {decimal!r:.60}.")


def _check_encoding(encoding: Any) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
        name = codecs.lookup(encoding).name
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"encoding must name a text encoding, such as 'cp1252', but is {encoding!r:.60}.") from None
    # This one reads UTF-8 with or without a byte-order mark.
    return "utf-8-sig" if name == "utf-8" else name
