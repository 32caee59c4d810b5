"""What the versions of MATLAB's format share: classes, complex numbers, text, cells and sparse matrices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import methodcaller
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, FileArray, Indices
from shmfeed.formats.container import Variable, reading
from shmfeed.formats.derived import Converted
from shmfeed.formats.flat import Produced
from shmfeed.storage.files import StoredFile

CLASSES: dict[str, np.dtype[Any]] = {
    "double": np.dtype("f8"),
    "single": np.dtype("f4"),
    "logical": np.dtype(bool),
    **{name: np.dtype(name) for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}

#: The row, column and value of each stored element of a sparse matrix.
Triplets: TypeAlias = tuple[AnyArray, AnyArray, AnyArray]


def complex_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("c8" if dtype == "f4" else "c16")


def join_complex(dtype: np.dtype[Any], real: AnyArray, imaginary: AnyArray | None = None) -> AnyArray:
    """From two arrays, or from one with both parts as fields."""
    out = np.empty(real.shape, dtype)
    out.real, out.imag = (real["real"], real["imag"]) if imaginary is None else (real, imaginary)
    return out


def with_class(parts: Sequence[Variable], dtype: np.dtype[Any]) -> Variable:
    """Values, or their real and imaginary parts, as the class that MATLAB shows and not the one it stores."""
    first = parts[0]
    convert: Callable[..., AnyArray] = methodcaller("astype", dtype)
    if len(parts) > 1 or first.dtype.names:
        dtype = complex_type(dtype)
        convert = partial(join_complex, dtype)
    elif first.dtype == dtype:
        return first
    return replace(
        first,
        dtype=dtype,
        along=lambda axis: Converted([p.along(axis) for p in parts], convert, dtype, "class"),
    )


def lines(codes: AnyArray) -> Iterator[str]:
    """Each row of a char matrix, whose elements are UTF-16 units."""
    for row in codes:
        yield "".join(map(chr, row.tolist())).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def text_in_cell(codes: AnyArray) -> str | AnyArray:
    if not codes.size:
        return ""
    found = list(lines(codes))
    return found[0] if len(found) == 1 else np.array(found)


def text_variable(file: StoredFile, label: str, shape: tuple[int, ...], load: Callable[[], AnyArray]) -> Variable:
    """A char matrix, as a string for each of its rows."""
    if len(shape) != 2:
        unsupported(label, "char array of more than two axes")
    if shape[1] >= 1 << 28:
        raise ValueError(f"a line of text claims {shape[1]:,} characters")
    dtype = np.dtype(f"U{max(1, shape[1])}")
    rows = partial(_loaded_lines, load)
    length = shape[0] if shape[1] else 0
    return Variable(label, (length,), dtype, "char", lambda _: Produced(file, label, length, dtype, rows))


def _loaded_lines(load: Callable[[], AnyArray]) -> Iterator[str]:
    return lines(load())


def cell_variable(label: str, shape: tuple[int, ...], make: Callable[[], FileArray]) -> Variable:
    """A cell array, or one field of a struct array, with a sample in each element."""

    def along(axis: int) -> FileArray:
        if shape[axis] != math.prod(shape):
            raise DataError(
                f"{label} has the shape {shape}, so a row along axis {axis} would be several cells. "
                "Use the long axis of a vector of cells, or save each column as a variable of its own."
            )
        return make()

    return Variable(label, shape, np.dtype(object), "cells", along)


def unsupported(label: str, what: str) -> NoReturn:
    raise DataError(
        f"{label} is a MATLAB {what}, which has no rows of numbers or text. "
        "Save its contents as arrays, or read the file with shmfeed.files and a loader of your own."
    )


def from_columns(rows: AnyArray, starts: AnyArray, values: AnyArray) -> Triplets:
    """From MATLAB's `ir`, `jc` and data, which may have room for more elements than there are."""
    counts: AnyArray = np.diff(starts.astype(np.int64))
    total = int(starts[-1])
    if starts[0] or (counts < 0).any() or total > min(len(rows), len(values)):
        raise ValueError("the column starts of a sparse matrix do not match its elements")
    return rows[:total], np.arange(len(counts)).repeat(counts), values[:total]


def sparse_variable(
    file: StoredFile, label: str, shape: tuple[int, ...], dtype: np.dtype[Any], load: Callable[[], Triplets]
) -> Variable:
    if len(shape) != 2:
        raise ValueError(f"a sparse matrix has the shape {shape}")
    return Variable(label, shape, dtype, "sparse", partial(Sparse, file, label, shape, dtype, load))


class Sparse(FileArray):
    """Dense rows of a sparse matrix. Its elements stay sparse in the cache, sorted by row."""

    def __init__(
        self,
        file: StoredFile,
        label: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        load: Callable[[], Triplets],
        axis: int,
    ) -> None:
        self.file, self.path, self.label, self.dtype = file, file.path, label, dtype
        self.shape, self.load, self.axis = shape[::-1] if axis else shape, load, axis

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return [self.file], f"{self.label} summed, along {self.axis}"

    def _fill(self, folder: Path) -> None:
        with reading(self.label):
            *indices, values = self.load()
            indices = [each.astype(np.int64) for each in (indices[::-1] if self.axis else indices)]
            places = np.ravel_multi_index(tuple(indices), self.shape)
        order = places.argsort(kind="stable")
        places, values = places[order], values.astype(self.dtype, copy=False)[order]
        # SciPy writes an element several times where it was given several times, and means their sum.
        firsts = np.flatnonzero(np.diff(places, prepend=-1))
        np.save(folder / "places.npy", places[firsts])
        np.save(folder / "values.npy", np.add.reduceat(values, firsts, dtype=self.dtype))

    @cached_property
    def _elements(self) -> list[AnyArray]:
        from shmfeed.storage.cache import cached

        folder = cached([self.file], f"sparse {self.origin()[1]}", self.label, self.file.size, self._fill)
        with reading(f"the cached copy of {self.label} in {folder}"):
            return [np.asarray(np.load(folder / name, "r")) for name in ("places.npy", "values.npy")]

    def prepare(self) -> None:
        _ = self._elements

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        places, values = self._elements
        starts = rows * self.shape[1]
        lows, highs = places.searchsorted(starts), places.searchsorted(starts + self.shape[1])
        out[...] = 0
        for row, start, low, high in zip(out, starts.tolist(), lows.tolist(), highs.tolist(), strict=True):
            row[places[low:high] - start] = values[low:high]
