"""`shmfeed inspect`: what a file holds, how it would be read, and a Pipeline to paste."""

import math
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from humanfriendly import format_size

from shmfeed.cli import text
from shmfeed.cli.target import BATCH_SIZE, TableOptions, parse_options, read_table
from shmfeed.errors import ShmfeedError
from shmfeed.formats.array import Array
from shmfeed.formats.container import Container, Variable, reading
from shmfeed.formats.detect import opened
from shmfeed.formats.library import ThroughH5py
from shmfeed.formats.signatures import reader_of
from shmfeed.formats.tables.request import DoubtError, Key
from shmfeed.pipeline import Pipeline
from shmfeed.plan.reading import MAX_HELD, leader_of
from shmfeed.sources.arrays import find, infer_axes, reader
from shmfeed.sources.column import Column
from shmfeed.sources.images import images
from shmfeed.sources.rows import Rows
from shmfeed.storage.paths import expand

# The suggested source names no more arrays than this.
MAX_SUGGESTED = 8
IMAGE_SIZE = (224, 224)


class Survey(NamedTuple):
    kind: str
    #: A heading, and a line for each array or column. A line may stop short, with a remark as its last cell.
    table: list[tuple[str, ...]]
    #: The call that reads it, or None if nothing can be read.
    source: str | None
    ragged: bool = False


def command(
    path: Annotated[str, typer.Argument(help="An array or table file, a quoted glob, or a folder of images.")],
    axis: Annotated[int | None, typer.Option(help="The sample axis of the arrays.")] = None,
    option: TableOptions = None,
) -> None:
    """Show what a file holds, how each array would be read for a shuffle, and a Pipeline to paste.

    Of several array files, the first is shown. A table is read into the cache, as training on it would.
    """
    options, paths = parse_options(option), expand(path).paths
    match reader_of(paths[0]):
        case "images":
            found = _images(path)
        case "table":
            found = _table(path, options)
        case "arrays":
            with opened(paths[0]) as container:
                found = _arrays(container, path, axis)
            if len(paths) > 1:
                found = found._replace(kind=f"{found.kind}, the first of {len(paths)} files")
    print(text.line(f"{path}: {found.kind}"), text.columns(found.table), sep="\n\n", end="\n\n")
    if found.source is None:
        print("Nothing here has rows to train on.")
    else:
        print(f"import shmfeed\n\nsource = {text.line(found.source)}")
        pad = ", pad=0" if found.ragged else ""
        print(f"pipeline = shmfeed.Pipeline(source, batch_size={BATCH_SIZE}, shuffle=True{pad})")


def _arrays(container: Container, path: str, axis: int | None) -> Survey:
    lines: dict[str, tuple[str, ...]] = {}
    variables: dict[str, Variable] = {}
    names = container.names()
    for name in names:
        try:
            with reading(container.label(name)):
                variables[name] = find(container, name)
        except ShmfeedError as error:
            lines[name] = (_cause(error, container.label(name)),)
    axes, guessed = _axes(container, variables, axis)
    readers: dict[str, Array] = {}
    for name, variable in variables.items():
        try:
            with reading(variable.label):
                array = reader(variable, axes[name])
                how = f"axis {axes[name] % len(variable.shape)}: {_how(array)}"
            readers[name] = array
        except ShmfeedError as error:
            how = _cause(error, variable.label)
        dtype = "compound" if variable.dtype.names else str(variable.dtype)
        lines[name] = (str(variable.shape), dtype, variable.layout, how)
    listing = [("key", "shape", "type", "stored as", "read as"), *((name or "-", *lines[name]) for name in names)]
    if not readers:
        return Survey(container.kind, listing, None)
    by_size = sorted(readers, key=lambda name: -len(readers[name]) * readers[name].row_bytes)
    keys = [name for name in by_size if len(readers[name]) == len(readers[by_size[0]])][:MAX_SUGGESTED]
    arguments, chosen = [repr(path)], tuple(axes[name] for name in keys)
    if keys != [""]:
        arguments.append(repr(tuple(keys) if len(keys) > 1 else keys[0]))
    if container.matlab or any(chosen):
        arguments.append(f"axis={chosen if len(set(chosen)) > 1 else chosen[0]}")
    source = f"shmfeed.arrays({', '.join(arguments)})" + ("  # Check the axis: several fit." if guessed else "")
    return Survey(container.kind, listing, source, any(readers[name].dtype.hasobject for name in keys))


def _axes(container: Container, variables: dict[str, Variable], axis: int | None) -> tuple[dict[str, int], bool]:
    """The sample axis of each variable, and whether that of the largest is a guess."""
    if axis is not None or not container.matlab:
        return dict.fromkeys(variables, axis or 0), False
    axes = {name: v.shape.index(max(v.shape)) if v.shape else 0 for name, v in variables.items()}
    by_size = sorted(variables, key=lambda name: -math.prod(variables[name].shape))
    for other in by_size[1:] + by_size[:1]:
        with suppress(ShmfeedError):
            axes[by_size[0]], axes[other] = infer_axes([variables[by_size[0]], variables[other]], [None, None])
            return axes, False
    return axes, True


def _how(array: Array) -> str:
    """As the server would arrange it, if it were shuffled alone."""
    rows = Rows.of(Column.of([array]))
    size = len(array) * array.row_bytes
    library = ", through h5py" if _needs_library(array) else ""
    if array.dtype.hasobject:
        return "unpacked once to the disk cache" if array.must_unpack else "row by row" + library
    if not array.must_unpack and leader_of(rows, Pipeline(rows, 1, shuffle=True)) is not None:
        chunks = f"chunks of {array.chunk_rows} rows" if array.chunk_rows > 1 else "blocks"
        return f"{chunks}, mixed in a window{library}"
    if array.chunk_rows == 1 and not array.must_unpack:
        return "row by row" + library
    return f"unpacked once to {'memory' if size <= MAX_HELD else 'the disk cache'} ({format_size(size)})"


def _needs_library(array: Array) -> bool:
    return isinstance(array, ThroughH5py) or any(map(_needs_library, getattr(array, "parts", ())))


def _cause(error: ShmfeedError, label: str) -> str:
    return "not readable: " + str(error).replace(label, "it")


def _images(path: str) -> Survey:
    source = images(path, size=IMAGE_SIZE)
    call = f"shmfeed.images({path!r}, size={IMAGE_SIZE})"
    if not source.classes:
        return Survey("images", [("class", "images"), ("-", str(len(source)))], call)
    counts = np.bincount(source.columns[1].read(np.arange(len(source))), minlength=len(source.classes))
    lines = [(str(label), name, str(counts[label])) for label, name in enumerate(source.classes)]
    return Survey(f"{len(source)} images", [("label", "class", "images"), *lines], call)


def _table(path: str, options: dict[str, Any]) -> Survey:
    doubts: dict[Key, str] = {}
    try:
        source = read_table(path, None, options)
    except DoubtError as error:
        doubts, given = error.doubts, options.get("text", [])
        as_text = [*doubts, *(given if isinstance(given, list | tuple) else [given])]
        source = read_table(path, None, options | {"text": as_text})
    columns = dict(zip(source.structure or (), source.columns, strict=True))
    types = {name: "text" if column.dtype.kind in "OU" else str(column.dtype) for name, column in columns.items()}
    lines = [(str(name), f"in doubt: {doubts[name]}" if name in doubts else kind) for name, kind in types.items()]
    numbers = [name for name, column in columns.items() if column.dtype.kind in "biuf"]
    arguments = [repr(path), *([repr(numbers)] if numbers else [])]
    if doubts and not numbers:
        options = options | {"text": as_text}
    arguments += [f"{name}={value!r}" for name, value in options.items()]
    kind = f"a table of {len(source)} rows, read from the disk cache"
    if doubts:
        kind += '. To settle a doubt here, give its option as --option "NAME=VALUE"'
    return Survey(kind, [("column", "type"), *lines], f"shmfeed.table({', '.join(arguments)})")
