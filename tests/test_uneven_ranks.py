"""A generator of unknown length gives every rank as many steps, and every row to one of them."""

import os
import re
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest
from support import joined

import shmfeed


def batches_of_rows(*lengths):
    return shmfeed.generator(lambda: iter(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])))


def on_each_rank(pipeline, world_size, read=list, **options):
    results = []
    for rank in range(world_size):
        with shmfeed.start(pipeline, rank=rank, world_size=world_size, **{"workers": 0} | options) as feed:
            results.append(read(feed))
    return results


def in_step_order(ranks):
    return [batch for step in zip(*ranks, strict=True) for batch in step]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_epochs_of_every_length_reach_the_ranks_of_a_named_server_whole(batch_size):
    def generate(shard):
        for item in range(shard + shmfeed.epoch() * (shard == 1)):
            yield 1000 * shard + 5 * item + np.arange(5)

    pipeline = shmfeed.Pipeline(shmfeed.generator(generate, shards=[1, 2, 4]), batch_size, shuffle=False)
    with ExitStack() as stack:
        whole = stack.enter_context(shmfeed.start(pipeline, name=(name := f"uneven-{os.getpid()}"), workers=2))
        feeds = [stack.enter_context(shmfeed.connect(name, rank=rank, world_size=3)) for rank in range(3)]
        for _ in range(12):
            batches = in_step_order(feeds)
            assert joined(batches) == joined(whole) and all(map(len, batches))


def test_the_last_batches_are_cut_in_proportion_and_each_piece_has_its_own_seeds():
    def with_draws(rows):
        return rows, np.full(len(rows), np.random.random())

    pipeline = shmfeed.Pipeline(batches_of_rows(7, 0, 2), shuffle=False, map_batch=with_draws)
    pieces = in_step_order(on_each_rank(pipeline, 4))
    assert [rows.tolist() for rows, _ in pieces] == [[0, 1, 2], [3, 4], [5, 6], [7, 8]]
    assert len({draws[0] for _, draws in pieces}) == 4


@pytest.mark.parametrize("last", [np.zeros(2), np.float64(1)], ids=["too few rows", "a scalar"])
def test_a_tail_that_cannot_be_cut_fails_on_every_rank_at_one_step_and_the_remedy_works(last):
    def steps_before_the_error(feed):
        taken = []
        with pytest.raises(shmfeed.UsageError, match="Set drop_last=True"):
            taken.extend(iter(feed))
        return len(taken)

    source = shmfeed.generator(lambda: iter([*np.zeros((6, 4)), last]))
    assert on_each_rank(shmfeed.Pipeline(source, shuffle=False), 3, steps_before_the_error) == [2, 2, 2]
    assert [len(got) for got in on_each_rank(shmfeed.Pipeline(source, shuffle=False, drop_last=True), 3)] == [2, 2, 2]


def test_a_failure_of_the_generator_reaches_every_rank_at_one_step():
    def generate():
        yield from np.zeros((7, 2, 2))
        raise ValueError("bad shard")

    def steps_before_the_error(feed):
        taken = []
        with pytest.raises(shmfeed.UserCodeError, match="bad shard"):
            taken.extend(iter(feed))
        return len(taken)

    pipeline = shmfeed.Pipeline(shmfeed.generator(generate), shuffle=False)
    assert on_each_rank(pipeline, 3, steps_before_the_error, workers=1) == [2, 2, 2]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_position_from_any_step_goes_on_under_another_world_size(batch_size, drop_last):
    pipeline = shmfeed.Pipeline(batches_of_rows(*[4] * 7), batch_size, shuffle=False, drop_last=drop_last)
    for steps in range(1, len(on_each_rank(pipeline, 2)[0]) + 1):
        stopped = on_each_rank(pipeline, 2, lambda feed, steps=steps: (list(islice(feed, steps)), feed.state_dict()))
        (first, saved), (second, also_saved) = stopped
        assert saved == also_saved

        def resumed(feed, saved=saved):
            feed.load_state_dict(saved)
            return list(feed)

        before, after = (
            joined(in_step_order([first, second])),
            joined(in_step_order(on_each_rank(pipeline, 3, resumed))),
        )
        # With nothing left for three ranks, the next epoch begins.
        rows = after if after[0] == 0 else before + after
        assert rows == list(range(len(rows) if drop_last else 28))
        assert drop_last or (after[0] == 0) == (len(before) == 28)


def test_a_last_row_that_one_rank_has_left_is_never_passed_over_by_two():
    pipeline = shmfeed.Pipeline(batches_of_rows(9), 2, shuffle=False)
    (saved,) = on_each_rank(pipeline, 1, lambda feed: list(islice(feed, 4)) and feed.state_dict())
    with shmfeed.start(pipeline, workers=0, rank=0, world_size=2) as feed:
        feed.load_state_dict(saved)
        with pytest.raises(shmfeed.UsageError, match="Only 1 rows remain"):
            next(iter(feed))


def test_a_round_that_the_budget_cannot_hold_is_refused_with_a_figure_that_works():
    source = shmfeed.generator(lambda: (np.zeros((4, 1 << 18), "u1") for _ in range(100)))

    def steps(memory):
        pipeline = shmfeed.Pipeline(source, shuffle=False)
        with shmfeed.start(pipeline, workers=1, rank=1, world_size=64, memory=memory) as feed:
            return sum(1 for _ in feed)

    with pytest.raises(shmfeed.BudgetError) as caught:
        steps("90MiB")
    assert steps(re.search(r"Give memory=(\w+)", str(caught.value))[1]) == 2
