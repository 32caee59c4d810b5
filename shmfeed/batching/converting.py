"""Turns what user code returns into a nest of arrays, with every value as it was."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from shmfeed import casting, nest
from shmfeed.batching.collate import NUMBERS, Batch, for_field, pads_of, stack
from shmfeed.errors import Unusable
from shmfeed.formats.array import AnyArray
from shmfeed.values import classes, tensors

MAX_FIELDS = 4096
_TEXT = (str, bytes, PurePath)
# The order in which each set of pandas labels was first seen.
_label_orders: dict[frozenset[Any], tuple[Any, ...]] = {}
MAX_LABEL_SETS = 64


def to_arrays(value: Any, pad: Any, *, is_batch: bool = False) -> Batch:
    """A sample or a batch, as plain arrays."""
    leaves: list[Any] = []
    if value is None:
        raise Unusable("it is None, which cannot be shared. Is a return statement missing?")
    structure = _split(value, leaves, 0, is_batch)
    if not 0 < len(leaves) <= MAX_FIELDS:
        raise Unusable(f"it has {len(leaves)} fields. Return from 1 to {MAX_FIELDS} arrays")
    pads = None
    for index, leaf in enumerate(leaves):
        if type(leaf) is float or (type(leaf) is int and abs(leaf) < 1 << 63):
            leaves[index] = np.asarray(leaf)
        elif type(leaf) is not np.ndarray or leaf.dtype.kind in "OVT" or not leaf.dtype.isnative:
            # A Series in a batch is labelled by its rows, which may come in any order.
            if hasattr(leaf, "iloc") and (leaf.ndim == 2 or (not is_batch and leaf.index.dtype.kind == "O")):
                for_field(structure, index, _require_same_order, leaf.axes[-1])
            pads = pads or pads_of(pad, structure, len(leaves))
            leaves[index] = for_field(structure, index, _to_array, leaf, pads[index])
    return Batch(structure, leaves)


def to_batch(value: Any, pad: Any) -> Batch:
    structure, leaves = batch = to_arrays(value, pad, is_batch=True)
    if len({len(leaf) for leaf in leaves if leaf.ndim}) > 1:
        shapes = ", ".join(f"{path} is {leaf.shape}" for path, leaf in zip(nest.paths(structure), leaves, strict=True))
        raise Unusable(
            f"its fields have different row counts: {shapes:.400}. Give each the same first axis. "
            "A list of arrays counts as several fields, so np.stack one that holds the rows of a field. "
            "A batch of any other form can be made by Pipeline(samples, batch_size, collate=fn)"
        )
    return batch


def _split(value: Any, leaves: list[Any], depth: int, is_batch: bool) -> nest.Structure:
    """As `nest.flatten`, but a list of plain values is one leaf, any Mapping is a dict, and classes are noted."""
    kind = type(value)
    if depth > nest.MAX_DEPTH:
        raise Unusable(f"it is nested more than {nest.MAX_DEPTH} deep. Flatten it")
    if kind is np.ndarray:
        # What np.load returns for a saved list, such as [images, labels], or for a saved dict.
        if not depth and value.dtype == object and value.ndim < 2 and value.size and not _is_cell(value.flat[0]):
            return _split(tuple(value) if value.ndim else value.item(), leaves, 1, is_batch)
    elif isinstance(value, tuple) or (isinstance(value, list) and _depth(value) is None):
        children = [_split(child, leaves, depth + 1, is_batch) for child in value]
        return nest.Named(children, classes.name_of(kind)) if hasattr(kind, "_fields") else children
    elif value is None and is_batch:
        return nest.Nothing()
    elif kind is not int and kind is not float and (fields := _named_fields(value, is_batch)) is not None:
        named = {key: _split(child, leaves, depth + 1, is_batch) for key, child in fields.items()}
        is_own_class = is_dataclass(kind) and not isinstance(value, Mapping)
        return nest.Attributes(named, classes.name_of(kind)) if is_own_class else named
    leaves.append(value)
    return None


def _is_cell(value: Any) -> bool:
    return value is None or np.isscalar(value) or isinstance(value, PurePath)


def _named_fields(value: Any, is_batch: bool) -> dict[Any, Any] | None:
    """Those of a mapping, a dataclass, or a pandas row that no one array can hold."""
    kind = type(value)
    if hasattr(kind, "__dataclass_fields__") and not isinstance(value, Mapping):
        return classes.attributes_of(value)
    if not isinstance(value, Mapping) and (is_batch or not hasattr(kind, "iloc") or not _has_unlike_cells(value)):
        return None
    fields = {key.item() if isinstance(key, np.str_) else key: child for key, child in value.items()}
    if len(fields) < len(value) or not all(isinstance(key, str | int) for key in fields):
        raise Unusable(f"its dict has the keys {list(value.keys())!r:.200}. Use strings, each once")
    return fields


def _has_unlike_cells(row: Any) -> bool:
    if row.ndim > 1 or row.dtype != object or row.index.dtype.kind != "O":
        return False
    cells = row.tolist()
    if all(isinstance(cell, _TEXT) for cell in cells):
        return False
    if all(isinstance(cell, NUMBERS) for cell in cells):
        return False
    return not all(isinstance(cell, list | np.ndarray) and len(cell) == len(cells[0]) for cell in cells)


def _depth(value: Any, limit: int = nest.MAX_DEPTH) -> tuple[int, type] | None:
    """How deep a list of only numbers, or of only text, is nested. None for anything else."""
    if isinstance(value, NUMBERS):
        return 0, float
    if isinstance(value, _TEXT):
        return 0, str
    if not isinstance(value, list) or not limit:
        return None
    if set(map(type, value)) <= {int, float}:
        return 1, float
    depths = {_depth(child, limit - 1) for child in value if not (isinstance(child, list) and not child)}
    inner = depths.pop() if len(depths) == 1 else None if depths else (1, float)
    return inner and (inner[0] + 1, inner[1])


def _to_array(value: Any, pad: Any) -> AnyArray:
    if isinstance(value, Enum):
        # NumPy would take the start of its name.
        return _to_array(value.value, pad)
    if isinstance(value, bytes) or (isinstance(value, str) and value.endswith("\0")):
        # NumPy's own types would drop trailing zeros.
        return np.array(value, object)
    if value is None or isinstance(value, PurePath) or type(value).__name__ == "NAType":
        return np.array(value if isinstance(value, PurePath) else None, object)
    if hasattr(value, "to_datetime64"):
        return np.asarray(value.to_datetime64())
    if isinstance(value, list):
        return _list_to_array(value, pad)
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise Unusable(f"holds a whole number of {value.bit_length()} bits, which no array can. Return it as text")
    if hasattr(value, "filled") and np.ma.is_masked(value):
        raise Unusable("is a masked array, whose mask cannot be shared. Return its filled(VALUE)")
    try:
        if tensors.is_tensor(value):
            return tensors.to_array(value)
        if hasattr(value, "toarray"):
            value = value.toarray()
        array: AnyArray = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Unusable(f"is a {type(value).__name__} that NumPy cannot take ({error}). Return an array") from None
    if not isinstance(value, np.ndarray | np.generic) and _may_be_rounded(array):
        _refuse_rounded(value)
    if array.dtype.kind == "T":
        array = array.astype(object)
    if not array.dtype.hasobject:
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if all(type(item) in (str, bytes) or item is None or isinstance(item, PurePath) for item in array.flat):
        return array
    if array.dtype != object or not array.ndim:
        raise Unusable(
            f"is a {type(value).__name__}, which cannot be shared as an array. Return arrays, numbers or text, in "
            "tuples and dicts, or batch the samples yourself with collate="
        )
    return _to_array(list(array), pad)


def _list_to_array(values: list[Any], pad: Any) -> AnyArray:
    kinds = set(map(type, values))
    if kinds == {str} and not any(text.endswith("\0") for text in values):
        return np.array(values)
    if kinds <= {int, float, bool}:
        array = np.array(values)
        if array.dtype != object and not (int in kinds and _may_be_rounded(array)):
            return array
    return stack([_to_array(child, pad) for child in values], pad)


def _may_be_rounded(array: AnyArray) -> bool:
    return array.dtype == np.float64 and bool((np.abs(array) >= casting.EXACT_IN_FLOAT).any())


def _refuse_rounded(value: Any) -> None:
    """pandas and Arrow make floats of whole numbers that stand beside floats or missing values."""
    if hasattr(value, "to_pylist"):
        cells = nest.flatten(value.to_pylist())[1]
    else:
        cells = np.asarray(value.astype(object) if hasattr(value, "iloc") else value, object).ravel().tolist()
    for cell in cells:
        if isinstance(cell, int | np.integer) and float(cell) != int(cell):
            raise Unusable(
                f"becomes float64 in NumPy, where {cell} would change. Return such numbers as a field of their own, "
                "with no missing values"
            )


def _require_same_order(labels: Any) -> None:
    """An array has no labels, so the same ones in another order would swap its columns."""
    order = tuple(labels)
    if len(_label_orders) < MAX_LABEL_SETS:
        _label_orders.setdefault(frozenset(order), order)
    if (first := _label_orders.get(frozenset(order), order)) != order and len(first) == len(order):
        raise Unusable(
            f"has the labels {list(order)!r:.200}, which came before as {list(first)!r:.200}. Choose one order, as in "
            "frame[names], or return its to_numpy() if the order is meant to change"
        )
