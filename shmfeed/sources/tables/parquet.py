"""A Parquet file as batches of typed columns, a few pages at a time however large its row groups are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from shmfeed.errors import DataError
from shmfeed.sources.tables.request import Shard, positions
from shmfeed.sources.tables.values import Batch

# The last byte begins the first page's header, and no text has it.
MAGIC = b"PAR1\x15"
BATCH_BYTES = 8 << 20
# Repeated text is far larger decoded than the footer says, so the rows of a batch are limited too.
BATCH_ROWS = 16384


class Parquet:
    def __init__(self, path: str) -> None:
        self.path, self.row, self.shard = path, 0, Shard(0, [], [])
        with self._open() as file:
            self.names: list[str] = file.schema_arrow.names
        # pandas saves a frame's index under such names.
        self.listed = [name for name in self.names if not name.startswith("__index_level_")]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with open(self.path, "rb") as raw:
                yield pyarrow.parquet.ParquetFile(
                    raw, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
                )
        except (OSError, pa.ArrowException, UnicodeError) as error:
            raise DataError(
                f"Cannot read the Parquet file {self.path}, near row {self.row}: "
                f"{str(error).strip():.300} It is truncated or damaged: copy or write it again."
            ) from None

    def batches(self, places: Sequence[int], advance: Callable[[int], Any]) -> Iterator[Batch]:
        names = [self.names[place] for place in places]
        # Arrow chooses columns by name, so this refuses one that two columns share.
        positions(names, self.names, self.path)
        self.row = 0
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                chunks = [group.column(place) for place in range(group.num_columns)]
                decoded = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
                stored = sum(chunk.total_compressed_size for chunk in chunks)
                count = min(max(BATCH_BYTES * group.num_rows // max(decoded, 1), 1), BATCH_ROWS)
                for batch in file.iter_batches(count, [index], list(dict.fromkeys(names)), use_threads=False):
                    batch.validate(full=True)
                    yield Batch([batch[name] for name in names], np.arange(len(batch)) + self.row, None, self.where)
                    self.row += batch.num_rows
                    advance(stored * batch.num_rows // group.num_rows)
        self.shard.rows = self.row

    def where(self, record: int) -> str:
        return f"row {record} of {self.path}"
