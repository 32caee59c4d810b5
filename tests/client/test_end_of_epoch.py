"""A position or a start past the end of its epoch is refused on every route, and one at the end is not."""

import numpy as np
import pytest
from stored_pipelines import PIPELINES, rows_of
from support import numbered

import shmfeed

ROUTES = [
    *("shuffled rows", "drop_last", "listed order", "narrow window", "whole batches", "batches cut anew"),
    *("files cut anew", "epoch hooks", "generator", "generator cut anew", "endless shards"),
]


@pytest.mark.parametrize("name", ROUTES)
def test_the_end_loads_and_what_lies_past_it_does_not(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with shmfeed.start(PIPELINES[name](), workers=1) as feed:
        first, second = rows_of(feed.epoch(0)), rows_of(feed.epoch(1))
        start = feed.state_dict()
        # Where whole batches pass through, a position counts batches.
        size = start["pipeline"]["batch_size"]
        end, whole_batches = (sum(map(len, first)), len(first) * size) if size else (len(first), len(first))
        for position in (whole_batches + (size or 1), 10**15):
            with pytest.raises(shmfeed.UsageError, match="past the end"):
                feed.load_state_dict(start | {"position": position})
        for step in (len(first) + 1, 10**9):
            with pytest.raises(shmfeed.UsageError, match="past the end"):
                feed.epoch(0, step)
        assert feed.state_dict() == start and list(feed.epoch(0, len(first))) == []
        assert rows_of(feed.epoch(0, len(first) - 1)) == first[-1:]
        for position in (end, whole_batches):
            feed.load_state_dict(start | {"position": position})
            assert (rows_of(feed) or rows_of(feed)) == second


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(("rows", "position"), [(96, 97), (96, 104), (99, 100), (99, 105)])
def test_one_row_past_the_end_is_refused(world_size, rows, position):
    feed = shmfeed.start(numbered(rows), workers=1, rank=0, world_size=world_size)
    with feed, pytest.raises(shmfeed.UsageError, match="past the end"):
        feed.load_state_dict(feed.state_dict() | {"position": position})


def test_a_generator_that_has_shrunk_refuses_its_old_position():
    def start(batches):
        return shmfeed.start(shmfeed.Pipeline(shmfeed.generator(lambda: iter(np.eye(batches))), shuffle=False))

    with start(9) as before, start(4) as after:
        list(zip(range(6), before, strict=False))
        with pytest.raises(shmfeed.UsageError, match="shrunk"):
            after.load_state_dict(before.state_dict())
