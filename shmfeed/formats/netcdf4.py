"""NetCDF 4: HDF5 in which some datasets only name a dimension, and attributes say how values are packed."""

import codecs
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import h5py
import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats import cf
from shmfeed.formats.array import AnyArray, FileArray
from shmfeed.formats.container import Variable, axis_order
from shmfeed.formats.derived import Converted, Padded
from shmfeed.formats.hdf5 import Hdf5

# A variable gets this prefix where a dimension that is not its own has its name.
RENAMED = "_nc4_non_coord_"
# Older files have no mark on the root, so this many of its members are looked at.
MAX_PROBED = 16


def is_netcdf(root: Any) -> bool:
    if "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs:
        return True
    # By name and with the low-level calls, as every shard of plain HDF5 pays for this.
    for name in islice(root.id, MAX_PROBED):
        if root.id.links.get_info(name).type == h5py.h5l.TYPE_HARD:
            has = partial(h5py.h5a.exists, root.id, obj_name=name)
            if has(b"_Netcdf4Dimid") or (has(b"NAME") and _is_dimension(root[name])):
                return True
            if has(b"DIMENSION_LIST") and (has(b"_FillValue") or "Conventions" in root.attrs):
                return True
    return False


def _is_dimension(node: Any) -> bool:
    name = node.attrs.get("NAME")
    return isinstance(name, bytes) and name.startswith(b"This is a netCDF dimension")


class Netcdf4(Hdf5):
    kind = "NetCDF 4"

    def is_variable(self, node: Any) -> bool:
        return isinstance(node, h5py.Dataset) and not _is_dimension(node)

    def names(self) -> list[str]:
        return [name.replace(RENAMED, "") for name in super().names()]

    def get(self, name: str) -> Variable | None:
        group, slash, last = name.rpartition("/")
        return super().get(group + slash + RENAMED + last) or super().get(name)

    def variable(self, node: Any, label: str) -> Variable:
        stored = super().variable(node, label)
        if (shape := self._full_shape(node)) != stored.shape:
            stored = _padded(stored, shape, _fill_value(node, stored.dtype) if _fill_shows(stored, node) else None)
        if node.dtype.hasobject and h5py.check_string_dtype(node.dtype):
            encoding = np.asarray(node.attrs.get("_Encoding", "utf-8"), str).item()
            decode = partial(cf.decode_strings, codecs.lookup(encoding).name)
            return replace(stored, along=lambda axis: Converted([stored.along(axis)], decode, stored.dtype, encoding))
        if node.dtype.hasobject and any(name in node.attrs for name in cf.SCALING):
            raise DataError(
                f"{label} has packed rows of variable length, which are not unpacked here. "
                "Read the file with shmfeed.files and netCDF4."
            )
        return cf.unpacked(stored, node.attrs)

    def _full_shape(self, node: Any) -> tuple[int, ...]:
        """An unlimited dimension is as long as its longest variable, and the others are stored shorter."""
        shape = list(node.shape)
        for axis, limit in enumerate(node.maxshape):
            if limit is not None:
                continue
            for name, other_axis, length in self._unlimited_axes:
                if length > shape[axis] and self.is_variable(other := self.root[name]):
                    dimension = _dimension_of(node, axis)
                    if dimension is not None and dimension == _dimension_of(other, other_axis):
                        shape[axis] = length
        return (*shape, *node.dtype.shape)

    @cached_property
    def _unlimited_axes(self) -> list[tuple[bytes, int, int]]:
        """The dataset, number and length of each in the file. With low-level calls, as every shard pays for this."""
        found = []

        def note(name: bytes, info: Any) -> None:
            if info.type == h5py.h5o.TYPE_DATASET:
                space = h5py.h5d.open(self.root.id, name).get_space()
                for axis, limit in enumerate(space.get_simple_extent_dims(maxdims=True) or ()):
                    if limit == h5py.h5s.UNLIMITED:
                        found.append((name, axis, space.shape[axis]))

        h5py.h5o.visit(self.root.id, note, info=True)
        return found


def _dimension_of(node: Any, axis: int) -> int | str | None:
    """The number of the dimension along an axis. Older files have no numbers, and there it is its name."""
    if "_Netcdf4Coordinates" in node.attrs:
        return int(node.attrs["_Netcdf4Coordinates"][axis])
    scales = [node] if node.is_scale and not axis else node.dims[axis].values()
    if not scales:
        return None
    return int(scales[0].attrs["_Netcdf4Dimid"]) if "_Netcdf4Dimid" in scales[0].attrs else str(scales[0].name)


def _padded(stored: Variable, shape: tuple[int, ...], fill: AnyArray | None) -> Variable:
    def along(axis: int) -> FileArray:
        return Padded(stored.along(axis), tuple(shape[each] for each in axis_order(len(shape), axis)), fill)

    return replace(stored, shape=shape, along=along)


def _fill_shows(stored: Variable, node: Any) -> bool:
    """Whether padding can be told from data. An integer that stays one would pass for a label."""
    if stored.dtype.kind not in "iu" or "_FillValue" in node.attrs:
        return True
    return stored.dtype.itemsize > 1 and cf.unpacked(stored, node.attrs).dtype.kind == "f"


def _fill_value(node: Any, dtype: np.dtype[Any]) -> AnyArray:
    fill = np.zeros((), dtype)
    if h5py.check_string_dtype(node.dtype) and dtype.hasobject:
        fill[()] = node.fillvalue
    elif dtype.hasobject:
        fill[()] = np.empty(0, h5py.check_vlen_dtype(node.dtype))
    elif node.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        fill[()] = node.fillvalue
    elif dtype.str[1:] in cf.DEFAULT_FILLS:
        fill[()] = cf.DEFAULT_FILLS[dtype.str[1:]]
    return fill
