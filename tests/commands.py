"""Runs the installed `shmfeed` command, and watches the processes that it starts."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

BIN = Path(sys.executable).parent
DEPLOY = Path(__file__).resolve().parents[1] / "deploy"
COMMAND = str(BIN / "shmfeed")


def run(*arguments, code=0, **options):
    """With both outputs piped, so a daemon that kept either open would make this time out."""
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def refused(*arguments):
    done = run(*arguments, code=1)
    assert done.stderr.startswith("shmfeed: ") and not done.stdout, done.stdout + done.stderr
    return done.stderr


def status(name, interval=0.05):
    return json.loads(run("status", name, "--json", "--interval", interval).stdout)


def script(path, body):
    Path(path).write_text("import os, sys, time\nimport numpy as np\nimport shmfeed\n" + textwrap.dedent(body))
    return str(path)


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@contextmanager
def loopback_only():
    """A command prefix that gives a network of loopback alone: the frameworks listen on every interface."""
    command = [
        "unshare",
        "--user",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && echo && cat",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a network namespace")
        yield ["nsenter", "--target", holder.pid, "--user", "--net", "--preserve-credentials"]


def with_tools(**variables):
    """An environment whose PATH finds this interpreter's commands."""
    return {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}
