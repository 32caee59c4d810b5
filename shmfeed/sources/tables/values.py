"""Gives a column its type from all of its values, batch by batch, and refuses what would be a guess."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shmfeed.errors import DataError
from shmfeed.sources.array import AnyArray, Indices
from shmfeed.sources.tables.layout import NOT_NUMERIC, NUMERIC
from shmfeed.sources.tables.request import Key

TEXT = np.dtype(object)
# float64 holds every integer below this.
EXACT = 2**53


class Batch(NamedTuple):
    #: Arrow arrays.
    columns: list[Any]
    #: Each row's number in its file.
    records: Indices


class Spelling(NamedTuple):
    """How a text file writes its values."""

    decimal: str | None
    missing: list[str]
    spaced: bool


class Origin(Protocol):
    @property
    def spelling(self) -> Spelling | None: ...

    def where(self, record: int) -> str: ...


class Sighting(NamedTuple):
    value: Any
    #: Finding a line means reading the file again, so it waits until there is an error to report.
    where: Callable[[], str]


class Values:
    """One column. `dtype` only ever widens, and is right once every batch has been through `convert`."""

    def __init__(self, key: Key, as_text: bool) -> None:
        self.key, self.as_text = key, as_text
        self.dtype: np.dtype[Any] | None = TEXT if as_text else None
        self.row_shape: tuple[int, ...] | None = None
        #: The values that are numbers or look like them, and those that are neither that nor missing.
        self.numbers = self.words = 0
        self.negative = False
        #: The first value that is not a number, and the first integer that a float would round.
        self.word: Sighting | None = None
        self.large: Sighting | None = None

    def convert(self, column: Any, origin: Origin, records: Indices) -> Any:
        """A NumPy array, or for text an Arrow one."""

        def sight(place: int) -> Sighting:
            return Sighting(column[place].as_py(), partial(origin.where, int(records[place])))

        spelling = origin.spelling
        typed = self._from_parquet(column, sight) if spelling is None else self._parse(column, spelling, sight)
        if typed is None or self.dtype == TEXT:
            self.dtype, self.row_shape = TEXT, ()
            text = column.cast(pa.large_string()).fill_null("")
            return pc.ascii_ltrim(text, " ") if spelling and spelling.spaced else text
        values = self._to_numpy(typed, column, sight, len(records))
        self._widen(values, sight)
        return values

    def check(self) -> None:
        """Numbers with a few words among them are a damaged column of numbers as likely as they are text."""
        if self.word and self.numbers and self.numbers >= self.words and not self.as_text:
            value = self.word.value
            raise DataError(
                f"The column {self.key!r} looks like numbers, but {self.word.where()} has {value!r:.60}. "
                f"Mend it, or pass missing=[{value!r:.60}] if that means no value, decimal= if its mark was "
                f"misread, or text=[{self.key!r}] to keep the column as text."
            )

    def _parse(self, column: Any, spelling: Spelling, sight: Callable[[int], Sighting]) -> Any:
        """Numbers, or None for text. Each step is tried only where the cheaper one before it fails."""
        if self.as_text:
            return None
        plain = self.dtype != TEXT and spelling.decimal != ","
        # A marker such as -999 would pass for a number.
        marked = any(map(str.isdigit, "".join(spelling.missing)))
        if plain and not marked and (typed := self._cast(column)) is not None:
            return typed
        cleaned = pc.utf8_trim_whitespace(column)
        cleaned = pc.if_else(pc.is_in(cleaned, pa.array(spelling.missing)), None, cleaned)
        if plain and (typed := self._cast(cleaned)) is not None:
            return typed
        if self.dtype != TEXT:
            respelled = _respell(cleaned, spelling.decimal)
            if (typed := self._cast(respelled)) is not None:
                return typed
            self.word = sight(_first_word(respelled))
        numeric = cleaned.filter(pc.match_substring_regex(cleaned, NUMERIC))
        count = len(numeric) - pc.match_substring_regex(numeric, NOT_NUMERIC).true_count
        self.numbers += count
        self.words += len(cleaned) - cleaned.null_count - count
        return None

    def _cast(self, text: Any) -> Any:
        whole = self.dtype is None or self.dtype.kind != "f"
        # Arrow takes 0xff for an integer, and wraps a large one round to a negative.
        whole = whole and b"x" not in bytes(text.buffers()[2] or b"").lower()
        for kind in ([pa.int64(), pa.uint64()] if whole else []) + [pa.float64(), pa.bool_()]:
            with suppress(pa.ArrowInvalid):
                # A cast fails slowly, value by value, so a few go first.
                text[:8].cast(kind)
                return text.cast(kind)
        return None

    def _from_parquet(self, column: Any, sight: Callable[[int], Sighting]) -> Any:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        kind = column.type
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            self.word = self.word or sight(0)
            return None
        if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            kind = kind.value_type
            lengths = np.asarray(pc.list_value_length(column).fill_null(-1))
            self.row_shape = self.row_shape or (max(int(lengths[0]), 0),)
            if len(odd := np.flatnonzero(lengths != self.row_shape[0])):
                raise DataError(
                    f"The lists in {self.key!r} differ in length: the one at {sight(odd[0]).where()} "
                    f"does not have {self.row_shape[0]} values. Pad them, or leave the column out."
                )
        tests = "integer", "floating", "boolean", "decimal", "null", "timestamp", "date", "duration"
        if not any(getattr(pa.types, f"is_{test}")(kind) for test in tests) or (self.as_text and kind != column.type):
            raise DataError(
                f"The column {self.key!r} holds {column.type} at {sight(0).where()}, which fits no array. "
                "Name the other columns in columns=."
            )
        if self.dtype == TEXT:
            self.numbers += len(column) - column.null_count
        return column

    def _to_numpy(self, typed: Any, column: Any, sight: Callable[[int], Sighting], rows: int) -> AnyArray:
        shape = (rows, *(self.row_shape or ())) if hasattr(typed, "value_lengths") else (rows,)
        typed = typed.flatten() if len(shape) > 1 else typed
        self.numbers += len(typed) - typed.null_count
        whole = pa.types.is_integer(typed.type) or (pa.types.is_decimal(typed.type) and not typed.type.scale)
        if whole and pa.types.is_decimal(typed.type):
            with suppress(pa.ArrowInvalid):
                typed = typed.cast(pa.int64())
        if pa.types.is_decimal(typed.type):
            # Arrow's direct cast can be out by one in the last place.
            typed = typed.cast(pa.string()).cast(pa.float64())
        elif typed.null_count and not (pa.types.is_floating(typed.type) or pa.types.is_temporal(typed.type)):
            typed = typed.cast(pa.float64(), safe=False)
        values: AnyArray = typed.to_numpy(zero_copy_only=False)
        if not self.large and values.dtype.kind in "iuf" and values.dtype.itemsize == 8:
            large = (values >= EXACT) | (values <= -EXACT)
            if not whole and large.any():
                written = column.type == pa.string()
                large &= written and np.asarray(pc.match_substring_regex(column, r"^[^.eEiI]*$"))
            if large.any():
                self.large = sight(int(large.argmax()) * rows // len(values))
        return values.reshape(shape)

    def _widen(self, values: AnyArray, sight: Callable[[int], Sighting]) -> None:
        self.negative = self.negative or (values.dtype.kind == "i" and bool((values < 0).any()))
        dtype = values.dtype if self.dtype is None else self.dtype
        kinds = {dtype.kind, values.dtype.kind}
        if self.row_shape not in (None, values.shape[1:]) or (len(kinds) > 1 and kinds & set("mM")):
            raise DataError(
                f"Column {self.key!r} has another type at {sight(0).where()} than in the files before it. "
                "Shards must agree: convert one, or leave it out."
            )
        self.row_shape, self.dtype = values.shape[1:], np.result_type(dtype, values.dtype)
        if kinds == {"i", "u"} and self.dtype.kind == "f" and not self.negative:
            self.dtype = np.dtype(np.uint64)


def _respell(text: Any, decimal: str | None) -> Any:
    """Numbers as Arrow reads them: a point for decimals, nothing between thousands, and a plain sign."""
    present = bytes(text.buffers()[2] or b"").decode(errors="ignore")
    groupers = " '\u00a0\u202f\u2019" + {",": ".", ".": ",", None: ""}[decimal]
    if "+" in present or "\u2212" in present:
        text = pc.replace_substring(pc.replace_substring_regex(text, r"^\+([0-9.,])", r"\1"), "\u2212", "-")
    for grouper in filter(present.__contains__, groupers):
        pattern = f"^-?[1-9][0-9]{{0,2}}([{grouper}][0-9]{{3}})+([{decimal or '.'}][0-9]*)?$"
        text = pc.if_else(pc.match_substring_regex(text, pattern), pc.replace_substring(text, grouper, ""), text)
    if decimal == ",":
        # A point that is left over is no decimal mark here, and must not be read as one.
        text = pc.replace_substring(pc.replace_substring(text, ".", "?") if "." in present else text, ",", ".")
    return text


def _first_word(text: Any) -> int:
    """The place of the first value that is not a number, by halving."""
    low, high = 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            text[low:middle].cast(pa.float64())
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
