"""This process's rank, as given or as its launcher set it."""

import json
import operator
import os

from shmfeed.errors import UsageError
from shmfeed.protocol import MAX_RANKS, View

# The innermost launcher comes first: torchrun is often started by srun. Slurm's count is that of the step, since
# a batch script has SLURM_NTASKS too and is only one process.
LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE"),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("Slurm", "SLURM_PROCID", "SLURM_NTASKS"),
)


def launched() -> tuple[str, int, int] | None:
    """The launcher, the rank and the world size."""
    env = os.environ
    try:
        if cluster := json.loads(env.get("TF_CONFIG") or "{}").get("cluster"):
            task = json.loads(env["TF_CONFIG"])["task"]
            chiefs, workers = (len(cluster.get(role, ())) for role in ("chief", "worker"))
            if task["type"] in ("chief", "worker"):
                return "TF_CONFIG", int(task["index"]) + chiefs * (task["type"] == "worker"), chiefs + workers
        for name, rank, size in LAUNCHERS:
            in_batch_script = (
                size == "SLURM_NTASKS" and "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env and "SLURM_GTIDS" in env
            )
            if rank in env and size in env and not in_batch_script:
                return name, int(env[rank]), int(env[size])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"The launcher's variables cannot be read ({error!r}). Pass rank and world_size.") from None
    return None


def resolve(rank: int | str | None, world_size: int | None) -> View:
    if rank is None and world_size is None:
        if (found := launched()) and found[2] > 1:
            raise UsageError(
                f"This is one of {found[2]} processes under {found[0]}, and each would train on the same data. "
                'Pass rank="auto" to divide it, or rank=0, world_size=1 to give each all of it.'
            )
        return View()
    if isinstance(rank, str) and rank == "auto":
        _, rank, size = launched() or ("", 0, 1)
        if world_size not in (None, size):
            raise UsageError(f'rank="auto" found a world size of {size}, not {world_size}. Leave world_size out.')
        world_size = size
    try:
        view = View(operator.index(rank), operator.index(world_size))  # type: ignore[arg-type]
    except TypeError:
        raise UsageError(
            f'Give rank and world_size as two numbers, or rank="auto", not {rank!r} and {world_size!r}.'
        ) from None
    if not 0 <= view.rank < view.world_size <= MAX_RANKS:
        raise UsageError(
            f"rank={rank} is out of range for world_size={world_size}. Ranks go from 0 to world_size - 1, "
            f"and world_size from 1 to {MAX_RANKS}."
        )
    return view
