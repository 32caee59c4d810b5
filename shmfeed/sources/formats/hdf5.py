"""HDF5: each dataset gets the fastest reader that understands how it is stored."""

import math
import os
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from shmfeed.errors import DataError, import_extra
from shmfeed.sources.array import Array
from shmfeed.sources.formats import chunked, virtual
from shmfeed.sources.formats.chunk_table import MAX_LISTED, table_of
from shmfeed.sources.formats.container import MAX_NESTING, Container, Variable, axis_order, native
from shmfeed.sources.formats.flat import Plain, flat_variable
from shmfeed.sources.formats.library import Address, ThroughH5py
from shmfeed.sources.stored import StoredFile


class Hdf5(Container):
    kind = "HDF5"

    def __init__(self, file: StoredFile, root: Any) -> None:
        super().__init__(file)
        self.root = root

    def names(self) -> list[str]:
        found: list[str] = []
        seen = set()

        def walk(group: Any, prefix: str) -> None:
            seen.add(group.id)
            for name in group:
                node = _member(group, name) if isinstance(name, str) else None
                if node is None or self.hidden(name, node):
                    continue
                if self.is_variable(node):
                    found.append(prefix + name)
                elif isinstance(node, h5py.Group) and node.id not in seen and prefix.count("/") < MAX_NESTING:
                    walk(node, f"{prefix}{name}/")

        walk(self.root, "")
        return found

    def hidden(self, name: str, node: Any) -> bool:
        return False

    def is_variable(self, node: Any) -> bool:
        return isinstance(node, h5py.Dataset)

    def get(self, name: str) -> Variable | None:
        node = _member(self.root, name) if name else None
        if node is None:
            link = self.root.get(name, getlink=True) if self.root.get(os.path.dirname(name) or "/") else None
            if isinstance(link, h5py.ExternalLink | h5py.SoftLink):
                target = getattr(link, "filename", "this file")
                raise DataError(
                    f"{self.label(name)} is a link to {link.path!r} in {target}, "
                    "which is missing or unreadable. Put that back, or choose another key."
                )
            return None
        return self.variable(node, self.label(name)) if self.is_variable(node) else None

    def variable(self, node: Any, label: str) -> Variable:
        return dataset_variable(node, label)


def _member(group: Any, name: str) -> Any:
    """None for a link that leads nowhere, or round in a circle."""
    try:
        return group.get(name)
    except RuntimeError:
        if isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise
        return None


def dataset_variable(dataset: Any, label: str, reverse: bool = False, depth: int = 0) -> Variable:
    """`reverse` shows the axes in the opposite order, as MATLAB does."""
    if dataset.shape is None:
        raise DataError(f"{label} has a null dataspace, so it has no rows. Choose another key.")
    dtype, plist = dataset.dtype, dataset.id.get_create_plist()
    stored_shape = dataset.shape + dtype.shape
    shape = stored_shape[::-1] if reverse else stored_shape
    filters = [plist.get_filter(index) for index in range(plist.get_nfilters())]

    def along(axis: int) -> Array:
        if _holds_references(dtype):
            raise DataError(f"{label} holds references to other objects, not values. Name those datasets.")
        address, order = address_of(dataset, label), axis_order(len(shape), axis, reverse)
        if dataset.is_virtual:
            sources = virtual.Sources(dataset, label, depth)
            joined = None if axis or reverse else sources.joined(address, dataset_variable)
            return joined or ThroughH5py(sources.address(address), label, dataset, order)
        if dataset.external:
            return ThroughH5py(virtual.with_raw_files(address, dataset, label), label, dataset, order)
        # libhdf5 converts any type that is not bit for bit NumPy's, such as a 12-bit integer.
        if not dtype.hasobject and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True):
            if plist.get_layout() == h5py.h5d.CONTIGUOUS and dataset.id.get_storage_size():
                plain = Plain(address.files[0], dataset.id.get_offset(), dataset.id.get_storage_size())
                return flat_variable(plain, label, 0, shape, _bare(dtype.base), reverse).along(axis)
            if dataset.chunks and _decodable(dataset, filters, address):
                codes, table = tuple(each[0] for each in filters), table_of(address, label, dataset)
                return chunked.Chunked(address, label, dataset, order, codes, _fill_value(dataset), table)
        return ThroughH5py(address, label, dataset, order)

    if dataset.chunks:
        names = [name.decode(errors="replace").split(";")[0] or f"filter {code}" for code, _, _, name in filters]
        layout = ", ".join([f"chunks {dataset.chunks[:: -1 if reverse else 1]}", *names])
    else:
        layout = {h5py.h5d.COMPACT: "compact", h5py.h5d.VIRTUAL: "virtual"}.get(plist.get_layout(), "contiguous")
    return Variable(label, shape, native(dtype.base), layout, along)


def address_of(dataset: Any, label: str) -> Address:
    """Behind an external link, the file and the name are the target's."""
    file = dataset.file
    # After a soft link to an external one, libhdf5 reports a name that means something else in that file.
    own_name = dataset.name if _member(file, dataset.name or "/") == dataset else file[dataset.ref].name
    address = Address((StoredFile.at(file.filename),), own_name)
    plist = dataset.id.get_create_plist()
    for code, _, _, name in map(plist.get_filter, range(plist.get_nfilters())):
        # Codes below 256 are libhdf5's own, and h5py brings LZF.
        if code >= 256 and code != h5py.h5z.FILTER_LZF:
            import_extra("hdf5plugin", "formats", f"The compression of {label}")
            address = replace(address, plugins=True)
        if not h5py.h5z.filter_avail(code):
            raise DataError(
                f"{label} needs the HDF5 filter {code} ({name.decode(errors='replace'):.60}), which "
                "neither h5py nor hdf5plugin has. Set HDF5_PLUGIN_PATH to its folder, or use gzip instead."
            )
    return address


def _decodable(dataset: Any, filters: list[Any], address: Address) -> bool:
    codes = tuple(each[0] for each in filters)
    if codes not in chunked.PIPELINES or dataset.dtype.shape or not dataset.size:
        return False
    if chunked.SHUFFLE in codes and filters[0][2] != (dataset.dtype.itemsize,):
        return False
    # A table has room for every chunk, which would be out of all proportion where few were written.
    count = math.prod(chunked.grid_of(dataset.shape, dataset.chunks))
    return count <= max(MAX_LISTED, address.files[0].size // 8)


def _fill_value(dataset: Any) -> Any:
    fill, plist = np.zeros((), dataset.dtype), dataset.id.get_create_plist()
    defined = plist.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    if defined and plist.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
        fill[...] = dataset.fillvalue
    return fill


def _bare(dtype: np.dtype[Any]) -> np.dtype[Any]:
    plain: np.dtype[Any] = np.lib.format.drop_metadata(dtype)  # type: ignore[attr-defined,unused-ignore]
    return plain


def _holds_references(dtype: np.dtype[Any]) -> bool:
    return h5py.check_ref_dtype(dtype.base) is not None
