"""A Parquet file as batches of typed columns, a few pages at a time however large its row groups are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from shmfeed.errors import DataError
from shmfeed.formats.tables.request import Shard, positions
from shmfeed.formats.tables.values import Batch

# The last byte begins the first page's header, and no text has it.
MAGIC = b"PAR1\x15"
BATCH_BYTES = 8 << 20
# Repeated text is far larger decoded than the footer says, so the rows of a batch are limited too.
BATCH_ROWS = 16384


class Parquet:
    def __init__(self, path: str) -> None:
        self.path, self.shard = path, Shard()
        with self._open() as file:
            self.names: list[str] = file.schema_arrow.names
        # pandas saves a frame's index under such names.
        self.listed = [name for name in self.names if not name.startswith("__index_level_")]

    @contextmanager
    def _open(self, **options: str) -> Iterator[Any]:
        try:
            with open(self.path, "rb") as raw:
                yield pyarrow.parquet.ParquetFile(
                    raw, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True, **options
                )
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise DataError(
                f"Cannot read the Parquet file {self.path}, near row {self.shard.rows}: "
                f"{str(error).strip():.300} It is truncated or damaged: copy or write it again."
            ) from None

    def batches(self, places: Sequence[int], advance: Callable[[int], Any]) -> Iterator[Batch]:
        names = [self.names[place] for place in places]
        # Arrow chooses columns by name, so this refuses one that two columns share.
        positions(names, self.names, self.path)
        self.shard.rows = 0
        with self._open(coerce_int96_timestamp_unit="ns" if self._fits_nanoseconds(names) else "us") as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                chunks = [group.column(place) for place in range(group.num_columns)]
                decoded = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
                stored = sum(chunk.total_compressed_size for chunk in chunks)
                count = min(max(BATCH_BYTES * group.num_rows // max(decoded, 1), 1), BATCH_ROWS)
                for batch in file.iter_batches(count, [index], list(dict.fromkeys(names)), use_threads=False):
                    batch.validate(full=True)
                    yield Batch([batch[name] for name in names], np.arange(len(batch)) + self.shard.rows, self.where)
                    self.shard.rows += batch.num_rows
                    advance(stored * batch.num_rows // group.num_rows)

    def _fits_nanoseconds(self, names: list[str]) -> bool:
        """Spark's INT96 times have no unit. In Arrow's default, one such as the year 9999 silently overflows."""
        with self._open(coerce_int96_timestamp_unit="us") as file:
            old = [column.path for column in file.schema if column.physical_type == "INT96" and column.path in names]
            batches = file.iter_batches(columns=old, use_threads=False) if old else ()
            ticks = (np.asarray(times.view(pa.int64()).drop_null()) for batch in batches for times in batch.columns)
            return all((np.abs(micros) < 2**63 // 1000).all() for micros in ticks)

    def where(self, record: int) -> str:
        return f"row {record} of {self.path}"
