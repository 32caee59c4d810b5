"""Each kind of source through each interface, beside that interface's fastest peer, on shapes used nowhere else."""

import itertools
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

import shmfeed
from benchmarks import data
from benchmarks.formats import photos, whole_chunks
from benchmarks.interfaces import BACKENDS
from benchmarks.peers import FOREVER, PEERS, WORKERS, Batch, Indexed, Workload, collate, tf_dataset
from benchmarks.player import Player
from benchmarks.race import Trial, endless, run, streaming
from benchmarks.sharing import loaders, reader, served
from benchmarks.suite import Table, benchmark, number, options
from benchmarks.workloads import picks, shuffled_rows, user_code


@cache
def _frame(path: str) -> tuple[Any, Any]:
    import pyarrow.csv

    values = np.stack([column.to_numpy() for column in pyarrow.csv.read_csv(path).columns], 1, dtype="float32")
    return np.ascontiguousarray(values[:, 1:]), values[:, 0].copy()


def _table(path: str, size: int) -> Workload:
    """Peers have the whole table in memory."""

    def batch(step: int) -> Batch:
        return tuple(each.take(picks(len(each), size, step), axis=0) for each in _frame(path))

    def pipeline() -> Any:
        return shmfeed.Pipeline(shmfeed.table(path, ([f"c{n}" for n in range(1, 32)], "c0")), size, shuffle=True)

    return Workload(0, size, batch, batch, pipeline)


def _spectrum(index: int) -> Batch:
    signal = np.sin(np.arange(4000, dtype="float32") * (index % 97))
    return np.abs(np.fft.rfft(signal.reshape(10, 400))), np.float32(index % 2)


def _spectra(step: int) -> Batch:
    return collate([_spectrum(step * 24 + row) for row in range(24)])


def workloads() -> dict[str, Workload]:
    code = user_code(_spectrum, _spectra, 24, 5000)

    def samples() -> Any:
        return shmfeed.Pipeline(shmfeed.samples(Indexed(_spectrum, code.rows)), 24, shuffle=True)

    def generator() -> Any:
        shards = shmfeed.generator(lambda shard: map(_spectra, itertools.count(shard)), shards=[0, 1], steps=5000)
        return shmfeed.Pipeline(shards, shuffle=False)

    return {
        "HDF5, 3 MB of 13x7 rows": shuffled_rows(data.hdf5(3e6, (13, 7), "float32"), 50),
        "HDF5, 1 GB of 75x100x5 rows": shuffled_rows(data.hdf5(1e9, (75, 100, 5), "int16"), 20),
        "gzip HDF5": whole_chunks(data.gzip(), zlib.decompress),
        "JPEG to 96x128": photos((96, 128)),
        "CSV": _table(data.other("csv"), 500),
        "batches of spectra": code,
        "samples of spectra": replace(code, pipeline=samples),
        "generator of spectra": replace(code, pipeline=generator),
    }


def _fitting(work: Workload, dataset: Any) -> Trial:
    """A trial is a `fit` that stops itself, with a model that looks at 8 values of each row."""
    import keras

    x = work.batch(0)[0]
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    few = keras.ops.cast(keras.layers.Flatten(dtype=x.dtype.name)(inputs)[:, :8], "float32")
    model = keras.Model(inputs, keras.layers.Dense(1, "tanh")(few))
    model.compile("sgd", "mse")

    def trial(seconds: float) -> float:
        ends: list[float] = []

        def note(step: int, logs: Any) -> None:
            ends.append(time.perf_counter())
            model.stop_training = len(ends) > 8 and ends[-1] > ends[2] + 1.3 * seconds

        clock = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        model.fit(dataset, steps_per_epoch=FOREVER, callbacks=[clock], shuffle=False, verbose=0)
        # The first steps were read ahead.
        timed = ends[len(ends) // 3 :]
        return (len(timed) - 1) / (timed[-1] - timed[0])

    return trial


def _iterating(adapt: Callable[[Any], Iterator[Any]], rival: str) -> Callable[[Workload, Any], list[Trial]]:
    return lambda work, feed: [streaming(adapt(feed)), streaming(PEERS[rival][0](work, WORKERS))]


def _through_fit(work: Workload, feed: Any) -> list[Trial]:
    return [_fitting(work, feed.keras()), _fitting(work, tf_dataset(work, WORKERS))]


def _cell(work: Workload, enter: Callable[[Workload, Any], list[Trial]], seconds: float, runs: int) -> list[float]:
    work.batch(0)
    with shmfeed.start(work.pipeline(), workers=WORKERS) as feed:
        trials = enter(work, feed)
        rates = [[trial(seconds) for trial in trials] for _ in range(runs + 1)]
    return [statistics.median(each) for each in zip(*rates[1:], strict=True)]


INTERFACES = {
    "loop / Grain threads": ("grain", "jax", _iterating(endless, "Grain threads, tuned")),
    "tf_dataset() / tf.data": (
        "tensorflow",
        "jax",
        _iterating(lambda feed: feed.tf_dataset().repeat().as_numpy_iterator(), "tf.data, tuned"),
    ),
    "torch() / DataLoader": ("torch", "jax", _iterating(lambda feed: endless(feed.torch()), "DataLoader, tuned")),
    **{f"fit on {backend} / tf.data": ("keras", backend, _through_fit) for backend in BACKENDS},
}


@benchmark
def matrix() -> Iterator[Table]:
    works, seconds, runs = workloads(), options.pick(0.3, 0.05), options.runs
    columns: dict[str, list[list[float]]] = {}
    for name, (module, backend, enter) in INTERFACES.items():
        if options.wants(name):
            with Player([module], backend=backend) as player:
                cells = (partial(_cell, work, enter, seconds, runs) for work in works.values())
                columns[name] = [player.use(lambda _, cell=cell: cell()) for cell in cells]
    for count in filter(lambda _: options.wants("daemon"), (1, 4)):
        column = columns[f"daemon, {count} / {count} DataLoader"] = []
        for work in works.values():
            pair = served("daemon", work, [reader] * count), replace(loaders(count, work), name="no daemon")
            scores = run(pair, seconds, 3 * seconds, runs)
            column.append([statistics.median(score.rates or [float("nan")]) for score in scores.values()])
    rows = [
        [source, *(f"{number(column[row][0])} ({column[row][0] / column[row][1]:.2f}x)" for column in columns.values())]
        for row, source in enumerate(works)
    ]
    yield Table("Batches a second, and the ratio to the peer after the slash", ["source", *columns], rows)
