"""NumPy's `.npy`, and `.npz`, which is a zip of those."""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import deflate
import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, FileArray
from shmfeed.formats.audit import SAMPLE_BYTES, Audit, rows_agree
from shmfeed.formats.container import Container, Variable, axis_order, reading
from shmfeed.formats.flat import flat_variable
from shmfeed.storage.files import StoredFile
from shmfeed.storage.streams import MAX_DEFLATE_RATIO, STEP_BYTES, Packing, Plain, PlainStream, Readable, exactly

# A header is parsed as Python, which is slow and deep for large texts. This one holds thousands of fields.
MAX_HEADER_BYTES = 1 << 18


class Npy(Container):
    kind = "NumPy .npy"

    def names(self) -> list[str]:
        return [""]

    def get(self, name: str) -> Variable | None:
        if name:
            return None
        return _variable(Plain(self.file, 0, self.file.size), self.file.path, self.audit, self._load)

    def _load(self) -> AnyArray | None:
        try:
            values: AnyArray = np.load(self.file.path, "r", max_header_size=MAX_HEADER_BYTES)
        except OSError:
            # Some file systems cannot map a file, and NumPy has no other way to read a part of one.
            return None
        return values


class Npz(Container):
    kind = "NumPy .npz"

    def __init__(self, file: StoredFile, audit: Audit) -> None:
        super().__init__(file, audit)
        with zipfile.ZipFile(file.path) as archive:
            self.members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}

    def names(self) -> list[str]:
        return list(self.members)

    def get(self, name: str) -> Variable | None:
        if (member := self.members.get(name)) is None:
            return None
        label, load = self.label(name), partial(self._load, member)
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
            size = member.file_size
            if member.compress_type == zipfile.ZIP_DEFLATED:
                size = min(size, self.file.size * MAX_DEFLATE_RATIO)
            return _variable(Zipped(self.file, member.filename, size), label, self.audit, load)
        # The lengths in a member's own header may differ from those in the archive's directory.
        header = exactly(PlainStream(Plain(self.file, member.header_offset, 30)), 30)
        start = member.header_offset + 30 + sum(struct.unpack("<26xHH", header))
        plain = Plain(self.file, start, member.file_size)
        variable = _variable(plain, label, self.audit, load)

        def along(axis: int) -> FileArray:
            # Several keys may be fields of one member.
            if not self.audit.trusts(plain, partial(self._checksum_holds, plain, member.CRC)):
                raise DataError(f"{label} fails its CRC, so some values are damaged. Copy or write the file again.")
            return variable.along(axis)

        return replace(variable, along=along)

    def _checksum_holds(self, plain: Plain, expected: int) -> bool:
        """zipfile verifies a compressed member as it unpacks it, but a stored one is read in place."""
        if not self.audit.allows_checksum(plain.size):
            return True
        stream, checksum = PlainStream(plain), 0
        while data := stream.read(STEP_BYTES):
            checksum = deflate.crc32(data, checksum)
        return checksum == expected

    def _load(self, member: zipfile.ZipInfo) -> AnyArray | None:
        # NumPy reads a member only whole. A larger one has its header parsed by NumPy, and its CRC.
        if member.file_size > SAMPLE_BYTES:
            return None
        with np.load(self.file.path, max_header_size=MAX_HEADER_BYTES) as archive:
            values: AnyArray = archive[member.filename]
        return values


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


def _variable(packing: Packing, label: str, audit: Audit, load: Callable[[], AnyArray | None]) -> Variable:
    """`load` gives the array as NumPy reads it, or None where that is not cheap."""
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
    variable = flat_variable(packing, label, 8 + width + length, tuple(map(int, shape)), dtype, fortran)

    def along(axis: int) -> FileArray:
        array = variable.along(axis)

        def agrees() -> bool:
            with reading(label):
                values = load() if len(array) * array.row_bytes else None
            if values is None:
                return True
            return values.shape == shape and rows_agree(array, axis_order(len(shape), axis), values.__getitem__)

        if not audit.trusts((type(packing), major, dtype, fortran, axis, array.shape[1:]), agrees):
            raise DataError(
                f"{label}, read by its header, differs from what np.load reads. "
                "Save it again with NumPy, or read it with shmfeed.files(paths, np.load)."
            )
        return array

    return replace(variable, along=along)
