"""HDF5 datasets that no fast path understands, read through h5py."""

import math
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from shmfeed.errors import import_extra
from shmfeed.formats.array import AnyArray, Array, Box, CorruptError, Indices, Piece
from shmfeed.formats.container import native, reading
from shmfeed.formats.converted import grouped
from shmfeed.formats.flat import boxes
from shmfeed.storage.files import SourceChangedError, StoredFile, storage_failure

# What libhdf5 adds to a worker, with MAX_OPEN files open.
LIBRARY_BYTES = 5 << 20
MAX_OPEN = 4
# libhdf5 would let each file's cache of metadata grow to 32 MiB.
METADATA_BYTES = 1 << 18
# One call into h5py reads this much, or one chunk.
STEP_BYTES = 1 << 20
_open: "OrderedDict[Address, Any]" = OrderedDict()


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
        if self not in _open:
            # A virtual dataset holds a descriptor for each of its files.
            while _open and (len(_open) >= MAX_OPEN or sum(len(a.files) for a in (self, *_open)) > 96):
                _open.popitem(last=False)
            _open[self] = self.open()
        _open.move_to_end(self)
        return _open[self]


def close_all() -> None:
    _open.clear()


class Tiled(Array):
    """An array stored in chunks. `order` gives the stored axis behind each of ours; `chunks` is in ours."""

    def __init__(
        self,
        address: Address,
        label: str,
        stored_shape: tuple[int, ...],
        stored_chunks: tuple[int, ...],
        dtype: np.dtype[Any],
        order: tuple[int, ...],
    ) -> None:
        self.address, self.path, self.label, self.order = address, address.files[0].path, label, order
        self.shape = tuple(stored_shape[axis] for axis in order)
        self.chunks = tuple(stored_chunks[axis] for axis in order)
        self.stored_dtype, self.dtype = dtype, native(dtype)
        self.chunk_rows = max(1, min(self.chunks[0], len(self)))
        self.chunk_bytes = math.prod(self.chunks) * dtype.itemsize

    @abstractmethod
    def read_box(self, box: Box) -> AnyArray:
        """The values of a box that begins where a chunk does."""

    def origin(self) -> tuple[Sequence[StoredFile], str]:
        return self.address.files, f"{self.address.name} {self.order}"

    def pieces(self, cells: int) -> Iterator[Piece]:
        for box in boxes(self.shape, self.chunks, cells):
            try:
                yield box, self.read_box(box)
            except CorruptError:
                # Chunk by chunk, so that only the rows of the bad ones are lost.
                for part in boxes([side.stop - side.start for side in box], self.chunks, 1):
                    chunk = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(box, part, strict=True))
                    try:
                        yield chunk, self.read_box(chunk)
                    except CorruptError as error:
                        yield chunk, error

    def corrupt(self, low: int, high: int, cause: object) -> CorruptError:
        self.address.check()
        height = self.chunks[0]
        first, last = low - low % height, min(high + -high % height, len(self)) - 1
        return CorruptError(
            f"{self.label} has a corrupt chunk in rows {first} to {last}: {cause}. "
            'Copy or write the file again, or pass on_error="skip" to train without them.'
        )


class ThroughH5py(Tiled):
    def __init__(self, address: Address, label: str, dataset: Any, order: tuple[int, ...]) -> None:
        # The elements of HDF5's array types become further axes.
        dtype, inner = dataset.dtype.base, dataset.dtype.shape
        self.ndim = dataset.ndim
        chunks = dataset.chunks or (1,) * self.ndim
        super().__init__(address, label, dataset.shape + inner, chunks + inner, dtype, order)
        self.decoded = True
        # The size of a ragged element is unknown until it is read.
        self.cells = 64 if dtype.hasobject else max(1, STEP_BYTES // dtype.itemsize)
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
            for across in boxes(self.shape[1:], self.chunks[1:], self.cells // (high - low)):
                out[positions, *across] = self.read_box((slice(low, high), *across))[pick]
        self.address.check()
