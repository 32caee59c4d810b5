"""A restarted fit trains on just what its weights have not seen, however they are trained and saved."""

import json
import runpy
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import ops

import shmfeed

checks = SimpleNamespace(**runpy.run_path(Path(__file__).with_name("keras_checks.py")))
start, seen, steps_of = checks.start, checks.seen, checks.steps_of
not_on_jax = pytest.mark.skipif(keras.backend.backend() == "jax", reason="these train steps are stateful")


class OwnSteps(keras.Sequential):
    """Steps `stepped` so many times for each batch."""

    def train_step(self, data):
        self(data[0], training=True)
        for _ in range(self.times):
            self.stepped.apply([ops.ones_like(weight) for weight in self.trainable_weights], self.trainable_weights)
        return {"loss": ops.zeros(())}


def build(kind):
    layers = [keras.Input((1,)), checks.Recorder(name="recorder"), keras.layers.Dense(1)]
    optimizer = keras.optimizers.SGD(1e-4, gradient_accumulation_steps=3 if kind == "accumulating" else None)
    if kind in ("own optimizer", "twice"):
        model = OwnSteps(layers)
        model.stepped, model.times = optimizer, 1 + (kind == "twice")
        optimizer.build(model.trainable_weights)
        model.compile(optimizer if kind == "twice" else "sgd", jit_compile=False)
        return model
    if kind == "skipping":
        # The first gradients overflow, until the scale has been halved a few times.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0**126)
    model = keras.Sequential(layers)
    model.layers[-1].kernel.assign([[1.0]])
    model.compile(optimizer, "mse")
    return model


def fit(model, folder, *callbacks, stop=None, feed=None, epochs=3, **options):
    """The steps of an uninterrupted fit are returned. Ours comes last, which is the harder order."""
    stopping = [checks.StopAt(stop, checks.interrupt)] if stop else []
    with feed or start() as feed:
        callbacks = [*callbacks, feed.keras_callback(folder / "position.json"), *stopping]
        try:
            model.fit(feed.keras(), epochs=epochs, callbacks=callbacks, verbose=0, **options)
        except InterruptedError:
            assert stop
        return steps_of(feed, 0, 1, 2)


def in_process(**options):
    return shmfeed.start(shmfeed.Pipeline((checks.X, checks.Y), checks.BATCH, shuffle=True), workers=0, **options)


def backup(folder, every):
    return keras.callbacks.BackupAndRestore(folder / "backup", save_freq=every)


def restored(kind, path):
    model = build(kind)
    model.optimizer.build(model.trainable_weights)
    model.load_weights(path)
    return model


def every_variable(model):
    return [*model.weights, *model.optimizer.variables, *getattr(model, "stepped", model.optimizer).variables]


KINDS = ["accumulating", "skipping", *(pytest.param(kind, marks=not_on_jax) for kind in ("own optimizer", "twice"))]


@pytest.mark.parametrize("kind", KINDS)
def test_a_backup_resumes_whatever_steps_the_model_and_however_often(tmp_path, kind):
    # The second run starts in epoch 1 and saves there, where Keras's own file says epoch 0.
    for stop in (6, 2, None):
        model = build(kind)
        expected = fit(model, tmp_path, backup(tmp_path, 1 if stop == 2 else 5), stop=stop)
    assert seen(model) == expected
    if kind == "skipping":
        assert 0 < int(model.optimizer.inner_optimizer.iterations) < len(expected)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_an_older_checkpoint_resumes_at_its_own_step(tmp_path, with_optimizer):
    path = tmp_path / "{epoch}-{batch}.weights.h5"
    fit(build("skipping"), tmp_path, keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=1), stop=7)
    model = restored("skipping", tmp_path / "1-3.weights.h5")
    if not with_optimizer:
        weights, model = model.get_weights(), build("skipping")
        model.set_weights(weights)
    assert fit(model, tmp_path) == seen(model)


def test_weights_saved_after_an_interruption_resume_there(tmp_path):
    model = build("skipping")
    fit(model, tmp_path, stop=6)
    model.save_weights(tmp_path / "last.weights.h5")
    model = restored("skipping", tmp_path / "last.weights.h5")
    assert fit(model, tmp_path, initial_epoch=1) == seen(model)
    assert "save_weights" not in vars(model)


def test_a_whole_saved_model_resumes(tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "last.keras", save_freq=5)
    fit(build("skipping"), tmp_path, saver, stop=7)
    model = keras.saving.load_model(tmp_path / "last.keras", {"Recorder": checks.Recorder})
    assert fit(model, tmp_path, initial_epoch=1) == seen(model)


def test_the_interrupted_model_itself_goes_on(tmp_path):
    model = build("skipping")
    fit(model, tmp_path, stop=6)
    assert fit(model, tmp_path, initial_epoch=1) == seen(model)


@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_weights_saved_unseen_are_placed_by_a_count_that_held_or_refused(tmp_path, kind):
    model, path = build(kind), tmp_path / "unseen.npz"

    class Unseen(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if len(seen(self.model)) == 10:
                np.savez(path, *map(ops.convert_to_numpy, every_variable(self.model)))

    saver = SaveAt(1, lambda model: model.save_weights(tmp_path / "seen.weights.h5"))
    fit(model, tmp_path, Unseen(), saver, stop=11)
    model = build(kind)
    model.optimizer.build(model.trainable_weights)
    with np.load(path) as values:
        for variable, value in zip(every_variable(model), values.values(), strict=True):
            variable.assign(value)
    try:
        assert fit(model, tmp_path, initial_epoch=2) == seen(model)
        assert kind not in ("own optimizer", "twice")
    except shmfeed.UsageError as error:
        assert "does not say which batches" in str(error) and kind not in ("plain", "accumulating")
        assert "Restore weights that model.save, model.save_weights or" in str(error)
        model.load_weights(tmp_path / "seen.weights.h5")
        assert fit(model, tmp_path, initial_epoch=2, feed=in_process()) == seen(model)


def test_a_backup_from_mid_epoch_is_refused_without_its_position(tmp_path):
    fit(build("plain"), tmp_path, backup(tmp_path, 1), stop=6)
    (tmp_path / "position.json").unlink()
    remedy = "does not say which batches.*load the weights yourself, move that file and any backup away.*initial_epoch"
    with pytest.raises(shmfeed.UsageError, match=remedy):
        fit(build("plain"), tmp_path, backup(tmp_path, 1))
    model = restored("plain", tmp_path / "backup" / "latest.weights.h5")
    shutil.rmtree(tmp_path / "backup")
    (tmp_path / "position.json").unlink(missing_ok=True)
    expected = fit(model, tmp_path, backup(tmp_path, 1), initial_epoch=2, feed=in_process())
    assert seen(model) == expected[:6] + expected[8:]


@pytest.mark.parametrize("kind", ["plain", "skipping"])
def test_a_file_of_format_one_is_used_only_where_its_counts_were_right(tmp_path, kind):
    fit(build(kind), tmp_path, backup(tmp_path, 1), stop=10)
    path = tmp_path / "position.json"
    anchors = json.loads(path.read_text())["anchors"]
    anchors = [{key: anchor[key] for key in ("epoch", "iterations", "state")} for anchor in anchors]
    path.write_text(json.dumps({"version": 1, "anchors": anchors, "steps": 0}))
    model = build(kind)
    if kind == "plain":
        assert fit(model, tmp_path, backup(tmp_path, 1)) == seen(model)
    else:
        with pytest.raises(shmfeed.UsageError, match="does not say which batches"):
            fit(model, tmp_path, backup(tmp_path, 1))


def test_a_backup_resumes_under_another_world_size(tmp_path):
    pipeline = shmfeed.Pipeline((checks.X, checks.Y), checks.BATCH, shuffle=True)
    fit(build("plain"), tmp_path, backup(tmp_path, 1), stop=1, feed=shmfeed.start(pipeline, rank=0, world_size=2))
    model = build("plain")
    expected = fit(model, tmp_path, backup(tmp_path, 1))
    # The other rank had the second batch.
    assert seen(model) == expected[:1] + expected[2:]


@pytest.mark.parametrize("remedy", ["model.save_weights", "as many ranks as before"])
def test_a_count_of_steps_is_refused_under_another_world_size(tmp_path, remedy):
    one_of_two = partial(in_process, rank=0, world_size=2)
    model, path = build("plain"), tmp_path / "saved.weights.h5"
    halves = fit(model, tmp_path, SaveAt(2, lambda model: model.save_weights(path)), stop=3, feed=one_of_two())
    with pytest.raises(shmfeed.UsageError, match=f"steps of 2 ranks, and there are now 1.*{remedy}"):
        fit(model, tmp_path, initial_epoch=1, feed=in_process())
    if remedy == "model.save_weights":
        model.load_weights(path)
        expected = halves[:2] + fit(model, tmp_path, initial_epoch=1, feed=in_process())[4:]
    else:
        expected = fit(model, tmp_path, initial_epoch=1, feed=one_of_two())
    assert seen(model) == expected


def test_mixed_float16_resumes_in_mid_epoch(tmp_path):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        for stop in (6, None):
            model = checks.recording()
            expected = fit(model, tmp_path, backup(tmp_path, 1), stop=stop)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) and seen(model) == expected


@pytest.mark.parametrize("together", [1, 2])
def test_joined_epochs_of_a_generator_resume(tmp_path, together):
    batches = list(zip(np.split(checks.X, 6), np.split(checks.Y, 6), strict=True))
    source = shmfeed.generator(lambda: iter(batches))
    for stop in (8 // together, None):
        model = checks.recording(steps_per_execution=together)
        feed = start(source, None, shuffle=False)
        expected = fit(model, tmp_path, backup(tmp_path, 2), stop=stop, feed=feed, steps_per_epoch=4)
    assert seen(model) == expected[:12]


@pytest.mark.parametrize("listed", [True, False], ids=["in a list", "in a dict"])
def test_the_position_is_after_the_whole_of_an_execution(tmp_path, listed):
    path = tmp_path / "position.json"
    with start(batch_size=3) as feed, pytest.raises(InterruptedError):
        ours, stop = feed.keras_callback(path), keras.callbacks.Callback()
        stop.on_train_batch_begin = lambda step, logs: step == 6 and checks.interrupt()
        model = checks.recording(steps_per_execution=3)
        model.fit(feed.keras(), callbacks=[ours, stop] if listed else {"ours": ours, "stop": stop}, verbose=0)
    model = checks.recording(steps_per_execution=3)
    with start(batch_size=3) as feed:
        model.fit(feed.keras(), callbacks=[feed.keras_callback(path)], verbose=0)
        assert seen(model) == steps_of(feed, 0)[6:]


@pytest.mark.parametrize(("source", "steps"), [("generator", None), ("generator", 5), ("rows", 3), ("rows", 5)])
def test_an_interrupted_epoch_of_joined_ones_is_only_finished(tmp_path, source, steps):
    batches = list(zip(np.split(checks.X, 6), np.split(checks.Y, 6), strict=True))
    # The first two stops are in one epoch of Keras's.
    for stop in (1, 1, 2, None):
        model = checks.recording()
        feed = start(shmfeed.generator(lambda: iter(batches)), None, False) if source == "generator" else start()
        expected = fit(model, tmp_path, backup(tmp_path, 1), stop=stop, feed=feed, steps_per_epoch=steps, epochs=2)
    assert seen(model) == expected[: 2 * (steps or 6)]


@pytest.mark.parametrize("steps", [None, checks.STEPS])
def test_the_rest_of_an_epoch_may_be_shorter_than_one_execution(steps):
    model = checks.recording(steps_per_execution=2)
    with start() as feed:
        feed.load_state_dict(feed.state_dict() | {"position": 3 * checks.BATCH})
        model.fit(feed.keras(), epochs=2, steps_per_epoch=steps, verbose=0)
        assert seen(model) == steps_of(feed, 0, 1)[3:]


def nested():
    inner = keras.Sequential([keras.Input((1,)), checks.Recorder(name="recorder"), keras.layers.Dense(1)])
    head = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model = keras.Sequential([keras.Input((1,)), inner, head])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    return model, inner, head


class SaveAt(keras.callbacks.Callback):
    def __init__(self, step, save):
        self.step, self.save = step, save

    def on_train_batch_end(self, batch, logs=None):
        if batch + 1 == self.step:
            self.save(self.model)


@pytest.mark.parametrize("way", ["part", "function"])
def test_weights_saved_by_a_part_or_a_function_resume_without_their_optimizer(tmp_path, way):
    path = tmp_path / "saved.keras"
    saver = SaveAt(2, lambda model: keras.saving.save_model(model.layers[0] if way == "part" else model, path))
    fit(nested()[0], tmp_path, saver, stop=3)
    assert len(json.loads((tmp_path / "position.json").read_text())["saves"]) == 1
    model, inner, _ = nested()
    loaded = keras.saving.load_model(path, {"Recorder": checks.Recorder}, compile=False)
    (inner if way == "part" else model).set_weights(loaded.get_weights())
    assert fit(model, tmp_path) == seen(inner)
    assert "save_weights" not in vars(inner)


@pytest.mark.parametrize("remedy", ["parts that were saved together", "move that file away and pass initial_epoch"])
def test_parts_from_different_steps_are_refused(tmp_path, remedy):
    def save_parts(model):
        for index, part in enumerate(model.layers):
            part.save_weights(tmp_path / f"{index} at {len(seen(model.layers[0]))}.weights.h5")

    fit(nested()[0], tmp_path, SaveAt(1, save_parts), SaveAt(2, save_parts), stop=3, feed=in_process())
    model, inner, head = nested()
    inner.load_weights(tmp_path / "0 at 1.weights.h5")
    head.load_weights(tmp_path / "1 at 2.weights.h5")
    with pytest.raises(shmfeed.UsageError, match=f"saved at different steps.*{remedy}"):
        fit(model, tmp_path, feed=in_process())
    if "together" in remedy:
        head.load_weights(tmp_path / "1 at 1.weights.h5")
        assert fit(model, tmp_path, feed=in_process()) == seen(inner)
    else:
        (tmp_path / "position.json").unlink()
        expected = fit(model, tmp_path, initial_epoch=1, feed=in_process())
        assert seen(inner) == expected[:1] + expected[4:]


@pytest.mark.parametrize("goes_back", [False, True])
def test_after_stop_training_the_same_feed_follows_the_weights(tmp_path, goes_back):
    model, path = build("plain"), tmp_path / "saved.weights.h5"
    with start() as feed:
        callbacks = [feed.keras_callback(tmp_path / "position.json")]
        saver = SaveAt(2, lambda model: model.save_weights(path))
        model.fit(feed.keras(), callbacks=[*callbacks, saver, checks.StopAt(3)], verbose=0)
        if goes_back:
            model.load_weights(path)
        model.fit(feed.keras(), callbacks=callbacks, verbose=0)
        assert seen(model) == (steps_of(feed, 0) if goes_back else steps_of(feed, 0)[:3] + steps_of(feed, 1))
