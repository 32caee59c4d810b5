"""EXIF orientation: turning pixels upright, and telling when a mask lies across its picture."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmfeed.formats.array import AnyArray
from shmfeed.formats.images.headers import ORIENTATION

# For each orientation: the step along rows and along columns, after any swap of the two.
_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
QUARTER_TURNS = (5, 6, 7, 8)


def fill_upright(out: AnyArray, orientation: int | None, fill: Callable[[AnyArray], None]) -> None:
    """`fill` resizes the pixels as they are stored. Turning them after that moves fewer."""
    if orientation not in _STEPS:
        return fill(out)
    axes = (1, 0, 2) if orientation in QUARTER_TURNS else (0, 1, 2)
    stored = np.empty(out.transpose(axes).shape, out.dtype)
    fill(stored)
    down, across = _STEPS[orientation]
    out[...] = stored.transpose(axes)[::down, ::across]


class Stance(NamedTuple):
    quarter_turned: bool
    #: By how many pixels it is wider than tall, once it is upright.
    wider_by: int

    @classmethod
    def of(cls, image: Any) -> "Stance":
        """From Pillow's image, before its pixels are loaded."""
        # Pillow would decode a whole PNG to look for a tag.
        tagged = "exif" in image.info or image.format == "TIFF"
        turned = tagged and image.getexif().get(ORIENTATION) in QUARTER_TURNS
        # It gives a TIFF's size as it is after the turn.
        width, height = image.size[::-1] if turned and image.format != "TIFF" else image.size
        return cls(turned, width - height)

    def lies_across(self, other: "Stance") -> bool:
        """Whether a quarter turn leaves one wide and the other tall."""
        return (self.quarter_turned or other.quarter_turned) and self.wider_by * other.wider_by < 0
