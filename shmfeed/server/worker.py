"""A worker: does the tasks that the server sends, one at a time."""

import ctypes
import faulthandler
import gc
import mmap
import os
import select
import signal
from typing import Any

from shmfeed.pipeline.maker import Maker
from shmfeed.pipeline.work import Need
from shmfeed.protocol import Channel, frame
from shmfeed.ring import arena
from shmfeed.server.control import BOX_SIZE, DUMP_OFFSET, Ready

# A busy worker keeps its heap, since faulting it in again costs more than the copy that it is for.
IDLE_MILLISECONDS = 100
trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


def work(maker: Maker, channel: Channel[Any], arena_descriptor: int, box: int, slot: int) -> None:
    def ask(size: int) -> int | None:
        channel.socket.sendall(frame(Need(size)))
        return channel.next().offset  # type: ignore[no-any-return]

    maker.attach(arena.attach(arena_descriptor), ask)
    os.close(arena_descriptor)
    maker.guard.marker = mmap.mmap(box, mmap.PAGESIZE, offset=slot * BOX_SIZE)
    # Opened anew, for an offset of its own.
    dump = os.open(f"/proc/self/fd/{box}", os.O_WRONLY)
    os.lseek(dump, slot * BOX_SIZE + DUMP_OFFSET, os.SEEK_SET)
    faulthandler.enable(dump, all_threads=False)
    faulthandler.register(signal.SIGUSR2, dump, all_threads=False)
    # The consumer and the server must not wait behind a worker that has just been woken.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0)) if os.sched_getscheduler(
        0
    ) == os.SCHED_OTHER else None
    poller = select.poll()
    poller.register(channel.socket, select.POLLIN)
    channel.socket.sendall(frame(Ready()))
    while True:
        channel.socket.sendall(frame(maker.run(channel.next())))
        if not poller.poll(IDLE_MILLISECONDS):
            gc.collect()
            trim_heap(0)
