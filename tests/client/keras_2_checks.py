"""Models of Keras 2, which is `tf_keras`, beside Keras 3. They are sent to `tf_dataset()`, and are right with it."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import shmfeed

ROWS, STEPS = 30, 4
X = np.arange(ROWS, dtype="float32")[:, None]
Y = (np.arange(ROWS) % 2).astype("float32")


def recording(**options):
    """A model, and the list to which it adds the rows of each training batch."""
    seen = []

    class Recorder(tf_keras.Sequential):
        def train_step(self, data):
            tf.numpy_function(lambda x: seen.append(x[:, 0].tolist()), [data[0]], [])
            return super().train_step(data)

    model = Recorder([tf_keras.layers.Dense(1, input_shape=(1,))])
    model.compile(tf_keras.optimizers.SGD(0.0), "mse", **options)
    return model, seen


def start(source=(X, Y), batch_size=8, shuffle=True):
    return shmfeed.start(shmfeed.Pipeline(source, batch_size, shuffle=shuffle), workers=1)


def steps_of(feed, epochs):
    return [x[:, 0].tolist() for epoch in range(epochs) for x, _ in feed.epoch(epoch)]


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_feed_keras_points_to_tf_dataset(method):
    model, seen = recording()
    with start() as feed, pytest.raises(shmfeed.UsageError, match=r"Keras 2.*tf_dataset\(\)"):
        getattr(model, method)(feed.keras(), verbose=0)
    assert not seen


def test_so_do_validation_and_the_callback(tmp_path):
    model, seen = recording()
    with start() as feed:
        with pytest.raises(shmfeed.UsageError, match=r"keras_callback\(\) needs.*tf_dataset\(\)"):
            model.fit(feed.tf_dataset(), callbacks=[feed.keras_callback(tmp_path / "position.json")], verbose=0)
        assert not seen
        with pytest.raises(shmfeed.UsageError, match=r"Keras 2.*tf_dataset\(\)"):
            model.fit(X, Y, validation_data=feed.keras(), verbose=0)


@pytest.mark.parametrize("together", [1, 3])
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": STEPS}, {"class_weight": {0: 1, 1: 2}}], ids=str)
def test_tf_dataset_gives_every_row_once_an_epoch(together, options):
    model, seen = recording(steps_per_execution=together)
    with start() as feed, start() as held_out:
        history = model.fit(feed.tf_dataset(), epochs=3, validation_data=held_out.tf_dataset(), verbose=0, **options)
        model.fit(feed.tf_dataset(), verbose=0, **options)
        assert seen == steps_of(feed, 4)
    assert history.history["val_loss"] == pytest.approx([model.evaluate(X, Y, verbose=0)] * 3, 1e-4)


def test_tf_dataset_repeated_joins_epochs_end_to_end():
    model, seen = recording()
    with start() as feed:
        model.fit(feed.tf_dataset().repeat(), epochs=3, steps_per_epoch=3, verbose=0)
        assert seen == steps_of(feed, 3)[:9]


def test_tf_dataset_gives_every_batch_of_epochs_that_differ_in_length():
    def uneven():
        for row in range([3, 6, 2, 5][shmfeed.epoch() % 4]):
            yield X[row : row + 1], Y[row : row + 1]

    model, seen = recording()
    with start(shmfeed.generator(uneven), None, shuffle=False) as feed:
        model.fit(feed.tf_dataset().prefetch(2), epochs=4, verbose=0)
        assert seen == steps_of(feed, 4) and len(seen) == 16


def test_tf_dataset_predicts_in_order():
    model, _ = recording()
    with start(shuffle=False) as feed:
        np.testing.assert_allclose(model.predict(feed.tf_dataset(), verbose=0), model.predict(X, verbose=0), 1e-5)


def test_tf_dataset_goes_on_from_a_saved_position():
    model, seen = recording()
    with start() as feed:
        feed.load_state_dict(feed.state_dict() | {"position": 24})
        model.fit(feed.tf_dataset(), epochs=3, verbose=0)
        assert seen == steps_of(feed, 3)[3:]
