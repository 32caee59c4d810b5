"""Works out a text table's separator, header and decimal mark from its first rows, or asks."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, NamedTuple

from shmfeed.errors import DataError
from shmfeed.sources.tables.request import Request, positions

SEPARATORS = ("\t", ";", "|", ",")
# A file of one column is read with a separator that it does not hold, so that its commas stay in its values.
NO_SEPARATOR = "\x1f"
SAMPLE_LINES = 1000
# Parsed, a sample is some fifty times its size, so that of a wide table stops here.
SAMPLE_BYTES = 256 << 10
MAX_ROW_BYTES = 4 << 20
#: What stands for a missing number.
MISSING = (
    *("", "NA", "na", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN"),
    *("NULL", "null", "Null", "None", "\\N"),
)
#: What a person would take for a number, in any country's spelling. Both `re` and Arrow's RE2 read it.
NUMERIC = (
    "^[-+\u2212(]?[$€£¥]? ?[-+]?"
    "([0-9]+([.,' \u00a0\u202f\u2019][0-9]{2,3})*([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?"
    "[ \u00a0]?[-%$€£¥)]?$"
)
# Addresses such as 10.20.30.40, and dates such as 01.02.2024, fit that too.
NOT_NUMERIC = r"^[0-9]+\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]{1,2}$|^[0-9]+[.,][0-9]{2}[.,][0-9]+$"

_numeric, _not_numeric = re.compile(NUMERIC).match, re.compile(NOT_NUMERIC).match
_MARKED = re.compile(r"[-+]?[0-9., ']*([.,])[0-9]+([eE][-+]?[0-9]+)?")
_EITHER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class Layout:
    sep: str
    #: The lines above the first row of data.
    skipped: int
    names: list[str]
    #: The names without those of the empty, unnamed columns that spreadsheets leave.
    listed: list[str]
    #: None where the first rows hold no evidence.
    decimal: str | None
    #: Whether a space follows each separator.
    spaced: bool


class Record(NamedTuple):
    #: Its first line, counted from 0, and the line after its last.
    start: int
    end: int
    cells: list[str]

    @property
    def values(self) -> list[str]:
        return [cell.strip() for cell in self.cells]


class Reading(NamedTuple):
    """The sample under one separator, from the row that would be its header."""

    sep: str
    records: list[Record]
    #: Whether that row holds every name that was asked for.
    named: bool

    @property
    def width(self) -> int:
        return len(self.records[0].cells)

    @property
    def body(self) -> list[list[str]]:
        return [record.values for record in self.records[1:] if len(record.cells) == self.width]


def find(text: IO[str], path: str, request: Request) -> Layout:
    lines = _first_lines(text, path)
    reading = _choose(lines, path, request)
    first, body = reading.records[0], reading.body
    headed = request.header is not False
    if request.header is None and not reading.named:
        _require_plain_header(reading, path)
    if 2 * len(body) < len(reading.records) - 2 or (not body and len(reading.records) > 1):
        other = next(record for record in reading.records if len(record.cells) != reading.width)
        raise DataError(
            f"Line {first.start + 1} of {path} has {reading.width} fields, but most rows below it do not: "
            f"line {other.start + 1} has {len(other.cells)}. Mend the header, or pass header= or sep=."
        )
    if not headed:
        body.append(first.values)
    given = first.values if headed else [""] * reading.width
    names = [name or str(place) for place, name in enumerate(given)]
    listed = [name for place, name in enumerate(names) if given[place] or any(row[place] for row in body)]
    places = set(positions(request.keys or listed, names, path)) - set(positions(request.text, names, path))
    decimal = request.decimal or _decimal_mark(body, places, reading.sep, path)
    spaced = reading.width > 1 and all(cell.startswith(" ") for cell in first.cells[1:])
    return Layout(reading.sep, first.end if headed else first.start, names, listed, decimal, spaced)


def _first_lines(text: IO[str], path: str) -> list[str]:
    lines, size = [], 0
    for line in islice(iter(lambda: text.readline(MAX_ROW_BYTES), ""), SAMPLE_LINES):
        if "\0" in line:
            raise DataError(
                f'{path} is neither Parquet nor UTF-8 text. If it is UTF-16, pass encoding="utf-16"; '
                "if it is a workbook, save it as CSV."
            )
        lines.append(line)
        size += len(line)
        if size > (SAMPLE_BYTES if len(lines) >= 10 else 2 * MAX_ROW_BYTES):
            break
    return lines


def _choose(lines: list[str], path: str, request: Request) -> Reading:
    """The separator under which the most rows agree."""
    readings = [
        reading
        for sep in ([request.sep] if request.sep else SEPARATORS)
        if (reading := _read(lines, sep, request)) and (reading.width > 1 or request.sep)
    ]
    single = None if request.sep else _read(lines, NO_SEPARATOR, request)
    readings = [reading for reading in readings if reading.named] or ([] if single and single.named else readings)
    if not readings:
        if single is None:
            raise DataError(f"{path} is empty: it has no rows. Give a file with at least one.")
        return single
    most = max(len(reading.body) for reading in readings)
    best = [reading for reading in readings if len(reading.body) == most]
    best = [reading for reading in best if reading.sep != request.decimal] or best
    if len(best) > 1 and best[0].sep != "\t":
        options = " or ".join(f"sep={reading.sep!r}" for reading in best)
        raise DataError(f"The rows of {path} split evenly in more than one way. Pass {options}.")
    return best[0]


def _read(lines: list[str], sep: str, request: Request) -> Reading | None:
    above = 0 if request.header is None or isinstance(request.header, bool) else request.header
    reader, records, start = csv.reader(lines[above:], delimiter=sep), [], above
    # A quote that is never closed ends the sample here, and is reported when the rows are read.
    with suppress(csv.Error):
        for cells in reader:
            if "".join(cells).strip():
                records.append(Record(start, above + reader.line_num, cells))
            start = above + reader.line_num
    if not records:
        return None
    if request.header is not None:
        return Reading(sep, records, False)
    widths = Counter(len(record.cells) for record in records)
    asked = {key for key in request.keys if isinstance(key, str)}
    if not all(map(_is_number, asked)):
        holders = [place for place, record in enumerate(records) if asked.issubset(record.values)]
        if holders:
            return Reading(sep, records[max(holders, key=lambda at: widths[len(records[at].cells)]) :], True)
    width = max(widths, key=lambda count: (widths[count], count))
    full = [place for place, record in enumerate(records) if len(record.cells) == width]
    filled = [sum(map(bool, records[place].values)) for place in full]
    # A spreadsheet pads its title rows to the table's width with empty cells.
    most = max(filled)
    top = next(at for at, n in zip(full, filled, strict=True) if 2 * n > most or records[at].values[-1])
    return Reading(sep, records[top:], False)


def _require_plain_header(reading: Reading, path: str) -> None:
    """A row of words above a column of numbers is a header. Nothing else is sure to be one, or not to be."""
    first, body = reading.records[0], reading.body
    if not any(map(_is_number, first.values)):
        columns = zip(first.values, zip(*body, strict=True), strict=False)
        if not body or any(name not in MISSING and _mostly_numbers(cells) for name, cells in columns):
            return
    raise DataError(
        f"Line {first.start + 1} of {path} could be a header or data: {reading.sep.join(first.cells)!r:.80}. "
        f"Pass header={first.start or True} if it names the columns, or header=False if nothing does."
        + (" If it has several columns, pass sep=." if reading.width == 1 else "")
    )


def _is_number(value: str) -> bool:
    return bool(_numeric(value)) and not _not_numeric(value)


def _mostly_numbers(cells: Iterable[str]) -> bool:
    verdicts = [_is_number(cell) for cell in cells if cell not in MISSING]
    return 2 * sum(verdicts) > len(verdicts)


def _decimal_mark(body: list[list[str]], places: set[int], sep: str, path: str) -> str | None:
    marks, doubtful = set(), None
    for place, cells in enumerate(zip(*body, strict=True)):
        marked = [match for cell in cells if (match := _MARKED.fullmatch(cell)) and _is_number(cell)]
        if not marked or not _mostly_numbers(cells):
            continue
        for match in marked:
            if _EITHER.fullmatch(match[0]):
                doubtful = match[0] if place in places else doubtful
            elif match[0].count(match[1]) == 1:
                marks.add(match[1])
    if marks:
        return "." if "." in marks else ","
    # Where semicolons separate fields, a point often separates thousands.
    if doubtful and ("," in doubtful or sep == ";"):
        raise DataError(
            f'In {path}, the mark in {doubtful!r} could set off decimals or thousands. Pass decimal="." or decimal=",".'
        )
    return None
