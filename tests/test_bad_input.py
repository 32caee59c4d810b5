import os
import re
import threading

import h5py
import numpy as np
import pytest
from support import joined, numbered, servers

import shmfeed


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert servers() == []
    assert (
        os.listdir(os.environ["SHMFEED_RUNTIME_DIR"]) == []
        if os.path.isdir(os.environ["SHMFEED_RUNTIME_DIR"])
        else True
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 4}, "exactly one of shuffle and order"),
        ({"batch_size": 4, "shuffle": True, "order": max}, "exactly one"),
        ({"shuffle": True}, "needs a batch_size"),
        ({"batch_size": 0, "shuffle": True}, "at least 1"),
        ({"batch_size": 2.5, "shuffle": True}, "whole number"),
        ({"batch_size": 4, "shuffle": True, "map_batch": 3}, "must be a function"),
        ({"batch_size": 4, "shuffle": True, "on_error": "ignore"}, '"raise" or "skip"'),
    ],
)
def test_a_wrong_pipeline_is_refused(options, message):
    with pytest.raises(shmfeed.UsageError, match=message):
        shmfeed.Pipeline(np.arange(8), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "at least 0"),
        ({"workers": 0, "name": "alone"}, "no server"),
        ({"memory": "lots"}, "512MiB"),
        ({"memory": "1PiB"}, "more than this machine"),
        ({"timeout": -1}, "seconds"),
        ({"name": "../up"}, "plain word"),
        ({"rank": 2, "world_size": 2}, "out of range"),
        ({"rank": 0}, "two numbers"),
        ({"rank": 0, "world_size": 9}, "each needs at least one"),
    ],
)
def test_wrong_arguments_to_start_are_refused(options, message):
    with pytest.raises(shmfeed.ShmfeedError, match=message):
        shmfeed.start(numbered(8), **options)


def test_no_rows_and_unequal_lengths_are_refused():
    with pytest.raises(shmfeed.DataError, match="no rows"):
        numbered(0)
    with pytest.raises(shmfeed.DataError, match=r"has 3 rows, but .* has 4"):
        shmfeed.rows((np.ones(3), np.ones(4)))
    with pytest.raises(shmfeed.UsageError, match="drop_last leaves no batch"):
        shmfeed.start(numbered(3, drop_last=True))


def test_a_small_budget_is_refused_with_one_that_works():
    pipeline = numbered(40, map_batch=lambda rows: rows.repeat(300_000).reshape(8, -1))
    with pytest.raises(shmfeed.BudgetError, match=r"3 batches of 19.2 MB and 8 workers") as refusal:
        shmfeed.start(pipeline, workers=8, memory="64MiB")
    enough = re.search(r"at least (\w+)", str(refusal.value))[1]
    with shmfeed.start(pipeline, workers=8, memory=enough) as feed:
        assert sorted(joined(batch[:, -1] for batch in list(feed))) == list(range(40))


def test_a_map_may_use_what_cannot_be_pickled():
    tools = {"guard": threading.Lock()}

    def double(rows):
        with tools["guard"]:
            return 2 * rows

    with shmfeed.start(numbered(8, map_batch=double, shuffle=False)) as feed:
        assert joined(feed) == list(range(0, 16, 2))


@pytest.mark.parametrize("which", ["map_sample", "map_batch"])
def test_a_map_that_raises_does_so_at_its_step_with_its_file_and_row(tmp_path, which):
    for shard in range(2):
        np.save(tmp_path / f"part{shard}.npy", np.arange(500) + 500 * shard)

    def picky(rows):
        if np.any(rows == 700):
            raise KeyError("seven hundred")
        return rows

    pipeline = shmfeed.Pipeline(shmfeed.arrays(tmp_path / "part*.npy"), 4, shuffle=False, **{which: picky})
    with shmfeed.start(pipeline) as feed:
        got = []
        with pytest.raises(shmfeed.UserCodeError, match=r"(?s)row 200 of .*part1.npy.*in picky.*seven hundred"):
            got.extend(feed)
        assert joined(got) == list(range(700))
        assert joined(feed.epoch(0, start=176)) == list(range(704, 1000))


@pytest.mark.parametrize("rows", [(300, 8), (300, 8192)])
@pytest.mark.parametrize("harm", ["truncate", "rewrite", "replace", "delete"])
def test_a_file_that_changes_gives_its_old_rows_or_an_error(tmp_path, harm, rows):
    path, values = tmp_path / "rows.h5", np.arange(np.prod(rows)).reshape(rows)

    def write(target, data):
        with h5py.File(target, "w") as file:
            file["x"] = data

    write(path, values)
    pipeline = shmfeed.Pipeline(shmfeed.arrays(path), 10, shuffle=False, on_error="skip")
    with shmfeed.start(pipeline) as feed:
        list(feed)
        if harm == "replace":
            write(tmp_path / "new", -values)
        {
            "truncate": lambda: os.truncate(path, 4096),
            "rewrite": lambda: write(path, -values),
            "replace": lambda: os.replace(tmp_path / "new", path),
            "delete": path.unlink,
        }[harm]()
        try:
            for _ in range(4):
                np.testing.assert_array_equal(np.concatenate(list(feed)), values)
        except shmfeed.DataError as error:
            assert "rows.h5" in str(error)
        else:
            assert harm in ("replace", "delete")


def test_a_closed_feed_and_a_forked_one_say_so():
    with shmfeed.start(numbered(80)) as feed:
        if (child := os.fork()) == 0:
            try:
                next(iter(feed))
            except shmfeed.UsageError as error:
                feed.close()
                os._exit(0 if "after a fork" in str(error) else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert sorted(joined(feed)) == list(range(80))
    with pytest.raises(shmfeed.UsageError, match="closed"):
        list(feed)


def test_control_characters_stay_text(tmp_path):
    with pytest.raises(shmfeed.DataError) as refusal:
        shmfeed.arrays(tmp_path / "a\x1b]0;title\x07.h5")
    assert "\x1b" not in str(refusal.value) and r"\x1b" in str(refusal.value)
