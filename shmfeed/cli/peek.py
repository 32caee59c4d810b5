"""`shmfeed peek`: the first batch, as the model would get it."""

import math
from typing import Annotated, Any

import numpy as np
import typer

from shmfeed import nest
from shmfeed.cli import text
from shmfeed.cli.target import Memory, Target, Timeout, private_feed, takes_target
from shmfeed.errors import UsageError, import_extra, printable

MAX_TILES = 64
GAP = 2
CHANNELS = (1, 3, 4)
# Anything narrower is more likely a few features than a picture.
LEAST_SIDE = 5


@takes_target
def command(
    target: Target,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="Save the batch's images as a grid, to this new PNG file."),
    ] = None,
    memory: Memory = None,
    timeout: Timeout = 300,
) -> None:
    """Show the shapes, types and ranges of a pipeline's first batch, and save its images.

    Data files are shuffled unless --no-shuffle is given.
    """
    with private_feed(target.pipeline(), None, memory, timeout) as feed:
        batch = next(iter(feed))
        known = feed.info.known_length and not feed.info.counts
        steps = f"{len(feed):,}" if known else "an unknown number of"
        structure, leaves = nest.flatten(nest.map_leaves(lambda leaf: leaf.copy(), batch))
    print(f"The first of {steps} batches an epoch:\n")
    paths = [f"batch{path}" for path in nest.paths(structure)]
    rows = [(path, leaf.shape, leaf.dtype, _values(leaf)) for path, leaf in zip(paths, leaves, strict=True)]
    print(text.columns([("field", "shape", "type", "values"), *rows]))
    pictures = [images for leaf in leaves if (images := _as_images(leaf)) is not None]
    if output is not None:
        _save(pictures, output)
        print(printable(f"\nSaved the images to {output}."))
    elif pictures:
        print("\nTo see its images, add: --output grid.png")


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


def _as_images(leaf: Any) -> Any:
    """Its first rows as (rows, height, width, 3) uint8, or None. Other types are stretched to that."""
    if leaf.dtype.kind not in "biuf" or leaf.ndim not in (3, 4) or not leaf.size:
        return None
    images = leaf[:MAX_TILES] if leaf.ndim == 4 else leaf[:MAX_TILES, :, :, None]
    if images.shape[3] not in CHANNELS:
        images = np.moveaxis(images, 1, 3)
    if images.shape[3] not in CHANNELS or min(images.shape[1:3]) < LEAST_SIDE:
        return None
    images = images[..., :3]
    # A mask of a few classes would look black.
    if images.dtype != np.uint8 or images.max() < 32:
        finite = images[np.isfinite(images)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        scaled = (images.astype(np.float64) - low) / (high - low or 1) * 255
        images = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    return np.broadcast_to(images, (*images.shape[:3], 3))


def _save(pictures: list[Any], path: str) -> None:
    """One grid for each field, side by side, so that an image and its mask have the same place in theirs."""
    if not pictures:
        raise UsageError("No field of this batch is shaped like images, so there is nothing to save.")
    pillow = import_extra("PIL.Image", "images", "Saving a grid")
    across = math.ceil(math.sqrt(max(map(len, pictures))))
    width = sum(across * (images.shape[2] + GAP) for images in pictures)
    height = max(math.ceil(len(images) / across) * (images.shape[1] + GAP) for images in pictures)
    sheet, left = pillow.new("RGB", (width - GAP, height - GAP), "white"), 0
    for images in pictures:
        down, along = images.shape[1] + GAP, images.shape[2] + GAP
        for index, image in enumerate(images):
            sheet.paste(pillow.fromarray(image), (left + index % across * along, index // across * down))
        left += across * along
    try:
        with open(path, "xb") as file:
            sheet.save(file, "PNG")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give --output another path.") from None
