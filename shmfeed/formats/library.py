"""HDF5 datasets that no fast path understands, read through h5py."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from shmfeed.errors import DataError, import_extra
from shmfeed.formats import boxes
from shmfeed.formats.array import AnyArray, Indices, grouped
from shmfeed.formats.boxes import Box
from shmfeed.formats.container import reading
from shmfeed.formats.tiled import Grid, Tiled
from shmfeed.storage.files import SourceChangedError, StoredFile, storage_failure
from shmfeed.storage.recent import Recent

# What libhdf5 adds to a worker, with MAX_OPEN datasets open.
LIBRARY_BYTES = 5 << 20
MAX_OPEN = 4
# A virtual dataset holds a descriptor for each of its files.
MAX_DESCRIPTORS = 96
# libhdf5 would let each file's cache of metadata grow to 32 MiB.
METADATA_BYTES = 1 << 18
# One call into h5py reads this much, or one chunk.
STEP_BYTES = 1 << 20
_open: "Recent[Address, Any]" = Recent(MAX_OPEN)


@dataclass(frozen=True)
class Address:
    """What it takes to open a dataset again."""

    #: Its own file, and then any that hold its data.
    files: tuple[StoredFile, ...]
    name: str
    plugins: bool = False
    #: The folder in which relative names of those other files are looked up first.
    prefix: str | None = None

    def import_libraries(self) -> Any:
        if self.plugins:
            import_extra("hdf5plugin", "formats", f"The compression of {self.files[0].path}")
        return import_module("h5py")

    def check(self) -> None:
        # By name, as libhdf5 opens them: it reads a virtual dataset's lost source as fill values.
        for file in self.files:
            file.check_path()

    def open(self) -> Any:
        """The dataset, whose file closes with its last reference."""
        h5py = self.import_libraries()
        self.check()
        try:
            file = h5py.File(self.files[0].path, "r", rdcc_nbytes=0)
            config = file.id.get_mdc_config()
            config.set_initial_size = True
            config.initial_size = config.min_size = config.max_size = METADATA_BYTES
            file.id.set_mdc_config(config)
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            if self.prefix:
                access.set_virtual_prefix(self.prefix.encode(errors="surrogateescape"))
                access.set_efile_prefix(self.prefix.encode(errors="surrogateescape"))
            return h5py.Dataset(h5py.h5d.open(file.id, self.name.encode(), access), readonly=True)
        except Exception as error:  # h5py raises most types.
            raise SourceChangedError(
                f"{self.files[0].path} could be opened when its source was made, but not now: {error!s:.300}. "
                "Check its disk or mount, and that no program has it open for writing."
            ) from error

    def dataset(self) -> Any:
        if self not in _open and sum(len(address.files) for address in (self, *_open)) > MAX_DESCRIPTORS:
            _open.clear()
        return _open.use(self, Address.open)

    def grid(self, dataset: Any) -> Grid:
        # The elements of HDF5's array types become further axes.
        inner, chunks = dataset.dtype.shape, dataset.chunks or (1,) * dataset.ndim
        return Grid(self.files, self.name, dataset.shape + inner, chunks + inner, dataset.dtype.base)


def address_of(dataset: Any, label: str) -> Address:
    """Behind an external link, the file and the name are the target's."""
    import h5py

    file = dataset.file
    # After a soft link to an external one, libhdf5 reports a name that means something else in that file.
    own_name = dataset.name if member(file, dataset.name or "/") == dataset else file[dataset.ref].name
    plugins = False
    plist = dataset.id.get_create_plist()
    for code, _, _, name in map(plist.get_filter, range(plist.get_nfilters())):
        # Codes below 256 are libhdf5's own, and h5py brings LZF.
        if code >= 256 and code != h5py.h5z.FILTER_LZF:
            import_extra("hdf5plugin", "formats", f"The compression of {label}")
            plugins = True
        if not h5py.h5z.filter_avail(code):
            raise DataError(
                f"{label} needs the HDF5 filter {code} ({name.decode(errors='replace'):.60}), which "
                "neither h5py nor hdf5plugin has. Set HDF5_PLUGIN_PATH to its folder, or use gzip instead."
            )
    return Address((StoredFile.at(file.filename),), own_name, plugins)


def member(group: Any, name: str) -> Any:
    """None for a link that leads nowhere, or round in a circle."""
    import h5py

    try:
        return group.get(name)
    except RuntimeError:
        if isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise
        return None


def close_all() -> None:
    _open.clear()


class ThroughH5py(Tiled):
    def __init__(self, address: Address, label: str, dataset: Any, order: tuple[int, ...]) -> None:
        super().__init__(address.grid(dataset), label, order)
        self.address, self.ndim, self.decoded = address, dataset.ndim, True
        # The size of a ragged element is unknown until it is read.
        self.cells = 64 if self.dtype.hasobject else max(1, STEP_BYTES // self.dtype.itemsize)
        self.scratch_bytes = LIBRARY_BYTES + 2 * max(STEP_BYTES, self.chunk_bytes) + 2 * self.chunk_bytes

    def prepare(self) -> None:
        self.address.import_libraries()

    @contextmanager
    def _decoding(self, low: int, high: int) -> Iterator[Any]:
        dataset = self.address.dataset()
        with reading(self.label):
            try:
                yield dataset
            except OSError as error:
                # libhdf5 gives no number for a failure in the file of an external dataset.
                if error.errno or "external raw data file" in str(error):
                    raise storage_failure(self.label, error) from error
                raise self.corrupt(low, high, error) from error
            except Exception:
                self.address.check()
                raise

    def read_box(self, box: Box) -> AnyArray:
        stored = tuple(box[self.order.index(axis)] for axis in range(len(box)))
        with self._decoding(box[0].start, box[0].stop) as dataset:
            values: AnyArray = dataset[stored[: self.ndim]][..., *stored[self.ndim :]]
        return values.transpose(self.order)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        if not out.size:
            return
        # Each call into h5py is costly, so neighbouring chunks are read together.
        touched, where = np.unique(rows // self.chunk_rows, return_inverse=True)
        most = max(1, self.cells // (self.chunk_rows * math.prod(self.shape[1:])))
        begins = (np.diff(touched, prepend=-2) > 1) | (touched % most == 0)
        for _, positions in grouped(begins.cumsum()[where]):
            some = rows[positions]
            low, high = int(some.min()), int(some.max()) + 1
            pick = slice(None) if np.array_equal(some, np.arange(low, high)) else some - low
            for across in boxes.cover(self.shape[1:], self.chunks[1:], self.cells // (high - low)):
                out[positions, *across] = self.read_box((slice(low, high), *across))[pick]
        self.address.check()
