"""NumPy's `.npy`, and `.npz`, which is a zip of those."""

import io
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from shmfeed.errors import DataError
from shmfeed.sources.formats.container import MAX_DEFLATE_RATIO, Container, Variable
from shmfeed.sources.formats.flat import Packing, Plain, PlainStream, Readable, exactly, flat_variable
from shmfeed.sources.stored import StoredFile

# A header is parsed as Python, which is slow and deep for large texts. This one holds thousands of fields.
MAX_HEADER_BYTES = 1 << 18


class Npy(Container):
    kind = "NumPy .npy"

    def names(self) -> list[str]:
        return [""]

    def get(self, name: str) -> Variable | None:
        return None if name else _variable(Plain(self.file, 0, self.file.size), self.file.path)


class Npz(Container):
    kind = "NumPy .npz"

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        with zipfile.ZipFile(file.path) as archive:
            self.members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}

    def names(self) -> list[str]:
        return list(self.members)

    def get(self, name: str) -> Variable | None:
        if (member := self.members.get(name)) is None:
            return None
        if member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & 1:
            # The lengths in a member's own header may differ from those in the archive's directory.
            header = exactly(PlainStream(Plain(self.file, member.header_offset, 30)), 30)
            start = member.header_offset + 30 + sum(struct.unpack("<26xHH", header))
            return _variable(Plain(self.file, start, member.file_size), self.label(name))
        size = member.file_size
        if member.compress_type == zipfile.ZIP_DEFLATED:
            size = min(size, self.file.size * MAX_DEFLATE_RATIO)
        return _variable(Zipped(self.file, member.filename, size), self.label(name))


@dataclass(frozen=True)
class Zipped(Packing):
    file: StoredFile
    member: str
    size: int

    @property
    def capacity(self) -> int:
        return self.size

    @contextmanager
    def open(self) -> Iterator[Readable]:
        with zipfile.ZipFile(self.file.path) as archive, archive.open(self.member) as stream:
            yield stream


def _variable(packing: Packing, label: str) -> Variable:
    with packing.open() as stream:
        major, _ = np.lib.format.read_magic(io.BytesIO(exactly(stream, 8)))
        if major not in (1, 2, 3):
            raise ValueError(f"it has the unknown .npy version {major}")
        width = 2 if major == 1 else 4
        length = int.from_bytes(exactly(stream, width), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        text = exactly(stream, length).decode("utf-8" if major == 3 else "latin-1")
    # NumPy has no public reader of version 3, which is version 2 in UTF-8.
    header = text.encode("ascii", "backslashreplace")
    shape, fortran, dtype = np.lib.format.read_array_header_2_0(
        io.BytesIO(struct.pack("<I", len(header)) + header), max_header_size=len(header)
    )
    if dtype.hasobject:
        raise DataError(
            f"{label} holds pickled objects, and loading those can run any code. If you trust the file, "
            "read it with shmfeed.files(paths, load), where load calls np.load(path, allow_pickle=True)."
        )
    if dtype.shape or not dtype.itemsize:
        raise ValueError(f"NumPy writes no array of the type {dtype}")
    return flat_variable(packing, label, 8 + width + length, tuple(map(int, shape)), dtype, fortran)
