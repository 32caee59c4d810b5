import gc
import os
import threading

import h5py
import numpy as np
import pytest
from support import as_bytes, joined, numbered, run

import shmfeed


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "train.h5"
    with h5py.File(path, "w") as file:
        file["set/images"] = np.random.default_rng(0).integers(0, 256, (203, 64, 64, 3), "uint8")
        file["labels"] = np.arange(203)
    return path


def test_public_names():
    assert {name for name in shmfeed.__all__ if getattr(shmfeed, name)} == {
        *("arrays", "images", "table", "files", "batches", "samples", "generator", "rows"),
        *("Pipeline", "rng", "epoch", "start", "from_dataloader", "connect", "Feed"),
        *("ShmfeedError", "UsageError", "DataError", "UserCodeError", "BudgetError", "ServerError"),
    }


def test_every_row_comes_once_in_a_new_order_each_epoch(train):
    before, images = train.read_bytes(), h5py.File(train)["set/images"][:]
    source = shmfeed.arrays(train, {"x": "set/images", "y": "labels"})
    with shmfeed.start(shmfeed.Pipeline(source, 10, shuffle=True)) as feed:
        epochs = [list(feed), list(feed)]
        assert len(feed) == 21 and feed.stats().batches_served == 42
    for batches in epochs:
        assert [len(batch["y"]) for batch in batches] == [10] * 20 + [3]
        assert sorted(joined(batch["y"] for batch in batches)) == list(range(203))
        assert all(np.array_equal(batch["x"], images[batch["y"]]) for batch in batches)
        assert all(field.ctypes.data % 64 == 0 for batch in batches for field in batch.values())
    assert as_bytes(epochs[0]) != as_bytes(epochs[1])
    assert train.read_bytes() == before


def test_drop_last_and_seed():
    with shmfeed.start(numbered(30, drop_last=True, seed=1)) as one, shmfeed.start(numbered(30)) as other:
        assert [len(batch) for batch in one] == [8] * len(one) == [8] * 3
        assert joined(one.epoch(0)) not in (joined(other.epoch(0))[:24], joined(other.epoch(1))[:24])


def test_the_stream_is_the_same_at_any_worker_count_and_budget(train):
    pipeline = shmfeed.Pipeline(
        shmfeed.arrays(train, ("set/images", "labels")),
        16,
        shuffle=True,
        map_sample=lambda x, y: (x, y, shmfeed.rng().random()),
        map_batch=lambda x, y, noise: (x + np.random.rand(len(x), 1, 1, 1), y, noise),
    )
    streams = []
    for workers, memory in ((1, "57MiB"), (3, "512MiB"), (16, "128MiB"), (16, "1GiB")):
        with shmfeed.start(pipeline, workers=workers, memory=memory) as feed:
            batches = [*feed, *feed]
        streams.append(as_bytes(batches))
    assert streams[0] == streams[1] == streams[2] == streams[3]
    assert len(set(joined(noise for _, _, noise in batches))) == 2 * 203


@pytest.mark.parametrize("name", [None, "own"])
def test_held_batches_are_the_receivers_own(name):
    pipeline = numbered(800, map_batch=lambda rows: rows.repeat(16384).reshape(8, -1))
    with shmfeed.start(pipeline, workers=2, memory="62MiB", name=name) as feed:
        held = list(feed.epoch(0))
        assert sum(batch.nbytes for batch in held) > 10 * feed.stats().arena_bytes
        corner = next(feed.epoch(0))[3:, -5:]
        for batch in feed.epoch(0):
            batch[:] = -1
        again = [batch[:, 0].copy() for batch in feed.epoch(0)]
    gc.collect()
    assert sorted(joined(again)) == list(range(800))
    assert all((batch == rows[:, None]).all() for batch, rows in zip(held, again, strict=True))
    assert (corner == again[0][3:, None]).all()


def test_a_plain_loop_gets_views_and_not_copies(train):
    with shmfeed.start(shmfeed.Pipeline(shmfeed.arrays(train, "set/images"), 32, shuffle=True)) as feed:
        with open("/proc/self/maps") as maps:
            arenas = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "shmfeed-arena" in line]
        assert all(any(low <= x.ctypes.data < high for low, high in arenas) for _ in range(3) for x in feed)


def test_each_pass_is_an_epoch_but_a_lone_peek_is_not():
    with shmfeed.start(numbered(30)) as feed:
        epochs = [[batch.tolist() for batch in feed.epoch(epoch)] for epoch in range(6)]

        def take(count):
            return [batch.tolist() for _, batch in zip(range(count), feed, strict=False)]

        iter(feed)
        assert take(1) == epochs[0][:1]
        assert take(9) == epochs[0]
        assert take(2) == epochs[1][:2]
        assert take(1) == take(1) == epochs[2][:1]
        assert take(4) == epochs[3]
        assert joined(feed.epoch(5, start=3)) == epochs[5][3]
        assert list(feed.epoch(5, start=4)) == []
        assert take(9) == epochs[4]


def test_a_peek_at_an_epoch_of_one_batch_moves_nothing():
    with shmfeed.start(numbered(8)) as feed:
        peeked = next(iter(feed)).tolist()
        assert [joined(feed), joined(feed)] == [peeked, joined(feed.epoch(1))]


def test_iterators_and_threads_do_not_disturb_each_other():
    pipeline = numbered(160, map_batch=lambda rows: rows.repeat(16384).reshape(8, -1))
    with shmfeed.start(pipeline, workers=2, memory="58MiB") as feed:
        expected = [joined(batch[:, 0] for batch in feed.epoch(epoch)) for epoch in range(5)]
        together = list(zip(*(feed.epoch(epoch) for epoch in range(5)), strict=True))
        assert [joined(step[epoch][:, -1] for step in together) for epoch in range(5)] == expected
        got = {}

        def read(epoch):
            got[epoch] = joined(batch[:, 0].copy() for batch in feed.epoch(epoch))

        threads = [threading.Thread(target=read, args=(epoch,)) for epoch in range(5)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert got == dict(enumerate(expected))


def test_every_kind_of_array_arrives_as_it_left():
    record = np.zeros(5, [("a", "<i2"), ("b", "<f4", (2,))])
    record["a"] = range(5)
    source = record, np.arange(5).astype("M8[s]"), np.ones((5, 0)), np.arange(5) > 2, np.arange(5, dtype=">f2")
    with shmfeed.start(shmfeed.Pipeline(source, 5, shuffle=False)) as feed:
        (batch,) = feed
    for got, sent in zip(batch, source, strict=True):
        np.testing.assert_array_equal(got, sent)
        assert got.dtype == sent.dtype.newbyteorder("=")


def test_a_script_needs_no_main_guard_and_a_notebook_works(tmp_path):
    code = "import numpy as np, shmfeed\nk = 3\n"
    code += "print(list(shmfeed.start(shmfeed.Pipeline(np.arange(2), 2, shuffle=False, map_batch=lambda x: x + k))))"
    (tmp_path / "train.py").write_text(code)
    assert run("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", tmp_path / "train.py") == (
        "[array([3, 4])]\n"
    )
    shell = "import sys, IPython; IPython.InteractiveShell.instance().run_cell(sys.argv[1]).raise_error()"
    assert "[array([3, 4])]" in run(shell, code, env=os.environ | {"IPYTHONDIR": str(tmp_path)})


def test_a_client_that_only_connects_loads_no_reader():
    with shmfeed.start(numbered(8), name="thin"):
        loaded = run("import sys, shmfeed; list(shmfeed.connect('thin')); print(*sys.modules)").split()
    assert not {"h5py", "cloudpickle", "shmfeed.sources", "shmfeed.pipeline", "keras", "torch"} & set(loaded)
