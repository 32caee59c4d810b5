"""Where each chunk of an HDF5 dataset lies, asked of libhdf5 once."""

import io
import math
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import deflate
import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray
from shmfeed.formats.audit import chunks_agree
from shmfeed.formats.boxes import grid_of
from shmfeed.formats.chunked import ENTRY, Chunked
from shmfeed.formats.container import reading
from shmfeed.formats.library import Address

# Listing more chunks than this delays the start and weighs on each process, so their table goes to the cache.
MAX_LISTED = 1 << 15
STEP = 1 << 14


def chunked_reader(
    address: Address, label: str, dataset: Any, order: tuple[int, ...], filters: tuple[int, ...]
) -> Chunked:
    grid = grid_of(dataset.shape, dataset.chunks)
    later = partial(_from_cache, address, label, grid, filters)
    table = later if math.prod(grid) > MAX_LISTED else _list_chunks(dataset, filters)
    return Chunked(address.grid(dataset), label, order, filters=filters, fill=_fill_value(dataset), table=table)


def _fill_value(dataset: Any) -> AnyArray:
    import h5py

    fill, plist = np.zeros((), dataset.dtype), dataset.id.get_create_plist()
    defined = plist.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    if defined and plist.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
        fill[...] = dataset.fillvalue
    return fill


def _from_cache(address: Address, label: str, grid: tuple[int, ...], filters: tuple[int, ...]) -> AnyArray:
    from shmfeed.storage.cache import cached

    def write(folder: Path) -> None:
        with reading(label):
            dataset = address.open()
            table, order = _list_chunks(dataset, filters), tuple(range(len(grid)))
            array = Chunked(
                address.grid(dataset), label, order, filters=filters, fill=_fill_value(dataset), table=table
            )
            if not chunks_agree(array, dataset.__getitem__):
                raise DataError(
                    f"The chunks of {label}, read by their offsets, differ from what h5py reads. "
                    "Copy the file with h5repack, or read it with h5py in shmfeed.samples."
                )
        with open(folder / "chunks", "wb") as file:
            file.write(table.reshape(-1).view(np.uint8).data)

    size = math.prod(grid) * ENTRY.itemsize
    folder = cached(address.files, f"chunk table of {address.name}", f"the chunk table of {label}", size, write)
    with reading(f"the chunk table of {label} in {folder}"):
        return np.asarray(np.memmap(folder / "chunks", ENTRY, "r", shape=grid))


def _list_chunks(dataset: Any, filters: tuple[int, ...]) -> AnyArray:
    base = dataset.file.userblock_size
    if base and _offsets_include_user_block():
        base = 0
    chunks = dataset.chunks
    table = np.zeros(grid_of(dataset.shape, chunks), ENTRY)
    misplaced = _lists_wrong_places(dataset)
    found: list[Any] = []

    def flush() -> None:
        corners, skipped, offsets, sizes = zip(*found, strict=True)
        places = np.array(corners, np.int64) // chunks
        if misplaced:
            places = _true_places(dataset, places)
        entries = np.empty(len(found), ENTRY)
        entries["offset"], entries["size"] = np.array(offsets, np.int64) + base, sizes
        entries["skipped"] = np.array(skipped) & 0xFF
        if not entries["size"].all() or (places < 0).any() or (places >= table.shape).any():
            raise ValueError("its index lists a chunk that is empty or lies outside the dataset")
        table[*places.T] = entries
        found.clear()

    def note(chunk: Any) -> None:
        found.append(chunk)
        if len(found) == STEP:
            flush()

    dataset.id.chunk_iter(note)
    if found:
        flush()
    if filters:
        _mark_unfiltered_edges(dataset, table)
    return table


def _lists_wrong_places(dataset: Any) -> bool:
    """Whether the chunks are in an extensible array whose unlimited axis is not the first.

    That index counts along the unlimited axis slowest. libhdf5 reads it rightly, but lists each chunk as if its
    number in the index were a place along that axis alone. h5py does not tell the kind of index, so the last chunk
    is looked up: where the list is wrong, its place lies past every chunk that there is.
    """
    limits = dataset.maxshape
    if limits.count(None) != 1 or limits[0] is None or not (count := dataset.id.get_num_chunks()):
        return False
    corner = dataset.id.get_chunk_info(count - 1).chunk_offset
    if any(corner[: limits.index(None)]) or _has_chunk(dataset, corner):
        return False
    (place,) = _true_places(dataset, np.array([corner], np.int64) // dataset.chunks)
    if not _has_chunk(dataset, tuple((place * dataset.chunks).tolist())):
        raise ValueError("its index lists a chunk that is not there")
    return True


def _has_chunk(dataset: Any, corner: tuple[int, ...]) -> bool:
    # This finds a chunk as a read does. get_chunk_info_by_coord searches the list instead.
    try:
        dataset.id.read_direct_chunk(corner)
    except (OSError, RuntimeError):
        return False
    return True


def _true_places(dataset: Any, listed: AnyArray) -> AnyArray:
    unlimited = dataset.maxshape.index(None)
    room = grid_of(dataset.maxshape[:unlimited], dataset.chunks[:unlimited])
    along, before = np.divmod(listed[:, unlimited], math.prod(room))
    return np.column_stack([*np.unravel_index(before, room), along, listed[:, unlimited + 1 :]])


def _mark_unfiltered_edges(dataset: Any, table: AnyArray) -> None:
    """A writer may ask that chunks which overhang the dataset skip the filters, and their masks do not show it.

    h5py does not tell that option. It is set if all such chunks have their full size, and libhdf5 reads one
    that does not inflate.
    """
    overhanging = np.zeros(table.shape, bool)
    for axis, (size, step) in enumerate(zip(dataset.shape, dataset.chunks, strict=True)):
        overhanging.swapaxes(0, axis)[-1] |= size % step != 0
    overhanging &= (table["size"] > 0) & (table["skipped"] == 0)
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    if not overhanging.any() or (table["size"][overhanging] != chunk_bytes).any():
        return
    corner = tuple((np.argwhere(overhanging)[0] * dataset.chunks).tolist())
    try:
        deflate.zlib_decompress(dataset.id.read_direct_chunk(corner)[1], chunk_bytes)
    except deflate.DeflateError:
        # Where libhdf5 fails too, the chunk is corrupt, which is reported if its rows are ever wanted.
        with suppress(OSError):
            dataset[corner]
            table["skipped"][overhanging] = 0xFF


@cache
def _offsets_include_user_block() -> bool:
    """Versions of libhdf5 differ in this, so it is tried on a file in memory."""
    import h5py

    buffer, marker = io.BytesIO(), b"where is this chunk?"
    offsets: list[int] = []
    with h5py.File(buffer, "w", userblock_size=512) as file:
        dataset = file.create_dataset("probe", data=np.frombuffer(marker, np.uint8), chunks=True)
        file.flush()
        dataset.id.chunk_iter(lambda chunk: offsets.append(chunk.byte_offset))
    return buffer.getvalue().index(marker) == offsets[0]
