"""Real formats: compressed chunks, images, a cold cache, and the memory that each takes."""

import glob
import os
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

import shmfeed
from benchmarks import data
from benchmarks.contiguous import WITHIN_BUDGET, race_rows
from benchmarks.footprint import feeding, footprint
from benchmarks.peers import WORKERS, Batch, Workload, peer, tuned
from benchmarks.race import Contestant, Trial, race, streaming, touch
from benchmarks.suite import MB, Table, benchmark
from benchmarks.workloads import opened, picks, shuffled_rows, source

SIZE = (224, 224)
BY_ROW = "DataLoader, tutorial"


@cache
def _chunk_table(path: str) -> tuple[int, list[tuple[int, int]], Any]:
    rows, labels = opened(path)
    places: list[tuple[int, int]] = []
    rows.id.chunk_iter(lambda chunk: places.append((chunk.size, chunk.byte_offset)))
    return os.open(path, os.O_RDONLY), places, labels[:].reshape(-1, data.CHUNK_ROWS)


def whole_chunks(path: str, inflate: Callable[[bytes], Any]) -> Workload:
    """Tuned peers join two random chunks, and inflate them outside h5py's lock and the GIL."""

    def batch(step: int) -> Batch:
        descriptor, places, labels = _chunk_table(path)
        chosen = picks(len(places), 64 // data.CHUNK_ROWS, step)
        parts = [np.frombuffer(inflate(os.pread(descriptor, *places[index])), "uint8") for index in chosen]
        return np.concatenate(parts).reshape(-1, *data.IMAGE), labels[chosen].ravel()

    return replace(shuffled_rows(path), batch=batch)


@benchmark
def gzip() -> Iterator[Table]:
    import deflate

    path, chunk_bytes = data.gzip(), data.CHUNK_ROWS * int(np.prod(data.IMAGE))
    work = whole_chunks(path, partial(zlib.decompress, bufsize=chunk_bytes))
    fastest = whole_chunks(path, lambda chunk: deflate.zlib_decompress(chunk, chunk_bytes))
    bound = replace(peer("tf.data, tuned", fastest), name="tf.data, tuned, with libdeflate", kind="")
    contestants = [*tuned(work), bound, peer(BY_ROW, work)]
    ratio = work.rows * np.prod(data.IMAGE) / os.path.getsize(path)
    title = f"Shuffled 128x128x3 photo-like rows, batch 64, 2 GB of HDF5 that gzip shrinks {ratio:.1f} times"
    targets = {"any": "2x", BY_ROW: "25x", bound.name: "none, as it borrows shmfeed's decoder"}
    table = race_rows(title, contestants, targets=targets, seconds=1, warm=1.5)
    table.notes.append("Tuned peers make a batch from two whole chunks, which is not a true shuffle.")
    yield table


def _labelled(folder: str) -> tuple[list[str], Any]:
    paths = sorted(glob.glob(f"{folder}/*/*.jpg"))
    return paths, np.array([int(os.path.basename(os.path.dirname(path))) for path in paths], "int32")


def photos(size: tuple[int, int]) -> Workload:
    folder = data.jpegs()
    paths, labels = _labelled(folder)

    def sample(index: int) -> Batch:
        from PIL import Image

        return np.array(Image.open(paths[index]).convert("RGB").resize(size[::-1], Image.BILINEAR)), labels[index]

    def batch(step: int) -> Batch:
        import cv2

        cv2.setNumThreads(0)
        chosen, images = picks(len(paths), 32, step), np.empty((32, *size, 3), "uint8")
        for image, index in zip(images, chosen, strict=True):
            cv2.resize(cv2.imread(paths[index], cv2.IMREAD_COLOR_RGB), size[::-1], dst=image)
        return images, labels[chosen]

    def pipeline() -> Any:
        return shmfeed.Pipeline(shmfeed.images(folder, size=size), 32, shuffle=True)

    return Workload(len(paths), 32, sample, batch, pipeline)


@benchmark
def jpeg() -> Iterator[Table]:
    work, (paths, labels) = photos(SIZE), _labelled(data.jpegs())

    def native() -> Trial:
        import tensorflow as tf

        def load(path: Any, label: Any) -> Batch:
            image = tf.io.decode_jpeg(tf.io.read_file(path), 3, dct_method="INTEGER_FAST")
            return tf.cast(tf.image.resize(image, SIZE), tf.uint8), label

        files = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths)).repeat()
        batches = files.map(load, num_parallel_calls=WORKERS, deterministic=False).batch(32)
        return streaming(batches.prefetch(4).as_numpy_iterator())

    contestants = [
        *tuned(work),
        Contestant("tf.data, its own ops", native, ["tensorflow"], "threads"),
        peer(BY_ROW, work),
    ]
    title = "500x375 JPEG files to 224x224, batch 32 (tuned peers use OpenCV, and the tutorial Pillow)"
    yield race(title, contestants, unit="images", per_step=32, targets={"any": "1.2x", BY_ROW: "2x"})


def _cold(path: str, size: int) -> Table:
    pipeline, megabytes = shuffled_rows(path, size).pipeline, os.path.getsize(path) / MB

    def epoch(_: float) -> float:
        # A new server each time, since a mapped page cannot be dropped, nor a block kept in the arena.
        data.evict(path)
        with shmfeed.start(pipeline(), workers=WORKERS) as feed:
            start = time.perf_counter()
            for batch in feed:
                touch(batch)
            return megabytes / (time.perf_counter() - start)

    def in_order(_: float) -> float:
        data.evict(path)
        start = time.perf_counter()
        data.warm(path)
        return megabytes / (time.perf_counter() - start)

    contestants = [Contestant("shmfeed", lambda: epoch), Contestant("a sequential read", lambda: in_order)]
    title = f"One shuffled epoch of {os.path.basename(path)} from a cold cache, batch {size}"
    return race(title, contestants, unit="MB", targets={"a sequential read": "0.8x"})


@benchmark
def cold() -> Iterator[Table]:
    yield _cold(data.hdf5(), 64)
    yield _cold(data.hdf5(1e9, (64,), "float32"), 1024)


@benchmark
def format_memory() -> Iterator[Table]:
    columns = [f"c{index}" for index in range(32)]
    sources = {
        "HDF5": partial(source, data.hdf5()),
        "HDF5, gzip": partial(source, data.gzip()),
        "HDF5, 256 B rows": partial(source, data.hdf5(1e9, (64,), "float32")),
        ".npy": partial(source, data.npy()),
        ".npz, compressed": partial(shmfeed.arrays, data.other("npz")),
        ".mat, v7": partial(shmfeed.arrays, data.other("mat"), axis=0),
        "NetCDF 3": partial(shmfeed.arrays, data.other("nc"), "x"),
        "JPEG": partial(shmfeed.images, data.jpegs(), size=SIZE),
        "CSV": partial(shmfeed.table, data.other("csv"), columns),
        "Parquet": partial(shmfeed.table, data.other("parquet"), columns),
    }
    entries = [
        (feeding(f"shmfeed, {name}", lambda make=make: shmfeed.Pipeline(make(), 64, shuffle=True)), [1, 32])
        for name, make in sources.items()
    ]
    yield footprint("Memory for each format", entries, WITHIN_BUDGET, settle=False)
    entry = feeding("shmfeed, HDF5, gzip", shuffled_rows(data.gzip()).pipeline, "600MiB"), [32]
    yield footprint("Memory under a budget that holds the window", [entry], "Target: 600 MiB (629 MB).", settle=False)
