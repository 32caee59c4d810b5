"""Feeds in process groups that no launcher's variables announce. Each script runs in a network of loopback alone."""

import json
import subprocess
import sys

import pytest
from commands import loopback_only, script, with_tools

pytestmark = pytest.mark.heavy

COMMON = """
import json

def start(rows=23, **options):
    return shmfeed.start(shmfeed.Pipeline(np.arange(rows), 4, shuffle=True), workers=1, **options)

def rows(batches):
    return [batch.tolist() for batch in batches]

def share(rank, world_size, *epochs, length=23):
    with start(length, rank=0, world_size=1) as whole:
        order = [np.concatenate(list(whole.epoch(epoch))) for epoch in epochs]
    return [step.tolist() for each in order for step in steps_of(each, rank, world_size)]

def steps_of(order, rank, world_size):
    rounds = np.split(order, range(4 * world_size, len(order), 4 * world_size))
    return [np.array_split(each, world_size)[rank] for each in rounds]

def refusal(action):
    try:
        action()
    except shmfeed.UsageError as error:
        return str(error)
    return "accepted"
"""


def run(folder, body, *launches):
    """Each launch is one process's arguments. A rank that gets to the end says so in a file."""
    path = script(folder / "train.py", COMMON + body)
    environment = with_tools(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    with loopback_only() as offline:
        commands = [list(map(str, [*offline, sys.executable, path, *launch])) for launch in launches or [()]]
        processes = [subprocess.Popen(command, env=environment, cwd=folder) for command in commands]
        try:
            assert [process.wait(200) for process in processes] == [0] * len(processes)
        finally:
            for process in processes:
                process.kill()
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


# `join` makes the group. The feeds are made before it.
BARE_GROUP = """
def check(rank, join):
    auto, peeked, loaded, straddling = (start(rank="auto") for _ in range(4))
    silent, everything = start(), start(rank=0, world_size=1)
    assert len(auto) == 6
    next(iter(peeked)), next(iter(peeked))
    loaded.load_state_dict(loaded.state_dict() | {"epoch": 1, "position": 4})
    early, begun = auto.epoch(2), iter(straddling)
    next(begun)
    join()

    assert len(auto) == 3 and rows(auto) + rows(auto) == share(rank, 2, 0, 1)
    assert rows(early) == share(rank, 2, 2) and rows(peeked) == share(rank, 2, 0)
    rest = np.concatenate(list(everything.epoch(1)))[4:]
    assert rows(loaded) + rows(loaded) == rows(steps_of(rest, rank, 2)) + share(rank, 2, 2)
    assert "Start a new pass once the group exists" in refusal(lambda: next(begun))
    assert rows(straddling) == share(rank, 2, 0)
    for use in (len, list, lambda feed: feed.epoch(0)):
        assert 'rank="auto"' in refusal(lambda: use(silent))
    assert rows(everything) == share(0, 1, 0)
    assert rows(start(rank=rank, world_size=2)) == rows(start(rank="auto", world_size=2)) == share(rank, 2, 0)
    assert 'repeated. Pass rank="auto"' in refusal(lambda: list(start(rank=1 - rank, world_size=2)))
    assert "lost or repeated" in refusal(lambda: len(start(rank=rank, world_size=3)))
    with open(f"{rank}.json", "w") as file:
        json.dump("checked", file)
"""
SPAWN = """
import torch

def main(rank):
    check(rank, lambda: torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2))
    torch.distributed.barrier()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""
FABRIC = """
import lightning

fabric = lightning.Fabric(accelerator="cpu", devices=2)
check(int(os.environ.get("LOCAL_RANK", 0)), fabric.launch)
feed = start(rank="auto")
feed.load_state_dict(feed.state_dict() | {"epoch": 3, "position": 8})
loader = fabric.setup_dataloaders(feed.torch())
assert len(loader) == 3 and len(loader.dataset) == 23
assert rows(loader) + rows(loader) == share(fabric.global_rank, 2, 3, 4)[1:]
loader.sampler.set_epoch(7)
assert rows(loader) == share(fabric.global_rank, 2, 7)
assert 'rank="auto"' in refusal(lambda: list(fabric.setup_dataloaders(start().torch())))
fabric.barrier()
"""
JAX = """
import jax

rank, address = int(sys.argv[1]), "127.0.0.1:29500"
jax.config.update("jax_num_cpu_devices", 3)
check(rank, lambda: jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address))
assert not jax._src.xla_bridge.backends_are_initialized()
assert jax.process_count() == 2 and rows(start(rank="auto")) == share(rank, 2, 0)

os.environ["KERAS_BACKEND"] = "jax"
from keras.distribution import DeviceMesh, LayoutMap, ModelParallel, set_distribution

def rows_with_replicas(count):
    mesh = DeviceMesh((count, 6 // count), ["batch", "model"], jax.devices())
    set_distribution(ModelParallel(layout_map=LayoutMap(mesh), batch_dim_name="batch"))
    return rows(start(rank="auto"))

assert "each replica whole processes, or each process whole replicas" in refusal(lambda: rows_with_replicas(3))
assert rows_with_replicas(1) == share(0, 1, 0) and rows_with_replicas(6) == share(rank, 2, 0)
"""
TENSORFLOW = """
import tensorflow as tf

rank, cluster = int(sys.argv[1]), tf.train.ClusterSpec({"chief": ["127.0.0.1:29500"], "worker": ["127.0.0.1:29501"]})
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, "", ["chief", "worker"][rank], 0)
strategies = []
check(rank, lambda: strategies.append(tf.distribute.MultiWorkerMirroredStrategy(resolver)))
assert rows(batch.numpy() for batch in start(rank="auto").tf_dataset()) == share(rank, 2, 0)
strategies[0].reduce("SUM", strategies[0].run(lambda: tf.constant(1)), axis=None)
"""


@pytest.mark.parametrize(
    ("body", "launches"),
    [(SPAWN, []), (FABRIC, []), (JAX, [[0], [1]]), (TENSORFLOW, [[0], [1]])],
    ids=["spawn", "Fabric", "JAX", "TensorFlow"],
)
def test_a_feed_follows_a_group_made_in_code_or_says_why_not(tmp_path, body, launches):
    assert run(tmp_path, BARE_GROUP + body, *launches) == {"0": "checked", "1": "checked"}


SUBGROUPS = """
import torch

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=3)
with open(f"{rank}.json", "w") as file:
    json.dump(rows(start(rank=rank // 2, world_size=2)) == share(rank // 2, 2, 0), file)
torch.distributed.barrier()
"""


def test_ranks_that_are_given_may_be_those_of_a_subgroup(tmp_path):
    assert run(tmp_path, SUBGROUPS, [0], [1], [2]) == {"0": True, "1": True, "2": True}


LIGHTNING = """
import dataclasses

import lightning
import torch

class Model(lightning.LightningModule):
    def __init__(self, in_hook=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen, self.validated, self.in_hook = [], [], in_hook

    def on_train_end(self):
        self.from_hook = self.in_hook and self.in_hook()

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return (self.weight * batch).mean()

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit(feed, validation=None, checkpoint=None, in_hook=None, **options):
    model = Model(in_hook)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"devices": 2, "max_epochs": 3, "enable_checkpointing": "callbacks" in options} | quiet | options
    trainer = lightning.Trainer(accelerator="cpu", **options)
    trainer.fit(model, feed and feed.torch(), validation and validation.torch(), ckpt_path=checkpoint)
    trainer.strategy.barrier()
    return model

rank = int(os.environ.get("LOCAL_RANK", 0))
feed, one_step, unasked = start(), start(8, rank="auto"), start()
next(iter(feed))
model = fit(feed, one_step, in_hook=lambda: refusal(lambda: list(unasked)))
assert model.seen == share(rank, 2, 0, 1, 2) and len(feed) == 6
# The sanity check comes first.
assert model.validated == share(rank, 2, 0, 1, 2, 3, length=8)
assert 'rank="auto"' in model.from_hook

def firsts(steps, *epochs):
    return [step for epoch in epochs for step in share(rank, 2, epoch)[:steps]]

for limit in (1, 2):
    model = fit(start(rank="auto"), start(rank=rank, world_size=2), limit_train_batches=limit, limit_val_batches=limit)
    assert model.seen == firsts(limit, 0, 1, 2) and model.validated == firsts(limit, 0, 1, 2, 3)

def saver(folder, **options):
    return lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)

fit(start(), callbacks=saver("steps", every_n_train_steps=1))
for step in (3, 4):
    assert fit(start(), checkpoint=f"steps/step={step}.ckpt").seen == share(rank, 2, 0, 1, 2)[step:], step
fit(start(), callbacks=saver("epochs"), limit_train_batches=2)
assert fit(start(), checkpoint="epochs/step=2.ckpt", limit_train_batches=2).seen == firsts(2, 1, 2)

# Reading this in configure_optimizers makes Lightning set up its loaders before it has read the checkpoint.
Model.configure_optimizers = lambda self: torch.optim.SGD([self.weight], 1 / self.trainer.estimated_stepping_batches)
assert fit(start(), checkpoint="steps/step=4.ckpt").seen == share(rank, 2, 0, 1, 2)[4:]

Model.train_dataloader = lambda self: start().torch()
assert fit(None, reload_dataloaders_every_n_epochs=1).seen == share(rank, 2, 0, 1, 2)

# An IterableDataset may take its rank's share by itself.
plain = shmfeed.from_dataloader(torch.utils.data.DataLoader(range(23), 4))
unsure = dataclasses.replace(plain, traits=dataclasses.replace(plain.traits, may_divide_itself=True))
assert 'rank="auto"' in refusal(lambda: fit(shmfeed.start(unsure, workers=0)))
assert sum(map(len, fit(shmfeed.start(plain, workers=0), max_epochs=1).seen)) == 12 - rank

assert fit(start(rank=0, world_size=1)).seen == share(0, 1, 0, 1, 2)
assert fit(start(rank="auto"), devices=1).seen == share(0, 1, 0, 1, 2)
assert "lost or repeated" in refusal(lambda: fit(start(rank=rank, world_size=4)))

# What one rank reads by itself is whole where the feed has no rank, and leaves the Trainer's passes alone.
class OwnLoops(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        assert len(feed) == 3
        if rank == 0:
            assert [sorted(np.concatenate(list(each))) for each in (feed, held_out)] == [list(range(23))] * 2

feed, held_out = start(), start()
model = fit(feed, held_out, callbacks=OwnLoops(), enable_checkpointing=False)
assert model.seen == share(rank, 2, 0, 1, 2) and model.validated[2:] == share(rank, 2, 1, 2, 3)
assert sorted(np.concatenate(list(held_out))) == list(range(23))

class OneReplica(lightning.pytorch.strategies.DDPStrategy):
    distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}

assert fit(start(rank="auto"), strategy=OneReplica()).seen == share(0, 1, 0, 1, 2)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
assert sorted(np.concatenate(list(held_out))) == list(range(23)) and len(list(one_step)[0]) == 4 == len(one_step) * 2
os.environ["RANK"] = str(rank)
assert fit(start(rank="auto"), devices=1).seen == share(0, 1, 0, 1, 2)
with open(f"{rank}.json", "w") as file:
    json.dump("checked", file)
"""


def test_lightning_divides_limits_validates_and_resumes_under_its_own_launcher(tmp_path):
    assert run(tmp_path, LIGHTNING) == {"0": "checked", "1": "checked"}


OTHER_WORLD = """
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Counting(lightning.LightningModule):
    def __init__(self, reads_length=False):
        super().__init__()
        self.counts, self.reads_length = torch.nn.Parameter(torch.zeros(23)), reads_length
        self.validated_at = []

    def training_step(self, batch):
        return -self.counts[batch].sum() * self.trainer.world_size

    def validation_step(self, batch):
        self.validated_at.append(self.counts.tolist())

    def configure_optimizers(self):
        assert not self.reads_length or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1.0)

def fit(model, devices, checkpoint=None, callbacks=()):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = {"max_epochs": 2, "callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    trainer = lightning.Trainer(accelerator="cpu", devices=devices, **quiet, **options)
    trainer.fit(model, feed.torch(), validation.torch(), ckpt_path=checkpoint)
    trainer.strategy.barrier()

rank = int(os.environ.get("LOCAL_RANK", 0))
feed, validation = start(), start(4)
for before, after in ((2, 1), (1, 2)):
    folder, length = f"{before} {rank if before == 1 else 0}", 6 // before
    savers = [ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)]
    savers += [ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)]
    feed.load_state_dict(feed.state_dict() | {"epoch": 0, "position": 0})
    fit(Counting(), before, callbacks=savers)
    for name in ["epoch=0", *(f"step={step}" for step in range(1, length + 2))]:
        for reads_length in (False, True):
            model = Counting(reads_length)
            fit(model, after, f"{folder}/{name}.ckpt")
            in_first_epoch = name in [f"step={step}" for step in range(length)]
            expected = [[1] * 23, [2] * 23] if in_first_epoch else [[2] * 23]
            assert model.validated_at == expected, (before, name, reads_length, model.validated_at)

def generated(generate, batch_size=None):
    source = shmfeed.generator(generate, shards=np.split(np.arange(23), [3, 9]), batched=True)
    return shmfeed.start(shmfeed.Pipeline(source, batch_size, shuffle=False), workers=0)

for batch_size in (None, 4):
    feed = generated(lambda rows: np.split(rows, range(4, len(rows), 4)), batch_size)
    saver = ModelCheckpoint(f"{batch_size}", "{step}", save_top_k=-1, every_n_train_steps=1)
    fit(model := Counting(), 2, callbacks=[saver])
    assert model.validated_at == [[1] * 23, [2] * 23], model.validated_at
    for after, step in ((1, 1), (2, 2)):
        fit(model := Counting(), after, f"{batch_size}/step={step}.ckpt")
        assert model.validated_at == [[1] * 23, [2] * 23], (batch_size, after, model.validated_at)
feed = generated(lambda rows: [rows[rank::2]])
assert "rank=0, world_size=1" in refusal(lambda: fit(Counting(), 2))
with open(f"{rank}.json", "w") as file:
    json.dump("checked", file)
torch.distributed.barrier()
"""


def test_lightning_resumes_and_validates_under_another_world_size(tmp_path):
    assert run(tmp_path, OTHER_WORLD) == {"0": "checked", "1": "checked"}
