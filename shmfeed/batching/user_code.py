"""The user's code in a pipeline: what it is, and its epoch hooks."""

from contextlib import closing, suppress
from types import FunctionType, GeneratorType
from typing import Any

from shmfeed.batching import objects, snapshots
from shmfeed.batching.cloning import Clone
from shmfeed.batching.guard import Guard, Unlocated
from shmfeed.errors import ITERATE_INSTEAD, ShmfeedError, UsageError, UserCodeError
from shmfeed.plan.keys import Stage
from shmfeed.plan.recipe import Recipe
from shmfeed.sources import user
from shmfeed.sources.generated import Generated
from shmfeed.sources.iterated import Iterated


class UserCode:
    def __init__(self, recipe: Recipe) -> None:
        source = recipe.source
        if isinstance(source, Generated):
            fields: list[user.Items] = []
            of_source = source.code()
        else:
            fields = [column.shards[0] for column in source.columns if isinstance(column.shards[0], user.Items)]
            of_source = [(items.label, items.owner) for items in fields]
        #: One object may stand in several fields.
        self.items = list({id(items.owner): items for items in fields}.values())
        #: Each pass calls `set_epoch` on a copy of it.
        self._iterable = source if isinstance(source, Iterated) and user.hook(source.function, "set_epoch") else None
        self.is_source = bool(of_source)
        named = [
            *of_source,
            *((name, getattr(recipe, name)) for name in ("order", "map_sample", "map_batch", "collate")),
        ]
        #: In the order in which random generators are looked for.
        self.all: list[Any] = [code for _, code in named]
        if loader := recipe.loader:
            self.all = [code for code in self.all if code is not recipe.order or not loader.sampler_keeps_seeds]
            named += [("sampler", getattr(recipe.order, "sampler", None)), ("worker_init_fn", loader.worker_init_fn)]
        self.roots: dict[str, object] = {}
        for name, code in named:
            if code is not None and not any(code is known for known in self.roots.values()):
                self.roots[name if name not in self.roots else f"{name} {len(self.roots) + 1}"] = code
        #: The objects that are told of each epoch.
        self.told = {
            name: code
            for name, code in self.roots.items()
            if any(code is items.owner and items.is_told_of_epochs for items in self.items)
        }

    def refuse_running_generators(self) -> None:
        """Each worker would go through a copy of its own."""
        for name, code in self.roots.items():
            for step, part in objects.parts(code) if isinstance(code, FunctionType) else ():
                if isinstance(part, GeneratorType):
                    raise UsageError(
                        f"{name}{step} draws from a generator object, of which each worker would have a copy. Make it "
                        "inside the function that uses it, as in shmfeed.generator(lambda: gen(args)) for batches, or "
                        "shmfeed.samples(lambda: gen(args)) for single samples."
                    )

    def enter_epoch(self, epoch: int, guard: Guard) -> None:
        """Take the objects from the epoch before to this one."""
        if epoch:
            self._call_hook("on_epoch_end", Stage.HOOK_END, epoch - 1, guard)
        self.set_epoch(epoch, guard)
        self._call_hook("on_epoch_begin", Stage.HOOK_BEGIN, epoch, guard)
        self.require_same_lengths(epoch)

    def set_epoch(self, epoch: int, guard: Guard) -> None:
        self._call_hook("set_epoch", Stage.SET_EPOCH, epoch, guard, epoch)

    @property
    def sets_epochs(self) -> bool:
        return self._iterable is not None or any(hasattr(owner, "set_epoch") for owner in self.told.values())

    def state_in_epoch(self, epoch: int, guard: Guard) -> snapshots.Snapshot:
        """After `set_epoch`, for a trial in a process whose objects are then thrown away."""
        if self._iterable is None:
            with suppress(ShmfeedError):
                if epoch:
                    self.set_epoch(epoch, guard)
            return snapshots.take(self.roots, snapshots.THOROUGH)
        # A dataset may keep its epoch in memory that even a fork shares with the caller.
        with closing(Clone(self._iterable.function, ())) as clone:
            with suppress(Unlocated):
                guard.call((Stage.SET_EPOCH, 0, epoch), epoch, 0, clone.value.set_epoch, epoch)
            return snapshots.take({self._iterable.label: clone.value}, snapshots.THOROUGH)

    def _call_hook(self, name: str, stage: Stage, epoch: int, guard: Guard, *arguments: int) -> None:
        for items in self.items:
            if method := items.hook(name):
                guard.seeder.set_epoch(epoch)
                try:
                    guard.call((stage, 0, epoch), epoch, 0, method, *arguments)
                except Unlocated as error:
                    raise error.at(f"{items.label}.{name}", f"epoch {epoch}") from None
                guard.seeder.match_twins()

    def require_same_lengths(self, epoch: int) -> None:
        for items in self.items:
            if (length := items.length_now()) != len(items):
                raise UserCodeError(
                    f"The length of {items.label} changed from {len(items)} to {length} before epoch {epoch}. "
                    f"Keep it the same in every epoch, or {ITERATE_INSTEAD}."
                )
