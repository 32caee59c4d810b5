"""What happens when a process dies or hangs. Only processes that the benchmark started are signalled."""

import itertools
import os
import signal
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shmfeed
from benchmarks import data
from benchmarks.peers import PEERS, WORKERS, Batch, Workload
from benchmarks.player import Failed, Player, alive, memory
from benchmarks.race import consume, endless, timings, touch
from benchmarks.sharing import reader
from benchmarks.suite import MB, Table, benchmark, number, options
from benchmarks.user_code import levels
from benchmarks.workloads import shuffled_rows, user_code

TIMEOUT = 2
FAULT_STEP = 40
STEPS = 80


def _kill_cost(pipeline: Callable[[], Any], kill: bool) -> float:
    """The extra time that a stretch of batches takes, against the same stretch just before it."""
    with shmfeed.start(pipeline(), workers=WORKERS) as feed:
        batches = endless(feed)
        consume(batches, 0.4)
        victim = feed.stats().worker_pids[0]
        rate = consume(batches, 0.4)
        if kill:
            os.kill(victim, signal.SIGKILL)
        after = consume(batches, 0.4)
        if feed.stats().workers_replaced != kill:
            raise AssertionError("the worker was not replaced within 0.4 s")
        return 400 * (1 - after / rate)


def _sleepy(step: int) -> Batch:
    time.sleep(0.005)
    return (np.full((64, 1024), step, "float32"),)


@benchmark
def kill_cost() -> Iterator[Table]:
    # Work that sleeps runs at an even pace, so that a loss stands out from the noise.
    pipeline = user_code(_sleepy, _sleepy, 64, 10_000).pipeline
    cases = {
        "a worker is killed": lambda: _kill_cost(pipeline, True),
        "none is": lambda: _kill_cost(pipeline, False),
    }
    yield timings("Time lost, with batches that take 5 ms", "ms", cases, "Target: 100 ms.")


def _faulty(fault: str, marker: Path) -> Workload:
    def batch(step: int) -> Batch:
        if step == FAULT_STEP and fault == "a killed worker" and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if step == FAULT_STEP and fault == "a stuck sample":
            time.sleep(3600)
        return _sleepy(step)

    return user_code(batch, batch, 64, 10_000)


def _outcome(name: str, fault: str, scratch: Path, patience: float) -> str:
    work = _faulty(fault, scratch / uuid.uuid4().hex)

    def start() -> Iterator[Any]:
        if name == "shmfeed":
            batches = iter(shmfeed.start(work.pipeline(), workers=WORKERS, timeout=TIMEOUT))
        else:
            batches = PEERS[name][0](work, WORKERS)
        return itertools.chain([next(batches)], batches)

    def steps(batches: Iterator[Any]) -> list[int]:
        return [int(batch[0][0, 0]) for batch in itertools.islice(batches, STEPS)]

    with Player([PEERS[name][1]] if name in PEERS else []) as player:
        player.keep(start)
        began = time.monotonic()
        try:
            seen = player.use(steps, patience)
        except Failed as failure:
            shown = textwrap.shorten(str(failure).split(". ")[0], 120).replace("|", "/")
            return "hangs" if shown.startswith("hung") else f"{shown} (after {time.monotonic() - began:.0f} s)"
        if fault != "a killed trainer":
            return "goes on, with the same stream" if seen == list(range(STEPS)) else "goes on, with a changed stream"
        others = player.processes()[1:]
        player.process.kill()
        while alive(others) and time.monotonic() < began + patience:
            time.sleep(0.1)
        if left := alive(others):
            return f"leaves {len(left)} processes and {number(memory(left) / MB)} MB"
        return "leaves no process"


@benchmark
def faults() -> Iterator[Table]:
    kinds = ["a killed worker", "a stuck sample", "a killed trainer"]
    names = ["shmfeed", "DataLoader, tuned", "Keras processes, tuned", "Grain processes, tuned"]
    patience = options.pick(12, 8)
    notes = [
        f"Each was watched for {patience} s. shmfeed has timeout={TIMEOUT}, and 300 s by default.",
        "DataLoader has no timeout by default. Given one, it raises on a stuck sample, without naming it.",
    ]
    # Nothing here is timed, and most of it is waiting.
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(6) as pool:
        outcomes = {
            name: [pool.submit(_outcome, name, kind, Path(scratch), patience) for kind in kinds]
            for name in filter(options.wants, names)
        }
        rows = [[name.removesuffix(", tuned"), *(each.result() for each in row)] for name, row in outcomes.items()]
    yield Table("The same faults on each loader", ["loader", *kinds], rows, notes)


@benchmark
def soak() -> Iterator[Table]:
    pipeline, server = shuffled_rows(data.hdf5()).pipeline, uuid.uuid4().hex[:8]
    stretch = options.pick(options.minutes * 60 / 10, 1)
    header = ["minute", "visitors", "rows a second", "memory, MB", "descriptors", "processes"]
    note = "Visitors read, then leave or are killed. Speed is taken between visits. Target: all stay level."
    table, visitors = Table("A soak with clients coming and going", header, notes=[note]), 0

    def visit(epoch: int) -> Any:
        feed = shmfeed.connect(server)
        held = list(itertools.islice(feed.epoch(epoch), 20))
        touch(held)
        return feed, held

    with Player() as host, Player() as steady:
        host.keep(lambda: shmfeed.start(pipeline(), workers=WORKERS, name=server))
        steady.keep(lambda: reader(server))
        began = time.monotonic()
        for mark in range(1, options.pick(10, 2) + 1):
            while time.monotonic() < began + mark * stretch:
                steady.send(lambda trial: trial(0.5))
                with Player() as visitor:
                    visitor.keep(partial(visit, visitors % 100))
                    if (visitors := visitors + 1) % 2:
                        visitor.use(lambda state: state[0].close())
                steady.receive()
            rate = steady.use(lambda trial: trial(min(stretch / 10, 3)))
            table.rows.append([number(mark * stretch / 60), str(visitors), number(rate * 64), *levels(host)])
    yield table
