"""Gives a column its type from all of its values, batch by batch, and refuses what would be a guess."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shmfeed.casting import EXACT_IN_FLOAT
from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, Indices
from shmfeed.formats.tables.request import Key, Request
from shmfeed.formats.tables.spelling import MISSING, NOT_NUMERIC, NUMERIC, Spelling, characters, matches

TEXT = np.dtype(object)
_PLAIN = r"(?i)^-?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"


class Batch(NamedTuple):
    #: Arrow arrays.
    columns: list[Any]
    #: Each row's number in its file.
    records: Indices
    where: Callable[[int], str]
    #: One for each column, or none where the values are typed already.
    spellings: Sequence[Spelling] = ()
    #: Whether any cell of these rows, in a chosen column or not, has a decimal comma.
    decimal_commas: bool = False


class Sighting(NamedTuple):
    cell: str
    #: Finding a line means reading the file again, so it waits until there is an error to report.
    where: Callable[[], str]


class Values:
    """One column. `dtype` only ever widens, and is right once every batch has been through `convert`."""

    def __init__(self, key: Key, as_text: bool, as_numbers: bool, request: Request) -> None:
        self.key, self.as_text, self.as_numbers, self.request = key, as_text, as_numbers, request
        #: Those of `missing` that are numbers, and so match however they are spelled.
        self.markers = [(int if s.lstrip("-").isdigit() else float)(s) for s in request.missing if re.match(_PLAIN, s)]
        self.dtype: np.dtype[Any] | None = TEXT if as_text else None
        self.row_shape: tuple[int, ...] | None = None
        #: The values that are numbers or look like them, and those that are neither that nor missing.
        self.numbers = self.words = 0
        self.negative = False
        #: For times, whether they have a zone. Those that do are in UTC, and do not mix with the others.
        self.zoned: set[bool] = set()
        #: The first value that is no number, that has leading zeros, and whose whole part a float would round.
        self.word: Sighting | None = None
        self.padded: Sighting | None = None
        self.large: Sighting | None = None

    def convert(self, batch: Batch, index: int) -> Any:
        """A NumPy array, or for text an Arrow one."""
        column, spelling = batch.columns[index], batch.spellings[index] if batch.spellings else None

        def sight(place: int) -> Sighting:
            return Sighting(f"{column[place].as_py()!s:.60}", partial(batch.where, int(batch.records[place])))

        exact, typed = self._parse(column, spelling, sight) if spelling else (None, self._from_parquet(column, sight))
        self.numbers += 0 if typed is None else len(typed) - typed.null_count
        if typed is None or self.dtype == TEXT:
            self.dtype, self.row_shape = TEXT, ()
            return column.cast(pa.large_string()).fill_null("")
        values = self._to_numpy(typed, exact, sight)
        if spelling and not (self.as_numbers or self.padded):
            # Clocks and calendars pad to two digits. Longer padding is as likely a code, such as a postal one.
            suspect = np.asarray(pc.starts_with(exact, "0").fill_null(False)) & (values >= 1)
            if suspect.any() and (place := pc.index(matches(exact, "^0[0-9]{2,}$"), True).as_py()) >= 0:
                self.padded = sight(place)
        self._widen(values, sight)
        return values

    def doubt(self, as_float: bool) -> tuple[Sighting, str] | None:
        """A value that can be read in two ways, and the remedy."""
        as_text = f"text=[{self.key!r}] to keep the column as text."
        if self.large and as_float:
            reason = "It would be rounded: it is past 64 bits, or among fractions or missing values."
            return self.large, f"{reason} Take it out of any list of columns, or pass {as_text}"
        if self.padded and self.dtype != TEXT:
            return self.padded, f"It may be a code. Pass numbers=[{self.key!r}] to drop leading zeros, or {as_text}"
        # Numbers with a few words among them are a damaged column of numbers as likely as they are text.
        if not self.word or self.as_text or self.numbers < max(self.words, 1):
            return None
        value = self.word.cell.strip()
        if not self.request.decimal and re.fullmatch("[-+\u2212]?[0-9]*[., ][0-9., ]*[0-9]([eE][-+]?[0-9]+)?", value):
            return self.word, f'Pass decimal="." or decimal="," to name the mark of decimals, or {as_text}'
        if re.match(NUMERIC, value):
            return self.word, f"Write it as a plain number, or pass {as_text}"
        return self.word, (
            "Mend it, or if its row is no sample, as with a row of units, remove the row. "
            f"Pass missing=[{value!r}] only if that stands for no value, or {as_text}"
        )

    def _parse(self, column: Any, spelling: Spelling, sight: Callable[[int], Sighting]) -> tuple[Any, Any]:
        """The cells in plain spelling, and their numbers or None. The usual case is tried first, as it is cheap."""
        if self.dtype != TEXT and (typed := self._cast(respelled := spelling.respell(column))) is not None:
            return respelled, typed
        cleaned = pc.utf8_trim_whitespace(column)
        cleaned = pc.if_else(pc.is_in(cleaned, pa.array([*MISSING, *self.request.missing])), None, cleaned)
        if self.dtype != TEXT:
            respelled = spelling.respell(cleaned)
            if (typed := self._cast(respelled)) is not None:
                return respelled, typed
            self.word = sight(max(pc.index(matches(respelled, _PLAIN), False).as_py(), 0))
        numeric = cleaned.filter(matches(cleaned, NUMERIC))
        count = len(numeric) - matches(numeric, NOT_NUMERIC).true_count
        self.numbers += count
        self.words += len(cleaned) - cleaned.null_count - count
        return column, None

    def _cast(self, text: Any) -> Any:
        # Arrow takes 0xff for an integer, and wraps a large one round to a negative.
        whole = (self.dtype is None or self.dtype.kind != "f") and b"x" not in characters(text).lower()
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
        self.zoned.add(getattr(kind, "tz", None) is not None)
        return column

    def _to_numpy(self, typed: Any, written: Any, sight: Callable[[int], Sighting]) -> AnyArray:
        shape = (len(typed), *(self.row_shape or ())) if hasattr(typed, "value_lengths") else (len(typed),)
        typed = typed.flatten() if len(shape) > 1 else typed
        exact = None if written is None and pa.types.is_floating(typed.type) else written or typed
        if pa.types.is_decimal(typed.type) and not typed.type.scale:
            with suppress(pa.ArrowInvalid):
                typed = typed.cast(pa.int64())
        if pa.types.is_decimal(typed.type):
            # Arrow's direct cast can be out by one in the last place.
            typed = typed.cast(pa.string()).cast(pa.float64())
        elif typed.null_count and not (pa.types.is_floating(typed.type) or pa.types.is_temporal(typed.type)):
            typed = typed.cast(pa.float64(), safe=False)
        values: AnyArray = typed.to_numpy(zero_copy_only=False)
        for marker in self.markers if values.dtype.kind in "iuf" else ():
            values = np.where(values == marker, np.nan, values) if marker in values else values
        if not self.large and exact is not None and values.dtype in (np.int64, np.uint64, np.float64):
            for place in np.flatnonzero((values >= EXACT_IN_FLOAT) | (values <= -EXACT_IN_FLOAT)).tolist():
                digits = str(exact[place].as_py())
                # What is written with an exponent is a float already.
                if not digits.strip("-.0123456789") and int(Decimal(digits)) != float(digits):
                    self.large = sight(place * shape[0] // len(values))
                    break
        return values.reshape(shape)

    def _widen(self, values: AnyArray, sight: Callable[[int], Sighting]) -> None:
        self.negative = self.negative or (values.dtype.kind == "i" and bool((values < 0).any()))
        dtype = values.dtype if self.dtype is None else self.dtype
        kinds = {dtype.kind, values.dtype.kind}
        agree = self.row_shape in (None, values.shape[1:]) and (len(kinds) == 1 or not kinds & set("mM"))
        if agree and kinds & set("mM"):
            # In a finer unit, a time such as the year 9999 overflows.
            ticks = np.array(1, values.dtype.str.replace("M", "m")) // np.array(1, dtype.str.replace("M", "m"))
            furthest = int(np.abs(values[~np.isnat(values)].view(np.int64)).max(initial=0))
            agree = furthest * int(ticks) < 2**63 and len(self.zoned) == 1
        if not agree:
            raise DataError(
                f"Column {self.key!r} has another type at {sight(0).where()} than in the other files. "
                "Shards must agree: convert one, or leave it out."
            )
        self.row_shape, self.dtype = values.shape[1:], np.result_type(dtype, values.dtype)
        if kinds == {"i", "u"} and self.dtype.kind == "f" and not self.negative:
            self.dtype = np.dtype(np.uint64)
