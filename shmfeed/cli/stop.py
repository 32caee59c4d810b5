"""`shmfeed stop`: ends a server, and waits until it is gone."""

import os
import signal
import socket
from contextlib import closing, nullcontext, suppress
from typing import Annotated

import typer

from shmfeed import runtime
from shmfeed.client.feed import dial
from shmfeed.errors import ServerError
from shmfeed.linux import sockets
from shmfeed.protocol import Stop


def command(
    name: Annotated[str, typer.Argument(help="The server's name.")],
    timeout: Annotated[float, typer.Option(min=0.1, max=86400, help="The seconds to wait before it is killed.")] = 10,
) -> None:
    """Stop a server, and return once it is gone.

    Its clients get an error at their next wait for a batch.
    """
    with runtime.Folder() as folder:
        with folder.dial(name) or nullcontext() as sock:
            # The pid is 0 where the server is in another PID namespace.
            if sock and (pid := sockets.peer_of(sock)[0]):
                _signal(sock, pid, timeout)
            else:
                _ask(name, timeout)
        folder.remove(f"{name}.log")
    print(f"Stopped {name}.")


def _signal(sock: socket.socket, pid: int, timeout: float) -> None:
    """Unlike a request, this reaches a server that is starting, frozen or of another version."""
    with suppress(ProcessLookupError):
        for number in (signal.SIGTERM, signal.SIGKILL):
            os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)
            if _closes(sock, timeout):
                return
        raise ServerError(f"The server (pid {pid}) has outlived SIGKILL. It may be stuck on a disk or a mount.")


def _ask(name: str, timeout: float) -> None:
    with closing(dial(name, 0, observer=True)) as connection:
        connection.send(Stop())
        if not _closes(connection.socket, timeout):
            raise ServerError(
                f"The server {name!r} has not stopped after {timeout:g} s. Kill it from its own container."
            )


def _closes(sock: socket.socket, timeout: float) -> bool:
    """A server's sockets close as it exits, which is after its workers have."""
    sock.settimeout(timeout)
    try:
        with suppress(ConnectionError):
            while sock.recv(65536):
                pass
    except TimeoutError:
        return False
    return True
