"""NetCDF's conventions for packed and missing values, which both of its formats follow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shmfeed import casting
from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray
from shmfeed.formats.container import Variable
from shmfeed.formats.derived import Converted

SCALING = ("scale_factor", "add_offset")
RANGE = ("valid_range", "valid_min", "valid_max")
MARKS = ("_FillValue", "missing_value", *RANGE)
#: What the library leaves where nothing was written. In bytes it does not mean that a value is missing.
DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
# Nobody packs into 16 bits or more to use fewer codes than this.
FEW_CODES = 1000


@dataclass(frozen=True)
class Unpacking:
    """Stored values to real ones, with NaN for those that are missing."""

    label: str
    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    missing: tuple[Any, ...]
    lowest: Any
    highest: Any
    scale: Any
    offset: Any
    #: Where the range may as well be in unpacked units, the lowest and highest stored value that it then allows.
    other_range: tuple[float, float] | None = None

    def __call__(self, raw: AnyArray) -> AnyArray:
        raw = raw.astype(self.stored, copy=False)
        values = self.scaled(raw)
        for value in self.missing:
            values[raw == value] = np.nan
        if self.other_range is not None:
            self._refuse_disputed(raw[~np.isnan(values)], *self.other_range)
        if self.lowest is not None:
            values[raw < self.lowest] = np.nan
        if self.highest is not None:
            values[raw > self.highest] = np.nan
        if self.stored.kind in "iu" and self.stored.itemsize == 8 and self.scale is None and self.offset is None:
            self._refuse_rounded(raw, values)
        return values

    def scaled(self, raw: AnyArray) -> AnyArray:
        if self.scale is None:
            values = raw.astype(self.dtype)
        else:
            # The product is rounded to its own type before a wider offset is added, as in netCDF4.
            values = raw.astype(np.result_type(self.stored, np.float32, self.scale))
            values *= self.scale
            values = values.astype(self.dtype, copy=False)
        if self.offset is not None:
            values += self.offset
        return values

    def _refuse_disputed(self, raw: AnyArray, first: float, last: float) -> None:
        codes = np.iinfo(self.stored)
        lowest = codes.min if self.lowest is None else self.lowest
        highest = codes.max if self.highest is None else self.highest
        disputed = raw[((raw >= lowest) & (raw <= highest)) != ((raw >= first) & (raw <= last))]
        if len(disputed):
            raise DataError(
                f"The valid range of {self.label} may be in stored or in unpacked units, which decides whether the "
                f"stored value {disputed[0]} is missing. Write the range in stored units and the variable's own "
                "type, or read the file with shmfeed.files and a loader of your own."
            )

    def _refuse_rounded(self, raw: AnyArray, values: AnyArray) -> None:
        if casting.first_altered(raw[~np.isnan(values)], values.dtype) is not None:
            raise DataError(
                f"{self.label} marks values as missing, so it is read as float64, which would round its large "
                "integers. Write it without _FillValue, missing_value and a valid range, or use shmfeed.files."
            )


def unpacked(variable: Variable, attributes: Mapping[str, Any]) -> Variable:
    """Integers become floats only where an attribute scales them or marks some as missing."""
    own = variable.dtype
    if own.kind not in "iuf":
        return variable
    unsigned = own.kind == "i" and attributes.get("_Unsigned") in (b"true", b"True", "true", "True")
    stored = np.dtype(f"u{own.itemsize}") if unsigned else own
    numbers = {name: _numbers(attributes.get(name, ())) for name in MARKS}
    if len(numbers["valid_range"]) != 2:
        numbers["valid_range"] = np.empty(0)

    def marks(name: str) -> list[Any]:
        """Like netCDF4, this passes over an attribute unless the variable's type holds all of it exactly."""
        with np.errstate(all="ignore"):
            cast = numbers[name].astype(own)
        # netCDF4 warns of a double 1e20 on float32. It can mean one thing only, and must not pass for a measurement.
        is_rounded_mark = name not in RANGE and own.kind == "f"
        holds = is_rounded_mark or np.array_equal(cast, numbers[name], equal_nan=True)
        return list(cast.astype(stored)) if holds else []

    scale, offset = (_factor(variable.label, name, attributes.get(name, ())) for name in SCALING)
    factors = [factor for factor in (scale, offset) if factor is not None]
    lowest, highest = marks("valid_range") or [next(iter(marks(name)), None) for name in ("valid_min", "valid_max")]
    missing = marks("_FillValue") + marks("missing_value")
    dtype = stored
    if own.kind == "f" or factors or any(numbers[name].size for name in MARKS):
        dtype = np.result_type(stored, np.float32, *factors)
        if not marks("_FillValue") and own.itemsize > 1 and own.str[1:] in DEFAULT_FILLS:
            missing.append(own.type(DEFAULT_FILLS[own.str[1:]]).astype(stored))
    missing = [value for value in dict.fromkeys(missing) if not np.isnan(value)]
    bounds = [bound for bound in (lowest, highest) if bound is not None]
    if dtype == own and not (factors or missing or bounds):
        return variable
    unpacking = Unpacking(variable.label, stored, dtype, tuple(missing), lowest, highest, scale, offset)
    in_force = RANGE[:1] if marks("valid_range") else RANGE[1:]
    float_range = any(marks(name) and numbers[name].dtype.kind == "f" for name in in_force)
    if own.kind != "f" and factors and float_range:
        unpacking = _with_units_settled(unpacking)
    return replace(
        variable, dtype=dtype, along=lambda axis: Converted([variable.along(axis)], unpacking, dtype, repr(unpacking))
    )


def _numbers(attribute: Any) -> AnyArray:
    values = np.ravel(attribute)
    return values.astype(values.dtype.newbyteorder("=")) if values.dtype.kind in "iuf" else np.empty(0)


def _factor(label: str, name: str, attribute: Any) -> Any:
    """The one number in a scale_factor or add_offset, or None if it has none."""
    numbers = _numbers(attribute)
    text = "".join(str(each) for each in np.ravel(attribute).tolist() if isinstance(each, str | bytes))
    if len(numbers) > 1 or any(map(str.isdigit, text)):
        raise DataError(
            f"{label} has the {name} {attribute!r:.60}, which is not one number, so its values cannot be "
            "unpacked. Correct the attribute, or read the file with shmfeed.files and a loader of your own."
        )
    return numbers[0] if len(numbers) else None


def _with_units_settled(unpacking: Unpacking) -> Unpacking:
    """Decide the units of a floating-point range on packed integers, from the attributes, so that shards agree.

    The conventions want stored units, but archives give 150.0 to 350.0 for packed kelvins, which would leave
    next to nothing.
    """
    scale, offset = float(unpacking.scale or 1), float(unpacking.offset or 0)
    lowest = -np.inf if unpacking.lowest is None else float(unpacking.lowest)
    highest = np.inf if unpacking.highest is None else float(unpacking.highest)
    # The codes that the range allows if it is in unpacked units, and how many of those the type has.
    first, last = sorted(float(np.rint((bound - offset) / scale)) for bound in (lowest, highest))
    codes = np.iinfo(unpacking.stored)
    held = min(last, codes.max) - max(first, codes.min)
    if unpacking.lowest is None or unpacking.highest is None:
        is_small = codes.bits > 8 and min(abs(lowest), abs(highest)) < FEW_CODES
        plausible = is_small or codes.min < first < codes.max or codes.min < last < codes.max
    elif codes.bits > 8 and 0 < highest - lowest < FEW_CODES:
        # A generous range may overhang a packing that was fitted to the data.
        plausible = held >= 2 / 3 * min(last - first, codes.max - codes.min)
        # Few codes are enough for a fraction that is stored as a percentage.
        is_fraction = np.allclose([lowest * scale + offset, highest * scale + offset], [0, 1])
        if plausible and held > 5 * (highest - lowest) and not is_fraction:
            return replace(unpacking, lowest=first, highest=last)
    else:
        plausible = held >= 0.99 * (last - first)
    return replace(unpacking, other_range=(first, last)) if plausible else unpacking


def decode_strings(encoding: str, rows: AnyArray) -> AnyArray:
    decoded: AnyArray = np.frompyfunc(lambda raw: raw.decode(encoding, "replace"), 1, 1)(rows)
    return decoded
