"""The remedies around DataLoaders and torch."""

import random
import threading
from functools import partial
from itertools import cycle, islice

import numpy as np
import pytest
from remedies.following import each, follow, plain, plus, read, reading, started, written

import shmfeed
from shmfeed import from_dataloader, samples

torch = pytest.importorskip("torch")
data, DataLoader = torch.utils.data, torch.utils.data.DataLoader
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
ROWS = list(range(4))
HALVES = [[0, 1], [2, 3]]


def one_epoch(pipeline, **options):
    with shmfeed.start(pipeline, workers=0, **options) as feed:
        return plain(list(feed))


def loading(dataset, batch_size=2, *, ranks=None, seed=None, **options):
    """Reads one epoch of that DataLoader's feed, or with `ranks` one for each."""

    def call(seed=seed):
        pipeline = from_dataloader(DataLoader(dataset, batch_size, **options), seed=seed)
        return (
            [one_epoch(pipeline, rank=rank, world_size=ranks) for rank in range(ranks)]
            if ranks
            else one_epoch(pipeline)
        )

    return call


def a_loader_given_to(function):
    def drain(feed):
        with feed:
            return list(feed)

    loader = DataLoader(ROWS, 2)
    return [lambda: function(loader), ("For a torch DataLoader, write ….\n", written(drain, loader=loader), HALVES)]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Dividing(Stream):
    def __iter__(self):
        info = data.get_worker_info()
        return islice(ROWS, info.id, None, info.num_workers)


class Pairs(data.IterableDataset):
    def __iter__(self):
        yield from torch.tensor(HALVES)


class Unsized(data.Dataset):
    def __getitem__(self, index):
        return index


class Sized(Unsized):
    def __len__(self):
        return 4


class Wrapped(DataLoader):
    def __iter__(self):
        return super().__iter__()


class Listing(data.Sampler):
    def __init__(self, keys, held=None):
        self.keys, self.held = keys, held

    def __iter__(self):
        return iter(self.keys)


class OwnShare(Listing):
    def __init__(self, keys):
        self.keys, self.num_replicas = keys, 2


class ByName(data.Dataset):
    def __init__(self, names=None):
        self.values, self.names = {"a": 1, "b": 2}, names

    def __len__(self):
        return 2

    def __getitem__(self, key):
        return self.values[self.names[key] if self.names else key]


class Placed(data.IterableDataset):
    place = None

    def __iter__(self):
        yield settings["place"] if self.place is None else self.place


settings = {}


def note_in_a_global(number):
    settings["place"] = number


def note_in_the_dataset(number):
    data.get_worker_info().dataset.place = number


def shuffled_on_ranks(**options):
    """Each rank has seeded the loader's generator differently. Gives the rows of both."""
    rows = []
    for rank in range(2):
        loader = DataLoader(range(20), 2, shuffle=True, generator=torch.Generator().manual_seed(rank))
        rows += one_epoch(from_dataloader(loader, **options), rank=rank, world_size=2)
    return np.sort(rows, axis=None)


def distributed(rank):
    sampler = data.DistributedSampler(range(3), 2, rank, shuffle=False)
    return one_epoch(from_dataloader(DataLoader(range(3), 1, sampler=sampler, collate_fn=sum)))


class Endless(Listing):
    def __iter__(self):
        return cycle(self.keys)


class Scaled(Sized):
    scale = 1

    def __getitem__(self, index):
        return index * self.scale


class Rescaling(Listing):
    def __iter__(self):
        self.held.scale += 1
        return iter(self.keys)


class Told(Scaled):
    def set_epoch(self, epoch):
        self.scale = epoch + 2


def rescaled_by_its_sampler():
    dataset = Scaled()
    dataset.scale = 1
    return loading(dataset, sampler=Rescaling(ROWS, dataset))()


def with_feed(use, source=None, **options):
    with started(np.arange(4) if source is None else source, 2, **options) as feed:
        return use(feed)


def as_tensors(feed):
    return list(feed.torch())


class Drawing(Listing):
    def __iter__(self):
        return iter(sorted(self.keys, key=lambda _: self.held()))


def drawn_on_ranks(draw):
    return lambda: np.sort(loading(range(20), sampler=Drawing(range(20), draw), ranks=2)(), axis=None)


def after_a_change(change, *, starts_anew):
    loader = DataLoader(ROWS, 2)
    with shmfeed.start(from_dataloader(loader), workers=0) as feed:
        list(feed)
        change(loader)
        return one_epoch(from_dataloader(loader)) if starts_anew else list(feed)


def a_changed_loader(change, expected):
    again = partial(after_a_change, change)
    return [
        partial(again, starts_anew=False),
        ("a new feed from the loader", partial(again, starts_anew=True), expected),
    ]


def collating(make):
    return reading(samples(ROWS), 2, collate=lambda rows: make(torch.tensor(rows, dtype=torch.float32)))


def of_unknown_rows(use):
    return lambda: with_feed(lambda feed: use(feed.torch()), samples(Stream()))


CASES = {
    "a sampler that cannot be seeded": [
        drawn_on_ranks(lambda: random.SystemRandom().random()),
        ("from random,", drawn_on_ranks(lambda: random.random()), np.arange(20)),
        ("np.random", drawn_on_ranks(lambda: np.random.random()), np.arange(20)),
        ("torch's generator", drawn_on_ranks(lambda: torch.rand(())), np.arange(20)),
    ],
    "a new collate_fn": a_changed_loader(lambda loader: setattr(loader, "collate_fn", sum), [1, 5]),
    "a new batch size": a_changed_loader(lambda loader: setattr(loader.batch_sampler, "batch_size", 4), [ROWS]),
    "a tensor of MKL-DNN's": [collating(torch.Tensor.to_mkldnn), ("a plain one", collating(torch.clone), HALVES)],
    "the rows of a stream": [
        of_unknown_rows(lambda loader: len(loader.sampler)),
        ("Count them in the loop", of_unknown_rows(lambda loader: sum(map(len, loader))), 4),
    ],
    "a loader with no batch size around a feed": [
        lambda: with_feed(lambda feed: list(DataLoader(feed.torch(), batch_size=None))),
        ("Use feed.torch() in place", lambda: with_feed(as_tensors), HALVES),
    ],
    "a loader given to start": a_loader_given_to(shmfeed.start),
    "a loader given to Pipeline": a_loader_given_to(partial(shmfeed.Pipeline, shuffle=False)),
    "a loader given to batches": a_loader_given_to(shmfeed.batches),
    "a loader given to generator": a_loader_given_to(shmfeed.generator),
    "a dataset as a loader": [
        lambda: from_dataloader(Sized()),
        ("write ….\n", written(lambda made: sorted(*one_epoch(made)), dataset=Sized(), batch_size=4), ROWS),
    ],
    "an iterable dataset as a loader": [
        lambda: from_dataloader(Stream()),
        ("write ….\n", written(one_epoch, dataset=Stream(), batch_size=2), HALVES),
    ],
    "a dataset with no length": [
        loading(Unsized(), sampler=ROWS),
        ("a __len__", loading(Sized(), sampler=ROWS), HALVES),
    ],
    "a wrapped loader": [
        lambda: from_dataloader(Wrapped(ROWS, 2)),
        ("a plain DataLoader of its dataset", loading(Wrapped(ROWS, 2).dataset), HALVES),
    ],
    "a DataPipe": [
        loading(data.datapipes.iter.IterableWrapper(ROWS)),
        ("as a Dataset", loading(Sized()), HALVES),
        ("an IterableDataset", loading(Stream()), HALVES),
    ],
    "an iterator as a sampler": [
        loading(ROWS, sampler=iter([3, 1])),
        ("a list", loading(ROWS, sampler=[3, 1]), [[3, 1]]),
        ("a Sampler", loading(ROWS, sampler=Listing([3, 1])), [[3, 1]]),
    ],
    "a sampler of names": [
        loading(ByName(), sampler=["b", "a"]),
        ("a list that the dataset holds", loading(ByName(["a", "b"]), sampler=[1, 0]), [[2, 1]]),
    ],
    "a sampler with a lock": [
        loading(ROWS, sampler=Listing(ROWS, threading.Lock())),
        ("hold no open file or lock", loading(ROWS, sampler=Listing(ROWS)), HALVES),
    ],
    "an endless sampler": [
        loading(ROWS, sampler=Endless(ROWS)),
        ("stop after one epoch", loading(ROWS, sampler=Listing(ROWS)), HALVES),
    ],
    "a sampler that changes its dataset": [
        rescaled_by_its_sampler,
        ("a set_epoch(epoch) method of the dataset", loading(Told(), sampler=Listing(ROWS)), [[0, 2], [4, 6]]),
    ],
    "a type that torch lacks": [
        lambda: with_feed(as_tensors, np.longdouble(ROWS)),
        ("in map_batch", lambda: with_feed(as_tensors, np.longdouble(ROWS), map_batch=np.float64), HALVES),
    ],
    "an empty sampler": [loading(ROWS, sampler=[]), ("at least one index", loading(ROWS, sampler=[3]), [[3]])],
    "a generator on several ranks": [
        shuffled_on_ranks,
        ("from_dataloader(loader, seed=N)", partial(shuffled_on_ranks, seed=3), np.arange(20)),
    ],
    "a sampler that takes its own share": [
        loading(ROWS, sampler=OwnShare([1, 3]), ranks=2),
        ("Leave rank and world_size out", loading(ROWS, sampler=OwnShare([1, 3])), [[1, 3]]),
    ],
    "batches of one on several ranks": [
        loading(range(3), 1, collate_fn=sum, ranks=2),
        (
            "Give the loader …, or",
            lambda option: plus(loading, dataset=range(3), batch_size=1, collate_fn=sum, ranks=2)(option)(),
            [[0], [1]],
        ),
        ("a DistributedSampler", lambda: [distributed(0), distributed(1)], [[0, 2], [1, 0]]),
    ],
    "a worker_init_fn that sets a global": [
        loading(Placed(), 1, num_workers=2, worker_init_fn=note_in_a_global),
        (
            "get_worker_info().dataset",
            loading(Placed(), 1, num_workers=2, worker_init_fn=note_in_the_dataset),
            [[0], [1]],
        ),
    ],
    "shards of a dataset that does not divide itself": [
        reading(samples(Stream(), shards=2), 2),
        ("Leave shards out", reading(samples(Stream()), 2), HALVES),
        (
            "islice(samples, info.id, None, info.num_workers)",
            reading(samples(Dividing(), shards=2), 2),
            [[0, 2], [1, 3]],
        ),
    ],
    "an iterable dataset as a generator": [
        reading(shmfeed.generator(lambda: Pairs()), 2),
        ("it takes the dataset itself", reading(samples(Pairs()), 2), [HALVES]),
        ("say so with ….\n", written(partial(read, batch_size=4), fn=lambda: Pairs()), [ROWS]),
    ],
    "a sparse tensor in a sample": [
        reading(samples([torch.eye(2).to_sparse()]), 1),
        ("Return an array", reading(samples([np.eye(2)]), 1), [[np.eye(2)]]),
    ],
    "a loader around a feed": [
        lambda: with_feed(lambda feed: list(DataLoader(feed.torch()))),
        ("Use feed.torch() in place", lambda: with_feed(as_tensors), HALVES),
    ],
    "a feed's sampler": [
        lambda: with_feed(lambda feed: list(feed.torch().sampler)),
        (
            "call ….\n",
            written(plain, pipeline=shmfeed.Pipeline(np.arange(4), 2, shuffle=False), epoch=0, step=1),
            [2, 3],
        ),
    ],
}


@each(CASES)
def test_each_remedy_leads_to_the_right_batches(case):
    follow(*case)
