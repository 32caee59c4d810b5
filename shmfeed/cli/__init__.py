"""The `shmfeed` command. Each subcommand is the function `command` in the module of its name."""

import sys
from importlib import import_module
from typing import Annotated

import typer

import shmfeed
from shmfeed.errors import ShmfeedError

COMMANDS = {
    "serve": "Serve a pipeline under a name.",
    "ls": "List the running servers.",
    "status": "Show a server's rates, memory, clients and bottleneck.",
    "stop": "Stop a server.",
    "inspect": "Show what a file holds, and a Pipeline to paste.",
    "peek": "Show a pipeline's first batch, and save its images.",
    "bench": "Measure a pipeline with no model.",
    "repack": "Copy arrays into the fastest layout to shuffle.",
    "cache": "List the disk cache, or clear it.",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shmfeed {shmfeed.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve batches to training processes through shared memory.

    The exit code is 0 on success, 1 on an error, and 2 for a command line that cannot be parsed.
    """


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_options)
    chosen = next((word for word in sys.argv[1:] if word in COMMANDS), None)
    for name, summary in COMMANDS.items():
        # The others are only listed, so that `shmfeed --help` loads no reader.
        command = import_module(f"shmfeed.cli.{name}").command if name == chosen else lambda: None
        app.command(name, short_help=summary)(command)
    try:
        app(prog_name="shmfeed")
    except ShmfeedError as error:
        sys.exit(f"shmfeed: {error}")
