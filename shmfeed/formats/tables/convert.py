"""Writes the chosen columns of a table into a folder of the cache, each field as one contiguous array.

The types of the first batch are assumed to hold. Where a later value widens one, or a decimal comma puts earlier
points in doubt, the pass goes on without writing, to learn every type, and a second pass writes.
"""

import csv
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeAlias

import msgspec
import numpy as np

from shmfeed.errors import DataError, UsageError
from shmfeed.formats import signatures
from shmfeed.formats.tables.delimited import Delimited, unpacked
from shmfeed.formats.tables.layout import MAX_ROW_BYTES
from shmfeed.formats.tables.parquet import MAGIC, Parquet
from shmfeed.formats.tables.request import CONTENTS, Contents, DoubtError, Field, Key, Request, keys_of, positions
from shmfeed.formats.tables.values import TEXT, Values
from shmfeed.storage import cache

File: TypeAlias = Delimited | Parquet


def convert(request: Request, folder: Path, label: str) -> None:
    csv.field_size_limit(8 * MAX_ROW_BYTES)  # More than the whole sample that the layout is found in.
    files = [_open(path, request) for path in request.paths]
    fields: list[Field] = request.fields or list(_shared_names(files))
    size = sum(map(os.path.getsize, request.paths))
    with cache.progress(f"Converting {label} to the cache, once", size, quiet=size < cache.ANNOUNCED_BYTES) as bar:
        conversion = Conversion(files, fields, request, folder)
        while not conversion.write(bar.update):
            bar.reset()
    dtypes = [conversion.dtype(field).str for field in fields]
    shapes = [(len(one),) if isinstance(one, list) else conversion.columns[one].row_shape or () for one in fields]
    contents = Contents(fields, dtypes, shapes, [file.shard for file in files])
    (folder / CONTENTS).write_bytes(msgspec.json.encode(contents))


def _open(path: str, request: Request) -> File:
    with unpacked(path) as (content, raw):
        head = content.read(signatures.HEAD_BYTES)
    if head.startswith(MAGIC) and content is raw:
        return Parquet(path)
    signatures.refuse_other_formats(head, path, request.sep, request.encoding)
    return Parquet(path) if path.lower().endswith(".parquet") else Delimited(path, request)


def _shared_names(files: list[File]) -> list[str]:
    for file in files:
        if lone := set(file.listed).symmetric_difference(files[0].listed):
            raise DataError(
                f"Only one of {files[0].path} and {file.path} has the column {min(lone)!r}. "
                "Name the columns that they share in columns=."
            )
    return files[0].listed


class Conversion:
    def __init__(self, files: list[File], fields: list[Field], request: Request, folder: Path) -> None:
        self.files, self.fields, self.folder, self.decimal_commas = files, fields, folder, False
        first, keys = files[0], list(dict.fromkeys(key for field in fields for key in keys_of(field)))
        self.places = [positions(keys, file.names, file.path) for file in files]
        for file, places in zip(files, self.places, strict=True):
            for key, here, there in zip(keys, self.places[0], places, strict=True):
                if file.names[there] != first.names[here] and first.names[here] in file.names:
                    raise DataError(f"{first.path} and {file.path} order column {key} differently. Give its name.")
        self.stacked = [key for field in fields if isinstance(field, list) for key in field]
        as_text = set(positions(request.text, first.names, first.path))
        as_numbers = set(positions(request.numbers + self.stacked, first.names, first.path))
        self.columns = {
            key: Values(key, place in as_text, place in as_numbers, request)
            for key, place in zip(keys, self.places[0], strict=True)
        }

    def write(self, advance: Callable[[int], Any]) -> bool:
        """One pass over the files. False if it has to be repeated, because an assumption failed on the way."""
        for stale in self.folder.iterdir():
            stale.unlink()
        assumed, sound = None, True
        for file, places in zip(self.files, self.places, strict=True):
            for batch in file.batches(places, advance):
                self.decimal_commas |= batch.decimal_commas
                for spelling in batch.spellings:
                    spelling.doubts_point |= self.decimal_commas
                converted = {key: values.convert(batch, at) for at, (key, values) in enumerate(self.columns.items())}
                known = (self.decimal_commas, [values.dtype for values in self.columns.values()])
                sound = sound and assumed in (None, known) and not self._unstackable()
                assumed = known
                if sound:
                    self._append(converted)
        if assumed is None:
            raise DataError(f"{self.files[0].path} has no rows of data. Give a file with at least one.")
        self._check()
        return sound

    def dtype(self, field: Field) -> np.dtype[Any]:
        return np.result_type(*(self.columns[key].dtype for key in keys_of(field)))

    def _unstackable(self) -> Values | None:
        members = (self.columns[key] for key in self.stacked)
        return next((one for one in members if one.row_shape or np.dtype(one.dtype).kind not in "biuf"), None)

    def _check(self) -> None:
        odd = self._unstackable()
        floats = {key for field in self.fields if not odd and self.dtype(field).kind == "f" for key in keys_of(field)}
        doubts = {key: doubt for key, values in self.columns.items() if (doubt := values.doubt(key in floats))}
        if doubts:
            key, (seen, remedy) = next(iter(doubts.items()))
            error = DoubtError(f"The column {key!r} looks like numbers, but {seen.where()} has {seen.cell!r}. {remedy}")
            error.doubts = {key: f"it has {seen.cell!r}. {remedy}" for key, (seen, remedy) in doubts.items()}
            raise error
        if odd:
            example = f" ({odd.word.where()} has {odd.word.cell!r})" if odd.word else ""
            raise UsageError(
                f"A list of columns makes one matrix of numbers, but {odd.key!r} of {self.files[0].path} "
                f"does not hold one number a row{example}. Take it separately, in a tuple or dict."
            )

    def _append(self, converted: dict[Key, Any]) -> None:
        """Each file is opened anew, since a table may have more columns than a process has descriptors."""
        for index, (field, dtype) in enumerate(zip(self.fields, map(self.dtype, self.fields), strict=True)):
            with open(self.folder / str(index), "ab") as file:
                if isinstance(field, list):
                    parts = [converted[key] for key in field]
                    file.write(np.stack(parts, 1, dtype=dtype, casting="unsafe").data)
                elif dtype != TEXT:
                    file.write(converted[field].astype(dtype, copy=False).tobytes())
                else:
                    _append_text(converted[field], file, self.folder / f"{index}.text")


def _append_text(text: Any, edges_file: IO[bytes], path: Path) -> None:
    """Arrow keeps text as `Ragged` reads it: the characters, and the offsets between rows."""
    _, offsets, characters = text.buffers()
    edges = np.frombuffer(offsets, np.int64)[text.offset :][: len(text) + 1]
    with open(path, "ab") as heap:
        moved = edges + (heap.tell() - edges[0])
        # A batch's first edge is the last one of the batch before.
        edges_file.write((moved[1:] if edges_file.tell() else moved).data)
        heap.write(memoryview(characters or b"")[edges[0] : edges[-1]])
