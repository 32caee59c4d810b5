"""How batches lie in a region.

A layout is a list of runs. A run is consecutive batches with the same structure, shapes and types, so each of
its fields is one strided array, and a reader takes thousands of small batches at the cost of a slice each.
"""

import ast
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from ctypes import addressof, c_char
from functools import cached_property, lru_cache
from importlib import import_module
from itertools import chain, repeat
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from shmfeed import nest
from shmfeed.arena.space import ALIGNMENT, aligned
from shmfeed.errors import ServerError
from shmfeed.values import extensions
from shmfeed.values.sealed import Sealed

AnyArray: TypeAlias = NDArray[Any]
Spec: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]
# Text, bytes, paths and None, held as Python objects, are stored as one msgpack list.
OBJECTS = "|O"
# Small batches share a copy up to this size. Copies have no bound, so they are kept in smaller pieces than leases.
COPIED_SLAB = 32 << 10
# A small field is minor where another is this many times larger.
MINOR_FIELD = 16


class Field(msgspec.Struct, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    offset: int
    #: The bytes from one batch's field to the next's. For objects, their encoded size.
    step: int

    @property
    def nbytes(self) -> int:
        """Of one batch."""
        return self.step if self.dtype == OBJECTS else math.prod(self.shape) * _dtype(self.dtype).itemsize


class Run(msgspec.Struct, array_like=True, dict=True):
    count: int
    structure: Any
    #: Empty for batches that failed whole and were skipped.
    fields: list[Field]

    def is_minor(self, field: Field) -> bool:
        """Whether it is so small that keeping it should not keep the rest, as with labels beside their images."""
        size = self._sizes[self._kind(field)]
        return size <= COPIED_SLAB and size * MINOR_FIELD <= self._largest

    def _kind(self, field: Field) -> Hashable:
        """The like arrays of a packed batch, such as those of one list, count as one field."""
        return (field.dtype, len(field.shape)) if self.structure == nest.PACKED else id(field)

    @cached_property
    def _sizes(self) -> dict[Hashable, int]:
        sizes: dict[Hashable, int] = defaultdict(int)
        for field in self.fields:
            sizes[self._kind(field)] += field.nbytes
        return sizes

    @cached_property
    def _largest(self) -> int:
        return max(self._sizes.values())


#: Each run of a region, with its batches' arrays for each field.
Contents: TypeAlias = list[tuple[Run, list[Iterable[AnyArray]]]]
#: Gives a field of a run as slabs: arrays whose first axis goes through consecutive batches.
Slabs: TypeAlias = Callable[[Run, Field], list[AnyArray]]

_decode = msgspec.msgpack.Decoder(list[Run], ext_hook=extensions.revive).decode


@lru_cache(256)
def _name(dtype: np.dtype[Any]) -> str:
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    return repr(np.lib.format.dtype_to_descr(dtype)) if dtype.names else dtype.str


@lru_cache(256)
def _dtype(name: str) -> np.dtype[Any]:
    if name.startswith("ml_dtypes."):
        import_module("ml_dtypes")
    described: Any = ast.literal_eval(name) if name.startswith("[") else name.removeprefix("ml_dtypes.")
    dtype = np.lib.format.descr_to_dtype(described)
    if dtype.hasobject:
        raise ValueError("pointers cannot be shared")
    return dtype


@lru_cache(256)
def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _view(buffer: Any, field: Field, count: int) -> AnyArray:
    dtype = _dtype(field.dtype)
    strides = (field.step, *_strides(field.shape, dtype.itemsize))
    return np.ndarray((count, *field.shape), dtype, buffer, field.offset, strides)


def slabs(region: Any, field: Field, count: int, size: int) -> list[AnyArray]:
    """Views of a field, each of one batch, or of as many as lie within `size` bytes."""
    each = max(size // max(field.step, 1), 1)
    whole = _view(region, field, count)
    if count <= each:
        return [whole]
    dtype, strides = whole.dtype, whole.strides
    return [
        np.ndarray((min(each, count - first), *field.shape), dtype, region, field.offset + first * field.step, strides)
        for first in range(0, count, each)
    ]


def copied_slabs(region: Any, run: Run, field: Field) -> list[AnyArray]:
    """The same as copies, in which each batch is still aligned."""
    step, copies = aligned(field.nbytes), []
    stored, each = _view(region, field, run.count), max(COPIED_SLAB // max(step, 1), 1)
    for first in range(0, run.count, each):
        values = stored[first : first + each]
        memory = np.empty(len(values) * step + ALIGNMENT, np.uint8)
        copy = np.ndarray(
            values.shape,
            values.dtype,
            memory,
            -addressof(c_char.from_buffer(memory.data)) % ALIGNMENT,
            (step, *values.strides[1:]),
        )
        copy[...] = values
        copies.append(copy)
    return copies


def size_of(specs: Iterable[Spec]) -> int:
    """The bytes that one batch of these fields takes."""
    return sum(aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in specs)


class NoRoom(Exception):
    """There is no region for the result now. The task will come again."""


class Sink:
    """Lays batches into a region, one after another. If the first does not fit, `enlarge` gives another region."""

    def __init__(self, region: memoryview, enlarge: Callable[[int], memoryview | None]) -> None:
        self._region, self._enlarge = region, enlarge
        self.clear()

    def clear(self) -> None:
        self._runs: list[Run] = []
        self.used = self.count = 0
        #: The size of the largest batch that it was offered, written or not.
        self.largest = 0
        #: Of the run that the next batch may join: what that must be like, its size, and an array for each field.
        self._signature: object = None
        self._size = 0
        self._targets: list[AnyArray] = []
        self._unlisted: Run | None = None
        self._offered: list[AnyArray] = []

    def _has_room(self, size: int) -> bool:
        self.largest = max(self.largest, size)
        if self.used + size > len(self._region) or not self._region:
            if self.count:
                return False
            if (region := self._enlarge(size or ALIGNMENT)) is None:
                raise NoRoom
            self._region = region
        return True

    def reserve(self, structure: nest.Structure, specs: Sequence[Spec], count: int) -> list[AnyArray]:
        """Room for up to `count` equal batches, as one array of shape (count, ...) for each field to be read into."""
        size, fields = size_of(specs), []
        self._has_room(size)
        count = min(count, len(self._region) // max(size, 1))
        for spec in specs:
            fields.append(Field(_name(spec[1]), spec[0], self.used, size_of([spec])))
            self.used += fields[-1].step * count
        self._runs.append(Run(count, structure, fields))
        self.count += count
        return [_view(self._region, field, count) for field in fields]

    def offer(self, structure: nest.Structure, specs: list[Spec]) -> list[AnyArray] | None:
        """The arrays of the next batch, or None if it does not fit. If `add` gets these, it copies nothing."""
        self._offered = []
        if any(dtype.hasobject for _, dtype in specs) or not self._join_run(structure, specs, {}):
            return None
        place = (self._unlisted or self._runs[-1]).count
        self._offered = [target[place, ...] for target in self._targets]
        return self._offered

    def add(self, structure: nest.Structure, leaves: Sequence[AnyArray]) -> bool:
        """Put a batch in, or return False if it does not fit."""
        offered, self._offered = self._offered, []
        if not (offered and len(offered) == len(leaves) and all(map(operator.is_, offered, leaves))):
            if offered:
                # The batch came out otherwise than was expected, and may lie where it is about to be written.
                leaves = [leaf.copy() for leaf in leaves]
            specs = [(leaf.shape, leaf.dtype) for leaf in leaves]
            encoded = {} if (structure, specs) == self._signature else _encode_objects(leaves)
            if not self._join_run(structure, specs, encoded):
                return False
            place = (self._unlisted or self._runs[-1]).count
            arrays = [leaf for index, leaf in enumerate(leaves) if index not in encoded] if encoded else leaves
            for target, leaf in zip(self._targets, arrays, strict=True):
                target[place] = leaf
        if self._unlisted:
            self._runs.append(self._unlisted)
            self._unlisted = None
        self._runs[-1].count += 1
        self.count += 1
        self.used += self._size
        return True

    def _join_run(self, structure: nest.Structure, specs: list[Spec], encoded: dict[int, bytes]) -> bool:
        """Aim `_targets` at the run that such a batch belongs to, and say whether it fits."""
        # Equal dicts may list their keys, and so their leaves, in different orders.
        if (structure, specs) == self._signature and nest.same_order(
            structure, (self._unlisted or self._runs[-1]).structure
        ):
            return self.used + self._size <= len(self._region)
        sizes = [
            aligned(len(encoded[index])) if index in encoded else size_of([spec]) for index, spec in enumerate(specs)
        ]
        size = sum(sizes)
        if not self._has_room(size):
            return False
        room = (len(self._region) - self.used) // size if size else 1 << 20
        fields, offset, self._targets = [], self.used, []
        for index, (shape, dtype) in enumerate(specs):
            if index in encoded:
                fields.append(Field(OBJECTS, shape, offset, len(encoded[index])))
                self._region[offset : offset + len(encoded[index])] = encoded[index]
            else:
                fields.append(Field(_name(dtype), shape, offset, size))
                self._targets.append(_view(self._region, fields[-1], room))
            offset += sizes[index]
        self._unlisted, self._size = Run(0, structure, fields), size
        self._signature = None if encoded else (structure, specs)
        return True

    def note_filled(self) -> None:
        """The whole region was written to as one result, which has no layout."""
        self.count, self.used, self.largest = 1, len(self._region), len(self._region)

    def add_gap(self) -> None:
        """Stand in for a batch that failed whole."""
        self._has_room(0)
        self._runs.append(Run(1, None, []))
        self.count += 1
        self._signature, self._unlisted, self._offered = None, None, []

    def layout(self) -> bytes:
        return extensions.encode([Run(run.count, extensions.marked(run.structure), run.fields) for run in self._runs])


def _encode_objects(leaves: Sequence[AnyArray]) -> dict[int, bytes]:
    objects = ((index, leaf) for index, leaf in enumerate(leaves) if leaf.dtype == object)
    return {index: extensions.encode(leaf.ravel().tolist()) for index, leaf in objects}


def read(layout: bytes | msgspec.Raw, region: memoryview, slabs_of: Slabs | None = None) -> Contents:
    """A region's batches. Their arrays are views of it, unless `slabs_of` gives others."""
    try:
        runs = _decode(layout)
        for run in runs:
            has_any_number = not run.fields or run.structure == nest.PACKED
            if not 0 < run.count <= 1 << 20 or not (
                has_any_number or len(nest.paths(run.structure)) == len(run.fields)
            ):
                raise ValueError("a run does not match its structure")
        return [(run, [_column(region, run, field, slabs_of) for field in run.fields]) for run in runs]
    except (msgspec.DecodeError, ValueError, TypeError, SyntaxError, OverflowError, RecursionError) as error:
        raise ServerError(f"The server described a batch wrongly ({error}). Restart it.") from None


def _column(region: memoryview, run: Run, field: Field, slabs_of: Slabs | None) -> Iterable[AnyArray]:
    if min(field.offset, field.step) < 0 or field.offset + field.step * (run.count - 1) > len(region):
        raise ValueError("a field lies outside its region")
    if field.dtype == OBJECTS:
        values = extensions.decode(region[field.offset : field.offset + field.step])
        return [np.fromiter(values, object).reshape(field.shape)]
    parts = slabs_of(run, field) if slabs_of else [_view(region, field, run.count)]
    if not field.shape:
        return [slab[index, ...] for slab in parts for index in range(len(slab))]
    return parts[0] if len(parts) == 1 else chain.from_iterable(parts)


def batches(run: Run, columns: list[Any]) -> Iterator[Any]:
    """A run's batches, each a plain nest or Sealed. None stands for one that was skipped."""
    if not columns:
        return repeat(None, run.count)
    if nest.is_plain(run.structure):
        return _zip(run.structure, iter(columns), run.count)
    return map(Sealed, repeat(run.structure), map(list, zip(*columns, strict=False)))


def _zip(structure: nest.Structure, columns: Iterator[Any], count: int) -> Iterator[Any]:
    if structure is None:
        column: Iterable[Any] = next(columns)
        return iter(column)
    children = structure.values() if isinstance(structure, dict) else structure
    rows: Iterator[Any] = (
        zip(*[_zip(child, columns, count) for child in children], strict=False) if children else repeat((), count)
    )
    return (dict(zip(structure, row, strict=True)) for row in rows) if isinstance(structure, dict) else rows
