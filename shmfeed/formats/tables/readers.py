"""Reads a converted table from the cache, with no engine."""

import math
from pathlib import Path

import msgspec
import numpy as np

from shmfeed.formats.array import AnyArray, Array, CorruptError, Indices
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.ragged import Ragged
from shmfeed.formats.tables.request import CONTENTS, Contents, Field
from shmfeed.storage.files import StoredFile


class WithMalformed(Array):
    """The stored rows of a file, and among them the places of its malformed ones, which raise when read."""

    def __init__(self, stored: Array, malformed: list[tuple[int, str]]) -> None:
        self.stored, self.label, self.dtype = stored, stored.label, stored.dtype
        self.shape = (len(stored) + len(malformed), *stored.shape[1:])
        self.errors = dict(malformed)
        self.places = np.array(sorted(self.errors), np.int64)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        before = self.places.searchsorted(rows)
        if len(bad := rows[self.places.take(before, mode="clip") == rows]):
            raise CorruptError(self.errors[int(bad[0])])
        self.stored.read_into(rows - before, out)


def open_fields(folder: Path, paths: list[str]) -> list[tuple[Field, list[Array]]]:
    """Each field with a shard for each file, so that sliding samples and paired shards respect a file's ends."""
    contents = msgspec.json.decode((folder / CONTENTS).read_bytes(), type=Contents)
    fields, all_gaps = [], [np.array(shard.gaps, np.int64) for shard in contents.shards]
    for index, field in enumerate(contents.fields):
        file, dtype = StoredFile.at(str(folder / str(index))), np.dtype(contents.dtypes[index])
        heap = StoredFile.at(f"{file.path}.text") if dtype.hasobject else None
        shape, shards, first = contents.row_shapes[index], [], 0
        for path, shard, gaps in zip(paths, contents.shards, all_gaps, strict=True):
            label = f"{path}[{field!r:.60}]"
            if heap:
                array: Array = Ragged(file, heap, label, range(first, first + shard.rows))
            else:
                array = Contiguous(file, label, first * math.prod(shape) * dtype.itemsize, (shard.rows, *shape), dtype)
            shards.append(WithMalformed(array, shard.malformed) if shard.malformed else array)
            shards[-1].path, shards[-1].gaps = path, gaps
            first += shard.rows
        fields.append((field, shards))
    return fields
