"""Real distributed training, on loopback and logical CPU devices.

Each model has one weight for each row, which only that row's gradient moves. The weights then say how often
each row was trained on, after all that the framework did to divide the batches and to join the gradients.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
import pytest
from commands import DEPLOY, loopback_only, script, with_tools

pytestmark = pytest.mark.heavy
ROWS, EPOCHS = 53, 2


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"{module} is not installed")


@pytest.fixture
def offline():
    with loopback_only() as prefix:
        yield prefix


def run_together(folder, *launches):
    """Each launch is a command, and its own variables."""
    with ExitStack() as stack:
        processes = []
        for command, variables in launches:
            environment = with_tools(TF_CPP_MIN_LOG_LEVEL="2", CUDA_VISIBLE_DEVICES="", **variables)
            process = subprocess.Popen(list(map(str, command)), env=environment, cwd=folder)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        assert [process.wait(200) for process in processes] == [0] * len(processes)


def assert_each_row_once_an_epoch(path):
    counts = np.load(path)
    np.testing.assert_allclose(counts, np.arange(1, EPOCHS + 1)[:, None].repeat(ROWS, 1), atol=1e-4, err_msg=path.name)


DDP = f"""
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
table = torch.nn.Embedding.from_pretrained(torch.zeros({ROWS}, 1), freeze=False)
model = torch.nn.parallel.DistributedDataParallel(table)
# DDP averages the ranks' gradients.
optimizer, counts = torch.optim.SGD(model.parameters(), dist.get_world_size()), []
with shmfeed.connect(os.environ["SHMFEED_NAME"], rank="auto") as feed:
    for epoch in range({EPOCHS}):
        for ids in feed.torch():
            optimizer.zero_grad()
            (-model(ids).sum()).backward()
            optimizer.step()
        counts.append(table.weight.detach().numpy()[:, 0].copy())
    np.savez(f"rank{{dist.get_rank()}}", server=feed.stats().pid)
np.save(f"counts{{dist.get_rank()}}", counts)
dist.barrier()
dist.destroy_process_group()
"""


@needs("torch")
def test_torchrun_on_two_nodes_with_a_server_each(tmp_path, offline):
    script(tmp_path / "data.py", f"train = shmfeed.Pipeline(np.arange({ROWS}), 4, shuffle=True)")
    script(tmp_path / "train.py", DDP)
    command = [
        DEPLOY / "torchrun.sh",
        "data:train",
        "--workers",
        1,
        "--",
        "--nnodes",
        2,
        "--nproc-per-node",
        2,
    ]
    command += ["--master-addr", "127.0.0.1", "--master-port", 29500]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run_together(tmp_path, *(([*offline, *command, "--node-rank", node, "train.py"], variables) for node in range(2)))
    servers = [int(np.load(tmp_path / f"rank{rank}.npz")["server"]) for rank in range(4)]
    assert servers[0] == servers[1] != servers[2] == servers[3]
    for rank in range(4):
        assert_each_row_once_an_epoch(tmp_path / f"counts{rank}.npy")


FIT = f"""
with scope:
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding({ROWS}, 1, "zeros")])
    loss = keras.losses.MeanAbsoluteError(reduction="sum")
    model.compile(keras.optimizers.SGD(1.0), loss)
counts = []
note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(model.get_weights()[0][:, 0]))
rows = np.arange({ROWS}, dtype="i4"), np.full(({ROWS}, 1), 100, "f4")
with shmfeed.start(shmfeed.Pipeline(rows, 8, shuffle=True), workers=1) as feed:
    for adapter in sys.argv[1:]:
        model.set_weights([np.zeros(({ROWS}, 1))])
        model.fit(getattr(feed, adapter)(), epochs={EPOCHS}, callbacks=[note], verbose=0)
        np.save(adapter, counts[-{EPOCHS}:])
"""
MIRRORED = """
import keras
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
"""
DATA_PARALLEL = """
from contextlib import nullcontext

import keras

assert len(keras.distribution.list_devices()) == 2
scope = nullcontext()
keras.distribution.set_distribution(keras.distribution.DataParallel())
"""


@needs("tensorflow")
def test_fit_under_mirrored_strategy(tmp_path):
    command = [sys.executable, script(tmp_path / "train.py", MIRRORED + FIT), "keras", "tf_dataset"]
    run_together(tmp_path, (command, {"KERAS_BACKEND": "tensorflow"}))
    assert_each_row_once_an_epoch(tmp_path / "keras.npy")
    assert_each_row_once_an_epoch(tmp_path / "tf_dataset.npy")


@needs("jax")
def test_fit_under_data_parallel_on_jax(tmp_path):
    command = [sys.executable, script(tmp_path / "train.py", DATA_PARALLEL + FIT), "keras"]
    run_together(tmp_path, (command, {"KERAS_BACKEND": "jax", "JAX_NUM_CPU_DEVICES": "2"}))
    assert_each_row_once_an_epoch(tmp_path / "keras.npy")


MULTI_WORKER = f"""
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    weights = tf.Variable(tf.zeros({ROWS}))

@tf.function(reduce_retracing=True)
def step(ids):
    def gradient(ids):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(tf.one_hot(ids, {ROWS}) * weights)
        return tape.gradient(loss, weights)

    weights.assign_sub(strategy.reduce("SUM", strategy.run(gradient, (ids,)), axis=None))

counts = []
with shmfeed.start(shmfeed.Pipeline(np.arange({ROWS}), 4, shuffle=True), workers=1, rank="auto") as feed:
    dataset = strategy.distribute_datasets_from_function(lambda _: feed.tf_dataset())
    for epoch in range({EPOCHS}):
        for ids in dataset:
            step(ids)
        counts.append(weights.numpy())
np.save(f"counts{{strategy.cluster_resolver.task_id}}", counts)
"""


@needs("tensorflow")
def test_a_custom_loop_under_multi_worker_mirrored_strategy(tmp_path, offline):
    command = [*offline, sys.executable, script(tmp_path / "train.py", MULTI_WORKER)]
    cluster = {"worker": [f"127.0.0.1:{port}" for port in (29500, 29501)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)]
    run_together(tmp_path, *((command, {"TF_CONFIG": config}) for config in configs))
    for worker in range(2):
        assert_each_row_once_an_epoch(tmp_path / f"counts{worker}.npy")


KERAS_PROCESSES = f"""
from contextlib import suppress

import jax
import pytest

rank, address = int(sys.argv[1]), "127.0.0.1:29500"
jax.config.update("jax_cpu_collectives_implementation", "gloo")
rows = np.arange({ROWS}, dtype="i4"), np.full(({ROWS}, 1), 100, "f4")

def start(source=rows, batch_size=4, pipeline={{}}, **options):
    return shmfeed.start(shmfeed.Pipeline(source, batch_size, shuffle=True, **pipeline), workers=1, **options)

def ids(batches):
    return [np.asarray(x).tolist() for x, _ in batches]

early, unjoined = start(), start(rank="auto")
too_early, own_share = unjoined.tf_dataset(), ids(start(rank=rank, world_size=2))
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
with pytest.raises(Exception, match=r"Call tf_dataset.. after"):
    list(too_early)
assert ids(unjoined.tf_dataset()) == own_share
import keras
from keras.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel

def fit(name, feed, spread=None, together=1, callbacks=(), give=lambda feed: feed.keras(), **options):
    keras.distribution.set_distribution(spread or DataParallel())
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding({ROWS}, 1, "zeros")])
    loss = keras.losses.MeanAbsoluteError(reduction="sum")
    model.compile(keras.optimizers.SGD(1.0), loss, steps_per_execution=together)
    counts = []
    note = lambda *_: counts.append(np.array(model.weights[0].value.addressable_data(0))[:, 0])
    with feed:
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=note), *callbacks]
        model.fit(give(feed), epochs={EPOCHS}, callbacks=callbacks, verbose=0, **options)
    np.save(f"{{name}} {{rank}}", counts)

def mesh(shape, names):
    return ModelParallel(layout_map=LayoutMap(DeviceMesh(shape, names, jax.devices())), batch_dim_name="batch")

def refusal(action):
    try:
        action()
    except shmfeed.UsageError as error:
        return str(error)
    return "accepted"

devices = jax.local_device_count()
fit("no rank", early, validation_data=start().keras())
fit("odd batches", start(batch_size=3, rank="auto"))
fit("steps together", start(rank=rank, world_size=2), together=3)
uneven = [(rows[0][part], rows[1][part]) for part in np.split(np.arange({ROWS}), [8, 11, 19, 27, 45])]
fit("whole batches", start(shmfeed.batches(uneven), None))
fifths = [(rows[0][part], rows[1][part]) for part in np.array_split(np.arange({ROWS}), 5)]
generated = shmfeed.generator(iter, shards=[fifths[:1], fifths[1:]], batched=True)
fit("generator", shmfeed.start(shmfeed.Pipeline(generated, shuffle=False), workers=0))
fit("one replica", start(rank=rank, world_size=2), mesh((1, 2 * devices), ["batch", "model"]))
fit("batch axis last", start(rank="auto"), mesh((2, devices), ["model", "batch"]))
fit("batch axis first", start(), mesh((2, devices), ["batch", "model"]))

def interrupt(batch, logs):
    if batch == 3:
        raise InterruptedError

for extra in ([keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)], []):
    feed, backup = start(), keras.callbacks.BackupAndRestore(f"backup{{rank}}", save_freq=3)
    with suppress(InterruptedError):
        fit("resumed", feed, callbacks=[backup, feed.keras_callback("position.json"), *extra])

assert "lost or repeated" in refusal(lambda: fit("", start(rank=1 - rank, world_size=2)))
ragged = {{"map_batch": lambda x, y: (x, y.repeat(x[0] + 1, 1))}}
assert "same shape, in map_sample or map_batch" in refusal(lambda: fit("", start(pipeline=ragged)))
fit("one shape", start(pipeline={{"map_batch": lambda x, y: (x, y.repeat(x[0] + 1, 1)[:, :1])}}))
assert "Use feed.keras(), or give the distribution auto_shard_dataset=False" in refusal(start(rank="auto").tf_dataset)
# Only feed.keras() spreads a last batch of three rows over two devices.
if devices == 1:
    fit("divided once", start(rank="auto"), DataParallel(auto_shard_dataset=False), give=lambda feed: feed.tf_dataset())
"""


@needs("jax")
@pytest.mark.parametrize("devices", [1, 2])
def test_fit_under_a_keras_distribution_on_two_processes(tmp_path, offline, devices):
    command = [*offline, sys.executable, script(tmp_path / "train.py", KERAS_PROCESSES)]
    variables = {"KERAS_BACKEND": "jax", "JAX_NUM_CPU_DEVICES": str(devices)}
    run_together(tmp_path, *(([*command, rank], variables) for rank in range(2)))
    results = sorted(tmp_path.glob("*.npy"))
    assert len(results) == 2 * (11 if devices == 1 else 10)
    for path in results:
        assert_each_row_once_an_epoch(path)


KERAS_ON_TORCH = f"""
from contextlib import suppress

import pytest
import torch

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
import keras
from keras.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel, list_devices

one_replica = ModelParallel(layout_map=LayoutMap(DeviceMesh((1, 2), ["batch", "model"], list_devices("cpu"))))
rows = np.eye({ROWS}, dtype="f4"), np.full(({ROWS}, 1), 100, "f4")
# DDP averages the replicas' gradients.
for spread, replicas in ((DataParallel(), 2), (one_replica, 1)):
    keras.distribution.set_distribution(spread)
    model = keras.Sequential([keras.Input(({ROWS},)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(float(replicas)), keras.losses.MeanAbsoluteError(reduction="sum"))
    counts = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(model.get_weights()[0][:, 0].copy()))
    with shmfeed.start(shmfeed.Pipeline(rows, 4, shuffle=True), workers=1) as feed:
        model.fit(feed.keras(), epochs={EPOCHS}, callbacks=[note], verbose=0)
    np.save(f"{{replicas}} {{rank}}", counts)

def interrupt(batch, logs):
    if batch == 4:
        raise InterruptedError

def fit(position_file, *callbacks, weights=None):
    model = keras.Sequential([keras.Input(({ROWS},)), keras.layers.Dense(1, None, False, "zeros")])
    if weights:
        model.load_weights(weights)
    model.compile(keras.optimizers.SGD(2.0), keras.losses.MeanAbsoluteError(reduction="sum"))
    with shmfeed.start(shmfeed.Pipeline(rows, 4, shuffle=True), workers=1) as feed:
        model.fit(feed.keras(), callbacks=[feed.keras_callback(position_file), *callbacks], verbose=0)
    return model.get_weights()[0][:, 0]

# Only one process saves weights. Both write positions for two more steps.
keras.distribution.set_distribution(DataParallel())
for name in ("shared.json", f"own{{rank}}.json"):
    saver = keras.callbacks.ModelCheckpoint("saved.weights.h5", save_weights_only=True, save_freq=3)
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with suppress(InterruptedError):
        fit(name, *([stop] if rank else [saver, stop]))
    torch.distributed.barrier()
    if name != "shared.json":
        with pytest.raises(shmfeed.UsageError, match="different places.*the file of the process that saved them"):
            fit(name, weights="saved.weights.h5")
        name = "own0.json"
    np.testing.assert_allclose(fit(name, weights="saved.weights.h5"), 1, atol=1e-4)
    torch.distributed.barrier()
"""


@needs("torch")
def test_fit_under_a_keras_distribution_on_torch(tmp_path, offline):
    command = [*offline, sys.executable, script(tmp_path / "train.py", KERAS_ON_TORCH)]
    variables = {"KERAS_BACKEND": "torch", "GLOO_SOCKET_IFNAME": "lo"}
    run_together(tmp_path, *(([*command, rank], variables) for rank in range(2)))
    for name in ("1 0", "1 1", "2 0", "2 1"):
        assert_each_row_once_an_epoch(tmp_path / f"{name}.npy")
