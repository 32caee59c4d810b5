"""HDF5 datasets whose values lie in other files.

libhdf5 reads a source that it cannot open, for lack of descriptors too, as fill values. So every source is
checked here, and the usual case, sources joined end to end, is read without libhdf5's help.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import h5py

from shmfeed.errors import DataError
from shmfeed.formats.array import FileArray, native
from shmfeed.formats.container import Variable, reading
from shmfeed.formats.library import Address, address_of
from shmfeed.formats.stitched import Part, Stitched
from shmfeed.storage.files import StoredFile

# libhdf5 keeps every source open, and workers must stay within 256 descriptors.
MAX_LIBRARY_SOURCES = 64
MAX_DEPTH = 8


class Sources:
    def __init__(self, dataset: Any, label: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise DataError(f"{label} is virtual more than {MAX_DEPTH} levels deep, or its own source. Rebuild it.")
        self.dataset, self.label, self.depth = dataset, label, depth
        self.path = os.path.abspath(dataset.file.filename)
        self.mappings = dataset.virtual_sources()
        self.prefix = _prefix(self.path, [m.file_name for m in self.mappings if m.file_name != "."])

    def _each(self) -> Iterator[tuple[Any, Any, str]]:
        """Each mapping with its source, which stays open until the next is asked for, and a label."""
        for mapping in self.mappings:
            name = mapping.file_name.replace("%%", "%")
            path = self.path if name == "." else _find(name, self.path, self.prefix)
            label = f"{path or name}[{mapping.dset_name!r}]"
            missing = DataError(
                f"{self.label} is a virtual dataset whose source {label} is missing or too small, and would "
                "read as fill values. Put the source back, or build the virtual dataset again."
            )
            if path is None:
                raise missing
            with reading(label), h5py.File(path, "r") as file:
                source = file.get(mapping.dset_name.replace("%%", "%"))
                if not isinstance(source, h5py.Dataset) or not _covers(source, mapping):
                    raise missing
                yield mapping, source, label

    def joined(self, address: Address, describe: Callable[..., Variable]) -> FileArray | None:
        """A reader of its own, if each source gives a run of whole rows and together they give all."""
        shape, parts = self.dataset.shape, {}
        for mapping, source, label in self._each():
            target, taken = _rows(mapping.vspace, shape), _rows(mapping.src_space, source.shape)
            if target is None or taken is None or native(source.dtype) != native(self.dataset.dtype):
                return None
            stacked = source.shape == shape[1:] and len(target) == 1 and len(taken) == len(source)
            if not stacked and (source.shape[1:] != shape[1:] or len(taken) != len(target)):
                return None
            array = describe(source, label, depth=self.depth + 1).along(0)
            parts[target] = Part(array, taken, stacked)
        runs = sorted(parts, key=lambda run: run.start)
        if not runs or [0, *(run.stop for run in runs)] != [*(run.start for run in runs), shape[0]]:
            return None
        return Stitched(address, self.label, [parts[run] for run in runs])

    def address(self, own: Address) -> Address:
        """The address for libhdf5 to read it by, with every file that it will open."""
        files, plugins = dict.fromkeys(own.files), False
        for _, source, label in self._each():
            address = address_of(source, label)
            if source.is_virtual:
                address = Sources(source, label, self.depth + 1).address(address)
            elif source.external:
                address = with_raw_files(address, source, label)
            files |= dict.fromkeys(address.files)
            plugins |= address.plugins
        if len(files) > MAX_LIBRARY_SOURCES:
            raise DataError(
                f"{self.label} is a virtual dataset of {len(files)} files. More than {MAX_LIBRARY_SOURCES} "
                "are read only where they join end to end along axis 0, with one type. Give them as shards."
            )
        return replace(own, files=tuple(files), plugins=plugins, prefix=self.prefix)


def with_raw_files(address: Address, dataset: Any, label: str) -> Address:
    """The address of a dataset with external storage, whose missing bytes libhdf5 would read as zeros."""
    own = address.files[0].path
    prefix = _prefix(own, [name for name, _, _ in dataset.external]) or os.path.dirname(own)
    files, left = [], dataset.nbytes
    for name, offset, size in dataset.external:
        files.append(StoredFile.at(os.path.join(prefix, name)))
        if left > 0 and files[-1].size < offset + min(size, left):
            raise DataError(f"{files[-1].path}, which holds the data of {label}, is truncated. Copy it again.")
        left -= size
    return replace(address, files=(*address.files, *files), prefix=prefix)


def _find(name: str, parent: str, prefix: str | None) -> str | None:
    """The file that libhdf5 would open, by its order of search."""
    relative = os.path.basename(name) if os.path.isabs(name) else name
    folders = [*os.environ.get("HDF5_VDS_PREFIX", "").split(":"), prefix, os.path.dirname(parent)]
    places = [os.path.join(folder, relative) for folder in folders if folder]
    if os.path.isabs(name):
        places.insert(0, name)
    return next(filter(os.path.isfile, places), None)


def _prefix(parent: str, names: Sequence[str]) -> str | None:
    """The working folder, where some source is found only from it. The server's own is another."""
    lost = [name for name in names if _find(name, parent, None) is None]
    return os.getcwd() if any(map(os.path.isfile, lost)) else None


def _covers(source: Any, mapping: Any) -> bool:
    if source.shape is None:
        return False
    if _unlimited(mapping.src_space) or mapping.src_space.get_select_type() == h5py.h5s.SEL_NONE:
        return True
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(source.size >= mapping.vspace.get_select_npoints())
    last = mapping.src_space.get_select_bounds()[1]
    return len(last) == source.ndim and all(end < size for end, size in zip(last, source.shape, strict=True))


def _unlimited(space: Any) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def _rows(space: Any, shape: tuple[int, ...]) -> range | None:
    """The run of whole rows that a selection is, if it is one."""
    if not shape or _unlimited(space) or space.get_select_type() == h5py.h5s.SEL_NONE:
        return None
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    first, last = space.get_select_bounds()
    rows = range(first[0], last[0] + 1)
    return rows if space.get_select_npoints() == len(rows) * math.prod(shape[1:]) else None
