"""Does tasks: each kind of work, from its inputs to a laid-out region."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from resource import RUSAGE_SELF, getrusage
from time import perf_counter
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shmfeed.arena import layout
from shmfeed.errors import DataError, SelectionError, ServerError, ShmfeedError, UserCodeError
from shmfeed.formats.array import AnyArray
from shmfeed.pipeline.batching import PieceBatcher, RowBatcher
from shmfeed.pipeline.collate import Batch
from shmfeed.pipeline.fetching import Blocks, Direct, Pieces, held_batches
from shmfeed.pipeline.guard import Guard, Unlocated
from shmfeed.pipeline.lanes import Lanes
from shmfeed.pipeline.pipeline import Pipeline
from shmfeed.pipeline.reading import Reading, arrange
from shmfeed.pipeline.work import Block, Cut, Done, Item, Order, Pull, Stage, Task, derive
from shmfeed.protocol import Failure, Raw
from shmfeed.sources import user
from shmfeed.sources.selection import to_indices

# A group of batches is cut short after this long, so one that turns slow neither stalls a client nor times out.
MAX_GROUP_SECONDS = 0.05
# A generator that only yields empty batches would keep its client waiting for ever.
MAX_EMPTY = 20_000


class NoRoom(Exception):
    """The server has no region for the result now. It will send the task again."""


class Maker:
    def __init__(self, pipeline: Pipeline, workers: int) -> None:
        self.pipeline, source = pipeline, pipeline.source
        self.reading: Reading | None = None
        self.batcher: RowBatcher | PieceBatcher
        generated, shuffle = isinstance(source, user.Generated), bool(pipeline.shuffle)
        self.items = [] if generated else [c.shards[0] for c in source.columns if isinstance(c.shards[0], user.Items)]
        code = [source.function, source.shards] if generated else [items.owner for items in self.items]
        # One object may stand in several fields.
        self.items = list({id(items.owner): items for items in self.items}.values())
        self.guard = Guard(pipeline.seed, [*code, pipeline.order, pipeline.map_sample, pipeline.map_batch])
        if generated or (pipeline.whole and pipeline.batch_size):
            self.batcher = PieceBatcher(pipeline, self.guard, Pieces(pipeline.seed, shuffle, pipeline.pad))
            self._lanes = Lanes(source, self.guard, pipeline.pad)
        else:
            self.reading = arrange(pipeline, workers)
            kind = Direct if self.reading.edges is None else Blocks
            self.batcher = RowBatcher(pipeline, self.guard, kind(self.reading, pipeline.seed, shuffle))
        #: Whether rows are read straight into their region, with no user code between.
        self.plain = isinstance(self.batcher, RowBatcher) and not (self.batcher.by_sample or pipeline.map_batch)
        # The template tries the maps of every other source, but cannot take a generator's items.
        self._maps_are_untried = generated and bool(pipeline.map_sample or pipeline.map_batch)
        #: What every task fails with, once a hook has failed.
        self.broken: ShmfeedError | None = None

    def attach(self, arena: memoryview, ask: Callable[[int], int | None]) -> None:
        """`ask(size)` trades the task's region for one of that size."""
        self._arena, self._ask = arena, ask
        self.batcher.fetcher.arena = np.frombuffer(arena, np.uint8)

    def run_hooks(self, after: int, until: int) -> None:
        """Take the user's objects from epoch `after` (-1 at the start) to epoch `until`."""
        for epoch in range(after, until):
            for stage, name, number in (
                (Stage.HOOK_END, "on_epoch_end", epoch),
                (Stage.HOOK_BEGIN, "on_epoch_begin", epoch + 1),
            ):
                for items in self.items if number >= 0 else ():
                    if method := user.hook(items.owner, name):
                        try:
                            self.guard.call((stage, 0, number), number, 0, method)
                        except Unlocated as error:
                            raise error.at(f"{items.label}.{name}", f"epoch {number}") from None
                        self.guard.seeder.match_twins()
        for items in self.items:
            if not isinstance(items, user.Files) and user.length_of(items.owner) != len(items):
                raise UserCodeError(
                    f"The length of {items.label} changed from {len(items)} to {user.length_of(items.owner)} before "
                    f"epoch {until}. Keep it the same in every epoch, or use shmfeed.generator."
                )
        self.guard.seeder.search()

    def order(self, epoch: int) -> AnyArray:
        assert self.pipeline.order is not None and isinstance(self.batcher.fetcher, Direct)
        # Not the key that shmfeed.rng() has in this call, or the two would give the same numbers.
        rng = np.random.default_rng(derive(self.pipeline.seed, Stage.ORDER, epoch, 1))
        function, first = self.pipeline.order, self.batcher.fetcher.first_order

        def listed() -> Any:
            result = function(epoch, rng)
            return result if hasattr(result, "__array__") or not hasattr(result, "__iter__") else list(result)

        try:
            order = to_indices(self.guard.call((Stage.ORDER, 0, epoch), epoch, 0, listed), len(self.pipeline.source))
        except (Unlocated, SelectionError) as error:
            raise Unlocated(error).at("order", f"epoch {epoch}") from None
        if not len(order):
            raise UserCodeError(f"order returned no rows for epoch {epoch}. List at least one.")
        if first is not None and len(order) != len(first):
            raise UserCodeError(
                f"The length of order changed: {len(first)} rows in epoch 0, but {len(order)} in epoch {epoch}. "
                "Return as many in every epoch, repeating rows if need be."
            )
        return order

    def run(self, task: Task) -> Done:
        guard, began, sleeps = self.guard, perf_counter(), getrusage(RUSAGE_SELF).ru_nvcsw
        guard.poison = dict(task.poison)
        guard.disk_seconds = guard.decode_seconds = guard.user_seconds = 0.0
        self.batcher.skipped = []
        self._writer = layout.Writer(self._arena[task.offset : task.offset + task.size])
        self._deadline = began + MAX_GROUP_SECONDS
        extra: dict[str, Any] = {}
        try:
            if self.broken:
                raise self.broken
            self._do(task, extra)
        except NoRoom:
            self.batcher.skipped = []
        except ShmfeedError as error:
            extra["failure"] = Failure.of(error)
        except Exception:
            extra["failure"] = Failure.of(ServerError(f"A worker failed on {task.work}:\n{traceback.format_exc()}"))
        writer = self._writer
        seconds = perf_counter() - began, guard.disk_seconds, guard.decode_seconds, guard.user_seconds
        return Done(
            writer.count,
            writer.used,
            writer.largest,
            Raw(writer.layout()),
            skipped=self.batcher.skipped,
            slept=getrusage(RUSAGE_SELF).ru_nvcsw > sleeps,
            seconds=seconds,
            **extra,
        )

    def _do(self, task: Task, extra: dict[str, Any]) -> None:
        match task.work:
            case Cut() as cut:
                if self._maps_are_untried:
                    self._try_maps(task, cut)
                if task.part or task.parts or not (self.plain and self._read_in_place(task, cut)):
                    self._make(task, cut)
            case Block(index):
                assert isinstance(self.batcher.fetcher, Blocks)
                for block in task.hints:
                    self.batcher.fetcher.will_need(block)
                extra["bad"] = self.batcher.fetcher.decode(index, task.offset, self.guard)
                self._writer.count, self._writer.used = 1, task.size
            case Item(epoch, index):
                batch = self.batcher.load_batch(self.pipeline.source, epoch, index, index)
                extra["rows"] = [self._rows(batch, self.pipeline.source.describe(index)) if batch else 0]
                self._write(batch)
            case Pull() as pull:
                self._pull(task, pull, extra)
            case Order(epoch):
                order = self.order(epoch)
                extra["digest"] = xxh3_64_intdigest(order.data)
                self._write(Batch(None, [order]))

    def _try_maps(self, task: Task, cut: Cut) -> None:
        """Run them on one position, so that a random generator which they make on first use is seeded too."""
        self._maps_are_untried, batcher = False, self.batcher
        span = cut.epoch, cut.start, cut.start + 1
        with suppress(ShmfeedError):
            batcher.finish([part] if (part := batcher.gather(task, *span)) else [], task, *span)
        batcher.skipped = []
        self.guard.seeder.search()

    def _write(self, batch: Batch | None) -> bool:
        """False where a later batch of a group does not fit. The first gets a larger region."""
        if batch is None:
            self._writer.add_gap()
        elif not self._writer.add(*batch):
            if self._writer.count:
                return False
            self._grow(self._writer.largest)
            self._writer.add(*batch)
        return True

    def _grow(self, size: int) -> None:
        if (offset := self._ask(size)) is None:
            raise NoRoom
        self._writer = layout.Writer(self._arena[offset : offset + size])

    def _read_in_place(self, task: Task, cut: Cut) -> bool:
        """False if some row is bad, which the slower way then deals with."""
        assert isinstance(self.batcher, RowBatcher)
        rows = self.batcher.rows
        specs = [((cut.size, *column.row_shape), column.dtype) for column in rows.columns]
        size = layout.size_of(specs)
        if size > task.size:
            self._grow(size)
        count = min(cut.count, len(self._writer.region) // max(size, 1)) or 1
        outs = self._writer.reserve(rows.structure, specs, count)
        try:
            if cut.stride == cut.size and all(out.flags.c_contiguous for out in outs):
                flat: list[Any] = [out.reshape(count * cut.size, *out.shape[2:]) for out in outs]
                self.batcher.read_into(task, cut.epoch, cut.start, cut.start + count * cut.size, flat)
            elif cut.stride == cut.size:
                # Padding to the alignment lies between these batches. One read and a move beat a read for each.
                flat = [np.empty((count * cut.size, *out.shape[2:]), out.dtype) for out in outs]
                self.batcher.read_into(task, cut.epoch, cut.start, cut.start + count * cut.size, flat)
                for out, values in zip(outs, flat, strict=True):
                    out[...] = values.reshape(out.shape)
            else:
                for index in range(count):
                    start = cut.start + index * cut.stride
                    self.batcher.read_into(task, cut.epoch, start, start + cut.size, [out[index] for out in outs])
        except BaseException as error:
            self._writer = layout.Writer(self._writer.region)
            if isinstance(error, DataError):
                return False
            raise
        return True

    def _make(self, task: Task, cut: Cut) -> None:
        batcher, epoch = self.batcher, cut.epoch
        if task.part:
            self._write(batcher.gather(task, epoch, cut.start + task.part[0], cut.start + task.part[1]))
            return
        for index in range(cut.count):
            start, reported = cut.start + index * cut.stride, len(batcher.skipped)
            if task.parts:
                parts = [part for held in task.parts for part in held_batches(batcher.fetcher.arena, held)]
                # They lie in the region that the result will overwrite. Joining several copies them anyway.
                parts = parts if len(parts) != 1 else [parts[0].copy()]
            else:
                parts = [part] if (part := batcher.gather(task, epoch, start, start + cut.size)) else []
            if not self._write(batcher.finish(parts, task, epoch, start, start + cut.size)):
                del batcher.skipped[reported:]
                return
            # Reports are counted when their group is taken, so none may belong to a later batch.
            if batcher.skipped or perf_counter() > self._deadline:
                return

    def _pull(self, task: Task, pull: Pull, extra: dict[str, Any]) -> None:
        lane = self._lanes.open(pull, task.runs)
        rows = extra["rows"] = []
        extra["digest"] = lane.digest
        while len(rows) < pull.count and not (rows and not pull.exact and perf_counter() > self._deadline):
            if (batch := self._lanes.peek(pull, lane)) is None:
                extra["ended"] = True
                return
            count = self._rows(batch, self.pipeline.source.describe(pull.lane, lane.position))
            if not self._write(batch):
                # Until its next turn, another shard may fill a buffer that both use.
                lane.pending = batch.copy()
                return
            extra["endless"] = lane.endless and not pull.start
            rows.append(count)
            lane.empty = 0 if count else lane.empty + 1
            if lane.empty == MAX_EMPTY:
                raise UserCodeError(f"The generator has yielded {MAX_EMPTY:,} batches in a row with no rows. Fix it.")
            lane.advance()
            extra["digest"] = lane.digest

    def _rows(self, batch: Batch, where: str) -> int:
        """The positions that one of the user's batches takes."""
        if self.pipeline.batch_size is None:
            return 1
        if (rows := batch.rows()) is None:
            raise UserCodeError(
                f"Batching failed on {where}: it has a scalar field, so its rows cannot be cut to a batch_size. "
                "If it is one sample, use shmfeed.samples, or give every field a first axis of rows, as in value[None]."
            )
        return rows
