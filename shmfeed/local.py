"""`workers=0`: the same scheduler and batch function, run in the caller's process when a batch is asked for."""

import bdb
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TypeVar

from shmfeed import protocol
from shmfeed.arena import layout
from shmfeed.batching import snapshots
from shmfeed.batching.makers import make_plan, maker_for
from shmfeed.batching.probing import refuse_cursors, trial_seconds
from shmfeed.batching.undoing import UndoLog
from shmfeed.batching.user_code import UserCode
from shmfeed.client.supplier import Delivery
from shmfeed.errors import ShmfeedError, UsageError, UserCodeError
from shmfeed.linux.disk import MAP_NORESERVE
from shmfeed.plan.budget import Demand
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.summary import Plan
from shmfeed.plan.tasks import CloseRun, Done, Task
from shmfeed.protocol import Answer, Failure, Notice, Parcel, Starved, Stats, View
from shmfeed.server.dispatcher import NO_CALL, Spawn
from shmfeed.server.scheduler import Scheduler

T = TypeVar("T")
# With no `memory`.
WINDOW, LARGEST_BATCH = 1 << 30, 256 << 20
# The user's code is seeded through global generators, so it runs on one thread at a time.
_lock = threading.RLock()
#: The suppliers whose hooks have changed the user's objects.
_with_changes: "weakref.WeakSet[LocalSupplier]" = weakref.WeakSet()


def undo_hooks(code: UserCode, *, but: object = None) -> None:
    """Have the objects as the user left them, before they are read by another feed."""
    with _lock:
        for supplier in list(_with_changes):
            if supplier is not but and {*map(id, code.told.values())} & {*map(id, supplier.maker.code.told.values())}:
                supplier.undo_hooks()


class CausedFailure(Failure, frozen=True, gc=True):
    """One whose cause is at hand, for a debugger to go into."""

    cause: BaseException | None = None

    def error(self) -> ShmfeedError:
        error = super().error()
        error.__cause__ = self.cause
        return error


class LocalSupplier:
    shared = closed = False

    def __init__(self, recipe: Recipe, memory: int | None = None, timeout: float = 300) -> None:
        self.maker = maker = maker_for(recipe, 1)
        maker.guard.keep_errors()
        maker.guard.let_through(KeyboardInterrupt, bdb.BdbQuit)
        self._undo_log, self._digests, self._numbers = UndoLog(maker.code.roots), dict[int, int](), count(1)
        #: The epoch up to which the hooks have run on the user's own objects.
        self._epoch = -1
        #: What reading fills, such as a cache, which stays when hooks are undone. It is known after the first hooks.
        self._volatile: tuple[str, ...] | None = None
        self._first_state: snapshots.Snapshot = {}
        try:
            plan = self._plan(memory)
            demand = Demand.here(plan, 1, shared=False)
            budget = demand.budget(memory)
        except BaseException:
            self.undo_hooks()
            raise
        if memory is None:
            # Only the pages that are used take memory, so few batches need be refused.
            window = budget.window if plan.route.keeps_inputs else max(budget.window, WINDOW)
            budget = replace(budget, window=window, largest_batch=max(budget.largest_batch, LARGEST_BATCH))
        self.info, self._arena = plan.info, memoryview(mmap.mmap(-1, budget.arena, mmap.MAP_PRIVATE | MAP_NORESERVE))
        self.route = plan.route
        self._scheduler = Scheduler(budget, timeout=timeout, now=time.monotonic(), on_demand=True)
        self._client = self._scheduler.join(os.getpid())
        self._abandoned: list[int] = []
        maker.attach(self._arena, self._ask_for_room, self._is_repeatable)

    def _plan(self, memory: int | None) -> Plan:
        maker = self.maker
        with self.running(0), self._recording(), _no_breakpoints():
            sizes, changed = maker.try_out(0)
            maker.note_trial(changed)
            self._volatile = tuple(changed)
            self._require_same_state(0, self._first_state)
            self._first_state = {}
            if maker.can_be_tried:
                if changed:
                    refuse_cursors(maker, lambda function: self._and_undo(partial(function, maker)))
                maker.note_warm()
                if maker.recipe.pad is not None or memory is not None:
                    sizes = maker.measure(trial_seconds(maker, memory))
            return make_plan(maker, sizes)

    def _recording(self) -> AbstractContextManager[None]:
        return self._undo_log.recording() if self.maker.code.told else nullcontext()

    def _and_undo(self, function: Callable[[], T]) -> T:
        """What a throwaway fork does for a worker."""
        log = UndoLog(self.maker.code.roots)
        with log.recording(), _no_breakpoints():
            result = function()
        with suppress(UserCodeError):
            log.undo()
        return result

    def _is_repeatable(self, function: Callable[[], list[int]]) -> bool:
        return self._and_undo(function) == self._and_undo(function)

    @contextmanager
    def running(self, epoch: int) -> Iterator[None]:
        """The user's code may run inside it, with the hooks run up to that epoch."""
        with _lock, self.maker.guard.seeder.preserving():
            if self._epoch != epoch and (self.maker.code.told or self._epoch < 0):
                self._run_hooks(epoch)
            yield

    def _run_hooks(self, epoch: int) -> None:
        maker = self.maker
        undo_hooks(maker.code, but=self)
        if epoch < self._epoch:
            self.undo_hooks()
        _with_changes.add(self)
        # If a hook fails or is interrupted, the next try starts from the beginning.
        epochs, self._epoch = range(self._epoch + 1, epoch + 1), sys.maxsize
        with self._recording():
            for number in epochs:
                maker.enter_epoch(number)
            state = snapshots.take(maker.code.told, snapshots.THOROUGH)
            if maker.is_cold and maker.can_be_tried:
                with _no_breakpoints():
                    maker.warm_up()
        if self._volatile is None:
            self._first_state = state
        else:
            self._require_same_state(epoch, state)
        self._epoch = epoch

    def _require_same_state(self, epoch: int, state: snapshots.Snapshot) -> None:
        lasting = {path: sign for path, sign in state.items() if not path.startswith(self._volatile or ())}
        if self._digests.setdefault(epoch, digest := snapshots.digest(lasting)) != digest:
            raise UserCodeError(
                f"To reach epoch {epoch} again, the epoch hooks were run again, and gave another result. Draw their "
                "randomness from random, np.random or shmfeed.rng(), which are seeded."
            )

    def undo_hooks(self) -> None:
        self._epoch = -1
        _with_changes.discard(self)
        self._undo_log.undo()

    def _ask_for_room(self, size: int) -> int | None:
        return self._scheduler.dispatcher.need_room(0, size).offset

    def _work(self) -> None:
        """Do whatever the scheduler wants done."""
        dispatcher = self._scheduler.dispatcher
        self._scheduler.advance(time.monotonic())
        for command in dispatcher.take_commands():
            if isinstance(command, Spawn):
                dispatcher.ready(0)
            elif isinstance(command.message, CloseRun):
                with self.running(self._epoch):
                    self.maker.close_run(command.message.run)
            elif isinstance(command.message, Task):
                self._do(command.message)

    def _do(self, task: Task) -> None:
        dispatcher = self._scheduler.dispatcher
        try:
            with self.running(task.work.epoch):
                for watch in self.maker.batcher.watches.values():
                    watch.note_resume()
                done = self.maker.run(task)
                for watch in self.maker.batcher.watches.values():
                    watch.note_pause()
        except ShmfeedError as error:
            done = Done(failure=Failure.of(error))
        except BaseException:
            dispatcher.lost(0, NO_CALL, "was interrupted", blameless=True)
            raise
        dispatcher.done(0, done)

    def _next_notice(self, stream: int) -> Notice:
        notices = self._client.notices
        while self._abandoned:
            self._request(protocol.Close(self._abandoned.pop()))
        while not (found := [notice for notice in notices if notice.stream == stream and type(notice) is not Starved]):
            self._request(protocol.Waiting(stream))
            self._work()
        notices[:] = [each for each in notices if each is not found[0] and each.stream in self._client.streams]
        return found[0]

    def _request(self, request: protocol.Request) -> None:
        self._scheduler.request(self._client, request, time.monotonic())

    # ---- What a Feed asks of it

    def check(self) -> None:
        if self.closed:
            raise UsageError("This feed is closed. Use it inside its `with` block, or start another.")

    def begin_pass(self, epoch: int) -> bool:
        with _lock:
            self.maker.code.require_same_lengths(epoch)
            self.maker.guard.seeder.search()
        return False

    def open(self, view: View, epoch: int, step: int, *, repeat: bool) -> int:
        with _lock:
            self.check()
            self._request(protocol.Open(number := next(self._numbers), view, epoch, step, repeat))
        return number

    def take(self, stream: int) -> Delivery:
        with _lock:
            self.check()
            parcel = self._next_notice(stream)
            assert isinstance(parcel, Parcel)
            region = self._arena[parcel.offset : parcel.offset + parcel.size]
            delivery = Delivery.of(parcel, layout.read(parcel.layout, region, partial(layout.copied_slabs, region)))
            self._scheduler.took(self._client, protocol.Took(stream, [parcel.region], 0.0), time.monotonic())
        if failure := parcel.failure:
            cause = self.maker.guard.last_error if failure.kind == UserCodeError.__name__ else None
            return delivery._replace(failure=CausedFailure(failure.kind, failure.message, cause))
        return delivery

    def shut(self, stream: int) -> None:
        # A finalizer calls this, perhaps in the midst of a task.
        self._abandoned.append(stream)

    def measure(self, view: View) -> int:
        with _lock:
            self.check()
            self._request(protocol.Measure(number := next(self._numbers), view))
            try:
                notice = self._next_notice(number)
            finally:
                self.shut(number)
        if isinstance(notice, Answer) and isinstance(notice.value, int):
            return notice.value
        assert isinstance(notice, Parcel) and notice.failure is not None
        raise notice.failure.error()

    def stats(self) -> Stats:
        with _lock:
            self.check()
            return self._scheduler.stats(
                time.monotonic(), pid=os.getpid(), origin_pid=0, template_pids=[], worker_pids=[]
            )

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            with _lock, self.maker.guard.seeder.preserving():
                self.maker.close_run(None)
                self.maker.close_files()
                self._arena = memoryview(b"")
                self.maker.detach()
                self.undo_hooks()


@contextmanager
def _no_breakpoints() -> Iterator[None]:
    """For trial calls, so that the first stop is at the sample that was asked for."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        yield
    finally:
        sys.breakpointhook = hook
