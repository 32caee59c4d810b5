"""One shard's pass over its own copy of an iterable, as if it had a process to itself.

People shuffle a list alike in every copy and then slice it by shard, so nothing is seeded anew once a pass has begun.
The generators that the object holds start alike in all shards, and the global ones differently. All are saved after
each turn and put back for the next, since maps and other shards use them in between.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shmfeed.batching import snapshots, torch_workers
from shmfeed.batching.chunks import ChunkWriter
from shmfeed.batching.cloning import Clone
from shmfeed.batching.collate import Batch
from shmfeed.batching.guard import Guard, Unlocated
from shmfeed.batching.own_seeds import OwnSeeds, is_of_datasets
from shmfeed.batching.seeding import seed_as_a_loader_does
from shmfeed.errors import Unusable, UsageError
from shmfeed.plan.keys import Stage, derive
from shmfeed.plan.recipe import Recipe
from shmfeed.sources import user
from shmfeed.sources.iterated import Iterated, is_iterable

_END = object()


class Original:
    """The user's iterable, which is never iterated itself."""

    def __init__(self, recipe: Recipe, guard: Guard) -> None:
        self.source: Iterated = recipe.source
        self.guard, self.chunk_size = guard, recipe.batch_size or recipe.source.loader.batch_size
        self.seeds = OwnSeeds(self.source.function, guard.seeder.save_held())

    def unseeded(self, epoch: int) -> list[Any]:
        """The generators that start a pass as the user left them. In a DataLoader's first, all with a seed do."""
        return self.seeds.never_seeded + (self.seeds.chosen if self.source.loader and not epoch else [])

    def clone(self, of: object = None) -> Clone:
        """The copy has the very generators that are seeded, saved and put back."""
        return Clone(self.source.function if of is None else of, self.guard.seeder.generators())

    def snapshot(self, of: object = None) -> snapshots.Snapshot:
        roots = {self.source.label: self.source.function if of is None else of}
        return snapshots.take(roots, snapshots.QUICK, is_of_datasets)


class _WorkerInfo:
    """Notes what the iterable asks of torch's."""

    def __init__(self, info: Any) -> None:
        self._info, self.asked = info, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.asked.add(name)
        return getattr(self._info, name)


class Pass:
    """An iterator of chunks. It raises what the user's code does as an error that names the sample."""

    def __init__(self, original: Original, epoch: int, shard: int, *, going_on_from: object = None) -> None:
        """`going_on_from` is a copy that has made a pass already, to be copied in the original's place."""
        self.original, self.epoch, self.shard, self._guard = original, epoch, shard, original.guard
        self._source, self._states = original.source, original.unseeded(epoch)
        #: The samples so far, and the digest of the first chunk.
        self.taken, self.first_digest = 0, 0
        self._iterator: Iterator[Any] | None = None
        self.has_ended, self._info = False, None
        shards, seed = self._source.shards, derive(self._guard.seed, Stage.ITERATE, epoch) >> 2
        with self._turn():
            self.clone: Clone = self._call(original.clone, going_on_from)
            if shards:
                seed_as_a_loader_does(seed + shard)
        if shards:
            self._info = _WorkerInfo(torch_workers.worker_info(shard, len(shards), seed, self.clone.value))
        if going_on_from is None and self._source.loader and self._source.loader.worker_init_fn:
            self._initialise(self._source.loader.worker_init_fn)

    @property
    def knows_its_shard(self) -> bool:
        return self._info is not None and bool(self._info.asked & {"id", "seed"})

    def _initialise(self, function: Callable[[int], object]) -> None:
        before = snapshots.settings(self.original.snapshot())
        with self._turn("worker_init_fn"):
            self._call(function, self.shard)
        after = snapshots.settings(self.original.snapshot())
        if len(self._source.shards or ()) > 1 and (
            changed := [path for path in before if after.get(path) != before[path]]
        ):
            raise UsageError(
                f"worker_init_fn has changed {changed[0]}, which several shards in one process have in common. Keep "
                "the value in get_worker_info().dataset instead."
            )

    def set_epoch(self) -> None:
        if not self.original.seeds.is_unshuffled_stream and (method := user.hook(self.clone.value, "set_epoch")):
            with self._turn("set_epoch"):
                self._call(method, self.epoch)

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Batch:
        writer, size, loader = ChunkWriter(), self.original.chunk_size, self._source.loader
        with self._turn():
            if self._iterator is None:
                owner = self.clone.value
                self._iterator = self._call(lambda: iter(owner if is_iterable(owner) else owner()))
            for _ in range(0 if self.has_ended else size):
                if (sample := self._call(next, self._iterator, _END)) is _END:
                    self.has_ended = True
                    break
                writer.add(sample)
                self.taken += 1
        if len(writer) < (size if loader and loader.drop_last else 1):
            raise StopIteration
        chunk = writer.chunk()
        self.first_digest = self.first_digest or chunk.digest()
        return chunk

    def close(self) -> None:
        if close := getattr(self._iterator, "close", None) if not self.has_ended else None:
            # No turn, which would seed: the garbage collector may call this in the midst of another's.
            with torch_workers.reporting(self._info), suppress(Unlocated):
                self._call(close)
        self.clone.close()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._guard.call((Stage.ITERATE, self.shard, self.taken), self.epoch, None, function, *arguments)

    @contextmanager
    def _turn(self, what: str = "Iterating") -> Iterator[None]:
        seed, seeder = self._guard.seed, self._guard.seeder
        # OpenCV's and Keras's states cannot be saved, and so go on from a new key in each turn.
        own_key = derive(seed, Stage.ITERATE, self.epoch, self.taken, self.shard + 1)
        seeder.seed_apart(own_key, held_key=derive(seed, Stage.ITERATE, self.epoch))
        for saved in self._states:
            saved.restore()
        try:
            with torch_workers.reporting(self._info):
                yield
        except (Unlocated, Unusable) as error:
            failure = Unlocated(error).at(what, self._source.describe(self.shard, self.taken))
            if "read-only" in str(error):
                failure = type(failure)(f"{failure}\nAll shards and epochs share a large array. Change a copy of it.")
            raise failure from None
        self._states = seeder.save_held() + seeder.save_globals()
