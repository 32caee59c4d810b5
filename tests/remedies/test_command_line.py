"""The command line's remedies are pasted into the next command."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from commands import COMMAND, until
from PIL import Image
from remedies.following import plain, started

import shmfeed
from shmfeed import runtime
from shmfeed.cli import main

MODULE = (
    "import numpy, shmfeed\npipeline = shmfeed.Pipeline(numpy.arange(3, 8), 5, shuffle=False)\nmake = lambda: pipeline"
)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("SHMFEED_RUNTIME_DIR", str(tmp_path / "run"))
    np.savez("data.npz", x=np.arange(3, 8), y=np.zeros(5))
    (tmp_path / "peeked.py").write_text(MODULE)
    (tmp_path / "data.csv").write_text("3\n4\n5\n6\n7\n")
    (tmp_path / "pictures").mkdir()
    for grey in 3, 7:
        Image.new("L", (2, 2), grey).save(f"pictures/{grey}.png")


def command(arguments):
    """Its exit code, which is the message of an error."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setattr(sys, "argv", ["shmfeed", *arguments.split()])
        main()
    return caught.value.code


@pytest.mark.parametrize(
    ("mistake", "words", "remedy"),
    [
        ("data.npz:x", r"Choose from it with: (.+)", "{} --no-shuffle"),
        ("pictures --no-shuffle", r"Give one: (.+)", "pictures --no-shuffle {}"),
        ("data.npz --key x --shuffle --no-shuffle", r"exactly one of .* and (\S+)", "data.npz --key x {}"),
        ("data.csv --option header", r"such as (.+), not", "data.csv --no-shuffle --option {}"),
        ("peeked.py:numpy", r"Name a shmfeed.Pipeline()", "peeked.py:pipeline"),
        ("peeked.py:numpy", r"or a function that returns one()", "peeked.py:make"),
        ("peeked.py", r"as in (.+)\.", "{}"),
        ("peeked.py:pipeline --key x", r"--key cannot be used .* Leave that out()", "peeked.py:pipeline"),
    ],
)
def test_each_remedy_leads_to_the_right_batch(mistake, words, remedy, capsys):
    assert command("peek " + remedy.format(re.search(words, command(f"peek {mistake}"))[1])) == 0
    assert "3 to 7, mean 5" in capsys.readouterr().out


def test_bench_takes_counts_as_its_error_shows_them(capsys):
    assert "such as 1,4,16" in command("bench peeked.py:pipeline --workers 1-2")
    assert command("bench peeked.py:pipeline --workers 1,2 --seconds 0.05 --json") == 0
    assert [run["workers"] for run in json.loads(capsys.readouterr().out)["runs"]] == [1, 2]


def test_a_server_is_started_waited_for_and_named_as_the_errors_say(tmp_path, capsys):
    waiting = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.01)\n"
    (tmp_path / "slow.py").write_text(waiting + MODULE)
    with pytest.raises(shmfeed.ServerError) as absent:
        shmfeed.connect("first", wait=0)
    serve = re.search(r"Start it with: shmfeed (.+)", str(absent.value))[1].replace("module", "slow")
    with ExitStack() as stack:
        stack.callback(command, "stop first")
        stack.enter_context(subprocess.Popen([COMMAND, *serve.split()]))
        stack.callback((tmp_path / "go").touch)
        until(stack.enter_context(runtime.Folder()).servers)
        with pytest.raises(shmfeed.ServerError, match="Give it a longer wait"):
            shmfeed.connect("first", wait=0)
        (tmp_path / "go").touch()
        with shmfeed.connect("first", wait=60) as feed, started(np.arange(2), 2, name="second", workers=1):
            assert plain(list(feed)) == [[3, 4, 5, 6, 7]]
            name = re.search(r"Several servers are running: (\w+), second. Name one", command("status"))[1]
            assert command(f"status {name} --json --interval 0.05") == 0
            assert json.loads(capsys.readouterr().out)["pid"] == feed.stats().pid
