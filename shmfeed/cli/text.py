"""Plain text for a terminal or a pipe."""

from collections.abc import Sequence

from shmfeed.errors import printable


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Rows of equal length, as aligned lines."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size(count: float) -> str:
    from humanfriendly import format_size

    return str(format_size(int(count), binary=True))


def rate(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
