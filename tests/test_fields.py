"""Fields stay with their rows, values stay as user code gave them, and no row is left out without a word."""

import itertools
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from user_checks import Indexed, batches_of, epochs_of, feed_of, joined

import shmfeed
from shmfeed.batching.endless import never_ends
from shmfeed.client import shapes

BIG = 2**62 + 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_text_stays_with_its_labels_in_every_epoch(shuffle):
    def item(index):
        ids = 1000 + index * 100 + np.random.permutation(100)
        return np.array([str(each) for each in ids], object), ids

    for epoch in epochs_of(shmfeed.batches(Indexed(8, item)), 32, epochs=5, workers=1, shuffle=shuffle):
        assert list(map(int, joined(epoch, 0))) == joined(epoch, 1)


def test_a_signature_follows_keys_and_not_their_order():
    x, y = np.full(2, 0.75, "f4"), np.full((2, 3), 3, "i4")
    with feed_of(shmfeed.batches([{"x": x, "y": y}, {"y": y, "x": x}])) as feed:
        structure, fields = shapes.infer(iter(feed), feed.info)
    assert dict(zip(structure, fields.values(), strict=True)) == {"x": ((None,), "f4"), "y": ((None, 3), "i4")}


@pytest.mark.parametrize(("values", "told"), [([BIG], "f8"), ([-1], "u8"), ([2**40], "i4"), ([1], "O"), ([0.5], "i8")])
def test_a_batch_that_its_signature_would_change_is_refused(values, told):
    fields = {"": shapes.Field((None,), np.dtype(told))}
    with pytest.raises(shmfeed.UserCodeError, match="was told"):
        shapes.check(np.array(values), fields, "")


@pytest.mark.parametrize(
    "values",
    [
        [2**63 + 1, BIG, 5],
        [np.uint64(BIG), -3],
        [[2**63 + 1, 0], [BIG, 7]],
        [[np.uint64(BIG), np.int64(-1)]],
        [2**53, 0.5],
        [pd.Series([BIG, 1], dtype="Int64")],
        ["ends with zero\0", "x"],
    ],
)
def test_values_arrive_exactly(values):
    (batch,) = batches_of(shmfeed.samples(values), 4, workers=1)
    assert batch.tolist() == [np.array(value, object).tolist() for value in values]


def test_whole_numbers_stay_exact_when_batches_are_cut_anew():
    source = shmfeed.batches([np.array([2**63 + 1], "u8"), np.array([BIG], "i8")])
    assert joined(batches_of(source, 2)) == [2**63 + 1, BIG]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([BIG, 0.5], f"{BIG} would change"),
        ([2**63 + 1, -1], "would change"),
        ([[BIG, 0.5]], f"{BIG} would change"),
        ([[2**70, 1]], "71 bits"),
        ([pd.DataFrame({"id": [BIG], "price": [0.5]})], f"{BIG} would change"),
        ([pd.Series([BIG, None], dtype="Int64")], f"{BIG} would change"),
        ([pd.array([BIG, None], "Int64")], f"{BIG} would change"),
        ([pa.table({"id": [BIG], "price": [0.5]})], f"{BIG} would change"),
        ([np.array((BIG,), [("id", "i8")]), np.array((0.5,), [("id", "f8")])], f"{BIG} would change"),
        ([np.datetime64("2500-01-01"), np.datetime64(1, "ns")], "2500-01-01 would change"),
        ([pd.Series({"age": 1, "pay": 2}), pd.Series({"pay": 4, "age": 3})], "Choose one order"),
        ([pd.DataFrame({"age": [1], "pay": [2]}), pd.DataFrame({"pay": [4], "age": [3]})], "Choose one order"),
        ([np.ma.masked_equal([1, -999], -999)], "masked array"),
    ],
)
def test_what_no_array_can_hold_exactly_is_refused(values, words):
    with pytest.raises(shmfeed.UserCodeError, match=words):
        batches_of(shmfeed.samples(values), 4, workers=1)


def test_a_masked_array_is_no_source():
    with pytest.raises(shmfeed.UsageError, match="filled"):
        shmfeed.rows(np.ma.masked_equal([1, -999], -999))


def test_a_pad_is_never_cut_to_the_longest_word():
    (batch,) = batches_of(shmfeed.samples([["a", "b"], ["c"]]), 2, pad="<pad>")
    assert batch.tolist() == [["a", "b"], ["c", "<pad>"]]


def test_pandas_objects_are_read_by_position():
    frame = pd.DataFrame({"path": [f"{i}.png" for i in range(8)], "label": range(8)}).sample(frac=1, random_state=0)
    ((paths, labels),) = batches_of((shmfeed.samples(frame["path"]), frame["label"].to_numpy()), 8)
    assert paths.tolist() == [f"{label}.png" for label in labels] == frame["path"].tolist()

    numbers = pd.DataFrame({0: [BIG, BIG + 1], 1: [0.5, 1.5]}, index=[1, 0])
    ((ids, prices),) = batches_of(shmfeed.samples(numbers), 2, map_sample=lambda row: (row[0], row[1]))
    assert (ids.tolist(), prices.tolist()) == ([BIG, BIG + 1], [0.5, 1.5])


def endless_loops():
    def forever(shard):
        while True:
            try:
                yield np.array([shard])
            except OSError:
                continue

    def counting(shard):
        with open(os.devnull):
            for _ in itertools.count():
                for row in [shard, shard]:
                    if row < 0:
                        break
                    yield np.array([row])

    def cycling(shard):
        for _, row in enumerate(itertools.cycle([shard])):
            yield np.array([row])

    def skipping(shard):
        for row in itertools.cycle([shard]):
            try:
                yield np.array([row])
            except OSError:
                continue

    def delegating(shard):
        yield from forever(shard)

    return [
        forever,
        counting,
        cycling,
        skipping,
        delegating,
        lambda shard: itertools.chain.from_iterable([np.array([shard])] for _ in itertools.count()),
        lambda shard: itertools.repeat(np.array([shard])),
        lambda shard: map(np.array, itertools.cycle([[shard]])),
        lambda shard: (batch + 0 for batch in forever(shard)),
    ]


def finite_loops():
    def breaking():
        while True:
            yield 1
            break

    def counting():
        for number in itertools.count():
            if number > 3:
                break
            yield number
        print()

    def numbering():
        numbers = itertools.count()
        for _ in range(3):
            yield next(numbers)

    def until_the_end():
        try:
            for _ in itertools.count():
                yield 1
                raise EOFError
        except EOFError:
            return

    def delegating():
        yield from [1, 2]

    return [
        breaking(),
        counting(),
        numbering(),
        until_the_end(),
        delegating(),
        zip(itertools.count(), "ab", strict=False),
        itertools.repeat(1, 3),
        (number for number, _ in enumerate("ab")),
        iter([1, 2]),
    ]


def test_an_endless_loop_is_told_from_one_that_may_end():
    endless, finite = [iter(make(0)) for make in endless_loops()], finite_loops()
    for iterator in endless + finite:
        next(iterator)
    assert [each for each in endless if not never_ends(each)] == []
    assert [each for each in finite if never_ends(each)] == []


@pytest.mark.parametrize("loop", [0, 2])
def test_endless_shards_all_take_turns_without_steps(loop):
    with feed_of(shmfeed.generator(endless_loops()[loop], shards=range(70))) as feed:
        turns = np.bincount(joined(itertools.islice(feed, 1400)))
    assert len(turns) == 70 and turns.min() >= 18


@pytest.mark.parametrize(
    ("damage", "words"), [(os.unlink, "removed"), (lambda path: os.truncate(path, 9), "truncated")]
)
def test_skip_does_not_hide_a_file_that_was_lost_during_the_run(tmp_path, damage, words):
    for number in range(300):
        np.save(tmp_path / f"{number}.npy", [number])
    source = shmfeed.files(tmp_path / "*.npy", np.load)
    damage(tmp_path / "250.npy")
    with pytest.raises(shmfeed.DataError, match=rf"250\.npy was {words}"):
        batches_of(source, on_error="skip")


def test_load_gets_urls_and_paths_that_still_lead_to_their_files(tmp_path, monkeypatch):
    (tmp_path / "far" / "below").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/below")
    monkeypatch.chdir(tmp_path)
    given = ["s3://bucket//0.npz?v=[1]", Path("a.npy"), "link/../b.npy", "pipe:cat a.tar"]
    Path("a.npy").touch()
    sources = [shmfeed.files(paths, lambda path: [f"{type(path).__name__} {path}"]) for paths in (given, given[0])]
    monkeypatch.chdir("/")
    url = f"str {given[0]}"
    assert joined(batches_of(sources[0])) == [
        url,
        f"PosixPath {tmp_path}/a.npy",
        f"str {tmp_path}/far/b.npy",
        f"str {given[3]}",
    ]
    assert joined(batches_of(sources[1])) == [url]
    with pytest.raises(shmfeed.UsageError, match="list of URLs"):
        shmfeed.files("s3://bucket/*.npz", np.load)


def test_a_set_has_the_same_order_in_every_process():
    names = {f"shard-{letter}" for letter in "abcdefgh"}
    for source in (shmfeed.files(names, lambda name: [name]), shmfeed.generator(lambda name: [[name]], shards=names)):
        assert joined(batches_of(source)) == sorted(names)


def test_a_series_in_a_batch_may_list_its_rows_in_any_order():
    labels = pd.Series([1, 2], index=["a.png", "b.png"])
    assert joined(batches_of(shmfeed.batches([labels, labels[::-1]]), workers=1)) == [1, 2, 2, 1]


def test_shards_that_may_be_endless_do_not_keep_others_waiting_in_silence(capfd):
    def generate(shard, repeat=True):
        while repeat:
            yield np.array([shard])

    with feed_of(shmfeed.generator(generate, shards=range(40))) as feed:
        assert len(joined(itertools.islice(feed, 9000))) == 9000
    warning = capfd.readouterr().err
    assert warning.count("8 of 40 shards wait until another ends") == 1 and "shards=..., steps=N" in warning
    assert joined(batches_of(shmfeed.generator(generate, shards=range(40), steps=40), workers=0)) == list(range(40))


def test_a_file_that_is_rewritten_or_a_folder_that_is_removed_is_noticed(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").write_bytes(b"abc")
    sources = (
        shmfeed.files(tmp_path / "file", lambda path: np.fromfile(path, "u1")),
        shmfeed.files(tmp_path / "folder", os.listdir),
    )
    (tmp_path / "folder").rmdir()
    (tmp_path / "file").write_bytes(b"a")
    for source, words in zip(sources, ("file was truncated", "folder was removed"), strict=True):
        with pytest.raises(shmfeed.DataError, match=words):
            batches_of(source, on_error="skip")


def test_load_may_open_its_file_for_writing(tmp_path):
    def load(path):
        os.utime(path)
        return np.load(path)

    np.save(tmp_path / "a.npy", [1, 2])
    assert [joined(epoch) for epoch in epochs_of(shmfeed.files(tmp_path / "a.npy", load), epochs=2)] == [[1, 2]] * 2
