"""This process's rank, as its launcher's variables give it."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shmfeed.errors import UsageError

# The innermost launcher comes first: torchrun is often started by srun.
PROCESS_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE"),
)
TRAINING_ROLES = ("chief", "master", "worker")
SHELLS = ("bash", "csh", "fish", "ksh", "sh", "tcsh", "zsh")
# Slurm's step numbers from here up stand for the batch script, or the shell of salloc.
FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Launch(NamedTuple):
    name: str
    rank: int
    world_size: int


def launched() -> Launch | None:
    try:
        # A platform may set TF_CONFIG once for each host, and then start several processes there.
        return _by_process_launcher() or _by_tf_config() or _by_slurm()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"The launcher's variables cannot be read ({error!r}). Pass rank and world_size.") from None


def place_in_cluster(cluster: Mapping[str, Sequence[str]], role: str, index: int) -> tuple[int, int] | None:
    """The rank and the world size of a TensorFlow task. None for one that does not train, such as an evaluator."""
    if role not in TRAINING_ROLES:
        return None
    sizes = [len(cluster.get(name, ())) for name in TRAINING_ROLES]
    return sum(sizes[: TRAINING_ROLES.index(role)]) + index, sum(sizes)


def _by_process_launcher() -> Launch | None:
    for name, rank, size in PROCESS_LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return Launch(name, int(os.environ[rank]), int(os.environ[size]))
    return None


def _by_tf_config() -> Launch | None:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    if not config.get("cluster"):
        return None
    place = place_in_cluster(config["cluster"], config["task"]["type"], int(config["task"]["index"]))
    return Launch("TF_CONFIG", *place) if place else None


def _by_slurm() -> Launch | None:
    size = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS")
    if size is None or "SLURM_PROCID" not in os.environ:
        return None
    rank = int(os.environ["SLURM_PROCID"])
    if rank == 0 and (_in_batch_script() or _in_interactive_shell()):
        return None
    return Launch("Slurm", rank, int(size))


def _in_batch_script() -> bool:
    """It has the job's count of tasks, and is only one process."""
    if "SLURM_STEP_ID" in os.environ:
        return int(os.environ["SLURM_STEP_ID"]) >= FIRST_SPECIAL_STEP
    return "SLURM_JOB_ID" in os.environ and "SLURM_GTIDS" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ


def _in_interactive_shell() -> bool:
    """Whether this was started from the shell of `srun --pty`, whose other tasks run nothing.

    An srun inside that shell passes the shell's variables on. Its tasks belong to a later step, and have no terminal.
    """
    is_the_task_itself = os.getsid(0) == os.getpid() and _has_terminal()
    if "SLURM_PTY_PORT" not in os.environ or is_the_task_itself:
        return False
    return _has_terminal() or (os.environ.get("SLURM_STEP_ID") == "0" and os.environ.get("SLURM_JOB_NAME") in SHELLS)


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
