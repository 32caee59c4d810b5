"""Interleaved timed runs of several contestants.

Each is started once, warmed up, and stopped by SIGSTOP whenever it is not being timed. So it takes no CPU
from the others, and cannot read ahead between runs. An untimed stretch before each run drains its queues.
"""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.player import Failed, Player
from benchmarks.suite import MB, Table, number, options, spread

PAGE = 4096
DRAIN_SECONDS = 0.15
#: Runs for about that many seconds, and returns the steps a second.
Trial = Callable[[float], float]


@dataclass
class Contestant:
    name: str
    #: Runs in the contestant's process.
    start: Callable[[], Trial]
    imports: Sequence[str] = ()
    #: "processes", "threads" or "loop" for a peer, and "" for a row that is not a rival.
    kind: str = ""
    backend: str = "jax"


@dataclass
class Score:
    rates: list[float] = field(default_factory=list)
    memory: int = 0
    failure: str = ""


def touch(batch: Any) -> None:
    """Reads a byte of every page, so that nobody wins by handing over memory that is not yet mapped."""
    if isinstance(batch, tuple | list | Mapping):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            touch(part)
    else:
        array = np.asarray(batch)
        array.ravel("K")[:: PAGE // array.itemsize].tobytes()


def endless(epoch: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(epoch))


def consume(batches: Iterator[Any], seconds: float, least: int = 2) -> float:
    """Batches a second. The count is even, because two slow workers deliver in pairs."""
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or count < least:
        touch(next(batches))
        touch(next(batches))
        count += 2
    return count / elapsed


def streaming(batches: Iterator[Any]) -> Trial:
    touch(next(batches))

    def trial(seconds: float) -> float:
        consume(batches, min(DRAIN_SECONDS, seconds))
        return consume(batches, seconds, least=4)

    return trial


def run(contestants: Sequence[Contestant], seconds: float, warm: float, runs: int) -> dict[str, Score]:
    entered = {each.name: each for each in contestants if options.wants(each.name)}
    scores, players = {name: Score() for name in entered}, {}

    def warm_up(name: str) -> None:
        players[name] = player = stack.enter_context(Player(entered[name].imports, backend=entered[name].backend))
        player.keep(entered[name].start)
        player.use(lambda trial: trial(warm), watch=True)

    def timed(name: str) -> None:
        players[name].resume()
        scores[name].rates.append(players[name].use(lambda trial: trial(seconds), patience=30))

    def attempt(step: Callable[[str], None], name: str) -> None:
        if scores[name].failure:
            return
        try:
            step(name)
        except Failed as failure:
            scores[name].failure = str(failure)
        players[name].pause()
        players[name].memory()
        scores[name].memory = players[name].peak

    with ExitStack() as stack:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda name: attempt(warm_up, name), entered))
        for _ in range(runs):
            for name in entered:
                attempt(timed, name)
    return scores


def race(
    title: str,
    contestants: Sequence[Contestant],
    *,
    unit: str = "batches",
    per_step: float = 1,
    targets: dict[str, str] | None = None,
    seconds: float = 0.5,
    warm: float = 0.7,
) -> Table:
    """A table of speeds, with the first contestant's ratio to its rivals.

    A key of `targets` is "any", "processes", or the name of a contestant.
    """
    scores = run(contestants, options.pick(seconds, 0.05), options.pick(warm, 0.05), options.runs)
    table = Table(title, ["loader", f"{unit} a second: median (range)", "peak memory, MB"])
    medians = {}
    for name, score in scores.items():
        if score.failure:
            table.rows.append([name, score.failure, ""])
            continue
        rates = [rate * per_step for rate in score.rates]
        medians[name] = statistics.median(rates)
        table.rows.append([name, spread(rates), number(score.memory / MB)])
        table.figures[name] = {"rates": rates, "memory": score.memory}

    ours, targets = contestants[0].name, targets or {}

    def fastest(*kinds: str) -> str | None:
        names = [each.name for each in contestants if each.kind in kinds and each.name in medians]
        return max(names, key=medians.__getitem__, default=None)

    def compare(rival: str | None, role: str, key: str) -> None:
        if ours in medians and rival in medians:
            target = f" Target: {targets[key]}." if key in targets else ""
            table.notes.append(f"{ours} runs at {medians[ours] / medians[rival]:.2f}x {role}{rival}.{target}")

    best, best_loader = fastest("processes", "threads", "loop"), fastest("processes", "threads")
    if best != fastest("processes") or "any" in targets:
        compare(best, "the fastest peer: ", "any")
    if best != best_loader:
        compare(best_loader, "the fastest peer that reads ahead: ", "")
    compare(fastest("processes"), "the fastest multiprocess peer: ", "processes")
    for name in targets:
        compare(name, "", name)
    return table


def rate_of(table: Table, name: str) -> float:
    return statistics.median(table.figures[name]["rates"]) if name in table.figures else float("nan")


def alone(function: Callable[[], Any], imports: Sequence[str] = (), patience: float = 240) -> Any:
    """What `function` returns in a fresh process."""
    with Player(imports) as player:
        return player.use(lambda _: function(), patience)


def timings(title: str, unit: str, cases: dict[str, Callable[[], float]], *notes: str) -> Table:
    """A table of what each function returns, over several runs in a process of its own."""
    table, runs = Table(title, ["case", f"{unit}: median (range)"], notes=list(notes)), options.runs
    for name, case in cases.items():
        try:
            table.figures[name] = alone(lambda case=case: [case() for _ in range(runs)])
            table.rows.append([name, spread(table.figures[name])])
        except Failed as failure:
            table.rows.append([name, str(failure)])
    return table
