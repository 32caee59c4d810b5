"""NetCDF 4: HDF5 in which some datasets only name a dimension, and attributes say how values are packed."""

from dataclasses import replace
from functools import partial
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
        if node.dtype.hasobject and h5py.check_string_dtype(node.dtype):
            return replace(
                stored,
                along=lambda axis: Converted([stored.along(axis)], cf.decode_strings, stored.dtype, "text"),
            )
        return cf.unpacked(stored, node.attrs)
