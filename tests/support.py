"""What many tests need: a way to compare streams, to run a script, and to look at processes."""

import os
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil

import shmfeed
from shmfeed import nest


def numbered(rows, batch_size=8, **options):
    """A pipeline whose batches are their own row numbers."""
    options.setdefault("shuffle", None if "order" in options else True)
    return shmfeed.Pipeline(np.arange(rows), batch_size, **options)


def as_bytes(batches):
    return [[(leaf.shape, leaf.dtype.str, leaf.tobytes()) for leaf in nest.flatten(b)[1]] for b in batches]


def joined(batches):
    return np.concatenate(list(batches)).tolist()


def script(source, *arguments, **options):
    """A running Python script, with its output as text."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | options)


def run(source, *arguments, seconds=200, **options):
    with script(source, *arguments, **options) as process:
        try:
            out, errors = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return out


def run_with_helpers(source, *arguments, **options):
    """As `run`, for a script that imports this file or `user_checks`."""
    folders = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    return run(source, *arguments, env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)}, **options)


def pids(feed):
    """The server first, and the workers last."""
    stats = feed.stats()
    origins = [stats.origin_pid] if stats.origin_pid else []
    return [stats.pid, *origins, *stats.template_pids, *stats.worker_pids]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def servers():
    """The processes of this process's servers."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            found += [child] if "shmfeed.server" in " ".join(child.cmdline()) else []
        except psutil.NoSuchProcess:
            continue
    return found


def _kibibytes(path, name):
    with open(path) as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(name))


def private_memory(feed):
    """Anonymous PSS and page tables of the server's processes."""
    return 1024 * sum(
        _kibibytes(f"/proc/{pid}/smaps_rollup", "Pss_Anon:") + _kibibytes(f"/proc/{pid}/status", "VmPTE:")
        for pid in pids(feed)
    )


def arena_memory(feed):
    """What the kernel has allocated for the arena."""
    folder = f"/proc/{feed.stats().pid}/fd"
    paths = (os.path.join(folder, name) for name in os.listdir(folder))
    return next(os.stat(path).st_blocks * 512 for path in paths if "shmfeed-arena" in os.readlink(path))
