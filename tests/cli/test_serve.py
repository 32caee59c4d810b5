"""`shmfeed serve`, `ls` and `stop`."""

import os
import signal
import socket
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from commands import COMMAND, alive, family, refused, run, script, status, until
from PIL import Image

import shmfeed


def serve(*source, name="train"):
    """Returns the server's pid."""
    printed = run("serve", *(source or ["data.py:train"]), "--name", name, "--workers", 2, "--detach").stdout
    return int(printed.partition("(pid ")[2].partition(")")[0])


def epoch(name="train"):
    with shmfeed.connect(name, wait=0) as feed:
        return list(feed)


def serves_every_row(name="train"):
    return sorted(np.concatenate(epoch(name))) == list(range(100))


def test_help_names_every_command_and_loads_no_reader():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shmfeed", "--help"], capture_output=True, text=True
    )
    for command in ("serve", "ls", "status", "stop", "inspect", "peek", "bench", "repack", "cache"):
        assert f"\n  {command} " in done.stdout
        assert run(command, "--help").stdout.isascii()
    assert not {"numpy", "h5py", "zmq"} & {line.split()[-1] for line in done.stderr.splitlines()}
    assert run("--version").stdout == f"shmfeed {shmfeed.__version__}\n"
    assert "--name" in run("serve", "data.py:train", code=2).stderr


def test_a_daemon_is_ready_on_return_and_leaves_nothing_once_stopped(folder):
    processes = family(serve())
    assert serves_every_row() and len(processes) == 4
    assert run("ls").stdout.splitlines()[1].split()[:4] == ["train", str(processes[0].pid), "2", "0"]
    run("stop", "train")
    assert not any(map(alive, processes[1:])) and not os.listdir(folder)
    until(lambda: not alive(processes[0]))
    assert "No server is running" in run("ls").stdout


def test_servers_run_side_by_side_from_a_module_and_from_a_function():
    script("more.py", "def val():\n    return shmfeed.Pipeline(np.arange(5), 2, shuffle=False)")
    serve("data:train")
    serve("more.py:val", name="val")
    assert [batch.tolist() for batch in epoch("val")] == [[0, 1], [2, 3], [4]]
    assert "train, val" in refused("status")
    for command in ("stop", "status"):
        assert "No server is named 'test'" in (message := refused(command, "test")) and "train, val" in message
    run("stop", "val")
    assert serves_every_row()


def test_data_files_are_served_as_their_flags_say():
    x, y = np.arange(60.0).reshape(10, 6), np.arange(10)
    with h5py.File("d.h5", "w") as file:
        file["x"], file["y"] = x, y
    serve("d.h5", "-k", "x", "-k", "y", "-b", 4, "--shuffle", "--seed", 3, "--drop-last")
    same = shmfeed.Pipeline(shmfeed.arrays("d.h5", ("x", "y")), 4, shuffle=True, seed=3, drop_last=True)
    with shmfeed.start(same, workers=1) as feed:
        np.testing.assert_equal(epoch(), list(feed))

    with open("t.csv", "w") as file:
        file.write("a,b,c\n1,2,3\n4,5,6\n")
    serve("t.csv", "-k", "a,c", "-k", "b", "--no-shuffle", name="table")
    np.testing.assert_equal(epoch("table"), [([[1, 3], [4, 6]], [2, 5])])

    for label, name in enumerate(("cat", "dog")):
        os.makedirs(f"pets/{name}")
        Image.new("L", (9, 9), 50 + label).save(f"pets/{name}/0.png")
    serve("pets", "--size", 4, 6, "--mode", "grey", "--no-shuffle", name="pets")
    [(images, labels)] = epoch("pets")
    assert images.shape == (2, 4, 6, 1) and (50 + labels == images.T).all()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_foreground_server_tells_systemd_when_ready_and_stops_cleanly(folder, background, number):
    np.save("x.npy", np.arange(100))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(60)
        environment = {**os.environ, "NOTIFY_SOCKET": f"/proc/{os.getpid()}/cwd/notify"}
        server = background(COMMAND, "serve", "x.npy", "--shuffle", "--name", "train", env=environment)
        assert systemd.recv(100) == b"READY=1"
    with shmfeed.connect("train", wait=0) as feed:
        assert feed.stats().pid == server.pid and sorted(np.concatenate(list(feed))) == list(range(100))
        processes = family(server.pid)
        server.send_signal(number)
        assert server.wait(30) == 0
        with pytest.raises(shmfeed.ServerError, match="is gone"):
            list(feed.epoch(9))
    assert not any(map(alive, processes)) and not os.listdir(folder)


def test_an_idle_daemon_is_never_woken():
    processes = family(serve())

    def sleeps():
        def switches():
            return [sum(process.num_ctx_switches()) for process in processes], processes[0].cpu_times()

        before = switches()
        time.sleep(0.7)
        return before == switches()

    with shmfeed.connect("train") as feed:
        list(feed)
        assert until(sleeps, 20)
    assert until(sleeps, 20)


def test_a_name_in_use_is_refused_and_spares_the_server_and_its_log(folder):
    script("loud.py", "from data import train\nprint('loaded')")
    pid = serve("loud.py:train")
    assert "'train' is in use" in refused("serve", "data.py:train", "--name", "train", "--detach")
    assert "'train' is in use" in run("serve", "data.py:train", "--name", "train", code=1).stderr
    assert serves_every_row() and status("train")["pid"] == pid
    assert (folder / "train.log").read_text() == "loaded\n"


def test_what_a_crash_leaves_is_replaced_or_swept(folder):
    processes = family(serve())
    processes[0].kill()
    until(lambda: not any(map(alive, processes)))
    assert (folder / "train.sock").exists() and "No server is running" in run("ls").stdout
    for name in ("old.log", "recent.log"):
        (folder / name).write_text("why it died")
    (folder / "empty.log").touch()
    os.utime(folder / "old.log", (0, 0))
    serve()
    assert serves_every_row()
    assert sorted(log.name for log in folder.glob("*.log")) == ["recent.log", "train.log"]


def test_a_frozen_server_is_listed_and_can_be_stopped():
    processes = family(serve())
    processes[0].suspend()
    assert "not ready" in run("ls").stdout
    run("stop", "train")
    assert until(lambda: not any(map(alive, processes)))


def test_a_server_that_is_still_starting_can_be_stopped(folder, background):
    script("slow.py", "open('began', 'w').close()\ntime.sleep(600)")
    starter = background(COMMAND, "serve", "slow.py:train", "--name", "train", "--detach")
    until(lambda: os.path.exists("began"))
    processes = family(starter.pid)
    run("stop", "train")
    assert starter.wait(30) == 1 and not any(map(alive, processes)) and not os.listdir(folder)


def test_a_wrong_version_rank_or_position_is_refused_and_spares_the_server(monkeypatch):
    serve()
    with monkeypatch.context() as patch, pytest.raises(shmfeed.ServerError, match=r"version \d+, .* 999"):
        patch.setattr("shmfeed.protocol.VERSION", 999)
        shmfeed.connect("train")
    with pytest.raises(shmfeed.UsageError, match="rank=2 is out of range"):
        shmfeed.connect("train", rank=2, world_size=2)
    with shmfeed.start(shmfeed.Pipeline(np.arange(99), 8, shuffle=True), workers=1) as other:
        saved = other.state_dict()
    with shmfeed.connect("train") as feed, pytest.raises(shmfeed.UsageError, match="another pipeline"):
        feed.load_state_dict(saved)
    assert serves_every_row()


@pytest.mark.parametrize("detach", [["--detach"], []])
@pytest.mark.parametrize(
    ("body", "causes"),
    [
        ("import no_such_module", ["bad.py:train failed to import", "no_such_module"]),
        ("print('last words', file=sys.stderr)\nos._exit(3)", ["last words", "status 3"]),
        ("from data import train as other", ["no attribute 'train'", "other"]),
    ],
)
def test_a_pipeline_that_fails_to_load_gives_its_cause(folder, body, causes, detach):
    script("bad.py", body)
    message = run("serve", "bad.py:train", "--name", "train", *detach, code=1).stderr
    assert all(cause in message for cause in causes), message
    assert not os.listdir(folder)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data.py:train --name ../up", "plain word"),
        ("data.py:train --name \x1b[2J", "plain word"),
        ("data.py", "data.py:pipeline"),
        ("absent.py:train", "no file absent.py"),
        ("absent:train", "No module named 'absent'"),
        ("data.py:train --shuffle --seed 0", "--shuffle, --seed cannot be used"),
        ("data.py:train --memory lots", "512MiB"),
        ("data.py:train --memory 1MiB", "Give at least"),
        ("x.npy", "exactly one of --shuffle"),
        ("x.npy --shuffle --no-shuffle", "exactly one of --shuffle"),
        ("x.npy --shuffle --size 4 4", "--size cannot be used"),
        ("x.npy --shuffle -b 0", "batch_size must be"),
        ("x.npy:images", "--key images"),
        ("\x1b[2Jgone.h5 --shuffle", "\\x1b[2Jgone.h5"),
        (". --shuffle", "need a size"),
    ],
)
def test_bad_arguments_get_a_message_and_no_traceback_of_ours(arguments, cause):
    np.save("x.npy", np.arange(4))
    message = refused("serve", "--name", "train", "--detach", *arguments.split())
    assert cause in message and "\x1b" not in message and "cli/" not in message
