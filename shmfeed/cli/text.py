"""Plain text for a terminal or a pipe."""

from collections.abc import Sequence
from itertools import zip_longest

from humanfriendly import format_size

from shmfeed.errors import printable


def line(value: object) -> str:
    """A line break in a name must not start a row, or a line of code for the user to paste."""
    return printable(str(value)).replace("\n", "\\n")


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Aligned lines. A row may stop short, with a remark as its last cell, which widens no column."""
    cells = [list(map(line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*(row[:-1] for row in cells), fillvalue="")]
    return "\n".join("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in cells)


def size(count: float) -> str:
    return str(format_size(int(count), binary=True))


def rate(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
