"""Mistakes in user code get an error that says what happened, where, and what to do."""

import itertools

import numpy as np
import pytest
from support import run
from user_checks import Indexed, batches_of, feed_of

import shmfeed
from shmfeed import BudgetError, DataError, ShmfeedError, UsageError, UserCodeError


def until_failure(feed, kind=UserCodeError):
    """How many batches arrive before the error, and its message."""
    delivered = 0
    with pytest.raises(kind) as caught:
        for _ in feed:
            delivered += 1
    return delivered, str(caught.value)


@pytest.mark.parametrize(
    ("stage", "step", "place"),
    [
        ("samples", 3, "index 7"),
        ("batches", 7, "index 7"),
        ("rebatched", 3, "index 7"),
        ("files", 7, "part7.txt (index 7)"),
        ("generator", 7, "item 7"),
        ("map_sample", 3, "row 7"),
        ("map_batch", 3, "row 7"),
    ],
)
def test_an_exception_arrives_at_its_step_with_its_traceback_and_place(tmp_path, stage, step, place):
    def fragile(value):
        if np.any(np.equal(value, 7)):
            raise KeyError("the cause")
        return np.array([value])

    paths = [tmp_path / f"part{i}.txt" for i in range(12)]
    for i, path in enumerate(paths):
        path.write_text(str(i))
    source, batch_size = {
        "samples": (shmfeed.samples(Indexed(12, fragile)), 2),
        "batches": (shmfeed.batches(Indexed(12, fragile)), None),
        "rebatched": (shmfeed.batches(Indexed(12, fragile)), 2),
        "files": (shmfeed.files(paths, lambda path: fragile(np.loadtxt(path))), None),
        "generator": (shmfeed.generator(lambda: map(fragile, range(12))), None),
    }.get(stage, (np.arange(12), 2))
    with feed_of(source, batch_size, **({stage: fragile} if stage.startswith("map") else {})) as feed:
        delivered, message = until_failure(feed)
    assert delivered == step
    for part in place, "KeyError: 'the cause'", "in fragile", "test_user_errors.py":
        assert part in message


def test_skip_does_not_cover_a_generator_that_raises():
    def generate():
        yield np.arange(2)
        raise ValueError("the cause")

    with feed_of(shmfeed.generator(generate), on_error="skip") as feed:
        delivered, message = until_failure(feed)
    assert delivered == 1 and "the cause" in message


def test_a_failing_hook_is_named_and_spares_the_epoch_before():
    class Hooked(Indexed):
        def on_epoch_end(self):
            raise OSError("the cause")

    with feed_of(shmfeed.batches(Hooked(3, lambda i: np.array([i]))), on_error="skip") as feed:
        assert len(list(feed)) == 3
        delivered, message = until_failure(feed)
    assert delivered == 0 and "Hooked.on_epoch_end" in message and "the cause" in message


def test_a_hook_may_not_change_the_length():
    class Growing(Indexed):
        def on_epoch_end(self):
            self.length += 1

    with feed_of(shmfeed.batches(Growing(3, lambda i: np.array([i])))) as feed:
        assert len(list(feed)) == 3
        assert "changed from 3 to 4" in until_failure(feed)[1]


def test_rebatched_items_must_give_as_many_rows_in_every_epoch():
    class Growing(Indexed):
        rows = 2

        def __getitem__(self, i):
            return np.zeros(self.rows)

        def on_epoch_end(self):
            self.rows += 1

    with feed_of(shmfeed.batches(Growing(3, None)), 2) as feed:
        assert len(list(feed)) == 3
        assert "had 6 rows when they were counted, but 9" in until_failure(feed)[1]


def test_a_generator_object_is_refused_with_the_line_to_write():
    def gen(args):
        yield args

    with pytest.raises(UsageError, match=r"lambda: gen\(args\)"):
        shmfeed.generator(gen(1))
    made = gen(1)
    with pytest.raises(UsageError, match=r"'made'.*lambda: gen\(args\)"):
        batches_of(shmfeed.generator(lambda: made))


def test_an_exhausted_iterator_is_an_error_and_never_an_empty_epoch():
    once = iter([np.arange(2)] * 3)
    with feed_of(shmfeed.generator(lambda: once), workers=1) as feed:
        assert len(list(feed)) == 3
        assert "exhausted" in until_failure(feed)[1]


def test_a_generator_that_ends_before_its_steps_is_an_error():
    with feed_of(shmfeed.generator(lambda: iter([np.arange(2)] * 3), steps=5)) as feed:
        delivered, message = until_failure(feed)
    assert delivered == 3 and "steps" in message


def test_counting_an_endless_generator_asks_for_steps():
    source = shmfeed.generator(lambda: itertools.repeat(np.arange(2)))
    with feed_of(source, timeout=2) as feed, pytest.raises(ShmfeedError, match="steps"):
        feed.count()


@pytest.mark.parametrize("kind", ["batches", "samples"])
@pytest.mark.parametrize("cursor", ["counter", "iterator", "rewinding"])
def test_an_object_that_walks_a_cursor_is_refused(kind, cursor):
    class Walker:
        def __init__(self):
            self.at, self.values = 0, iter(range(100))

        def __len__(self):
            return 10

        def __getitem__(self, i):
            self.at = 0 if cursor == "rewinding" and i == 0 else self.at + 1
            return np.array([next(self.values) if cursor == "iterator" else self.at])

    with pytest.raises(ShmfeedError, match=r"(?s)Walker.*shmfeed\.generator"):
        batches_of(getattr(shmfeed, kind)(Walker()), 2 if kind == "samples" else None)


def test_an_object_that_only_counts_its_calls_is_not_taken_for_a_cursor():
    class Counting(Indexed):
        calls = 0

        def __getitem__(self, i):
            self.calls += 1
            return np.array([i + np.random.random()])

    assert [int(batch[0]) for batch in batches_of(shmfeed.batches(Counting(5, None)))] == list(range(5))


@pytest.mark.parametrize("large", [0, 3])
def test_a_batch_larger_than_the_arena_names_the_memory_to_give(large):
    source = shmfeed.batches(Indexed(5, lambda i: np.zeros((1, 150 << 20 if i == large else 8), "u1")))
    with pytest.raises(BudgetError, match=r"(?s)memory.*\d+ ?MiB"):
        batches_of(source, memory="100MiB")


@pytest.mark.parametrize(
    ("kind", "bad", "words"),
    [
        ("batches", (np.zeros((3, 2)), np.zeros(2)), r"different row counts.*\(3, 2\).*\(2,\)"),
        ("batches", (np.zeros((2, 2)),), "structure.* changed"),
        ("generator", {"x": np.zeros((2, 2)), "y": np.zeros(2)}, "structure.* changed"),
        ("samples", (np.zeros((2, 2)), np.zeros(2), 1), "structure.* changed"),
        ("samples", (np.zeros((5, 2)), np.zeros(2)), r"ragged.*\(2, 2\).*\(5, 2\).*pad="),
        ("batches", (np.zeros((2, 2)), None), r"to \(array, None\)"),
        ("samples", (np.zeros((2, 2)), {1, 2}), r"\[1\] is a set"),
        ("generator", None, "is None"),
    ],
)
def test_an_unusable_value_is_refused_at_its_step(kind, bad, words):
    values = [(np.zeros((2, 2)), np.zeros(2))] * 8
    values[5] = bad
    source = shmfeed.generator(lambda: iter(values)) if kind == "generator" else getattr(shmfeed, kind)(values)
    delivered = []
    with feed_of(source, 2 if kind == "samples" else None) as feed, pytest.raises(UserCodeError, match=words):
        delivered.extend(feed)
    assert len(delivered) == (2 if kind == "samples" else 5)


def test_a_pad_that_the_type_cannot_hold_is_refused():
    with pytest.raises(UserCodeError, match="uint8, which cannot hold pad=-1"):
        batches_of(shmfeed.samples(Indexed(4, lambda i: np.ones(i + 1, "u1"))), 2, pad=-1)


def test_where_code_must_be_pickled_the_part_that_cannot_be_is_named():
    source = """
        import threading, numpy as np, polars as pl, shmfeed

        class Augment:
            def __init__(self):
                self.tools = {"guard": threading.Lock()}
                self.frame = pl.DataFrame({"row": np.arange(300_000)}).sort("row", descending=True)

        augment = Augment()
        count = lambda rows: rows + len(augment.frame.filter(pl.col("row") % 2 == 0).sort("row"))
        count(0)
        try:
            shmfeed.start(shmfeed.Pipeline(np.arange(8), 4, shuffle=False, map_batch=count))
        except shmfeed.UsageError as error:
            print(error)
    """
    assert "map_batch (which uses 'augment').tools['guard'], a lock" in run(source)


def test_an_empty_source_is_refused(tmp_path):
    for make in shmfeed.samples, shmfeed.batches, lambda empty: shmfeed.generator(iter, shards=empty):
        with pytest.raises(DataError, match="empty"):
            make([])
    with pytest.raises(DataError, match=r"\*\.npy"):
        shmfeed.files(tmp_path / "*.npy", np.load)
    with pytest.raises(ShmfeedError, match=r"nothing|empty"):
        batches_of(shmfeed.generator(lambda: iter(())))
    with pytest.raises(ShmfeedError, match=r"no rows|empty"):
        batches_of(shmfeed.batches([np.zeros((0, 2))] * 3), 2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: shmfeed.batches(Indexed), "Pass an instance"),
        (lambda: shmfeed.samples(iter([1])), r"only once"),
        (lambda: shmfeed.files([], "load"), "load must be a function"),
        (lambda: shmfeed.generator(list, steps=0), "steps must be"),
        (lambda: shmfeed.generator(list, shards=4), r"range\(8\)"),
        (lambda: shmfeed.Pipeline(shmfeed.generator(list), shuffle=True), "cannot be shuffled"),
        (lambda: shmfeed.Pipeline(shmfeed.samples([1]), shuffle=True), "needs a batch_size"),
        (lambda: shmfeed.Pipeline(Indexed(3, int), 2, shuffle=True), r"shmfeed\.samples or shmfeed\.batches"),
    ],
)
def test_a_wrong_call_is_refused_before_a_server_starts(call, words):
    with pytest.raises(UsageError, match=words):
        call()
