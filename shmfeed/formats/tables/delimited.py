"""A CSV or TSV file as batches of text columns, parsed by Arrow. Records count from 0 below the header."""

import bz2
import csv
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shmfeed.errors import DataError, printable
from shmfeed.formats.array import AnyArray, Indices
from shmfeed.formats.tables.layout import MAX_ROW_BYTES, find_layout
from shmfeed.formats.tables.request import Request, Shard
from shmfeed.formats.tables.spelling import Spelling, has_decimal_comma, is_number, matches
from shmfeed.formats.tables.values import Batch

# Arrow reads 32 blocks ahead.
BLOCK_BYTES = 1 << 20
# Each column of each block has a fixed cost, which in a table this wide outweighs the parsing.
WIDE = 2000
# More than this is a wrong option or a wrong file, and no occasional fault.
MAX_MALFORMED = 1000

_TOO_LONG = f"A row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Save the table as Parquet."
_TOTAL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt(summe|ergebnis)?):?\s*", re.IGNORECASE)
#: Rows in which each quoted field ends at its closing quote, on the line where it starts. Fill in the separator.
_PLAINLY_QUOTED = r'^(("([^"\r\n]|"")*"|[^"\x{0:02x}\r\n][^\x{0:02x}\r\n]*)?([\x{0:02x}\r\n]|$))*$'
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@contextmanager
def unpacked(path: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The content of a file that may be compressed, and the file."""
    unpack = _OPENERS.get(os.path.splitext(path)[1].lower())
    try:
        with open(path, "rb") as raw:
            # Parquet that is compressed inside is often named .parquet.gz.
            yield unpack(raw) if unpack and not raw.peek().startswith(b"PAR1") else raw, raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}. Check the file, or copy it again.") from None


class Delimited:
    def __init__(self, path: str, request: Request) -> None:
        self.path, self.request, self.skipped, self.shard = path, request, 0, Shard()
        self.plainly_quoted, self.tail = True, ""
        with self._open() as (text, _):
            found = find_layout(text, path, request)
        rows, self.sep = [found.first, *found.body], found.sep
        # An empty line after every row, as Python's csv module can leave on Windows, is no row.
        spacings = [other.start - one.end for one, other in pairwise(rows)]
        enough = 2 if found.width == 1 else 1
        self.double_spaced = len(spacings) >= enough and all(spacing % 2 for spacing in spacings)
        self.skipped = request.skip_lines if request.header is False else found.first.end
        self.header = [""] * found.width if request.header is False else found.first.values
        self.names = [name or str(place) for place, name in enumerate(self.header)]
        # Spreadsheets leave columns with no name and no values. Where no columns are chosen, those are left out.
        blank = {place for place in range(found.width) if not any(row.values[place] for row in rows)}
        self.unused = set() if request.fields else blank
        self.listed = [name for place, name in enumerate(self.names) if place not in self.unused]
        # A value may well equal the name of a single column, or names such as 0 and 1.
        self.unmistakable_header = sum(map(bool, self.header)) > 1 and any(map(found.is_word, self.header))
        self.only_numbers = found.width == 1 and not any(found.is_word(row.values[0]) for row in found.body)
        starts = {cell[:1] for row in (rows if request.header is False else rows[:1]) for cell in row.cells[1:]}
        self.space_after_sep = starts == {" "}

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        """The text below the header, and the file."""
        try:
            with unpacked(self.path) as (content, raw):
                text = io.TextIOWrapper(content, self.request.encoding, newline="")
                for _ in range(self.skipped):
                    text.readline()
                yield text, raw
        except UnicodeError as error:
            near = getattr(error, "object", b"")[max(getattr(error, "start", 0) - 20, 0) :][:30]
            raise DataError(
                f"{self.path} is not {self.request.encoding.removesuffix('-sig')} text, near {near!r}. "
                'Pass its encoding=, such as "cp1252" or "utf-16".'
            ) from None

    def batches(self, places: Sequence[int], advance: Callable[[int], Any]) -> Iterator[Batch]:
        """The rows that are neither empty nor malformed. After the last, `shard` is set."""
        faults: dict[int, str] = {}
        empty: list[int] = []
        spellings, rows = [Spelling(self.request.decimal, self.sep) for _ in places], 0
        parsed: Iterator[Any] = chain(self._parse(faults, empty, advance), [None])
        for (batch, records), following in pairwise(parsed):
            if following is None and not self.request.keep_total and self._is_total(batch[-1:]):
                faults[int(records[-1])] = "is a row of totals (keep_total=True reads it as a sample)"
                batch, records = batch[:-1], records[:-1]
            for place in self.unused:
                if not (blank := _rows_with(batch.select([place]), [""])).all():
                    where = self.where(records[blank.argmin()])
                    raise DataError(f"Column {place} has no name, and no value before {where}. Pass columns=.")
            rows += len(records)
            commas = not self.request.decimal and any(has_decimal_comma(cells, self.sep) for cells in batch.columns)
            columns = [batch[place] for place in places]
            if self.space_after_sep:
                columns = [pc.ascii_ltrim(column, " ") for column in columns]
            if len(records):
                yield Batch(columns, records, self.where, spellings, commas)
        self.shard = self._account(rows, faults, empty)

    def _account(self, rows: int, faults: dict[int, str], empty: list[int]) -> Shard:
        """Where the records that were left out lie among the rows."""
        dropped = np.sort(np.array(empty, np.int64))
        gaps = np.unique(dropped - np.arange(len(dropped)))
        # Empty lines at the end mean nothing, unlike a row of empty cells, which Arrow reads the same way.
        ends_in_gap = re.search(rf'(^|[\r\n])([" ]*{re.escape(self.sep)})+[" ]*$', self.tail)
        shard = Shard(rows, gaps=[gap for gap in gaps.tolist() if gap < rows + len(faults) or ends_in_gap])
        if shard.gaps and self.only_numbers and self.request.keep_empty is None:
            raise DataError(
                f"The empty {self.where(min(empty))} may be a missing number. "
                "Pass keep_empty=True to read such lines as NaN, or keep_empty=False to drop them."
            )
        if self.plainly_quoted and not faults:
            return shard
        # Counting the lines checks the quotes too.
        for record, line in enumerate(self._lines()):
            if record in faults:
                cause = f"Line {line} of {printable(self.path)} {faults[record]}. Mend or remove it"
                row = record - int(dropped.searchsorted(record))
                shard.malformed.append((row, f'{cause}, or give the Pipeline on_error="skip".'))
        return shard

    def _parse(self, faults: dict[int, str], empty: list[int], advance: Any) -> Iterator[tuple[Any, Indices]]:
        """Batches of every column, with their records. Those left out go into `faults` or `empty`."""
        refused: list[int] = []
        names, count, done = list(map(str, range(len(self.names)))), 0, 0

        def refuse(row: Any) -> str:
            refused.append(row.number - 1)
            if row.text.replace(self.sep, "").strip():
                faults[row.number - 1] = f"has {row.actual_columns} field(s), but the table has {len(names)}"
            else:
                empty.append(row.number - 1)
            return "skip" if len(faults) <= MAX_MALFORMED else "error"

        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=16 * MAX_ROW_BYTES, column_names=names)
        parsing = pyarrow.csv.ParseOptions(delimiter=self.sep, newlines_in_values=True, invalid_row_handler=refuse)
        parsing.ignore_empty_lines = self.double_spaced
        parsing.quote_char = self.request.quote or False
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
        # In a table of one column, this tells an empty line (null) from an empty value ("").
        converting.null_values, converting.quoted_strings_can_be_null = [""], False
        converting.strings_can_be_null = len(names) == 1
        with self._open() as (text, raw):
            stream = SimpleNamespace(read=lambda size: self._next_block(text), closed=False, close=lambda: None)
            try:
                for batch in pyarrow.csv.open_csv(stream, reading, parsing, converting):
                    records = np.setdiff1d(count + np.arange(len(batch) + len(refused)), refused, True)[: len(batch)]
                    count = int(records[-1]) + 1 if len(records) else count
                    refused[:] = [record for record in refused if record >= count]
                    keep = ~_rows_with(batch, [""] * len(names)) | bool(self.request.keep_empty)
                    if len(names) == 1:
                        keep |= np.asarray(pc.equal(batch[0], "").fill_null(False))
                    empty += records[~keep].tolist()
                    for row in np.flatnonzero(_rows_with(batch, self.header)) if self.unmistakable_header else ():
                        faults[int(records[row])], keep[row] = "repeats the header", False
                    advance((now := raw.tell()) - done)
                    done = now
                    if keep.any():
                        yield batch if keep.all() else batch.filter(keep), records[keep]
            except pa.ArrowInvalid as error:
                if len(faults) > MAX_MALFORMED:
                    raise DataError(
                        f"More than {MAX_MALFORMED:,} rows are malformed. The first, {self.where(min(faults))}, "
                        f"{faults[min(faults)]}. Mend the file, or pass sep=."
                    ) from None
                # Arrow refuses a file with no rows too. Counting them raises if a quote is to blame.
                if sum(1 for _ in self._lines()):
                    raise DataError(f"Cannot parse {self.path} ({error!s:.300}). {_TOO_LONG}") from None

    def _next_block(self, text: IO[str]) -> bytes:
        """Text as the UTF-8 that Arrow reads. A block ends with a row, since none may span three."""
        size = MAX_ROW_BYTES if len(self.names) > WIDE else BLOCK_BYTES
        parts = [text.read(size), rest := text.readline(MAX_ROW_BYTES)]
        if len(rest) == MAX_ROW_BYTES:
            raise DataError(f"Cannot parse {self.path}. {_TOO_LONG}")
        quotes, room = parts[0].count('"') + rest.count('"'), MAX_ROW_BYTES
        while quotes % 2 and room > 0 and (line := text.readline(MAX_ROW_BYTES)):
            parts.append(line)
            quotes, room = quotes + line.count('"'), room - len(line)
        block = "".join(parts)
        if quotes and self.plainly_quoted:
            self.plainly_quoted = matches(block, _PLAINLY_QUOTED.format(ord(self.sep))).as_py()
        self.tail = block.rstrip(" \r\n")[-1000:] or self.tail
        return block.encode()

    def _is_total(self, last: Any) -> bool:
        """Whether the row's first value is a word such as Total, which its column has nowhere else."""
        cells = [column[0].as_py() or "" for column in last.columns]
        place = next((place for place, cell in enumerate(cells) if cell.strip()), 0)
        if len(cells) == 1 or not _TOTAL.fullmatch(cells[place]):
            return False
        batches = self._parse({}, [], lambda size: None)
        return bool(sum(pc.equal(batch[place], cells[place]).true_count for batch, _ in batches) == 1)

    def where(self, record: int) -> str:
        return f"line {next(islice(self._lines(), record, None))} of {self.path}"

    def _lines(self) -> Iterator[int]:
        """The line on which each record starts. Raises for quotes by which Arrow would change text or merge rows."""
        line = self.skipped + 1
        with self._open() as (text, _):
            reader = csv.reader(text, delimiter=self.sep, quotechar=self.request.quote, strict=True)
            try:
                for cells in reader:
                    after = self.skipped + reader.line_num + 1
                    if after > line + 1 and not self.request.quotes and self._merges_rows(cells):
                        raise DataError(
                            f"Line {line} of {self.path} opens a quote that takes in what look like whole rows. "
                            "Pass quotes=False if quotes are plain text in this file, or quotes=True if it is one row."
                        )
                    if cells or not self.double_spaced:
                        yield line
                    line = after
            except csv.Error:
                raise DataError(
                    f"Line {line} of {self.path} opens a quote that does not close at the end of a field. "
                    "Pass quotes=False if quotes are plain text in this file. Otherwise close it, and write "
                    'an inner quote as "", not \\" (in Spark, save with escape=\'"\').'
                ) from None

    def _merges_rows(self, cells: list[str]) -> bool:
        """Prose has commas, but hardly a tab on each line, or a number in the same place on each."""
        rows = [line.split(self.sep) for line in self.sep.join(cells).splitlines() if line]
        if len(rows) < 2 or len(self.names) == 1 or any(len(row) != len(self.names) for row in rows):
            return False
        return self.sep == "\t" or any(all(map(is_number, column)) for column in zip(*rows, strict=True))


def _rows_with(batch: Any, cells: list[str]) -> AnyArray:
    """Which rows hold just these cells. Joining files with `cat` leaves a byte-order mark before a header."""
    same = np.full(len(batch), True)
    for place, cell in enumerate(cells):
        if same.any():
            same &= np.asarray(pc.equal(pc.utf8_trim(batch[place], " \t\ufeff"), cell).fill_null(True))
    return same
