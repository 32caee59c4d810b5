"""NetCDF 4: HDF5 in which some datasets only name a dimension, and attributes say how values are packed."""

from dataclasses import replace
from itertools import islice
from typing import Any

import h5py

from shmfeed.sources.formats import cf
from shmfeed.sources.formats.container import Variable
from shmfeed.sources.formats.converted import Converted
from shmfeed.sources.formats.hdf5 import Hdf5

# A variable gets this prefix where a dimension that is not its own has its name.
RENAMED = "_nc4_non_coord_"
# Older files have no mark on the root, so this many of its members are looked at.
MAX_PROBED = 16


def is_netcdf(root: Any) -> bool:
    if "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs:
        return True
    for name in islice(root, MAX_PROBED):
        if isinstance(root.get(name, getlink=True), h5py.HardLink):
            node = root[name]
            if "_Netcdf4Dimid" in node.attrs or "_Netcdf4Coordinates" in node.attrs or _is_dimension(node):
                return True
            if "DIMENSION_LIST" in node.attrs and ("_FillValue" in node.attrs or "Conventions" in root.attrs):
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
        if node.dtype.hasobject and h5py.check_string_dtype(node.dtype):
            return replace(
                stored,
                along=lambda axis: Converted([stored.along(axis)], cf.decode_strings, stored.dtype, "text"),
            )
        return cf.unpacked(stored, node.attrs)
