"""MATLAB v4: matrices one after another, each behind a header of five integers."""

import struct
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shmfeed.formats import matlab
from shmfeed.formats.array import AnyArray
from shmfeed.formats.audit import Audit
from shmfeed.formats.container import Container, Variable
from shmfeed.formats.flat import Plain, PlainStream, exactly, flat_variable
from shmfeed.storage.files import StoredFile

TYPES = ("f8", "f4", "i4", "i2", "u2", "u1")
FULL, TEXT, SPARSE = range(3)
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
    for machine, order in enumerate("<>" if len(raw) >= 20 else ""):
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
        self.found: dict[str, tuple[Header, Plain]] = {}
        stream = PlainStream(Plain(file, 0, file.size))
        while stream.position < file.size:
            if not (header := header_of(exactly(stream, 20))):
                raise ValueError(f"no MATLAB v4 matrix begins at byte {stream.position - 20:,}")
            name = exactly(stream, header.name_bytes).rstrip(b"\0").decode("latin-1")
            self.found[name] = header, Plain(file, stream.position, header.planes * header.plane_bytes)
            stream.position += self.found[name][1].size

    def names(self) -> list[str]:
        return list(self.found)

    def get(self, name: str) -> Variable | None:
        if name not in self.found:
            return None
        (header, plain), label = self.found[name], self.label(name)
        if header.kind == TEXT:
            return matlab.text_variable(self.file, label, header.shape, partial(_codes, header, plain))
        if header.kind == SPARSE:
            # A table of rows, columns and values, whose last line gives the matrix's shape.
            table = _load(header, plain)
            dtype = matlab.complex_type(DOUBLE) if table.shape[1] > 3 else DOUBLE
            shape = int(table[-1, 0]), int(table[-1, 1])
            return matlab.sparse_variable(self.file, label, shape, dtype, partial(_triplets, header, plain))
        offsets = [plane * header.plane_bytes for plane in range(header.planes)]
        parts = [flat_variable(plain, label, at, header.shape, header.dtype, fortran=True) for at in offsets]
        return matlab.with_class(parts, DOUBLE)


def _load(header: Header, plain: Plain) -> AnyArray:
    raw = exactly(PlainStream(plain), header.plane_bytes)
    return np.frombuffer(raw, header.dtype).reshape(header.shape, order="F")


def _codes(header: Header, plain: Plain) -> AnyArray:
    return _load(header, plain).astype(np.uint16)


def _triplets(header: Header, plain: Plain) -> matlab.Triplets:
    rows, columns, *parts = _load(header, plain)[:-1].T
    values = matlab.join_complex(matlab.complex_type(DOUBLE), *parts) if len(parts) > 1 else parts[0]
    return rows - 1, columns - 1, values
