"""Where each chunk of an HDF5 dataset lies, asked of libhdf5 once."""

import io
import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from shmfeed.sources.array import AnyArray
from shmfeed.sources.formats.chunked import ENTRY, grid_of
from shmfeed.sources.formats.container import reading
from shmfeed.sources.formats.library import Address

# Listing more chunks than this delays the start and weighs on each process, so their table goes to the cache.
MAX_LISTED = 1 << 15
STEP = 1 << 14


def table_of(address: Address, label: str, dataset: Any) -> AnyArray | Callable[[], AnyArray]:
    grid = grid_of(dataset.shape, dataset.chunks)
    if math.prod(grid) > MAX_LISTED:
        return partial(_from_cache, address, label, grid)
    return _list_chunks(dataset, np.zeros(grid, ENTRY))


def _from_cache(address: Address, label: str, grid: tuple[int, ...]) -> AnyArray:
    from shmfeed.sources.cache import cached

    def fill(folder: Path) -> None:
        with reading(label):
            table = _list_chunks(address.open(), np.zeros(grid, ENTRY))
        with open(folder / "chunks", "wb") as file:
            file.write(table.reshape(-1).view(np.uint8).data)

    size = math.prod(grid) * ENTRY.itemsize
    folder = cached(address.files, f"chunks of {address.name}", f"the chunk table of {label}", size, fill)
    with reading(f"the chunk table of {label} in {folder}"):
        return np.asarray(np.memmap(folder / "chunks", ENTRY, "r", shape=grid))


def _list_chunks(dataset: Any, table: AnyArray) -> AnyArray:
    base = dataset.file.userblock_size
    if base and _offsets_include_user_block():
        base = 0
    chunks = dataset.chunks
    found: list[Any] = []

    def flush() -> None:
        corners, skipped, offsets, sizes = zip(*found, strict=True)
        places = np.array(corners, np.int64) // chunks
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
    return table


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
