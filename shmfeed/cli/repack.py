"""`shmfeed repack`: a copy of array files, laid out for speed."""

from typing import Annotated

import typer

from shmfeed.errors import printable
from shmfeed.sources.repack import choose, repack


def command(
    paths: Annotated[list[str], typer.Argument(help="An array file, a quoted glob, or shards in order.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The HDF5 file to write. It must not exist.")],
    key: Annotated[
        list[str] | None,
        typer.Option("--key", "-k", help="An array to copy. Repeat it for more. Default: all."),
    ] = None,
    axis: Annotated[int | None, typer.Option(help="The sample axis, which becomes axis 0.")] = None,
) -> None:
    """Copy arrays into one uncompressed HDF5 file with samples first, the fastest layout to shuffle.

    Shards are joined, and values are copied as shmfeed.arrays reads them. The copy gets its name only after
    it has been verified. No existing file is ever overwritten.
    """
    columns, left_out = choose(paths[0] if len(paths) == 1 else paths, key, axis)
    for reason in left_out:
        print(printable(f"Left out: {reason}"))
    repack(columns, output)
    for name, column in columns.items():
        print(printable(f"{name}  {(len(column), *column.row_shape)} {column.dtype}"))
    print(printable(f"Wrote and verified {output}."))
