"""`samples` of an object that can only be iterated. What needs torch or datasets is in iterable_checks.py."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from user_checks import Indexed, batches_of, epochs_of, feed_of, joined

import shmfeed


class Stream:
    """Each pass is `iterate(self)`."""

    def __init__(self, iterate, **attributes):
        self.iterate = iterate
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.iterate(self))


class Sized(Stream):
    def __len__(self):
        return self.length


class Told(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


def orders(iterable, epochs=3, **options):
    return list(map(joined, epochs_of(shmfeed.samples(iterable), 4, epochs=epochs, **{"workers": 0} | options)))


@pytest.mark.heavy
def test_torch_and_datasets():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("iterable_checks.py"),
    ]
    result = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:]


def test_samples_are_stacked_and_padded_though_their_buffer_is_reused():
    def pairs():
        buffer = np.zeros(3, int)
        for row in range(5):
            buffer[:] = row
            yield buffer, [row] * (row + 1)

    batches = batches_of(shmfeed.samples(pairs), 2, pad=-1)
    assert [x[:, 0].tolist() for x, _ in batches] == [[0, 1], [2, 3], [4]]
    assert batches[1][1].tolist() == [[2, 2, 2, -1], [3, 3, 3, 3]]


def test_maps_get_each_sample_as_it_was_yielded_and_run_in_all_workers():
    Pair = namedtuple("Pair", "image path")
    frozen = np.frombuffer(bytes(2), "u1")

    def describe(pair, values):
        time.sleep(0.005)
        values += 1
        return pair.image.size[0], pair.path.name, values, os.getpid()

    stream = Stream(lambda _: ((Pair(Image.new("L", (row + 1, 2)), Path(f"a/{row}")), frozen) for row in range(40)))
    batches = batches_of(shmfeed.samples(stream), 4, map_sample=describe)
    assert joined(batches, 0) == list(range(1, 41)) and joined(batches, 1) == list(map(str, range(40)))
    assert joined(batches, 2) == [[1, 1]] * 40 and len(set(joined(batches, 3))) == 2


def test_generators_are_seeded_once_a_pass_whatever_the_maps_draw():
    def draws(self):
        random.seed(42)
        for _ in range(9):
            yield [random.random(), self.one.random(), self.other.random(), np.random.random()]

    stream = Stream(draws, one=np.random.default_rng(1), other=np.random.default_rng(1))
    first, second = map(np.array, orders(stream, 2, workers=2, map_sample=lambda row: [*row, random.random()]))
    reference = random.Random(42)
    assert first[:, 0].tolist() == second[:, 0].tolist() == [reference.random() for _ in range(9)]
    assert (first[:, 1] == first[:, 2]).all() and len({*first[:, 1], *second[:, 1], *first[:, 3], *second[:, 3]}) == 36
    assert orders(stream, 1) == [first[:, :4].tolist()]


def shuffled(epoch):
    return random.Random(epoch).sample(range(12), 12)


def counts_first(self):
    self.epoch += 1
    yield from shuffled(self.epoch)


def counts_last(self):
    yield from shuffled(self.epoch)
    self.epoch += 1


def counts_and_augments(self):
    return (row + np.random.default_rng().random() for row in counts_first(self))


def goes_on(self):
    for _ in range(6):
        self.epoch += 1
        yield self.epoch + random.random()


def rotates(self):
    self.rows.append(self.rows.pop(0))
    return self.rows


def counts_in_its_class(self):
    type(self).passes += 1
    return shuffled(self.passes)


@pytest.mark.parametrize(
    "iterate", [counts_first, counts_last, counts_and_augments, goes_on, rotates, counts_in_its_class]
)
def test_state_that_is_carried_from_pass_to_pass_is_refused(iterate):
    class Own(Stream):
        passes = 0

    with pytest.raises(shmfeed.UserCodeError, match=r"A pass changes Own.*shmfeed\.epoch\(\)"):
        orders(Own(iterate, epoch=0, rows=list(range(12))))


def test_a_count_of_passes_is_refused_though_no_pass_is_finished():
    with feed_of(shmfeed.samples(Stream(counts_first, epoch=0)), 4) as feed, pytest.raises(shmfeed.UserCodeError):
        next(iter(feed))


def endless_cursor(self):
    while True:
        self.epoch += 1
        yield self.epoch


def test_a_count_of_passes_that_starts_from_a_default_of_the_class_is_refused():
    class Own(Stream):
        epoch = 0

    with (
        feed_of(shmfeed.samples(Own(counts_first)), 4) as feed,
        pytest.raises(shmfeed.UserCodeError, match=r"Own\.epoch"),
    ):
        next(iter(feed))


def test_a_cursor_is_refused_after_a_pass_that_was_cut_short_and_goes_on_with_steps():
    stream = Stream(endless_cursor, epoch=0)
    with feed_of(shmfeed.samples(stream), 4) as feed:
        assert joined(itertools.islice(feed, 5)) == list(range(1, 21))
        with pytest.raises(shmfeed.UserCodeError, match=r"Stream\.epoch.*steps=N"):
            next(iter(feed))
    assert joined(epochs_of(shmfeed.samples(stream, steps=5), 4, epochs=2, workers=0)[1]) == list(range(21, 41))
    with feed_of(shmfeed.samples(Stream(lambda _: itertools.count(shmfeed.epoch()))), 4, workers=0) as feed:
        assert [joined(itertools.islice(feed, 2))[0] for _ in range(3)] == [0, 1, 2]


def of_two_ranks(source):
    rows = []
    for rank in range(2):
        with shmfeed.start(shmfeed.Pipeline(source, 4, shuffle=False), workers=0, rank=rank, world_size=2) as feed:
            rows += joined(feed)
    return sorted(rows)


def test_randomness_that_cannot_be_seeded_is_neither_divided_nor_resumed_in_mid_epoch():
    source = shmfeed.samples(lambda: np.random.default_rng().permutation(48))
    with pytest.raises(shmfeed.UsageError, match=r"default_rng\(shmfeed.epoch\(\)\).*steps=N"):
        of_two_ranks(source)
    with feed_of(source, 4) as feed:
        states = [feed.state_dict() for _ in feed]
        feed.load_state_dict(feed.state_dict())
        assert sorted(joined(feed)) == list(range(48))
        feed.load_state_dict(states[2])
        with pytest.raises(shmfeed.UsageError, match=r"in the middle of one.*feed\.set_epoch"):
            list(feed)
        feed.set_epoch(1)
        assert sorted(joined(feed)) == list(range(48))
    seeded = shmfeed.samples(lambda: np.random.default_rng(shmfeed.epoch()).permutation(48))
    assert of_two_ranks(seeded) == list(range(48))
    assert len(of_two_ranks(shmfeed.samples(lambda: iter(np.random.default_rng().random, None), steps=4))) == 16


def test_an_order_that_was_drawn_with_no_seed_before_the_start_is_not_divided():
    def made_with(rng):
        return shmfeed.samples(Stream(lambda self: self.rows, rng=rng, rows=rng.permutation(48)))

    with pytest.raises(shmfeed.UsageError, match=r"default_rng\(0\)"):
        of_two_ranks(made_with(np.random.default_rng()))
    assert of_two_ranks(made_with(np.random.default_rng(0))) == list(range(48))


class DividesInIter:
    def __iter__(self):
        return iter(range(int(os.environ["RANK"]), 16, 2))


class DividesInInit:
    def __init__(self):
        self.rows = range(int(os.environ["RANK"]), 16, 2)

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("kind", [DividesInIter, DividesInInit])
def test_an_iterable_that_names_a_rank_is_divided_only_by_numbers(kind, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    pipeline = shmfeed.Pipeline(shmfeed.samples(kind()), 4, shuffle=False)
    with pytest.raises(shmfeed.UsageError, match=r'by itself.*rank=0, world_size=1.*the same.*rank="auto"'):
        shmfeed.start(pipeline, workers=0)
    with pytest.raises(shmfeed.UsageError, match=r"Pass rank=0, world_size=1.*rank=1, world_size=2"):
        shmfeed.start(pipeline, workers=0, rank="auto")
    for rank, world_size, first in ((0, 1, 1), (1, 2, 9)):
        with shmfeed.start(pipeline, workers=0, rank=rank, world_size=world_size) as feed:
            assert joined(feed) == list(range(first, 16, 2))


def test_the_remedies_for_carried_state_give_each_epoch_its_order():
    assert orders(Stream(lambda _: shuffled(shmfeed.epoch()))) == list(map(shuffled, range(3)))
    assert orders(Told(counts_last)) == list(map(shuffled, range(3)))


@pytest.mark.parametrize("rewinds_last", [False, True])
def test_state_that_the_next_pass_does_not_depend_on_is_accepted(rewinds_last):
    class Cursor:
        def __init__(self):
            self.rows, self.place, self.seen, self.cache = list(range(12)), 0, 0, {}

        def __iter__(self):
            random.shuffle(self.rows)
            self.place *= rewinds_last
            return self

        def __next__(self):
            if self.place == len(self.rows):
                self.place *= not rewinds_last
                raise StopIteration
            self.place, self.seen = self.place + 1, self.seen + 1
            return self.cache.setdefault(self.place, self.rows[self.place - 1]) * 0 + self.rows[self.place - 1]

    got = orders(cursor := Cursor())
    assert [sorted(order) for order in got] == [cursor.rows] * 3 and len(set(map(tuple, got))) == 3


def test_the_callers_own_set_epoch_is_no_change():
    stream = Told(lambda self: itertools.count())
    with feed_of(shmfeed.samples(stream, steps=2), 3) as feed:
        for epoch in range(4):
            stream.set_epoch(epoch)
            assert joined(feed) == list(range(6 * epoch, 6 * epoch + 6))
        assert len(feed) == 2


def test_two_passes_at_once_each_have_their_own_copy(tmp_path):
    class Lines:
        def __init__(self, file):
            self.file, self.shifted = file, lambda line: int(line) + self.shift

        def set_epoch(self, epoch):
            self.shift = 100 * epoch

        def __iter__(self):
            return map(self.shifted, self.file)

        def __del__(self):
            self.file.close()

    (path := tmp_path / "rows").write_text("".join(f"{row}\n" for row in range(20)))
    with open(path) as file, feed_of(shmfeed.samples(Lines(file)), 2, workers=0) as feed:
        pairs = list(zip(feed.epoch(0), feed.epoch(1), strict=True))
        assert joined(pairs, 0) == list(range(20)) and joined(pairs, 1) == list(range(100, 120))
        assert file.readline() == "0\n"


def test_a_large_array_is_shared_and_cannot_be_shuffled_in_place():
    large = np.zeros(40 << 20, "u1")
    assert orders(Stream(lambda self: [self.rows.ctypes.data], rows=large), 1) == [[large.ctypes.data]]
    with pytest.raises(shmfeed.UserCodeError, match="Change a copy"):
        orders(Stream(lambda self: np.random.shuffle(self.rows), rows=large))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [7, 8, 9, 10, 13])
def test_a_stated_length_is_used_and_held_to(length, drop_last):
    with feed_of(shmfeed.samples(Sized(lambda _: range(9), length=length)), 4, drop_last=drop_last, workers=0) as feed:
        assert len(feed) == (length // 4 if drop_last else -(-length // 4))
        if length == 9:
            assert joined(feed) == joined(feed) == list(range(8 if drop_last else 9))
        else:
            with pytest.raises(shmfeed.UserCodeError, match="Correct its __len__"):
                list(itertools.islice(feed, len(feed)))


def test_a_killed_worker_leaves_the_stream_unchanged():
    stream = Stream(lambda _: (np.full(50_000, np.random.random()) for _ in range(300)))
    expected = [batch[0, 0] for batch in batches_of(shmfeed.samples(stream), 2, workers=0)]
    with feed_of(shmfeed.samples(stream), 2, workers=1, memory="80MiB") as feed:
        batches = (batch[0, 0] for batch in feed)
        got = list(itertools.islice(batches, 20))
        os.kill(feed.stats().worker_pids[0], signal.SIGKILL)
        assert [*got, *batches] == expected


def test_the_timeout_is_for_one_sample_and_a_hang_is_named():
    def slow():
        for row in range(13):
            time.sleep(0.1 if row < 7 else 99 * (row == 9))
            yield row

    with feed_of(shmfeed.samples(slow), 7, timeout=0.5) as feed:
        batches = iter(feed)
        assert next(batches).tolist() == list(range(7))
        with pytest.raises(shmfeed.UserCodeError, match=r"(?s)sample 9 of slow.*timeout"):
            next(batches)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shmfeed.samples(row for row in range(3)), r"only once.*samples\(lambda: "),
        (lambda: shmfeed.samples(iter([1, 2])), "only once"),
        (lambda: shmfeed.samples({"a", "b"}), "sorted"),
        (lambda: shmfeed.samples(Stream), "Pass an instance"),
        (lambda: shmfeed.samples(3), "__iter__"),
        (lambda: shmfeed.samples(Stream(list), shards=[0, 1]), "number of copies"),
        (lambda: shmfeed.samples(Indexed(3, int), steps=2), "Leave them out"),
        (lambda: shmfeed.samples(Stream(list))[:2], "cannot be indexed"),
        (lambda: shmfeed.batches(Stream(list)), r"shmfeed\.samples\(that\).*batched=True"),
        (lambda: shmfeed.generator(Stream(list)), r"shmfeed\.samples\(that\).*batched=True"),
        (lambda: shmfeed.Pipeline(shmfeed.samples(Stream(list)), shuffle=False), "needs a batch_size"),
        (lambda: shmfeed.Pipeline(shmfeed.samples(Stream(list)), 2, shuffle=True), "shuffle inside"),
    ],
)
def test_misuse_is_refused_with_a_remedy(make, message):
    with pytest.raises(shmfeed.UsageError, match=message):
        make()


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (Stream(lambda self: self.rows, rows=(row for row in range(9))), "inside __iter__"),
        (Stream(lambda _: (1 // (5 - row) for row in range(9))), "sample 5 of Stream: ZeroDivisionError"),
        (Stream(lambda _: [1, lambda: 2]), "sample 1 of Stream: it cannot go to another worker"),
    ],
)
def test_a_failure_names_its_sample(stream, message):
    with pytest.raises(shmfeed.UserCodeError, match=message):
        orders(stream)
