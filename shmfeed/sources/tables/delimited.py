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
from functools import partial
from itertools import chain, pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shmfeed.errors import DataError, printable
from shmfeed.sources.array import AnyArray, Indices
from shmfeed.sources.tables import layout
from shmfeed.sources.tables.layout import MAX_ROW_BYTES
from shmfeed.sources.tables.request import Request, Shard
from shmfeed.sources.tables.spelling import Spelling
from shmfeed.sources.tables.values import Batch

# Arrow reads 32 blocks ahead.
BLOCK_BYTES = 1 << 20
# Each column of each block has a fixed cost, which in a table this wide outweighs the parsing.
WIDE = 2000
# More than this is a wrong option or a wrong file, and no occasional fault.
MAX_MALFORMED = 1000

_TOTAL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt)\b", re.IGNORECASE)
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@contextmanager
def unpacked(path: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The content of a file that may be compressed, and the file."""
    unpack = _OPENERS.get(os.path.splitext(path)[1].lower())
    try:
        with open(path, "rb") as raw:
            yield unpack(raw) if unpack else raw, raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}. Check the file, or copy it again.") from None


class Delimited:
    def __init__(self, path: str, request: Request) -> None:
        self.path, self.request, self.skipped, self.shard = path, request, 0, Shard(0, [], [])
        #: Whether a record may have several lines, which only a whole pass rules out.
        self.spans_lines = True
        with self._open() as (text, _):
            found = layout.find(text, path, request)
        rows, self.sep = [found.first, *found.body], found.sep
        # An empty line after every row, as Python's csv module can leave on Windows, makes no gaps.
        self.double_spaced = len(rows) > 2 and all(one.end < other.start for one, other in pairwise(rows))
        self.skipped = 0 if request.header is False else found.first.end
        self.header = [""] * found.width if request.header is False else found.first.values
        self.names = [name or str(place) for place, name in enumerate(self.header)]
        # Spreadsheets leave columns with no name and no values.
        self.unused = {place for place in range(found.width) if not any(row.values[place] for row in rows)}
        self.listed = [name for place, name in enumerate(self.names) if place not in self.unused]
        commas = (re.fullmatch("-?[0-9.]+,[0-9]+", value) for row in rows for value in row.values if "," in value)
        doubted = "," if self.sep == "," else "." if self.sep == ";" or any(commas) else None
        starts = {cell[:1] for row in (rows if request.header is False else rows[:1]) for cell in row.cells[1:]}
        self.spelling = partial(Spelling, request.decimal, bool(request.decimal), doubted, spaced=starts == {" "})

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
        spellings, rows = [self.spelling() for _ in places], 0
        for current, following in pairwise(chain(self._parse(faults, empty, advance), [None])):
            assert current is not None
            batch, records = current
            if following is None and not self.request.keep_total and self._is_total(batch[-1:]):
                faults[int(records[-1])] = "is a row of totals (keep_total=True reads it as a sample)"
                batch, records = batch[:-1], records[:-1]
            for place in () if self.request.fields else self.unused:
                if (filled := _filled(batch.column(place))).any():
                    line = self.where(records[filled.argmax()])
                    raise DataError(f"Column {place} has no name, and no value before {line}. Pass columns=.")
            rows += len(records)
            if len(records):
                yield Batch([batch.column(place) for place in places], records, spellings, self.where)
        dropped, lines = np.sort(np.array(empty, np.int64)), self._lines(list(faults))
        gaps, sizes = np.unique(dropped - np.arange(len(dropped)), return_counts=True)
        gaps = gaps[(sizes > int(self.double_spaced)) & (gaps > 0) & (gaps < rows + len(faults))]
        self.shard = Shard(rows, [], gaps.tolist())
        for record, fault in faults.items():
            cause = f"Line {lines[record]} of {printable(self.path)} {fault}. Mend or remove it"
            row = record - int(dropped.searchsorted(record))
            self.shard.malformed.append((row, f'{cause}, or pass on_error="skip".'))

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
        parsing = pyarrow.csv.ParseOptions(delimiter=self.sep, newlines_in_values=True, ignore_empty_lines=False)
        parsing.invalid_row_handler = refuse
        converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
        # In a table of one column, this tells an empty line (null) from an empty value ("").
        converting.null_values, converting.quoted_strings_can_be_null = [""], False
        converting.strings_can_be_null = len(names) == 1
        with self._open() as (text, raw):
            stream = _Blocks(text, MAX_ROW_BYTES if len(names) > WIDE else BLOCK_BYTES, self.path)
            try:
                for batch in pyarrow.csv.open_csv(stream, reading, parsing, converting):
                    records = np.setdiff1d(count + np.arange(len(batch) + len(refused)), refused, True)[: len(batch)]
                    count = int(records[-1]) + 1 if len(records) else count
                    refused[:] = [record for record in refused if record >= count]
                    keep = np.full(len(batch), True) if self.request.keep_empty else _not_empty(batch)
                    empty += records[~keep].tolist()
                    for row in np.flatnonzero(_equal_to(self.header, batch)):
                        faults[int(records[row])], keep[row] = "repeats the header", False
                    advance((now := raw.tell()) - done)
                    done = now
                    if keep.any():
                        yield batch if keep.all() else batch.filter(keep), records[keep]
            except pa.ArrowInvalid as error:
                if len(faults) > MAX_MALFORMED:
                    raise DataError(
                        f"More than {MAX_MALFORMED:,} rows are malformed. The first, {self.where(min(faults))}, "
                        f"{faults[min(faults)]}. Mend the file, or pass header= or sep=."
                    ) from None
                if stream.lines:
                    self._lines([])
                    raise DataError(f"Cannot parse {self.path}: {error!s:.300}. Mend the file.") from None
        self.spans_lines = stream.lines > count + len(refused)

    def _is_total(self, last: Any) -> bool:
        """Whether the row is labelled as a total, and either holds a column's sum or has its label among numbers."""
        if last.num_columns == 1 or not _TOTAL.match(last.column(0)[0].as_py()):
            return False
        spellings, sums, numbered, rows = [self.spelling() for _ in self.names], np.zeros(len(self.names)), 0, 0
        for batch, _ in self._parse({}, [], lambda size: None):
            numbers = [spelling.numbers_among(cells) for spelling, cells in zip(spellings, batch.columns, strict=True)]
            sums += [column.sum() for column in numbers]
            numbered, rows = numbered + len(numbers[0]), rows + len(batch)
        own = np.array([one.numbers_among(cell).sum() for one, cell in zip(spellings, last.columns, strict=True)])
        # A spreadsheet sums its cells before it rounds them.
        return 2 * numbered >= rows or bool((np.isclose(sums - own, own, rtol=0.005) & (own != 0)).any())

    def where(self, record: int) -> str:
        return f"line {self._lines([record], last=record)[record]} of {self.path}"

    def _lines(self, wanted: Sequence[int], last: int | None = None) -> dict[int, int]:
        """The lines on which these records start. Raises for a stray quote, which Arrow lets swallow rows."""
        lines, record, start = {record: self.skipped + record + 1 for record in wanted}, 0, 0
        with self._open() as (text, _):
            reader = csv.reader(iter(lambda: text.readline(2 * MAX_ROW_BYTES), ""), delimiter=self.sep, strict=True)
            while self.spans_lines and (last is None or record <= last):
                line = self.skipped + start + 1
                try:
                    if next(reader, None) is None:
                        break
                except csv.Error:
                    if reader.line_num > start + 1:
                        raise DataError(
                            f"Line {line} of {self.path} opens a quote that does not close at the end of a field, or "
                            f'not within {MAX_ROW_BYTES >> 20} MiB. Close it, and write inner quotes as "".'
                        ) from None
                if record in lines:
                    lines[record] = line
                record, start = record + 1, reader.line_num
        return lines


class _Blocks(io.RawIOBase):
    """Text as the UTF-8 that Arrow reads, counting its lines. A block ends with a row, since none may span three."""

    def __init__(self, text: IO[str], size: int, path: str) -> None:
        self.text, self.size, self.path, self.lines = text, size, path, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        parts = [self.text.read(self.size), rest := self.text.readline(MAX_ROW_BYTES)]
        if len(rest) == MAX_ROW_BYTES:
            raise DataError(f"A row of {self.path} is over the limit of {MAX_ROW_BYTES >> 20} MiB. Save it as Parquet.")
        quotes, room = parts[0].count('"') + rest.count('"'), MAX_ROW_BYTES
        while quotes % 2 and room > 0 and (line := self.text.readline(MAX_ROW_BYTES)):
            parts.append(line)
            quotes, room = quotes + line.count('"'), room - len(line)
        block = "".join(parts).encode()
        self.lines += len(block.splitlines()) if b"\r" in block else block.count(b"\n") + (block[-1:] not in b"\n")
        return block


def _filled(column: Any) -> AnyArray:
    return np.asarray(pc.binary_length(pc.ascii_trim_whitespace(column)).fill_null(0)) > 0


def _not_empty(batch: Any) -> AnyArray:
    keep: AnyArray = np.asarray(pc.equal(batch.column(0), "").fill_null(False)) & (batch.num_columns == 1)
    for column in batch.itercolumns():
        if not keep.all():
            keep |= _filled(column)
    return keep


def _equal_to(header: list[str], batch: Any) -> AnyArray:
    """The rows that joining files with `cat` leaves. In a single column, a value may well equal the name."""
    same = np.full(len(batch), sum(map(bool, header)) > 1)
    for place, name in enumerate(header):
        if same.any():
            same &= np.asarray(pc.equal(pc.utf8_trim(batch.column(place), " \ufeff"), name))
    return same
