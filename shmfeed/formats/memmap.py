"""An `np.memmap`, or any view of one, traced back to its place in its file."""

import mmap
import os
from typing import Any, NamedTuple

import numpy as np

from shmfeed.errors import UsageError
from shmfeed.formats.array import AnyArray, Array, Indices
from shmfeed.formats.contiguous import Contiguous
from shmfeed.linux import disk
from shmfeed.storage.files import HEAD_BYTES, StoredFile


class Place(NamedTuple):
    file: StoredFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def open(self) -> AnyArray:
        """The same view of a new mapping. Writes to it stay in this process, and never reach the file."""
        mapping = self.file.map_private()
        view = np.ndarray.__new__(np.memmap, self.shape, self.dtype, mapping, self.offset, self.strides)
        view.filename, view.offset, view.mode, view._mmap = self.file.path, self.offset, "c", mapping  # type: ignore[attr-defined]
        return view


def place_of(values: AnyArray) -> Place | None:
    """Where an array lies in a file, or None if it is not a view of a memmap."""
    root: Any = values
    while root is not None and not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
        root = getattr(root, "base", None)
    if root is None or not values.size:
        return None
    if root.filename is None or not os.path.exists(root.filename):
        raise UsageError("An np.memmap has no file that workers could open. Map a named file, and keep it.")
    if root.mode == "c" and _has_changes(root):
        raise UsageError(
            f'The np.memmap of {root.filename} (mode "c") has changes that are not in its file, which is what '
            "workers read. Save the changes to a file, or make them in map_batch."
        )
    if root.mode in ("r+", "w+"):
        root.flush()
    file = StoredFile.at(os.fspath(root.filename))
    if not _begins_as_its_file(root):
        raise UsageError(
            f"{file.path} was truncated or replaced after its np.memmap was made, and workers read the file. "
            "Map it again."
        )
    offset = root.offset + values.ctypes.data - root.ctypes.data
    return Place(file, offset, values.shape, values.dtype, values.strides)


def _begins_as_its_file(root: Any) -> bool:
    """A mapping goes on showing a file that another has replaced."""
    with open(root.filename, "rb") as file:
        file.seek(root.offset - root.offset % mmap.ALLOCATIONGRANULARITY)
        wanted = min(HEAD_BYTES, len(root.base))
        head = file.read(wanted)
    # Touching a mapping past the end of a truncated file would be a SIGBUS.
    return len(head) == wanted and head == root.base[:wanted]


def _has_changes(root: Any) -> bool:
    """Whether a copy-on-write mapping has been written to."""
    changed = disk.has_private_pages(root.ctypes.data)
    if changed is None:
        stored = np.memmap(root.filename, np.uint8, "r", root.offset, (root.nbytes,))
        return stored.data != np.frombuffer(root.base, np.uint8)[root.offset % mmap.ALLOCATIONGRANULARITY :].data
    return changed


class Strided(Array):
    """A view whose rows are not plain stretches of its file, gathered through a mapping."""

    def __init__(self, place: Place) -> None:
        self.place, self.path, self.label = place, place.file.path, place.file.path
        self.shape, self.dtype = place.shape, place.dtype.newbyteorder("=")

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        # Mapped anew each time, so that page tables do not pile up in each worker.
        out[...] = self.place.open()[rows]
        self.place.file.check()


def as_array(values: AnyArray) -> Array | None:
    """A reader of the file behind `values`, or None if there is no such file."""
    place = place_of(values)
    if place is None or not values.ndim:
        return None
    if values[:1].flags.c_contiguous and values.strides[0] >= values[:1].nbytes:
        return Contiguous(place.file, place.file.path, place.offset, place.shape, place.dtype, values.strides[0])
    return Strided(place)
