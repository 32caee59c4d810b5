"""One named server and several clients. The clients are forks of the contestant's process."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import shmfeed
from benchmarks import data
from benchmarks.peers import WORKERS, Workload, torch_tuned
from benchmarks.player import Player
from benchmarks.race import Contestant, Trial, endless, race, rate_of, streaming, timings, touch
from benchmarks.suite import Table, benchmark
from benchmarks.workloads import filled, shuffled_rows

COSTLY = filled((32, 64, 64, 3), 5000, effort=200_000)


def together(starts: Sequence[Callable[[], Trial]], before: Callable[[], Any] = lambda: None) -> Trial:
    """Runs the clients at once, and adds up their speeds. `before` runs once they have been forked."""
    clients = [Player(fork=True) for _ in starts]
    kept = before()
    for client, start in zip(clients, starts, strict=True):
        client.send(start, "keep")
    for client in clients:
        client.receive()

    def trial(seconds: float, kept: Any = kept) -> float:
        for client in clients:
            client.send(lambda trial: trial(seconds))
        return sum(client.receive() for client in clients)

    return trial


def served(name: str, work: Workload, clients: Sequence[Callable[[str], Trial]]) -> Contestant:
    server = uuid.uuid4().hex[:8]
    starts = [partial(client, server) for client in clients]
    return Contestant(
        name, lambda: together(starts, lambda: shmfeed.start(work.pipeline(), workers=WORKERS, name=server))
    )


def reader(server: str, **rank: int) -> Trial:
    return streaming(endless(shmfeed.connect(server, **rank)))


def loaders(count: int, work: Workload) -> Contestant:
    starts = [lambda: streaming(torch_tuned(work, WORKERS))] * count
    return Contestant(f"{count} DataLoaders, tuned", lambda: together(starts), ["torch"], "processes")


@benchmark
def ranks() -> Iterator[Table]:
    work = shuffled_rows(data.hdf5())
    eight = [partial(reader, rank=rank, world_size=8) for rank in range(8)]
    contestants = [
        served("shmfeed, 8 ranks", work, eight),
        served("shmfeed, 1 rank", work, [reader]),
        loaders(8, work),
    ]
    table = race("Ranks on one server, shuffled 128x128x3 uint8 rows", contestants, unit="rows", per_step=64)
    table.notes.append(
        "Target: 8 ranks within the same budget of 512 MiB (537 MB). The clients' memory is counted too."
    )
    yield table


def _checked(feed: Any, steps: int) -> Iterator[Any]:
    for step, batch in enumerate(endless(feed)):
        if batch[0].flat[-1] != step % steps:
            raise AssertionError(f"step {step} got batch {batch[0].flat[-1]}")
        yield batch


def _late(delay: float, server: str) -> Trial:
    """A job that joins its first run, which is the warm-up, late."""
    feed, trial = shmfeed.connect(server), None

    def run(seconds: float) -> float:
        nonlocal trial
        if trial is None:
            time.sleep(delay)
            trial, seconds = streaming(_checked(feed, len(feed))), max(seconds - delay, 0.01)
        return trial(seconds)

    return run


@benchmark
def jobs() -> Iterator[Table]:
    contestants = [
        served("shmfeed", COSTLY, [partial(_late, job / 3) for job in range(4)]),
        loaders(4, COSTLY),
    ]
    title = "4 jobs on one costly pipeline, started up to 1 s apart (total speed; each stream is checked)"
    yield race(title, contestants, targets={"processes": "3.5x"}, seconds=1, warm=4)


def _paused(server: str) -> Trial:
    client = Player(fork=True)
    client.keep(partial(reader, server))

    def run(seconds: float) -> float:
        client.pause()
        return 0

    return run


def _slow(pause: float, server: str) -> Trial:
    batches = endless(shmfeed.connect(server))

    def run(seconds: float) -> float:
        end = time.perf_counter() + seconds
        while time.perf_counter() + pause < end:
            touch(next(batches))
            time.sleep(pause)
        return 0

    return run


@benchmark
def stragglers() -> Iterator[Table]:
    start = time.perf_counter()
    for step in range(5):
        COSTLY.batch(step)
    period = (time.perf_counter() - start) / 5 / WORKERS
    fourths = {
        "alone": [],
        "beside a paused client": [_paused],
        "beside a 10x slower client": [partial(_slow, 10 * period)],
    }
    contestants = [served(f"shmfeed, {name}", COSTLY, [reader] * 3 + fourth) for name, fourth in fourths.items()]
    table = race("The total speed of 3 jobs on one costly pipeline", contestants, seconds=1, warm=4)
    for each, target in zip(contestants[1:], ("90%", "80%"), strict=True):
        share = rate_of(table, each.name) / rate_of(table, contestants[0].name)
        table.notes.append(f"{each.name}: they keep {share:.0%} of their speed. Target: {target}.")
    yield table


def _resume_ms(pipeline: Callable[[], Any]) -> float:
    with shmfeed.start(pipeline(), workers=WORKERS, rank=0, world_size=4) as feed:
        for _ in zip(range(len(feed) // 2), feed, strict=False):
            pass
        saved = feed.state_dict()
    start = time.perf_counter()
    with shmfeed.start(pipeline(), workers=WORKERS, rank=0, world_size=3) as feed:
        feed.load_state_dict(saved)
        touch(next(iter(feed)))
        return (time.perf_counter() - start) * 1e3


@benchmark
def resume() -> Iterator[Table]:
    files = {"1.5 GB of HDF5": data.hdf5(), "2 GB of gzip HDF5": data.gzip()}
    cases = {name: partial(_resume_ms, shuffled_rows(path).pipeline) for name, path in files.items()}
    title = "Stopped in mid-epoch at 4 ranks and resumed at 3: from start() to the first batch"
    yield timings(title, "ms", cases, "Target: 1,000 ms.")
