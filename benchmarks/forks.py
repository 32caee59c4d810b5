"""What a fork of the trainer costs, and how well workers are kept busy by hooks and by work that sleeps."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import shmfeed
from benchmarks.peers import Indexed, as_fit_reads
from benchmarks.player import Player, memory
from benchmarks.race import alone, consume, endless
from benchmarks.suite import MB, Table, benchmark, number, options

STEP_SECONDS = 0.01


def _train_a_little(framework: str) -> None:
    if framework == "torch":
        import torch

        torch.nn.Linear(8, 2)(torch.zeros(4, 8)).sum().backward()
    else:
        import keras

        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.zeros((8, 8)), np.zeros(8), verbose=0)


def _loader(framework: str, ours: bool, side: int, workers: int) -> Iterator[Any]:
    """Batches of 32 pictures as float32, from 640 that the trainer holds."""
    pictures = np.ones((640, side, side, 3), "uint8")
    if framework == "torch":
        import torch

        dataset = Indexed(lambda i: (torch.from_numpy(pictures[i % 640]).permute(2, 0, 1) / 255, i), 6400)
        pipeline = shmfeed.Pipeline(shmfeed.samples(dataset), 32, shuffle=True)
        theirs = partial(torch.utils.data.DataLoader, dataset, 32, True, num_workers=workers, persistent_workers=True)
    else:
        import keras

        class Pictures(keras.utils.PyDataset):
            order = np.arange(6400)

            def __len__(self) -> int:
                return 200

            def __getitem__(self, index: int) -> Any:
                chosen = self.order[32 * index : 32 * index + 32]
                return pictures[chosen % 640] / np.float32(255), chosen

            def on_epoch_end(self) -> None:
                np.random.shuffle(self.order)

        pipeline = shmfeed.Pipeline(shmfeed.batches(Pictures()), shuffle=False)
        theirs = partial(as_fit_reads, Pictures(workers=workers, use_multiprocessing=True))
    return endless(shmfeed.start(pipeline, workers=workers) if ours else theirs())


def _first_batch(make: Callable[[], Iterator[Any]]) -> tuple[Iterator[Any], float]:
    began = time.perf_counter()
    batches = make()
    next(batches)
    return batches, time.perf_counter() - began


def _train(steps: int, state: tuple[Iterator[Any], float]) -> float:
    for _ in range(steps):
        next(state[0])
        time.sleep(STEP_SECONDS)
    return state[1]


@benchmark
def own_code() -> Iterator[Table]:
    header = ["framework", "batch, MB", "workers", "first batch, s", "peak, MB", "the framework's own loader: s", "MB"]
    table = Table("A Sequence and a Dataset beside a trainer, whose memory is included", header)
    for framework in ("keras", "torch"):
        for side in options.pick((64, 224), (16,)):
            for workers in options.pick((2, 8), (2,)):
                row = [framework, number(32 * side * side * 12 / MB), str(workers)]
                for ours in (True, False):
                    with Player([framework], backend="tensorflow") as player:
                        player.use(lambda _, framework=framework: _train_a_little(framework))
                        player.keep(partial(_first_batch, partial(_loader, framework, ours, side, workers)))
                        seconds = player.use(partial(_train, options.pick(250, 5)), watch=True)
                        row += [number(seconds), number((player.baseline + player.peak) / MB)]
                table.rows.append(row)
    table.notes.append("Targets: the first batch within 0.5 s, and no more memory than the framework's own loader.")
    yield table


def _beside_a_heap(size: float, make: Callable[[], Any], workers: int) -> Any:
    heap = np.ones(int(size), "uint8")
    feed = shmfeed.start(make(), workers=workers)
    consume(endless(feed), 0.5)
    return heap, feed


@benchmark
def fork_memory() -> Iterator[Table]:
    def slow(index: int) -> Any:
        time.sleep(0.005)
        return np.full((32, 16), index)

    def of_an_object() -> Any:
        return shmfeed.Pipeline(shmfeed.batches(Indexed(slow, 1000)), shuffle=True)

    def of_a_lambda() -> Any:
        rows = np.zeros((10_000, 16), "uint8"), np.arange(10_000)
        return shmfeed.Pipeline(rows, 64, shuffle=True, map_batch=lambda x, y: (x / np.float32(255), y))

    table = Table("Each added worker, from 2 to 8", ["code", "the trainer's heap, MB", "MB"])
    cases = [("an object", of_an_object, 300e6), ("an object", of_an_object, 8e9), ("a lambda", of_a_lambda, 8e9)]
    for name, make, size in cases:
        used = []
        for workers in (2, 8):
            with Player() as player:
                player.keep(partial(_beside_a_heap, options.pick(size, 1e6), make, workers))
                time.sleep(0.5)
                used.append(memory(player.processes(), shared=False))
        table.rows.append([name, number(size / MB), number((used[1] - used[0]) / 6 / MB)])
    table.notes.append("Targets: 4 MB for an object beside 300 MB, and for a lambda beside 8 GB.")
    yield table


def _turns(epochs: int, step_seconds: float) -> list[str]:
    import psutil

    class Reshuffled:
        order = np.arange(256)

        def __len__(self) -> int:
            return 8

        def __getitem__(self, index: int) -> Any:
            return self.order[32 * index : 32 * index + 32]

        def on_epoch_end(self) -> None:
            np.random.shuffle(self.order)

    waits, levels = [], []
    with shmfeed.start(shmfeed.Pipeline(shmfeed.batches(Reshuffled()), shuffle=False), workers=2) as feed:
        for epoch in range(epochs):
            batches, waited = iter(feed), 0.0
            for _ in range(9):
                began = time.perf_counter()
                next(batches, None)
                waited += time.perf_counter() - began
                time.sleep(step_seconds)
            waits.append(waited * 1e3)
            # Processes come and go at each turn, so one look would be chance.
            if epoch % 10 == 9:
                levels.append(memory([psutil.Process(), *psutil.Process().children(True)]) / MB)
    tenth = max(len(levels) // 10, 1)
    early, late = statistics.median(levels[tenth : 2 * tenth]), statistics.median(levels[-tenth:])
    return [number(statistics.median(waits)), number(np.percentile(waits, 99)), f"{number(early)} to {number(late)}"]


@benchmark
def hook_turns() -> Iterator[Table]:
    epochs = options.pick(2000, 20)
    header = ["beside", "a step, ms", "waited in an epoch, ms: median", "99th percentile", "memory, MB"]
    table = Table(f"{epochs:,} epochs of 8 batches, with a hook", header, notes=["Targets: 20 ms, and level memory."])
    for imports, step_seconds in ((), 0), (["keras"], 0.002):
        figures = alone(partial(_turns, epochs, step_seconds), imports)
        table.rows.append([" ".join(imports) or "NumPy", number(step_seconds * 1e3), *figures])
    yield table


def _sleeping_pipelines() -> dict[str, tuple[Any, float]]:
    """Each with the seconds of sleep in one batch."""

    def after(seconds: float, shape: tuple[int, ...]) -> Callable[[Any], Any]:
        return lambda _: time.sleep(seconds) or np.zeros(shape, "uint8")

    def shards(make: Callable[[Any], Any]) -> Any:
        return shmfeed.generator(lambda shard: map(make, range(10**9)), shards=range(32), steps=10**6)

    batch, rows, pipeline = after(0.05, (32, 8000)), np.zeros((10**5, 8)), shmfeed.Pipeline
    batches = shmfeed.batches(Indexed(batch, 10**5))
    return {
        "samples": (pipeline(shmfeed.samples(Indexed(after(0.01, (8000,)), 10**6)), 32, shuffle=True), 0.32),
        "batches": (pipeline(batches, shuffle=True), 0.05),
        "batches, mixed anew": (pipeline(batches, 32, shuffle=True), 0.05),
        "files": (pipeline(shmfeed.files([f"key{n}" for n in range(10**4)], batch), shuffle=True), 0.05),
        "map_sample": (pipeline(rows, 16, shuffle=True, map_sample=after(0.01, (8,))), 0.16),
        "map_batch": (pipeline(rows, 32, shuffle=True, map_batch=batch), 0.05),
        "32 shards": (pipeline(shards(batch), shuffle=False), 0.05),
        "32 shards of 9.6 MB batches": (pipeline(shards(after(0.2, (64, 224, 224, 3))), shuffle=False), 0.2),
    }


def _share_of_ideal(name: str, workers: int | None, seconds: float) -> str:
    pipeline, sleep = _sleeping_pipelines()[name]
    with shmfeed.start(pipeline, workers=workers) as feed:
        consume(batches := endless(feed), seconds / 2)
        return f"{consume(batches, seconds) * sleep / 32:.0%}"


@benchmark
def sleeping() -> Iterator[Table]:
    table = Table("Work that sleeps, as a share of the rate of 32 ideal workers", ["source", "32 workers", "default"])
    for name in options.pick(list(_sleeping_pipelines()), ["batches"]):
        shares = [alone(partial(_share_of_ideal, name, workers, options.pick(3, 0.2))) for workers in (32, None)]
        table.rows.append([name, *shares])
    table.notes.append("Targets: 80%, and the default within 2x of that.")
    yield table
