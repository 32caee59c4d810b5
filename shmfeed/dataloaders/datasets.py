"""A DataLoader's indexed dataset as a source, read as the loader's own workers would read it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from shmfeed.batching import seeding, torch_workers
from shmfeed.errors import name_of
from shmfeed.plan.keys import Stage, derive
from shmfeed.sources.user import Items


class LoaderItems(Items):
    def __init__(self, loader: Any, seed: int, *, takes_lists: bool) -> None:
        """`takes_lists` says that its brackets get all the indices of a batch at once."""
        super().__init__(loader.dataset, name_of(loader.dataset), len(loader.dataset))
        self._workers, self._worker_init_fn, self._seed = loader.num_workers, loader.worker_init_fn, seed
        self._takes_lists, self._is_batched = takes_lists, loader.batch_sampler is not None
        #: The process in which `worker_init_fn` has run.
        self._initialized_in = 0

    def hook(self, name: str) -> Callable[..., object] | None:
        """A DataLoader calls no `on_epoch_end`."""
        return super().hook(name) if name == "set_epoch" else None

    def _as_a_worker(self) -> AbstractContextManager[None]:
        if not self._workers:
            return torch_workers.reporting(None)
        number = torch_workers.this_process.slot % self._workers
        seed = derive(self._seed, Stage.LOAD_MANY, seeding.epoch()) >> 2
        if self._worker_init_fn is not None and self._initialized_in != os.getpid():
            with torch_workers.reporting(torch_workers.worker_info(number, self._workers, seed, self.owner)):
                self._worker_init_fn(number)
            self._initialized_in = os.getpid()
        # For a sample, the seed is the same in every worker, so that it does not matter which makes it.
        return torch_workers.reporting(torch_workers.worker_info(number, self._workers, seed - number, self.owner))

    def get(self, index: int) -> Any:
        with self._as_a_worker():
            return self.owner[[index] if self._takes_lists else index]

    @property
    def has_own_form(self) -> bool:
        return self._takes_lists or (self._is_batched and bool(getattr(self.owner, "__getitems__", None)))

    @property
    def loads_many(self) -> bool:
        """Always, since seeding each sample would take longer than reading it from a cheap dataset."""
        return True

    def get_many(self, rows: list[int], note_progress: Callable[[], None]) -> Any:
        with self._as_a_worker():
            if self.has_own_form:
                return [self.owner[rows]] if self._takes_lists else self.owner.__getitems__(rows)
            samples = []
            for row in rows:
                note_progress()
                try:
                    samples.append(self.owner[row])
                except Exception as error:
                    error.add_note(f"This was {self.describe(row)}.")
                    raise
            return samples
