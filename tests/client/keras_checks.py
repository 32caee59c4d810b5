"""What reaches the train step, on the backend that KERAS_BACKEND names."""

import collections
import itertools
import os
import pickle
import signal

import keras
import numpy as np
import pytest
from keras import ops

import shmfeed

VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
ROWS, BATCH, STEPS = 30, 8, 4
X = np.arange(ROWS, dtype="float32")[:, None]
Y = (np.arange(ROWS) % 2).astype("float32")


class Recorder(keras.layers.Layer):
    """Notes, inside the compiled step, how often each row is in each training batch."""

    def build(self, shape):
        self.log = self.add_weight((64, ROWS), "zeros", trainable=False, autocast=False)
        self.steps = self.add_weight((), "zeros", trainable=False, autocast=False)

    def call(self, x, training=False):
        if training:
            rows = ops.sum(ops.one_hot(ops.cast(x[:, 0], "int32"), ROWS), 0)
            self.log.assign_add(ops.one_hot(ops.cast(self.steps, "int32"), 64)[:, None] * rows[None])
            self.steps.assign_add(1)
        return x

    def compute_output_shape(self, shape):
        return shape


def recording(**options):
    if options.get("steps_per_execution", 1) > 1 and keras.backend.backend() == "torch" and VERSION < (3, 16):
        pytest.skip("this Keras refuses steps_per_execution on torch")
    model = keras.Sequential([keras.Input((1,)), Recorder(name="recorder"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse", **options)
    return model


def seen(model):
    log, steps = (ops.convert_to_numpy(weight) for weight in model.get_layer("recorder").weights)
    return [np.repeat(np.arange(ROWS), row.astype(int)).tolist() for row in log[: int(steps)]]


def steps_of(feed, *epochs):
    return [sorted(batch[0][:, 0].astype(int).tolist()) for epoch in epochs for batch in feed.epoch(epoch)]


def start(source=(X, Y), batch_size=BATCH, shuffle=True, **options):
    return shmfeed.start(shmfeed.Pipeline(source, batch_size, shuffle=shuffle, **options), workers=1)


class StopAt(keras.callbacks.Callback):
    def __init__(self, steps, action=None):
        self.left, self.action = steps, action

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            self.model.stop_training = True
            if self.action:
                self.action()


@pytest.mark.parametrize("batch_size", [BATCH, 64])
def test_each_keras_epoch_is_one_of_ours_with_validation(batch_size):
    model = recording()
    with start(batch_size=batch_size) as feed:
        data = feed.keras()
        model.fit(data, epochs=3, validation_data=data, verbose=0)
        assert seen(model) == steps_of(feed, 0, 1, 2)
        assert sorted(sum(steps_of(feed, 1), [])) == list(range(ROWS))  # noqa: RUF017
        assert steps_of(feed, 0) != steps_of(feed, 1) or batch_size > ROWS


def test_fits_go_on_from_initial_epoch_or_the_last_trained():
    model = recording()
    with start() as feed:
        model.fit(feed.keras(), initial_epoch=2, epochs=4, steps_per_epoch=STEPS, verbose=0)
        data = feed.keras()
        for _ in range(2):
            model.fit(data, epochs=1, verbose=0)
        model.fit(data, epochs=5, callbacks=[StopAt(6)], verbose=0)
        model.fit(data, epochs=1, verbose=0)
        assert seen(model) == steps_of(feed, 2, 3, 4, 5, 6, 7)[:22] + steps_of(feed, 8)


def test_early_stopping_leaves_the_next_epoch_for_the_next_fit():
    model = recording()
    with start() as feed:
        stop = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=1)
        epochs = len(model.fit(feed.keras(), epochs=9, callbacks=[stop], verbose=0).epoch)
        model.fit(feed.keras(), verbose=0)
        assert epochs < 9 and seen(model) == steps_of(feed, *range(epochs + 1))


@pytest.mark.parametrize("steps", [3, 7])
def test_other_steps_per_epoch_join_our_epochs_end_to_end(steps):
    model = recording()
    with start() as feed:
        model.fit(feed.keras(), initial_epoch=1, epochs=4, steps_per_epoch=steps, verbose=0)
        model.fit(feed.keras(), epochs=2, steps_per_epoch=steps, callbacks=[StopAt(2)], verbose=0)
        model.fit(feed.keras(), steps_per_epoch=steps, verbose=0)
        assert seen(model) == steps_of(feed, *range(10))[steps : 5 * steps + 2]


@pytest.mark.parametrize("together", [2, 3, 16])
def test_steps_per_execution(together):
    model = recording(steps_per_execution=together)
    with start() as feed:
        model.fit(feed.keras(), epochs=2, verbose=0)
        model.fit(feed.keras(), epochs=2, steps_per_epoch=5, verbose=0)
        rounded = -(-5 // together) * together
        assert seen(model) == steps_of(feed, *range(12))[: 2 * STEPS + 2 * rounded]


def test_a_fit_that_is_stopped_has_trained_its_whole_last_execution():
    model = recording(steps_per_execution=3)
    with start() as feed:
        model.fit(feed.keras(), steps_per_epoch=9, callbacks=[StopAt(2)], verbose=0)
        model.fit(feed.keras(), steps_per_epoch=3, verbose=0)
        assert seen(model) == steps_of(feed, 0, 1, 2)[:9]


@pytest.mark.parametrize("steps", [None, 5])
def test_epochs_of_unknown_length_join_end_to_end(steps):
    def uneven():
        for start in range(0, 6 * int(shmfeed.rng().integers(3, 6)), 6):
            yield X[start : start + 6], Y[start : start + 6]

    model = recording()
    with start(shmfeed.generator(uneven), None, shuffle=False) as feed:
        model.fit(feed.keras(), initial_epoch=1, epochs=4, steps_per_epoch=steps, verbose=0)
        model.fit(feed.keras(), steps_per_epoch=steps, verbose=0)
        each = steps or len(steps_of(feed, 0))
        assert len({len(steps_of(feed, epoch)) for epoch in range(6)}) > 1
        model.fit(feed.keras(), initial_epoch=7, epochs=8, steps_per_epoch=steps, verbose=0)
        expected = steps_of(feed, *range(14))
        assert seen(model) == expected[each : 5 * each] + expected[7 * each : 8 * each]


def test_an_endless_generator_is_evaluated_for_the_steps_given():
    model, source = recording(), shmfeed.generator(lambda: itertools.cycle([(X[:8], Y[:8]), (X[8:16], Y[8:16])]))
    model.optimizer.learning_rate = 0.0
    with start(source, None, shuffle=False) as feed:
        expected = model.evaluate(X[:8], Y[:8], verbose=0)
        assert model.evaluate(feed.keras(), steps=1, verbose=0) == pytest.approx(expected, 1e-4)
        history = model.fit(X, Y, epochs=2, validation_data=feed.keras(), validation_steps=1, verbose=0).history
        assert history["val_loss"] == pytest.approx([expected] * 2, 1e-4)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only TensorFlow has tensors of text")
@pytest.mark.parametrize("kind", ["U", "O"])
def test_text_reaches_the_model(kind):
    words = keras.Input((), dtype="string")
    model = keras.Model(words, keras.layers.StringLookup(vocabulary=["a", "né"])(words))
    with start(np.array(["a", "né", "c"] * 5).astype(kind), shuffle=False) as feed:
        assert model.predict(feed.keras(), verbose=0).tolist() == [1, 2, 0] * 5


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only TensorFlow has a signature")
@pytest.mark.parametrize(("first", "later"), [("i4", 2**40), ("f4", 2**24 + 1), ("f8", 2**53 + 1), ("i8", 0.5)])
def test_a_later_batch_is_never_cast_to_other_values(first, later):
    batches = [np.ones((2, 1), first)] * 9 + [np.full((2, 1), later)]
    with start(shmfeed.batches(batches), None, shuffle=False) as feed, pytest.raises(Exception, match="was told"):
        keras.Sequential([keras.layers.Identity()]).predict(feed.keras(), verbose=0)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only TensorFlow has a signature")
@pytest.mark.parametrize("values", [np.array([2**53 + 1]), np.array([2**64 - 1], "u8"), np.array([0.1])])
def test_wide_values_reach_the_step_as_they_are(values):
    class Echo(keras.Model):
        def predict_step(self, data):
            return data[0]

    with start(values, shuffle=False) as feed:
        assert Echo().predict(feed.keras(), verbose=0).tolist() == values.tolist()


def test_evaluate_and_predict_read_epoch_zero_in_order():
    model = recording()
    with start(shuffle=False) as feed, start() as shuffled, start(X, shuffle=False) as inputs:
        for _ in range(2):
            np.testing.assert_allclose(model.predict(feed.keras(), verbose=0), model.predict(X, verbose=0), 1e-5)
            whole = model.evaluate(X, Y, verbose=0)
            assert model.evaluate(shuffled.keras(), verbose=0) == pytest.approx(whole, 1e-4)
        assert len(model.predict(inputs.keras(), verbose=0)) == ROWS
        model.optimizer.learning_rate = 0.0
        history = model.fit(X, Y, epochs=3, validation_data=shuffled.keras(), validation_steps=2, verbose=0)
        x, y = map(np.concatenate, zip(*list(shuffled.epoch(0))[:2], strict=True))
        assert history.history["val_loss"] == pytest.approx([model.evaluate(x, y, verbose=0)] * 3, 1e-4)
        with pytest.raises(shmfeed.UsageError, match="shuffles"):
            model.predict(shuffled.keras(), verbose=0)


@pytest.mark.parametrize("form", ["tuple", "dict"])
def test_several_inputs_and_weights_give_the_loss_of_plain_arrays(form):
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    output = keras.layers.Dense(1)(keras.layers.Concatenate()(list(inputs.values())))
    model = keras.Model(inputs if form == "dict" else list(inputs.values()), output)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x = {"b": X * X / 30, "a": X} if form == "dict" else (X, X * X / 30)
    weights = np.where(Y == 1, 5, 2).astype("float32")
    expected = model.evaluate(x, Y, sample_weight=weights, verbose=0)
    with start((x, Y, weights)) as weighted, start((x, Y)) as plain:
        assert model.fit(weighted.keras(), verbose=0).history["loss"] == pytest.approx([expected], 1e-4)
        history = model.fit(plain.keras(), class_weight={0: 2, 1: 5}, verbose=0)
        assert history.history["loss"] == pytest.approx([expected], 1e-4)


def test_targets_workers_and_pickling_are_refused():
    with start() as feed:
        with pytest.raises(ValueError, match="should not be passed"):
            recording().fit(feed.keras(), Y, verbose=0)
        with pytest.raises(shmfeed.UsageError, match=r"workers of its own.*shmfeed.start\(pipeline, workers=N\)"):
            feed.keras().workers = 2
        with pytest.raises(shmfeed.UsageError, match="cannot be pickled"):
            pickle.dumps(feed.keras())
    with shmfeed.start(shmfeed.Pipeline((X, Y), BATCH, shuffle=True), workers=2) as feed:
        (model := recording()).fit(feed.keras(), verbose=0)
        assert seen(model) == steps_of(feed, 0) and len(feed.stats().worker_pids) == 2


def test_a_plain_feed_is_refused_with_the_remedy():
    with start() as feed:
        with pytest.raises(ValueError, match=r"pass on its keras\(\)"):
            recording().fit(feed, verbose=0)
        (model := recording()).fit(feed.keras(), verbose=0)
        assert seen(model) == steps_of(feed, 0)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only TensorFlow has a signature")
def test_an_axis_that_varies_late_is_declared_in_the_input():
    def sums(width):
        inputs = keras.Input((width,))
        with start(shmfeed.batches([np.ones((1, 2), "f4")] * 9 + [np.ones((1, 3), "f4")]), None, False) as feed:
            return keras.Model(inputs, ops.sum(inputs, 1)).predict(feed.keras(), verbose=0).tolist()

    with pytest.raises(Exception, match=r"Declare the axes that vary as None in the model's keras\.Input"):
        sums(2)
    assert sums(None) == [2] * 9 + [3]


@pytest.mark.parametrize("version", ["2.15.0", "3.7.0"])
def test_an_older_keras_is_sent_to_tf_dataset(monkeypatch, tmp_path, version):
    monkeypatch.setattr(keras, "__version__", version)
    with start() as feed:
        for adapter in (feed.keras, lambda: feed.keras_callback(tmp_path / "position.json")):
            with pytest.raises(shmfeed.UsageError, match=rf"3.8 or later, and this is Keras {version}.*tf_dataset"):
                adapter()


def test_another_dataset_is_still_shuffled_by_keras():
    class Own(keras.utils.PyDataset):
        num_batches = ROWS

        def __getitem__(self, index):
            return X[index : index + 1], Y[index : index + 1]

    model = recording()
    with start() as feed:
        model.fit(Own(), validation_data=feed.keras(), verbose=0)
    assert sorted(seen(model)) == [[row] for row in range(ROWS)] != seen(model)


@pytest.mark.skipif(not hasattr(keras.config, "set_max_steps_per_epoch"), reason="this Keras has no such cap")
@pytest.mark.filterwarnings("ignore:Limiting steps_per_epoch")
def test_the_global_cap_on_steps_is_one_more_steps_per_epoch():
    model = recording()
    keras.config.set_max_steps_per_epoch(3)
    try:
        with start() as feed:
            model.fit(feed.keras(), epochs=3, verbose=0)
            assert seen(model) == steps_of(feed, 0, 1, 2)[:9]
    finally:
        keras.config.set_max_steps_per_epoch(None)


def test_an_axis_may_vary_after_many_equal_batches():
    samples = [(np.ones((3 if row < 26 else row - 20, 2), "float32"), Y[row]) for row in range(ROWS)]
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with start(shmfeed.samples(samples), 2, shuffle=False, pad=0) as feed:
        model.fit(feed.keras(), verbose=0)
    assert int(model.optimizer.iterations) == 15


def test_skipped_rows_shorten_their_batch():
    def spoil(x, y):
        if x[0] == 5:
            raise ValueError("bad")
        return x, y

    model = recording()
    with start(map_sample=spoil, on_error="skip") as feed:
        model.fit(feed.keras(), verbose=0)
    assert sorted(row for step in seen(model) for row in step) == [row for row in range(ROWS) if row != 5]


def test_errors_and_a_dead_server_end_a_fit():
    def fail(x, y):
        if 29 in x:
            raise KeyError("no such class")
        return x, y

    with start(map_batch=fail, shuffle=False) as feed, pytest.raises(Exception, match="no such class"):
        recording().fit(feed.keras(), verbose=0)
    with start() as feed, pytest.raises(Exception, match="is gone"):
        pid = feed.stats().pid
        kill = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.kill(pid, signal.SIGKILL))
        recording().fit(feed.keras(), epochs=9, callbacks=[kill], verbose=0)


def interrupt():
    raise InterruptedError


@pytest.mark.parametrize(("every", "stop"), [(3, 8), (2, 7), (2, 9), ("epoch", 6), (5, 2)])
def test_a_restarted_fit_trains_on_what_its_weights_have_not_seen(tmp_path, every, stop):
    def fit(*extra):
        model = recording()
        with start() as feed:
            backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=every)
            callbacks = [feed.keras_callback(tmp_path / "position.json"), backup, *extra]
            model.fit(feed.keras(), epochs=3, callbacks=callbacks, verbose=0)
            return seen(model), steps_of(feed, 0, 1, 2)

    with pytest.raises(InterruptedError):
        fit(StopAt(stop, interrupt))
    # The recorder's log is part of the weights, so it spans both runs.
    got, expected = fit()
    assert got == expected


def test_the_callback_alone_resumes_after_the_last_batch_trained(tmp_path):
    with start() as feed, pytest.raises(InterruptedError):
        callbacks = [feed.keras_callback(tmp_path / "position.json"), StopAt(6, interrupt)]
        recording().fit(feed.keras(), epochs=3, callbacks=callbacks, verbose=0)
    model = recording()
    with start() as feed:
        model.fit(feed.keras(), epochs=2, callbacks=[feed.keras_callback(tmp_path / "position.json")], verbose=0)
        assert seen(model) == steps_of(feed, 1, 2)[2:]


def test_read_by_hand_it_gives_an_epoch_for_each_pass():
    with start() as feed:
        data = feed.keras()
        assert len(data) == STEPS and len(data[2][0]) == BATCH
        passes = [sorted(x[:, 0].astype(int).tolist()) for _ in range(2) for x, _ in data]
        assert passes == steps_of(feed, 0, 1)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="the other backends' processes do not import torch")
def test_a_feed_that_passes_for_a_dataloader_is_refused_with_the_remedy():
    import torch

    model, dataset = recording(), torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    with shmfeed.start(shmfeed.from_dataloader(torch.utils.data.DataLoader(dataset, BATCH, True)), workers=0) as feed:
        for loader in (feed, feed.torch()):
            for use in (model.fit, model.predict, lambda data: model.fit(feed.keras(), validation_data=data)):
                with pytest.raises(shmfeed.UsageError, match=r"feed\.keras\(\)"):
                    use(loader)
        model.fit(feed.keras(), epochs=2, verbose=0)
        assert seen(model) == [sorted(x[:, 0].int().tolist()) for epoch in (0, 1) for x, _ in feed.epoch(epoch)]


def test_real_data_trains_as_it_does_from_memory(corpus):
    def model():
        keras.utils.set_random_seed(0)
        built = keras.Sequential([keras.Input((64, 64, 3)), keras.layers.Flatten(), keras.layers.Dense(1)])
        built.compile(keras.optimizers.SGD(0.005), keras.losses.BinaryCrossentropy(from_logits=True))
        return built

    rows = shmfeed.arrays(corpus / "hdf5" / "train_catvnoncat.h5", ("train_set_x", "train_set_y"))
    fed, direct = model(), model()
    with start(rows, 32, map_batch=lambda x, y: (x / np.float32(255) - 0.5, y)) as feed:
        losses = fed.fit(feed.keras(), epochs=12, verbose=0).history["loss"]
        for epoch in range(12):
            for x, y in list(feed.epoch(epoch)):
                direct.train_on_batch(x, y)
    for one, other in zip(fed.get_weights(), direct.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("form", ["collated", "namedtuple"])
def test_batches_of_other_forms_reach_the_model_as_tuples(form):
    Pair = collections.namedtuple("Pair", "x y")

    def collate(samples):
        return [np.stack([x for x, _ in samples]), [y for _, y in samples], None]

    model = recording()
    with start(**{"collate": collate} if form == "collated" else {"map_sample": Pair}) as feed:
        model.fit(feed.keras(), epochs=2, verbose=0)
        assert seen(model) == steps_of(feed, 0, 1)
