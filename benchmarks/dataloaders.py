"""The loaders of examples/pytorch: as they are, through `from_dataloader`, and with no loader at all."""

import multiprocessing
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import shmfeed
from benchmarks.data import cached
from benchmarks.player import Player
from benchmarks.race import Contestant, Trial, alone, endless, race, streaming, touch
from benchmarks.suite import MB, Table, benchmark, number, options

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "pytorch"
WORKERS, MANY_WORKERS = 2, 8
BARE = "The dataset's own code, bare"
STEP_SECONDS = 0.05


def _example(name: str) -> Any:
    sys.path.append(str(EXAMPLES))
    return import_module(name)


def _make_data(name: str, count: int, imports: list[str], folder: Path) -> None:
    folder.mkdir()
    alone(lambda: _example(name).make_data(folder, count), imports)


def _batches(loader: Any, *, ours: bool) -> Iterator[Any]:
    return endless(shmfeed.start(shmfeed.from_dataloader(loader), workers=loader.num_workers) if ours else loader)


def _loader(name: str, folder: Path, workers: int) -> Any:
    return _example(name).make_loader(folder, num_workers=workers, persistent_workers=workers > 0)


def _timed(name: str, folder: Path, *, ours: bool) -> Trial:
    return streaming(_batches(_loader(name, folder, WORKERS), ours=ours))


def _bare(name: str, folder: Path) -> Trial:
    """Each process makes batches for itself, and hands them to nobody."""
    import torch

    loader, context = _loader(name, folder, 0), multiprocessing.get_context("fork")
    counts = context.RawArray("q", WORKERS)

    def count(place: int) -> None:
        torch.set_num_threads(1)
        for _ in endless(loader):
            counts[place] += 1

    for place in range(WORKERS):
        context.Process(target=count, args=(place,), daemon=True).start()

    def trial(seconds: float) -> float:
        before, began = sum(counts), time.perf_counter()
        time.sleep(seconds)
        return (sum(counts) - before) / (time.perf_counter() - began)

    return trial


def _train(seconds: float, ours: bool, loader: Any) -> None:
    """A model that is the limit, so that each loader reads as far ahead as it will."""
    batches, deadline = _batches(loader, ours=ours), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        touch(next(batches))
        time.sleep(STEP_SECONDS)


def _peak(name: str, folder: Path, imports: list[str], *, ours: bool) -> float:
    with Player(imports) as player:
        player.keep(partial(_loader, name, folder, MANY_WORKERS))
        # The dataset is the trainer's own.
        trainer = player.memory()
        player.use(partial(_train, options.pick(12, 1), ours), watch=True)
        return player.peak - trainer


def _compare(counts: dict[str, int], imports: list[str], target: str) -> Iterator[Table]:
    header = ["example", "shmfeed, MB", "DataLoader, MB", "share"]
    memory = Table(f"Peak memory beyond the trainer's, with {MANY_WORKERS} workers", header, notes=["Target: 50%."])
    for name, count in counts.items():
        count = options.pick(count, 300)
        folder = Path(cached(f"{name}-{count}", partial(_make_data, name, count, imports)))
        contestants = [
            Contestant("shmfeed", partial(_timed, name, folder, ours=True), imports),
            Contestant("DataLoader", partial(_timed, name, folder, ours=False), imports, "processes"),
            Contestant(BARE, partial(_bare, name, folder), imports),
        ]
        yield race(
            f"{name}.py, with {WORKERS} workers",
            contestants,
            targets={"processes": target, BARE: "0.95x"},
            seconds=3,
            warm=3,
        )
        if not options.only:
            ours, theirs = (_peak(name, folder, imports, ours=ours) for ours in (True, False))
            memory.rows.append([name, number(ours / MB), number(theirs / MB), f"{ours / theirs:.0%}"])
    yield memory


@benchmark
def dataloader_text() -> Iterator[Table]:
    yield from _compare({"fine_tuning": 100_000, "streaming": 100_000}, ["pandas", "torch", "datasets"], "2x")


@benchmark
def dataloader_images() -> Iterator[Table]:
    """It needs torchvision, and so the environment of `make test-vision`."""
    yield from _compare({"classification": 6000, "detection": 3000}, ["torchvision"], "1.3x")
