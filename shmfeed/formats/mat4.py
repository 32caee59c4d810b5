"""MATLAB v4: matrices one after another, each behind a header of five integers.

SciPy decodes sparse matrices. A full one is read in place, since SciPy tells no offsets, loads a variable whole, and
cuts each character of a text to one byte.
"""

import io
import struct
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shmfeed.errors import import_extra
from shmfeed.formats import matlab
from shmfeed.formats.array import AnyArray, FileArray
from shmfeed.formats.audit import Audit
from shmfeed.formats.container import Container, Variable
from shmfeed.formats.flat import flat_variable
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import Plain, PlainStream, exactly

TYPES = ("f8", "f4", "i4", "i2", "u2", "u1")
FULL, TEXT, SPARSE = range(3)
HEADER_BYTES = 20
MAX_NAME = 4096
DOUBLE = matlab.CLASSES["double"]


class Header(NamedTuple):
    dtype: np.dtype[Any]
    kind: int
    shape: tuple[int, int]
    planes: int
    name_bytes: int

    @property
    def plane_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize


def header_of(raw: bytes) -> Header | None:
    """None unless these bytes are a sound header. The format has no signature, so this is how it is known."""
    for machine, order in enumerate("<>" if len(raw) >= HEADER_BYTES else ""):
        code, rows, columns, imaginary, name_bytes = struct.unpack_from(f"{order}5i", raw)
        precision, kind = divmod(code - 1000 * machine, 10)
        known = 0 <= precision < len(TYPES) and kind <= SPARSE and imaginary in (0, 1)
        if known and min(rows, columns) >= 0 and 1 < name_bytes <= MAX_NAME:
            return Header(np.dtype(order + TYPES[precision]), kind, (rows, columns), 1 + imaginary, name_bytes)
    return None


class Mat4(Container):
    kind = "MATLAB v4"
    matlab = True

    def __init__(self, file: StoredFile, audit: Audit) -> None:
        super().__init__(file, audit)
        #: The header of each matrix, and its bytes from there on.
        self.found: dict[str, tuple[Header, Plain]] = {}
        stream = PlainStream(Plain(file, 0, file.size))
        while (start := stream.position) < file.size:
            if not (header := header_of(exactly(stream, HEADER_BYTES))):
                raise ValueError(f"no MATLAB v4 matrix begins at byte {start:,}")
            name = exactly(stream, header.name_bytes).rstrip(b"\0").decode("latin-1")
            stream.position += header.planes * header.plane_bytes
            self.found[name] = header, Plain(file, start, stream.position - start)

    def names(self) -> list[str]:
        return list(self.found)

    def get(self, name: str) -> Variable | None:
        if name not in self.found:
            return None
        (header, plain), label = self.found[name], self.label(name)
        if header.kind == SPARSE:
            matrix = _load_sparse(plain, label)
            dtype = matlab.complex_type(DOUBLE) if matrix.dtype.kind == "c" else DOUBLE
            return matlab.sparse_variable(self.file, label, matrix.shape, dtype, partial(_triplets, plain, label))
        offsets = [HEADER_BYTES + header.name_bytes + plane * header.plane_bytes for plane in range(header.planes)]
        parts = [flat_variable(plain, label, at, header.shape, header.dtype, fortran=True) for at in offsets]
        if header.kind == TEXT:
            return matlab.text_variable(self.file, label, header.shape, partial(_codes, parts[0].along(0)))
        return matlab.with_class(parts, DOUBLE)


def _codes(numbers: FileArray) -> AnyArray:
    return numbers.read(np.arange(len(numbers))).astype(np.uint16)


def _load_sparse(plain: Plain, label: str) -> Any:
    """The bytes of one matrix are a whole file to SciPy."""
    scipy_io = import_extra("scipy.io", "formats", f"The sparse MATLAB v4 matrix {label}")
    (matrix,) = scipy_io.loadmat(io.BytesIO(exactly(PlainStream(plain), plain.size))).values()
    return matrix.tocoo()


def _triplets(plain: Plain, label: str) -> matlab.Triplets:
    matrix = _load_sparse(plain, label)
    return matrix.row, matrix.col, matrix.data
