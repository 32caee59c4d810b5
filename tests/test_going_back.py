"""An epoch that is resumed, or read again, has the same rows or is refused."""

import os
import signal
import time

import numpy as np
import pytest
from support import alive, joined, numbered, until
from user_checks import Indexed, feed_of

import shmfeed


def saved_after(pipeline, steps):
    with shmfeed.start(pipeline, workers=1) as feed:
        for _ in zip(range(steps), feed, strict=False):
            pass
        return feed.state_dict()


def test_a_tail_too_short_for_the_new_ranks_is_refused_and_not_lost():
    pipeline = numbered(9, 2, shuffle=False)
    saved = saved_after(pipeline, 4)
    with shmfeed.start(pipeline, rank=0, world_size=2) as feed, pytest.raises(shmfeed.UsageError, match="Only 1 row"):
        feed.load_state_dict(saved)


@pytest.mark.parametrize(
    "make",
    [
        lambda step: numbered(8, 2, order=lambda epoch, rng: np.arange(8)[::step]),
        lambda step: shmfeed.Pipeline(shmfeed.files(["f1", "f2", "f3"][::step], lambda p: np.zeros(1)), shuffle=False),
        lambda step: shmfeed.Pipeline(shmfeed.generator(lambda n: [np.ones(n)], shards=[1, 2][::step]), shuffle=False),
        lambda step: shmfeed.Pipeline(shmfeed.rows(np.arange(9)).sliding([0, 2 + step, 4]), 2, shuffle=False),
        lambda step: shmfeed.Pipeline(shmfeed.rows(np.arange(9999))[[0, 2 + step, *range(9999)]], 2, shuffle=False),
    ],
)
def test_a_position_is_refused_under_any_other_order(make):
    saved = saved_after(make(1), 1)
    with shmfeed.start(make(1), workers=1) as same, shmfeed.start(make(-1), workers=1) as other:
        same.load_state_dict(saved)
        with pytest.raises(shmfeed.UsageError, match="another pipeline"):
            other.load_state_dict(saved)


def reshuffling(shuffle):
    class Reshuffling:
        def __init__(self):
            self.order = np.arange(40)

        def __len__(self):
            return 10

        def __getitem__(self, i):
            return self.order[4 * i : 4 * i + 4]

        def on_epoch_end(self):
            shuffle(self.order)

    return shmfeed.batches(Reshuffling())


def test_a_hook_with_randomness_of_its_own_never_gives_a_delivered_epoch_in_another_order():
    with feed_of(reshuffling(lambda order: np.random.default_rng().shuffle(order))) as feed:
        assert all(sorted(joined(feed)) == list(range(40)) for _ in range(7))
        with pytest.raises(shmfeed.UserCodeError, match="epoch 2 again"):
            list(feed.epoch(2))


def test_nor_does_such_an_order():
    with shmfeed.start(numbered(40, order=lambda epoch, rng: np.random.default_rng().permutation(40))) as feed:
        begun = next(feed.epoch(1)).tolist()
        assert joined(feed.epoch(1))[:8] == begun
        assert all(sorted(joined(feed.epoch(epoch))) == list(range(40)) for epoch in range(2, 12))
        with pytest.raises(shmfeed.UserCodeError, match="again for epoch 1"):
            list(feed.epoch(1))


def test_a_hooked_source_resumes_after_its_server_has_died():
    source = reshuffling(lambda order: np.random.shuffle(order))
    with feed_of(source) as feed:
        whole = [joined(feed) for _ in range(2)][1]
    with feed_of(source) as feed:
        list(feed)
        first = [batch.copy() for _, batch in zip(range(3), feed, strict=False)]
        os.kill(pid := feed.stats().pid, signal.SIGKILL)
        until(lambda: not alive(pid))
        saved = feed.state_dict()
    with feed_of(source) as feed:
        feed.load_state_dict(saved)
        assert joined([*first, *feed]) == whole


def test_ranks_that_take_exactly_their_steps_of_recut_batches_move_on():
    pipeline = shmfeed.Pipeline(shmfeed.batches(Indexed(9, lambda i: np.arange(3) + 3 * i)), 4, shuffle=True)
    with shmfeed.start(pipeline, rank=0, world_size=2) as feed:
        for epoch in range(3):
            taken = [batch for _, batch in zip(range(len(feed)), feed, strict=False)]
            assert joined(taken) == joined(feed.epoch(epoch))


def test_an_order_that_hangs_at_the_start_is_named():
    with pytest.raises(shmfeed.UserCodeError, match=r"order failed on epoch 0.*timeout of 0\.5 s"):
        shmfeed.start(numbered(8, order=lambda epoch, rng: time.sleep(600)), timeout=0.5)


def test_with_no_workers_the_first_epoch_is_not_made_again_in_another_order():
    class Unseeded:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return self.order[index : index + 1]

        def on_epoch_begin(self):
            self.order = np.random.default_rng().permutation(20)

    with shmfeed.start(shmfeed.Pipeline(shmfeed.batches(Unseeded()), shuffle=False), workers=0) as feed:
        list(feed), list(feed)
        with pytest.raises(shmfeed.UserCodeError, match="To reach epoch 0 again"):
            list(feed.epoch(0))
