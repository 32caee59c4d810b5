"""`from_dataloader(loader)` gives what the loader gives. SHMFEED_CASES=1000 makes the property test longer."""

import collections
import dataclasses
import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
from same import assert_same
from support import script

import shmfeed
from shmfeed import UsageError, UserCodeError

torch = pytest.importorskip("torch")
data = torch.utils.data
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
CASES = int(os.environ.get("SHMFEED_CASES", 120))

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    first: object
    second: object


class Tagged(torch.Tensor):
    pass


class OwnBatch:
    def __init__(self, samples):
        self.samples, self.count = samples, torch.tensor(len(samples))


# ---- Random loaders

STACKABLE = [
    lambda i: i,
    lambda i: i / 4,
    lambda i: i % 2 == 0,
    lambda i: f"text {i}",
    lambda i: b"\0" * i,
    lambda i: np.float32(i),
    lambda i: np.full((2, 3), i, "u1"),
    lambda i: torch.tensor(i),
    lambda i: torch.arange(6.0).reshape(2, 3).T + i,
    lambda i: torch.full((3,), i, dtype=torch.bfloat16),
    lambda i: torch.full((2,), i * 1j),
    lambda i: [i, i + 1],
]
OTHERS = [
    lambda i: None if i % 2 else i,
    lambda i: Path(f"{i}.png"),
    lambda i: torch.ones(i % 3, 4),
    lambda i: np.ones((i % 3, 4)),
    lambda i: list(range(i)),
    lambda i: [torch.tensor([i])] * (i % 4),
    lambda i: {f"key {i}": torch.Size([i])},
    lambda i: torch.eye(2).to_sparse() * i,
    lambda i: torch.full((2,), i % 8).to(torch.float8_e4m3fn).float().as_subclass(Tagged),
]


def random_sample(rng, stackable, depth=0):
    """A function from an index to a sample."""
    if depth == 2 or rng.random() < 0.3:
        return rng.choice(STACKABLE if stackable else STACKABLE + 2 * OTHERS)
    one, other = (random_sample(rng, stackable, depth + 1) for _ in range(2))
    containers = [
        lambda a, b: (a, b),
        lambda a, b: [a, b],
        lambda a, b: {"b": a, "a": b},
        lambda a, b: collections.OrderedDict([(1, a), (0, b)]),
        lambda a, b: collections.UserDict(a=a, b=b),
        Pair,
    ]
    container = rng.choice(containers if stackable else [*containers, Record])
    return lambda i: container(one(i), other(i))


class Computed(data.Dataset):
    def __init__(self, length, sample):
        self.length, self.sample = length, sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return [self.sample(i) for i in index] if isinstance(index, list) else self.sample(index)


class InBulk(Computed):
    def __getitems__(self, indices):
        return [self.sample(index + 1) for index in indices]


class Streamed(data.IterableDataset):
    def __init__(self, length, sample):
        self.length, self.sample = length, sample

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.sample, range(info.id if info else 0, self.length, info.num_workers if info else 1))


class Rotating(data.Sampler):
    """It carries state from pass to pass."""

    def __init__(self, length):
        self.rows = list(range(length))

    def __iter__(self):
        self.rows.append(self.rows.pop(0))
        return iter(self.rows)


class Buckets:
    def __init__(self, length, seed):
        self.length, self.rng = length, np.random.default_rng(seed)

    def __iter__(self):
        return (rows.tolist() for rows in np.array_split(self.rng.permutation(self.length), min(self.length, 3)))


def random_order(rng, dataset):
    """A DataLoader's arguments. Any randomness in them has a seed of its own."""
    length, seed = len(dataset), rng.randrange(100)
    generator, size = torch.Generator().manual_seed(seed), rng.randint(1, min(length, 5))
    batched = {"batch_size": size, "drop_last": rng.random() < 0.3}
    return rng.choice(
        [
            batched,
            batched | {"shuffle": True, "generator": generator},
            batched | {"sampler": [rng.randrange(length) for _ in range(size + 7)]},
            batched | {"sampler": data.SubsetRandomSampler(range(length), generator)},
            batched | {"sampler": data.WeightedRandomSampler(range(1, length + 1), 9, generator=generator)},
            batched | {"sampler": Rotating(length)},
            {"batch_sampler": Buckets(length, seed)},
            {"batch_sampler": data.BatchSampler(Rotating(length), **batched)},
            {"batch_size": None},
            {"batch_size": None, "sampler": Buckets(length, seed)},
        ]
    )


def random_loader(seed):
    rng = random.Random(seed)
    collate = rng.choice([None, None, list, OwnBatch, lambda batch: {"n": len(batch), "all": tuple(batch)}])
    length, sample = rng.randint(1, 20), random_sample(rng, stackable=collate is None)
    dataset = rng.choice(
        [
            Computed(length, sample),
            InBulk(length, sample),
            data.Subset(Computed(2 * length, sample), range(0, 2 * length, 2)),
            data.ConcatDataset([Computed(length, sample), [sample(3)]]),
            Streamed(length + 10, sample),
        ]
    )
    if isinstance(dataset, Streamed):
        options = {"batch_size": rng.randint(1, 3), "drop_last": rng.random() < 0.5, "num_workers": rng.choice([0, 3])}
        # torch cannot send every kind of sample from its own workers.
        options["num_workers"] *= collate is None
    else:
        options = random_order(rng, dataset)
        if options.get("batch_size", 1) is None:
            dataset, collate = Computed(len(dataset), sample), rng.choice([None, lambda sample: [sample]])
    return data.DataLoader(dataset, collate_fn=collate, **options)


@pytest.mark.parametrize("seed", range(CASES))
def test_a_feed_equals_its_loader_in_values_types_and_containers(seed):
    loader = random_loader(seed)
    expected = [list(loader) for _ in range(3)]
    pipeline = shmfeed.from_dataloader(random_loader(seed))
    with shmfeed.start(pipeline, workers=[0, 0, 2][seed % 3]) as feed:
        assert_same([list(feed), list(feed.torch()), list(feed)], expected)
        assert_same(list(feed.epoch(1)), expected[1])
    assert_same(pipeline.batch(2, 0), expected[2][0])


# ---- Orders


def rows_of(batches):
    return torch.cat(list(batches)).tolist()


def test_a_plain_shuffle_is_new_each_epoch_and_follows_the_seed():
    loader = data.DataLoader(range(50), 8, shuffle=True)
    with shmfeed.start(shmfeed.from_dataloader(loader), workers=1) as feed:
        assert (len(feed), feed.torch().dataset) == (len(loader), loader.dataset)
        first, second = rows_of(feed), rows_of(feed)
    assert sorted(first) == sorted(second) == list(range(50)) and first != second
    assert shmfeed.from_dataloader(loader, seed=1).batch(0, 0).tolist() != first[:8]


def test_two_loaders_of_one_length_are_told_to_take_seeds(caplog):
    loaders = [data.DataLoader(Computed(77, int), 77, shuffle=True) for _ in range(2)]
    same = [shmfeed.from_dataloader(loader).indices(0, 0).tolist() for loader in loaders]
    assert same[0] == same[1] and caplog.text.count("from_dataloader(loader, seed=N)") == 1
    assert shmfeed.from_dataloader(loaders[1], seed=1).indices(0, 0).tolist() != same[0]


def test_a_sampler_with_state_resumes_in_a_later_epoch():
    def loader():
        return data.DataLoader(range(10), 3, sampler=Rotating(10))

    with shmfeed.start(shmfeed.from_dataloader(loader()), workers=2) as feed:
        list(feed), list(feed)
        batches = iter(feed)
        next(batches)
        saved, rest = json.dumps(feed.state_dict()), rows_of(batches)
    with shmfeed.start(shmfeed.from_dataloader(loader()), workers=2) as feed:
        feed.load_state_dict(json.loads(saved))
        assert rows_of(feed) == rest == [6, 7, 8, 9, 0, 1, 2]


@pytest.mark.parametrize(("length", "drops"), [(24, False), (29, False), (25, False), (29, True)])
def test_a_distributed_sampler_becomes_ranks_that_get_its_rows_without_its_repeats(length, drops):
    seen = {epoch: [] for epoch in (0, 1, 7)}
    for rank in range(3):
        sampler = data.DistributedSampler(range(length), 3, rank, seed=5, drop_last=drops)
        loader = data.DataLoader(range(length), 4, sampler=sampler)
        with shmfeed.start(shmfeed.from_dataloader(loader), workers=1) as feed:
            server = feed.stats().pid
            for epoch, rows in seen.items():
                sampler.set_epoch(epoch)
                got = rows_of(feed)
                assert got == rows_of(loader)[: len(got)]
                rows += got
            assert feed.stats().pid == server
    for rows in seen.values():
        assert len(rows) == len(set(rows)) == (length - length % 3 if drops else length)


class OwnShare(data.Sampler):
    def __init__(self, rank):
        self.rank, self.num_replicas = rank, 2

    def __iter__(self):
        return iter(range(self.rank, 8, 2))


def test_a_sampler_that_takes_its_own_share_is_not_divided_again(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    pipeline = shmfeed.from_dataloader(data.DataLoader(range(8), 2, sampler=OwnShare(1)))
    with shmfeed.start(pipeline, workers=0) as feed:
        assert rows_of(feed) == [1, 3, 5, 7]
    with pytest.raises(UsageError, match="OwnShare already takes this rank's share"):
        shmfeed.start(pipeline, workers=0, rank="auto")


def test_a_generator_that_differs_between_ranks_loses_no_rows():
    def loader(rank):
        return data.DataLoader(range(12), 2, shuffle=True, generator=torch.Generator().manual_seed(rank))

    with pytest.raises(UsageError, match=r"from_dataloader\(loader, seed=N\)"):
        shmfeed.start(shmfeed.from_dataloader(loader(0)), workers=0, rank=0, world_size=2)
    rows = []
    for rank in range(2):
        with shmfeed.start(shmfeed.from_dataloader(loader(rank), seed=3), workers=0, rank=rank, world_size=2) as feed:
            rows += rows_of(feed)
    assert sorted(rows) == list(range(12))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_to_the_sampler_takes_effect(workers):
    sampler = data.WeightedRandomSampler([1, 0], 4)
    with shmfeed.start(shmfeed.from_dataloader(data.DataLoader(range(2), 4, sampler=sampler)), workers=workers) as feed:
        assert rows_of(feed) == [0] * 4
        sampler.weights = torch.tensor([0.0, 1.0])
        assert rows_of(feed) == [1] * 4


class Refilling:
    def __iter__(self):
        batch = np.zeros(2, int)
        for start in (0, 2):
            batch[:] = start, start + 1
            yield batch


class Curriculum:
    rows = (0, 1)

    def set_epoch(self, epoch):
        if epoch == 1:
            self.rows = (2, 3)

    def __iter__(self):
        return iter(self.rows)


class Counting:
    passes = 0

    def __iter__(self):
        Counting.passes += 1
        return iter([0])


def test_samplers_that_keep_state_in_odd_places():
    assert shmfeed.from_dataloader(data.DataLoader(range(4), batch_sampler=Refilling())).indices(0, 0).tolist() == [
        0,
        1,
    ]
    assert shmfeed.from_dataloader(data.DataLoader(range(4), 2, sampler=Curriculum())).indices(3, 0).tolist() == [2, 3]
    assert shmfeed.from_dataloader(data.DataLoader(range(4), sampler=Counting())).indices(3, 0).tolist() == [0]


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(50))


def test_a_sampler_that_cannot_be_seeded_is_not_divided():
    with pytest.raises(UsageError, match="Unseeded has randomness that cannot be seeded"):
        shmfeed.start(
            shmfeed.from_dataloader(data.DataLoader(range(50), 2, sampler=Unseeded())), workers=0, rank=0, world_size=2
        )


def test_draws_differ_between_ranks_generators_and_epochs():
    def draws(epoch=0, sample=lambda _: random.random(), **options):
        return shmfeed.from_dataloader(data.DataLoader(Computed(8, sample), 2, **options)).batch(epoch, 0).tolist()

    def from_worker_seed(index):
        return random.Random(data.get_worker_info().seed + index).random()

    assert draws(sampler=OwnShare(0)) == draws(sampler=OwnShare(0)) != draws(sampler=OwnShare(1))
    assert draws(generator=torch.Generator().manual_seed(1)) != draws(generator=torch.Generator().manual_seed(2))
    assert draws(0, from_worker_seed, num_workers=2) != draws(1, from_worker_seed, num_workers=2)


class OfEpoch(Computed):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


class StreamOfEpoch(data.IterableDataset):
    epoch, set_epoch = 0, OfEpoch.set_epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [lambda: OfEpoch(2, None), StreamOfEpoch])
def test_the_callers_own_set_epoch_chooses_the_epoch(make, workers):
    (dataset := make()).set_epoch(5)
    with shmfeed.start(shmfeed.from_dataloader(data.DataLoader(dataset)), workers=workers) as feed:
        assert [rows_of(feed), rows_of(feed), rows_of(feed)] == [[5, 5], [6, 6], [7, 7]]
        dataset.set_epoch(11)
        assert rows_of(feed) == [11, 11]


def test_a_file_that_is_rewritten_between_epochs_is_read_anew(tmp_path):
    path = tmp_path / "label"
    path.write_text("0")
    loader = data.DataLoader(Computed(40, lambda _: int(path.read_text() or -1)), 2)
    with shmfeed.start(shmfeed.from_dataloader(loader), workers=2) as feed:
        for label in range(3):
            path.write_text(str(label))
            assert rows_of(feed) == [label] * 40
        loader.collate_fn = list
        with pytest.raises(UsageError, match=r"loader\.collate_fn was changed"):
            list(feed)


# ---- Workers


class OpenedByInit(data.Dataset):
    opened = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.opened, self.process == os.getpid(), self.rng.random() + np.random.random()


def open_in_worker(number):
    info = data.get_worker_info()
    assert info.id == number < info.num_workers == 2
    info.dataset.opened += 1
    info.dataset.process, info.dataset.rng = os.getpid(), np.random.default_rng(info.seed)
    np.random.seed(number)


def test_worker_init_fn_runs_once_in_each_worker_and_the_stream_stays_pure():
    def stream(workers):
        loader = data.DataLoader(OpenedByInit(), 2, num_workers=2, worker_init_fn=open_in_worker)
        with shmfeed.start(shmfeed.from_dataloader(loader), workers=workers) as feed:
            assert len(feed.stats().worker_pids) <= (workers or 2)
            return [torch.cat(field).tolist() for field in zip(*feed, strict=True)]

    opened, is_own, draws = stream(None)
    assert (opened, is_own, len(set(draws))) == ([1] * 40, [True] * 40, 40)
    assert stream(3)[2] == stream(0)[2] == draws


def test_an_error_names_its_sample():
    loader = data.DataLoader(Computed(8, lambda i: 1 / (i - 6)), 4)
    with pytest.raises(UserCodeError, match=r"(?s)ZeroDivisionError.*This was index 6 of Computed"):
        shmfeed.from_dataloader(loader).batch(0, 1)


def test_batches_of_any_form_move_to_a_device():
    def collate(rows):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
        return Record([torch.tensor(rows)], np.array(rows)), OwnBatch(rows), packed

    with shmfeed.start(shmfeed.from_dataloader(data.DataLoader(range(2), 2, collate_fn=collate)), workers=0) as feed:
        ((record, own, packed),) = feed.torch("meta")
    assert record.first[0].is_meta and own.count.is_meta and packed.data.is_meta
    assert type(record.second) is np.ndarray and packed.batch_sizes.tolist() == [2, 1]


def test_a_pipeline_of_our_own_gives_arrays_or_tensors_whatever_collate_returns():
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last).bfloat16()
    pipeline = shmfeed.Pipeline(np.arange(2), 2, shuffle=False, collate=lambda rows: [images, np.array(rows), "text"])
    with shmfeed.start(pipeline, workers=1) as feed:
        (arrays,), (tensors,) = feed, feed.torch()
    assert_same(tensors, [images, torch.arange(2), "text"])
    assert tensors[0].stride() == images.stride()
    assert_same([arrays[0].astype("f4"), *arrays[1:]], [images.float().numpy(), np.arange(2), "text"])


@pytest.mark.parametrize("stage", ["map_sample", "map_batch"])
def test_a_module_as_a_map_gets_tensors(stage):
    values = np.arange(-4, 4, dtype="f4").reshape(4, 2)
    batch = shmfeed.Pipeline(values, 4, shuffle=False, **{stage: torch.nn.ReLU(inplace=True)}).batch(0, 0)
    assert_same(batch, values.clip(0))
    assert values.min() == -4


# ---- Refusals


class Wrapped(data.DataLoader):
    def __iter__(self):
        return map(torch.neg, super().__iter__())


class Endless:
    def __iter__(self):
        return itertools.cycle([[0] * 100])


class Resizing(data.SequentialSampler):
    def __iter__(self):
        self.data_source.length += 1
        return iter(range(2))


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        (lambda: range(4), "takes a torch DataLoader, but got a range"),
        (lambda: Wrapped(range(4)), "Wrapped has its own __iter__"),
        (lambda: data.DataLoader({"a": 1}, sampler=["a"]), "yields 'a', but only whole numbers"),
        (lambda: data.DataLoader(range(4), sampler=[(0, 224)]), r"yields \(0, 224\)"),
        (lambda: data.DataLoader(range(4), sampler=iter(range(4))), "iterated only once"),
        (lambda: data.DataLoader(range(4), sampler=[]), "yields nothing"),
        (lambda: data.DataLoader(data.Dataset(), sampler=[0]), "Dataset has no length"),
        (lambda: data.DataLoader(data.datapipes.iter.IterableWrapper([1])), "is a DataPipe"),
        (lambda: data.DataLoader(range(4), batch_sampler=Endless()), "Endless does not end"),
        (lambda: data.DataLoader(rows := Computed(4, int), sampler=Resizing(rows)), "Resizing changes dataset.length"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(loader, words):
    with pytest.raises((UsageError, UserCodeError), match=words):
        shmfeed.start(shmfeed.from_dataloader(loader()), workers=1)


def test_a_script_that_keeps_a_batch_ends_quietly():
    source = """
        import shmfeed, torch
        loader = torch.utils.data.DataLoader(torch.zeros(4, 1 << 16), 2)
        feed = shmfeed.start(shmfeed.from_dataloader(loader), workers=1)
        torch.kept = batch = next(iter(feed))
    """
    with script(source) as process:
        assert process.communicate(timeout=100) == ("", "")
