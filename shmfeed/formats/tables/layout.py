"""Finds a text table's separator and header in its first rows, or asks."""

import csv
import io
import re
from statistics import multimode
from typing import IO, NamedTuple

from shmfeed.errors import DataError
from shmfeed.formats.tables.request import Request, keys_of
from shmfeed.formats.tables.spelling import MISSING, is_number

SEPARATORS = ("\t", ";", "|", ",")
# A file of one column is read with a separator that it does not hold, so that its commas stay in its values.
NO_SEPARATOR = "\x1f"
SAMPLE_LINES = 1000
# Parsed, a sample is some fifty times its size, so that of a wide table stops this far after its first lines.
WHOLE_LINES, SAMPLE_BYTES = 5, 256 << 10
MAX_ROW_BYTES = 4 << 20


class Record(NamedTuple):
    #: Its first line, counted from 0, and the line after its last.
    start: int
    end: int
    cells: list[str]
    #: The cells without the spaces around them.
    values: list[str]


class Layout:
    """The sample under one separator. `first` is the header, or where there is none, the first row."""

    def __init__(self, sep: str, records: list[Record], request: Request) -> None:
        self.sep, self.records, self.missing = sep, records, {*MISSING, *request.missing}
        self.asked = {key for field in request.fields or () for key in keys_of(field) if isinstance(key, str)}
        self._start_at(0)
        if request.header is None:
            self._pass_titles()

    def _start_at(self, top: int) -> None:
        self.titles, self.first, self.below = self.records[:top], self.records[top], self.records[top + 1 :]
        self.width = len(self.first.cells)
        self.body = [record for record in self.below if len(record.cells) == self.width]
        #: Whether the row holds every name that was asked for. Names such as "0" may be values by chance.
        self.named = self.asked.issubset(self.first.values) and not all(map(is_number, self.asked))

    def _pass_titles(self) -> None:
        width = max(multimode(len(record.cells) for record in self.records))
        full = {at: record.values for at, record in enumerate(self.records) if len(record.cells) == width}
        most = max(sum(map(bool, values)) for values in full.values())
        # A spreadsheet pads its title rows to the table's width with empty cells.
        top = next(at for at, values in full.items() if 2 * sum(map(bool, values)) > most or values[-1])
        holders = [at for at, record in enumerate(self.records) if self.asked.issubset(record.values)]
        self._start_at(next((at for at in holders if at in full), holders[0]) if self.asked and holders else top)
        # Further down, a row of data may hold a name by chance.
        if not self.named or (len(self.titles) > top and not self.plainly_headed()):
            self._start_at(top)

    def is_word(self, value: str) -> bool:
        return not (is_number(value) or value in self.missing or value.lower() in ("true", "false"))

    def plainly_headed(self) -> bool:
        """A row of words above a column of numbers is a header, unless the lines above it may be data too."""
        rows_above = any(is_number(title.values[0]) and any(title.values[1:]) for title in self.titles)
        if rows_above or any(map(is_number, self.first.values)):
            return False
        for place, name in enumerate(self.first.values):
            cells = [row.values[place] for row in self.body if row.values[place] not in self.missing]
            if name not in self.missing and re.search(r"\w", name) and 2 * sum(map(is_number, cells)) > len(cells):
                return True
        return not self.below


def find_layout(text: IO[str], path: str, request: Request) -> Layout:
    lines = [text.readline(MAX_ROW_BYTES) for _ in range(WHOLE_LINES)]
    lines += io.StringIO(text.read(SAMPLE_BYTES) + text.readline(MAX_ROW_BYTES), newline="").readlines()
    if any("\0" in line for line in lines):
        raise DataError(f'{path} has zero bytes. Remove them, or if it is UTF-16, pass encoding="utf-16-le".')
    layout = _choose(lines[:SAMPLE_LINES], path, request)
    first = layout.first
    if request.header is None and not layout.named and not layout.plainly_headed():
        raise DataError(
            f"Line {first.start + 1} of {path} could be a header or data: {layout.sep.join(first.cells)!r:.80}. "
            f"If it names the columns, pass header={first.start or True}. If it is data, pass header=False. "
            f"With either, skip_lines={first.start or 'N'} leaves out that many lines, if they are not of the table."
            + (" If it has several columns, pass sep=." if layout.width == 1 else "")
        )
    if 2 * len(layout.body) < len(layout.below) - 1 or (layout.below and not layout.body):
        other = next(record for record in layout.below if len(record.cells) != layout.width)
        raise DataError(
            f"Line {first.start + 1} of {path} has {layout.width} fields, but most rows below it do not: "
            f"line {other.start + 1} has {len(other.cells)}. Mend it, or pass sep=, or leave it out with "
            f"skip_lines={first.end} (and header=False, unless a header follows)."
        )
    return layout


def _choose(lines: list[str], path: str, request: Request) -> Layout:
    """The separator under which the most rows agree."""
    # With decimal=",", a line such as 1,5 is one number.
    telling = [line for line in lines if not (request.decimal == "," and is_number(line.strip()))]
    present = [sep for sep in SEPARATORS if any(sep in line for line in telling)]
    separators = [request.sep] if request.sep else [*present, NO_SEPARATOR]
    layouts = [Layout(sep, records, request) for sep in separators if (records := _split(lines, sep, request))]
    if not layouts:
        raise DataError(f"{path} is empty: it has no rows. Give a file with at least one.")
    layouts = [layout for layout in layouts if layout.named] or layouts
    # A first line of one field means a table of one column, unless that line is a comment.
    single = layouts[0 if layouts[0].first.cells[0].startswith("# ") and not layouts[0].named else -1]
    layouts = [layout for layout in layouts if layout.width > 1] or [single]
    most = max(len(layout.body) for layout in layouts)
    best = [layout for layout in layouts if len(layout.body) == most]
    best = [layout for layout in best if layout.sep != request.decimal] or best
    if len(best) > 1 and not (best[0].sep == "\t" and ".tsv" in path.lower()):
        options = " or ".join(f"sep={layout.sep!r}" for layout in best)
        raise DataError(f"The rows of {path} split evenly in more than one way. Pass {options}.")
    return best[0]


def _split(lines: list[str], sep: str, request: Request) -> list[Record]:
    above = request.skip_lines
    reader, records, start = csv.reader(lines[above:], delimiter=sep, quotechar=request.quote), [], above
    for cells in reader:
        if any(values := [cell.strip() for cell in cells]):
            records.append(Record(start, above + reader.line_num, cells, values))
        start = above + reader.line_num
    return records
