"""The group of processes that a framework has put this one in.

Only frameworks that are already imported are asked, and only in ways that start no backend and wait for no peer.
"""

import sys
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from shmfeed.client import launchers, lightning_frames
from shmfeed.errors import UsageError
from shmfeed.protocol import View


class Group(NamedTuple):
    name: str
    #: This process among all of them.
    process: View
    #: Its share of the data. Processes that hold parts of one model have the same share.
    share: View
    #: Whether the framework would divide a dataset of its own kind by itself.
    divides: bool = False


def current() -> Group | None:
    """Trainers come first: they know which processes share a model, and a bare group does not."""
    return _lightning() or _keras() or _torch() or _jax() or _tensorflow()


def _lightning() -> Group | None:
    if (call := lightning_frames.calling()) is None:
        return None
    trainer = call.trainer
    process = share = View(trainer.global_rank, trainer.world_size)
    if sampler := trainer.distributed_sampler_kwargs:
        share = View(sampler["rank"], sampler["num_replicas"])
    return Group("Lightning", process, share, call.adds_samplers)


def _keras() -> Group | None:
    module = sys.modules.get("keras.src.distribution.distribution_lib")
    spread = module.distribution() if module else None
    if spread is None or not spread._is_multi_process:
        return None
    if sys.modules["keras"].backend.backend() == "jax":
        shards = mesh_shards(spread)
        if sum(map(len, shards)) == 1:
            return None
        index = next(index for index, processes in enumerate(shards) if spread._process_id in processes)
        share = View(index, len(shards))
    else:
        share = View(spread.data_shard_id, spread.num_data_shards)
    process = View(spread._process_id, sys.modules["keras"].src.backend.distribution_lib.num_processes())
    # Before Keras 3.11, ModelParallel has no such setting, and always divides.
    return Group("keras.distribution", process, share, getattr(spread, "_auto_shard_dataset", True))


def jax_mesh(spread: Any) -> Any:
    if hasattr(spread.device_mesh, "backend_mesh"):
        return spread.device_mesh.backend_mesh
    # Before Keras 3.10.
    return sys.modules["keras"].src.backend.distribution_lib._to_jax_mesh(spread.device_mesh)


def mesh_shards(spread: Any) -> list[frozenset[int]]:
    """For each share of a batch under a Keras distribution on JAX, the processes that must all be given it.

    Keras's own `data_shard_id` is right only where the batch is the mesh's first axis.
    """
    mesh = jax_mesh(spread)
    replicas = np.moveaxis(mesh.devices, list(mesh.axis_names).index(spread.batch_dim_name), 0)
    holders = [frozenset(device.process_index for device in np.ravel(replica)) for replica in replicas]
    shards = list(dict.fromkeys(holders))
    if sum(map(len, shards)) > len(frozenset().union(*shards)):
        raise UsageError(
            f"The model's replicas lie on the processes {[sorted(shard) for shard in holders]}, which overlap, so the "
            "data cannot be divided among them. Give each replica whole processes, or each process whole replicas."
        )
    return shards


def from_each_keras_process(numbers: list[int]) -> list[list[int]]:
    """What every process of a Keras distribution passed. Unlike the rest of this file, it waits for them all."""
    if sys.modules["keras"].backend.backend() == "jax":
        # As bytes, since JAX would cut 64-bit values to 32.
        allgather = import_module("jax.experimental.multihost_utils").process_allgather
        return [np.array(row).view(np.int64).tolist() for row in allgather(np.array(numbers, np.int64).view(np.uint8))]
    distributed = sys.modules["torch.distributed"]
    gathered = [numbers] * distributed.get_world_size()
    distributed.all_gather_object(gathered, numbers)
    return gathered


def _bare(name: str, rank: int, world_size: int) -> Group | None:
    return Group(name, View(rank, world_size), View(rank, world_size)) if world_size > 1 else None


def _torch() -> Group | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return _bare("torch.distributed", distributed.get_rank(), distributed.get_world_size())


def _jax() -> Group | None:
    backends, distributed = sys.modules.get("jax._src.xla_bridge"), sys.modules.get("jax._src.distributed")
    if backends is None or distributed is None:
        return None
    # A TPU backend numbers the processes itself, but asking it would start it.
    if backends.backends_are_initialized():
        return _bare("JAX", backends.process_index(), backends.process_count())
    return _bare("JAX", distributed.global_state.process_id, distributed.global_state.num_processes)


def _tensorflow() -> Group | None:
    module = sys.modules.get("tensorflow.python.eager.context")
    context = module.context_safe() if module else None
    server = context._collective_ops_server_def if context else None
    if server is None:
        return None
    cluster = {job.name: job.tasks for job in server.cluster.job}
    place = launchers.place_in_cluster(cluster, server.job_name, server.task_index)
    return _bare("MultiWorkerMirroredStrategy", *place) if place else None
