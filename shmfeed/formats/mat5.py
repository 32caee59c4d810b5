"""MATLAB v5 to v7: tagged elements, nested, with each variable perhaps in a zlib stream of its own.

SciPy loads a variable whole and tells no offsets, so the structure is walked here. Numbers are then read in
place or streamed, inside structs too.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shmfeed.formats import matlab
from shmfeed.formats.array import AnyArray
from shmfeed.formats.audit import Audit
from shmfeed.formats.container import MAX_AXES, MAX_HEADER_BYTES, MAX_NESTING, Container, Variable
from shmfeed.formats.flat import Produced, flat_variable
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import Deflated, Packing, Plain, PlainStream, Readable, exactly, finish, skip

MATRIX, COMPRESSED, UTF8 = 14, 15, 16
TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
TYPES |= {UTF8: "u1", 17: "u2", 18: "u4"}
CLASS_NAMES = ["cell", "struct", "object", "char", "sparse", "double", "single"]
CLASS_NAMES += [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
CLASSES = dict(enumerate([*CLASS_NAMES, "function handle", "table, string or other object"], 1))
OPAQUE = 17
COMPLEX, LOGICAL = 0x800, 0x200


class Matrix(NamedTuple):
    """The head of a variable, a field or a cell. Its contents lie from `start` to `end` of `packing`."""

    packing: Packing
    order: str
    name: str
    kind: str
    flags: int
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return matlab.CLASSES["logical" if self.flags & LOGICAL else self.kind.replace("sparse", "double")]

    @contextmanager
    def contents(self) -> "Iterator[Cursor]":
        with self.packing.open() as stream:
            cursor = Cursor(self.packing, stream, self.order)
            cursor.go_to(self.start)
            yield cursor


class Cursor:
    """Reads elements, and moves only forward."""

    def __init__(self, packing: Packing, stream: Readable, order: str) -> None:
        self.packing, self.stream, self.order, self.position = packing, stream, order, 0

    def take(self, size: int) -> bytes:
        self.position += size
        return exactly(self.stream, size)

    def go_to(self, position: int) -> None:
        if position < self.position:
            raise ValueError("an element overruns the matrix that holds it")
        skip(self.stream, position - self.position)
        self.position = position

    def tag(self) -> tuple[int, int, int]:
        """The next element's type, its size, and where the one after it begins."""
        (word,) = struct.unpack(self.order + "I", self.take(4))
        if word >> 16:
            # A small element shares eight bytes with its tag.
            code, size, end = word & 0xFFFF, word >> 16, self.position + 4
        else:
            code, (size,) = word, struct.unpack(self.order + "I", self.take(4))
            end = self.position + size + -size % 8
        if self.position + size > min(end, self.packing.capacity):
            raise ValueError(f"an element claims {size:,} bytes, more than the file holds")
        return code, size, end

    def dtype_of(self, code: int) -> np.dtype[Any]:
        if code not in TYPES:
            raise ValueError(f"an element has the unknown type {code}")
        return np.dtype(self.order + TYPES[code])

    def element(self, limit: float = math.inf) -> tuple[int, bytes]:
        code, size, end = self.tag()
        if size > limit:
            raise ValueError(f"a header claims {size:,} bytes, and the limit is {limit:,}")
        raw = self.take(size)
        self.go_to(end)
        return code, raw

    def numbers(self, limit: float = math.inf) -> AnyArray:
        code, raw = self.element(limit)
        return np.frombuffer(raw, self.dtype_of(code))

    def matrix(self) -> Matrix:
        code, size, _ = self.tag()
        if code != MATRIX:
            raise ValueError(f"an element of type {code} stands where a matrix should")
        end = self.position + size
        if not size:
            return Matrix(self.packing, self.order, "", "double", 0, (0, 0), end, end)
        flags = int(self.numbers(8)[0])
        shape = (1, 1) if flags & 0xFF == OPAQUE else tuple(map(int, self.numbers(4 * MAX_AXES)))
        if len(shape) < 2 or min(shape) < 0:
            raise ValueError(f"a matrix claims the shape {shape}")
        name = self.element(MAX_HEADER_BYTES)[1].decode(errors="replace")
        kind = CLASSES.get(flags & 0xFF, "value of an unknown class")
        return Matrix(self.packing, self.order, name, kind, flags, shape, self.position, end)

    def field_names(self) -> list[str]:
        width, raw = int(self.numbers(4)[0]), self.element(MAX_HEADER_BYTES)[1]
        names = [raw[low : low + width] for low in range(0, len(raw), max(1, width))]
        return [name.split(b"\0")[0].decode(errors="replace") for name in names]

    def codes(self, matrix: Matrix) -> AnyArray:
        """The characters of a char array."""
        if not math.prod(matrix.shape):
            return np.empty((0, 0), np.uint16)
        code, raw = self.element()
        if code == UTF8:
            text = raw.decode()
            # Writers differ in whether they count characters or UTF-16 units.
            encoding, dtype = ("utf-32-le", "<u4") if len(text) == math.prod(matrix.shape) else ("utf-16-le", "<u2")
            return np.frombuffer(text.encode(encoding), dtype).reshape(matrix.shape, order="F")
        return np.frombuffer(raw, self.dtype_of(code)).reshape(matrix.shape, order="F")

    def values(self, matrix: Matrix) -> AnyArray:
        if matrix.flags & COMPLEX:
            return matlab.join_complex(matlab.complex_type(matrix.dtype), self.numbers(), self.numbers())
        return self.numbers().astype(matrix.dtype)


#: A matrix, and where it is a struct array, the number of one of its fields.
Node = tuple[Matrix, int | None]


class Mat5(Container):
    kind = "MATLAB v5 to v7"
    matlab = True

    def __init__(self, file: StoredFile, audit: Audit) -> None:
        super().__init__(file, audit)
        self.top: dict[str, Matrix] = {}
        self.nodes: dict[str, Node] = {}
        stream = PlainStream(Plain(file, 0, file.size))
        order = "<" if exactly(stream, 128).endswith(b"IM") else ">"
        while (start := stream.position) < file.size:
            code, size = struct.unpack(order + "II", exactly(stream, 8))
            stream.position += size
            if stream.position > file.size:
                raise EOFError(f"a variable should end at byte {stream.position:,}, past the end of the file")
            packing = Deflated(file, start + 8, size) if code == COMPRESSED else Plain(file, start, size + 8)
            with packing.open() as contents:
                matrix = Cursor(packing, contents, order).matrix()
            # The one without a name is MATLAB's own store of objects.
            if matrix.name:
                self.top[matrix.name] = matrix

    def _walk(self, wanted: str | None) -> Iterator[str]:
        """Fill `nodes` as far as the caller goes: finding a field means inflating those before it."""
        for name, matrix in self.top.items():
            if wanted is None or wanted.split("/")[0] == name:
                with matrix.contents() as cursor:
                    yield from self._descend(cursor, matrix, name)

    def _descend(self, cursor: Cursor, matrix: Matrix, name: str, depth: int = 0) -> Iterator[str]:
        if matrix.kind != "struct" or depth >= MAX_NESTING:
            self.nodes[name] = matrix, None
            yield name
            return
        for index, field in enumerate(cursor.field_names()):
            if math.prod(matrix.shape) == 1:
                child = cursor.matrix()
                yield from self._descend(cursor, child, f"{name}/{field}", depth + 1)
                cursor.go_to(child.end)
            else:
                self.nodes[f"{name}/{field}"] = matrix, index
                yield f"{name}/{field}"

    def names(self) -> list[str]:
        return list(self._walk(None))

    def get(self, name: str) -> Variable | None:
        name = name.replace(".", "/")
        if name not in self.nodes and name not in self._walk(name):
            return None
        (matrix, field), label, file = self.nodes[name], self.label(name), self.file
        if matrix.kind == "cell" or field is not None:
            cells = partial(_cells, matrix, field, label)
            make = partial(Produced, file, label, math.prod(matrix.shape), np.dtype(object), cells)
            if 8 * math.prod(matrix.shape) > matrix.end - matrix.start:
                raise ValueError(f"{name} claims the shape {matrix.shape}, more than the file holds")
            return matlab.cell_variable(label, matrix.shape, make)
        if matrix.kind == "char":
            return matlab.text_variable(file, label, matrix.shape, partial(_codes, matrix))
        if matrix.kind == "sparse":
            dtype = matlab.complex_type(matrix.dtype) if matrix.flags & COMPLEX else matrix.dtype
            return matlab.sparse_variable(file, label, matrix.shape, dtype, partial(_triplets, matrix))
        if matrix.kind not in matlab.CLASSES:
            matlab.unsupported(label, matrix.kind)
        return matlab.with_class(_planes(matrix, label), matrix.dtype)


def _planes(matrix: Matrix, label: str) -> list[Variable]:
    """The real part as it is stored, and any imaginary one."""
    if not math.prod(matrix.shape):
        return [flat_variable(matrix.packing, label, 0, matrix.shape, matrix.dtype, fortran=True)]
    planes, end = [], matrix.start
    with matrix.contents() as cursor:
        for _ in range(2 if matrix.flags & COMPLEX else 1):
            cursor.go_to(end)
            code, size, end = cursor.tag()
            dtype = cursor.dtype_of(code)
            if size != math.prod(matrix.shape) * dtype.itemsize:
                raise ValueError(f"a matrix claims the shape {matrix.shape}, but holds {size:,} bytes of {dtype}")
            planes.append(flat_variable(matrix.packing, label, cursor.position, matrix.shape, dtype, True))
    return planes


def _codes(matrix: Matrix) -> AnyArray:
    with matrix.contents() as cursor:
        codes = cursor.codes(matrix)
        finish(cursor.stream)
    return codes


def _triplets(matrix: Matrix) -> matlab.Triplets:
    with matrix.contents() as cursor:
        rows, starts = cursor.numbers(), cursor.numbers()
        if matrix.flags & LOGICAL:
            # MATLAB tags these as doubles, and writes a byte for each.
            code, raw = cursor.element()
            whole = len(raw) == len(rows) * cursor.dtype_of(code).itemsize
            values: AnyArray = np.frombuffer(raw, cursor.dtype_of(code) if whole else np.uint8) != 0
        else:
            values = cursor.values(matrix)
        finish(cursor.stream)
    return matlab.from_columns(rows, starts, values)


def _cells(matrix: Matrix, field: int | None, label: str) -> Iterator[Any]:
    with matrix.contents() as cursor:
        fields = 1 if field is None else len(cursor.field_names())
        for index in range(math.prod(matrix.shape) * fields):
            cell = cursor.matrix()
            if index % fields == (field or 0):
                yield _cell_value(cursor, cell, f"Element {index // fields} of {label}")
            cursor.go_to(cell.end)
        finish(cursor.stream)


def _cell_value(cursor: Cursor, cell: Matrix, label: str) -> Any:
    if cell.kind == "char":
        return matlab.text_in_cell(cursor.codes(cell))
    if cell.kind not in matlab.CLASSES:
        matlab.unsupported(label, cell.kind)
    if not math.prod(cell.shape):
        return np.empty(cell.shape, cell.dtype)
    return cursor.values(cell).reshape(cell.shape, order="F")
