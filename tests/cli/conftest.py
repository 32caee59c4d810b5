import subprocess

import pytest
from commands import run, script

from shmfeed import runtime


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The test's own runtime folder. Its working folder has `data.py`, whose `train` has rows 0 to 99."""
    monkeypatch.setenv("SHMFEED_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.chdir(tmp_path)
    script("data.py", "train = shmfeed.Pipeline(np.arange(100), 8, shuffle=True)")
    yield tmp_path / "run"
    with runtime.Folder(str(tmp_path / "run")) as left:
        for name in left.servers():
            run("stop", name)


@pytest.fixture
def background():
    """Starts processes that end with the test."""
    started = []

    def start(*arguments, **options):
        started.append(subprocess.Popen(list(map(str, arguments)), text=True, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
