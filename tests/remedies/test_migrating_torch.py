"""Each row of the guide's table for a DataLoader gives what the DataLoader gives."""

from itertools import islice

import numpy as np
import pytest
from remedies.following import plain, started
from remedies.guide import Rows
from same import assert_same

import shmfeed

torch = pytest.importorskip("torch")
data, DataLoader = torch.utils.data, torch.utils.data.DataLoader
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
DATASET = [{"x": torch.full((2,), row / 2), "y": row} for row in range(40)]
row = Rows("`DataLoader`")


def run(code, **names):
    return eval(code, {"shmfeed": shmfeed, **{name: getattr(shmfeed, name) for name in shmfeed.__all__}, **names})


def options(code, **names):
    return run(f"dict({code})", **names)


def assert_gives(loader, source, batch_size=None, **options):
    with started(source, batch_size, **options) as feed:
        assert_same(list(feed.torch()), list(loader))


def by_row(batches):
    return sorted(pair for batch in plain(list(batches)) for pair in zip(batch["y"], batch["x"], strict=True))


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        info = data.get_worker_info()
        return islice(self.items, info.id, None, info.num_workers) if info else iter(self.items)


@row("A Dataset")
def _(pipeline):
    loader = DataLoader(DATASET, 32, shuffle=True)
    with shmfeed.start(run(pipeline, dataset=DATASET), workers=0) as feed:
        batches = list(feed.torch())
    assert by_row(batches) == by_row(loader)
    assert [(len(batch["x"]), batch["y"].dtype) for batch in batches] == [
        (len(each["x"]), each["y"].dtype) for each in loader
    ]


@row("An IterableDataset of samples")
def _(source, shuffle, shards, _):
    dataset = Stream(DATASET)
    assert_gives(DataLoader(dataset, 16), run(source, dataset=dataset), 16, **options(shuffle))
    assert_gives(DataLoader(dataset, 4, num_workers=2), shmfeed.samples(dataset, **options(shards, N=2)), 4)


@row("An IterableDataset of batches")
def _(source):
    dataset = Stream(list(DataLoader(DATASET, 16)))
    assert_gives(DataLoader(dataset, None), run(source, dataset=dataset))


@row("sampler=sampler")
def _(order, hook, _):
    sampler = data.DistributedSampler(DATASET, 1, 0)
    loader, source = DataLoader(DATASET, 16, sampler=sampler), shmfeed.samples(DATASET)
    assert_gives(loader, source, 16, **options(order, sampler=sampler))
    with started(source, 16, order=lambda epoch, rng: getattr(sampler, hook)(epoch) or sampler) as feed:
        feed.set_epoch(3)
        got = list(feed.torch())
    sampler.set_epoch(3)
    assert_same(got, list(loader))


@row("batch_sampler=batches")
def _(order, _):
    for batches in [[5], [1, 9, 1]], data.BatchSampler(range(39, 0, -2), 8, drop_last=False):
        assert_gives(
            DataLoader(DATASET, batch_sampler=batches), shmfeed.samples(DATASET), **options(order, batches=batches)
        )


@row("DistributedSampler and set_epoch")
def _(shuffle, start):
    pipeline, got, expected = shmfeed.Pipeline(shmfeed.samples(DATASET), 4, **options(shuffle)), [], []
    for rank in range(2):
        loader = DataLoader(DATASET, 4, sampler=data.DistributedSampler(DATASET, 2, rank))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", str(rank))
            patch.setenv("WORLD_SIZE", "2")
            with run(start, pipeline=pipeline) as feed:
                first, second = list(feed.torch()), list(feed.torch())
        assert len(first) == len(loader) and by_row(first) != by_row(second)
        got += second
        expected += loader
    assert by_row(got) == by_row(expected)


@row("collate_fn=fn")
def _(collate, pad, map_batch):
    def padded(samples):
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-1)

    def scale(batch):
        return batch | {"x": batch["x"] * 2}

    ragged = [torch.arange(length) for length in (1, 3, 2)]
    for replacement in options(collate, fn=padded), {pad: -1}:
        assert_gives(DataLoader(ragged, 2, collate_fn=padded), shmfeed.samples(ragged), 2, **replacement)
    loader = DataLoader(DATASET, 16, collate_fn=lambda samples: scale(data.default_collate(samples)))
    assert_gives(loader, shmfeed.samples(DATASET), 16, **{map_batch: scale})


@row(".to(device) in the loop")
def _(batches):
    for device in "cpu", "meta":
        expected = [{key: value.to(device) for key, value in batch.items()} for batch in DataLoader(DATASET, 16)]
        with started(shmfeed.samples(DATASET), 16) as feed:
            # Shapes, types and devices are compared on either, and values on the CPU.
            torch.testing.assert_close(list(run(batches, feed=feed, device=device)), expected, rtol=0, atol=0)


@row("loader.dataset, loader.batch_size")
def _():
    loader = DataLoader(DATASET, 16)
    with started(shmfeed.samples(DATASET), 16) as feed:
        assert feed.torch().dataset is loader.dataset and feed.torch().batch_size == loader.batch_size


@row("worker_init_fn for seeds, persistent_workers, prefetch_factor")
def _():
    class Noise(data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return np.random.random()

    def distinct_draws(loader):
        return len({draw for _ in range(2) for batch in loader for draw in batch.tolist()})

    loader = DataLoader(
        Noise(), 2, num_workers=2, worker_init_fn=np.random.seed, persistent_workers=True, prefetch_factor=4
    )
    with started(shmfeed.samples(Noise()), 2, workers=2) as feed:
        assert distinct_draws(feed.torch()) == distinct_draws(loader) == 16


@pytest.mark.parametrize("old", row.code)
def test_a_row_gives_what_the_dataloader_gives(old):
    row.check(old)
