import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import joined, numbered, script, until

import shmfeed
from shmfeed.client import ranks

CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "c:1"]}


def tf_config(role, index, cluster=CLUSTER):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "2", "WORLD_SIZE": "3", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_PROCID": "2", "SLURM_NTASKS": "3"},
        {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"},
        {"PMI_RANK": "2", "PMI_SIZE": "3"},
        tf_config("worker", 1),
        tf_config("worker", 1, {"master": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}),
        tf_config("worker", 1) | {"SLURM_PROCID": "3", "SLURM_NTASKS": "4"},
        tf_config("chief", 0) | {"RANK": "2", "WORLD_SIZE": "3"},
        tf_config("chief", 0) | {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"},
    ],
)
def test_a_launcher_sets_the_rank_and_is_never_ignored(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (ranks.resolve("auto", None).rank, ranks.resolve("auto", None).world_size) == (2, 3)
    assert ranks.resolve(0, 1).world_size == 1
    with pytest.raises(shmfeed.UsageError, match='rank="auto"'):
        shmfeed.start(numbered(8))


def test_a_master_is_rank_zero(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config("master", 0, {"master": ["a:1"], "worker": ["b:1"]})["TF_CONFIG"])
    view = ranks.resolve("auto", None)
    assert (view.rank, view.world_size) == (0, 2)


JOB = {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_GTIDS": "0"}
STEP = JOB | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_NAME": "train"}
PTY = STEP | {"SLURM_PTY_PORT": "1"}


@pytest.mark.parametrize(
    ("variables", "terminal", "world_size"),
    [
        pytest.param(JOB, None, 1, id="a batch script"),
        pytest.param(JOB | {"SLURM_STEP_ID": "4294967290"}, "shell", 1, id="the shell of salloc"),
        pytest.param(STEP, None, 4, id="srun python"),
        pytest.param(PTY, "shell", 1, id="the shell of srun --pty"),
        pytest.param(PTY | {"SLURM_JOB_NAME": "bash"}, None, 1, id="detached from that shell"),
        pytest.param(PTY | {"SLURM_JOB_NAME": "bash", "SLURM_STEP_ID": "1"}, None, 4, id="srun in that shell"),
        pytest.param(PTY | {"SLURM_JOB_NAME": "interactive"}, None, 4, id="srun in the shell of salloc"),
        pytest.param(PTY, "task", 4, id="srun --pty python"),
    ],
)
def test_slurm_divides_the_data_only_among_tasks_that_run_the_script(variables, terminal, world_size):
    command = [sys.executable, "-c", "from shmfeed.client import ranks; print(ranks.resolve('auto', None).world_size)"]
    if terminal == "shell":
        command = ["sh", "-c", '"$@"; exit', "sh", *command]
    ours, theirs = pty.openpty()
    with open(ours), open(theirs):
        session = ["setsid", "--wait", *(["--ctty"] if terminal else [])]
        printed = subprocess.check_output([*session, *command], stdin=theirs, env=os.environ | variables)
    assert int(printed) == world_size


def test_unfinished_passes_move_nothing_with_several_ranks():
    with shmfeed.start(numbered(100), rank=1, world_size=2) as feed:
        first = [batch for _, batch in zip(range(3), feed, strict=False)]
        assert joined(feed)[:24] == joined(first)
        next(iter(feed)), next(iter(feed))
        with pytest.raises(shmfeed.UsageError, match=r"set_epoch\(e\)"):
            next(iter(feed))


def test_whole_batches_must_divide_among_ranks():
    source = shmfeed.batches([np.arange(2)] * 5)
    with pytest.raises(shmfeed.UsageError, match="drop_last"):
        shmfeed.start(shmfeed.Pipeline(source, shuffle=False), rank=0, world_size=2)


# A position of format version 1, and the rows that follow it. Neither may ever change.
SAVED = {
    "version": 1,
    "epoch": 3,
    "position": 80,
    "pipeline": {
        "source": "arrays",
        "length": 100000,
        "keys": " () <i8",
        "selection": "715ea0deb6f6f5f9",
        "file_order": "70a7d16ce78df1a1",
        "batch_size": 8,
        "order": True,
        "seed": 0,
        "drop_last": False,
        "window": None,
    },
    "witness": None,
}


def test_a_released_position_still_means_the_same_rows():
    with shmfeed.start(numbered(100_000)) as feed:
        feed.load_state_dict(SAVED)
        assert next(iter(feed)).tolist() == [19558, 73410, 77645, 54138, 68288, 12113, 89983, 71599]


@pytest.mark.parametrize(
    ("pipeline", "saved", "message"),
    [
        (numbered(100_000, seed=1), SAVED, "seed was 0 and is 1"),
        (numbered(99), SAVED, "length was 100000"),
        (numbered(100_000), SAVED | {"version": 99}, "later shmfeed"),
        (numbered(100_000), SAVED | {"epoch": -1}, "not a saved position"),
    ],
)
def test_a_foreign_position_is_refused(pipeline, saved, message):
    with shmfeed.start(pipeline) as feed, pytest.raises(shmfeed.UsageError, match=message):
        feed.load_state_dict(saved)


def test_an_object_that_reordered_itself_refuses_its_old_position_and_private_ranks():
    class Shuffling(list):
        def on_epoch_end(self):
            np.random.shuffle(self)

    def pipeline(order):
        return shmfeed.Pipeline(shmfeed.samples(Shuffling(order)), 2, shuffle=False)

    with shmfeed.start(pipeline(range(9))) as feed, shmfeed.start(pipeline(range(8, -1, -1))) as other:
        next(iter(feed))
        with pytest.raises(shmfeed.UsageError, match="reordered itself"):
            other.load_state_dict(feed.state_dict())
    with pytest.raises(shmfeed.UsageError, match="shmfeed serve"):
        shmfeed.start(pipeline(range(9)), rank=0, world_size=2)


def test_jobs_share_batches_and_never_see_each_others_writes():
    with shmfeed.start(numbered(400, map_batch=lambda rows: rows.repeat(8192).reshape(8, -1)), name="sweep") as owner:
        jobs, rows = [shmfeed.connect("sweep") for _ in range(4)], []
        for step in zip(*jobs, strict=True):
            rows.append(step[0][:, 0].copy())
            for batch in step:
                assert (batch == rows[-1][:, None]).all()
                batch[:] = -1
        assert sorted(joined(rows)) == list(range(400))
        assert owner.stats().batches_served == 200 and owner.stats().batches_made < 100


HOLDER = """
    import os, sys, time, shmfeed
    feed = shmfeed.connect("busy")
    batches = iter(feed)
    held = [next(batches) for _ in range(20)]
    if sys.argv[1] == "fork" and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    time.sleep(100)
"""


@pytest.mark.parametrize("child", ["fork", "none"])
def test_a_paused_client_stalls_nobody_and_a_dead_ones_regions_come_back(child):
    pipeline = numbered(400, map_batch=lambda rows: rows.repeat(16384).reshape(8, -1))
    with shmfeed.start(pipeline, name="busy", workers=2, memory="62MiB") as feed, script(HOLDER, child) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)
        assert sorted(joined(batch[:, 0].copy() for batch in feed.epoch(3))) == list(range(400))
        assert [client.leased_bytes > 0 for client in feed.stats().clients if client.pid == holder.pid] == [True]
        holder.kill()
        until(lambda: len(feed.stats().clients) == 1)


def test_batches_held_after_close_keep_their_regions_until_dropped():
    pipeline = numbered(400, map_batch=lambda rows: rows.repeat(16384).reshape(8, -1))
    with shmfeed.start(pipeline, name="keep", workers=2, memory="64MiB") as owner:
        with shmfeed.connect("keep") as feed:
            held = next(iter(feed))
        copy = held.copy()
        assert sum(len(batch) for batch in owner.epoch(1)) == 400
        assert (held == copy).all() and len(owner.stats().clients) == 2
        del held
        until(lambda: len(owner.stats().clients) == 1)
