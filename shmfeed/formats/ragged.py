"""Rows of any size: a file of records one after another, and a file of the offsets between them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmfeed.formats.array import AnyArray, FileArray, Indices
from shmfeed.formats.contiguous import Contiguous
from shmfeed.storage.files import StoredFile


class Ragged(FileArray):
    """The records numbered by `rows`. `decode` makes a value of each, by default text, and must be picklable."""

    dtype = np.dtype(object)
    ready = True

    def __init__(
        self,
        edges: StoredFile,
        records: StoredFile,
        label: str,
        rows: range,
        decode: Callable[[bytearray], Any] = bytearray.decode,
    ) -> None:
        self.records, self.label, self.shape, self.decode = records, label, (len(rows),), decode
        self.spans = Contiguous(edges, label, 8 * rows.start, (len(rows), 2), np.dtype(np.int64), stride=8)

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return [self.spans.file, self.records], self.spans.origin()[1]

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        starts, ends = self.spans.read(rows).T
        sizes = (ends - starts).tolist()
        stored = list(map(bytearray, sizes))
        self.records.read_ranges(starts.tolist(), stored, sum(sizes))
        self.records.check()
        out[:] = np.fromiter(map(self.decode, stored), object, len(stored))
