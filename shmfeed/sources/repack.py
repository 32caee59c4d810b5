"""Arrays of any format, copied into contiguous HDF5 and verified."""

import errno
import math
import os
import shutil
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import h5py
import numpy as np

from shmfeed.errors import DataError, ShmfeedError, UsageError
from shmfeed.formats import unpack
from shmfeed.formats.array import AnyArray, CorruptError, FileArray
from shmfeed.formats.container import reading
from shmfeed.formats.detect import opened
from shmfeed.sources.arrays import arrays, find, reader
from shmfeed.sources.column import Column
from shmfeed.storage.cache import progress, removed_afterwards
from shmfeed.storage.paths import Paths, expand

FORMAT_ATTRIBUTE, FORMAT = "shmfeed_format", 1
# Each array starts on a page, so that a row touches as few as it can.
ALIGNMENT = 4096
# The name in the copy of a .npy file's array, which has none.
UNNAMED = "data"


def choose(paths: Paths, keys: list[str] | None, axis: int | None) -> tuple[dict[str, Column], list[str]]:
    """The columns to copy, and where all were asked for, why any is left out."""
    listed, left_out = expand(paths).paths, []
    with opened(listed[0]) as container:
        names = list(keys or ())
        for name in () if keys else container.names():
            try:
                with reading(container.label(name)):
                    variable = find(container, name)
                    _require_storable(variable.label, variable.dtype)
                    if not len(reader(variable, axis or 0)) and len(listed) == 1:
                        raise DataError(f"{variable.label} has no rows.")
                names.append(name)
            except ShmfeedError as error:
                left_out.append(str(error))
    if not names:
        raise DataError(" ".join([f"{listed[0]} has no array to copy.", *left_out[:5]]))
    # MATLAB's sample axis is found from the keys together. Elsewhere their lengths may differ.
    groups = [names] if container.matlab and axis is None else [[name] for name in names]
    columns = [column for group in groups for column in arrays(listed, group, axis=axis).columns]
    for column in columns:
        _require_storable(column.label, column.dtype)
    return {name or UNNAMED: column for name, column in zip(names, columns, strict=True)}, left_out


def _require_storable(label: str, dtype: np.dtype[Any]) -> None:
    if dtype.hasobject or dtype.kind in "UmM":
        kind = "rows of varying size" if dtype.hasobject else f"the type {dtype}"
        raise UsageError(f"{label} has {kind}, which contiguous HDF5 cannot hold. Read it where it is.")


def repack(columns: dict[str, Column], output: str) -> None:
    _require_absent(output)
    folder = os.path.dirname(os.path.abspath(output))
    draft = os.path.join(folder, f".shmfeed-draft-{os.urandom(8).hex()}")
    size = sum(len(column) * column.row_bytes for column in columns.values())
    try:
        if size > shutil.disk_usage(folder).free:
            raise OSError(errno.ENOSPC, f"it takes {size:,} bytes, more than the disk has free")
        with removed_afterwards(draft):
            with progress(f"Writing {output}", size) as bar:
                _write(columns, draft, bar.update)
            with progress(f"Verifying {output}", 2 * size) as bar, h5py.File(draft, "r") as file:
                for name, column in columns.items():
                    if _sum_of_copy(file[name], bar.update) != _sum_of_source(column, bar.update):
                        raise DataError(f"The copy of {column.label} differs from it. Check both disks.")
            _require_absent(output)
            os.rename(draft, output)
    except OSError as error:
        raise DataError(f"Cannot write {output}: {error.strerror or error}. Choose another place.") from error


def _require_absent(output: str) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists, and repack overwrites nothing. Give another name, or delete it.")


def _write(columns: dict[str, Column], path: str, advance: Callable[[int], Any]) -> None:
    """libhdf5 lays the file out, and the rows are written into its gaps as they are for the cache."""
    offsets = []
    with h5py.File(path, "x", alignment_threshold=ALIGNMENT, alignment_interval=ALIGNMENT) as file:
        file.attrs[FORMAT_ATTRIBUTE] = FORMAT
        for name, column in columns.items():
            plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            try:
                dataset = file.create_dataset(name, (len(column), *column.row_shape), column.dtype, dcpl=plist)
            except (TypeError, ValueError) as error:
                raise UsageError(f"HDF5 cannot hold {column.label} as {name!r}: {error}. Leave it out.") from None
            offsets.append(dataset.id.get_offset() or 0)
    with open(path, "r+b") as raw:
        for offset, column in zip(offsets, columns.values(), strict=True):
            for shard, first in _shards(column):
                if damage := unpack.write_rows(shard, raw, offset + first * column.row_bytes, advance):
                    raise CorruptError(damage[0][2])
        raw.flush()
        os.fsync(raw.fileno())


def _shards(column: Column) -> Iterator[tuple[FileArray, int]]:
    """Each shard, and its first row in the copy."""
    for shard, first in zip(column.shards, column.edges.tolist(), strict=False):
        assert isinstance(shard, FileArray)
        yield shard, first


def _sum_of_source(column: Column, advance: Callable[[int], Any]) -> int:
    total = 0
    for shard, first in _shards(column):
        for box, values in shard.pieces(max(1, unpack.PIECE_BYTES // 8 // column.dtype.itemsize)):
            if isinstance(values, CorruptError):
                raise values
            corner = [first + box[0].start, *(side.start for side in box[1:])]
            total += _checksum(values.astype(column.dtype, copy=False), corner)
            advance(values.nbytes)
    return total % 2**64


def _sum_of_copy(dataset: Any, advance: Callable[[int], Any]) -> int:
    total, row_bytes = 0, math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    step = max(1, unpack.PIECE_BYTES // 8 // max(1, row_bytes))
    for low in range(0, len(dataset), step):
        values = dataset[low : low + step]
        total += _checksum(values, [low] + [0] * (dataset.ndim - 1))
        advance(values.nbytes)
    return total % 2**64


def _checksum(values: AnyArray, corner: list[int]) -> int:
    """The sum of a box's bytes, each weighted by its place in the whole array.

    It is the same however the array is cut up, so source and copy are each read once, in their own order.
    """
    if values.dtype.names:
        return sum(_checksum(values[name], corner) for name in values.dtype.names)
    words: AnyArray = np.ascontiguousarray(values)[..., None].view(f"u{math.gcd(values.itemsize, 4)}")
    corner = [*corner, *[0] * (words.ndim - len(corner))]
    first, *others = (_weights(axis, corner[axis], size) for axis, size in enumerate(words.shape))
    across = reduce(np.multiply.outer, others[::-1]).T.ravel()
    return int(np.einsum("ij,j->i", words.reshape(len(words), len(across)), across) @ first)


def _weights(axis: int, start: int, count: int) -> AnyArray:
    weights: AnyArray = np.arange(count, dtype=np.uint64) + np.uint64((axis << 56) + start + 1)
    for _ in range(2):
        weights *= np.uint64(0x9E3779B97F4A7C15)
        weights ^= weights >> np.uint64(31)
    # An odd weight cannot cancel a change.
    return weights | np.uint64(1)
