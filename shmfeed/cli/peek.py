"""`shmfeed peek`: the first batch, as the model would get it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, cast

import numpy as np
import typer

from shmfeed.cli import grid, text
from shmfeed.cli.fields import arrays_in
from shmfeed.cli.target import Memory, Target, takes_target
from shmfeed.errors import ShmfeedError, UsageError, printable
from shmfeed.pipeline import Pipeline
from shmfeed.private import start
from shmfeed.processes.loading import load

# A longer label would set the images far apart.
MAX_LABEL = 32


@takes_target
def command(
    target: Target,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="Save the batch's images as a grid, to this new PNG file.")
    ] = None,
    memory: Memory = None,
    timeout: Annotated[float | None, typer.Option(help="The seconds that one call of your code may take.")] = None,
) -> None:
    """Show the shapes, types and ranges of a pipeline's first batch, and save its images with labels and rows.

    Data files are shuffled unless --no-shuffle is given. The batch is made in this process, unless --memory or
    --timeout sets a limit, which takes a server.
    """
    with _printing_to_stderr():
        named = target.pipeline()
        pipeline = cast(Pipeline, load(named)) if isinstance(named, str) else named
        limits: dict[str, Any] = {
            key: limit for key, limit in [("memory", memory), ("timeout", timeout)] if limit is not None
        }
        with start(pipeline, workers=None if limits else 0, **limits) as feed:
            fields = {path: leaf.copy() for path, leaf in arrays_in(next(iter(feed)))}
            known = feed.info.known_length and not feed.info.counts
            steps = f"{len(feed):,}" if known else "an unknown number of"
    print(f"The first of {steps} batches an epoch:\n")
    paths, leaves = [f"batch{path}" for path in fields], list(fields.values())
    rows = [(path, leaf.shape, leaf.dtype, _values(leaf)) for path, leaf in zip(paths, leaves, strict=True)]
    print(text.columns([("field", "shape", "type", "values"), *rows]))
    pictures = [(images, len(leaf)) for leaf in leaves if (images := grid.as_images(leaf)) is not None]
    if output is not None:
        if not pictures:
            raise UsageError("No field of this batch is shaped like images, so there is nothing to save.")
        with _printing_to_stderr():
            captions = {count: _captions(pipeline, leaves, count) for count in {count for _, count in pictures}}
        grid.save([(images, captions[count][: len(images)]) for images, count in pictures], output)
        print(printable(f"\nSaved the images to {output}."))
    elif pictures:
        print("\nTo see its images, add: --output grid.png")


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """What the user's code prints, here or in a worker, must not get into our output."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _values(leaf: Any) -> str:
    if not leaf.size:
        return "none"
    if leaf.dtype.kind not in "biuf" and leaf.dtype.name != "bfloat16":
        return f"such as {np.ravel(leaf)[:1].tolist()[0]!r:.60}"
    finite, parts = leaf[np.isfinite(leaf)], []
    if finite.size:
        ends = [str(end) if leaf.dtype.kind in "biu" else f"{float(end):.4g}" for end in (finite.min(), finite.max())]
        parts.append(f"{' to '.join(ends)}, mean {finite.mean(dtype=np.float64):.4g}")
    if finite.size < leaf.size:
        parts.append(f"{leaf.size - finite.size:,} NaN or infinite")
    return ", ".join(parts)


def _captions(pipeline: Pipeline, leaves: list[Any], count: int) -> list[str]:
    """For each of a batch's `count` images, a line with its labels and one with its row, where those are known."""
    labels = _labels(leaves, count, getattr(pipeline.source, "classes", None) or [])
    lines = [[text.line(", ".join(each))[:MAX_LABEL] for each in zip(*labels, strict=True)], _rows(pipeline, count)]
    return ["\n".join(line[index] for line in lines if line) for index in range(count)]


def _labels(leaves: list[Any], count: int, classes: list[str]) -> list[list[str]]:
    """The text of each field that has one value for each image, or a one-hot row of the classes."""
    fields = []
    for leaf in leaves:
        if leaf.shape in ((count,), (count, 1)):
            fields.append(leaf.ravel())
        elif leaf.shape == (count, len(classes)) and ((leaf == 1).sum(1) == 1).all() and np.isin(leaf, (0, 1)).all():
            fields.append(leaf.argmax(1))
    # Of several fields of whole numbers, any could be the class.
    only_one = sum(field.dtype.kind in "iu" for field in fields) == 1
    names = dict(enumerate(classes)) if only_one else {}

    def label(value: Any) -> str:
        if type(value) is int and value in names:
            # Pillow's font lacks most scripts, so the number stays.
            return f"{value} {names[value]}"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return [list(map(label, field.tolist())) for field in fields]


def _rows(pipeline: Pipeline, count: int) -> list[str]:
    """None at all, where the batch's images may not be the source's rows one by one."""
    if pipeline.whole or len(rows := pipeline.indices(0, 0)) != count:
        return []
    if pipeline.on_error == "skip":
        # A map may have made up for a skipped sample, or the whole of the first batch may have been skipped.
        try:
            replace(pipeline, on_error="raise").batch(0, 0)
        except ShmfeedError:
            return []
    return [f"row {row}" for row in rows]
