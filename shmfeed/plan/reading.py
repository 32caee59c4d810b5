"""Decides how a source's rows are reached: one by one, or in blocks through the window.

The choice sets the order of a shuffle, so it depends on the data's layout alone, never on workers or memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats import library, packed
from shmfeed.formats.array import Array, Indices, InMemory
from shmfeed.formats.contiguous import TINY_ROW
from shmfeed.formats.unpack import unpacked
from shmfeed.plan import window
from shmfeed.plan.recipe import Recipe
from shmfeed.sources.column import Column
from shmfeed.sources.rows import Rows
from shmfeed.storage import files

# What the default budget has room for. A tenth more lets chunks of "about 2 MiB" through.
MAX_WINDOW = (256 << 20) * 11 // 10
# Large enough that a task's overhead, and a disk's seek, are small beside its work.
MIN_DECODED_BLOCK = 256 << 10
PLAIN_BLOCK = 1 << 20
# A worker keeps a byte for each row of a phase, which this bounds.
MAX_BLOCK_ROWS = 1 << 14
# Compressed arrays up to this size in all, such as labels, are decoded once and held by the template.
MAX_HELD = 16 << 20
# A mapping costs each worker page tables of 1/512 of its size. This much is affordable at any worker count.
MAX_MAPPED = 256 << 20
# Each mapping keeps a descriptor open.
MAX_MAPPED_FILES = 32
# Page tables that all workers together may spend on mapping large rows, which are copied 1.6 times as fast.
PAGE_TABLES = 8 << 20
# A selection is gone through this many rows at a time, since it may have more than fit in the budget as int64.
SELECTION_STEP = 1 << 18


@dataclass
class Reading:
    rows: Rows
    #: The memory of all processes together for decoded arrays, selections, and the descriptions of shards.
    held_bytes: int = 0
    #: The first sample of each block, and then the total. None where rows are read one by one.
    edges: Indices | None = None
    #: The columns that are read in blocks.
    blocked: tuple[int, ...] = ()
    #: How many blocks are mixed.
    window: int = 0
    #: Whether even the blocked columns are mapped, so that no block need be read.
    mapped: bool = False

    @property
    def scratch_bytes(self) -> int:
        """Heap that one worker needs to read the rows."""
        return max(column.joined.scratch_bytes for column in self.rows.columns)

    @property
    def decodes_rows(self) -> bool:
        """Whether reading is the costly kind, that is, decoding rows one by one."""
        return any(column.decoded and column.chunk_rows == 1 for column in self.rows.columns)

    @property
    def keeps_blocks(self) -> bool:
        """Whether a block costs enough to be worth keeping from one epoch to the next."""
        return any(self.rows.columns[index].decoded for index in self.blocked)

    def close(self) -> None:
        """Let go of this process's open files. A later read opens them again."""
        files.close_all()
        library.close_all()


def arrange(recipe: Recipe, workers: int) -> Reading:
    """The pipeline's own source is left as it is."""
    reading = Reading(recipe.source, window=recipe.window)
    for index in range(len(reading.rows.columns)):
        _give_random_access(reading, index, only_required=True)
    leader = leader_of(reading.rows, recipe)
    if leader is not None:
        _divide(reading, leader, bool(recipe.shuffle))
    for index in range(len(reading.rows.columns)):
        if index not in reading.blocked:
            _give_random_access(reading, index, only_required=False)
    _map(reading, workers)
    for column in reading.rows.columns:
        column.joined.prepare()
    # Only now, since what is held so far decides what else is, and with that the order.
    reading.held_bytes += _description_bytes(reading, recipe.source, workers)
    return reading


def _description_bytes(reading: Reading, source: Rows, workers: int) -> int:
    columns = (*source.columns, *reading.rows.columns)
    picks = {id(pick): pick for column in columns for pick in column.picks}
    chosen = sum(pick.nbytes for pick in picks.values() if not isinstance(pick, range))
    # Workers share the pages of a selection, and each has page tables for them.
    total = chosen + chosen * workers // 512 + (0 if reading.edges is None else reading.edges.nbytes)
    for original, column in zip(source.columns, reading.rows.columns, strict=True):
        total += packed.shared_bytes(column.shards) + (workers + 1) * packed.private_bytes(column.shards)
        if original.shards is not column.shards:
            total += packed.shared_bytes(original.shards) + packed.private_bytes(original.shards)
    return total


def _replace_shards(reading: Reading, index: int, shards: Iterable[Array]) -> None:
    columns = list(reading.rows.columns)
    columns[index] = replace(columns[index], shards=packed.compact(shards, len(columns[index].shards)))
    reading.rows = replace(reading.rows, columns=tuple(columns))


def _give_random_access(reading: Reading, index: int, *, only_required: bool) -> None:
    column = reading.rows.columns[index]
    traits = column.joined.traits
    chosen = traits["must_unpack"] if only_required else traits["must_unpack"] | (traits["chunk_rows"] > 1)
    if chosen.any() and not column.dtype.hasobject:
        small = reading.held_bytes + _stored_bytes(column) <= MAX_HELD
        pairs = zip(column.shards, chosen, strict=True)
        _replace_shards(
            reading, index, (_unpack(reading, shard, small) if wanted else shard for shard, wanted in pairs)
        )


def _unpack(reading: Reading, shard: Array, small: bool) -> Array:
    if not small:
        return unpacked(shard)
    try:
        values = shard.read(np.arange(len(shard))) if len(shard) else np.empty(shard.shape, shard.dtype)
    except DataError:
        # The damage is reported at the rows that it touches, if they are ever wanted.
        return unpacked(shard) if shard.must_unpack else shard
    reading.held_bytes += values.nbytes
    return InMemory(values, shard.label)


def _stored_bytes(column: Column) -> int:
    return len(column.joined) * column.joined.row_bytes


def _is_tiny(column: Column) -> bool:
    return 0 < column.row_bytes < TINY_ROW and bool(column.joined.traits["verbatim"].all())


def leader_of(rows: Rows, recipe: Recipe) -> int | None:
    """The column whose blocks set the order, or None if rows are to be read one by one."""
    if recipe.order or rows.slides:
        return None
    widths = [0 if column.dtype.hasobject else column.row_bytes for column in rows.columns]
    chunked = [i for i, column in enumerate(rows.columns) if column.chunk_rows > 1 and 16 * widths[i] > max(widths)]
    if chunked:
        leader = max(chunked, key=widths.__getitem__)
        column = rows.columns[leader]
        chunk_rows = min(column.chunk_rows, len(column))
        mixed = min(window.WIDTH if recipe.shuffle else 8, -(-len(column) // chunk_rows))
        fits = mixed * chunk_rows * sum(widths[i] for i in chunked) <= MAX_WINDOW and chunk_rows <= MAX_BLOCK_ROWS
        return leader if fits or recipe.shuffle_window else None
    leader = widths.index(max(widths))
    column = rows.columns[leader]
    too_large_to_map = _stored_bytes(column) > MAX_MAPPED or len(column.shards) > MAX_MAPPED_FILES
    return leader if recipe.shuffle and _is_tiny(column) and too_large_to_map else None


def _divide(reading: Reading, leader: int, shuffled: bool) -> None:
    column = reading.rows.columns[leader]
    steps = _block_rows(column)
    counts = -(-column.joined.traits["rows"] // steps)
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    edges = np.append(column.edges[:-1].repeat(counts) + within * steps.repeat(counts), column.edges[-1])
    if column.unbroken():
        edges = (edges - column.locate(np.zeros(1, np.int64))).clip(0, len(column))
    else:
        if not _ascends(column):
            if not shuffled:
                return
            # A shuffle does not care in which order the rows were chosen.
            reading.rows = reading.rows.select(_ascending_order(column))
        below = np.zeros_like(edges)
        for _, rows in _chosen_rows(reading.rows.columns[leader]):
            below += rows.searchsorted(edges)
        edges = below
    reading.edges = _even_out(edges, int(steps.max())) if column.picks or len(steps) > 1 else edges
    columns = reading.rows.columns
    reading.blocked = tuple(
        i for i, other in enumerate(columns) if i == leader or _follows(other, columns[leader], steps)
    )


def _block_rows(column: Column) -> Indices:
    """For each shard, a whole number of its chunks."""
    traits = column.joined.traits
    wanted = np.where(traits["decoded"], MIN_DECODED_BLOCK, PLAIN_BLOCK) // column.row_bytes
    steps: Indices = traits["chunk_rows"] * (wanted.clip(max=MAX_BLOCK_ROWS) // traits["chunk_rows"]).clip(min=1)
    return steps


def _chosen_rows(column: Column) -> Iterator[tuple[int, Indices]]:
    """The row of every sample, in stretches, each with its first sample."""
    for low in range(0, len(column), SELECTION_STEP):
        yield low, column.locate(np.arange(low, min(low + SELECTION_STEP, len(column))))


def _ascends(column: Column) -> bool:
    last = 0
    for _, rows in _chosen_rows(column):
        if rows[0] < last or (rows[1:] < rows[:-1]).any():
            return False
        last = rows[-1]
    return True


def _ascending_order(column: Column) -> Indices:
    """A stable argsort of the samples by their rows, in no more memory than its result."""
    length = len(column)
    if length * len(column.joined) >= 1 << 63:
        return column.locate(np.arange(length)).argsort(kind="stable")
    keys = np.empty(length, np.int64)
    for low, rows in _chosen_rows(column):
        keys[low : low + len(rows)] = rows * length + np.arange(low, low + len(rows))
    keys.sort()
    keys %= length
    return keys


def _follows(other: Column, leader: Column, steps: Indices) -> bool:
    """Whether another column is best read in the leader's blocks, and can be."""
    if not _same_rows(other, leader):
        return False
    if _is_tiny(other) and _stored_bytes(other) > MAX_MAPPED // 8:
        return True
    traits = other.joined.traits
    aligned = (steps % traits["chunk_rows"] == 0) | (steps >= traits["rows"])
    return other.chunk_rows > 1 and not other.dtype.hasobject and bool(aligned.all())


def _same_rows(one: Column, other: Column) -> bool:
    return list(map(id, one.picks)) == list(map(id, other.picks)) and np.array_equal(one.edges, other.edges)


def _even_out(edges: Indices, most: int) -> Indices:
    """Join neighbours that a selection left small, and divide a block that repeats made too large."""
    kept = [0]
    for low, high in pairwise(edges.tolist()):
        if high - kept[-1] > most and low > kept[-1]:
            kept.append(low)
        kept.extend(range(kept[-1] + most, high, most))
    return np.array([*kept, edges[-1]])


def _map(reading: Reading, workers: int) -> None:
    """Map what costs few page tables, tiny rows first, since they gain most."""
    room, descriptors = max(MAX_MAPPED * 9 // 8, PAGE_TABLES * 512 // max(workers, 2)), MAX_MAPPED_FILES * 2
    unmapped = set(reading.blocked)
    for index, column in sorted(enumerate(reading.rows.columns), key=lambda each: each[1].row_bytes):
        traits = column.joined.traits
        size, count = int(traits["mappable_bytes"].sum()), int(np.count_nonzero(traits["mappable_bytes"]))
        if not count or size > room or count > descriptors or len(traits) > packed.MAX_LIVE:
            continue
        tiny = column.row_bytes < TINY_ROW and bool(traits["mappable_bytes"][traits["rows"] > 0].all())
        if index in reading.blocked and not tiny:
            continue
        # A fault reads from the disk one page at a time, where hints and preadv read many at once.
        gains_when_cold = tiny and index not in reading.blocked
        if gains_when_cold or all(shard.is_cached() for shard in column.shards if shard.mappable_bytes):
            room, descriptors = room - size, descriptors - count
            unmapped.discard(index)
            _replace_shards(reading, index, (shard.mapped() for shard in column.shards))
    reading.mapped = not unmapped
