"""A change to the user's objects takes effect or raises, whether the caller, the epoch or a read brings it about."""

import argparse
import copy
import dataclasses
import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import alive, as_bytes, pids, run
from user_checks import Indexed, batches_of, epochs_of, feed_of, joined

import shmfeed
from shmfeed import UsageError

OFFSET = 0
in_workers_and_here = pytest.mark.parametrize("workers", [2, 0])


class Scaled:
    def __init__(self):
        self.scale, self.options, self.values = 1, {"shifts": [0]}, np.arange(8)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index] * self.scale + self.options["shifts"][0] + OFFSET

    def expected(self):
        return [self[index] for index in range(len(self))]


# ---- By the caller


@in_workers_and_here
def test_each_change_to_an_object_takes_effect_at_the_next_pass(workers, monkeypatch):
    data = Scaled()
    changes = [
        lambda: setattr(data, "scale", 3),
        lambda: data.options["shifts"].insert(0, 5),
        lambda: data.values.put(4, 100),
        lambda: monkeypatch.setattr(sys.modules[__name__], "OFFSET", 1000),
    ]
    with feed_of(shmfeed.samples(data), 3, workers=workers) as feed:
        seen = [joined(feed)]
        for change in changes:
            change()
            # Long enough for a worker to look at its object again.
            time.sleep(0.1)
            seen.append(joined(feed))
            assert seen[-1] == data.expected() != seen[-2]


@pytest.mark.parametrize("stage", ["map_sample", "map_batch", "generator"])
def test_a_change_to_a_closure_takes_effect_and_the_epochs_go_on(stage):
    def shifted(rows):
        return rows + shift + 100 * shmfeed.epoch()

    shift, rows = 0, np.arange(4)
    if stage == "generator":
        opened = feed_of(shmfeed.generator(lambda: iter([shifted(rows)])))
    else:
        opened = feed_of(rows, 2, **{stage: shifted})
    with opened as feed:
        first, old = list(feed), pids(feed)
        shift = 10
        assert joined(feed) == [110, 111, 112, 113]
        assert joined(first) == [0, 1, 2, 3]
        assert not any(map(alive, old))


def test_one_changed_value_in_a_large_array_is_noticed():
    table = np.zeros(40 << 20, "u1")
    with feed_of(shmfeed.samples(Indexed(1, lambda i: table[12_345_678])), 1) as feed:
        assert joined(feed) == [0]
        table[12_345_678] = 9
        assert joined(feed) == [9]


def test_a_change_in_mid_pass_waits_for_the_next():
    data = Scaled()
    with feed_of(shmfeed.samples(data), 1) as feed:
        batches = iter(feed)
        got = [next(batches), next(batches)]
        data.scale = -1
        assert joined([*got, *batches]) == list(range(8))
        assert joined(feed) == data.expected()


def test_reading_an_object_with_a_cache_restarts_nothing():
    cache = {}
    data = Indexed(8, lambda i: cache.setdefault(i, i))
    with feed_of(shmfeed.samples(data), 4) as feed:
        server = feed.stats().pid
        for epoch in range(3):
            assert joined(feed) == list(range(8)) and data[epoch] == epoch
        assert feed.stats().pid == server


def test_an_array_that_is_the_source_is_copied_at_the_start():
    rows = np.arange(6)
    with feed_of(rows, 3) as feed:
        rows[:] = 0
        assert joined(feed) == joined(feed) == list(range(6))


def test_a_change_to_an_object_with_hooks_raises_once_they_have_run():
    class Hooked(Scaled):
        def on_epoch_end(self):
            self.values = self.values[::-1]

    data = Hooked()
    with feed_of(shmfeed.samples(data), 4) as feed:
        data.scale = 2
        assert joined(feed) == data.expected()
        data.scale = 3
        with pytest.raises(UsageError, match=r"Hooked\.scale has changed.*epoch hooks"):
            list(feed)
        data.scale = 2
        assert sorted(joined(feed)) == data.expected()


def test_a_change_to_a_generator_with_steps_raises_after_the_first_epoch():
    step = 1
    with feed_of(shmfeed.generator(lambda: (np.array([step * n]) for n in itertools.count()), steps=3)) as feed:
        assert joined(feed) == [0, 1, 2]
        step = 2
        with pytest.raises(UsageError, match=r"step.* has changed.*from epoch to epoch"):
            list(feed)


def test_a_change_raises_on_a_named_server():
    data = Scaled()
    with shmfeed.start(shmfeed.Pipeline(shmfeed.samples(data), 4, shuffle=False), name="changed") as feed:
        data.scale = 2
        with pytest.raises(UsageError, match=r"Scaled\.scale has changed.*other processes"):
            list(feed)


def test_a_change_for_a_second_feed_raises_in_the_first_and_a_copy_does_not():
    data = Scaled()
    with feed_of(shmfeed.samples(data), 4) as train:
        other = copy.copy(data)
        other.scale = 2
        assert joined(batches_of(shmfeed.samples(other), 4)) == other.expected()
        assert joined(train) == data.expected()
        data.scale = 2
        with feed_of(shmfeed.samples(data), 4) as validation:
            assert joined(validation) == other.expected()
            with pytest.raises(UsageError, match=r"Scaled\.scale was changed for another feed"):
                list(train)


@in_workers_and_here
def test_a_change_of_length_raises(workers):
    data = Scaled()
    with feed_of(shmfeed.samples(data), 4, workers=workers) as feed:
        assert len(list(feed)) == 2
        data.values = np.arange(12)
        with pytest.raises(shmfeed.ShmfeedError, match="length"):
            list(feed)


# ---- By the epoch


class Told:
    epoch = None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, self.epoch

    def set_epoch(self, epoch):
        self.epoch = epoch


@in_workers_and_here
def test_set_epoch_is_called_and_allows_ranks_and_selection(workers):
    pipeline = shmfeed.Pipeline(shmfeed.samples(Told())[::2], 3, shuffle=False)
    with shmfeed.start(pipeline, workers=workers, rank=1, world_size=2) as feed:
        for epoch in (0, 1, 5, 2):
            ((rows, epochs),) = feed.epoch(epoch)
            assert (rows.tolist(), epochs.tolist()) == ([6, 8, 10], [epoch] * 3)


def test_the_caller_may_set_the_epoch_of_the_pass_and_no_other():
    data = Told()
    with feed_of(shmfeed.samples(data), 6) as feed:
        server = feed.stats().pid
        for epoch in range(3):
            data.set_epoch(epoch)
            assert joined(feed, 1) == [epoch] * 12
        assert feed.stats().pid == server
        data.set_epoch(7)
        with pytest.raises(UsageError, match=r"Told\.epoch is not what set_epoch\(3\) makes it"):
            list(feed)


@pytest.mark.heavy
def test_an_epoch_in_a_shared_tensor_is_right_in_every_batch():
    source = """
        import torch, shmfeed

        class Staged(torch.utils.data.Dataset):
            def __init__(self): self.epoch = torch.tensor(0).share_memory_()
            def __len__(self): return 40
            def __getitem__(self, index): return self.epoch.item()
            def set_epoch(self, epoch): self.epoch.fill_(epoch)

        data = Staged()
        with shmfeed.start(shmfeed.Pipeline(shmfeed.samples(data), 2, shuffle=True), workers=2) as feed:
            for epoch in range(4):
                data.set_epoch(epoch)
                print(*{int(value) for batch in feed for value in batch}, data.epoch.item())
    """
    assert run(source).splitlines() == ["0 0", "1 1", "2 2", "3 3"]


@in_workers_and_here
@pytest.mark.parametrize("stage", ["samples", "batches", "generator", "endless", "order", "map_sample", "map_batch"])
def test_user_code_can_ask_for_the_epoch(stage, workers):
    def epoch(*_):
        return np.array([shmfeed.epoch()])

    source, batch_size, options = {
        "samples": (shmfeed.samples(Indexed(4, epoch)), 2, {}),
        "batches": (shmfeed.batches(Indexed(4, epoch)), None, {}),
        "generator": (shmfeed.generator(lambda: map(epoch, range(4))), None, {}),
        "endless": (shmfeed.generator(lambda: map(epoch, itertools.count()), steps=4), None, {}),
        "order": (np.arange(9), 2, {"order": lambda *_: epoch().repeat(4)}),
    }.get(stage, (np.arange(4), 1, {stage: epoch}))
    epochs = epochs_of(source, batch_size, epochs=3, workers=workers, **options)
    assert [np.ravel(batches).tolist() for batches in epochs] == [[number] * 4 for number in range(3)]
    assert shmfeed.epoch() == 0


@pytest.mark.parametrize(("shards", "batch_size"), [(range(2), None), (None, 3)])
def test_the_epoch_is_refused_where_a_generator_cannot_know_it(shards, batch_size):
    source = shmfeed.generator(lambda *_: (np.full(2, shmfeed.epoch()) for _ in range(99)), shards=shards, steps=4)
    with pytest.raises(shmfeed.ShmfeedError, match=r"Call shmfeed\.epoch\(\) in map_batch"):
        batches_of(source, batch_size)


# ---- By a read


class Reshuffling:
    """It reorders itself whenever the index `at` is read."""

    def __init__(self, at):
        self.at, self.order = at, np.arange(200)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.002)
        rows = self.order[2 * index : 2 * index + 2].copy()
        if index == self.at:
            np.random.shuffle(self.order)
        return rows


class Walking:
    """It ignores the index, and its first items look alike."""

    def __init__(self, alike):
        self.calls, self.alike = 0, alike

    def __len__(self):
        return 200

    def __getitem__(self, index):
        time.sleep(0.002)
        self.calls += 1
        return np.array([max(self.calls - self.alike, 0)])


@in_workers_and_here
@pytest.mark.parametrize(
    ("kind", "argument"), [(Reshuffling, 0), (Reshuffling, 37), (Reshuffling, 99), (Walking, 4), (Walking, 30)]
)
def test_an_object_whose_reads_change_its_later_answers_is_refused(kind, argument, workers):
    with pytest.raises(UsageError, match=f"{kind.__name__} walks a cursor of its own, or reorders itself"):
        epochs_of(shmfeed.batches(kind(argument)), epochs=5, workers=workers)


@in_workers_and_here
def test_a_cache_and_a_counter_are_not_refused_even_with_random_answers(workers):
    class Caching:
        def __init__(self):
            self.cache, self.reads = {}, 0

        def __len__(self):
            return 60

        def __getitem__(self, index):
            time.sleep(0.002)
            self.reads += 1
            return self.cache.setdefault(index, np.full(3, index)) + np.random.random()

    for batches in epochs_of(shmfeed.samples(Caching()), 4, epochs=3, workers=workers):
        assert np.concatenate(batches)[:, 0].astype(int).tolist() == list(range(60))


def test_what_an_object_sets_up_at_random_on_first_use_is_the_same_in_every_worker():
    class Lazy:
        order = None

        def __len__(self):
            return 100

        def __getitem__(self, index):
            time.sleep(0.001)
            if self.order is None:
                self.order = np.random.permutation(100)
            return self.order[index]

    runs = [batches_of(shmfeed.samples(Lazy()), 2, workers=workers, shuffle=True) for workers in (0, 1, 4)]
    assert sorted(joined(runs[0])) == list(range(100))
    assert as_bytes(runs[0]) == as_bytes(runs[1]) == as_bytes(runs[2])


class Switching(Indexed):
    def __init__(self):
        super().__init__(40, None)
        self.weak, self.strong = (lambda value: value * (1, 1)[0]), (lambda value: value * (2, 2)[0])
        self.transform, self.rows = self.weak, [(Path(str(row)), row) for row in range(1000)]
        self.config = argparse.Namespace(offset=0, best_loss=1.0)

    def __getitem__(self, index):
        return self.transform(self.rows[index][1]) + self.config.offset


@pytest.mark.parametrize(
    "change",
    [
        lambda data: setattr(data, "transform", data.strong),
        lambda data: setattr(data, "transform", lambda value: value * (3, 3)[0]),
        lambda data: data.rows.__setitem__(7, (Path("7"), -1)),
        lambda data: setattr(data.config, "offset", 5),
    ],
)
def test_small_and_indirect_changes_take_effect(change):
    data = Switching()
    with feed_of(shmfeed.samples(data), 8) as feed:
        before = joined(feed)
        change(data)
        assert before != joined(feed) == [data[index] for index in range(40)]


def test_a_field_of_the_configuration_that_the_loader_never_reads_may_change():
    class Hooked:
        config = argparse.Namespace(offset=1, best_loss=1.0)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index + self.config.offset

        def on_epoch_end(self):
            pass

    with feed_of(shmfeed.samples(Hooked()), 4) as feed:
        for _ in range(3):
            assert joined(feed) == [1, 2, 3, 4]
            Hooked.config.best_loss /= 2


@dataclasses.dataclass
class Config:
    offset: int = 1
    best_loss: float = 1.0


@pytest.mark.parametrize("workers", [0, 2])
def test_ordinary_holdings_are_neither_refused_nor_taken_for_changes(workers):
    import pandas
    import scipy.sparse

    class Ordinary:
        def __init__(self):
            self.config, self.matrix = Config(), scipy.sparse.csr_matrix(([1, 1], [1, 0], [0, 2]), (1, 2))
            self.matrix.sort_indices()
            self.names = pandas.DataFrame({"name": ["1", "2"]})["name"].values
            self.ragged = np.array([np.zeros(2), np.zeros(3)], object)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return int(self.names[index]) + len(self.ragged[index]) + self.matrix[0, index] + self.config.offset

        def on_epoch_end(self):
            pass

    data = Ordinary()
    with feed_of(shmfeed.samples(data), 2, workers=workers) as feed:
        for _ in range(3):
            assert joined(feed) == [5, 7]
            data.config.best_loss /= data.matrix.sum()


def test_a_frames_new_index_and_new_rows_of_arrays_take_effect():
    import pandas

    frame = pandas.DataFrame({"row": list(np.eye(4).T)})
    data = Indexed(4, lambda index: frame.loc[index, "row"])
    with feed_of(shmfeed.samples(data), 4) as feed:
        assert joined(feed) == np.eye(4).tolist()
        frame["row"] = list(2 * np.eye(4).T)
        assert joined(feed) == (2 * np.eye(4)).tolist()
        frame.index = [3, 2, 1, 0]
        assert joined(feed) == (2 * np.eye(4))[::-1].tolist()
