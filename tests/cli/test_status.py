"""`shmfeed status`, `bench`, and their verdict."""

import json
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
from commands import COMMAND, refused, run, script, status, until
from PIL import Image

import shmfeed

PIPELINES = """
def slowly(function, seconds):
    return lambda *arguments: (time.sleep(seconds), function(*arguments))[1]

def disk():
    # No real disk is reliably slow. This one has nothing cached, and a slow seek.
    os.pread, os.preadv = slowly(os.pread, 0.003), slowly(os.preadv, 0.003)
    return shmfeed.Pipeline(shmfeed.arrays("rows.npy"), 4, shuffle=True)

def decoding():
    return shmfeed.Pipeline(shmfeed.images("photos", size=(8, 8)), 4, shuffle=True)

def user(seconds=0.02):
    # Too many rows for a named server to keep them all.
    return shmfeed.Pipeline(np.arange(100_000), 4, shuffle=True, map_batch=slowly(np.negative, seconds))

def very_slow():
    return user(0.7)

def transport():
    return shmfeed.Pipeline(shmfeed.arrays("rows.npy"), 64, shuffle=True)

def one_generator():
    return shmfeed.Pipeline(shmfeed.generator(lambda: map(slowly(np.ones, 0.02), [4] * 999)), shuffle=False)
"""
TRAINER = """
with shmfeed.connect("train") as feed:
    while True:
        for batch in feed:
            time.sleep(float(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def pipelines(folder, tmp_path):
    script("cases.py", PIPELINES)
    np.save("rows.npy", np.ones((128, 1 << 16), np.uint8))
    (tmp_path / "photos").mkdir()
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 8, (400, 400, 3), np.uint8))
    for index in range(8):
        photo.save(f"photos/{index}.png", compress_level=1)


def stats():
    with shmfeed.connect("train") as feed:
        return feed.stats()


def train(background, pipeline, step_seconds):
    run("serve", pipeline, "--name", "train", "--workers", 2, "--memory", "128MiB", "--detach")
    trainer = background(sys.executable, script("trainer.py", TRAINER), step_seconds)
    until(lambda: stats().batches_served)
    return trainer


@pytest.mark.parametrize(
    ("pipeline", "step_seconds", "bottleneck"),
    [
        ("cases:disk", 0, "disk"),
        ("cases:decoding", 0, "decoding"),
        ("cases:user", 0.001, "user"),
        ("cases:transport", 0, "transport"),
        ("cases:user", 0.2, "model"),
    ],
)
def test_status_names_the_bottleneck(background, pipeline, step_seconds, bottleneck):
    train(background, pipeline, step_seconds)
    report = status("train", 1)
    assert report["verdict"]["bottleneck"] == bottleneck, report


def test_status_is_right_about_steps_longer_than_its_interval(background):
    trainer = train(background, "cases:user", 600)
    until(lambda: stats().batches_ready)
    assert status("train")["verdict"]["bottleneck"] == "model"
    trainer.kill()
    assert until(lambda: status("train")["verdict"]["bottleneck"] == "none")


def test_status_is_right_about_batches_slower_than_its_interval(background):
    train(background, "cases:very_slow", 0.001)
    watcher = background(COMMAND, "status", "--watch", "--json", "--interval", 0.2, stdout=subprocess.PIPE)
    verdicts = [json.loads(watcher.stdout.readline())["verdict"]["bottleneck"] for _ in range(6)]
    assert set(verdicts) == {"user"}, verdicts


def test_status_shows_each_client_and_the_memory_as_plain_text(background):
    run("serve", "data:train", "--name", "train", "--workers", 2, "--memory", "128MiB", "--detach")
    with shmfeed.connect("train", rank=1, world_size=2) as feed:
        steps = len(list(feed.epoch(3)))
        report = status("train")
        [client] = report["clients"]
        assert [client[key] for key in ("rank", "world_size", "epoch", "step")] == [1, 2, 3, steps]
        assert 5 << 20 < report["memory_bytes"] < report["budget_bytes"] == 128 << 20
        watcher = background(COMMAND, "status", "--watch", "--interval", 0.05, stdout=subprocess.PIPE)
        printed = "".join(watcher.stdout.readline() for _ in range(30))
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(30) == 130
    assert printed.count("of 128 MiB") >= 2 and "1 of 2" in printed and "\x1b" not in printed


def test_watching_ends_with_an_error_when_the_server_does(background):
    run("serve", "data:train", "--name", "train", "--detach")
    watcher = background(COMMAND, "status", "-w", "--interval", 0.05, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    watcher.stdout.readline()
    run("stop", "train")
    assert "is gone" in watcher.communicate(timeout=30)[1] and watcher.returncode == 1
    assert "No server is running" in refused("status")


def bench(*arguments):
    return json.loads(run("bench", *arguments, "--seconds", 0.5, "--json").stdout)


def test_bench_sweeps_workers_and_chooses_the_count_that_helps():
    report = bench("cases:user", "--workers", "4,1")
    one, four = report["runs"]
    assert (one["workers"], four["workers"], report["workers"]) == (1, 4, 4)
    # One worker cannot make more than 50 of these a second. A few may have been made ahead.
    assert one["rows_per_second"] == 4 * one["batches_per_second"] <= 4 * 65
    assert report["verdict"]["bottleneck"] == "user"


def test_bench_says_when_more_workers_cannot_help():
    verdict = bench("cases:one_generator", "--workers", 4)["verdict"]
    assert verdict["bottleneck"] == "user" and "give a generator shards" in verdict["advice"]


def test_bench_reads_data_files_and_ends_its_sweep_at_the_budget():
    with h5py.File("d.h5", "w") as file:
        file["x"] = np.ones((512, 4096), "f4")
    done = run("bench", "d.h5", "--seconds", 0.3, "--workers", "1,512", "--memory", "128MiB")
    assert "Use workers=1" in done.stdout and "The bottleneck is the transport" in done.stdout
    assert "before 512 workers" in done.stderr


def test_bench_refuses_what_it_cannot_measure():
    script("empty.py", "train = shmfeed.Pipeline(shmfeed.generator(lambda: iter(())), shuffle=False)")
    assert "is empty" in refused("bench", "empty:train", "--workers", 1)
    assert "1,4,16" in refused("bench", "data:train", "--workers", "many")
    assert "at least 1" in refused("bench", "data:train", "--workers", "0,1")
