"""HDF5: each dataset gets the fastest reader that understands how it is stored."""

import math
import os
from collections.abc import Hashable
from functools import partial
from typing import Any

import h5py
import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats import chunked, virtual
from shmfeed.formats.array import AnyArray, FileArray, bare, native
from shmfeed.formats.audit import Audit, chunks_agree, rows_agree
from shmfeed.formats.boxes import Box, grid_of
from shmfeed.formats.chunk_table import MAX_LISTED, chunked_reader
from shmfeed.formats.container import MAX_NESTING, Container, Variable, axis_order
from shmfeed.formats.flat import flat_variable
from shmfeed.formats.library import Address, ThroughH5py, address_of, member
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import Plain


class Hdf5(Container):
    kind = "HDF5"

    def __init__(self, file: StoredFile, audit: Audit, root: Any) -> None:
        super().__init__(file, audit)
        self.root = root
        # libhdf5 shares a file among its openers, and one of them may hold values that are not on the disk yet.
        if root.mode != "r":
            for handle in h5py.h5f.get_obj_ids(root.id, h5py.h5f.OBJ_DATASET):
                handle.flush()
            root.flush()
            self.file = StoredFile.at(file.path)

    def names(self) -> list[str]:
        found: list[str] = []
        seen = set()

        def walk(group: Any, prefix: str) -> None:
            seen.add(group.id)
            for name in group:
                node = member(group, name) if isinstance(name, str) else None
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
        node = member(self.root, name) if name else None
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
        return dataset_variable(node, label, self.audit)


def dataset_variable(dataset: Any, label: str, audit: Audit, reverse: bool = False, depth: int = 0) -> Variable:
    """`reverse` shows the axes in the opposite order, as MATLAB does."""
    if dataset.shape is None:
        raise DataError(f"{label} has a null dataspace, so it has no rows. Choose another key.")
    dtype, plist = dataset.dtype, dataset.id.get_create_plist()
    stored_shape = dataset.shape + dtype.shape
    shape = stored_shape[::-1] if reverse else stored_shape
    filters = [plist.get_filter(index) for index in range(plist.get_nfilters())]

    def along(axis: int) -> FileArray:
        if _holds_references(dtype):
            raise DataError(f"{label} holds references to other objects, not values. Name those datasets.")
        address, order = address_of(dataset, label), axis_order(len(shape), axis, reverse)
        sources = virtual.Sources(dataset, label, depth) if dataset.is_virtual else None
        if dataset.external:
            return ThroughH5py(virtual.with_raw_files(address, dataset, label), label, dataset, order)
        if sources:
            fast = None if axis or reverse else sources.joined(address, partial(dataset_variable, audit=audit))
        else:
            fast = without_library(axis, address, order)
        if fast is not None:
            layout = _layout_of(dataset, plist, filters, order)
            if audit.trusts(layout, partial(_agrees, fast, dataset, order)):
                return fast
        return ThroughH5py(sources.address(address) if sources else address, label, dataset, order)

    def without_library(axis: int, address: Address, order: tuple[int, ...]) -> FileArray | None:
        # libhdf5 converts any type that is not bit for bit NumPy's, such as a 12-bit integer.
        if dtype.hasobject or dataset.id.get_type() != h5py.h5t.py_create(dtype, logical=True):
            return None
        if plist.get_layout() == h5py.h5d.CONTIGUOUS and dataset.id.get_storage_size():
            plain = Plain(address.files[0], dataset.id.get_offset(), dataset.id.get_storage_size())
            return flat_variable(plain, label, 0, shape, bare(dtype.base), reverse).along(axis)
        if dataset.chunks and _decodable(dataset, filters, address):
            return chunked_reader(address, label, dataset, order, tuple(each[0] for each in filters))
        return None

    if dataset.chunks:
        names = [name.decode(errors="replace").split(";")[0] or f"filter {code}" for code, _, _, name in filters]
        layout = ", ".join([f"chunks {dataset.chunks[:: -1 if reverse else 1]}", *names])
    else:
        layout = {h5py.h5d.COMPACT: "compact", h5py.h5d.VIRTUAL: "virtual"}.get(plist.get_layout(), "contiguous")
    return Variable(label, shape, native(dtype.base), layout, along)


def _layout_of(dataset: Any, plist: Any, filters: list[Any], order: tuple[int, ...]) -> Hashable:
    """What decides where values lie and how they are decoded, apart from sizes along the sample axis."""
    creation = h5py.h5i.get_file_id(dataset.id).get_create_plist()
    others = [axis for axis in order[1:] if axis < dataset.ndim]
    chunks, limits = dataset.chunks or dataset.shape, dataset.maxshape
    return (
        (creation.get_version(), creation.get_userblock()),
        (plist.get_layout(), plist.get_alloc_time(), plist.get_fill_time(), plist.fill_value_defined()),
        (dataset.dtype, order, tuple(each[0] for each in filters)),
        tuple((dataset.shape[axis], chunks[axis], limits[axis]) for axis in others),
        tuple(limit is None for limit in limits),
    )


def _agrees(array: FileArray, dataset: Any, order: tuple[int, ...]) -> bool:
    if isinstance(array, chunked.Chunked):
        # A table that waits for the server is compared when it is made.
        return not array.ready or chunks_agree(array, dataset.__getitem__)
    # A source that is not ready would have to be unpacked, or opened again beside libhdf5's own copy.
    if dataset.is_virtual and not array.ready:
        return True

    def read_box(box: Box) -> AnyArray:
        # The elements of HDF5's array types are further axes, which h5py cannot slice.
        values: AnyArray = dataset[box[: dataset.ndim]][..., *box[dataset.ndim :]]
        return values

    return rows_agree(array, order, read_box)


def _decodable(dataset: Any, filters: list[Any], address: Address) -> bool:
    codes = tuple(each[0] for each in filters)
    if codes not in chunked.PIPELINES or dataset.dtype.shape or not dataset.size:
        return False
    if chunked.SHUFFLE in codes and filters[0][2] != (dataset.dtype.itemsize,):
        return False
    # A table has room for every chunk, which would be out of all proportion where few were written.
    count = math.prod(grid_of(dataset.shape, dataset.chunks))
    return count <= max(MAX_LISTED, address.files[0].size // 8)


def _holds_references(dtype: np.dtype[Any]) -> bool:
    return h5py.check_ref_dtype(dtype.base) is not None
