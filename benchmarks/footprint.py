"""Memory against the number of workers."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import shmfeed
from benchmarks.player import Failed, Player, memory
from benchmarks.race import Contestant, Trial, consume, endless
from benchmarks.suite import MB, Table, number, options

BUDGET = "512MiB"
# Long enough for read-ahead to fill, and for idle workers to give their heap back.
SETTLE_SECONDS = 1.2


def feeding(name: str, pipeline: Callable[[], Any], budget: str | None = BUDGET) -> Callable[[int], Contestant]:
    def start(workers: int) -> Any:
        batches = endless(shmfeed.start(pipeline(), workers=workers, memory=budget))
        return lambda seconds: consume(batches, seconds)

    return lambda workers: Contestant(name, lambda: start(workers))


def _exercise(seconds: float, workers: int, trial: Trial) -> None:
    """Runs until each worker has had two batches to make, since an unused one costs less."""
    made = 0.0
    while made < 2 * workers:
        made += trial(seconds) * seconds


def footprint(
    title: str,
    entries: Sequence[tuple[Callable[[int], Contestant], Sequence[int]]],
    *notes: str,
    settle: bool = True,
) -> Table:
    """Peak memory of each contestant at each of its worker counts, and what an added worker costs at rest."""
    header = ["loader", "workers", "peak, MB"]
    header += ["at rest without shared memory, MB", "for each added worker, MB"] * settle
    table, seconds = Table(title, header, notes=list(notes)), options.pick(1.0, 0.05)
    for enter, counts in entries:
        before = None
        for workers in options.pick(counts, [1, 3][: len(counts)]):
            contestant = enter(workers)
            if not options.wants(contestant.name):
                continue
            row = [contestant.name, str(workers)]
            try:
                with Player(contestant.imports) as player:
                    player.keep(contestant.start)
                    player.use(partial(_exercise, seconds, workers), watch=True)
                    time.sleep(options.pick(SETTLE_SECONDS, 0) * settle)
                    player.memory()
                    private = memory(player.processes(), shared=False) - player.baseline
            except Failed as failure:
                row += [str(failure), "", ""]
            else:
                added = number((private - before[1]) / (workers - before[0]) / MB) if before else ""
                row += [number(player.peak / MB), number(private / MB), added]
                table.figures.setdefault(contestant.name, []).append([workers, player.peak])
                before = workers, private
            table.rows.append(row[: len(header)])
    return table
