"""Looking and debugging in the caller's own process: `workers=0`, `pipeline.batch` and `pipeline.indices`."""

import os
import random
import sys
import traceback

import numpy as np
import psutil
import pytest
from support import as_bytes, numbered, run
from user_checks import Indexed, epochs_of, feed_of, joined

import shmfeed


def noisy(rows):
    return rows + random.random() + np.random.random() + shmfeed.rng().random()


class Turning:
    def __init__(self):
        self.order, self.values, self.history = list(range(12)), np.zeros(12), {}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.order[index] + self.values[index]

    def on_epoch_end(self):
        random.shuffle(self.order)
        self.values += 100
        self.history[len(self.history)] = self.last = self.order[0]


def test_no_other_process_runs_and_a_sample_is_made_only_when_asked_for(capsys):
    before = set(psutil.Process().children())
    with feed_of(shmfeed.samples(Indexed(40, lambda i: print(i) or os.getpid())), 4, workers=0) as feed:
        capsys.readouterr()
        batches = iter(feed)
        assert joined([next(batches), next(batches)]) == [os.getpid()] * 8
        assert capsys.readouterr().out.split() == list("01234567")
        stats = feed.stats()
        assert (stats.pid, stats.worker_pids, stats.batches_served) == (os.getpid(), [], 2)
        assert set(psutil.Process().children()) <= before
    with pytest.raises(shmfeed.UsageError, match="closed"):
        list(feed)


def test_the_caller_can_fork_beside_many_feeds_that_are_open_or_closed():
    source = """
        import os, numpy as np, shmfeed

        def fork():
            print(os.waitpid(os.fork() or os._exit(0), 0)[1], flush=True)

        feeds = [shmfeed.start(shmfeed.Pipeline(np.arange(8), 4, shuffle=True), workers=0) for _ in range(12)]
        fork()
        for feed in feeds:
            feed.close()
        fork()
    """
    assert run(source) == "0\n0\n"


@pytest.mark.parametrize(("saving", "loading"), [(0, 2), (2, 0)])
def test_a_position_carries_over_between_workers_and_none(saving, loading):
    pipeline = numbered(50, map_sample=noisy)
    with shmfeed.start(pipeline, workers=saving) as feed:
        list(feed)
        batches = iter(feed)
        next(batches), next(batches)
        state, rest = feed.state_dict(), list(batches)
    with shmfeed.start(pipeline, workers=loading) as feed:
        feed.load_state_dict(state)
        assert len(rest) == 5 and as_bytes(feed) == as_bytes(rest)


@pytest.mark.parametrize("through", ["feed", "batch"])
def test_a_breakpoint_stops_at_the_samples_that_were_asked_for(through, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_locals["index"]))

    def load(index):
        breakpoint()
        return index

    pipeline = shmfeed.Pipeline(shmfeed.samples(Indexed(40, load)), 2, shuffle=True)
    if through == "batch":
        batch = pipeline.batch(1, 7)
    else:
        with shmfeed.start(pipeline, workers=0) as feed:
            batch = next(feed.epoch(1, 7))
    assert stops == batch.tolist() == pipeline.indices(1, 7).tolist()


def test_pdb_shows_a_samples_variables_and_quitting_it_is_never_a_skipped_sample():
    source = """
        import bdb, io, pdb, sys, numpy as np, shmfeed

        def double(row):
            if row == 17:
                breakpoint()
            return 2 * row

        sys.stdin = io.StringIO("p f'row is {row}'\\nquit\\ny\\n")
        try:
            shmfeed.Pipeline(np.arange(40), 4, shuffle=False, map_sample=double, on_error="skip").batch(0, 4)
        except (bdb.BdbQuit, SystemExit):
            print("left")
    """
    printed = run(source, env=os.environ | {"PYTHONBREAKPOINT": "pdb.set_trace"})
    assert "row is 17" in printed and printed.endswith("left\n")


@pytest.mark.parametrize("stage", ["samples", "generator", "map_sample", "map_batch"])
def test_an_errors_cause_is_the_users_own_exception(stage):
    def picky(rows):
        if np.any(rows == 5):
            raise KeyError("five")
        return rows

    source, options = {
        "samples": (shmfeed.samples(Indexed(8, picky)), {}),
        "generator": (shmfeed.generator(lambda: map(picky, np.arange(8)[:, None])), {}),
    }.get(stage, (np.arange(8), {stage: picky}))
    pipeline, got = shmfeed.Pipeline(source, 2, shuffle=False, **options), []
    with shmfeed.start(pipeline, workers=0) as feed, pytest.raises(shmfeed.UserCodeError) as in_feed:
        got.extend(feed)
    with pytest.raises(shmfeed.UserCodeError) as in_batch:
        pipeline.batch(0, 2)
    assert joined(got) == [0, 1, 2, 3]
    for cause in (in_feed.value.__cause__, in_batch.value.__cause__):
        assert repr(cause) == "KeyError('five')"
        assert traceback.extract_tb(cause.__traceback__)[-1].name == "picky"


def test_ctrl_c_in_a_sample_reaches_the_caller_and_the_feed_goes_on(monkeypatch):
    def load(index):
        if index == 5 and os.environ.get("INTERRUPTED"):
            raise KeyboardInterrupt
        return index

    with feed_of(shmfeed.samples(Indexed(8, load)), 2, workers=0, on_error="skip") as feed:
        monkeypatch.setenv("INTERRUPTED", "1")
        with pytest.raises(KeyboardInterrupt):
            list(feed)
        monkeypatch.delenv("INTERRUPTED")
        assert joined(feed) == list(range(8))


def test_the_callers_random_numbers_are_as_they_would_be_without_a_feed():
    def draws(between):
        random.seed(1)
        np.random.seed(1)
        held = np.random.default_rng(1)
        source = shmfeed.samples(Turning())
        pipeline = shmfeed.Pipeline(source, 4, shuffle=False, map_sample=lambda row: noisy(row) + held.random())
        return [(random.random(), np.random.randn(), held.random()) for _ in between(pipeline)]

    def looking(pipeline):
        yield pipeline.batch(2, 1)
        yield pipeline.indices(2, 1)
        with shmfeed.start(pipeline, workers=0) as feed:
            yield from feed
            yield from feed
        yield None

    assert draws(looking) == draws(lambda pipeline: range(9))


def test_what_hooks_did_is_undone_on_close_and_the_callers_own_changes_stay():
    data = Turning()
    order, expected = data.order, epochs_of(shmfeed.samples(data), 4, epochs=3)
    with feed_of(shmfeed.samples(data), 4, workers=0) as feed:
        assert [as_bytes(feed) for _ in range(3)] == list(map(as_bytes, expected))
        data.note = "mine"
    assert as_bytes([shmfeed.Pipeline(shmfeed.samples(data), 4, shuffle=False).batch(2, 1)]) == as_bytes(
        expected[2][1:2]
    )
    assert data.order is order and order == list(range(12)) and not data.values.any() and data.history == {}
    assert data.note == "mine" and not hasattr(data, "last")


def test_a_look_in_mid_training_leaves_the_feed_as_it_was():
    pipeline = shmfeed.Pipeline(shmfeed.samples(Turning()), 4, shuffle=False, map_sample=noisy)
    with shmfeed.start(pipeline, workers=2) as feed:
        server = feed.stats().pid
        for epoch in range(3):
            looked = [pipeline.batch(epoch, step) for step in range(3)]
            assert as_bytes(feed) == as_bytes(looked)
        assert feed.stats().pid == server


def test_indices_name_the_rows_of_a_batch_with_those_that_are_skipped():
    pipeline = numbered(30, map_sample=lambda row: int(row) // bool(row % 5), on_error="skip")
    places = [{"step": step, "rank": rank, "world_size": 2} for step in range(2) for rank in range(2)]
    assert sorted(joined(pipeline.indices(3, **place) for place in places)) == list(range(30))
    for place in places:
        assert pipeline.batch(3, **place).tolist() == [row for row in pipeline.indices(3, **place) if row % 5]


@pytest.mark.parametrize("method", ["batch", "indices"])
@pytest.mark.parametrize(
    ("place", "words"),
    [
        ({"epoch": 0, "step": 4}, "epoch 0 has 4 steps"),
        ({"epoch": 0, "step": 2, "world_size": 2}, "epoch 0 has 2 steps"),
        ({"epoch": -1, "step": 0}, "epoch"),
        ({"epoch": 0, "step": 0.5}, "step"),
        ({"epoch": 0, "step": 0, "rank": 2, "world_size": 2}, "below world_size"),
    ],
)
def test_a_place_that_does_not_exist_is_refused(method, place, words):
    with pytest.raises(shmfeed.UsageError, match=words):
        getattr(numbered(30), method)(**place)


def test_a_step_past_a_generators_end_is_refused():
    pipeline = shmfeed.Pipeline(shmfeed.generator(lambda: iter(np.eye(3))), shuffle=False)
    assert pipeline.batch(1, 2).tolist() == [0, 0, 1]
    with pytest.raises(shmfeed.UsageError, match="past the end"):
        pipeline.batch(1, 3)


def test_no_call_that_only_linux_has_is_needed(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12))
    source = """
        import os, select, sys, numpy as np

        for name in ("memfd_create", "sched_getaffinity", "posix_fadvise", "pidfd_open", "eventfd", "O_PATH"):
            delattr(os, name)
        del select.epoll

        def forbid(event, arguments):
            if event in ("os.fork", "os.posix_spawn", "subprocess.Popen"):
                raise AssertionError(event)
            if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(forbid)
        import shmfeed

        class Hooked(list):
            def on_epoch_end(self):
                self.reverse()

        generated = shmfeed.generator(lambda: iter(np.arange(12).reshape(3, 4)))
        for source in (shmfeed.arrays(sys.argv[1]), shmfeed.samples(Hooked(range(12))), generated):
            pipeline = shmfeed.Pipeline(source, 5, shuffle=False, map_batch=lambda rows: 2 * rows)
            with shmfeed.start(pipeline, workers=0) as feed:
                print(sum(map(sum, [*feed, *feed])), feed.stats().batches_served, len(pipeline.batch(1, 2)))
    """
    assert run(source, tmp_path / "x.npy").splitlines() == ["264 6 2"] * 3


def test_hooks_are_undone_in_frames_iterators_and_what_is_made_on_first_use():
    import pandas

    class Reordering:
        def __init__(self):
            self.frame, self.offsets, self.offset = pandas.DataFrame({"row": range(12)}), iter(range(0, 900, 100)), 0
            self.order = None

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.order = np.random.permutation(12) if self.order is None else self.order
            return self.frame["row"].iloc[self.order[index]] + self.offset

        def on_epoch_end(self):
            self.frame["row"], self.offset, self.order = np.random.permutation(12), next(self.offsets), None

    pipeline = shmfeed.Pipeline(shmfeed.samples(Reordering()), 4, shuffle=False)
    looked_at = [pipeline.batch(2, step).tolist() for step in range(3)]
    with shmfeed.start(pipeline, workers=2) as feed:
        assert [batch.tolist() for batch in feed.epoch(2)] == looked_at
    assert sorted(np.ravel(looked_at)) == list(range(100, 112))
