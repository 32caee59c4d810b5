"""Checks a user's choice of rows, and turns it into the picks and offsets of a Column."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shmfeed.errors import SelectionError, UsageError
from shmfeed.formats.array import AnyArray, Indices
from shmfeed.sources.column import Column, Pick


def to_index(index: int, length: int) -> int:
    if not -length <= index < length:
        raise SelectionError(f"Index {index} is out of range: the source has {length} rows.")
    return index % length


def to_pick(chosen: Any, length: int) -> Pick:
    if isinstance(chosen, slice):
        try:
            pick: Pick = range(length)[chosen]
        except (TypeError, ValueError) as error:
            raise SelectionError(f"{chosen} cannot select rows: {error}.") from None
    else:
        pick = to_indices(chosen, length)
    if not len(pick):
        raise SelectionError(f"The selection is empty: it chooses none of the {length} rows. Choose some.")
    return pick


def to_indices(chosen: Any, length: int) -> AnyArray:
    """Indices or a mask, as a private array of non-negative indices of the narrowest type that serves."""
    try:
        indices = np.asarray(chosen)
    except ValueError:
        indices = np.asarray(None)
    if indices.ndim != 1:
        raise SelectionError(
            f"Rows are chosen by a slice, or a flat list of indices or booleans, not {chosen!r:.60}. "
            "For one sample, give an int; for a column vector, use .ravel()."
        )
    if indices.dtype == bool:
        if len(indices) != length:
            raise SelectionError(f"The mask has {len(indices)} entries, but the source has {length} rows.")
        indices = np.flatnonzero(indices)
    elif len(indices):
        if indices.dtype.kind not in "iu":
            raise SelectionError(f"Indices must be integers, but are {indices.dtype}. Use .astype(int).")
        to_index(int(indices.min()), length)
        to_index(int(indices.max()), length)
        if indices.min() < 0:
            indices = indices.astype(np.int64) % length
    return indices.astype(np.uint32 if length <= 1 << 32 else np.int64)


def draw(length: int, fraction: float, seed: int) -> AnyArray:
    """A random mask with that fraction of its entries set."""
    if not isinstance(fraction, float | np.floating) or not 0 < fraction < 1:
        raise UsageError(f"split takes the fraction to hold out, between 0 and 1, but got {fraction!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"seed must be a whole number of at least 0, but is {seed!r}.")
    if length < 2:
        raise SelectionError("A source of one row cannot be split: one side would be empty.")
    mask = np.zeros(length, bool)
    mask[: min(max(round(length * fraction), 1), length - 1)] = True
    # NumPy promises that RandomState's stream never changes, so a held-out set outlasts an upgrade.
    np.random.RandomState(np.random.MT19937(seed)).shuffle(mask)
    return mask


def to_offsets(length: int | Sequence[int], rows: int) -> Indices:
    """The rows of a sliding sample, counted from the first that it spans."""
    given = np.asarray(None)
    with suppress(ValueError):
        given = np.asarray(length)
    if given.dtype.kind not in "iu" or given.ndim > 1 or not given.size or (given.ndim == 0 and given < 1):
        raise UsageError(f"sliding takes a length of at least 1, or a list of row offsets, not {length!r:.60}.")
    if given.ndim:
        return given.astype(np.int64) - min(int(given.min()), 0)
    if given > rows:
        raise UsageError(f"A sliding length of {length} is longer than all {rows} rows. Use a smaller length.")
    return np.arange(int(given))


def unbroken_runs(columns: Sequence[Column], across_files: bool) -> Indices:
    """The edges of the runs of samples that are consecutive rows in every column."""
    length = len(columns[0])
    edges = [np.array([0, length])]
    for column in columns:
        breaks = column.joined.gaps if across_files else np.concatenate([column.joined.gaps, column.edges])
        if column.unbroken():
            edges.append((breaks - column.locate(np.zeros(1, np.int64))).clip(0, length))
        else:
            rows = column.locate(np.arange(length))
            edges.append(np.flatnonzero(np.diff(rows) != 1) + 1)
            edges.append(np.flatnonzero(np.isin(rows, breaks)))
    return np.unique(np.concatenate(edges))
