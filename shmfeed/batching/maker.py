"""Does tasks: each kind of work, from its inputs to a laid-out region. One subclass for each kind of source."""

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
from xxhash import xxh3_64_hexdigest

from shmfeed.arena.layout import NoRoom, Sink
from shmfeed.batching import collate, copying, purity, snapshots
from shmfeed.batching.batcher import Batcher, Gathered, Samples, put
from shmfeed.batching.collate import Batch
from shmfeed.batching.guard import Guard
from shmfeed.batching.inputs import Inputs
from shmfeed.batching.seeding import Seeder
from shmfeed.batching.user_code import UserCode
from shmfeed.errors import ServerError, ShmfeedError, Unusable
from shmfeed.formats.array import AnyArray
from shmfeed.plan.loader_traits import LoaderTraits
from shmfeed.plan.planner import Route
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.tasks import AnyWork, Done, JoinParts, MakeBatches, MakePart, Task, Usage
from shmfeed.protocol import Failure, Raw, Record


class Sizes(Record, frozen=True):
    """What a trial batch showed."""

    batch_bytes: int = 0
    #: Of a row before map_batch, and of the user's whole batches on average.
    row_bytes: int = 0
    item_bytes: int = 0
    seconds: float = 0.0
    padded: dict[str, list[int]] = {}
    largest_item_bytes: int = 0


class FirstRows(NamedTuple):
    parts: list[Gathered]
    seconds: float
    item_bytes: int = 0
    largest_item_bytes: int = 0


class Maker:
    batcher: Batcher
    #: Whether no user code runs for a batch, so that all have the same shapes.
    is_plain = False
    #: Whether there is user code for a trial to run.
    can_be_tried = True

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.code, self.inputs = recipe, UserCode(recipe), Inputs()
        self.code.refuse_running_generators()
        seeder = Seeder(self.code.all, is_imported=recipe.is_imported)
        self.guard = Guard(recipe.seed, seeder, recipe.loader.salt if recipe.loader else 0)
        #: The epoch up to which the hooks have run.
        self.epoch = 0
        #: Whether the user's code is known to set things up on first use, and whether it has yet to do so here.
        self._sets_things_up = self.is_cold = False
        self._failure: ShmfeedError | None = None

    # ---- What each kind of source has of its own

    def route(self, sizes: Sizes, **common: Any) -> Route:
        raise NotImplementedError

    def plan_fields(self) -> dict[str, Any]:
        return {"divisible": self.recipe.map_sample is not None and self.stacks_rows}

    @property
    def stacks_rows(self) -> bool:
        """Whether parts of a batch can be made apart and joined."""
        return self.recipe.batch_size is not None and self.recipe.collate is None

    def trial_rows(self) -> int | None:
        """The rows of a full batch, or None where whole ones pass through."""
        return self.recipe.batch_size

    def identity(self) -> dict[str, Any]:
        """What a saved position records of the source and its order."""
        raise NotImplementedError

    def traits(self) -> LoaderTraits:
        """Whether, and how, ranks may divide it."""
        return self.recipe.loader or LoaderTraits()

    def first_rows(self, seconds: float) -> FirstRows:
        """Some of what the first batch is made of: at least one sample, and more for as long as that."""
        return FirstRows([], 0.0)

    def make_input(self, task: Task, sink: Sink) -> dict[str, Any]:
        """Do work other than making batches, and return what `Done` is to say of it."""
        raise NotImplementedError

    def close_run(self, run: int | None) -> None:
        """Close the generators of that run, or of all."""

    def list_first_order(self) -> None:
        """Call the user's `order` for epoch 0, if there is one."""

    def close_files(self) -> None:
        """Those that built-in readers keep open. A later read opens them again."""

    # ---- Before any task

    def attach(self, arena: memoryview, ask: Callable[[int], int | None], is_repeatable: purity.Repeatable) -> None:
        """`ask(size)` trades the task's region for one of that size."""
        self._arena, self._ask, self._is_repeatable = arena, ask, is_repeatable
        self.inputs.attach(arena)

    def detach(self) -> None:
        """Let go of the arena, and of the frames of any error, which may hold views of it."""
        self._arena = memoryview(b"")
        self.inputs.attach(self._arena)
        self.guard.forget_error()

    def enter_epoch(self, epoch: int) -> None:
        """Run the hooks that lead to that epoch from the one before."""
        self.code.enter_epoch(epoch, self.guard)
        # A hook may clear what the first call sets up, as a way to have it made anew.
        self.epoch, self.is_cold = epoch, self.is_cold or self._sets_things_up
        self.guard.seeder.search()
        self._watch_objects()

    def resume(self, epoch: int, first_order: AnyArray | None) -> None:
        """For a copy of a pipeline whose hooks have run up to that epoch."""
        self.epoch, self.inputs.first_order = epoch, first_order
        self._watch_objects()

    def fail_every_task(self, error: ShmfeedError | None) -> None:
        self._failure = error

    def _watch_objects(self) -> None:
        """Take their present state as the one in which they are to go on answering."""
        watched = (items for items in self.code.items if items.runs_code)
        self.batcher.watches = {id(items.owner): purity.Watch(items, self.guard) for items in watched}

    def measure(self, seconds: float) -> Sizes:
        """Make something like the first batch. An error is left to arrive at the step that it belongs to."""
        self.guard.seeder.set_epoch(self.epoch)
        sizes = Sizes()
        with suppress(ShmfeedError, Unusable):
            first = self.first_rows(seconds)
            sizes = self._sizes(first) if first.parts else sizes
        self.batcher.skipped.clear()
        return sizes

    def _sizes(self, first: FirstRows) -> Sizes:
        size, row_bytes = self.trial_rows(), 0
        batch: Gathered
        if isinstance(first.parts[0], Samples):
            batch, rows = _repeated(cast(list[Samples], first.parts), size)
        else:
            batch = collate.join(cast(list[Batch], first.parts), self.recipe.pad)
            rows, row_bytes = batch.rows(), batch.take(slice(1)).size() if batch.rows() else 0
            batch = batch.take(np.arange(size) % rows) if size and rows else batch
        seconds, began = first.seconds * (size / rows if size and rows else 1), perf_counter()
        mapped = self.batcher.mapped([batch], self.epoch, 0, 1)
        seconds += perf_counter() - began
        return Sizes(
            mapped.size() if mapped else 0,
            row_bytes,
            first.item_bytes,
            seconds,
            self.batcher.padded,
            first.largest_item_bytes,
        )

    def try_out(self, seconds: float) -> tuple[Sizes, list[str]]:
        """Measure, and say which parts of the user's objects that has changed."""
        before, generators = snapshots.take(self.code.roots, snapshots.QUICK), len(self.guard.seeder)
        sizes = self.measure(seconds)
        changed = snapshots.changes(before, snapshots.take(self.code.roots, snapshots.QUICK))
        self.guard.seeder.search()
        changed = changed or (["a random generator"] if len(self.guard.seeder) > generators else [])
        return sizes, changed or (["its worker"] if self.sets_up_each_worker else [])

    @property
    def sets_up_each_worker(self) -> bool:
        """Whether a process's first sample runs a `worker_init_fn`, so that no other can make it on its behalf."""
        return bool(self.recipe.loader and self.recipe.loader.worker_init_fn)

    def note_trial(self, changed: list[str]) -> None:
        self._sets_things_up = bool(changed)
        self.is_cold = self.is_cold or self._sets_things_up

    def warm_up(self, work: AnyWork | None = None) -> None:
        """Make the same first sample in every process, so that whatever it sets up comes out the same."""
        self.measure(0)
        self.note_warm()

    def note_warm(self) -> None:
        self.is_cold = False
        self.guard.seeder.search()
        self._watch_objects()

    # ---- Tasks

    def run(self, task: Task) -> Done:
        guard, began, work = self.guard, perf_counter(), task.work
        guard.begin_task(task.fatal_calls)
        sink, facts = Sink(self._arena[task.offset : task.offset + task.size], self._enlarge), {}
        skipped = self.batcher.skipped
        skipped.clear()
        try:
            if self._failure:
                raise self._failure
            facts = self._do(task, sink)
        except NoRoom:
            skipped.clear()
        except ShmfeedError as error:
            facts = {"failure": Failure.of(error)}
        except guard.uncaught:
            raise
        except Exception:
            facts = {"failure": Failure.of(ServerError(f"A worker failed on {work!r:.300}:\n{traceback.format_exc()}"))}
        usage = Usage(perf_counter() - began, guard.disk_seconds, guard.decode_seconds, guard.user_seconds)
        return Done(sink.count, sink.used, sink.largest, Raw(sink.layout()), usage, skipped=list(skipped), **facts)

    def _enlarge(self, size: int) -> memoryview | None:
        offset = self._ask(size)
        return None if offset is None else self._arena[offset : offset + size]

    def _do(self, task: Task, sink: Sink) -> dict[str, Any]:
        work, batcher, facts = task.work, self.batcher, {}
        whole = work.whole if isinstance(work, MakePart | JoinParts) else work
        self.inputs.begin_task(task.inputs, whole.phases if isinstance(whole, MakeBatches) else [])
        if self.is_cold:
            self.warm_up(whole)
        self.guard.seeder.set_epoch(work.epoch)
        match work:
            case MakeBatches():
                batcher.make(work.span, sink)
            case MakePart():
                put(cast(Batch | None, batcher.gather(work.whole.span.epoch, work.start, work.end, sink)), sink)
            case JoinParts():
                span, parts = work.whole.span, [part for stored in work.parts for part in self.inputs.read(stored)]
                # They lie in the region that the result will overwrite. Joining several copies them anyway.
                batcher.finish(parts if len(parts) != 1 else [parts[0].copy()], span.epoch, span.start, span.end, sink)
            case _:
                facts = self.make_input(task, sink)
        try:
            for watch in batcher.watches.values():
                watch.check(self._is_repeatable)
        except ShmfeedError as error:
            sink.clear()
            self._failure = error
            raise
        return facts


def _repeated(parts: list[Samples], size: int | None) -> tuple[Samples, int | None]:
    """As many samples as a full batch has, made of these, and how many these were."""
    if len(parts) == 1 and (not size or parts[0].rows >= size):
        return parts[0], parts[0].rows
    values = [value for part in parts for value in part.values]
    repeated = [copying.private(value) for value in islice(cycle(values), size or len(values))]
    return Samples(repeated, len(repeated)), len(values)


def arrangement(lists: list[Any]) -> str:
    """Tells one order of the same files or shards from another, wherever they have moved."""
    ranks = []
    for each in (each for each in lists if type(each) in (list, tuple)):
        names = [str(name) for name in each[:: len(each) // 4096 + 1] if isinstance(name, str | int | os.PathLike)]
        ranks.append(sorted(range(len(names)), key=names.__getitem__))
    return xxh3_64_hexdigest(repr(ranks).encode())
