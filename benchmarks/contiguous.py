"""Shuffled rows of contiguous arrays, and chosen rows of them."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import shmfeed
from benchmarks import data
from benchmarks.footprint import feeding, footprint
from benchmarks.peers import WORKERS, Batch, Workload, everyone, ours, peer, tuned
from benchmarks.race import Contestant, Trial, race, rate_of, streaming, timings, touch
from benchmarks.suite import Table, benchmark
from benchmarks.workloads import mapped, picks, shuffled_rows, source

TARGETS = {"any": "2x", "processes": "5x"}
WITHIN_BUDGET = "Target: shmfeed within its budget of 512 MiB (537 MB)."
race_rows = partial(race, unit="rows", per_step=64)


@benchmark
def rows() -> Iterator[Table]:
    title = "Shuffled 128x128x3 uint8 rows, batch 64, 1.5 GB of HDF5"
    yield race_rows(title, everyone(shuffled_rows(data.hdf5())), targets=TARGETS, warm=1)


@benchmark
def rows_6gb() -> Iterator[Table]:
    title = "Shuffled 128x128x3 uint8 rows, batch 64, 6 GB of HDF5"
    # Peers need this long to map every page.
    yield race_rows(title, tuned(shuffled_rows(data.hdf5(6e9))), targets=TARGETS, warm=3)


@benchmark
def row_sizes() -> Iterator[Table]:
    for shape, dtype in ((32, 32, 3), "uint8"), ((224, 224, 3), "float32"):
        work = shuffled_rows(data.hdf5(0.75e9, shape, dtype))
        yield race_rows(f"Shuffled {'x'.join(map(str, shape))} {dtype} rows, batch 64, 0.75 GB of HDF5", tuned(work))


@benchmark
def npy() -> Iterator[Table]:
    yield race_rows("Shuffled 128x128x3 uint8 rows, batch 64, 1.5 GB of .npy", tuned(shuffled_rows(data.npy())))


@benchmark
def map_batch() -> Iterator[Table]:
    work = shuffled_rows(data.hdf5(), transform=lambda x, y: (x / np.float32(255), y))
    yield race_rows("Shuffled 128x128x3 rows scaled to float32, batch 64", tuned(work))


@benchmark
def memory() -> Iterator[Table]:
    work = shuffled_rows(data.hdf5())
    entries = [
        (feeding("shmfeed", work.pipeline), [1, 8, 32, 64]),
        (feeding("shmfeed, sparse 200 GB file", shuffled_rows(data.sparse()).pipeline), [1, 8, 64]),
        (partial(peer, "DataLoader, tuned", work), [1, 8, 32]),
        (partial(peer, "DataLoader, tutorial", work), [1, 8, 32]),
        (partial(peer, "Keras processes, tuned", work), [1, 8, 32]),
    ]
    title = "Memory for shuffled 128x128x3 uint8 rows, batch 64"
    yield footprint(title, entries, WITHIN_BUDGET, "Target: at most 3 MB for each added worker.")


def first_batch_ms(pipeline: Callable[[], Any]) -> float:
    start = time.perf_counter()
    with shmfeed.start(pipeline(), workers=WORKERS) as feed:
        touch(next(iter(feed)))
        return (time.perf_counter() - start) * 1e3


@benchmark
def first_batch() -> Iterator[Table]:
    series = data.sparse((64,), "float32")
    pipelines = {
        "1.5 GB of HDF5": shuffled_rows(data.hdf5()).pipeline,
        "sparse 200 GB, 4 million rows": shuffled_rows(data.sparse()).pipeline,
        "sparse 200 GB, 781 million rows": shuffled_rows(series, 1024).pipeline,
        "sparse 200 GB, 781 million sliding samples": sliding_samples(series).pipeline,
    }
    cases = {name: partial(first_batch_ms, pipeline) for name, pipeline in pipelines.items()}
    yield timings("From opening the source to the first batch", "ms", cases, "Target: 1,000 ms.")


@benchmark
def tiny_rows() -> Iterator[Table]:
    for size in 0.2e9, 1e9:
        work = shuffled_rows(data.hdf5(size, (64,), "float32"), 1024)
        title = f"Shuffled 256 B rows, batch 1024, {size / 1e9:g} GB of HDF5"
        yield race(title, tuned(work), unit="rows", per_step=1024, targets={"any": "3x"})


def sliding_samples(path: str, length: int = 128) -> Workload:
    count = shuffled_rows(path).rows - length + 1

    def batch(step: int) -> Batch:
        windows = sliding_window_view(mapped(path)[0], (length, 64))[:, 0]
        return (windows[picks(count, 64, step)],)

    def pipeline() -> Any:
        series = shmfeed.arrays(path, None if path.endswith(".npy") else "x")
        return shmfeed.Pipeline(series.sliding(length), 64, shuffle=True)

    return Workload(count, 64, lambda index: (mapped(path)[0][index : index + length],), batch, pipeline)


@benchmark
def sliding() -> Iterator[Table]:
    path = data.hdf5(0.2e9, (64,), "float32")

    def timeseries() -> Trial:
        from keras.utils import timeseries_dataset_from_array

        dataset = timeseries_dataset_from_array(np.array(mapped(path)[0]), None, 128, batch_size=64, shuffle=True)
        return streaming(dataset.repeat().as_numpy_iterator())

    keras = Contestant("timeseries_dataset_from_array", timeseries, ["keras"], "threads", "tensorflow")
    contestants = [*tuned(sliding_samples(path)), keras]
    yield race_rows("Shuffled sliding samples of 32 KB, batch 64", contestants, unit="samples", targets={"any": "2x"})
    entry = feeding("shmfeed", sliding_samples(data.sparse((64,), "float32")).pipeline, None), [WORKERS]
    yield footprint("Memory for sliding over a sparse 200 GB file", [entry], WITHIN_BUDGET, settle=False)


@benchmark
def selection() -> Iterator[Table]:
    path = data.hdf5()
    work = shuffled_rows(path)
    mask = np.random.default_rng(0).random(work.rows) < 0.8
    weights = np.where(data.labels(work.rows) == 0, 9.0, 1.0)

    def balanced(epoch: int, rng: Any) -> Any:
        return rng.choice(len(weights), len(weights), p=weights / weights.sum())

    contestants = [
        ours(work.pipeline, "shmfeed, whole source"),
        ours(lambda: shmfeed.Pipeline(source(path)[mask], 64, shuffle=True), "shmfeed, random 80%"),
        ours(lambda: shmfeed.Pipeline(source(path), 64, order=balanced), "shmfeed, balanced order"),
    ]
    table = race_rows("Chosen 128x128x3 uint8 rows, batch 64", contestants, seconds=1)
    for each in contestants[1:]:
        share = rate_of(table, each.name) / rate_of(table, contestants[0].name)
        table.notes.append(f"{each.name}: {share:.0%} of the whole source's speed. Target: 90%.")
    yield table
