"""`shmfeed inspect`: what a file holds, how it would be read, and a Pipeline to paste."""

from typing import Annotated

import typer

from shmfeed.cli.target import TableOptions, parse_options
from shmfeed.errors import printable


def command(
    path: Annotated[str, typer.Argument(help="An array or table file, a quoted glob, or a folder of images.")],
    axis: Annotated[int | None, typer.Option(help="The sample axis of the arrays.")] = None,
    option: TableOptions = None,
) -> None:
    """Show what a file holds, how each array would be read for a shuffle, and a Pipeline to paste.

    Of several array files, the first is shown. A table is read into the cache, as training on it would.
    """
    from shmfeed.cli.survey import survey

    found = survey(path, axis, parse_options(option))
    print(_line(f"{path}: {found.kind}"), end="\n\n")
    table = [[_line(cell) for cell in row] for row in found.table]
    widths = [max(len(row[index]) for row in table if index < len(row) - 1) for index in range(len(table[0]) - 1)]
    for *cells, last in table:
        print("  ".join([*map(str.ljust, cells, widths), last]))
    if found.source is None:
        print("\nNothing here has rows to train on.")
    else:
        print("\nimport shmfeed\n")
        print(_line(f"source = {found.source}"))
        print("pipeline = shmfeed.Pipeline(source, batch_size=64, shuffle=True" + ", pad=0" * found.ragged + ")")


def _line(text: str) -> str:
    """A line break in a name must not start a line of code for the user to paste."""
    return printable(text).replace("\n", "\\n")
