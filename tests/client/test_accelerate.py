"""accelerate and transformers' Trainer. The checks share their processes, since the imports take longest."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import loopback_only, with_tools

pytestmark = pytest.mark.heavy

CHECKS = Path(__file__).with_name("accelerate_checks.py")


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_feed_goes_wherever_a_dataloader_goes(tmp_path, world_size):
    common = with_tools(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    if world_size > 1:
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [{"RANK": rank, "LOCAL_RANK": rank} for rank in "01"] if world_size > 1 else [{}]
    with loopback_only() as offline:
        command = list(map(str, [*offline, sys.executable, CHECKS]))
        processes = [subprocess.Popen(command, env=common | rank, cwd=tmp_path) for rank in ranks]
        try:
            assert [process.wait(220) for process in processes] == [0] * world_size
        finally:
            for process in processes:
                process.kill()
    for rank in range(world_size):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [failure for failure in results.values() if failure]
        assert len(results) > 8 and not failures, "\n".join(failures)
