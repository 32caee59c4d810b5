"""People's own loading code, run unchanged."""

import glob
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shmfeed
from benchmarks import data
from benchmarks.footprint import feeding, footprint
from benchmarks.peers import WORKERS, Batch, Indexed, as_fit_reads, everyone, ours, peer, py_dataset, tuned
from benchmarks.player import Player
from benchmarks.race import Contestant, consume, endless, race, rate_of, streaming
from benchmarks.suite import MB, Table, benchmark, number, options, spread
from benchmarks.workloads import filled, shuffled_rows, user_code

BIG = (32, 224, 224, 3)
ALONE = "the code alone, in a plain loop"


@benchmark
def big_batches() -> Iterator[Table]:
    yield race("19 MB batches from user code", everyone(filled(BIG, 500)), targets={"processes": "5x"})


@benchmark
def small_batches() -> Iterator[Table]:
    yield race("2 KB batches from user code", tuned(filled((32, 16), 100_000)), targets={"any": "2x"})


@benchmark
def gil() -> Iterator[Table]:
    work = filled((32, 16), 10_000, effort=100_000)
    rivals = [peer(f"{name}, tuned", work) for name in ("DataLoader", "Keras processes", "SPDL", "plain loop")]
    table = race("Pure-Python work that holds the GIL", [ours(work.pipeline), *rivals])
    share = rate_of(table, "shmfeed") / rate_of(table, "plain loop, tuned") / WORKERS
    table.notes.append(f"shmfeed reaches {share:.0%} of perfect scaling on {WORKERS} cores. Target: 90%.")
    yield table


def _against_keras(title: str, paths: list[str], load: Callable[[str], Batch], pipeline: Callable[[], Any]) -> Table:
    def fetch(step: int) -> Batch:
        return load(paths[step % len(paths)])

    def keras(processes: bool) -> Any:
        return streaming(as_fit_reads(py_dataset(fetch, None, WORKERS, processes)))

    contestants = [
        ours(pipeline),
        Contestant("Keras processes", partial(keras, True), ["keras"], "processes"),
        Contestant("Keras threads", partial(keras, False), ["keras"], "threads"),
        Contestant(ALONE, lambda: streaming(map(load, endless(paths)))),
    ]
    table = race(title, contestants, targets={"any": "2x, or the limit of the code"})
    share = rate_of(table, "shmfeed") / rate_of(table, ALONE) / WORKERS
    table.notes.append(f"shmfeed reaches {share:.0%} of the code's limit, which is {WORKERS} plain loops.")
    return table


@benchmark
def cases() -> Iterator[Table]:
    import h5py

    files, rng = options.pick(100, 8), np.random.default_rng(0)

    def write_pickles(folder: Path) -> None:
        folder.mkdir()
        batch = np.empty(2, object)
        batch[0], batch[1] = rng.random((32, 96, 96, 3), "float32"), data.labels(32)
        for index in range(files):
            np.save(folder / f"{index}.npy", batch)

    def load_pickle(path: str) -> Batch:
        return tuple(np.load(path, allow_pickle=True))

    class Shuffling:
        def __init__(self, paths: list[str]) -> None:
            self.paths = paths

        def __len__(self) -> int:
            return len(self.paths)

        def __getitem__(self, index: int) -> Batch:
            return load_pickle(self.paths[index])

        def on_epoch_end(self) -> None:
            np.random.shuffle(self.paths)

    # Each file is listed several times, so that an epoch is as long as a real one.
    pickles = glob.glob(data.cached(f"{files}-pickles", write_pickles) + "/*.npy")
    pickles = [data.warm(path) for path in pickles] * 10
    yield _against_keras(
        "A Sequence over pickled .npy files of 3.5 MB, which shuffles its list",
        pickles,
        load_pickle,
        lambda: shmfeed.Pipeline(shmfeed.batches(Shuffling(pickles)), shuffle=False),
    )

    def write_pairs(folder: Path) -> None:
        folder.mkdir()
        for index in range(10 * files):
            for name, shape in ("input", (32, 33, 16)), ("output", (32, 4)):
                with h5py.File(folder / f"{index}_{name}.h5", "w") as file:
                    file["data"] = rng.random(shape, "float32")

    def load_pair(path: str) -> Batch:
        with h5py.File(path) as inputs, h5py.File(path.replace("_input.h5", "_output.h5")) as outputs:
            return tuple(inputs["data"][:].swapaxes(0, 1)), outputs["data"][:]

    pairs = glob.glob(data.cached(f"{10 * files}-pairs", write_pairs) + "/*_input.h5")
    yield _against_keras(
        "Small pairs of HDF5 files, split into 33 inputs",
        pairs,
        load_pair,
        lambda: shmfeed.Pipeline(shmfeed.files(pairs, load_pair), shuffle=False),
    )


def _holding(title: str, make: Callable[[], Callable[[int], Batch]], *notes: str) -> Table:
    """`make` builds the user's object in the trainer's process, as a script would."""

    def rival(name: str, workers: int) -> Contestant:
        def start() -> Any:
            fetch = make()
            return peer(name, user_code(fetch, fetch, 1, 1000), workers).start()

        return Contestant(name, start, peer(name, filled(BIG, 1)).imports)

    def pipeline() -> Any:
        return shmfeed.Pipeline(shmfeed.batches(Indexed(make(), 1000)), shuffle=False)

    rivals = [(partial(rival, f"{name}, tuned"), [8, 32]) for name in ("DataLoader", "Keras processes")]
    return footprint(title, [(feeding("shmfeed", pipeline), [8, 32]), *rivals], *notes)


@benchmark
def user_memory() -> Iterator[Table]:
    rows, strings = options.pick(500, 40), options.pick(1_000_000, 10_000)

    def with_array() -> Callable[[int], Batch]:
        held = np.ones((rows, *BIG[1:]), "float32")
        return lambda step: (held[np.random.default_rng(step).integers(rows, size=BIG[0])],)

    def with_strings() -> Callable[[int], Batch]:
        held = [f"photos/{index:040}.jpg" for index in range(strings)]
        return lambda step: (
            np.array([len(held[i]) for i in np.random.default_rng(step).integers(strings, size=1024)]),
        )

    title = "Memory for a Sequence that holds 300 MB and makes 19 MB batches"
    yield _holding(title, with_array, "Target: at most 4 MB for each added worker.")
    yield _holding("Memory for a Sequence that holds a million strings, and reads 1,024 a batch", with_strings)


def levels(player: Player) -> list[str]:
    processes = player.processes()
    return [number(player.memory() / MB), str(sum(each.num_fds() for each in processes)), str(len(processes))]


@benchmark
def epochs() -> Iterator[Table]:
    pipeline = shuffled_rows(data.hdf5(2e6, (64,), "float32"), 1024).pipeline

    def start() -> Callable[[int, int], Any]:
        import keras

        train, validation = (shmfeed.start(pipeline(), workers=WORKERS).keras() for _ in range(2))
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return lambda first, last: model.fit(
            train, validation_data=validation, initial_epoch=first, epochs=last, verbose=0
        )

    header = ["after epoch", "memory with the model's, MB", "descriptors", "processes"]
    table, done = Table("200 epochs of fit with validation", header, notes=["Target: all stay level."]), 0
    with Player(["keras"]) as player:
        player.keep(start)
        for mark in options.pick([10, 50, 100, 200], [2, 4]):
            player.use(lambda fit, first=done, last=mark: fit(first, last).epoch)
            table.rows.append([str(done := mark), *levels(player)])
    yield table


@benchmark
def busy() -> Iterator[Table]:
    workers, size, pause, seconds = options.pick(32, 4), 64, 0.01, options.pick(1.0, 0.1)
    shape = (128, 128, 4)
    batch_bytes = size * int(np.prod(shape))

    def sample(index: int) -> Batch:
        time.sleep(pause)
        return (np.zeros(shape, "uint8"),)

    def start(budget: int) -> Any:
        pipeline = shmfeed.Pipeline(shmfeed.samples(Indexed(sample, 10**6)), size, shuffle=False)
        return shmfeed.start(pipeline, workers=workers, memory=budget)

    def start_with_four_batches() -> tuple[Any, Any]:
        budget = 1 << 29
        # Page tables grow with the arena, so the budget is found in a few steps.
        for _ in range(3):
            with start(budget) as probe:
                budget -= probe.stats().arena_bytes - int(4.1 * batch_bytes)
        feed = start(budget)
        consume(batches := iter(feed), seconds)
        return feed, batches

    with Player() as player:
        player.keep(start_with_four_batches)
        runs = options.runs
        rates = player.use(lambda state: [consume(state[1], seconds) * size for _ in range(runs)])
        arena = player.use(lambda state: state[0].stats().arena_bytes)
    yield Table(
        f"{workers} workers on samples that each sleep 10 ms",
        ["arena, in batches", "samples a second: median (range)", "workers busy"],
        [[number(arena / batch_bytes), spread(rates), spread([rate * pause for rate in rates])]],
        [f"Target: {workers} workers stay busy with an arena of 4 batches."],
    )
