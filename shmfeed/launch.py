"""Starts and stops a server. It is always a fresh interpreter, so that it is small and holds no user code."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from typing import Any

import humanfriendly
import msgspec
from msgspec.structs import replace

from shmfeed import interpreter, runtime
from shmfeed.client.connection import Connection
from shmfeed.errors import BudgetError, UsageError
from shmfeed.plan.recipe import Recipe, whole_number
from shmfeed.processes import shipping
from shmfeed.processes.control import Settings

MAX_WORKERS = 1024
EXIT_SECONDS = 5


def memory_bytes(memory: int | float | str | None) -> int | None:
    try:
        size = humanfriendly.parse_size(memory) if isinstance(memory, str) else memory
        size = None if size is None else whole_number("memory", int(size), 1)
    except (humanfriendly.InvalidSize, TypeError, ValueError, OverflowError):
        raise UsageError(f'memory must be bytes, or text such as "512MiB", but is {memory!r}.') from None
    if size is not None and size < 1 << 20:
        raise BudgetError(f'memory={memory!r} is {size:,} bytes, too little for anything. Give a unit, as in "512MiB".')
    return size


def timeout_seconds(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise UsageError(f"timeout is the seconds that one call of your code may take, but is {timeout!r}.")
    return min(timeout, 1e9)


def configure(
    pipeline: Recipe | str | None,
    workers: int | None,
    memory: int | float | str | None,
    name: str | None,
    timeout: float,
) -> Settings:
    """Check the arguments, and put the pipeline where the server will find it."""
    if workers is not None and (workers := whole_number("workers", workers, 1)) > MAX_WORKERS:
        raise UsageError(f"workers={workers} is more than the limit of {MAX_WORKERS}.")
    size, timeout, name = (
        memory_bytes(memory),
        timeout_seconds(timeout),
        None if name is None else runtime.check_name(name),
    )
    # If stdout was closed, one of our own descriptors would get its number, and the user's prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    with runtime.Folder() as folder:
        shipped = shipping.ship(pipeline) if isinstance(pipeline, Recipe) else pipeline
        return Settings(workers=workers, memory=size, timeout=timeout, name=name, folder=folder.path, pipeline=shipped)


def command(settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The server's arguments and environment. It finds modules wherever this process does."""
    return interpreter.command("shmfeed.server", msgspec.json.encode(settings).decode()), interpreter.environment()


class Launched:
    """A server that is ready. One that is `owned` ends when its connection does.

    Given a recipe `to_fork`, its templates come from a fork of this process, and not from the settings' pipeline.
    """

    def __init__(self, settings: Settings, *, owned: bool, to_fork: Recipe | None = None, **options: Any) -> None:
        ours, theirs = socket.socketpair()
        origin_end, server_end = socket.socketpair()
        self.connection, self._origin = Connection(ours, runtime.Folder(settings.folder), "The server"), 0
        settings = replace(
            settings, owner=theirs.detach(), owned=owned, origin=server_end.detach() if to_fork else None
        )
        arguments, environment = command(settings)
        with origin_end, server_end:
            try:
                # In a session of its own, Ctrl-C reaches only the script, which then closes it.
                self.process = subprocess.Popen(
                    arguments,
                    env=environment,
                    pass_fds=settings.descriptors(),
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                    **options,
                )
            finally:
                for descriptor in settings.descriptors():
                    os.close(descriptor)
            try:
                if to_fork:
                    # Only now, so that the server starts up during its imports.
                    from shmfeed.processes.origin import fork_origin

                    self._origin = fork_origin(to_fork, settings, origin_end.fileno())
                origin_end.close()
                self.connection.greet()
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        """End the server, and wait until it is gone."""
        if self.connection.inherited:
            return
        # The arena is emptied around the batches that are still held: by a named server as it ends, which must so
        # learn of them first, or else by the connection, once no worker reads it.
        if self.connection.shared:
            self.connection.close()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)
        self.process.kill()
        was_killed = self.process.wait() != 0
        origin, self._origin = self._origin, 0
        with suppress(ProcessLookupError, ChildProcessError):
            if origin and not os.waitpid(origin, os.WNOHANG)[0]:
                # After a server that was killed, it is still waiting for the workers, and ends by itself.
                os.kill(origin, signal.SIGCONT if was_killed else signal.SIGKILL)
                os.waitpid(origin, 0)
        self.connection.close()
