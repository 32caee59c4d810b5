"""Starts a server as a fresh interpreter, so that no `__main__` guard is needed and no live framework is forked."""

import os
import socket
import subprocess
from contextlib import suppress
from typing import Any

import humanfriendly
import msgspec

from shmfeed import interpreter, runtime
from shmfeed.client import ranks
from shmfeed.client.connection import Connection
from shmfeed.client.feed import Feed
from shmfeed.errors import BudgetError, UsageError
from shmfeed.pipeline import shipping
from shmfeed.pipeline.pipeline import Pipeline, whole_number
from shmfeed.server.control import Settings

MAX_WORKERS = 1024
EXIT_SECONDS = 5


def configure(
    pipeline: Pipeline | str,
    workers: int | None,
    memory: int | float | str | None,
    name: str | None,
    timeout: float,
) -> Settings:
    """Check the arguments, and put the pipeline where the server will find it."""
    if workers is not None and (workers := whole_number("workers", workers, 1)) > MAX_WORKERS:
        raise UsageError(f"workers={workers} is more than the limit of {MAX_WORKERS}.")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise UsageError(f"timeout is the seconds that one task may take, but is {timeout!r}.")
    try:
        size = humanfriendly.parse_size(memory) if isinstance(memory, str) else memory
        size = None if size is None else whole_number("memory", int(size), 1)
    except (humanfriendly.InvalidSize, TypeError, ValueError, OverflowError):
        raise UsageError(f'memory must be bytes, or text such as "512MiB", but is {memory!r}.') from None
    if size is not None and size < 1 << 20:
        raise BudgetError(f'memory={memory!r} is {size:,} bytes, too little for anything. Give a unit, as in "512MiB".')
    name = None if name is None else runtime.check_name(name)
    with runtime.Folder() as folder:
        shipped = pipeline if isinstance(pipeline, str) else shipping.ship(pipeline)
        return Settings(shipped, workers, size, min(timeout, 1e9), name, folder.path)


def command(settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The server's arguments and environment. It finds modules wherever this process does."""
    return interpreter.command("shmfeed.server", msgspec.json.encode(settings).decode()), interpreter.environment()


def spawn(settings: Settings, *, owned: bool, **options: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    """Start a server, and wait until it is ready. One that is `owned` ends when the connection does."""
    ours, theirs = socket.socketpair()
    connection = Connection(ours, runtime.Folder(settings.folder), "The server")
    arguments, environment = command(msgspec.structs.replace(settings, owner=theirs.fileno(), owned=owned))
    shipped = [settings.pipeline] if isinstance(settings.pipeline, int) else []
    try:
        # In a session of its own, Ctrl-C reaches only the script, which then closes it.
        server = subprocess.Popen(
            arguments,
            env=environment,
            pass_fds=[theirs.fileno(), *shipped],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )
    finally:
        theirs.close()
        for descriptor in shipped:
            os.close(descriptor)
    try:
        connection.greet()
    except BaseException:
        stop(server, connection)
        raise
    return server, connection


def stop(server: subprocess.Popen[bytes], connection: Connection) -> None:
    """End a server that `spawn` started, and wait until it is gone."""
    if connection.inherited:
        return
    # The arena is emptied around the batches that are still held: by a named server as it ends, which must so
    # learn of them first, or else by the connection, once no worker reads it.
    if connection.shared:
        connection.close()
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(EXIT_SECONDS)
    server.kill()
    server.wait()
    connection.close()


def start(
    pipeline: Pipeline,
    *,
    workers: int | None = None,
    memory: int | str | None = None,
    name: str | None = None,
    timeout: float = 300,
    rank: int | str | None = None,
    world_size: int | None = None,
) -> Feed:
    """A feed from a private server, which ends with this process however that ends.

    Args:
        pipeline: What the batches are.
        workers: Worker processes. None means the usable cores, or fewer if the budget needs it.
        memory: The budget for the server, its workers and the arena, as bytes or text such as "512MiB".
        name: Lets other processes `connect` to the server while it lasts.
        timeout: The seconds that one task may take before its worker is replaced.
        rank: This process's share of the batches, or "auto" to take it from the framework or the launcher.
        world_size: The number of ranks.
    """
    if not isinstance(pipeline, Pipeline):
        raise UsageError(
            f"start takes a Pipeline, but got a {type(pipeline).__name__}. "
            "Wrap a source: shmfeed.Pipeline(source, batch_size, shuffle=True)."
        )
    view = ranks.resolve(rank, world_size)
    server, connection = spawn(configure(pipeline, workers, memory, name, timeout), owned=True)
    try:
        return Feed(connection, view, lambda: stop(server, connection), rank)
    except BaseException:
        stop(server, connection)
        raise
