"""Machines and folders that are unlike a developer's own."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import alive, joined, numbered, run, until
from user_checks import batches_of

import shmfeed

LARGE_PAGES = """
import mmap
mmap.PAGESIZE = mmap.ALLOCATIONGRANULARITY = 65536
class Strict(mmap.mmap):
    def __new__(cls, *arguments, offset=0, **options):
        if offset % 65536:
            raise OSError(22, "Invalid argument")
        return super().__new__(cls, *arguments, offset=offset, **options)
mmap.mmap = Strict
"""


def test_a_server_runs_with_pages_of_64_kib(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LARGE_PAGES)
    np.save(tmp_path / "x.npy", np.arange(64)[:, None].repeat(5000, 1))
    code = """
        import mmap, shmfeed
        pipeline = shmfeed.Pipeline(shmfeed.arrays("x.npy"), 8, shuffle=True)
        for name in (None, "pages"):
            with shmfeed.start(pipeline, workers=3, name=name) as feed:
                kept = list(feed)[::2] + list(feed.epoch(0))[1::2]
            print(mmap.PAGESIZE, sum(int(batch.sum()) for batch in kept))
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert run(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}) == f"65536 {sum(range(64)) * 5000}\n" * 2


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("set [v2]/a.npy", "set [v2]/*.npy"),
        ("set [v2]/a.npy", "set [v2]/[ab].npy"),
        ("runs/1/set [v2]/a.npy", "runs/*/set [v2]/*.npy"),
        ("scan [1] a.npy", "scan [1] *.npy"),
        ("12:30/a.npy", "12:30/*.npy"),
    ],
)
def test_brackets_and_colons_may_be_part_of_a_name(tmp_path, name, pattern):
    for path, values in ((name, [1, 2]), ("set v/a.npy", [9])):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / path, values)
    assert joined(batches_of(shmfeed.arrays(tmp_path / pattern), 4)) == [1, 2]


def test_brackets_that_match_in_both_ways_are_refused(tmp_path):
    for name in ("a[1]x.npy", "a1x.npy"):
        np.save(tmp_path / name, [1])
    with pytest.raises(shmfeed.UsageError, match="list of paths"):
        shmfeed.arrays(tmp_path / "a[1]*.npy")


def test_code_may_lie_in_a_folder_with_a_colon(tmp_path, monkeypatch):
    (tmp_path / "run_12:30").mkdir()
    (tmp_path / "run_12:30" / "doubling.py").write_text("def double(x): return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path / "run_12:30")
    assert joined(batches_of(np.arange(3), 4, map_batch=__import__("doubling").double)) == [0, 2, 4]


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_RUNTIME_DIR", str(tmp_path / "run"))
    np.save(tmp_path / "x.npy", np.arange(100))
    command = [sys.executable, "-m", "shmfeed", "serve", tmp_path / "x.npy", "--no-shuffle", "--name", "kept"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        yield server
        server.terminate()


@pytest.mark.parametrize("removed", ["", "kept.sock", "kept.lock"])
def test_a_daemon_is_reachable_again_after_its_files_were_cleaned_away(tmp_path, daemon, removed):
    with shmfeed.connect("kept") as before:
        (shutil.rmtree if not removed else os.unlink)(tmp_path / "run" / removed)
        with shmfeed.connect("kept", wait=20) as after:
            assert joined(before) == joined(after) == list(range(100))
    until((tmp_path / "run" / "kept.lock").exists)
    with pytest.raises(shmfeed.UsageError, match="in use"):
        shmfeed.start(numbered(8), name="kept")


def test_a_daemon_that_lost_its_name_serves_its_clients_and_then_ends(tmp_path, daemon):
    with shmfeed.connect("kept") as before:
        daemon.send_signal(signal.SIGSTOP)
        shutil.rmtree(tmp_path / "run")
        successor = shmfeed.start(numbered(8), name="kept")
        daemon.send_signal(signal.SIGCONT)
        assert joined(before) == list(range(100))
    with successor:
        until(lambda: not alive(daemon.pid))
        assert "cannot listen again" in daemon.stderr.read()
        with shmfeed.connect("kept", wait=0) as feed:
            assert len(feed) == 1
