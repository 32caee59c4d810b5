"""`shmfeed serve`: a named server, in the foreground or as a daemon."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from shmfeed import launch, runtime
from shmfeed.cli.target import Memory, Target, Timeout, Workers, takes_target
from shmfeed.errors import ShmfeedError, printable
from shmfeed.processes.control import Settings

# The log of a server that crashed is evidence for a while, and then litter.
KEEP_LOG_SECONDS = 7 * 24 * 3600
SHOWN_LOG_BYTES = 4000


@takes_target
def command(
    target: Target,
    *,
    name: Annotated[str, typer.Option("--name", "-n", help="The name that clients connect to.")],
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Run in the background, and return once it is ready.")
    ] = False,
    workers: Workers = None,
    memory: Memory = None,
    timeout: Timeout = 300,
) -> None:
    """Serve a pipeline to every process that calls shmfeed.connect(NAME).

    Name a Pipeline, or a function that returns one. Or give data files, with --shuffle or --no-shuffle.
    SIGTERM, Ctrl-C and `shmfeed stop` end the server cleanly.
    """
    runtime.check_name(name)
    settings = launch.configure(target.pipeline(must_choose_order=True), workers, memory, name, timeout)
    if detach:
        return _detach(settings)
    if isinstance(settings.pipeline, int):
        os.set_inheritable(settings.pipeline, True)
    print(f"Starting {name} (pid {os.getpid()}).", file=sys.stderr, flush=True)
    # This process becomes the server, so a supervisor signals the right one and no second interpreter stays.
    arguments, environment = launch.command(settings)
    os.execve(arguments[0], arguments, environment)


def _detach(settings: Settings) -> None:
    _sweep_logs(settings.folder)
    log = Path(settings.folder, f"{settings.name}.log")
    # It gets its name only once the server has, so that a refused start spares a running server's log.
    with tempfile.NamedTemporaryFile("ab+", suffix=".starting", dir=settings.folder) as output:
        try:
            server = launch.Launched(settings, owned=False, stdout=output, stderr=output)
        except ShmfeedError:
            output.seek(max(output.seek(0, os.SEEK_END) - SHOWN_LOG_BYTES, 0))
            sys.stderr.write(printable(output.read().decode(errors="replace")))
            raise
        server.connection.close()
        log.unlink(missing_ok=True)
        os.link(output.name, log)
    print(printable(f"Serving {settings.name} (pid {server.process.pid}). Its output goes to {log}."))


def _sweep_logs(path: str) -> None:
    with runtime.Folder(path) as folder:
        running = folder.servers()
    for log in (*Path(path).glob("*.log"), *Path(path).glob("*.starting")):
        with suppress(FileNotFoundError):
            status = log.stat()
            old = status.st_mtime < time.time() - KEEP_LOG_SECONDS
            if log.stem not in running and (old or (log.suffix == ".log" and not status.st_size)):
                log.unlink()
