"""Generated files, made once and kept. A few random blocks repeat, so that they are quick to write."""

import io
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suite import options

IMAGE = (128, 128, 3)
CHUNK_ROWS = 32
BLOCK_BYTES = 16 << 20


def cached(name: str, write: Callable[[Path], None]) -> str:
    path = options.data / name
    if not path.exists():
        partial = path.with_name("partial-" + name)
        shutil.rmtree(partial, ignore_errors=True)
        write(partial)
        # Writing back would disturb the timing, and dirty pages cannot be dropped for a cold read.
        os.sync()
        partial.rename(path)
    return str(path)


def warm(path: str) -> str:
    """Reads the file in order, which leaves it in the page cache."""
    buffer = bytearray(BLOCK_BYTES)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return path


def evict(path: str) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def count(size: float, shape: tuple[int, ...], dtype: str = "uint8") -> int:
    """The rows in about `size` bytes, or in a little with --quick."""
    row = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return max(int(options.pick(size, size / 50)) // row // 64, 2) * 64


def labels(rows: int) -> Any:
    return (np.arange(rows) % 10).astype("int32")


def _fill(array: Any) -> None:
    rows = min(max(BLOCK_BYTES // array[0].nbytes, 1), len(array))
    block = np.random.default_rng(0).integers(0, 256, (rows, *array.shape[1:]), "uint8").astype(array.dtype)
    for start in range(0, len(array), rows):
        array[start : start + rows] = block[: len(array) - start]


def _name(shape: tuple[int, ...], ending: str) -> str:
    return "x".join(map(str, shape)) + ending


def hdf5(size: float = 1.5e9, shape: tuple[int, ...] = IMAGE, dtype: str = "uint8") -> str:
    """Contiguous rows "x" and their labels "y"."""
    import h5py

    whole = (count(size, shape, dtype), *shape)

    def write(path: Path) -> None:
        with h5py.File(path, "w") as file:
            _fill(file.create_dataset("x", whole, dtype))
            file["y"] = labels(whole[0])

    return warm(cached(_name(whole, f"-{dtype}.h5"), write))


def npy(size: float = 1.5e9) -> str:
    whole = (count(size, IMAGE), *IMAGE)
    return warm(cached(_name(whole, ".npy"), lambda path: _fill(np.lib.format.open_memmap(path, "w+", "u1", whole))))


def sparse(shape: tuple[int, ...] = IMAGE, dtype: str = "uint8") -> str:
    """A .npy file of 200 GB that takes no room on the disk."""
    whole = (int(200e9) // (int(np.prod(shape)) * np.dtype(dtype).itemsize), *shape)
    return cached(_name(whole, "-sparse.npy"), lambda path: np.lib.format.open_memmap(path, "w+", dtype, whole))


def photos(rows: int, height: int, width: int) -> Any:
    """Smooth shapes under a little noise, which gzip shrinks about 2.3 times."""
    import cv2

    rng = np.random.default_rng(0)
    coarse = rng.integers(10, 240, (rows, 4, 4, 3), "uint8")
    smooth = np.stack([cv2.resize(each, (width, height)) for each in coarse])
    return smooth // 4 * 4 + 4 * (rng.random(smooth.shape, "float32") < 0.12).astype("uint8")


def gzip(size: float = 2e9) -> str:
    import h5py

    whole = (count(size, IMAGE), *IMAGE)

    def write(path: Path) -> None:
        chunks = [zlib.compress(each, 4) for each in np.split(photos(8 * CHUNK_ROWS, *IMAGE[:2]), 8)]
        with h5py.File(path, "w") as file:
            rows = file.create_dataset("x", whole, "uint8", chunks=(CHUNK_ROWS, *IMAGE), compression="gzip")
            for index in range(whole[0] // CHUNK_ROWS):
                rows.id.write_direct_chunk((index * CHUNK_ROWS, 0, 0, 0), chunks[index % 8])
            file["y"] = labels(whole[0])

    return warm(cached(_name(whole, "-gzip.h5"), write))


def jpegs() -> str:
    """500x375 photos in 10 class folders: 1.5 GB once decoded to 224x224."""
    files = count(1.5e9, (224, 224, 3))

    def write(path: Path) -> None:
        from PIL import Image

        encoded = [io.BytesIO() for _ in range(32)]
        for buffer, photo in zip(encoded, photos(32, 375, 500), strict=True):
            grain = np.random.default_rng(0).integers(0, 12, (375, 500, 1), "uint8")
            Image.fromarray(photo + grain).save(buffer, "JPEG", quality=92)
        for index in range(files):
            (path / str(index % 10)).mkdir(parents=True, exist_ok=True)
            (path / str(index % 10) / f"{index}.jpg").write_bytes(encoded[index % 32].getvalue())

    folder = cached(f"{files}-photos", write)
    for path in Path(folder).glob("*/*.jpg"):
        path.read_bytes()
    return folder


def other(ending: str) -> str:
    """About 100 MB of 32 float32 columns, in the format of that file ending."""
    rows = count(1e8, (32,), "float32")

    def write(path: Path) -> None:
        import pyarrow.csv
        import pyarrow.parquet
        import scipy.io

        values = np.random.default_rng(0).integers(0, 1000, (rows, 32)).astype("float32") / 8
        table = pyarrow.table({f"c{index}": values[:, index] for index in range(32)})
        if ending == "csv":
            pyarrow.csv.write_csv(table, path)
        elif ending == "parquet":
            pyarrow.parquet.write_table(table, path)
        elif ending == "mat":
            scipy.io.savemat(path, {"x": values}, do_compression=True)
        elif ending == "npz":
            np.savez_compressed(path, x=values)
        else:
            with scipy.io.netcdf_file(path, "w") as file:
                file.createDimension("row", rows)
                file.createDimension("column", 32)
                file.createVariable("x", "f", ("row", "column"))[:] = values

    return warm(cached(f"{rows}x32.{ending}", write))
