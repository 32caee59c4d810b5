"""`shmfeed bench`: how fast a pipeline runs with no model, at several worker counts."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from time import perf_counter
from typing import Annotated, Any

import typer

from shmfeed import launch
from shmfeed.cli import text, verdict
from shmfeed.cli.fields import arrays_in
from shmfeed.cli.target import Memory, Target, Timeout, takes_target
from shmfeed.client.feed import Feed
from shmfeed.errors import BudgetError, UsageError
from shmfeed.linux.cgroups import usable_cores
from shmfeed.pipeline import Pipeline
from shmfeed.protocol import View

# Of the measured time. Batches that were made ahead, and first touches of the arena, would distort the rate.
WARM_UP_SHARE = 0.25
# Differences smaller than this are noise, and no reason for more workers.
NEARLY_BEST = 0.9
LINE = "{:>7}  {:>10}  {:>11}  {:>13}  {}"


@takes_target
def command(
    target: Target,
    workers: Annotated[
        str | None, typer.Option(help="The counts to try, such as 1,4,16. Default: doubling up to the cores.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.05, max=86400, help="The time to measure each for.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    memory: Memory = None,
    timeout: Timeout = 300,
) -> None:
    """Measure a pipeline with no model, and say what the bottleneck is.

    Data files are shuffled unless --no-shuffle is given. A later run may find in the page cache what an
    earlier one read from disk.
    """
    counts, pipeline = _counts(workers), target.pipeline()
    runs: list[dict[str, Any]] = []
    for number in counts:
        try:
            with _private_feed(pipeline, number, memory, timeout) as feed:
                runs.append({"workers": number, **_measure(feed, seconds)})
        except BudgetError as error:
            if not runs:
                raise
            print(f"shmfeed: the sweep ends before {number} workers: {error}", file=sys.stderr)
            break
        if not as_json:
            _print_run(runs[-1], heading=len(runs) == 1)
    best = max(run["batches_per_second"] for run in runs)
    chosen = next(run for run in runs if run["batches_per_second"] >= NEARLY_BEST * best)
    if as_json:
        print(json.dumps({"runs": runs, "workers": chosen["workers"], "verdict": chosen["verdict"]}))
    else:
        print(f"\nUse workers={chosen['workers']}: the fewest that reach {NEARLY_BEST:.0%} of the best rate.")
        print(verdict.Verdict(**chosen["verdict"]))


@contextmanager
def _private_feed(pipeline: Pipeline | str, workers: int | None, memory: str | None, timeout: float) -> Iterator[Feed]:
    # What the user's code prints goes to stderr, so that it cannot get into our output.
    settings = launch.configure(pipeline, workers, memory, None, timeout)
    server = launch.Launched(settings, owned=True, stdout=2)
    try:
        yield Feed(server.connection, View(), server.stop)
    finally:
        server.stop()


def _counts(listed: str | None) -> list[int]:
    if listed is None:
        cores = usable_cores()
        return sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    try:
        return sorted({int(part) for part in listed.split(",")})
    except ValueError:
        raise UsageError(f"--workers takes counts such as 1,4,16, but is {listed!r}.") from None


def _row_counts(feed: Feed) -> Iterator[int]:
    """Of each batch, epoch after epoch."""
    for epoch in count():
        for batch in feed.epoch(epoch):
            yield next((len(leaf) for _, leaf in arrays_in(batch) if leaf.ndim), 1)


def _take_for(seconds: float, row_counts: Iterator[int]) -> tuple[int, int, float]:
    began, batches, rows = perf_counter(), 0, 0
    while (took := perf_counter() - began) < seconds:
        rows += next(row_counts)
        batches += 1
    return batches, rows, took


def _measure(feed: Feed, seconds: float) -> dict[str, Any]:
    row_counts = _row_counts(feed)
    next(row_counts)
    _take_for(seconds * WARM_UP_SHARE, row_counts)
    before = feed.stats()
    batches, rows, took = _take_for(seconds, row_counts)
    after = feed.stats()
    return {
        "batches_per_second": batches / took,
        "rows_per_second": rows / took,
        "bytes_per_second": (after.bytes_served - before.bytes_served) / took,
        "verdict": verdict.judge(before, after, has_model=False)._asdict(),
    }


def _print_run(run: dict[str, Any], *, heading: bool) -> None:
    if heading:
        print(LINE.format("workers", "batches/s", "rows/s", "data/s", "bottleneck"))
    rates = text.rate(run["batches_per_second"]), text.rate(run["rows_per_second"])
    data = text.size(run["bytes_per_second"])
    print(LINE.format(run["workers"], *rates, data, run["verdict"]["bottleneck"]), flush=True)
