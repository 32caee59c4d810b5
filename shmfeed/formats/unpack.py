"""Any array, written out row after row in bounded memory, and read back.

Pieces that cut across rows (Fortran order, h5py's automatic chunks) are transposed on disk in two passes. The
file is divided into bands of rows. First each piece is cut up, and its parts are appended to their bands.
Then each band, which by now holds exactly its own elements, is put in order in memory and written back.
A band that got whole rows in order needs no second pass.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from shmfeed.errors import DataError, UsageError
from shmfeed.formats import boxes
from shmfeed.formats.array import AnyArray, Array, CorruptError, FileArray, Indices
from shmfeed.formats.boxes import Box
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.derived import Derived
from shmfeed.formats.ragged import Ragged
from shmfeed.storage.files import SourceChangedError, StoredFile

# The size of a piece and of a band. About four are alive at once.
PIECE_BYTES = 8 << 20

#: The first row, the row after the last, and the error's text.
Damage = list[tuple[int, int, str]]


def unpacked(array: Array) -> "Unpacked":
    """A copy of `array` in the cache, whose rows are cheap to read alone."""
    from shmfeed.storage import cache  # Its imports would slow every start.

    if not isinstance(array, FileArray):
        raise UsageError(f"{array.label} has no file, so it cannot be cached. Save it to one.")
    files, tag = array.origin()
    size = sum(file.size for file in files) if array.dtype.hasobject else len(array) * array.row_bytes

    def fill(folder: Path) -> None:
        total, unit = (len(array), " rows") if array.dtype.hasobject else (size, "B")
        text = f"Unpacking {array.label} to the cache, once"
        with cache.progress(text, total, unit, quiet=size < cache.ANNOUNCED_BYTES) as bar:
            _write(array, folder, bar.update)

    folder = cache.cached(files, tag, array.label, size, fill)
    try:
        return Unpacked(array, folder)
    except (OSError, ValueError, DataError) as error:
        raise _lost(array.label, error) from error


def _write(array: FileArray, folder: Path, advance: Callable[[int], Any]) -> None:
    with open(folder / "rows", "w+b") as file:
        if array.dtype.hasobject:
            with open(folder / "edges", "wb") as edges:
                damage = _write_ragged(array, file, edges, advance)
        else:
            damage = write_rows(array, file, 0, advance)
    (folder / "damage.json").write_text(json.dumps(damage))


def write_rows(array: FileArray, file: IO[bytes], start: int, advance: Callable[[int], Any]) -> Damage:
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
            values = np.zeros(boxes.shape_of(box), array.dtype)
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


def _write_ragged(array: FileArray, file: IO[bytes], edges: IO[bytes], advance: Callable[[int], Any]) -> Damage:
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


def _lost(label: str, error: Exception) -> SourceChangedError:
    return SourceChangedError(
        f"The cached copy of {label} is gone or damaged ({error}) Run shmfeed cache --clear, and start again."
    )


class Unpacked(Derived):
    """Rows in the cache, under the name of the array that they came from."""

    def __init__(self, array: Array, folder: Path) -> None:
        rows = StoredFile.at(str(folder / "rows"))
        if array.dtype.hasobject:
            edges = StoredFile.at(str(folder / "edges"))
            super().__init__([Ragged(edges, rows, array.label, range(len(array)), _decode)], "")
        else:
            super().__init__([Contiguous(rows, array.label, 0, array.shape, array.dtype)], "")
        self.path, self.verbatim = array.path, self.parts[0].verbatim
        self.damage: Damage = json.loads((folder / "damage.json").read_text())

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        self.read_runs(rows, 1, out)

    def read_runs(self, starts: Indices, length: int, out: AnyArray) -> None:
        for low, high, message in self.damage:
            if ((starts + length > low) & (starts < high)).any():
                raise CorruptError(message)
        try:
            self.parts[0].read_runs(starts, length, out)
        except (DataError, msgspec.DecodeError, ValueError, TypeError) as error:
            raise _lost(self.label, error) from error


def _decode(record: bytearray) -> Any:
    row = msgspec.msgpack.decode(record)
    if not isinstance(row, list):
        return row
    descr, shape, raw = row
    return np.frombuffer(raw, np.dtype(_tuples(descr))).reshape(shape).copy()


def _tuples(descr: Any) -> Any:
    """A structured type's fields as NumPy wants them, after msgpack has made lists of its tuples."""
    if isinstance(descr, str):
        return descr
    return [(name, _tuples(kind), *map(tuple, shape)) for name, kind, *shape in descr]
