"""Decides how a source's rows are reached: one by one, or in blocks through the window.

The choice sets the order of a shuffle, so it depends on the data's layout alone, never on workers or memory.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from shmfeed.errors import DataError
from shmfeed.formats.array import Array, Indices, InMemory
from shmfeed.formats.contiguous import MAX_MAPPED, TINY_ROW, Contiguous
from shmfeed.pipeline import window
from shmfeed.pipeline.pipeline import Pipeline
from shmfeed.sources.column import Column
from shmfeed.sources.rows import Rows

# What the default budget has room for. A tenth more lets chunks of "about 2 MiB" through.
MAX_WINDOW = (256 << 20) * 11 // 10
# Large enough that a task's overhead, and a disk's seek, are small beside its work.
MIN_DECODED_BLOCK = 256 << 10
PLAIN_BLOCK = 1 << 20
# A worker keeps a byte for each row of a phase, which this bounds.
MAX_BLOCK_ROWS = 1 << 14
# Compressed arrays up to this size in all, such as labels, are decoded once and held by the template.
MAX_HELD = 16 << 20
# Each mapping keeps a descriptor open.
MAX_MAPPED_FILES = 32
# Page tables that all workers together may spend on mapping large rows, which are copied 1.6 times as fast.
PAGE_TABLES = 8 << 20


@dataclass
class Reading:
    rows: Rows
    held_bytes: int = 0
    #: The first sample of each block, and then the total. None where rows are read one by one.
    edges: Indices | None = None
    #: The columns that are read in blocks.
    blocked: tuple[int, ...] = ()
    #: How many blocks are mixed.
    window: int = 0
    #: Whether even the blocked columns are mapped, so that no block need be read.
    mapped: bool = False

    def replace_column(self, index: int, column: Column) -> None:
        self.rows = replace(self.rows, columns=(*self.rows.columns[:index], column, *self.rows.columns[index + 1 :]))

    def give_random_access(self, index: int, *, only_required: bool = False) -> None:
        column = self.rows.columns[index]
        small = self.held_bytes + _stored_bytes(column) <= MAX_HELD
        shards = [
            self._unpack(shard, small) if shard.must_unpack or (shard.chunk_rows > 1 and not only_required) else shard
            for shard in column.shards
        ]
        self.replace_column(index, replace(column, shards=tuple(shards)))

    def _unpack(self, shard: Array, small: bool) -> Array:
        if shard.dtype.hasobject:
            return shard
        if small:
            values = np.empty(shard.shape, shard.dtype)
            try:
                if len(shard):
                    shard.read_into(np.arange(len(shard)), values)
            except DataError:
                # The damage is reported at the rows that it touches, if they are ever wanted.
                if not shard.must_unpack:
                    return shard
            else:
                self.held_bytes += values.nbytes
                return InMemory(values, shard.label)
        from shmfeed.storage.cache import unpacked  # Its imports would slow every start.

        return unpacked(shard)


def arrange(pipeline: Pipeline, workers: int) -> Reading:
    reading = Reading(pipeline.source, window=pipeline.window)
    for index in range(len(reading.rows.columns)):
        reading.give_random_access(index, only_required=True)
    leader = leader_of(reading.rows, pipeline)
    if leader is not None:
        _divide(reading, leader, bool(pipeline.shuffle))
    for index in range(len(reading.rows.columns)):
        if index not in reading.blocked:
            reading.give_random_access(index)
    _map(reading, workers)
    for column in reading.rows.columns:
        for shard in column.shards:
            shard.prepare()
    return reading


def _stored_bytes(column: Column) -> int:
    return int(column.edges[-1]) * column.shards[0].row_bytes


def _is_tiny(column: Column) -> bool:
    return 0 < column.row_bytes < TINY_ROW and all(isinstance(shard, Contiguous) for shard in column.shards)


def _block_rows(shard: Array, widest: int) -> int:
    wanted = min((MIN_DECODED_BLOCK if shard.decoded else PLAIN_BLOCK) // widest, MAX_BLOCK_ROWS)
    return shard.chunk_rows * max(wanted // shard.chunk_rows, 1)


def leader_of(rows: Rows, pipeline: Pipeline) -> int | None:
    """The column whose blocks set the order, or None if rows are to be read one by one."""
    if pipeline.order or rows.slides:
        return None
    widths = [0 if column.dtype.hasobject else column.row_bytes for column in rows.columns]
    chunked = [i for i, column in enumerate(rows.columns) if column.chunk_rows > 1 and 16 * widths[i] > max(widths)]
    if chunked:
        leader = max(chunked, key=widths.__getitem__)
        column = rows.columns[leader]
        chunk_rows = min(column.chunk_rows, len(column))
        mixed = min(window.WIDTH if pipeline.shuffle else 8, -(-len(column) // chunk_rows))
        fits = mixed * chunk_rows * sum(widths[i] for i in chunked) <= MAX_WINDOW and chunk_rows <= MAX_BLOCK_ROWS
        return leader if fits or pipeline.shuffle_window else None
    leader = widths.index(max(widths))
    column = rows.columns[leader]
    too_large_to_map = _stored_bytes(column) > MAX_MAPPED or len(column.shards) > MAX_MAPPED_FILES
    return leader if pipeline.shuffle and _is_tiny(column) and too_large_to_map else None


def _divide(reading: Reading, leader: int, shuffled: bool) -> None:
    column = reading.rows.columns[leader]
    steps = [_block_rows(shard, column.row_bytes) for shard in column.shards]
    starts = [np.arange(low, high, step) for (low, high), step in zip(pairwise(column.edges), steps, strict=True)]
    edges, length = np.concatenate([*starts, column.edges[-1:]]), len(column)
    if column.unbroken():
        edges = (edges - column.locate(np.zeros(1, np.int64))).clip(0, length)
    else:
        chosen = column.locate(np.arange(length))
        if (chosen[1:] < chosen[:-1]).any():
            if not shuffled:
                return
            # A shuffle does not care in which order the rows were chosen.
            reading.rows = reading.rows.select(order := chosen.argsort(kind="stable"))
            chosen = chosen[order]
        edges = chosen.searchsorted(edges)
    reading.edges = _even_out(edges, max(steps)) if column.picks or len(steps) > 1 else edges

    def follows(other: Column) -> bool:
        if _is_tiny(other) and _stored_bytes(other) > MAX_MAPPED // 8:
            return _same_rows(other, column)
        shards = zip(steps, other.shards, strict=False)
        aligned = all(step % shard.chunk_rows == 0 or step >= len(shard) for step, shard in shards)
        return other.chunk_rows > 1 and not other.dtype.hasobject and aligned and _same_rows(other, column)

    columns = reading.rows.columns
    column = columns[leader]
    reading.blocked = tuple(i for i, other in enumerate(columns) if i == leader or follows(other))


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
    room, files = max(MAX_MAPPED * 9 // 8, PAGE_TABLES * 512 // max(workers, 2)), MAX_MAPPED_FILES * 2
    unmapped = set(reading.blocked)
    for index, column in sorted(enumerate(reading.rows.columns), key=lambda each: each[1].row_bytes):
        shards = [shard for shard in column.shards if isinstance(shard, Contiguous)]
        fits = shards and _stored_bytes(column) <= room and len(shards) <= files
        if index in reading.blocked:
            fits = fits and _is_tiny(column) and all(shard.stride == shard.row_bytes for shard in shards)
        # A fault reads from the disk one page at a time, where hints and preadv read many at once.
        if fits and ((_is_tiny(column) and index not in reading.blocked) or all(shard.is_cached() for shard in shards)):
            room, files = room - _stored_bytes(column), files - len(shards)
            unmapped.discard(index)
            for shard in shards:
                shard.map()
    reading.mapped = not unmapped
