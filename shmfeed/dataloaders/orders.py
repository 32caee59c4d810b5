"""What a DataLoader's samplers come to: a Pipeline's batch size and order, and who may divide it among ranks."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from shmfeed.batching import samplers
from shmfeed.batching.samplers import SamplerOrder
from shmfeed.batching.seeding import Seeder
from shmfeed.errors import UsageError, name_of
from shmfeed.plan.loader_traits import LoaderTraits
from shmfeed.plan.shares import RankShare
from shmfeed.protocol import View

_NAMES_OF_WORLD_SIZE = ("num_replicas", "world_size", "num_processes")
_NAMES_OF_RANK = ("rank", "global_rank", "process_index", "local_rank")
# Two passes over a sampler are compared by this many keys.
FIRST_KEYS = 64


@dataclass(frozen=True)
class Arrangement:
    traits: LoaderTraits
    batch_size: int | None
    drop_last: bool = False
    shuffle: bool | None = None
    order: SamplerOrder | None = None
    #: Whether the dataset's brackets get all the indices of a batch at once.
    takes_lists: bool = False


def iterates_as(sampler: Any, kind: Any) -> bool:
    return isinstance(sampler, kind) and type(sampler).__iter__ is kind.__iter__


def _is_plain_shuffle(sampler: Any, rows: int) -> bool:
    is_random = iterates_as(sampler, RandomSampler) and not sampler.replacement
    return is_random and len(sampler) == len(sampler.data_source) == rows


def arrangement(loader: Any, traits: LoaderTraits, *, has_seed: bool) -> Arrangement:
    batches, rows = loader.batch_sampler, len(loader.dataset)
    if not iterates_as(batches, BatchSampler):
        return _listed(loader, traits, loader.sampler if batches is None else batches, None, has_seed=has_seed)
    sampler, size, drop_last = batches.sampler, batches.batch_size, batches.drop_last
    if iterates_as(sampler, SequentialSampler) and len(sampler) == rows:
        return Arrangement(traits, size, drop_last, shuffle=False)
    if _is_plain_shuffle(sampler, rows) and (has_seed or sampler.generator is None):
        return Arrangement(traits, size, drop_last, shuffle=True)
    # Batches of one row cannot be made to divide evenly, except by the sampler's own repeats.
    if iterates_as(sampler, DistributedSampler) and size > 1:
        order = _AllRanks(sampler, loader.dataset, arrange=partial(_dealt, sampler.num_replicas, size))
        return Arrangement(
            replace(traits, share=View(sampler.rank, sampler.num_replicas)), size, drop_last, order=order
        )
    return _listed(loader, traits, sampler, batches, has_seed=has_seed)


class _AllRanks(SamplerOrder):
    """The order from which a DistributedSampler takes each rank's rows, without the repeats that even them out."""

    def keys(self, epoch: int) -> Iterator[Any]:
        whole = copy.copy(self.sampler)
        whole.num_samples = whole.total_size = min(whole.total_size, len(whole.dataset))
        whole.rank, whole.num_replicas = 0, 1
        yield from whole


def _dealt(ranks: int, batch_size: int, keys: list[int]) -> Any:
    """The sampler deals rows to ranks one by one, and we a batch at a time. In this order, each gets the same ones."""
    rounds = RankShare(len(keys), View(0, ranks), batch_size, drop_last=False).rounds
    in_rounds, tail = np.split(np.array(keys), [rounds * ranks * batch_size])
    by_rank = in_rounds.reshape(rounds, batch_size, ranks).transpose(0, 2, 1)
    return np.concatenate([by_rank.ravel(), *(tail[rank::ranks] for rank in range(ranks))])


def _listed(loader: Any, traits: LoaderTraits, sampler: Any, batches: Any, *, has_seed: bool) -> Arrangement:
    """Any other sampler is asked itself. `batches` is the plain BatchSampler around it, if there is one."""
    if isinstance(sampler, Iterator) and not hasattr(sampler, "__dict__"):
        raise UsageError(
            f"The sampler {name_of(sampler)} can be iterated only once. Give the loader a list, or a Sampler."
        )
    order = SamplerOrder(sampler, loader.dataset, loader.generator, draws_once=loader.persistent_workers)
    keys, again = _first_keys(order), _first_keys(order)
    traits, first = _with_rules_for_ranks(traits, sampler, has_seed=has_seed, repeats=keys == again), keys[0]
    if batches is not None:
        _require_whole_numbers(sampler, first, [first])
        return Arrangement(traits, batches.batch_size, batches.drop_last, order=order)
    is_batched = loader.batch_sampler is not None
    if is_batched or isinstance(first, list):
        _require_whole_numbers(sampler, first, first)
        return Arrangement(traits, None, order=order, takes_lists=not is_batched)
    _require_whole_numbers(sampler, first, [first])
    return Arrangement(traits, None, order=replace(order, arrange=_each_alone))


def _require_whole_numbers(sampler: Any, key: Any, indices: Any) -> None:
    if not isinstance(indices, Iterable) or not all(hasattr(index, "__index__") for index in indices):
        raise UsageError(
            f"The sampler {name_of(sampler)} yields {key!r:.100}, but only whole numbers can be indices here. Put its "
            "keys in a list that the dataset holds, and let it yield their places in that."
        )


def _with_rules_for_ranks(traits: LoaderTraits, sampler: Any, *, has_seed: bool, repeats: bool) -> LoaderTraits:
    who = f"The sampler {name_of(sampler)}"
    rank, world_size = _setting(sampler, _NAMES_OF_RANK), _setting(sampler, _NAMES_OF_WORLD_SIZE)
    if world_size != 1 and (rank is not None or world_size is not None):
        return replace(traits.taking_its_own_share(who, rank), sampler_keeps_seeds=True)
    if not repeats:
        return replace(
            traits,
            indivisible=f"{who} has randomness that cannot be seeded, so ranks would lose and repeat rows. Draw it "
            "from random, np.random or torch's generator.",
        )
    if has_seed or not samplers.holds_generators(sampler):
        return traits
    return replace(
        traits,
        sampler_keeps_seeds=True,
        indivisible=f"{who} has a generator of its own, which may differ between ranks, so that they would lose and "
        "repeat rows. Pass from_dataloader(loader, seed=N), with the same N in every rank.",
    )


def _each_alone(keys: list[Any]) -> list[list[Any]]:
    return [[key] for key in keys]


def _setting(sampler: Any, names: tuple[str, ...]) -> int | None:
    """The first whole number that it, or a sampler inside it, has under one of those names."""
    spellings = [prefix + name for name in names for prefix in ("", "_")]
    values = (getattr(layer, name, None) for layer in samplers.layers(sampler) for name in spellings)
    return next((value for value in values if isinstance(value, int)), None)


def _first_keys(order: SamplerOrder) -> list[Any]:
    name = name_of(order.sampler)
    try:
        own = order.copy()
    except TypeError as error:
        raise UsageError(f"The sampler {name} cannot be copied ({error}). Let it hold no open file or lock.") from None
    with Seeder([]).preserving():
        keys = list(map(samplers.own_copy, islice(own.sampler, FIRST_KEYS)))
    if not keys:
        raise UsageError(f"The sampler {name} yields nothing. Give the loader one with at least one index.")
    return keys
