"""Turns what user code returns into nests of arrays, and stacks, pads and joins them."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from shmfeed import casting, nest
from shmfeed.arena.layout import Sink, size_of
from shmfeed.errors import Unusable as Unusable
from shmfeed.formats.array import AnyArray
from shmfeed.plan import padding
from shmfeed.values import classes, tensors
from shmfeed.values.parts import ARRAYS
from shmfeed.values.sealed import Sealed

MAX_FIELDS = 4096
_NUMBERS = (int, float, complex, np.number, np.bool_)
_TEXT = (str, bytes, PurePath)
# The order in which each set of pandas labels was first seen.
_label_orders: dict[frozenset[Any], tuple[Any, ...]] = {}
MAX_LABEL_SETS = 64


class Batch(NamedTuple):
    structure: nest.Structure
    leaves: list[AnyArray]

    def value(self) -> Any:
        return Sealed(*self).open(ARRAYS)

    def rows(self) -> int | None:
        """None where a field is a scalar, so that the batch cannot be cut."""
        return len(self.leaves[0]) if all(leaf.ndim for leaf in self.leaves) else None

    def size(self) -> int:
        return size_of((leaf.shape, leaf.dtype) for leaf in self.leaves)

    def copy(self) -> "Batch":
        return Batch(self.structure, [leaf.copy() for leaf in self.leaves])

    def take(self, rows: Any) -> "Batch":
        return Batch(self.structure, [leaf[rows] for leaf in self.leaves])

    def digest(self, previous: int = 0) -> int:
        """A hash of the shapes and of up to 4,096 evenly spaced values of each field."""
        state = xxh3_64(seed=previous)
        for leaf in self.leaves:
            values = leaf if leaf.size <= 4096 else leaf.flat[:: leaf.size // 4096 | 1]
            state.update(repr(values.tolist()).encode() if leaf.dtype == object else values.tobytes())
            state.update(b"%d" % leaf.size)
        return state.intdigest()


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
                _named(structure, index, _require_same_order, leaf.axes[-1])
            pads = pads or _pads(pad, structure, len(leaves))
            leaves[index] = _named(structure, index, _to_array, leaf, pads[index])
    return Batch(structure, leaves)


def _pads(pad: Any, structure: nest.Structure, fields: int) -> list[Any]:
    return [pad] * fields if pad is None or type(pad) is int else padding.for_each_field(pad, structure)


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
    if all(isinstance(cell, _NUMBERS) for cell in cells):
        return False
    return not all(isinstance(cell, list | np.ndarray) and len(cell) == len(cells[0]) for cell in cells)


def _depth(value: Any, limit: int = nest.MAX_DEPTH) -> tuple[int, type] | None:
    """How deep a list of only numbers, or of only text, is nested. None for anything else."""
    if isinstance(value, _NUMBERS):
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


def _named(structure: nest.Structure, index: int, function: Any, *arguments: Any) -> AnyArray:
    try:
        return function(*arguments)  # type: ignore[no-any-return]
    except Unusable as error:
        path = nest.paths(structure)[index]
        raise Unusable(f"{f'field {path}' if path else 'it'} {error}") from None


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


def _common_type(parts: Sequence[AnyArray]) -> np.dtype[Any]:
    """A type in which every part keeps its values."""
    # An empty list has no type of its own.
    dtypes = {part.dtype for part in parts if part.size} or {parts[0].dtype}
    if len(dtypes) == 1:
        return dtypes.pop()
    if len({dtype.kind in "OSU" for dtype in dtypes}) > 1:
        others = [part for part in parts if part.dtype.kind in "OSU" and part.size]
        # pandas marks missing text as NaN.
        if all(part.ndim == 1 and (part.dtype.kind in "OSU" or _is_all_nan(part)) for part in parts):
            return np.dtype(object)
        if all(item is None or isinstance(item, _NUMBERS) for part in others for item in part.flat):
            if all(part.ndim == 1 and part.dtype.kind in "Obiuf" for part in parts):
                return np.dtype(object)
            raise Unusable("is None in one sample and an array in another. Return an array always, or use collate=")
        raise Unusable("is text in one sample and numbers in another. Give it one type")
    listed = " and ".join(sorted(map(str, dtypes)))
    try:
        choices = [np.result_type(*dtypes)]
    except TypeError:
        raise Unusable(f"has the types {listed} in different samples. Give it one type") from None
    if choices[0].kind == "f" and all(dtype.kind in "biu" for dtype in dtypes):
        # NumPy would join int64 and uint64 as float64.
        choices = [np.dtype(np.int64), np.dtype(np.uint64)]
    for dtype in choices:
        altered = [number for part in parts if (number := casting.first_altered(part, dtype)) is not None]
        if not altered:
            return dtype
    raise Unusable(
        f"mixes {listed}, and {altered[0]} would change as {dtype}. Give it one type, or return such numbers as a "
        "field of their own"
    )


def _is_all_nan(array: AnyArray) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).all())


def stack(rows: Sequence[AnyArray], pad: Any) -> AnyArray:
    return concatenate([row[None] for row in rows], pad)


def concatenate(parts: Sequence[AnyArray], pad: Any) -> AnyArray:
    dtype, axes = _common_type(parts), max(part.ndim for part in parts)
    # An image with no boxes has them as [], where others have (n, 4).
    parts = [part.reshape(len(part), *[0] * (axes - 1)) if part.shape[1:] == (0,) else part for part in parts]
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) == 1:
        return np.concatenate(parts, dtype=dtype, casting="unsafe")
    one, other = sorted(shapes, key=lambda shape: (len(shape), shape))[:: len(shapes) - 1]
    if pad is None or pad is padding.NO_ENTRY or len(one) != len(other):
        remedy = "Set pad=VALUE to pad them" if pad is None else "Give pad an entry for this field"
        remedy = remedy if len(one) == len(other) else "Give them the same number of axes"
        raise Unusable(
            f"is ragged: samples have the shapes {one} and {other}. {remedy}, resize them, or keep them apart "
            "with collate=list"
        )
    if dtype.kind in "SU" and isinstance(pad, str | bytes):
        # Or a pad that is longer than every word would be cut short.
        dtype = np.result_type(dtype, np.array(pad))
    out = np.full((sum(map(len, parts)), *map(max, zip(*shapes, strict=True))), _filler(pad, dtype), dtype)
    start = 0
    for part in parts:
        out[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return out


def _filler(pad: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "OSU":
        return pad if isinstance(pad, str | bytes) else ""
    with np.errstate(invalid="ignore"):
        if isinstance(pad, str | bytes) or (dtype.kind in "biu" and np.array(pad).astype(dtype) != pad):
            raise Unusable(f"is {dtype}, which cannot hold pad={pad!r}. Change its type, or the value")
    return pad


def conform(expected: nest.Structure, structure: nest.Structure, leaves: list[Any]) -> list[Any]:
    """The leaves in the order of `expected`, whose dicts may list the same keys in another."""
    if structure != expected:
        raise Unusable(
            f"its structure changed from {nest.sketch(expected)} to {nest.sketch(structure)}. "
            "Return the same tuples and keys every time, or keep the samples apart with collate=list"
        )
    if nest.same_order(structure, expected):
        return leaves
    by_path = dict(zip(nest.paths(structure), leaves, strict=True))
    return [by_path[path] for path in nest.paths(expected)]


def join(parts: Sequence[Batch], pad: Any) -> Batch:
    if len(parts) == 1:
        return parts[0]
    structure = parts[0].structure
    fields = zip(*(conform(structure, *part) for part in parts), strict=True)
    padded = enumerate(zip(fields, _pads(pad, structure, len(parts[0].leaves)), strict=True))
    return Batch(structure, [_named(structure, index, concatenate, *field) for index, field in padded])


class Stack:
    """Collects samples into a batch. Each is copied at once, since user code may reuse its buffer."""

    def __init__(self, size: int, pad: Any, sink: Sink | None = None) -> None:
        """With a `sink`, samples go straight to where the batch will lie, as long as they are like the first."""
        self._size, self._pad, self._sink = size, pad, sink
        self._structure: nest.Structure = None
        # One array for each field while its samples agree in shape and type, and a list once they do not.
        self._fields: list[Any] = []
        self._has_dicts = False
        self.count = 0
        #: The axes along which samples differed, by the path of their field.
        self.ragged: dict[str, list[int]] = {}

    def add(self, structure: nest.Structure, leaves: list[Any]) -> None:
        count, fields = self.count, self._fields
        if not count:
            self._structure, self._has_dicts = structure, nest.has_dicts(structure)
            specs = [((self._size, *leaf.shape), leaf.dtype) for leaf in leaves]
            in_place = self._sink.offer(structure, specs) if self._sink else None
            fields += in_place or [np.empty(*spec) for spec in specs]
        elif self._has_dicts or structure != self._structure:
            leaves = conform(self._structure, structure, leaves)
        for index, leaf in enumerate(leaves):
            field = fields[index]
            if type(field) is list:
                field.append(leaf.copy())
            elif leaf.dtype == field.dtype and leaf.shape == field.shape[1:]:
                field[count, ...] = leaf
            else:
                fields[index] = [*(field[row, ...] for row in range(count)), leaf.copy()]
        self.count += 1

    def batch(self) -> Batch:
        leaves = []
        for index, field in enumerate(self._fields):
            if type(field) is list:
                sizes = enumerate(zip(*(row.shape for row in field), strict=False), 1)
                self.ragged[nest.paths(self._structure)[index]] = [axis for axis, seen in sizes if len(set(seen)) > 1]
                pad = _pads(self._pad, self._structure, len(self._fields))[index]
                field = _named(self._structure, index, stack, field, pad)
            leaves.append(field if len(field) == self.count else field[: self.count])
        return Batch(self._structure, leaves)
