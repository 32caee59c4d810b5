"""Generators make each item once, stay in their workers, and are closed when nobody reads them."""

import itertools
import os
import signal
import time
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image
from support import until
from user_checks import batches_of, epochs_of, feed_of, joined, log_call, logged_calls

import shmfeed


def test_shards_of_image_sized_batches_make_each_item_once(tmp_path):
    def generate(shard):
        # Nothing can seed this, so a replay would be an error too.
        unseeded = np.random.default_rng()
        for item in range(3):
            if not shmfeed.epoch():
                log_call(tmp_path / "made", shard, item)
            yield np.zeros((64, 224, 224, 3), "u1"), np.full(64, shard + 32 * item + unseeded.random() / 2)

    with feed_of(shmfeed.generator(generate, shards=range(32)), workers=None) as feed:
        assert [int(labels[0]) for _, labels in feed] == list(range(96))
        assert feed.stats().workers_replaced == 0
    made = Counter(logged_calls(tmp_path / "made"))
    # The very first is also made at the start, to learn its size.
    del made[0, 0]
    assert len(made) == 95 and set(made.values()) == {1}


@pytest.mark.parametrize("batch_size", [None, 3])
def test_an_endless_generator_goes_through_epochs_without_a_replay(tmp_path, batch_size):
    def generate(shard):
        for item in itertools.count():
            log_call(tmp_path / "made", shard, item)
            yield np.full(2, 3 * item + shard)

    with feed_of(shmfeed.generator(generate, shards=range(3), steps=7), batch_size) as feed:
        rows = [row for _ in range(6) for row in joined(feed)]
    assert rows == [row // 2 for row in range(len(rows))]
    assert {count for (_, item), count in Counter(logged_calls(tmp_path / "made")).items() if item > 2} == {1}


def test_a_replay_after_a_death_may_take_longer_than_the_timeout():
    def generate():
        for item in itertools.count():
            time.sleep(0.01)
            yield np.full(1 << 18, item, "i4")

    with feed_of(shmfeed.generator(generate, steps=130), workers=1, timeout=0.6, memory="80MiB") as feed:
        batches = (batch[0] for batch in feed)
        got = list(itertools.islice(batches, 90))
        os.kill(feed.stats().worker_pids[0], signal.SIGKILL)
        assert [*got, *batches] == list(range(130))
        assert feed.stats().workers_replaced == 1


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 1, "name": "abandoned"}, {"workers": 0}], ids=str)
def test_the_generators_of_abandoned_passes_are_closed(tmp_path, options):
    def generate():
        log_call(tmp_path / "open", shmfeed.epoch(), 1)
        epoch = shmfeed.epoch()
        try:
            yield from itertools.repeat(np.zeros(1000), 10**6)
        finally:
            log_call(tmp_path / "open", epoch, -1)

    def still_open():
        return sum(change for epoch, change in logged_calls(tmp_path / "open") if epoch)

    with shmfeed.start(shmfeed.Pipeline(shmfeed.generator(generate), shuffle=False), **options) as feed:
        for _ in range(12):
            assert len(list(itertools.islice(feed, 4))) == 4
        assert {epoch for epoch, _ in logged_calls(tmp_path / "open")} >= set(range(12))
        # A named server keeps the latest few, which another client may want.
        until(lambda: still_open() <= (3 if "name" in options else 2))
    assert options["workers"] or still_open() == 0


@pytest.mark.parametrize("steps", [None, 12])
def test_a_shard_stays_in_one_worker_across_epochs(steps):
    def generate(shard):
        for _ in itertools.count() if steps else range(2):
            time.sleep(0.002 * np.random.random())
            yield np.array([[shard, os.getpid()]])

    homes = defaultdict(set)
    for batches in epochs_of(shmfeed.generator(generate, shards=range(6), steps=steps), epochs=5, workers=3):
        for shard, pid in joined(batches):
            homes[shard].add(pid)
    assert [len(workers) for workers in homes.values()] == [1] * 6
    assert len(set.union(*homes.values())) == 3


def test_sleeping_shards_of_large_batches_keep_many_workers_busy_at_once(tmp_path):
    def generate(shard):
        while True:
            log_call(tmp_path / "asleep", 1)
            time.sleep(0.1)
            log_call(tmp_path / "asleep", -1)
            yield np.full((4, 80_000), shard, "f4")

    with feed_of(shmfeed.generator(generate, shards=range(64), steps=192), workers=32) as feed:
        assert len({batch[0, 0] for batch in feed}) >= 32
    # The first calls would overlap even if each later one had to wait its turn.
    assert np.cumsum(logged_calls(tmp_path / "asleep"))[128:].max() > 16


def test_a_generator_that_hangs_on_one_item_is_named():
    def generate():
        yield from np.zeros((3, 2))
        time.sleep(99)

    with pytest.raises(shmfeed.UserCodeError, match=r"(?s)item 3 of generate.*timeout"):
        batches_of(shmfeed.generator(generate), timeout=0.4)


class IterableDataset:
    """It stands in for torch's class and that of datasets, which are known by this name."""

    def __init__(self, item):
        self.item = item

    def __iter__(self):
        yield from [self.item] * 3


class Listed(IterableDataset):
    def __iter__(self):
        return iter([self.item] * 3)


def passing_on(dataset):
    yield from dataset


PAIR = np.arange(4), np.arange(4)


@pytest.mark.parametrize(
    ("make", "iterate", "why"),
    [
        (lambda: IterableDataset(PAIR), iter, "only one axis"),
        (lambda: Listed(PAIR), iter, "only one axis"),
        (lambda: IterableDataset(np.zeros((3, 9, 9))), passing_on, "one image"),
        (lambda: [{"input_ids": [1, 2, 3], "attention_mask": [1, 1, 1]}] * 3, iter, "input_ids"),
        (lambda: [Image.new("RGB", (4, 4))] * 3, iter, "PIL image"),
    ],
)
def test_single_samples_are_refused_and_not_cut_up(make, iterate, why, caplog):
    data = make()
    with pytest.raises(shmfeed.UserCodeError, match=f"{why}.*shmfeed.samples.*batched=True"):
        batches_of(shmfeed.generator(lambda: iterate(data)), 2, workers=0)
    assert len(batches_of(shmfeed.generator(lambda: iterate(data), batched=True), 2, workers=0)) >= 5
    assert not caplog.records


@pytest.mark.parametrize(
    ("item", "batch_size", "warnings"),
    [(PAIR, 2, 1), (np.zeros((9, 9, 3)), 2, 1), (PAIR, None, 0), (np.zeros(1), 2, 0), ((np.eye(4), PAIR[0]), 2, 0)],
)
def test_items_that_may_be_single_samples_are_cut_with_one_warning(item, batch_size, warnings, caplog):
    with feed_of(shmfeed.generator(lambda: iter([item] * 4)), batch_size, workers=2 * warnings) as feed:
        assert len(list(feed)) == len(list(feed)) > 1
        assert feed.stats().skipped == 0
    assert ["batched=True" in record.message for record in caplog.records] == [True] * warnings
