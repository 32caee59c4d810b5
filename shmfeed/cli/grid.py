"""A batch's images as one PNG file, with a caption under each."""

import math
from typing import Any

import numpy as np

from shmfeed.errors import UsageError, import_extra

MAX_TILES = 64
GAP = 2
# Captions that are closer read as one line.
CAPTION_GAP = 8
CHANNELS = (1, 3, 4)
# Anything narrower is more likely a few features than a picture.
LEAST_SIDE = 5


def as_images(leaf: Any) -> Any:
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


def save(fields: list[tuple[Any, list[str]]], path: str) -> None:
    """A grid for each field's images and captions, side by side, so that an image and its mask have the same place."""
    pillow, drawing = (import_extra(f"PIL.{name}", "images", "Saving a grid") for name in ("Image", "ImageDraw"))
    across = math.ceil(math.sqrt(max(len(images) for images, _ in fields)))
    ruler = drawing.Draw(pillow.new("RGB", (1, 1)))
    tiles, left, bottom = [], 0, 0
    for images, captions in fields:
        text_width, text_height = np.max([ruler.textbbox((0, 0), caption)[2:] for caption in captions], axis=0)
        along, down = (
            max(images.shape[2], int(text_width) + CAPTION_GAP) + GAP,
            images.shape[1] + int(text_height) + GAP,
        )
        for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
            tiles.append((left + index % across * along, index // across * down, image, caption))
        left += across * along
        bottom = max(bottom, math.ceil(len(images) / across) * down)
    sheet = pillow.new("RGB", (left - GAP, bottom - GAP), "white")
    for x, y, image, caption in tiles:
        sheet.paste(pillow.fromarray(image), (x, y))
        drawing.Draw(sheet).text((x, y + len(image)), caption, "black")
    try:
        with open(path, "xb") as file:
            sheet.save(file, "PNG")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give --output another path.") from None
