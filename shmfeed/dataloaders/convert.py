"""Reads a DataLoader's settings into a Pipeline."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, default_collate

from shmfeed.dataloaders.datasets import LoaderItems
from shmfeed.dataloaders.orders import arrangement
from shmfeed.dataloaders.watching import LoaderWatch
from shmfeed.errors import UsageError, name_of
from shmfeed.pipeline import Pipeline
from shmfeed.plan.loader_traits import LoaderTraits
from shmfeed.sources.column import Column
from shmfeed.sources.iterated import as_a_dataloader_batches
from shmfeed.sources.rows import Rows

#: The datasets that are shuffled with the default seed, by their length.
_shuffled: WeakValueDictionary[int, Any] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class LoaderPipeline(Pipeline):
    traits: LoaderTraits = field(default=LoaderTraits(), kw_only=True, repr=False)

    @property
    def loader(self) -> LoaderTraits:
        return self.traits


def convert(loader: Any, seed: int | None) -> Pipeline:
    _refuse_other_kinds(loader)
    is_batched = loader.batch_sampler is not None
    collate = loader.collate_fn if is_batched else partial(_collate_alone, loader.collate_fn)
    make = partial(LoaderPipeline, seed=seed or 0, collate=collate)
    traits = LoaderTraits(
        only_reads_samples=loader.collate_fn is default_collate,
        salt=loader.generator.initial_seed() % (1 << 62) if loader.generator is not None and seed is None else 0,
        stated_epoch=LoaderWatch(loader).stated_epoch,
    )
    if isinstance(loader.dataset, IterableDataset):
        return _of_iterable(loader, make, traits)
    return _of_indexed(loader, make, traits, seed)


def _of_iterable(loader: Any, make: Callable[..., Pipeline], traits: LoaderTraits) -> Pipeline:
    source = as_a_dataloader_batches(
        loader.dataset,
        loader.batch_size or 1,
        workers=loader.num_workers,
        drop_last=loader.drop_last,
        worker_init_fn=loader.worker_init_fn,
        persistent_workers=loader.persistent_workers,
    )
    # That is what `datasets` notes in split_dataset_by_node.
    if getattr(loader.dataset, "_distributed", None):
        traits = traits.taking_its_own_share(f"The dataset {name_of(loader.dataset)}")
    return make(source, shuffle=False, drop_last=loader.drop_last, traits=replace(traits, may_divide_itself=True))


def _of_indexed(loader: Any, make: Callable[..., Pipeline], traits: LoaderTraits, seed: int | None) -> Pipeline:
    if not hasattr(loader.dataset, "__len__"):
        raise UsageError(f"The dataset {name_of(loader.dataset)} has no length. Give it a __len__.")
    if loader.num_workers and loader.worker_init_fn is not None:
        traits = replace(traits, worker_init_fn=loader.worker_init_fn, workers=loader.num_workers)
    if loader.batch_size == 1 and not loader.drop_last and loader.collate_fn is not default_collate:
        traits = replace(
            traits,
            indivisible="To give ranks equal steps, a last batch might get two samples, where this collate_fn expects "
            "one. Give the loader drop_last=True, or a DistributedSampler.",
        )
    arranged = arrangement(loader, traits, has_seed=seed is not None)
    if arranged.shuffle and seed is None:
        _warn_of_equal_orders(loader.dataset)
    items = LoaderItems(loader, seed or 0, takes_lists=arranged.takes_lists)
    return make(
        Rows.of(Column.of([items]), kind="samples"),
        arranged.batch_size,
        shuffle=arranged.shuffle,
        order=arranged.order,
        drop_last=arranged.drop_last,
        traits=arranged.traits,
    )


def _warn_of_equal_orders(dataset: Any) -> None:
    # A list or a range has no weak references.
    with suppress(TypeError):
        if _shuffled.setdefault(len(dataset), dataset) is not dataset:
            logging.getLogger("shmfeed").warning(
                "shmfeed: two shuffled datasets of %d rows get the same order in every epoch. If you read them side "
                "by side, give each its own from_dataloader(loader, seed=N).",
                len(dataset),
            )


def _collate_alone(collate_fn: Any, samples: list[Any]) -> Any:
    """With batch_size=None, a DataLoader gives its collate_fn one sample, and not a list."""
    (sample,) = samples
    return collate_fn(sample)


def _refuse_other_kinds(loader: Any) -> None:
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        can_shuffle = not isinstance(loader, IterableDataset)
        raise UsageError(
            f"from_dataloader takes a torch DataLoader, but got a {name}. For a dataset, write "
            f"shmfeed.Pipeline(shmfeed.samples(dataset), batch_size, shuffle={can_shuffle})."
        )
    for method in ("__iter__", "_get_iterator"):
        # accelerate's wrapper names another class as its own.
        if getattr(type(loader), method, None) is not getattr(DataLoader, method):
            raise UsageError(
                f"{name} has its own {method}, which cannot be honoured. Pass a plain DataLoader of its dataset, "
                "as it was before any library wrapped it."
            )
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        raise UsageError(
            f"{name_of(loader.dataset)} is a DataPipe, whose sharding and shuffling cannot be honoured. "
            "Write it as a Dataset or an IterableDataset."
        )
