"""Stacks, pads and joins nests of arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from shmfeed import casting, nest
from shmfeed.arena.layout import Sink, size_of
from shmfeed.errors import Unusable
from shmfeed.formats.array import AnyArray
from shmfeed.plan import padding
from shmfeed.values.parts import ARRAYS
from shmfeed.values.sealed import Sealed

NUMBERS = (int, float, complex, np.number, np.bool_)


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


def pads_of(pad: Any, structure: nest.Structure, fields: int) -> list[Any]:
    return [pad] * fields if pad is None or type(pad) is int else padding.for_each_field(pad, structure)


def for_field(structure: nest.Structure, index: int, function: Any, *arguments: Any) -> AnyArray:
    """The function's result. An error gets the path of that field."""
    try:
        return function(*arguments)  # type: ignore[no-any-return]
    except Unusable as error:
        path = nest.paths(structure)[index]
        raise Unusable(f"{f'field {path}' if path else 'it'} {error}") from None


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
        if all(item is None or isinstance(item, NUMBERS) for part in others for item in part.flat):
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
    padded = enumerate(zip(fields, pads_of(pad, structure, len(parts[0].leaves)), strict=True))
    return Batch(structure, [for_field(structure, index, concatenate, *field) for index, field in padded])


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
                pad = pads_of(self._pad, self._structure, len(self._fields))[index]
                field = for_field(self._structure, index, stack, field, pad)
            leaves.append(field if len(field) == self.count else field[: self.count])
        return Batch(self._structure, leaves)
