"""A CSV or TSV file as batches of text columns, parsed by Arrow, with the line that each row came from."""

import bz2
import csv
import gzip
import io
import lzma
import os
import zlib
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from shmfeed.sources.tables.values import Batch, Spelling

# Arrow reads 32 blocks ahead, and a row must fit in one. Larger ones are used only where rows need them.
BLOCK_BYTES = 1 << 20
# Each column of each block has a fixed cost, which in a table this wide outweighs the parsing.
WIDE = 2000
# More than this is a wrong option or a wrong file, and no occasional fault.
MAX_MALFORMED = 1000

_TOTAL = r"^\s*((grand )?totals?|sum|summe|gesamt):?\s*$"
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class LongRowError(Exception):
    """A row did not fit in a block. The next reading of the file uses larger ones."""


class Delimited:
    def __init__(self, path: str, request: Request) -> None:
        self.path, self.encoding = path, request.encoding
        with self._open() as (text, _):
            self.layout = layout.find(text, path, request)
        self.names, self.listed = self.layout.names, self.layout.listed
        self.spelling = Spelling(self.layout.decimal, [*layout.MISSING, *request.missing], self.layout.spaced)
        self.block_bytes = MAX_ROW_BYTES if len(self.names) > WIDE else BLOCK_BYTES
        self.shard = Shard(0, [])

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        unpack = _OPENERS.get(os.path.splitext(self.path)[1].lower())
        try:
            with open(self.path, "rb") as raw:
                yield io.TextIOWrapper(unpack(raw) if unpack else raw, self.encoding), raw
        except UnicodeError as error:
            near = getattr(error, "object", b"")[max(getattr(error, "start", 0) - 20, 0) :][:30]
            raise DataError(
                f"{self.path} is not {self.encoding.removesuffix('-sig')} text, near {near!r}. "
                'Pass its encoding=, such as "cp1252" or "utf-16". If it is a workbook, save it as CSV.'
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"Cannot read {self.path}: {error}. Check the file, or copy it again.") from None

    def batches(self, places: Sequence[int], advance: Callable[[int], Any]) -> Iterator[Batch]:
        """The rows that are not empty. After the last, `shard` is set."""
        # Records are counted from 0 below the header, the empty and the malformed among them.
        refused: deque[int] = deque()
        faults: dict[int, str] = {}
        malformed: list[tuple[int, int]] = []
        rows = records = 0

        def refuse(row: Any) -> str:
            refused.append(row.number - 1)
            if row.text.replace(self.layout.sep, "").strip():
                faults[row.number - 1] = f"has {row.actual_columns} field(s), but the table has {len(self.names)}"
            return "skip" if len(faults) <= MAX_MALFORMED else "error"

        def pass_refused(below: int, kept: Indices) -> None:
            while refused and refused[0] < below:
                if (record := refused.popleft()) in faults:
                    malformed.append((rows + int(kept.searchsorted(record)) + len(malformed), record))

        with self._open() as (text, raw):
            for _ in range(self.layout.skipped):
                text.readline()
            stream, done = _Utf8(text), 0
            try:
                for batch, following in pairwise(chain(self._parse(stream, refuse), [None])):
                    assert batch is not None
                    numbers = np.arange(records, records + batch.num_rows + len(refused))
                    numbers = np.setdiff1d(numbers, list(refused), assume_unique=True)[: batch.num_rows]
                    records = int(numbers[-1]) + 1 if len(numbers) else records
                    columns, keep = [batch.column(place) for place in places], _not_empty(batch)
                    if following is None and (total := _row_of_totals(batch, keep)) is not None:
                        keep[total] = False
                        faults[int(numbers[total])] = "is a row of totals, not a sample"
                        insort(refused, int(numbers[total]))
                    if not keep.all():
                        columns, numbers = [column.filter(keep) for column in columns], numbers[keep]
                    pass_refused(records, numbers)
                    rows += len(numbers)
                    advance((now := raw.tell()) - done)
                    done = now
                    if len(numbers):
                        yield Batch(columns, numbers)
            except pa.ArrowInvalid as error:
                raise self._explain(error, faults) from None
        records = max(records, refused[-1] + 1 if refused else 0)
        pass_refused(records, np.empty(0, np.int64))
        # Where a record spans lines, a stray quote may have swallowed rows, which Arrow does not notice.
        lines = self._lines(list(faults)) if stream.lines > records else {}
        self.shard = Shard(rows, [])
        for row, record in malformed:
            line = lines.get(record, self.layout.skipped + record + 1)
            cause = f"Line {line} of {printable(self.path)} {faults[record]}. Mend or remove it"
            self.shard.malformed.append((row, f'{cause}, or pass on_error="skip".'))

    def _parse(self, stream: "_Utf8", refuse: Callable[[Any], str]) -> Iterator[Any]:
        if stream.refill():
            names = list(map(str, range(len(self.names))))
            yield from pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(use_threads=False, block_size=self.block_bytes, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self.layout.sep,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=refuse,
                ),
                pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
            )

    def _explain(self, error: Exception, faults: dict[int, str]) -> Exception:
        if len(faults) > MAX_MALFORMED:
            first = min(faults)
            return DataError(
                f"More than {MAX_MALFORMED:,} rows are malformed. The first, {self.where(first)}, "
                f"{faults[first]}. Mend the file, or pass header= or sep=."
            )
        if "straddl" not in str(error):
            return DataError(f"Cannot parse {self.path}: {error!s:.300}. Mend the file.")
        if self.block_bytes < MAX_ROW_BYTES:
            self.block_bytes = MAX_ROW_BYTES
            return LongRowError()
        self._lines([])
        return self._too_long("A row")

    def _too_long(self, row: str) -> DataError:
        return DataError(
            f"{row} of {self.path} is over the limit of {MAX_ROW_BYTES >> 20} MiB, or opens a quote that is "
            "never closed. Mend it, or save the table as Parquet."
        )

    def where(self, record: int) -> str:
        line = self._lines([record], record).get(record, self.layout.skipped + record + 1)
        return f"line {line} of {self.path}"

    def _lines(self, wanted: Sequence[int], last: int | None = None) -> dict[int, int]:
        """The lines on which these records start. Raises for a quote that runs on over rows."""
        lines, chosen, record, start = {}, set(wanted), 0, 0
        with self._open() as (text, _):
            for _line in range(self.layout.skipped):
                text.readline()
            bounded = iter(lambda: text.readline(2 * MAX_ROW_BYTES), "")
            reader = csv.reader(bounded, delimiter=self.layout.sep, strict=True)
            while last is None or record <= last:
                line = self.layout.skipped + start + 1
                try:
                    if next(reader, None) is None:
                        break
                except csv.Error as error:
                    if "limit" in str(error):
                        raise self._too_long(f"Line {line}") from None
                    if reader.line_num > start + 1:
                        raise DataError(
                            f"Line {line} of {self.path} opens a quote that is not closed at the end of a "
                            'field, so later rows would be lost in it. Close it; write inner quotes as "".'
                        ) from None
                if record in chosen:
                    lines[record] = line
                record, start = record + 1, reader.line_num
        return lines


class _Utf8(io.RawIOBase):
    """Text as the UTF-8 bytes that Arrow reads, counting its lines."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.pending, self.lines, self.last = text, bytearray(), 0, "\n"

    def readable(self) -> bool:
        return True

    def refill(self) -> bool:
        chunk = self.text.read(1 << 18) or ("" if self.last == "\n" else "\n")
        self.last = chunk[-1:] or self.last
        self.lines += chunk.count("\n")
        self.pending += chunk.encode()
        return bool(chunk)

    def read(self, size: int = -1) -> bytes:
        while len(self.pending) < size and self.refill():
            pass
        block = bytes(memoryview(self.pending)[:size])
        del self.pending[:size]
        return block


def _row_of_totals(batch: Any, keep: AnyArray) -> int | None:
    """The last row, if it alone is labelled as a spreadsheet's total. Its sums would train as outliers."""
    labelled = np.flatnonzero(np.asarray(pc.match_substring_regex(batch.column(0), _TOTAL, ignore_case=True)))
    alone = len(labelled) == 1 and not keep[labelled[0] + 1 :].any()
    return int(labelled[0]) if alone and batch.num_columns > 1 else None


def _not_empty(batch: Any) -> Any:
    keep = np.zeros(batch.num_rows, bool)
    for column in batch.itercolumns():
        keep |= np.asarray(pc.binary_length(pc.ascii_trim_whitespace(column))) > 0
        if keep.all():
            break
    return keep
