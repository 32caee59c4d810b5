"""NetCDF's conventions for packed and missing values, which both of its formats follow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shmfeed.sources.array import AnyArray
from shmfeed.sources.formats.container import Variable
from shmfeed.sources.formats.converted import Converted

#: What the library leaves where nothing was written. Bytes have no such value.
DEFAULT_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


@dataclass(frozen=True)
class Unpacking:
    """Stored values to real ones, with NaN for those that are missing."""

    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    missing: tuple[Any, ...]
    lowest: Any
    highest: Any
    scale: Any
    offset: Any

    def __call__(self, raw: AnyArray) -> AnyArray:
        raw = raw.astype(self.stored, copy=False)
        values = raw.astype(self.dtype)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        for value in self.missing:
            values[raw == value] = np.nan
        if self.lowest is not None:
            values[raw < self.lowest] = np.nan
        if self.highest is not None:
            values[raw > self.highest] = np.nan
        return values


def unpacked(variable: Variable, attributes: Mapping[str, Any]) -> Variable:
    """Integers become floats only where an attribute scales them or marks some as missing."""
    own = variable.dtype
    if own.kind not in "iuf":
        return variable
    unsigned = own.kind == "i" and attributes.get("_Unsigned") in (b"true", b"True", "true", "True")
    stored = np.dtype(f"u{own.itemsize}") if unsigned else own

    def numbers(name: str) -> list[Any]:
        values = np.ravel(attributes.get(name, ()))
        if values.dtype.kind not in "iuf":
            return []
        return list(values.astype(values.dtype.newbyteorder("=")))

    def marks(name: str) -> list[Any]:
        """In the stored type, where they fit it: a double 1e20 stands for the nearest float."""
        with np.errstate(all="ignore"):
            return [
                value.astype(own).astype(stored) if own.kind == "f" or value.astype(own) == value else value
                for value in numbers(name)
            ]

    scale, offset = numbers("scale_factor")[:1], numbers("add_offset")[:1]
    missing, valid = marks("_FillValue") + marks("missing_value"), marks("valid_range")
    lowest, highest = (valid[:1], valid[1:]) if len(valid) == 2 else (marks("valid_min"), marks("valid_max"))
    dtype = stored
    if own.kind == "f" or scale or offset or missing or lowest or highest:
        dtype = np.result_type(stored, np.float32, *scale, *offset)
        if "_FillValue" not in attributes and not unsigned and own.str[1:] in DEFAULT_FILLS:
            missing.append(own.type(DEFAULT_FILLS[own.str[1:]]))
    missing = [value for value in dict.fromkeys(missing) if not np.isnan(value)]
    if dtype == own and not (scale or offset or missing or lowest or highest):
        return variable
    options = (each[0] if each else None for each in (lowest, highest, scale, offset))
    convert = Unpacking(stored, dtype, tuple(missing), *options)
    return replace(
        variable,
        dtype=dtype,
        along=lambda axis: Converted([variable.along(axis)], convert, dtype, "unpacked"),
    )


def decode_strings(rows: AnyArray) -> AnyArray:
    decoded: AnyArray = np.frompyfunc(lambda raw: raw.decode(errors="replace"), 1, 1)(rows)
    return decoded
