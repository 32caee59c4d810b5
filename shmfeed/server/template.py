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
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from shmfeed.errors import ShmfeedError, UsageError, UserCodeError
from shmfeed.pipeline import shipping
from shmfeed.pipeline.maker import Maker
from shmfeed.pipeline.pipeline import Pipeline
from shmfeed.pipeline.seeding import Seeder
from shmfeed.pipeline.work import Plan
from shmfeed.protocol import Channel, Failure, frame
from shmfeed.server import forking, trials, worker
from shmfeed.server.control import TO_CHILD, Boot, Born, Fork, Ready, Reaped
from shmfeed.server.holding import Loaded, Shelved

FRAMEWORKS = ("tensorflow", "jax", "torch", "keras")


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
        pipeline = shipping.unpack(source)[0] if isinstance(source, int) else _import_pipeline(source)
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


def _connect(descriptor: int, *, greet: bool = True) -> Channel[Any]:
    os.set_inheritable(descriptor, False)
    channel: Channel[Any] = Channel(socket.socket(fileno=descriptor), TO_CHILD)
    if greet:
        channel.socket.sendall(frame(Born(os.getpid())))
    # A process that the user's code forks must not keep it open, or this one's death would go unseen.
    os.register_at_fork(after_in_child=channel.socket.close)
    return channel


def _take_over(held: Loaded | Shelved, channel: Channel[Any], version: int, plan: Plan | None) -> None:
    """Report that the template of an epoch is ready, and serve as it."""
    ready = frame(Ready(plan, held.fingerprint()))
    if isinstance(held, Loaded) and not held.loaded.broken and forking.framework_is_running():
        try:
            shelved = held.shelved()
        except ShmfeedError as error:
            held.loaded.broken = error
        else:
            channel.socket.sendall(ready)
            _restart(shelved, channel, version)
    _serve(held, channel, version, ready)


def _restart(held: Shelved, channel: Channel[Any], version: int) -> NoReturn:
    """Become a fresh interpreter, which is the only way to be rid of a framework's threads."""
    imports = [name for name in FRAMEWORKS if name in sys.modules]
    boot = replace(held.boot, pipeline=held.descriptor, channel=channel.socket.fileno(), shelved=(version, imports))
    for descriptor in boot.descriptors():
        os.set_inheritable(descriptor, True)
    os.execv(sys.executable, boot.command())


def _serve(held: Loaded | Shelved, channel: Channel[Any], version: int, ready: bytes = b"") -> None:
    def reap(*_: object) -> None:
        with suppress(OSError):
            for pid, code in forking.reap():
                channel.socket.sendall(frame(Reaped(pid, code)))

    def become(order: Fork, own: int, arena: int) -> None:
        for other in channel.descriptors:
            os.close(other)
        new = _connect(own)
        if order.slot is not None:
            return worker.work(held.maker(), new, arena, held.boot, order.slot)
        os.close(arena)
        return _take_over(held.advanced(version, order.version), new, order.version, None)

    # Listed once, since every page that is written to around a fork becomes that worker's own.
    files = forking.files_being_read()
    # A collection in a worker would otherwise write to every object that it inherits.
    gc.freeze()
    gc.enable()
    worker.trim_heap(0)
    channel.socket.sendall(ready)
    signal.signal(signal.SIGCHLD, reap)
    while True:
        for order in channel.receive(descriptors=True):
            own, arena = channel.descriptors.pop(0), channel.descriptors.pop(0)
            forking.fork(partial(become, order, own, arena), files)
            os.close(own)
            os.close(arena)


def _start(boot: Boot, channel: Channel[Any]) -> None:
    if boot.shelved and isinstance(boot.pipeline, int):
        version, imports = boot.shelved
        for name in imports:
            import_module(name)
        return _serve(Shelved(boot.pipeline, boot), channel, version)
    try:
        held = Loaded(Maker(_load(boot.pipeline), boot.workers), boot)
        plan = trials.prepare(held)
        worker.rehearse(with_code=not held.loaded.plain)
    except ShmfeedError as error:
        return channel.socket.sendall(frame(Ready(failure=Failure.of(error))))
    return _take_over(held, channel, 0, plan)


def main() -> None:
    boot = msgspec.json.decode(sys.argv[1], type=Boot)
    forking.die_with(boot.tether)
    with suppress(EOFError, ConnectionError):
        _start(boot, _connect(boot.channel, greet=not boot.shelved))
    os._exit(0)


if __name__ == "__main__":
    main()
