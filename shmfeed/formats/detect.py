"""Which format a file has, by its content: `.mat` and `.nc` each stand for several."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shmfeed.errors import DataError
from shmfeed.formats import mat4, mat5, netcdf3, npy
from shmfeed.formats.audit import Audit
from shmfeed.formats.container import Container, reading
from shmfeed.storage.files import StoredFile

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class UnknownFormatError(DataError):
    """The file is of no array format."""


@contextmanager
def opened(path: str, audit: Audit | None = None) -> Iterator[Container]:
    """The files of one source share an `audit`."""
    file = StoredFile.at(path)
    with reading(path), ExitStack() as stack:
        container = _container(file, audit or Audit(), stack)
        yield container
        container.file.check()


def _container(file: StoredFile, audit: Audit, stack: ExitStack) -> Container:
    head = file.read(0, 128)
    if head.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
        return (npy.Npz if head.startswith(b"PK") else npy.Npy)(file, audit)
    if head.startswith(netcdf3.SIGNATURES):
        return netcdf3.Netcdf3(file, audit)
    if head[124:] in (b"\x00\x01IM", b"\x01\x00MI"):
        return mat5.Mat5(file, audit)
    if head.startswith(b"MATLAB 7.3") or _is_hdf5(file):
        import h5py  # It takes a tenth of a second, which other formats should not pay.

        from shmfeed.formats import hdf5, mat73, netcdf4

        root = stack.enter_context(h5py.File(file.path, "r"))
        if head.startswith(b"MATLAB"):
            return mat73.Mat73(file, audit, root)
        return (netcdf4.Netcdf4 if netcdf4.is_netcdf(root) else hdf5.Hdf5)(file, audit, root)
    if mat4.header_of(head):
        return mat4.Mat4(file, audit)
    raise UnknownFormatError(
        f"{file.path} is {'' if file.size else 'empty, '}not an HDF5, MATLAB, NetCDF, .npy or .npz "
        "file. Use shmfeed.table for CSV and Parquet, shmfeed.images for pictures, or shmfeed.files with a "
        "loader of your own."
    )


def _is_hdf5(file: StoredFile) -> bool:
    """The signature follows a user block, whose size is 0 or a power of two from 512."""
    offsets = [0, *(1 << power for power in range(9, file.size.bit_length()))]
    return any(file.read(offset, 8) == HDF5_SIGNATURE for offset in offsets)
