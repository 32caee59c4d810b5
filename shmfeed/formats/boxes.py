"""Arithmetic on boxes: the parts of an array that have one slice, with a start and a stop, for each axis."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import TypeAlias

Box: TypeAlias = tuple[slice, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]


def grid_of(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    """The number of chunks along each axis."""
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))


def places(box: Box, chunks: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The place in the grid of each chunk that a box touches."""
    return product(*(range(side.start // size, -(-side.stop // size)) for side, size in zip(box, chunks, strict=True)))


def overlap(box: Box, place: Sequence[int], chunks: Sequence[int]) -> Box:
    """The part of a box that lies in the chunk at `place`."""
    sides = zip(box, place, chunks, strict=True)
    return tuple(slice(max(side.start, i * size), min(side.stop, (i + 1) * size)) for side, i, size in sides)


def cover(shape: Sequence[int], unit: Sequence[int], cells: int) -> Iterator[Box]:
    """Cover `shape` in C order with boxes of whole `unit`s, each of at most `cells` elements or one unit."""
    tile = [max(1, min(pair)) for pair in zip(shape, unit, strict=True)]
    for axis in reversed(range(len(shape))):
        tile[axis] = max(1, min(shape[axis], tile[axis] * max(1, cells // math.prod(tile))))
        if tile[axis] < shape[axis]:
            break
    for corner in product(*map(range, [0] * len(shape), shape, tile)):
        yield tuple(slice(low, min(low + t, size)) for low, t, size in zip(corner, tile, shape, strict=True))
