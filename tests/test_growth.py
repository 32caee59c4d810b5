"""Slow storage: `workers=None` grows while tasks sleep, and `timeout` is for one call of the user's code."""

import collections
import os
import time

import numpy as np
import pytest
from user_checks import Indexed, feed_of, joined

import shmfeed
from shmfeed.linux import cgroups


def after_a_sleep(value):
    time.sleep(0.01)
    return value


def sleeping(kind, rows):
    """A source, a batch size and options, with a sleep for each of the rows 0, 1, 2 and so on."""

    def generate(shard):
        return (after_a_sleep(np.array([row])) for row in range(shard, rows, 32))

    return {
        "samples": (shmfeed.samples(Indexed(rows, after_a_sleep)), 8, {}),
        "batches": (shmfeed.batches(Indexed(rows, lambda row: after_a_sleep(np.array([row])))), None, {}),
        "recut": (shmfeed.batches(Indexed(rows, lambda row: after_a_sleep(np.array([row])))), 8, {}),
        "generator": (shmfeed.generator(generate, shards=range(32)), None, {}),
        "map_sample": (np.arange(rows), 8, {"map_sample": after_a_sleep}),
    }[kind]


@pytest.mark.parametrize("kind", ["samples", "batches", "recut", "generator", "map_sample"])
def test_the_default_workers_grow_while_tasks_sleep(kind):
    source, batch_size, options = sleeping(kind, 640)
    with feed_of(source, batch_size, workers=None, **options) as feed:
        assert joined(feed) == joined(feed) == list(range(640))
        assert 12 <= len(feed.stats().worker_pids) <= max(32, 2 * cgroups.usable_cores())


def test_workers_that_compute_do_not_outnumber_the_cores():
    with feed_of(shmfeed.samples(Indexed(400, lambda i: sum(range(50_000)))), 4, workers=None) as feed:
        assert len(list(feed)) == 100
        assert len(feed.stats().worker_pids) <= cgroups.usable_cores()


def test_a_given_number_of_workers_stays():
    with feed_of(shmfeed.samples(Indexed(120, lambda i: after_a_sleep(os.getpid()))), 4, workers=3) as feed:
        assert set(joined(feed)) == set(feed.stats().worker_pids)
        assert len(feed.stats().worker_pids) == 3


def test_workers_grow_only_as_far_as_the_budget_pays():
    with feed_of(shmfeed.samples(Indexed(300, after_a_sleep)), 4, workers=None, memory="90MiB") as feed:
        assert joined(feed) == list(range(300))
        workers = len(feed.stats().worker_pids)
    assert 2 < workers < 32
    # A budget refuses a given number of workers that it cannot hold.
    with feed_of(shmfeed.samples(Indexed(8, int)), 4, workers=workers, memory="90MiB") as feed:
        assert len(list(feed)) == 2


@pytest.mark.parametrize("stage", ["samples", "map_sample"])
def test_a_batch_may_take_longer_than_the_timeout_and_lose_no_sample(stage):
    def slowing(row):
        time.sleep(0.03 * (row >= 32))
        return row

    source = shmfeed.samples(Indexed(64, slowing)) if stage == "samples" else np.arange(64)
    options = {"map_sample": slowing} if stage == "map_sample" else {}
    with feed_of(source, 32, workers=1, timeout=0.5, on_error="skip", **options) as feed:
        assert joined(feed) == list(range(64))
        assert (feed.stats().skipped, feed.stats().workers_replaced) == (0, 0)


def test_workers_that_never_sleep_are_not_all_kept_busy():
    def busy(rows):
        deadline = time.process_time() + 0.005
        while time.process_time() < deadline:
            pass
        return np.array([os.getpid()])

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with shmfeed.start(shmfeed.Pipeline(np.arange(200), 1, shuffle=False, map_batch=busy), workers=8) as feed:
            makers = collections.Counter(batch.item() for batch in feed)
    finally:
        os.sched_setaffinity(0, cores)
    assert sum(count for _, count in makers.most_common(3)) > 150
