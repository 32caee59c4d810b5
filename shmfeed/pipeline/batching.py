"""Makes one batch: fetches its rows, runs the user's code on them, and deals with what fails."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmfeed import nest
from shmfeed.errors import DataError, ShmfeedError, UserCodeError
from shmfeed.formats.array import AnyArray
from shmfeed.pipeline import collate, copying
from shmfeed.pipeline.collate import Batch, Stack, Unusable
from shmfeed.pipeline.fetching import Direct, Pieces
from shmfeed.pipeline.guard import Guard, Unlocated
from shmfeed.pipeline.pipeline import Pipeline
from shmfeed.pipeline.work import Stage, Task, phases_over
from shmfeed.sources.rows import Rows
from shmfeed.sources.user import Items
from shmfeed.storage.files import SourceChangedError


def _arguments(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class Batcher:
    """What all kinds of source share: the two maps, and `on_error`."""

    def __init__(self, pipeline: Pipeline, guard: Guard) -> None:
        self.pipeline, self.guard = pipeline, guard
        self.skipped: list[tuple[int, str]] = []
        self.padded: dict[str, list[int]] = {}
        self._hooked = bool(pipeline.source.hooked)

    def gather(self, task: Task, epoch: int, start: int, end: int) -> Batch | None:
        """Those positions, up to but not including map_batch. None if all were skipped."""
        raise NotImplementedError

    def describe(self, task: Task, epoch: int, start: int, end: int) -> str:
        raise NotImplementedError

    def finish(self, parts: list[Batch], task: Task, epoch: int, start: int, end: int) -> Batch | None:
        if not parts:
            return None
        pad, function = self.pipeline.pad, self.pipeline.map_batch
        try:
            batch = collate.join(parts, pad)
        except Unusable as error:
            raise Unlocated(error).at("Batching", self.describe(task, epoch, start, end)) from None
        if function is None:
            return batch
        try:
            arguments = _arguments(self.own(batch).value())
            return collate.to_batch(
                self.guard.call((Stage.MAP_BATCH, epoch, start), epoch, start, function, *arguments), pad
            )
        except (Unlocated, Unusable) as error:
            self.fail(Unlocated(error).at("map_batch", self.describe(task, epoch, start, end)), batch.rows() or 1)
            return None

    def own(self, batch: Batch) -> Batch:
        """The batch, safe for a map to write to."""
        return batch

    def fail(self, error: ShmfeedError, samples: int = 1) -> None:
        if self.pipeline.on_error == "raise" or isinstance(error, SourceChangedError):
            raise error from None
        self.skipped.append((samples, str(error).partition("\n")[0]))

    def stack(
        self, count: int, epoch: int, sample: Callable[[int], tuple[int, Any]], where: Callable[[int], str]
    ) -> Batch | None:
        """Map and stack `count` samples. `sample(i)` gives the position and value of each."""
        function, pad = self.pipeline.map_sample, self.pipeline.pad
        stack = Stack(count, pad)
        for place in range(count):
            what = "Loading"
            try:
                position, value = sample(place)
                if function is not None:
                    what = "map_sample"
                    value = self.guard.call(
                        (Stage.MAP_SAMPLE, epoch, position), epoch, position, function, *_arguments(value)
                    )
                converted = collate.to_arrays(value, pad)
            except (Unlocated, Unusable) as error:
                self.fail(Unlocated(error).at(what, where(place)))
                continue
            try:
                stack.add(*converted)
            except Unusable as error:
                raise Unlocated(error).at(what, where(place)) from None
        try:
            batch = stack.batch() if stack.count else None
        except Unusable as error:
            raise Unlocated(error).at("Batching", f"the samples from {where(0)} on") from None
        self.padded |= stack.ragged
        return batch

    def map_rows(self, batch: Batch, epoch: int, first: int, where: Callable[[int], str]) -> Batch | None:
        """map_sample on each row of a whole batch."""
        if self.pipeline.map_sample is None or batch.rows() == 0:
            return batch
        count, batch = batch.rows(), self.own(batch)
        if count is None:
            raise UserCodeError(f"map_sample needs rows, but {where(0)} has a scalar field. Use map_batch.")
        return self.stack(count, epoch, lambda row: (first + row, batch.take(row).value()), where)

    def load(self, items: Items, epoch: int, position: int, row: int) -> Any:
        # A bad item is the same one in every epoch, unless a hook reorders them.
        return self.guard.call((Stage.LOAD, epoch * self._hooked, row), epoch, position, items.get, row)

    def load_batch(self, rows: Rows, epoch: int, index: int, position: int) -> Batch | None:
        """One of the user's whole batches."""
        column = rows.columns[0]
        items, row = column.shards[0], int(column.locate(np.array([index]))[0]) if column.picks else index
        assert isinstance(items, Items)
        try:
            batch = collate.to_batch(self.load(items, epoch, position, row), self.pipeline.pad)
        except (Unlocated, Unusable) as error:
            items.require_unchanged(row, failed=True)
            self.fail(Unlocated(error).at("Loading", items.describe(row)))
            return None
        items.require_unchanged(row, failed=False)
        return batch


# A position of a whole batch stands for this many of its rows, so that each row has a seed of its own.
ROWS_PER_POSITION = 1 << 28


class RowBatcher(Batcher):
    def __init__(self, pipeline: Pipeline, guard: Guard, fetcher: Direct) -> None:
        super().__init__(pipeline, guard)
        self.fetcher, self.rows = fetcher, fetcher.rows
        self._columns = self.rows.columns
        self._items = {
            i: column.shards[0] for i, column in enumerate(self._columns) if isinstance(column.shards[0], Items)
        }
        #: Whether reading is the costly kind, that is, decoding rows one by one.
        self.decodes = any(column.shards[0].decoded and column.chunk_rows == 1 for column in self._columns)
        self.by_sample = pipeline.map_sample is not None or any(column.dtype.hasobject for column in self._columns)

    def describe(self, task: Task, epoch: int, start: int, end: int) -> str:
        samples = self.fetcher.samples(task, epoch, start, end).tolist()
        listed = ", ".join(map(self.rows.describe, samples[:3]))
        others = f" (rows {', '.join(map(str, samples[:256]))} of the source)" if len(samples) > 3 else ""
        return listed if len(samples) == 1 else f"the batch of {listed}{others}"

    def own(self, batch: Batch) -> Batch:
        return batch.copy() if self.rows.whole else batch

    def read_into(self, task: Task, epoch: int, start: int, end: int, outs: list[AnyArray | None]) -> None:
        spot = Stage.READ_MANY if end - start > 1 else Stage.READ_ONE, epoch, start
        where = lambda: self.describe(task, epoch, start, end)  # noqa: E731
        self.guard.read(spot, self.decodes, where, self.fetcher.read_into, task, epoch, start, end, outs)

    def gather(self, task: Task, epoch: int, start: int, end: int) -> Batch | None:
        if self.rows.whole:
            index = int(self.fetcher.samples(task, epoch, start, end)[0])
            batch = self.load_batch(self.rows, epoch, index, start)
            return batch and self.map_rows(
                batch,
                epoch,
                start * ROWS_PER_POSITION,
                lambda row: f"row {row} of {self.rows.describe(index)}",
            )
        outs = [
            None if index in self._items else np.empty((end - start, *column.row_shape), column.dtype)
            for index, column in enumerate(self._columns)
        ]
        good = self._read(task, epoch, start, end, outs) if len(self._items) < len(outs) else range(end - start)
        if not self.by_sample:
            batch = Batch(self.rows.structure, [out for out in outs if out is not None])
            return batch if len(good) == end - start else batch.take(good) if good else None
        samples = self.fetcher.samples(task, epoch, start, end)
        rows = {index: self._columns[index].spanned(samples).tolist() for index in self._items}

        def field(index: int, place: int) -> Any:
            if (out := outs[index]) is not None:
                # A column of objects gives the very ones that it holds.
                return copying.private(out[place]) if out.dtype.hasobject and self.pipeline.map_sample else out[place]
            if isinstance(row := rows[index][place], int):
                value = self.load(self._items[index], epoch, start + place, row)
                return copying.private(value) if self.pipeline.map_sample else value
            frames = Stack(len(row), self.pipeline.pad)
            for one in row:
                frames.add(
                    *collate.to_arrays(self.load(self._items[index], epoch, start + place, one), self.pipeline.pad)
                )
            return frames.batch().value()

        def sample(nth: int) -> tuple[int, Any]:
            place, structure = good[nth], self.rows.structure
            if structure is None:
                return start + place, field(0, place)
            return start + place, nest.unflatten(structure, [field(index, place) for index in range(len(outs))])

        return self.stack(len(good), epoch, sample, lambda nth: self.rows.describe(int(samples[good[nth]])))

    def _read(self, task: Task, epoch: int, start: int, end: int, outs: list[AnyArray | None]) -> list[int] | range:
        """The places that were read. Where the whole fails, rows are read singly to find which is at fault."""
        try:
            self.read_into(task, epoch, start, end, outs)
            return range(end - start)
        except SourceChangedError:
            raise
        except DataError:
            good = []
        for place in range(end - start):
            try:
                one = [None if out is None else out[place : place + 1] for out in outs]
                self.read_into(task, epoch, start + place, start + place + 1, one)
                good.append(place)
            except DataError as error:
                self.fail(error)
        return good


class PieceBatcher(Batcher):
    def __init__(self, pipeline: Pipeline, guard: Guard, pieces: Pieces) -> None:
        super().__init__(pipeline, guard)
        self.fetcher = pieces

    def own(self, batch: Batch) -> Batch:
        return Batch(batch.structure, [leaf if leaf.flags.owndata else leaf.copy() for leaf in batch.leaves])

    def describe(self, task: Task, epoch: int, start: int, end: int) -> str:
        source = self.pipeline.source
        if not isinstance(source, Rows):
            what = "row" if self.pipeline.batch_size else "batch"
            return f"{what} {start}{f' to {end - 1}' if end > start + 1 else ''} of the generator's output"
        places = self.fetcher.blocks_at(task, epoch, start, end)
        listed = ", ".join(f"row {row} of {source.describe(block)}" for block, row in places[:3])
        return listed if len(places) == 1 else f"the batch of {listed} and others"

    def gather(self, task: Task, epoch: int, start: int, end: int) -> Batch | None:
        if self.pipeline.batch_size is None:
            (phase,) = phases_over(task.phases, start, end)
            batch = self.fetcher.piece(task, phase.blocks[0], phase.item)
            where = lambda row: f"row {row} of {self.describe(task, epoch, start, end)}"  # noqa: E731
            return self.map_rows(batch, epoch, start * ROWS_PER_POSITION, where)
        try:
            batch = self.fetcher.cut(task, epoch, start, end)
        except Unusable as error:
            raise Unlocated(error).at("Batching", self.describe(task, epoch, start, end)) from None
        return self.map_rows(batch, epoch, start, lambda row: self.describe(task, epoch, start + row, start + row + 1))
