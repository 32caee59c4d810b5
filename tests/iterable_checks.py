"""Iterables of torch and of datasets, beside their own DataLoader. test_iterables.py runs this file."""

import itertools
import random

import datasets
import model_sources
import numpy as np
import pytest
import test_model
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from user_checks import batches_of, epochs_of, feed_of, joined

import shmfeed
from shmfeed.sources.iterated import as_a_dataloader_batches

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Stream(IterableDataset):
    def __init__(self, iterate, **attributes):
        self.iterate = iterate
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.iterate(self))


def own_part(rows):
    info = get_worker_info()
    return rows if info is None else rows[info.id :: info.num_workers]


def from_held(self):
    self.rng.shuffle(self.rows)
    return own_part(self.rows)


def from_a_fixed_seed(self):
    random.seed(42 + shmfeed.epoch())
    for start in range(0, 60, 10):
        yield from own_part(random.sample(self.rows[start : start + 10], 10))


@pytest.mark.parametrize("iterate", [from_held, from_a_fixed_seed])
def test_copies_that_shuffle_alike_and_take_a_slice_give_every_sample_once(iterate):
    def with_a_draw(self):
        return ((row, torch.rand(()).item()) for row in iterate(self))

    source = shmfeed.samples(Stream(with_a_draw, rows=list(range(60)), rng=np.random.default_rng(0)), shards=3)
    got = [epochs_of(source, 7, epochs=2, workers=count, map_sample=lambda *row: row) for count in (0, 2)]
    for first, second in got:
        assert sorted(joined(first, 0)) == sorted(joined(second, 0)) == list(range(60))
        assert joined(first, 0) == joined(got[0][0], 0) != joined(second, 0)
        assert len({*joined(first, 1), *joined(second, 1)}) == 120
        assert [len(rows) for rows, _ in first] == [7] * 8 + [4]


def test_an_iterable_that_ignores_its_shard_is_refused_unless_it_is_endless_and_random():
    for stream, steps in ((Stream(lambda _: np.random.permutation(9)), None), (Stream(lambda _: itertools.count()), 4)):
        with pytest.raises(shmfeed.UsageError, match="every sample 2 times"):
            batches_of(shmfeed.samples(stream, shards=2, steps=steps), 4, workers=0)
    noise = Stream(lambda _: iter(np.random.random, None))
    assert len(set(joined(batches_of(shmfeed.samples(noise, shards=2, steps=4), 4, workers=0)))) == 16

    def remedy(_):
        return itertools.islice(range(9), (info := get_worker_info()).id, None, info.num_workers)

    assert sorted(joined(batches_of(shmfeed.samples(Stream(remedy), shards=40), 4, workers=0))) == list(range(9))


def test_tensors_reach_collate_as_tensors_and_outside_any_shard():
    def collate(samples):
        assert get_worker_info() is None and type(samples[0][0]) is torch.Tensor
        return default_collate(samples)

    class Windows(Stream):
        def __len__(self):
            return 6

    tokens = torch.arange(1 << 20)
    windows = Windows(lambda _: ((tokens[at : at + 4], tokens[at + 1 : at + 5]) for at in own_part(range(6))))
    with feed_of(shmfeed.samples(windows, shards=2), 4, collate=collate) as feed:
        assert len(feed) == 2 and feed.torch().dataset is windows
        assert [y[:, 0].tolist() for _, y in feed.torch()] == [[1, 3, 5, 2], [4, 6]]


def like_the_loader(loader, workers, **options):
    source = as_a_dataloader_batches(
        loader.dataset,
        loader.batch_size,
        workers=loader.num_workers,
        drop_last=loader.drop_last,
        worker_init_fn=loader.worker_init_fn,
    )
    pipeline = shmfeed.Pipeline(source, shuffle=False, collate=loader.collate_fn, drop_last=loader.drop_last)
    return shmfeed.start(pipeline, workers=workers, **options)


def narrow(shard):
    dataset = get_worker_info().dataset
    dataset.start += 100 * shard
    dataset.length = [11, 0, 4, 18][shard]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("shards", "initialise"), [(0, narrow), (2, None), (4, narrow)])
def test_a_loaders_own_batches_come_in_its_order(shards, initialise, drop_last):
    def iterate(self):
        assert (get_worker_info() is None) == (shards == 0)
        return self.start + self.rng.permutation(self.length)

    stream = Stream(iterate, start=0, length=10, rng=np.random.default_rng(5))
    loader = DataLoader(stream, 4, num_workers=shards, drop_last=drop_last, worker_init_fn=initialise)
    with like_the_loader(loader, 2 * drop_last) as feed:
        got = [batch.tolist() for batch in feed]
    ranks = []
    for rank in range(0 if drop_last else 2):
        with like_the_loader(loader, 0, rank=rank, world_size=2) as feed:
            ranks.append(list(feed))
    assert got == [batch.tolist() for batch in loader]
    assert drop_last or joined(itertools.chain(*zip(*ranks, strict=True))) == joined(got)


@pytest.mark.parametrize(("stated", "shards"), [(14, 0), (26, 3)])
def test_a_loaders_length_is_only_a_hint(stated, shards):
    class Estimated(Stream):
        def __len__(self):
            return stated

    loader = DataLoader(Estimated(lambda _: own_part(range(21))), 4, num_workers=shards)
    with like_the_loader(loader, 0) as feed:
        assert len(feed) == len(loader)
        assert [sorted(joined(feed)) for _ in range(2)] == [list(range(21))] * 2


@pytest.mark.parametrize(("rows", "world_size", "shards"), [(17, 2, 0), (26, 3, 2)])
def test_a_tail_with_too_few_rows_for_all_ranks_joins_the_round_before(rows, world_size, shards):
    class Exact(Stream):
        def __len__(self):
            return rows

    loader, got = DataLoader(Exact(lambda _: own_part(range(rows))), 4, num_workers=shards), []
    for rank in range(world_size):
        with like_the_loader(loader, int(rank == shards == 0), rank=rank, world_size=world_size) as feed:
            batches, states = zip(*((batch, feed.state_dict()) for batch in feed), strict=True)
            assert len(batches) == len(feed) == feed.count() and max(map(len, batches)) <= 5
            feed.load_state_dict(states[-2])
            assert joined(feed) == batches[-1].tolist() and states[-1]["epoch"] == 1
        got += joined(batches)
    assert sorted(got) == list(range(rows))


shard_in_a_global = 0


def test_a_worker_init_fn_that_keeps_the_shard_in_a_global_is_refused():
    def initialise(shard):
        global shard_in_a_global
        shard_in_a_global = shard

    loader = DataLoader(Stream(lambda _: [shard_in_a_global]), 1, num_workers=2, worker_init_fn=initialise)
    with like_the_loader(loader, 1) as feed, pytest.raises(shmfeed.UsageError, match="shard_in_a_global"):
        list(feed)


def streaming():
    table = datasets.Dataset.from_dict({"id": range(50), "text": ["word " * (row % 5 + 1) for row in range(50)]})
    return table.to_iterable_dataset(num_shards=4).map(lambda row: {"input_ids": [7] * len(row["text"].split())})


def ids_of(samples):
    return torch.tensor([sample["id"] for sample in samples])


@pytest.mark.parametrize("shards", [0, 2])
def test_a_streaming_dataset_is_shuffled_in_each_epoch_as_by_its_loader(shards):
    loader = DataLoader(streaming().shuffle(seed=3, buffer_size=8), 8, num_workers=shards, collate_fn=ids_of)
    with like_the_loader(loader, 2) as feed:
        got = [joined(feed) for _ in range(3)]
    assert loader.dataset.epoch == 0 and got[1] != got[2]
    for epoch in range(3):
        loader.dataset.set_epoch(epoch)
        assert got[epoch] == torch.cat(list(loader)).tolist()


def test_a_streaming_dataset_keeps_its_own_split_and_is_never_cut_into_tokens():
    mixed = streaming().shuffle(seed=3, buffer_size=8)
    parts = [batches_of(shmfeed.samples(part), 8, pad=0, workers=0) for part in (mixed.take(10), mixed.skip(10))]
    assert joined(parts[0], "id") + joined(parts[1], "id") == [row["id"] for row in mixed]
    assert parts[0][0]["input_ids"].ndim == 2
    tokens = mixed.select_columns("input_ids").rename_column("input_ids", "tokens")
    with pytest.raises(shmfeed.UserCodeError, match="comes from an IterableDataset"):
        batches_of(shmfeed.generator(lambda: iter(tokens)), 2, workers=0)
    assert len(joined(batches_of(shmfeed.generator(lambda: mixed.select_columns("id").iter(5)), 8), "id")) == 50


def test_a_streaming_dataset_that_is_split_by_node_is_not_divided_again():
    pipeline = shmfeed.Pipeline(shmfeed.samples(split_dataset_by_node(streaming(), 1, 2)), 8, shuffle=False, pad=0)
    with pytest.raises(shmfeed.UsageError, match="rank=0, world_size=1"):
        shmfeed.start(pipeline, workers=0, rank=1, world_size=2)
    with shmfeed.start(pipeline, workers=0, rank=0, world_size=1) as feed:
        assert len(joined(feed, "id")) == 25


def rows_of_rank(dataset, rank, **options):
    with like_the_loader(DataLoader(dataset, 4, **options), 0, rank=rank, world_size=2) as feed:
        return joined(feed)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_held_generator_is_seeded_alike_in_all_ranks_unless_it_has_a_seed(make):
    def stream(*seed):
        return Stream(from_held, rows=list(range(48)), rng=make(*seed))

    assert sorted(rows_of_rank(stream(), 0) + rows_of_rank(stream(), 1)) == list(range(48))
    assert rows_of_rank(stream(7), 0)[:4] == list(stream(7))[:4]


def test_a_streaming_dataset_is_divided_only_if_all_ranks_have_the_same():
    def rows_of_both(make):
        return sorted(rows_of_rank(make(), 0, collate_fn=ids_of) + rows_of_rank(make(), 1, collate_fn=ids_of))

    def interleaved():
        parts = [datasets.Dataset.from_dict({"id": range(at, at + 24)}).to_iterable_dataset() for at in (0, 24)]
        return datasets.interleave_datasets(parts, [0.5, 0.5], stopping_strategy="all_exhausted_without_replacement")

    with pytest.raises(shmfeed.UsageError, match=r"shuffle\(seed=0\)"):
        rows_of_both(lambda: streaming().shuffle(buffer_size=8))
    assert rows_of_both(lambda: streaming().shuffle(seed=0, buffer_size=8)) == list(range(50))
    assert rows_of_both(interleaved) == list(range(48))


def test_a_streaming_dataset_with_no_shuffle_keeps_its_order():
    with like_the_loader(DataLoader(streaming(), 8, collate_fn=ids_of), 0) as feed:
        assert [joined(feed) for _ in range(3)] == [list(range(50))] * 3


def test_a_shards_generators_start_from_its_workers_seed():
    def seeds(_):
        info = get_worker_info()
        draw = random.random() == random.Random(info.seed).random()
        return [np.array([torch.initial_seed() - info.id, info.seed - info.id, draw])] * 3

    (first,), (second,) = (
        set(map(tuple, joined(epoch))) for epoch in epochs_of(shmfeed.samples(Stream(seeds), shards=3), 2, epochs=2)
    )
    assert first[0] == first[1] != second[0] == second[1] and first[2] and second[2]


def sharded(chance, rows, width):
    items = model_sources.pieces(chance, rows)
    stream = Stream(lambda _: (model_sources.fields_of(row, width) for row in items[get_worker_info().id]))

    def in_turn(epoch):
        chunks = [[ids[start : start + 3] for start in range(0, len(ids), 3)] for ids in items]
        return [ids for turn in itertools.zip_longest(*chunks) for ids in turn if ids]

    made = shmfeed.samples(stream, shards=len(items))
    return model_sources.Source(made, in_turn, generated=True, known_length=False, options={"batch_size": 3})


def test_shards_give_what_the_model_says(tmp_path, monkeypatch, request):
    monkeypatch.setattr(model_sources, "SOURCES", [sharded])
    test_model.test_a_feed_gives_what_the_model_says_whatever_its_consumer_does(1, tmp_path, monkeypatch, request)
