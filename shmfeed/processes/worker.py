"""A worker: does the tasks that the server sends, one at a time."""

import faulthandler
import gc
import math
import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from resource import RUSAGE_SELF, getrusage
from time import perf_counter

import numpy as np
from msgspec import structs

from shmfeed.batching.maker import Maker
from shmfeed.batching.makers import maker_for
from shmfeed.errors import NeedsThreads
from shmfeed.formats.array import AnyArray
from shmfeed.formats.contiguous import Contiguous
from shmfeed.linux import memory, processes
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.tasks import CloseRun, Done, Grant, MakeBatches, NeedRoom, Span, Task
from shmfeed.processes import forking
from shmfeed.processes.control import DUMP_OFFSET, Ready, Settings
from shmfeed.protocol import frame
from shmfeed.sources import user
from shmfeed.sources.column import Column
from shmfeed.sources.rows import Rows
from shmfeed.storage.files import StoredFile

# A busy worker keeps its heap, since faulting it in again costs more than the copy that it is for.
IDLE_SECONDS = 0.1
REHEARSED_ROWS = 5000


class Meter:
    """Adds to a task's result how long it slept, and what it took of the machine."""

    def __init__(self, gauges: processes.Gauges) -> None:
        self._gauges = gauges
        self._heap_at_start = self._heap(getrusage(RUSAGE_SELF).ru_maxrss)
        #: In this task, waiting for the server.
        self.excused_seconds = 0.0

    def _heap(self, peak_kibibytes: int) -> int:
        return 1024 * peak_kibibytes - self._gauges.mapped_bytes()

    def run(self, maker: Maker, task: Task) -> Done:
        before, queued = getrusage(RUSAGE_SELF), self._gauges.seconds_waited_for_a_core()
        self.excused_seconds = 0.0
        done = maker.run(task)
        after = getrusage(RUSAGE_SELF)
        cpu, asleep, heap = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 0.0, 0
        if after.ru_nvcsw > before.ru_nvcsw:
            queued = self._gauges.seconds_waited_for_a_core() - queued
            asleep = max(done.usage.seconds - cpu - queued - self.excused_seconds, 0.0)
            heap = self._heap(after.ru_maxrss) - self._heap_at_start
        usage = structs.replace(done.usage, asleep_seconds=asleep, cpu_seconds=cpu, heap_bytes=heap)
        return structs.replace(done, usage=usage)


class _MadeUp:
    def __len__(self) -> int:
        return REHEARSED_ROWS

    def __getitem__(self, index: int) -> tuple[AnyArray, AnyArray]:
        return np.full((2, 2), index), np.zeros(2)


def rehearse(real: Maker) -> None:
    """Run a worker's usual paths in the template, on made-up rows.

    Python and NumPy rewrite code and fill caches on first use. Done here, that is 0.5 MB less in each worker.
    """
    descriptor = memory.create("rehearsal", 1 << 20)
    if real.code.items and real.recipe.whole:
        size, recipe = 1, Recipe(user.batches(_MadeUp()), shuffle=True)
    elif real.code.items:
        size, recipe = 8, Recipe(user.samples(_MadeUp()), 8, shuffle=True)
    else:
        stored = Contiguous(StoredFile.at(f"/proc/self/fd/{descriptor}"), "", 0, (REHEARSED_ROWS, 128), np.dtype("u1"))
        size, source = 8, (Rows.of(Column.of([stored])), np.arange(REHEARSED_ROWS))
        recipe = Recipe(source, size, shuffle=True, map_batch=None if real.is_plain else lambda *batch: batch)
    maker = maker_for(recipe, 1)
    maker.enter_epoch(0)
    ours, theirs = socket.socketpair()
    with (
        ours,
        closing(forking.ServerLine(theirs.detach(), os.dup(descriptor))) as line,
        closing(processes.Gauges()) as gauges,
    ):
        maker.attach(memory.attach(descriptor), lambda _: None, lambda _: False)
        maker.guard.report_to(line.record)
        maker.guard.seeder.begin_worker()
        meter = Meter(gauges)
        for step in range(12):
            ours.sendall(
                frame(Task(MakeBatches(step // 6, Span(step // 6, step * 16, size, size, 2)), 1 << 19, 1 << 15))
            )
            processes.is_readable(line.socket.fileno(), 0)
            line.send(meter.run(maker, line.next()))
        line.send(Ready())
    os.close(descriptor)


def work(maker: Maker, line: forking.ServerLine, arena_descriptor: int, settings: Settings) -> None:
    def ask(size: int) -> int | None:
        began, later = perf_counter(), []
        line.send(NeedRoom(size))
        while not isinstance(message := line.next(), Grant):
            later.append(message)
        line.put_back(later)
        meter.excused_seconds += perf_counter() - began
        return message.offset

    def is_repeatable(function: Callable[[], list[int]]) -> bool:
        with suppress(NeedsThreads):
            first, second = (forking.in_child(function, line.record, settings.timeout / 2) for _ in range(2))
            return first is not None and first == second
        return False

    arena, meter = memory.attach(arena_descriptor), Meter(processes.Gauges())
    os.close(arena_descriptor)
    maker.attach(arena, ask, is_repeatable)
    maker.guard.report_to(line.record)
    maker.guard.seeder.begin_worker()
    # A built-in source may need a temporary as large as its task. The budget cannot pay for one in every worker.
    largest_kept = len(arena) // (8 * (settings.workers or os.cpu_count() or 1)) if maker.is_plain else math.inf
    assert line.box is not None
    os.lseek(line.box, DUMP_OFFSET, os.SEEK_SET)
    faulthandler.enable(line.box, all_threads=False)
    faulthandler.register(signal.SIGUSR2, line.box, all_threads=False)
    processes.yield_to_others()
    line.send(Ready())
    while True:
        message = line.next()
        if isinstance(message, CloseRun):
            maker.close_run(message.run)
        else:
            line.send(meter.run(maker, message))
            if message.size > largest_kept:
                processes.trim_heap()
        if not line.has_unread and not processes.is_readable(line.socket.fileno(), IDLE_SECONDS):
            # A full collection would also empty the free lists, and so unshare the pages that they lie in.
            gc.collect(1)
            processes.trim_heap()
