"""Checks made while a source is described, since the fast readers bypass each format's own library.

A few places of one array of each layout are read both ways. A layout leaves out the number of rows, so that
thousands of shards cost one comparison.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import AnyArray, FileArray
from shmfeed.formats.boxes import Box
from shmfeed.formats.tiled import Tiled

# One place is always compared, and more while they fit in this. libhdf5 takes 7 ms to inflate as much.
SAMPLE_BYTES = 1 << 20
# A row or chunk larger than this would delay the start, so it is not compared.
MAX_COMPARED_BYTES = 4 << 20
# What one source may read to verify checksums that reading in place passes over: 0.1 s from the page cache.
MAX_CHECKSUM_BYTES = 256 << 20

ReadBox = Callable[[Box], AnyArray]


class Audit:
    """What has been checked so far, for all the files of one source."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, bool] = {}
        self._checksum_bytes_left = MAX_CHECKSUM_BYTES

    def trusts(self, layout: Hashable, compare: Callable[[], bool]) -> bool:
        """The result of `compare` for the first array that had this layout."""
        if layout not in self._verdicts:
            self._verdicts[layout] = compare()
        return self._verdicts[layout]

    def allows_checksum(self, size: int) -> bool:
        """Whether `size` more bytes may be read to verify a checksum. If so, they count as read."""
        if size > self._checksum_bytes_left:
            return False
        self._checksum_bytes_left -= size
        return True


def rows_agree(array: FileArray, order: Sequence[int], reference: ReadBox) -> bool:
    """Whether a few rows equal what `reference` reads. `order` gives its axis behind each axis of `array`."""
    if not len(array) * array.row_bytes:
        return True
    if array.must_unpack:
        # Only its start can be reached without reading all of it.
        box, values = next(array.pieces(SAMPLE_BYTES // 16 // array.dtype.itemsize + 1))
        return isinstance(values, np.ndarray) and same_values(values, _in_our_order(reference, order, box))
    boxes = _places(array.shape, (1, *array.shape[1:]), array.chunk_rows * array.row_bytes)
    return all(_agree(array.read_box, reference, order, box) for box in boxes)


def chunks_agree(array: Tiled, reference: ReadBox) -> bool:
    """As `rows_agree`, a chunk at a time: one row may cross thousands."""
    boxes = _places(array.shape, array.chunks, array.chunk_bytes)
    return all(_agree(array.read_box, reference, array.order, box) for box in boxes)


def _places(shape: Sequence[int], unit: Sequence[int], unit_bytes: int) -> Iterator[Box]:
    """The last and first units, the two other corners, and one in the middle, as far as they are affordable."""
    if unit_bytes > MAX_COMPARED_BYTES:
        return
    first = (0,) * len(shape)
    last = tuple((size - 1) // step for size, step in zip(shape, unit, strict=True))
    middle = tuple(index // 2 for index in last)
    places = dict.fromkeys([last, first, first[:1] + last[1:], last[:1] + first[1:], middle])
    for place in islice(places, max(1, SAMPLE_BYTES // unit_bytes)):
        sides = zip(place, unit, shape, strict=True)
        yield tuple(slice(index * step, min((index + 1) * step, size)) for index, step, size in sides)


def _in_our_order(reference: ReadBox, order: Sequence[int], box: Box) -> AnyArray:
    return reference(tuple(box[order.index(axis)] for axis in range(len(box)))).transpose(order)


def _agree(own: ReadBox, reference: ReadBox, order: Sequence[int], box: Box) -> bool:
    """A place that neither can read is damaged, which is reported if its rows are ever wanted."""
    try:
        ours = own(box)
    except DataError:
        ours = None
    try:
        theirs = _in_our_order(reference, order, box)
    except OSError:
        return ours is None
    return ours is not None and same_values(ours, theirs)


def same_values(ours: AnyArray, theirs: AnyArray) -> bool:
    if ours.dtype.names:
        return ours.dtype.names == theirs.dtype.names and all(
            same_values(ours[name], theirs[name]) for name in ours.dtype.names
        )
    if ours.dtype.newbyteorder("=") != theirs.dtype.newbyteorder("="):
        return False
    return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind in "fcmM")
