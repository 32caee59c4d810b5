"""The two ways in which a template holds the pipeline for its workers.

As a rule it is in memory, and workers share it. But code that needs a running thread pool, as that of TensorFlow, JAX
or polars, would wait for ever in a fork. The pipeline then stays a pickle, in a fresh interpreter that has only
imported the framework, and each worker loads its own.
"""

import gc
import os
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple, TypeVar

from shmfeed.batching import snapshots
from shmfeed.batching.maker import Maker
from shmfeed.batching.makers import maker_for
from shmfeed.errors import ShmfeedError, UserCodeError
from shmfeed.linux import cgroups, memory, processes
from shmfeed.plan.recipe import Recipe
from shmfeed.plan.summary import Plan
from shmfeed.processes import forking, loading, shipping, trials, worker
from shmfeed.processes.control import Settings, loaded_frameworks

T = TypeVar("T")


def _maker(recipe: Recipe, settings: Settings, line: forking.ServerLine) -> Maker:
    maker = maker_for(recipe, settings.workers or cgroups.usable_cores())
    maker.guard.report_to(line.record)
    return maker


def _load(settings: Settings, line: forking.ServerLine) -> Maker:
    assert settings.pipeline is not None
    return _maker(loading.load(settings.pipeline), settings, line)


def _run_hooks(maker: Maker, epochs: range, timeout: float) -> int:
    """Returns the digest of the objects that have hooks."""
    for epoch in epochs:
        with forking.time_limit(timeout):
            maker.enter_epoch(epoch)
            if epoch == 0:
                maker.list_first_order()
    return snapshots.digest(snapshots.take(maker.code.told, snapshots.THOROUGH))


class InMemory:
    def __init__(self, settings: Settings, line: forking.ServerLine, recipe: Recipe | None) -> None:
        self._timeout = settings.timeout
        self._maker = maker = _maker(recipe, settings, line) if recipe else _load(settings, line)
        self.digest, self.has_user_code = _run_hooks(maker, range(1), self._timeout), bool(maker.code.roots)

        def on_copy(function: Callable[[Maker], T]) -> T | None:
            return forking.in_child(lambda: function(maker), line.record, self._timeout)

        self.plan, self._may_warm_up = trials.plan(
            maker, on_copy, settings, processes.page_table_bytes() if recipe else 0
        )
        if self._may_warm_up:
            # What the user's code loads on first use is then loaded once, and shared.
            maker.warm_up()
        worker.rehearse(maker)

    def maker(self) -> Maker:
        return self._maker

    def advance(self, epoch: int, line: forking.ServerLine) -> None:
        """Run the hooks up to that epoch. If one fails, every task fails with its error."""
        maker, self.digest = self._maker, 0
        maker.guard.report_to(line.record)
        try:
            self.digest = _run_hooks(maker, range(maker.epoch + 1, epoch + 1), self._timeout)
        except ShmfeedError as error:
            maker.fail_every_task(error)
        if maker.is_cold and self._may_warm_up:
            maker.warm_up()
        gc.collect()


class Report(NamedTuple):
    """What a throwaway child tells of the pipeline that it has loaded, and pickled again."""

    digest: int
    plan: Plan | None = None
    frameworks: tuple[str, ...] = ()


class Pickled:
    has_user_code = True

    def __init__(self, settings: Settings, line: forking.ServerLine) -> None:
        self._settings, self._line, self._epoch = settings, line, 0
        self._failure: ShmfeedError | None = None
        self._descriptor = memory.memfd("pipeline")
        for name in settings.frameworks:
            import_module(name)
        loaded = self._in_child(self._prepare)
        assert loaded.plan is not None
        self.plan, self.digest = loaded.plan, loaded.digest
        for name in loaded.frameworks:
            import_module(name)

    def _in_child(self, function: Callable[[], Report]) -> Report:
        if (loaded := forking.in_child(function, self._line.record, 2 * self._settings.timeout)) is None:
            raise UserCodeError(
                "The pipeline crashed or passed the timeout in an epoch hook, or on one of its first items. "
                "Try it by hand, with workers=0."
            )
        return loaded

    def _prepare(self) -> Report:
        maker = _load(self._settings, self._line)
        digest = _run_hooks(maker, range(1), self._settings.timeout)
        _pickle(maker, self._descriptor)
        plan, _ = trials.plan(maker, lambda function: function(self._unpickle()), self._settings, 0)
        return Report(digest, plan, loaded_frameworks())

    def _unpickle(self) -> Maker:
        recipe, first_order = shipping.unpack(self._descriptor)
        recipe.mark_imported(False)
        maker = _maker(recipe, self._settings, self._line)
        maker.resume(self._epoch, first_order)
        return maker

    def maker(self) -> Maker:
        maker = self._unpickle()
        maker.note_trial(self.plan.info.volatile)
        maker.fail_every_task(self._failure)
        return maker

    def advance(self, epoch: int, line: forking.ServerLine) -> None:
        def run_hooks() -> Report:
            maker = self._unpickle()
            digest = _run_hooks(maker, range(self._epoch + 1, epoch + 1), self._settings.timeout)
            _pickle(maker, descriptor)
            return Report(digest)

        self._line, self.digest, descriptor = line, 0, memory.memfd("pipeline")
        try:
            if not self._failure:
                self.digest = self._in_child(run_hooks).digest
                self._epoch, self._descriptor, descriptor = epoch, descriptor, self._descriptor
        except ShmfeedError as error:
            self._failure = error
        os.close(descriptor)


def _pickle(maker: Maker, descriptor: int) -> None:
    # Twin generators are known by their equal states, which must so be equal again.
    maker.guard.seeder.seed(0)
    os.close(shipping.ship(maker.recipe, maker.inputs.first_order, into=descriptor))
