"""The template: loads the pipeline once, and forks workers that share what it loaded.

Where the user's object has epoch hooks, each epoch has a template of its own, forked from an earlier one. A hook
thus runs once, every worker sees its result, and workers of the epoch before are not disturbed.
"""

import gc
import os
import runpy
import signal
import socket
import sys
import traceback
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from shmfeed.errors import ShmfeedError, UsageError, UserCodeError
from shmfeed.pipeline import planning, shipping
from shmfeed.pipeline.fetching import Direct
from shmfeed.pipeline.maker import Maker
from shmfeed.pipeline.pipeline import Pipeline
from shmfeed.pipeline.seeding import Seeder
from shmfeed.pipeline.work import Plan
from shmfeed.protocol import Channel, Failure, frame
from shmfeed.server import forking, worker
from shmfeed.server.control import TO_CHILD, Boot, Born, Fork, Ready, Reaped
from shmfeed.sources.user import Files, Items


def _import_pipeline(spec: str) -> object:
    # An object that shuffles itself when it is made then does so alike on every host, and after a restart.
    Seeder(()).seed(0)
    home, _, attribute = spec.rpartition(":")
    sys.path.insert(0, os.path.dirname(os.path.abspath(home)) if home.endswith(".py") else os.getcwd())
    names = runpy.run_path(home, run_name="__shmfeed__") if home.endswith(".py") else vars(import_module(home))
    first, *rest = attribute.split(".")
    if first not in names:
        found = ", ".join(name for name, value in names.items() if isinstance(value, Pipeline)) or "none"
        raise UsageError(f"{home} has no attribute {first!r}. Its pipelines: {found}.")
    value = reduce(getattr, rest, names[first])
    return value() if callable(value) else value


def _load(source: int | str) -> Pipeline:
    try:
        pipeline = shipping.unpack(source) if isinstance(source, int) else _import_pipeline(source)
    except ShmfeedError:
        raise
    except BaseException as error:
        what = "The pipeline failed to load in the server" if isinstance(source, int) else f"{source} failed to import"
        raise UserCodeError(f"{what}: {type(error).__name__}: {error}\n\n{traceback.format_exc()}") from None
    if not isinstance(pipeline, Pipeline):
        raise UsageError(
            f"{source} is a {type(pipeline).__name__}. Name a shmfeed.Pipeline, or a function that returns one."
        )
    return pipeline


def _refuse_cursors(maker: Maker, timeout: float) -> None:
    """An object walks a cursor if an item differs from the one before it, but not with the index asked for."""

    def fetch(items: Items, *rows: int) -> tuple[int, int] | None:
        return forking.in_child(partial(planning.last_digests, maker, items, rows), tuple[int, int], timeout)

    for items in maker.items:
        if len(items) > 1 and not isinstance(items, Files) and type(items.owner) not in (list, tuple, np.ndarray):
            # Index 1 is the one repeated, since many a cursor rewinds at index 0.
            again = fetch(items, 0, 1, 1)
            if again and again[0] != again[1] and fetch(items, 0, 1, 2 % len(items)) == again:
                raise UsageError(
                    f"{items.label} ignores its index and walks a cursor of its own, so each worker would "
                    "repeat the same items. Use the index, or wrap it in shmfeed.generator."
                )
            # The other way to depend on what came before is to reshuffle on being asked for index 0.
            alone = fetch(items, 1, 1) if again and again[0] == again[1] != 0 else again
            if alone != again and alone and alone[0] == alone[1] != 0 and fetch(items, 1, 1) == alone:
                raise UsageError(
                    f"{items.label} walks a cursor of its own: index 1 gives another item once index 0 has been "
                    "read, which only one worker would see. Move any reshuffle into on_epoch_end."
                )


def _prepare(maker: Maker, timeout: float) -> Plan:
    pipeline, fetcher, trial = maker.pipeline, maker.batcher.fetcher, planning.Trial()
    maker.run_hooks(-1, 0)
    if pipeline.order and isinstance(fetcher, Direct):
        fetcher.first_order = maker.order(0)

    def try_out() -> tuple[planning.Trial, bool]:
        before = forking.unforkable()
        return planning.try_out(maker), forking.unforkable() == before

    # In a child first, since the user's code may crash, or start threads that a fork would not carry.
    tries = not maker.plain and pipeline.source.kind != "generator"
    if tries and (result := forking.in_child(try_out, tuple[planning.Trial, bool], timeout)):
        trial, harmless = result
        if harmless:
            # What the user's code loads on first use is then loaded once, and shared.
            planning.try_out(maker, whole_batch=False)
            maker.guard.find_generators()
        _refuse_cursors(maker, timeout)
    return planning.make_plan(maker, trial)


def _fingerprint(maker: Maker, timeout: float) -> int:
    def hash_state() -> int:
        with suppress(Exception):
            return shipping.fingerprint(maker.pipeline.source.hooked)
        return int.from_bytes(os.urandom(7))

    # In a child, since pickling writes to every object, which would unshare its page.
    return (forking.in_child(hash_state, int, timeout) or 0) if getattr(maker.pipeline.source, "hooked", ()) else 0


def _connect(descriptor: int) -> Channel[Any]:
    os.set_inheritable(descriptor, False)
    channel: Channel[Any] = Channel(socket.socket(fileno=descriptor), TO_CHILD)
    channel.socket.sendall(frame(Born(os.getpid())))
    # A process that the user's code forks must not keep it open, or this one's death would go unseen.
    os.register_at_fork(after_in_child=channel.socket.close)
    return channel


def _serve(maker: Maker, channel: Channel[Any], boot: Boot, version: int, plan: Plan | None) -> None:
    def reap(*_: object) -> None:
        with suppress(ChildProcessError, OSError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                channel.socket.sendall(frame(Reaped(child[0], os.waitstatus_to_exitcode(child[1]))))

    def become(order: Fork, own: int, arena: int) -> None:
        for other in channel.descriptors:
            os.close(other)
        new = _connect(own)
        if order.slot is not None:
            return worker.work(maker, new, arena, boot.box, order.slot)
        os.close(arena)
        try:
            if not maker.broken:
                maker.run_hooks(version, order.version)
        except ShmfeedError as error:
            maker.broken = error
        return _serve(maker, new, boot, order.version, None)

    ready = Ready(plan, _fingerprint(maker, boot.timeout))
    # A collection in a worker would otherwise write to every object that it inherits.
    gc.freeze()
    gc.enable()
    worker.trim_heap(0)
    channel.socket.sendall(frame(ready))
    signal.signal(signal.SIGCHLD, reap)
    while True:
        for order in channel.receive(descriptors=True):
            own, arena = channel.descriptors.pop(0), channel.descriptors.pop(0)
            forking.fork(partial(become, order, own, arena))
            os.close(own)
            os.close(arena)


def main() -> None:
    boot = msgspec.json.decode(sys.argv[1], type=Boot)
    forking.die_with(boot.tether)
    channel = _connect(boot.channel)
    with suppress(EOFError, ConnectionError):
        try:
            maker = Maker(_load(boot.pipeline), boot.workers)
            plan = _prepare(maker, boot.timeout)
            worker.rehearse(with_code=not maker.plain)
        except ShmfeedError as error:
            channel.socket.sendall(frame(Ready(failure=Failure.of(error))))
        else:
            _serve(maker, channel, boot, 0, plan)
    os._exit(0)


if __name__ == "__main__":
    main()
