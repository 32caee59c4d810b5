"""The four sources of user code: what arrives, in what order, and in what shape."""

import collections
import itertools
import os
import time
import types

import numpy as np
import pytest
from user_checks import Indexed, batches_of, epochs_of, feed_of, joined

import shmfeed

SIZES = [5, 1, 23, 0, 8, 40, 3, 17, 9, 2, 31, 6]
ROWS = list(range(sum(SIZES)))


def source_of(kind, folder, sizes=SIZES):
    """Batches of `(x, id)` with those row counts."""
    edges = np.cumsum([0, *sizes])

    def piece(index):
        ids = np.arange(edges[index], edges[index + 1])
        return np.repeat(ids[:, None], 3, 1).astype("f4"), ids

    if kind == "batches":
        return shmfeed.batches(Indexed(len(sizes), piece))
    if kind == "generator":
        return shmfeed.generator(lambda: map(piece, range(len(sizes))))
    for index in range(len(sizes)):
        np.savez(folder / f"part{index}.npz", *piece(index))
    return shmfeed.files(folder / "part*.npz", lambda path: tuple(np.load(path).values()))


def assert_paired(batches):
    for x, ids in batches:
        assert x.dtype == "f4" and np.array_equal(x, np.repeat(ids[:, None], 3, 1))


@pytest.mark.parametrize("kind", ["batches", "files", "generator"])
def test_whole_batches_pass_through_unchanged(tmp_path, kind):
    for batches in epochs_of(source_of(kind, tmp_path), epochs=2):
        assert [len(ids) for _, ids in batches] == SIZES
        assert joined(batches, 1) == ROWS
        assert_paired(batches)


@pytest.mark.parametrize("kind", ["batches", "files"])
def test_shuffle_permutes_whole_batches_anew_each_epoch(tmp_path, kind):
    epochs = epochs_of(source_of(kind, tmp_path, [4] * 20), epochs=2, shuffle=True)
    first, second = ([ids.tolist() for _, ids in batches] for batches in epochs)
    assert sorted(first) == sorted(second) == np.arange(80).reshape(20, 4).tolist()
    assert sorted(first) != first != second


@pytest.mark.parametrize("kind", ["batches", "files", "generator"])
def test_rebatching_keeps_every_row_in_order(tmp_path, kind):
    for batches in epochs_of(source_of(kind, tmp_path), 16, epochs=2):
        assert [len(ids) for _, ids in batches] == [16] * 9 + [1]
        assert joined(batches, 1) == ROWS
        assert_paired(batches)


@pytest.mark.parametrize(("kind", "window"), [("batches", None), ("files", None), ("batches", 4)])
def test_rebatching_with_shuffle_mixes_rows_across_items(tmp_path, kind, window):
    with feed_of(source_of(kind, tmp_path, [10] * 30), 16, shuffle=True, shuffle_window=window) as feed:
        assert len(feed) == 19
        first, second = list(feed), list(feed)
    assert joined(first, 1) != joined(second, 1)
    for batches in first, second:
        assert [len(ids) for _, ids in batches] == [16] * 18 + [12]
        assert sorted(joined(batches, 1)) == list(range(300))
        assert np.mean([len(set(ids // 10)) for _, ids in batches]) > (3 if window else 10)
        assert_paired(batches)


@pytest.mark.parametrize("kind", ["batches", "generator"])
def test_drop_last_leaves_only_full_batches(tmp_path, kind):
    assert joined(batches_of(source_of(kind, tmp_path), 16, drop_last=True), 1) == ROWS[:144]


@pytest.mark.parametrize("kind", ["batches", "generator"])
def test_a_rebatched_epoch_resumes_at_any_step(tmp_path, kind):
    with feed_of(source_of(kind, tmp_path), 16, shuffle=kind == "batches") as feed:
        whole = joined(feed.epoch(1), 1)
        for step in (7, 2, 9):
            assert joined(feed.epoch(1, step), 1) == whole[16 * step :]


def test_samples_are_stacked_with_their_structure():
    def sample(i):
        return {"image": np.full((2, 2), i, "u1"), "meta": (i, i / 2, i % 2 == 0)}, [i, i + 1]

    batches = batches_of(shmfeed.samples(Indexed(10, sample)), 4)
    assert [len(pair) for _, pair in batches] == [4, 4, 2]
    inputs, pair = batches[2]
    assert (inputs["image"].dtype, inputs["image"].tolist()) == ("u1", [[[8, 8]] * 2, [[9, 9]] * 2])
    assert [field.tolist() for field in inputs["meta"]] == [[8, 9], [4, 4.5], [True, False]]
    assert pair.tolist() == [[8, 9], [9, 10]]


def test_a_list_of_paths_is_loaded_by_map_sample(tmp_path):
    paths = [tmp_path / f"{i}.npy" for i in range(9)]
    for i, path in enumerate(paths):
        np.save(path, [i])
    source = (shmfeed.samples(paths), np.arange(9))
    batches = batches_of(
        source,
        4,
        shuffle=True,
        map_sample=lambda path, label: (np.load(path), label),
        map_batch=lambda x, y: {"x": x[:, 0] * 2, "y": y},
    )
    assert sorted(joined(batches, "y")) == list(range(9))
    assert joined(batches, "x") == [2 * y for y in joined(batches, "y")]


def test_lists_of_arrays_become_tuples():
    def generate():
        yield [[np.zeros((3, 2)), np.ones((3, 5))], np.arange(3)]

    (batch,) = batches_of(shmfeed.generator(generate))
    assert type(batch) is type(batch[0]) is tuple
    assert [array.shape for array in (*batch[0], batch[1])] == [(3, 2), (3, 5), (3,)]


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_buffer_that_user_code_reuses_is_copied_in_time(batch_size):
    def generate():
        buffer = np.empty(2, int)
        for i in range(50):
            buffer[:] = i
            yield buffer

    assert joined(batches_of(shmfeed.generator(generate), batch_size)) == np.arange(50).repeat(2).tolist()


@pytest.mark.parametrize(("batch_size", "rows"), [(None, 10), (3, 15)])
def test_with_steps_epochs_continue_one_call_of_an_endless_generator(batch_size, rows):
    def generate():
        start = 0
        while True:
            yield np.arange(start, start := start + 2)

    with feed_of(shmfeed.generator(generate, steps=5), batch_size) as feed:
        assert len(feed) == 5
        assert [joined(feed) for _ in range(3)] == np.arange(3 * rows).reshape(3, rows).tolist()
        assert joined(feed.epoch(1)) == list(range(rows, 2 * rows))


def test_a_generator_without_steps_has_no_length():
    with (
        feed_of(shmfeed.generator(lambda: iter([np.arange(2)]))) as feed,
        pytest.raises(TypeError, match="steps"),
    ):
        len(feed)


def test_shards_run_in_parallel_and_take_turns():
    lengths = {"a": 70, "b": 5, "c": 40}

    def generate(shard):
        for i in range(lengths[shard]):
            yield np.array([f"{shard}{i}"]), np.array([os.getpid()])

    source = shmfeed.generator(generate, shards=list(lengths))
    expected = [f"{shard}{i}" for i in range(70) for shard in lengths if i < lengths[shard]]
    alone, shared = batches_of(source, workers=1), batches_of(source, workers=3)
    assert joined(alone, 0) == joined(shared, 0) == expected
    assert len(set(joined(shared, 1))) > 1


def test_32_shards_are_open_at_a_time():
    source = shmfeed.generator(lambda shard: (np.array([[shard, i]]) for i in range(3)), shards=range(70))
    items = joined(batches_of(source, workers=3))
    assert items[:96] == [[shard, i] for i in range(3) for shard in range(32)]
    assert sorted(items) == [[shard, i] for shard in range(70) for i in range(3)]


def test_endless_shards_with_steps_lose_no_row():
    def generate(shard):
        for i in range(10**9):
            yield np.full(3, shard), np.arange(3 * i, 3 * i + 3)

    epochs = epochs_of(shmfeed.generator(generate, shards=range(2), steps=30), 4, epochs=3)
    assert [len(batches) for batches in epochs] == [30] * 3
    shards, ids = (np.concatenate([joined(batches, field) for batches in epochs]) for field in (0, 1))
    for shard in range(2):
        assert ids[shards == shard].tolist() == list(range(180))


def test_pad_fills_ragged_samples_to_the_longest_of_each_batch():
    source = shmfeed.samples(Indexed(5, lambda i: (list(range(i)), np.ones((i + 1, 5 - i), "f4"))))
    batches = batches_of(source, 3, pad=-1)
    assert [tokens.tolist() for tokens, _ in batches] == [
        [[-1, -1], [0, -1], [0, 1]],
        [[0, 1, 2, -1], [0, 1, 2, 3]],
    ]
    assert [(tokens.dtype, grid.dtype, grid.shape) for tokens, grid in batches] == [
        ("i8", "f4", (3, 3, 5)),
        ("i8", "f4", (2, 5, 2)),
    ]
    assert (batches[0][1] == 1).sum((1, 2)).tolist() == [5, 8, 9]


def test_pad_joins_batches_of_different_widths():
    source = shmfeed.batches(Indexed(3, lambda i: np.ones((2, i + 1), int)))
    assert [batch.tolist() for batch in batches_of(source, 3, pad=0)] == [
        [[1, 0], [1, 0], [1, 1]],
        [[1, 1, 0], [1, 1, 1], [1, 1, 1]],
    ]


@pytest.mark.parametrize("whole", [False, True])
def test_text_and_bytes_arrive_exactly(whole):
    texts = ["", "a", "naïve 雪", "x" * 5000, "two\nlines", "tail "]
    blobs = [b"", b"\0", b"a\0\0", bytes(range(256)), b"\xff" * 9000, b"z"]
    if whole:
        source = shmfeed.batches(Indexed(2, lambda i: (texts[3 * i : 3 * i + 3], blobs[3 * i : 3 * i + 3])))
    else:
        source = shmfeed.samples(list(zip(texts, blobs, strict=True)))
    batches = batches_of(source, 4)
    assert (joined(batches, 0), joined(batches, 1)) == (texts, blobs)


@pytest.mark.parametrize("kind", ["batches", "generator", "samples"])
def test_sizes_may_vary_a_thousandfold(kind):
    sizes = [1000, 1000, 1_000_000, 1000, 2_000_000, 2_000_000, 10, 500_000] * 4

    def make(i):
        return np.full((1, sizes[i]), i, "i4")

    if kind == "generator":
        source = shmfeed.generator(lambda: map(make, range(len(sizes))))
    else:
        source = getattr(shmfeed, kind)(Indexed(len(sizes), make))
    batches = batches_of(source, 1 if kind == "samples" else None, memory="128MiB")
    assert [(batch.size, batch.min(), batch.max()) for batch in batches] == [
        (size, i, i) for i, size in enumerate(sizes)
    ]


def failing_on(*bad):
    def check(i):
        if i in bad:
            raise ValueError(f"number {i} is broken")
        return i

    return check


@pytest.mark.parametrize("stage", ["__getitem__", "map_sample"])
def test_skip_shortens_batches_and_reports_each_bad_sample(caplog, stage):
    check = failing_on(0, 5, 6)
    source = shmfeed.samples(Indexed(12, check)) if stage == "__getitem__" else np.arange(12)
    with feed_of(source, 4, on_error="skip", map_sample=check if stage == "map_sample" else None) as feed:
        assert [batch.tolist() for batch in feed] == [[1, 2, 3], [4, 7], [8, 9, 10, 11]]
        assert feed.stats().skipped == 3
    logged = "\n".join(record.getMessage() for record in caplog.records if record.name == "shmfeed")
    assert all(f"number {i} is broken" in logged for i in (0, 5, 6))


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_plain_loop_passes_over_a_file_that_failed_whole(tmp_path, caplog, batch_size):
    for i in range(4):
        np.save(tmp_path / f"{i}.npy", [2 * i, 2 * i + 1])
    (tmp_path / "1.npy").write_bytes(b"damaged")
    with feed_of(shmfeed.files(tmp_path / "*.npy", np.load), batch_size, on_error="skip") as feed:
        assert joined(feed) == [0, 1, 4, 5, 6, 7]
        assert feed.stats().skipped == 1
    assert "1.npy" in caplog.text


def test_many_workers_fill_one_batch_of_slow_samples():
    def slow(i):
        time.sleep(0.01)
        return i, os.getpid()

    batches = batches_of(shmfeed.samples(Indexed(256, slow)), 128, workers=8)
    assert joined(batches, 0) == list(range(256))
    assert len(set(joined(batches[:1], 1))) >= 4


@pytest.mark.parametrize("kind", ["samples", "batches", "generator"])
def test_the_stream_is_the_same_at_any_worker_count(kind):
    def noise(i):
        return np.random.random(i % 8 + 1 if kind != "samples" else ())

    if kind == "generator":
        source = shmfeed.generator(lambda shard: map(noise, range(40)), shards=range(3))
    else:
        source = getattr(shmfeed, kind)(Indexed(150, noise))
    options = {
        "shuffle": kind != "generator",
        "map_sample": lambda x: (x, shmfeed.rng().random()),
        "map_batch": lambda x, y: np.stack([x, y, np.random.random(len(x))], 1),
    }
    one, five = ([joined(e) for e in epochs_of(source, 7, epochs=2, workers=n, **options)] for n in (1, 5))
    assert one == five
    values = np.concatenate(one).ravel()
    assert len(np.unique(values)) == len(values)


def test_every_endless_shard_gets_its_turn():
    source = shmfeed.generator(lambda shard: itertools.repeat(np.array([shard])), shards=range(70), steps=140)
    assert joined(batches_of(source)) == [*range(70)] * 2


def test_a_generator_of_empty_batches_is_an_error():
    with pytest.raises(shmfeed.UserCodeError, match="in a row with no rows"):
        batches_of(shmfeed.generator(lambda: itertools.repeat(np.zeros(0))), 4)


def test_load_gets_each_path_as_it_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {"cats/1.npy": 0, "dogs/1.npy": 1}
    assert joined(batches_of(shmfeed.files(list(labels), lambda path: np.array([labels[path]])))) == [0, 1]


@pytest.mark.parametrize("kind", [collections.OrderedDict, types.SimpleNamespace])
def test_a_map_that_writes_in_place_leaves_stored_records_alone(kind):
    def add(record):
        values = record["a"] if isinstance(record, dict) else record.a
        values += 1
        return values

    source = shmfeed.samples([kind(a=np.zeros(1)) for _ in range(4)])
    assert [joined(batches) for batches in epochs_of(source, 2, epochs=3, map_sample=add)] == [[[1]] * 4] * 3
