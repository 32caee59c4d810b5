"""Which format a file has, by its content: `.mat` and `.nc` each stand for several."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shmfeed.errors import DataError
from shmfeed.sources.formats.container import Container, reading
from shmfeed.sources.stored import StoredFile

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class UnknownFormatError(DataError):
    """The file is of no array format."""


@contextmanager
def opened(path: str) -> Iterator[Container]:
    file = StoredFile.at(path)
    with reading(path), ExitStack() as stack:
        yield _container(file, stack)
        file.check()


def _container(file: StoredFile, stack: ExitStack) -> Container:
    # Each import waits for a file that needs it: h5py's alone takes a tenth of a second.
    head = os.pread(file.descriptor(), 128, 0)
    if head.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
        from shmfeed.sources.formats.npy import Npy, Npz

        return (Npz if head.startswith(b"PK") else Npy)(file, stack)
    if _is_hdf5(file):
        from shmfeed.sources.formats.hdf5 import Hdf5

        return Hdf5(file, stack)
    raise UnknownFormatError(
        f"{file.path} is {'not' if file.size else 'empty, so it is not'} an HDF5, MATLAB, NetCDF, .npy or .npz "
        "file. Use shmfeed.table for CSV and Parquet, shmfeed.images for pictures, or shmfeed.files with a "
        "loader of your own."
    )


def _is_hdf5(file: StoredFile) -> bool:
    """The signature follows a user block, whose size is 0 or a power of two from 512."""
    offsets = [0, *(1 << power for power in range(9, file.size.bit_length()))]
    return any(os.pread(file.descriptor(), 8, offset) == HDF5_SIGNATURE for offset in offsets)
