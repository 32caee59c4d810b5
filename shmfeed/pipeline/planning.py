"""Tries the user's code once, and sums a pipeline up as the Plan that the server works from."""

import os
from contextlib import suppress
from time import perf_counter
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from shmfeed.arena import layout
from shmfeed.errors import BudgetError, ShmfeedError
from shmfeed.pipeline import collate
from shmfeed.pipeline.batching import RowBatcher
from shmfeed.pipeline.collate import Unusable
from shmfeed.pipeline.fetching import Blocks, Direct
from shmfeed.pipeline.guard import Unlocated
from shmfeed.pipeline.maker import Maker
from shmfeed.pipeline.reading import MAX_WINDOW, Reading
from shmfeed.pipeline.work import Cut, Plan, Task
from shmfeed.protocol import Info, Record
from shmfeed.sources.user import Files, Generated

# Slow samples are not all made for the trial: those made in this time stand for the rest of the batch.
TRIAL_SECONDS = 0.02
# A guess, until the first tasks are timed.
DECODE_BYTES_A_SECOND = 100e6


class Trial(Record, frozen=True):
    batch_bytes: int = 0
    row_bytes: int = 0
    seconds: float = 0.0
    #: The size of the user's first whole batch.
    item_bytes: int = 0
    padded: dict[str, list[int]] = {}


def _size(batch: collate.Batch | None) -> int:
    return layout.size_of((leaf.shape, leaf.dtype) for leaf in batch.leaves) if batch else 0


def try_out(maker: Maker, *, whole_batch: bool = True) -> Trial:
    """Make something like the first batch. An error is left to arrive at the step that it belongs to."""
    pipeline, task = maker.pipeline, Task(Cut(0, 0, 1), 0, 0)
    rows = maker.reading.rows if maker.reading else pipeline.source
    batcher = RowBatcher(pipeline, maker.guard, Direct(Reading(rows), 0, shuffle=False))
    size = min(pipeline.batch_size or 1, len(rows)) if not rows.whole else 1
    began, parts, made = perf_counter(), [], 0
    with suppress(ShmfeedError, Unusable):
        while made < size and not (made and (not whole_batch or perf_counter() > began + TRIAL_SECONDS)):
            end = min(2 * made + 1, size) if batcher.by_sample or batcher.decodes else size
            parts += [part] if (part := batcher.gather(task, 0, made, end)) else []
            made = end
        if parts:
            seconds, batch = (perf_counter() - began) * size / made, collate.join(parts, pipeline.pad)
            item_bytes, began = _size(batch), perf_counter()
            if pipeline.batch_size and batch.rows():
                size = pipeline.batch_size if rows.whole else size
                batch = batch.take(np.arange(size) % len(batch.leaves[0]))
            row_bytes = _size(batch.take(slice(1))) if batch.rows() else 0
            batch_bytes = _size(batcher.finish([batch], task, 0, 0, 1))
            return Trial(batch_bytes, row_bytes, seconds + perf_counter() - began, item_bytes, batcher.padded)
    return Trial()


def last_digests(maker: Maker, which: int, rows: tuple[int, ...]) -> tuple[int, int]:
    """The digests of the last two of these items of an object, all fetched with the same seeds."""
    items, digests = maker.items[which], []
    for row in rows:
        try:
            # A call may make a generator that the next needs seeded.
            maker.guard.seeder.search()
            item = maker.batcher.load(items, 0, 0, row)
            digests.append(collate.to_arrays(item, maker.pipeline.pad, is_batch=maker.pipeline.whole).digest())
        except (Unlocated, Unusable):
            return 0, 0
    return digests[-2], digests[-1]


def make_plan(maker: Maker, trial: Trial) -> Plan:
    pipeline, source, fetcher = maker.pipeline, maker.pipeline.source, maker.batcher.fetcher
    unit, width = pipeline.batch_size or 1, pipeline.window
    fields: dict[str, Any] = {
        "batch_bytes": trial.batch_bytes,
        "row_bytes": trial.row_bytes,
        "batch_seconds": trial.seconds,
    }
    if isinstance(source, Generated):
        total = source.steps and source.steps * unit
        fields |= {"route": "generator", "blocks": len(source.shards or [None])}
    elif not isinstance(fetcher, Direct):
        total = None
        fields |= {"route": "items", "blocks": len(source), "window": width, "block_bytes": trial.item_bytes}
        needed = min(width, len(source)) * trial.item_bytes
        if needed > MAX_WINDOW and not pipeline.shuffle_window:
            raise BudgetError(
                f"Mixing rows needs {min(width, len(source))} of the source's batches at once, "
                f"{needed >> 20} MiB in all. "
                "Set shuffle_window=N to mix N of them (fewer is a weaker shuffle, more needs more memory), "
                "or leave batch_size out to shuffle whole batches."
            )
    else:
        total = len(source if fetcher.first_order is None else fetcher.first_order)
        fields |= _row_fields(maker, fetcher, min(unit, total), width)
    fields["divisible"] = fields.get("divisible", pipeline.map_sample is not None and pipeline.batch_size is not None)
    return Plan(
        _info(maker, trial, fields, total),
        seed=pipeline.seed,
        drop_last=pipeline.drop_last,
        passes_through=pipeline.batch_size is None,
        total=total,
        **fields,
    )


def _row_fields(maker: Maker, fetcher: Direct, size: int, width: int) -> dict[str, Any]:
    assert maker.reading is not None and isinstance(maker.batcher, RowBatcher)
    columns = fetcher.rows.columns
    fields: dict[str, Any] = {
        "route": "direct",
        "divisible": not fetcher.rows.whole and (maker.batcher.by_sample or maker.batcher.decodes),
        "scratch_bytes": max(shard.scratch_bytes for column in columns for shard in column.shards),
        "held_bytes": maker.reading.held_bytes,
    }
    if maker.plain:
        fields["row_bytes"] = layout.size_of((column.row_shape, column.dtype) for column in columns)
        fields["batch_bytes"] = layout.size_of(((size, *column.row_shape), column.dtype) for column in columns)
        fields["batch_seconds"] = fields["batch_bytes"] / DECODE_BYTES_A_SECOND * maker.batcher.decodes
    if fetcher.first_order is not None:
        fields |= {"route": "listed", "blocks": 2, "keep_blocks": True, "block_bytes": fetcher.first_order.nbytes}
        fields["held_bytes"] += fetcher.first_order.nbytes
    elif isinstance(fetcher, Blocks):
        fields |= {
            "route": "direct" if maker.reading.mapped else "blocks",
            "blocks": len(fetcher.edges) - 1,
            "window": width,
            "block_rows": np.diff(fetcher.edges).tobytes(),
            "block_bytes": fetcher.block_bytes,
            "keep_blocks": any(columns[index].shards[0].decoded for index in maker.reading.blocked),
        }
    return fields


def _arrangement(maker: Maker) -> str:
    """Tells one order of the same files or shards from another, wherever they have moved."""
    source = maker.pipeline.source
    if isinstance(source, Generated):
        lists: list[Any] = [source.shards or []]
    else:
        lists = [[shard.path for shard in column.shards] for column in source.columns]
        lists += [items.paths if isinstance(items, Files) else items.owner for items in maker.items]
    ranks = []
    for each in (each for each in lists if type(each) in (list, tuple)):
        names = [str(name) for name in each[:: len(each) // 4096 + 1] if isinstance(name, str | int | os.PathLike)]
        ranks.append(sorted(range(len(names)), key=names.__getitem__))
    return xxh3_64_hexdigest(repr(ranks).encode())


def _info(maker: Maker, trial: Trial, fields: dict[str, Any], total: int | None) -> Info:
    pipeline, source = maker.pipeline, maker.pipeline.source
    generated = isinstance(source, Generated)
    order = maker.batcher.fetcher.first_order
    identity = {
        "source": source.kind,
        "length": source.steps if generated else len(source),
        "keys": len(source.shards or ()) if generated else source.fields(),
        "selection": None if generated else source.selection_digest(),
        "file_order": _arrangement(maker),
        "batch_size": pipeline.batch_size,
        "order": f"{total} rows, {xxh3_64_hexdigest(order.data)}" if order is not None else bool(pipeline.shuffle),
        "seed": pipeline.seed,
        "drop_last": pipeline.drop_last,
        "window": [fields["window"], fields["blocks"]] if fields.get("window") else None,
    }
    reasons = {
        "shuffles": pipeline.shuffle,
        "has an order of its own": pipeline.order,
        "drops its last rows": pipeline.drop_last
        and pipeline.batch_size
        and (total is None or total % pipeline.batch_size),
        "skips bad rows": pipeline.on_error == "skip",
    }
    return Info(
        identity,
        unit=pipeline.batch_size or 1,
        known_length=not generated or total is not None,
        counts=total is None,
        reorders=next((reason for reason, holds in reasons.items() if holds), None),
        replays=generated,
        endless=generated and total is not None,
        hooked=bool(source.hooked),
        fixed_shapes=maker.plain,
        padded=trial.padded,
    )
