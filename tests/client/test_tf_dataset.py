from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import joined, numbered

import shmfeed

pytestmark = pytest.mark.heavy


def test_it_has_a_spec_and_a_length_and_a_new_epoch_each_pass():
    tf.constant(1) + 1
    source = {"id": np.arange(30), "pair": (np.ones((30, 2, 3), "float32"), np.array(["é"] * 30))}
    with shmfeed.start(shmfeed.Pipeline(source, 8, shuffle=True)) as feed:
        data = feed.tf_dataset()
        pair = tf.TensorSpec((None, 2, 3), tf.float32), tf.TensorSpec((None,), tf.string)
        assert data.element_spec == {"id": tf.TensorSpec((None,), tf.int64), "pair": pair}
        assert data.cardinality() == 4
        assert next(iter(data))["pair"][1][0].numpy().decode() == "é"
        got = [batch["id"].numpy() for part in (data, data, data.repeat(2).prefetch(3)) for batch in part]
        assert joined(got) == joined(batch["id"] for epoch in range(4) for batch in feed.epoch(epoch))


def test_held_tensors_never_change():
    rows = np.arange(400, dtype="int32").repeat(20_000).reshape(400, -1)
    with shmfeed.start(shmfeed.Pipeline(rows, 8, shuffle=False), memory="64MiB", workers=1) as feed:
        held = list(feed.tf_dataset())
    np.testing.assert_array_equal(np.concatenate(held), rows)


def test_a_resumed_pass_is_the_rest_of_its_epoch():
    with shmfeed.start(numbered(30)) as feed:
        next(iter(feed))
        feed.load_state_dict(feed.state_dict())
        assert joined(feed.tf_dataset().repeat(2)) == joined([*feed.epoch(0, 1), *feed.epoch(1)])


def test_padded_axes_and_unknown_lengths_are_left_open():
    def ragged():
        yield from (np.ones((2, length, 3)) for length in (4, 5, 6))

    with shmfeed.start(shmfeed.Pipeline(shmfeed.generator(ragged), shuffle=False)) as feed:
        data = feed.tf_dataset()
        assert data.cardinality() == tf.data.UNKNOWN_CARDINALITY
        assert [batch.shape[1] for batch in data.repeat(2)] == [4, 5, 6] * 2


@pytest.mark.parametrize(
    ("first", "later"), [("i4", 2**40), ("f4", 2**24 + 1), ("f8", 2**53 + 1), ("i8", 0.5), ("f4", 0.1), ("U1", 7)]
)
def test_a_later_batch_is_never_cast_to_other_values(first, later):
    source = shmfeed.batches([np.ones(2, first)] * 9 + [np.full(2, later)])
    feed = shmfeed.start(shmfeed.Pipeline(source, shuffle=False), workers=1)
    with feed, pytest.raises(tf.errors.OpError, match="was told"):
        list(feed.tf_dataset())


def test_a_collate_must_return_as_many_arrays_every_time():
    def read(collate):
        pipeline = shmfeed.Pipeline(shmfeed.samples(range(19)), 2, shuffle=False, collate=collate)
        with shmfeed.start(pipeline, workers=0) as feed:
            return [[int(field) for field in batch] for batch in feed.tf_dataset()]

    with pytest.raises(tf.errors.OpError, match="Let collate return as many arrays every time"):
        read(lambda rows: tuple(map(np.array, rows)))
    ends = read(lambda rows: (np.array(rows[0]), np.array(rows[-1])))
    assert ends == [*np.arange(18).reshape(9, 2).tolist(), [18, 18]]


def test_an_exact_cast_and_one_that_was_asked_for_are_made():
    source = shmfeed.batches([np.full(2, 0.1)] * 9 + [np.full(2, 7)])
    with shmfeed.start(shmfeed.Pipeline(source, shuffle=False), workers=1) as feed:
        assert joined(feed.tf_dataset()) == [0.1] * 18 + [7] * 2
        assert joined(feed.tf_dataset(tf.TensorSpec([None], tf.float32)))[0] == np.float32(0.1)


@pytest.mark.parametrize(("value", "dtype"), [(2**40 + 5, "int32"), (2**24 + 1, "float32"), (2.0**31, "int32")])
def test_a_cast_that_was_asked_for_changes_no_whole_number(value, dtype):
    source = {"x": np.ones(2), "id": np.array([7, value])}
    with shmfeed.start(shmfeed.Pipeline(source, 1, shuffle=False), workers=1) as feed:
        batches = iter(feed.tf_dataset({"id": tf.TensorSpec([None], dtype), "x": tf.TensorSpec([None])}))
        assert next(batches)["id"].numpy().tolist() == [7]
        with pytest.raises(tf.errors.OpError, match=f"cannot hold the value {value}"):
            next(batches)


def test_our_errors_stay_readable():
    def fail(rows):
        return rows if 20 not in rows else 1 / 0

    with (
        shmfeed.start(numbered(30, map_batch=fail, shuffle=False)) as feed,
        pytest.raises(tf.errors.OpError, match=r"map_batch failed on the batch of row 16 .*ZeroDivisionError"),
    ):
        list(feed.tf_dataset())


def test_collated_batches_and_paths_become_tuples_and_dicts_of_tensors():
    def collate(rows):
        return [
            {"ids": list(map(int, rows)), "file": [Path(f"{row}.png") for row in rows], "gap": None},
            np.array(rows),
        ]

    with shmfeed.start(numbered(4, shuffle=False, collate=collate)) as feed:
        ((named, rows),) = feed.tf_dataset().as_numpy_iterator()
    assert (list(named), named["ids"].tolist(), rows.tolist()) == (["ids", "file"], [0, 1, 2, 3], [0, 1, 2, 3])
    assert named["file"][1] == b"1.png"
    with shmfeed.start(shmfeed.Pipeline(shmfeed.samples([Path("a"), Path("b")]), 2, shuffle=False)) as feed:
        assert next(iter(feed.tf_dataset())).numpy().tolist() == [b"a", b"b"]
