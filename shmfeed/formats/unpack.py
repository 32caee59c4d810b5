"""Any array, written out row after row in bounded memory, and read back.

Pieces that cut across rows (Fortran order, h5py's automatic chunks) are transposed on disk in two passes. The
file is divided into bands of rows. First each piece is cut up, and its parts are appended to their bands.
Then each band, which by now holds exactly its own elements, is put in order in memory and written back.
A band that got whole rows in order needs no second pass.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, Array, Box, CorruptError, Indices
from shmfeed.formats.contiguous import Contiguous
from shmfeed.storage.files import SourceChangedError, StoredFile

# The size of a piece and of a band. About four are alive at once.
PIECE_BYTES = 8 << 20

#: The first row, the row after the last, and the error's text.
Damage = list[tuple[int, int, str]]


def write(array: Array, folder: Path, advance: Callable[[int], Any]) -> None:
    with open(folder / "rows", "w+b") as file:
        if array.dtype.hasobject:
            with open(folder / "edges", "wb") as edges:
                damage = _write_ragged(array, file, edges, advance)
        else:
            damage = write_rows(array, file, 0, advance)
    (folder / "damage.json").write_text(json.dumps(damage))


def write_rows(array: Array, file: IO[bytes], start: int, advance: Callable[[int], Any]) -> Damage:
    """Write `array` in C order from byte `start`. Corrupt rows are written as zeros, and returned."""
    damage: Damage = []
    row_bytes = array.row_bytes
    if not row_bytes:
        return damage
    band = max(1, PIECE_BYTES // row_bytes)
    filled: dict[int, int] = {}
    jumbled: set[int] = set()
    written: list[Box] = []
    for box, values in array.pieces(max(1, PIECE_BYTES // array.dtype.itemsize)):
        low, high = box[0].start, box[0].stop
        if isinstance(values, CorruptError):
            damage.append((low, high, str(values)))
            values = np.zeros([side.stop - side.start for side in box], array.dtype)
        written.append(box)
        for top in range(low - low % band, high, band):
            first, used = max(top, low), filled.get(top, 0)
            part = values[first - low : top + band - low]
            _put(file, start + top * row_bytes + used, part, array.dtype)
            filled[top] = used + part.size * array.dtype.itemsize
            if part.shape[1:] != array.shape[1:] or used != (first - top) * row_bytes:
                jumbled.add(top)
        advance(values.size * array.dtype.itemsize)
    lows, highs = np.array([(box[0].start, box[0].stop) for box in written]).reshape(-1, 2).T
    for top in sorted(jumbled):
        rows = np.empty((min(band, len(array) - top), *array.shape[1:]), array.dtype)
        file.seek(start + top * row_bytes)
        for index in np.flatnonzero((lows < top + band) & (highs > top)):
            along, *across = written[index]
            part = rows[slice(max(along.start - top, 0), along.stop - top), *across]
            part[...] = np.frombuffer(file.read(part.nbytes), array.dtype).reshape(part.shape)
        _put(file, start + top * row_bytes, rows, array.dtype)
    return damage


def _put(file: IO[bytes], offset: int, values: AnyArray, dtype: np.dtype[Any]) -> None:
    file.seek(offset)
    file.write(np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data)


def _write_ragged(array: Array, file: IO[bytes], edges: IO[bytes], advance: Callable[[int], Any]) -> Damage:
    damage: Damage = []
    end = 0
    edges.write(np.int64(end).tobytes())
    for (along,), values in array.pieces(1):
        if isinstance(values, CorruptError):
            damage.append((along.start, along.stop, str(values)))
            values = np.full(along.stop - along.start, b"", object)
        for row in values:
            if isinstance(row, np.ndarray):
                row = (np.lib.format.dtype_to_descr(row.dtype), row.shape, row.tobytes())
            end += file.write(msgspec.msgpack.encode(row))
            edges.write(np.int64(end).tobytes())
        advance(len(values))
    return damage


def reader(array: Array, folder: Path) -> Array:
    try:
        damage = json.loads((folder / "damage.json").read_text())
        return (Ragged if array.dtype.hasobject else Unpacked)(array, folder, damage)
    except (OSError, ValueError, DataError) as error:
        raise _lost(array.label, error) from error


def _lost(label: str, error: Exception) -> SourceChangedError:
    return SourceChangedError(
        f"The cached copy of {label} is gone or damaged ({error}) Run shmfeed cache --clear, and start again."
    )


def _refuse_damaged(damage: Damage, rows: Indices) -> None:
    for low, high, message in damage:
        if ((rows >= low) & (rows < high)).any():
            raise CorruptError(message)


class Unpacked(Contiguous):
    """Rows in the cache, under the name of the array that they came from."""

    def __init__(self, array: Array, folder: Path, damage: Damage) -> None:
        super().__init__(StoredFile.at(str(folder / "rows")), array.label, 0, array.shape, array.dtype)
        self.path, self.damage = array.path, damage

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if self.damage and out.size:
            run = out.size // (len(rows) * math.prod(self.shape[1:]))
            _refuse_damaged(self.damage, rows[:, None] + np.arange(run))
        try:
            super().read_into(rows, out)
        except DataError as error:
            raise _lost(self.label, error) from error


class Ragged(Array):
    """Rows of any size in the cache: msgpack records, and the offsets between them."""

    def __init__(self, array: Array, folder: Path, damage: Damage) -> None:
        self.path, self.label, self.shape, self.dtype = array.path, array.label, array.shape, array.dtype
        self.damage = damage
        records, edges = StoredFile.at(str(folder / "rows")), StoredFile.at(str(folder / "edges"))
        self.records = Contiguous(records, self.label, 0, (records.size,), np.dtype(np.uint8))
        self.spans = Contiguous(edges, self.label, 0, (len(self), 2), np.dtype(np.int64), stride=8)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        _refuse_damaged(self.damage, rows)
        spans = np.empty((len(rows), 2), np.int64)
        try:
            self.spans.read_into(rows, spans)
            for index, span in enumerate(spans):
                record = np.empty(span[1] - span[0], np.uint8)
                self.records.read_into(span[:1], record)
                row = msgspec.msgpack.decode(record.data)
                if isinstance(row, list):
                    descr, shape, raw = row
                    dtype = np.dtype(descr if isinstance(descr, str) else _tuples(descr))
                    row = np.frombuffer(raw, dtype).reshape(shape).copy()
                out[index] = row
        except (DataError, msgspec.DecodeError, ValueError, TypeError) as error:
            raise _lost(self.label, error) from error


def _tuples(descr: Any) -> Any:
    """A structured type's fields as NumPy wants them, after msgpack has made lists of its tuples."""
    if isinstance(descr, str):
        return descr
    return [(name, _tuples(kind), *map(tuple, shape)) for name, kind, *shape in descr]
