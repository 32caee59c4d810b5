"""How batches lie in a region.

A layout is a list of runs. A run is consecutive batches with the same structure, shapes and types, so each of
its fields is one strided array, and a reader takes thousands of small batches at the cost of a slice each.
"""

import ast
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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

AnyArray: TypeAlias = NDArray[Any]
Spec: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]
# Text and bytes held as Python objects are stored as one msgpack list.
OBJECTS = "|O"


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

    @cached_property
    def largest_field(self) -> int:
        return max(field.nbytes for field in self.fields)


#: Each run of a region, with its batches' arrays for each field.
Contents: TypeAlias = list[tuple[Run, list[Iterable[AnyArray]]]]
#: Gives a field of a run as slabs: arrays whose first axis goes through consecutive batches.
Slabs: TypeAlias = Callable[[Run, Field], list[AnyArray]]

_decode = msgspec.msgpack.Decoder(list[Run]).decode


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


def copied_slabs(region: Any, field: Field, count: int, size: int) -> list[AnyArray]:
    """The same as copies, in which each batch is still aligned."""
    step, copies = aligned(field.nbytes), []
    stored, each = _view(region, field, count), max(size // max(step, 1), 1)
    for first in range(0, count, each):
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


class Writer:
    """Lays batches into a region, one after another."""

    def __init__(self, region: memoryview) -> None:
        self.region = region
        self.runs: list[Run] = []
        self.used = 0
        self.count = 0
        #: The size of the largest batch that it was offered, written or not.
        self.largest = 0
        self._signature: object = None
        self._size = 0
        self._targets: list[AnyArray] = []

    def reserve(self, structure: nest.Structure, specs: Sequence[Spec], count: int) -> list[AnyArray]:
        """Room for `count` equal batches, as one array of shape (count, ...) for each field to be read into."""
        fields = []
        for spec in specs:
            fields.append(Field(_name(spec[1]), spec[0], self.used, size_of([spec])))
            self.used += fields[-1].step * count
        self.runs.append(Run(count, structure, fields))
        self.count += count
        self.largest = size_of(specs)
        return [_view(self.region, field, count) for field in fields]

    def add(self, structure: nest.Structure, leaves: Sequence[AnyArray]) -> bool:
        """Copy a batch in, or return False if it does not fit."""
        signature = (structure, [(leaf.shape, leaf.dtype) for leaf in leaves])
        if signature != self._signature or (isinstance(structure, dict) and [*structure] != [*self.runs[-1].structure]):
            return self._begin_run(structure, leaves, signature)
        if self.used + self._size > len(self.region):
            return False
        run = self.runs[-1]
        for target, leaf in zip(self._targets, leaves, strict=True):
            target[run.count] = leaf
        run.count += 1
        self.count += 1
        self.used += self._size
        return True

    def _begin_run(self, structure: nest.Structure, leaves: Sequence[AnyArray], signature: object) -> bool:
        encoded = {
            index: msgspec.msgpack.encode(leaf.ravel().tolist())
            for index, leaf in enumerate(leaves)
            if leaf.dtype == object
        }
        sizes = [len(encoded[index]) if index in encoded else leaf.nbytes for index, leaf in enumerate(leaves)]
        size = sum(map(aligned, sizes))
        self.largest = max(self.largest, size)
        if self.used + size > len(self.region):
            return False
        room = (len(self.region) - self.used) // size if size else 1 << 20
        fields, self._targets = [], []
        for index, leaf in enumerate(leaves):
            if index in encoded:
                fields.append(Field(OBJECTS, leaf.shape, self.used, sizes[index]))
                self.region[self.used : self.used + sizes[index]] = encoded[index]
            else:
                fields.append(Field(_name(leaf.dtype), leaf.shape, self.used, size))
                self._targets.append(_view(self.region, fields[-1], room))
                self._targets[-1][0] = leaf
            self.used += aligned(sizes[index])
        self.runs.append(Run(1, structure, fields))
        self.count += 1
        # Equal dicts may list their keys, and so their leaves, in different orders.
        inner_dicts = "{" in repr(structure)[1:]
        self._signature, self._size = None if encoded or inner_dicts else signature, size
        return True

    def add_gap(self) -> None:
        """Stand in for a batch that failed whole."""
        self.runs.append(Run(1, None, []))
        self.count += 1
        self._signature = None

    def layout(self) -> bytes:
        return msgspec.msgpack.encode(self.runs)


def read(layout: bytes | msgspec.Raw, region: memoryview, slabs_of: Slabs | None = None) -> Contents:
    """A region's batches. Their arrays are views of it, unless `slabs_of` gives others."""
    try:
        runs = _decode(layout)
        for run in runs:
            if not 0 < run.count <= 1 << 20 or (run.fields and len(nest.paths(run.structure)) != len(run.fields)):
                raise ValueError("a run does not match its structure")
        return [(run, [_column(region, run, field, slabs_of) for field in run.fields]) for run in runs]
    except (msgspec.DecodeError, ValueError, TypeError, SyntaxError, OverflowError, RecursionError) as error:
        raise ServerError(f"The server described a batch wrongly ({error}). Restart it.") from None


def _column(region: memoryview, run: Run, field: Field, slabs_of: Slabs | None) -> Iterable[AnyArray]:
    if min(field.offset, field.step) < 0 or field.offset + field.step * (run.count - 1) > len(region):
        raise ValueError("a field lies outside its region")
    if field.dtype == OBJECTS:
        values = msgspec.msgpack.decode(region[field.offset : field.offset + field.step])
        return [np.fromiter(values, object).reshape(field.shape)]
    parts = slabs_of(run, field) if slabs_of else [_view(region, field, run.count)]
    if not field.shape:
        return [slab[index, ...] for slab in parts for index in range(len(slab))]
    return parts[0] if len(parts) == 1 else chain.from_iterable(parts)


def batches(run: Run, columns: list[Any]) -> Iterator[Any]:
    """A run's batches, as nests. None stands for one that was skipped."""
    return _zip(run.structure, iter(columns), run.count) if columns else repeat(None, run.count)


def _zip(structure: nest.Structure, columns: Iterator[Any], count: int) -> Iterator[Any]:
    if structure is None:
        column: Iterable[Any] = next(columns)
        return iter(column)
    children = structure.values() if isinstance(structure, dict) else structure
    rows: Iterator[Any] = (
        zip(*[_zip(child, columns, count) for child in children], strict=False) if children else repeat((), count)
    )
    return (dict(zip(structure, row, strict=True)) for row in rows) if isinstance(structure, dict) else rows
