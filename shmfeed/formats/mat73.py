"""MATLAB v7.3: HDF5 with the axes reversed, and each variable's class in an attribute."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import h5py
import numpy as np

from shmfeed.formats import matlab
from shmfeed.formats.array import AnyArray, FileArray, Indices
from shmfeed.formats.container import Variable, reading
from shmfeed.formats.flat import flat_variable
from shmfeed.formats.hdf5 import Hdf5, dataset_variable
from shmfeed.formats.library import LIBRARY_BYTES, Address, address_of
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import Plain


class Mat73(Hdf5):
    kind = "MATLAB v7.3"
    matlab = True

    def hidden(self, name: str, node: Any) -> bool:
        return name in ("#refs#", "#subsystem#")

    def is_variable(self, node: Any) -> bool:
        return isinstance(node, h5py.Dataset) or _class_of(node) not in ("struct", "")

    def get(self, name: str) -> Variable | None:
        return super().get(name.replace(".", "/"))

    def variable(self, node: Any, label: str) -> Variable:
        kind = _class_of(node)
        if "MATLAB_sparse" in node.attrs:
            dtype = matlab.CLASSES[kind]
            if "data" in node and node["data"].dtype.names:
                dtype = matlab.complex_type(dtype)
            shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
            load = partial(_triplets, address_of(node["jc"], label), dtype)
            return matlab.sparse_variable(self.file, label, shape, dtype, load)
        if not isinstance(node, h5py.Dataset) or kind not in (*matlab.CLASSES, "char", "cell", "struct", ""):
            matlab.unsupported(label, f"{kind} object")
        if _is_empty(node):
            dtype = matlab.CLASSES.get(kind, matlab.CLASSES["double"])
            return flat_variable(Plain(self.file, 0, 0), label, 0, _empty_shape(node), dtype)
        shape, address = node.shape[::-1], address_of(node, label)
        # The fields of a struct array are references too, with no class.
        if h5py.check_ref_dtype(node.dtype):
            return matlab.cell_variable(label, shape, partial(Cells, address, label, node.shape))
        if kind == "char":
            return matlab.text_variable(address.files[0], label, shape, partial(_codes, address))
        stored = dataset_variable(node, label, self.audit, reverse=True)
        return matlab.with_class([stored], matlab.CLASSES[kind]) if kind in matlab.CLASSES else stored


class Cells(FileArray):
    """A vector of references, each to the dataset that is one row."""

    decoded = True
    scratch_bytes = LIBRARY_BYTES

    def __init__(self, address: Address, label: str, stored_shape: tuple[int, ...]) -> None:
        self.address, self.path, self.label = address, address.files[0].path, label
        self.stored_shape, self.shape, self.dtype = stored_shape, (math.prod(stored_shape),), np.dtype(object)

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return self.address.files, self.address.name

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        references = self.address.dataset()
        file = references.file
        try:
            for index, row in enumerate(rows.tolist()):
                with reading(self.describe(row)):
                    node = file[references[np.unravel_index(row, self.stored_shape)]]
                    out[index] = _cell_value(node, f"Element {row} of {self.label}")
        finally:
            self.address.check()


def _class_of(node: Any) -> str:
    kind = node.attrs.get("MATLAB_class", "")
    return kind.decode(errors="replace") if isinstance(kind, bytes) else str(kind)


def _is_empty(node: Any) -> bool:
    return bool(node.attrs.get("MATLAB_empty", 0))


def _empty_shape(node: Any) -> tuple[int, ...]:
    """An empty array is stored as the list of its dimensions."""
    shape = tuple(map(int, node[:64].reshape(-1)))
    if math.prod(shape):
        raise ValueError(f"an empty array claims the shape {shape}")
    return shape


def _cell_value(node: Any, label: str) -> Any:
    kind = _class_of(node).replace("canonical empty", "double")
    if not isinstance(node, h5py.Dataset) or kind not in (*matlab.CLASSES, "char"):
        matlab.unsupported(label, "sparse matrix" if "MATLAB_sparse" in node.attrs else kind)
    values = np.empty(_empty_shape(node)) if _is_empty(node) else node[()].T
    if kind == "char":
        return matlab.text_in_cell(values)
    if values.dtype.names:
        return matlab.join_complex(matlab.complex_type(matlab.CLASSES[kind]), values)
    return values.astype(matlab.CLASSES[kind], copy=False)


def _codes(address: Address) -> AnyArray:
    codes: AnyArray = address.open()[()].T
    return codes


def _triplets(starts: Address, dtype: np.dtype[Any]) -> matlab.Triplets:
    group = starts.open().parent
    # A matrix of zeros has only its column starts.
    rows, values = (group[name][()] if name in group else np.empty(0) for name in ("ir", "data"))
    if values.dtype.names:
        values = matlab.join_complex(dtype, values)
    return matlab.from_columns(rows, group["jc"][()], values)
