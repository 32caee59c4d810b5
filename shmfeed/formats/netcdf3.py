"""NetCDF's classic format, in its 32-bit, 64-bit offset and 64-bit data versions."""

import math
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shmfeed.formats import cf
from shmfeed.formats.audit import Audit
from shmfeed.formats.container import MAX_AXES, MAX_HEADER_BYTES, Container, Variable
from shmfeed.formats.flat import flat_variable
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import Plain, exactly

SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
TYPES = dict(enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], 1))
DIMENSIONS, VARIABLES, ATTRIBUTES = 10, 11, 12


class HeaderEntry(NamedTuple):
    #: A first length of 0 stands for the record dimension.
    shape: tuple[int, ...]
    attributes: dict[str, Any]
    dtype: np.dtype[Any]
    start: int

    @property
    def has_records(self) -> bool:
        return self.shape[:1] == (0,)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Header:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream, self.left = stream, min(size, MAX_HEADER_BYTES)
        version = self.take(4)[3]
        self.count_bytes, self.offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def require(self, size: int) -> None:
        if size > self.left:
            raise ValueError(f"its header claims {size:,} more bytes, past the file's end or the limit of 16 MiB")

    def take(self, size: int) -> bytes:
        """Everything is padded to four bytes."""
        padded = size + -size % 4
        self.require(padded)
        self.left -= padded
        return exactly(self.stream, padded)[:size]

    def number(self, size: int = 0) -> int:
        return int.from_bytes(self.take(size or self.count_bytes), "big")

    def name(self) -> str:
        return self.take(self.number()).decode(errors="replace")

    def dtype(self) -> np.dtype[Any]:
        if (code := self.number(4)) not in TYPES:
            raise ValueError(f"its header has the unknown type {code}")
        return np.dtype(TYPES[code])

    def items(self, expected: int) -> range:
        tag, count = self.number(4), self.number()
        if count and tag != expected:
            raise ValueError("its header's lists are out of order")
        self.require(8 * count)
        return range(count)

    def attributes(self) -> dict[str, Any]:
        found = {}
        for _ in self.items(ATTRIBUTES):
            name, dtype = self.name(), self.dtype()
            raw = self.take(self.number() * dtype.itemsize)
            found[name] = raw.rstrip(b"\0") if dtype.kind == "S" else np.frombuffer(raw, dtype)
        return found

    def variable(self, lengths: list[int]) -> HeaderEntry:
        if (ndim := self.number()) > MAX_AXES:
            raise ValueError(f"a variable claims {ndim:,} axes")
        shape = tuple(lengths[self.number()] for _ in range(ndim))
        # The stated size is passed over, as it overflows for large variables.
        attributes, dtype, _ = self.attributes(), self.dtype(), self.number()
        return HeaderEntry(shape, attributes, dtype, self.number(self.offset_bytes))


class Netcdf3(Container):
    kind = "NetCDF 3"

    def __init__(self, file: StoredFile, audit: Audit) -> None:
        super().__init__(file, audit)
        with open(file.path, "rb") as stream:
            header = Header(stream, file.size)
            self.records = header.number()
            lengths = [(header.name(), header.number())[1] for _ in header.items(DIMENSIONS)]
            header.attributes()
            self.entries = {header.name(): header.variable(lengths) for _ in header.items(VARIABLES)}
        # A record holds one row of each record variable, padded unless there is only one.
        growing = [entry for entry in self.entries.values() if entry.has_records]
        unit = 4 if len(growing) > 1 else 1
        self.stride = sum(entry.row_bytes + -entry.row_bytes % unit for entry in growing)
        if self.records == 256**header.count_bytes - 1 and self.stride:
            # The file was streamed, so the count was never filled in.
            self.records = (file.size - min(entry.start for entry in growing)) // self.stride

    def names(self) -> list[str]:
        return list(self.entries)

    def get(self, name: str) -> Variable | None:
        if (entry := self.entries.get(name)) is None:
            return None
        shape = (self.records, *entry.shape[1:]) if entry.has_records else entry.shape
        gaps = (entry.row_bytes, self.stride) if entry.has_records and self.stride != entry.row_bytes else None
        plain = Plain(self.file, entry.start, math.prod(shape) * entry.dtype.itemsize, gaps)
        return cf.unpacked(flat_variable(plain, self.label(name), 0, shape, entry.dtype), entry.attributes)
