"""Each row of the guide's table for tf.data gives what tf.data gives, and the adapters' remedies work."""

import numpy as np
import pytest
from remedies.following import plain, read, started
from remedies.guide import Rows

import shmfeed

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.heavy
Dataset = tf.data.Dataset
X, Y = np.arange(24).reshape(12, 2), np.arange(12)
RAGGED = [(np.arange(length), np.arange(length) + 5) for length in (1, 3, 2)]
row = Rows("tf.data")


def run(code, **names):
    return eval(code, {name: getattr(shmfeed, name) for name in shmfeed.__all__} | names)


def options(code, **names):
    return run(f"dict({code})", **names)


def values(dataset):
    return plain(list(dataset.as_numpy_iterator()))


def slices():
    return Dataset.from_tensor_slices(Y)


def generated(fn, shape):
    return Dataset.from_generator(fn, output_signature=tf.TensorSpec(shape, tf.int64))


def ragged():
    return Dataset.from_generator(lambda: RAGGED, output_signature=(tf.TensorSpec([None], tf.int64),) * 2)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@row("from_tensor_slices((x, y))")
def _(pair, from_file):
    np.savez("xy.npz", x=X, y=Y)
    for source in run(pair, x=X, y=Y), run(from_file, path="xy.npz", keys=("x", "y")):
        assert read(source, 5) == values(Dataset.from_tensor_slices((X, Y)).batch(5))


@row("from_generator(fn)")
def _(of_samples, of_batches):
    assert read(run(of_samples, fn=lambda: iter(X)), 5) == values(generated(lambda: X, [2]).batch(5))
    assert read(run(of_batches, fn=lambda: iter(X))) == values(generated(lambda: X, [2]))


@row("interleave over files")
def _(in_turns, one_after_another):
    def load(path):
        return np.load(path)

    def fn(path):
        yield from load(path)[:, None]

    def interleaved(width):
        def rows(path):
            return Dataset.from_tensor_slices(tf.ensure_shape(tf.numpy_function(load, [path], tf.int64), [None]))

        return values(Dataset.from_tensor_slices(paths).interleave(rows, cycle_length=width).batch(5))

    paths = ["0.npy", "1.npy", "2.npy"]
    for path, part in zip(paths, np.split(Y, [2, 8]), strict=True):
        np.save(path, part)
    assert read(run(in_turns, fn=fn, paths=paths), 5) == interleaved(3)
    assert read(run(one_after_another, load=load, paths=paths), 5) == interleaved(1)


@row("shuffle(buffer)")
def _(shuffle):
    for epochs in read(Y, 12, epochs=2, **options(shuffle)), values(slices().shuffle(12, seed=1).batch(12).repeat(2)):
        assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == plain(Y)


@row("map before or after batch")
def _(before, after):
    def reverse(x):
        return x[::-1]

    assert read(X, 5, **{before: reverse}) == values(Dataset.from_tensor_slices(X).map(reverse).batch(5))
    assert read(X, 5, **{after: reverse}) == values(Dataset.from_tensor_slices(X).batch(5).map(reverse))


@row("batch(n, drop_remainder=True)")
def _(dropping):
    assert read(Y, **options(dropping, n=5)) == values(slices().batch(5, drop_remainder=True))


@row("padded_batch(n, padding_values=values)")
def _(padding, default):
    source, pads = shmfeed.samples(RAGGED), (np.int64(1), np.int64(-100))
    assert read(source, **options(padding, n=2, values=pads)) == values(ragged().padded_batch(2, padding_values=pads))
    assert read(source, 2, **options(default)) == values(ragged().padded_batch(2))


@row("ragged_batch(n)")
def _(listing):
    expected = [batch.to_list() for batch, _ in ragged().ragged_batch(2)]
    assert read(shmfeed.samples([first for first, _ in RAGGED]), **options(listing, n=2)) == expected


@row("rebatch(n)")
def _(size):
    assert read(shmfeed.batches(X), **options(size, n=5)) == values(Dataset.from_tensor_slices(X).rebatch(5))


@row("take(n), skip(n), before batch")
def _(take, skip):
    assert read(run(take, source=shmfeed.rows(Y), n=7), 5) == values(slices().take(7).batch(5))
    assert read(run(skip, source=shmfeed.rows(Y), n=4), 5) == values(slices().skip(4).batch(5))


@row("window(n, shift, drop_remainder=True)")
def _(sliding, _, no_shift):
    def windows(shift):
        return values(slices().window(5, shift, drop_remainder=True).flat_map(lambda rows: rows.batch(5)).batch(3))

    assert read(run(sliding, source=shmfeed.rows(Y), n=5, shift=2), 3) == windows(2)
    assert read(shmfeed.rows(Y).sliding(5, **options(no_shift, n=5)), 3) == windows(None)


@row("shard(n, i)")
def _(of_batches, of_rows):
    with run(of_batches, pipeline=shmfeed.Pipeline(Y, 2, shuffle=False), i=1, n=3) as feed:
        assert plain(list(feed)) == values(slices().batch(2).shard(3, 1))
    assert read(run(of_rows, source=shmfeed.rows(Y), i=1, n=3), 2) == values(slices().shard(3, 1).batch(2))


@row("ignore_errors")
def _(skipping):
    kept = values(slices().map(lambda y: 12 // (y % 5)).ignore_errors())
    assert read(Y, 6, map_sample=lambda y: 12 // (int(y) % 5), **options(skipping)) == [kept[:4], kept[4:]]


@row("prefetch, repeat, num_parallel_calls")
def _():
    expected = values(slices().map(lambda y: -y, num_parallel_calls=2).batch(5).repeat(2).prefetch(2))
    assert read(Y, 5, map_sample=lambda y: -y, epochs=2) == expected


@pytest.mark.parametrize("old", row.code)
def test_a_row_gives_what_tf_data_gives(old):
    row.check(old)


def through_tf(source, element_spec=None, **options):
    with started(source, **options) as feed:
        return values(feed.tf_dataset(element_spec))


def test_an_element_spec_admits_a_shape_that_comes_late():
    batches = [np.ones((1, 2), "i8")] * 99 + [np.ones((1, 3), "i8")]
    source = shmfeed.generator(lambda: batches)
    with pytest.raises(tf.errors.OpError, match=r"element_spec=\.\.\.\) with None for the axes that vary"):
        through_tf(source)
    assert through_tf(source, tf.TensorSpec((None, None), tf.int64)) == plain(batches)


def test_a_wider_type_or_a_conversion_keeps_a_large_id():
    ids, narrow = np.array([2**40]), tf.TensorSpec([None], tf.int32)
    with pytest.raises(tf.errors.OpError, match="Ask for int64, or convert that field in map_batch"):
        through_tf(ids, narrow, batch_size=1)
    assert through_tf(ids, tf.TensorSpec([None], tf.int64), batch_size=1) == [[2**40]]
    assert through_tf(ids, narrow, batch_size=1, map_batch=lambda x: x >> 20) == [[2**20]]


def test_an_array_in_place_of_none_reaches_tensorflow():
    with pytest.raises((shmfeed.ShmfeedError, tf.errors.OpError), match="Return an array there"):
        through_tf(Y, batch_size=12, collate=lambda rows: (None, np.stack(rows)))
    assert through_tf(Y, batch_size=12, collate=lambda rows: (np.zeros(1), np.stack(rows))) == [[[0], plain(Y)]]


def test_predictions_line_up_with_the_rows_under_the_options_that_the_error_gives():
    model = tf.keras.Sequential([tf.keras.layers.Identity()])
    with started(X, 5, shuffle=True) as feed, pytest.raises(shmfeed.UsageError, match="a feed with") as caught:
        model.predict(feed.keras(), verbose=0)
    given = str(caught.value).partition("a feed with ")[2].rstrip(".").replace(" and", ",")
    with started(X, 5, **options(given)) as feed:
        assert plain(model.predict(feed.keras(), verbose=0)) == plain(X)


def test_a_fit_trains_on_every_row_once_its_callback_has_its_own_feed_and_a_sound_file(tmp_path):
    def fit(feed, trained_on, name):
        model, seen = tf.keras.Sequential([tf.keras.layers.Dense(1)]), []

        def loss(y, predicted):
            seen.extend(y.numpy().ravel().tolist())
            return predicted**2

        model.compile("sgd", loss, run_eagerly=True)
        model.fit(trained_on.keras(), callbacks=[feed.keras_callback(tmp_path / name)], verbose=0)
        return seen

    (tmp_path / "notes").write_text("no position")
    with started((X, Y), 4) as feed, started((X, Y), 4) as other:
        with pytest.raises(shmfeed.UsageError, match=r"Pass its keras\(\) to fit"):
            fit(feed, other, "position")
        with pytest.raises(shmfeed.ShmfeedError, match="Delete it, or name another file"):
            fit(feed, feed, "notes")
        assert fit(feed, feed, "position") == plain(Y)
        (tmp_path / "notes").unlink()
        assert fit(other, other, "notes") == plain(Y)


def test_a_position_that_is_loaded_first_gives_the_rest_of_its_epoch():
    with started(Y, 5) as feed:
        early = feed.tf_dataset()
        next(iter(feed))
        feed.load_state_dict(feed.state_dict())
        with pytest.raises(tf.errors.OpError, match=r"Call load_state_dict before tf_dataset\(\)"):
            values(early)
        assert values(feed.tf_dataset()) == values(slices().batch(5).skip(1))
