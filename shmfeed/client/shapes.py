"""Which axes of a feed's fields vary. TensorFlow must be told before the first batch."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shmfeed import casting, nest
from shmfeed.client.core import FeedCore
from shmfeed.client.position import Position
from shmfeed.errors import ShmfeedError, UserCodeError
from shmfeed.protocol import Info
from shmfeed.values.parts import PLAIN
from shmfeed.values.sealed import opened

# Two batches are often alike by chance. More are looked at, unless they are slow to come.
LOOKS = 8
LOOK_SECONDS = 0.5


class Field(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


def _until_error(batches: Iterator[Any]) -> Iterator[Any]:
    """An error after the first batch is left to arrive at its own step."""
    yield from islice(batches, 1)
    with suppress(ShmfeedError):
        yield from batches


def infer(batches: Iterator[Any], info: Info) -> tuple[nest.Structure, dict[str, Field]]:
    """The structure, and each field by its path, with None for the rows and for any axis seen to vary."""
    structure: nest.Structure = None
    fields: dict[str, Field] = {}
    deadline = None
    # A generator's first two batches can be read again for nothing, but not more.
    for seen, batch in enumerate(_until_error(batches), 1):
        own_structure, leaves = nest.flatten(batch)
        # The fields are in the first batch's order, and a later dict may list its keys in another.
        structure = structure if fields else own_structure
        for path, leaf in zip(nest.paths(own_structure), leaves, strict=True):
            loose = {0, *info.padded.get(path, ())}
            before = fields.get(path, Field(leaf.shape, leaf.dtype))
            sizes = enumerate(zip(before.shape, leaf.shape, strict=False))
            fields[path] = before._replace(
                shape=tuple(a if a == b and axis not in loose else None for axis, (a, b) in sizes)
            )
        deadline = deadline or time.monotonic() + LOOK_SECONDS
        if info.fixed_shapes or seen == LOOKS or (seen >= 2 and (info.replays or time.monotonic() > deadline)):
            break
    return structure, fields


def look(core: FeedCore, at: Position, *, repeat: bool = False) -> tuple[nest.Structure, dict[str, Field]]:
    """What `infer` makes of the batches from `at`, or of the next epoch's if none is left there."""
    for start in (at, at.next_epoch):
        with closing(core.read(start, repeat=repeat)) as steps:
            structure, fields = infer((opened(batch, PLAIN) for batch, _ in steps), core.info)
        if fields:
            break
    return structure, fields


def _keeps_its_values(leaf: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> bool:
    if leaf.dtype == dtype or not leaf.size:
        return True
    if leaf.dtype.kind in "OSU" or dtype.kind in "OSU":
        return leaf.dtype.kind in "OSU" and dtype.kind in "OSU"
    if leaf.dtype.kind in "iu" and dtype.kind in "iufc":
        return casting.first_altered(leaf, dtype) is None
    return bool(np.can_cast(leaf.dtype, dtype))


def check(batch: Any, fields: dict[str, Field], remedy: str) -> None:
    """Raise our own error where TensorFlow would raise an obscure one, or cast silently."""
    structure, leaves = nest.flatten(batch)
    if (paths := nest.paths(structure)) != list(fields) and set(paths) != set(fields):
        raise UserCodeError(
            f"A batch has the fields {paths!r:.200}, but TensorFlow was told {list(fields)!r:.200}, from the first "
            "batches. Let collate return as many arrays every time."
        )
    for path, leaf in zip(paths, leaves, strict=True):
        shape, dtype = fields[path]
        fits = len(shape) == leaf.ndim and all(size in (None, got) for size, got in zip(shape, leaf.shape, strict=True))
        if not fits or not _keeps_its_values(leaf, dtype):
            raise UserCodeError(
                f"Field {path or 'x'} of a batch is {leaf.shape} {leaf.dtype}, but TensorFlow was told "
                f"{shape} {dtype}, from the first batches. {remedy}"
            )
