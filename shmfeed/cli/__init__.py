"""The `shmfeed` command. Each subcommand imports what it needs as it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

import shmfeed
from shmfeed.cli import bench, cache, inspect, ls, peek, repack, serve, status, stop
from shmfeed.errors import ShmfeedError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for module in (serve, ls, status, stop, inspect, peek, bench, repack, cache):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shmfeed {shmfeed.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve batches to training processes through shared memory.

    The exit code is 0 on success, 1 on an error, and 2 for a command line that cannot be parsed.
    """


def main() -> None:
    try:
        app(prog_name="shmfeed")
    except ShmfeedError as error:
        sys.exit(f"shmfeed: {error}")
