"""The files in deploy/, and the containers that they describe."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from commands import (
    BIN,
    COMMAND,
    DEPLOY,
    alive,
    family,
    loopback_only,
    run,
    script,
    status,
    until,
    with_tools,
)

import shmfeed

CONTAINER = ["unshare", "--user", "--map-root-user", "--mount", "--pid", "--ipc", "--net", "--fork"]
CONTAINER += ["--mount-proc", "--kill-child"]
# The runtime folder gets another path, the server's files are hidden, and /dev/shm is as small as Docker's.
MOUNTS = """
mount -t tmpfs -o size=64m tmpfs /dev/shm && mkdir /dev/shm/run && mount --bind run /dev/shm/run &&
mount -t tmpfs tmpfs private && SHMFEED_RUNTIME_DIR=/dev/shm/run exec "$@"
"""


def in_container(*arguments):
    return subprocess.run([*CONTAINER, "sh", "-c", MOUNTS, "sh", *arguments], capture_output=True, text=True)


def test_a_client_in_a_container_needs_only_the_runtime_folder(folder):
    os.mkdir("private")
    folder.mkdir(0o700)
    if not shutil.which("unshare") or in_container("true").returncode:
        pytest.skip("this user may not make namespaces")
    script(
        "private/big.py",
        """
        grow = lambda ids: np.broadcast_to(ids.astype("u1")[:, None], (len(ids), 10 << 20))
        train = shmfeed.Pipeline(np.arange(20), 8, shuffle=True, map_batch=grow)
        """,
    )
    run("serve", "private/big.py:train", "--name", "train", "--workers", 1, "--memory", "768MiB", "--detach")
    processes = family(status("train")["pid"])
    client = """
        assert os.getpid() == 1 and not os.listdir("private")
        with shmfeed.connect("train", wait=0) as feed:
            batches = list(feed)
        assert batches[0].nbytes > 64 << 20 and all((row == row[0]).all() for x in batches for row in x)
        print(sorted(int(row[0]) for x in batches for row in x))
    """
    done = in_container(sys.executable, script("client.py", client))
    assert done.stdout == f"{list(range(20))}\n", done.stderr
    report = json.loads(in_container(COMMAND, "status", "--json", "--interval", "0.05").stdout)
    assert report["batches_served"] == 3 and report["memory_bytes"] is None
    assert in_container(COMMAND, "stop", "train").returncode == 0
    assert not any(map(alive, processes[1:])) and not os.listdir(folder)


def test_the_systemd_unit_is_valid_and_its_command_serves(background, tmp_path):
    unit = (DEPLOY / "shmfeed@.service").read_text().replace("/opt/shmfeed/bin", str(BIN))
    shutil.copy("data.py", "pipelines.py")
    background(*shlex.split(unit.partition("ExecStart=")[2].splitlines()[0].replace("%i", "train")))
    with shmfeed.connect("train") as feed:
        assert sum(map(len, feed)) == 100
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    (tmp_path / "shmfeed@.service").write_text(unit)
    done = subprocess.run(["systemd-analyze", "verify", "./shmfeed@.service"], capture_output=True, text=True)
    assert done.returncode == 0 and "shmfeed" not in done.stderr, done.stderr


@pytest.mark.parametrize("terminated", [False, True])
@pytest.mark.heavy
def test_the_torchrun_launcher_stops_its_server_however_training_ends(folder, background, terminated):
    body = f"""
        shmfeed.connect(os.environ["SHMFEED_NAME"], rank="auto", wait=0)
        open("began", "w").close()
        time.sleep(600) if {terminated} else sys.exit(3)
    """
    torchrun = ["--master-addr", "127.0.0.1", script("train.py", body)]
    with loopback_only() as prefix:
        launcher = background(*prefix, DEPLOY / "torchrun.sh", "data:train", "--", *torchrun, env=with_tools())
        until(lambda: os.path.exists("began") or launcher.poll() is not None)
    processes = family(launcher.pid) if terminated else []
    if terminated:
        launcher.terminate()
    assert launcher.wait(60) != 0 and os.path.exists("began")
    assert not any(map(alive, processes)) and not os.listdir(folder)
