"""A worker: does the tasks that the server sends, one at a time."""

import ctypes
import faulthandler
import gc
import math
import mmap
import os
import select
import signal
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shmfeed.arena import memory as arena
from shmfeed.formats.contiguous import Contiguous
from shmfeed.pipeline.maker import Maker
from shmfeed.pipeline.pipeline import Pipeline
from shmfeed.pipeline.work import Cut, Need, Task
from shmfeed.protocol import Channel, frame
from shmfeed.server.control import BOX_SIZE, DUMP_OFFSET, TO_CHILD, Boot, Ready
from shmfeed.sources.column import Column
from shmfeed.sources.rows import Rows
from shmfeed.storage.files import StoredFile

# A busy worker keeps its heap, since faulting it in again costs more than the copy that it is for.
IDLE_MILLISECONDS = 100
trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


def rehearse(*, with_code: bool) -> None:
    """Run a worker's usual paths in the template, on made-up rows.

    Python and NumPy rewrite code and fill caches on first use. Done here, that is 0.5 MB less in each worker.
    """
    rows, descriptor = 5000, arena.create("rehearsal", 1 << 20)
    stored = Contiguous(StoredFile.at(f"/proc/self/fd/{descriptor}"), "", 0, (rows, 128), np.dtype("u1"))
    pipeline = Pipeline((Rows.of(Column.of([stored])), np.arange(rows)), 8, shuffle=True)
    maker = Maker(replace(pipeline, map_batch=lambda *batch: batch) if with_code else pipeline, 1)
    maker.attach(memoryview(bytearray(1 << 15)), lambda _: None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel = Channel(theirs, TO_CHILD)
        for step in range(12):
            ours.sendall(frame(Task(Cut(step // 6, step * 16, 8, 8, 2), 0, 1 << 15)))
            frame(maker.run(channel.next()))
    os.close(descriptor)


def work(maker: Maker, channel: Channel[Any], arena_descriptor: int, boot: Boot, slot: int) -> None:
    def ask(size: int) -> int | None:
        channel.socket.sendall(frame(Need(size)))
        return channel.next().offset  # type: ignore[no-any-return]

    memory, box = arena.attach(arena_descriptor), boot.box
    maker.attach(memory, ask)
    # A built-in source may need a temporary as large as its task. The budget cannot pay for one in every worker.
    largest_kept = len(memory) // (8 * boot.workers) if maker.plain else math.inf
    os.close(arena_descriptor)
    maker.guard.marker = mmap.mmap(box, mmap.PAGESIZE, offset=slot * BOX_SIZE)
    # Opened anew, for an offset of its own.
    dump = os.open(f"/proc/self/fd/{box}", os.O_WRONLY)
    os.lseek(dump, slot * BOX_SIZE + DUMP_OFFSET, os.SEEK_SET)
    faulthandler.enable(dump, all_threads=False)
    faulthandler.register(signal.SIGUSR2, dump, all_threads=False)
    # The trainer and the server then never wait behind a worker that has just been woken.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    poller = select.poll()
    poller.register(channel.socket, select.POLLIN)
    channel.socket.sendall(frame(Ready()))
    while True:
        task = channel.next()
        channel.socket.sendall(frame(maker.run(task)))
        if task.size > largest_kept:
            trim_heap(0)
        if not poller.poll(IDLE_MILLISECONDS):
            # A full collection would also empty the free lists, and so unshare the pages that they lie in.
            gc.collect(1)
            trim_heap(0)
