"""The speed that users feel: through `fit` and the adapters, at start-up, and on the command line."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shmfeed
from benchmarks import data
from benchmarks.peers import FOREVER, WORKERS, Workload, ours, peer, py_dataset, tf_dataset
from benchmarks.player import family
from benchmarks.race import Contestant, Trial, alone, endless, race, streaming, timings, touch
from benchmarks.sharing import reader, served, together
from benchmarks.suite import Table, benchmark, number, options
from benchmarks.workloads import filled, mapped, shuffled_rows, user_code
from shmfeed.plan.estimates import TASK_SECONDS

BACKENDS = ("tensorflow", "jax", "torch")


def fitting(heavy: bool, arguments: Callable[[], dict[str, Any]]) -> Trial:
    """One `fit` that never ends, in a thread. A trial reads the times at which its steps ended."""
    import keras
    from keras import layers

    body = [layers.Conv2D(16, 5, 4, activation="relu"), layers.Conv2D(32, 3, activation="relu")]
    head = [layers.Rescaling(1 / 255), *body, layers.GlobalAveragePooling2D()] if heavy else []
    head = head or [layers.Cropping2D(60), layers.Rescaling(1 / 255), layers.Flatten()]
    model = keras.Sequential([keras.Input(data.IMAGE, dtype="uint8"), *head, layers.Dense(10)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: ends.append(time.perf_counter()))
    given, failure = arguments(), Future[None]()

    def fit() -> None:
        try:
            model.fit(**given, epochs=FOREVER, callbacks=[clock], verbose=0)
        except Exception as error:
            failure.set_exception(error)

    def wait(seconds: float, steps: int) -> int:
        first = len(ends)
        time.sleep(seconds)
        while len(ends) < first + steps:
            if failure.done():
                failure.result()
            time.sleep(0.02)
        return first

    def trial(seconds: float) -> float:
        wait(seconds / 4, 2)
        timed = ends[wait(seconds, 3) :]
        return (len(timed) - 1) / (timed[-1] - timed[0])

    threading.Thread(target=fit, daemon=True).start()
    wait(0, 3)
    return trial


def _fit(name: str, backend: str, heavy: bool, arguments: Callable[[], Any], kind: str = "") -> Contestant:
    return Contestant(name, partial(fitting, heavy, arguments), ["keras"], kind, backend)


def _from_feed(work: Workload) -> dict[str, Any]:
    return {"x": shmfeed.start(work.pipeline(), workers=WORKERS).keras()}


@benchmark
def fit_small() -> Iterator[Table]:
    work = shuffled_rows(data.hdf5())
    endless_epoch = {"steps_per_epoch": FOREVER, "shuffle": False}
    for backend in BACKENDS:
        enter = partial(_fit, backend=backend, heavy=False)
        contestants = [
            enter("shmfeed", arguments=partial(_from_feed, work)),
            enter(
                "Keras processes, tuned",
                kind="processes",
                arguments=lambda: {"x": py_dataset(work.batch, None, WORKERS), **endless_epoch},
            ),
            enter(
                "tf.data, tuned",
                kind="threads",
                arguments=lambda: {"x": tf_dataset(work, WORKERS), **endless_epoch},
            ),
        ]
        title = f"fit with a small model on {backend}, shuffled 128x128x3 uint8 rows, batch 64"
        yield race(title, contestants, unit="rows", per_step=64, targets={"any": "over 1x", "processes": "2x"})


@benchmark
def fit_heavy() -> Iterator[Table]:
    path = data.hdf5()

    def in_memory() -> dict[str, Any]:
        x, y = (np.array(each[:8192]) for each in mapped(path))
        return {"x": x, "y": y, "batch_size": 64}

    for backend in BACKENDS:
        contestants = [
            _fit("shmfeed", backend, True, partial(_from_feed, shuffled_rows(path))),
            _fit("arrays in memory", backend, True, in_memory),
        ]
        title = f"fit with a model that is the bottleneck, on {backend}"
        yield race(title, contestants, unit="rows", per_step=64, targets={"arrays in memory": "0.97x"}, seconds=1)


@benchmark
def adapters() -> Iterator[Table]:
    work = shuffled_rows(data.hdf5())

    def through(name: str, module: str, adapt: Callable[[Any], Iterator[Any]]) -> Contestant:
        return Contestant(name, lambda: streaming(adapt(shmfeed.start(work.pipeline(), workers=WORKERS))), [module])

    contestants = [
        ours(work.pipeline, "shmfeed, plain loop"),
        through("shmfeed, tf_dataset()", "tensorflow", lambda feed: feed.tf_dataset().repeat().as_numpy_iterator()),
        through("shmfeed, torch()", "torch", lambda feed: endless(feed.torch())),
        served("shmfeed, named server, 1 client", work, [reader]),
        served("shmfeed, named server, 4 clients in total", work, [reader] * 4),
        peer("tf.data, tuned", work),
        peer("DataLoader, tuned", work),
    ]
    yield race("Each interface, shuffled 128x128x3 uint8 rows, batch 64", contestants, unit="rows", per_step=64)


def _waits(work: Workload, pause: float, steps: int) -> list[float]:
    """The microseconds in each `next`, for a consumer that pauses between them."""
    waits = []
    with shmfeed.start(work.pipeline(), workers=WORKERS) as feed:
        batches = endless(feed)
        for _ in range(steps):
            start = time.perf_counter()
            batch = next(batches)
            waits.append((time.perf_counter() - start) * 1e6)
            touch(batch)
            time.sleep(pause)
    return waits


@benchmark
def latency() -> Iterator[Table]:
    steps = options.pick(60, 30)
    shapes = {"2 KB": (32, 16), "3 MB": (64, 64, 64, 3), "19 MB": (32, 224, 224, 3)}
    cases = {
        name: lambda shape=shape: statistics.median(_waits(filled(shape, 1000), 0.006, steps)[10:])
        for name, shape in shapes.items()
    }
    yield timings("Taking a ready batch, 6 ms after the last", "µs", cases, "Target: 100 µs.")
    short = filled(shapes["3 MB"], 10, effort=50_000)
    cases = {
        "the first batch of an epoch": lambda: statistics.median(_waits(short, 0.01, steps)[10::10]),
        "a batch in mid-epoch": lambda: statistics.median(_waits(short, 0.01, steps)[15::10]),
    }
    yield timings("The turn of an epoch, with batches that take milliseconds to make", "µs", cases, "Target: no stall.")


def _python_ms(code: str) -> float:
    timed = f"import time; start = time.perf_counter(); {code}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", timed])) * 1e3


@benchmark
def connect() -> Iterator[Table]:
    server = uuid.uuid4().hex[:8]
    cases = {
        "import numpy, zmq": partial(_python_ms, "import numpy, zmq"),
        "import shmfeed": partial(_python_ms, "import shmfeed"),
        "import shmfeed and connect": partial(_python_ms, f"import shmfeed; shmfeed.connect({server!r})"),
    }
    with shmfeed.start(filled((32, 16), 100).pipeline(), workers=WORKERS, name=server):
        table = timings("Import and connect", "ms", cases, "Target: at most 50 ms more than NumPy and pyzmq.")
    yield table


@benchmark
def commands() -> Iterator[Table]:
    def seconds(*arguments: str) -> float:
        with tempfile.TemporaryDirectory(dir=options.data) as scratch:
            environment = {**os.environ, "SHMFEED_CACHE": f"{scratch}/cache"}
            start = time.perf_counter()
            subprocess.run(arguments, cwd=scratch, env=environment, check=True, capture_output=True)
            return time.perf_counter() - start

    def fill(call: str, ending: str) -> list[str]:
        source = f"shmfeed.{call}(sys.argv[1]{', axis=0' * (ending == 'mat')})"
        code = f"import shmfeed, sys; next(iter(shmfeed.start(shmfeed.Pipeline({source}, 64, shuffle=True))))"
        return [sys.executable, "-c", code, data.other(ending)]

    program = shutil.which("shmfeed", path=Path(sys.executable).parent) or "shmfeed"
    cases = {
        "inspect, 1.5 GB of HDF5": [program, "inspect", data.hdf5()],
        "inspect, 2 GB of gzip HDF5": [program, "inspect", data.gzip()],
        "repack, 0.5 GB of gzip HDF5": [program, "repack", data.gzip(0.5e9), "-o", "copy.h5"],
        "first batch with an empty cache, 100 MB as .npz": fill("arrays", "npz"),
        "first batch with an empty cache, 100 MB as .mat": fill("arrays", "mat"),
        "first batch with an empty cache, 100 MB as CSV": fill("table", "csv"),
        "first batch with an empty cache, 100 MB as Parquet": fill("table", "parquet"),
    }
    rows = [[name, number(seconds(*arguments))] for name, arguments in cases.items()]
    yield Table("Commands, and filling the disk cache", ["case", "seconds, one run"], rows)


def _loop_load(workers: int, clients: int, seconds: float) -> list[str]:
    """Each batch sleeps for longer than a group may take, so that it is a task of its own."""

    def batch(step: int) -> Any:
        time.sleep(TASK_SECONDS)
        return (np.zeros(8),)

    server = uuid.uuid4().hex[:8]
    feeds = []
    pipeline = user_code(batch, batch, 8, 10**7).pipeline
    starts = [partial(reader, server, rank=rank, world_size=clients) for rank in range(clients)]
    trial = together(starts, lambda: feeds.append(shmfeed.start(pipeline(), workers=workers, name=server)))
    trial(seconds / 2)
    before = feeds[0].stats()
    process = family(before.pid)[0]
    cpu = -sum(process.cpu_times()[:2])
    rate = trial(seconds)
    cpu += sum(process.cpu_times()[:2])
    tasks = feeds[0].stats().batches_made - before.batches_made
    return [
        number(rate),
        number(workers / TASK_SECONDS),
        number(cpu / tasks * 1e6),
        number(tasks / max(cpu, 0.01)),
    ]


@benchmark
def loop() -> Iterator[Table]:
    header = [
        "workers",
        "clients",
        "tasks a second",
        "if all workers were busy",
        "server CPU a task, µs",
        "tasks a second of server CPU",
    ]
    table = Table(
        "The server's loop, with tasks that sleep",
        header,
        notes=["Target: 20,000 tasks a second of server CPU."],
    )
    for workers, clients in options.pick([(1, 1), (8, 1), (32, 1), (64, 1), (64, 8)], [(1, 1), (4, 2)]):
        figures = alone(partial(_loop_load, workers, clients, options.pick(2, 0.2)))
        table.rows.append([str(workers), str(clients), *figures])
    yield table
