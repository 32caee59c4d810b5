"""The remedies for state and randomness that workers cannot share."""

import copy
import itertools
import os
import pickle
import random
import signal
from functools import partial

import numpy as np
import pytest
from remedies.following import each, follow, plain, read, reading, started
from user_checks import Indexed

import shmfeed
from shmfeed import batches, generator, samples

HALVES = [[0, 1], [2, 3]]
NAME = f"remedies-{os.getpid()}"
#: By the words for each in a message. The last is not seeded.
DRAWS = {
    "random,": lambda: random.random(),
    "np.random": lambda: np.random.random(),
    "shmfeed.rng()": lambda: shmfeed.rng().random(),
    None: lambda: random.SystemRandom().random(),
}


def repeats_itself(repeats, *names):
    """A case for code that is run again, where `repeats(draw)` says whether the user gets the same batches."""
    return [partial(repeats, DRAWS[None]), *((name, partial(repeats, DRAWS[name]), True) for name in names)]


def after_a_kill(draw):
    source = generator(lambda: ([draw()] for _ in itertools.count()), steps=10**6)
    with started(source, workers=1) as feed:
        stream = iter(feed)
        first = next(stream)
        os.kill(feed.stats().worker_pids[0], signal.SIGKILL)
        got = [first, *itertools.islice(stream, 500)]
    with started(source) as feed:
        return plain(got) == plain(list(itertools.islice(feed, 501)))


def going_back(source, **options):
    with started(source, 9, **options) as feed:
        epochs = [plain(list(feed)) for _ in range(12)]
        return plain(list(feed.epoch(1))) == epochs[1] != epochs[2]


def after_hooks(draw, **options):
    class Shuffling(list):
        def on_epoch_begin(self):
            self.sort(key=lambda _: draw())

    return going_back(samples(Shuffling(range(9))), **options)


def after_an_order(draw):
    return going_back(np.arange(9), order=lambda epoch, rng: sorted(range(9), key=lambda _: draw()), workers=1)


class Echoing:
    pipe = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.pipe = self.pipe or os.pipe()
        os.write(self.pipe[1], bytes([index]))
        return os.read(self.pipe[0], 1)[0]


def with_an_early_pipe():
    dataset = Echoing()
    dataset.pipe = os.pipe()
    try:
        return read(samples(dataset), 2, workers=1)
    finally:
        for end in dataset.pipe:
            os.close(end)


def changing_a_large_array(prepare):
    class Adding:
        def __init__(self):
            self.values = np.zeros(40 << 20, "u1")

        def __iter__(self):
            head = prepare(self.values[:2])
            head += 1
            yield from head

    return read(samples(Adding()), 2, epochs=2)


class Curriculum(Indexed):
    epoch = 0

    def __init__(self):
        super().__init__(1, None)

    def __getitem__(self, index):
        return self.epoch

    def set_epoch(self, epoch):
        self.epoch = epoch


def told(epoch=None, *, through_feed=False):
    dataset = Curriculum()
    with started(samples(dataset), 1, workers=1) as feed:
        list(feed), list(feed)
        if through_feed:
            return list(feed.epoch(epoch))
        if epoch:
            dataset.set_epoch(epoch)
        return list(feed)


def two_feeds(share, *, changes_back=False):
    dataset = Indexed(1, lambda index: 1)
    original = dataset.make
    with started(samples(dataset), 1, workers=1) as first:
        list(first)
        other = share(dataset)
        other.make = lambda index: 2
        with started(samples(other), 1, workers=1) as second:
            seen = list(second)
            if changes_back:
                other.make = original
            return list(first) + seen


class Reversing(list):
    def on_epoch_end(self):
        self.reverse()


def through_one_server():
    """`start` with a name runs the server that `shmfeed serve` does."""
    with started(samples(Reversing(range(4))), 2, name=NAME, workers=1):
        ranks = [shmfeed.connect(NAME, rank=rank, world_size=2) for rank in range(2)]
        with ranks[0], ranks[1]:
            return [[list(feed) for feed in ranks] for _ in range(2)]


def elsewhere(reach):
    """What a forked child reads from the feed that `reach` gives it."""
    with started(np.arange(4), 2, name=NAME, workers=1) as feed:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writer, pickle.dumps(plain(list(reach(feed)))))
            except shmfeed.ShmfeedError as error:
                os.write(writer, pickle.dumps(error))
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as answer:
            result = pickle.loads(answer.read())
        os.waitpid(child, 0)
    if isinstance(result, Exception):
        raise result
    return result


def pickled():
    with started(np.arange(4), 2) as feed:
        pickle.dumps(feed)


def counted(**options):
    with started(generator(lambda: itertools.cycle(HALVES), **options), workers=1, timeout=1) as feed:
        return feed.count(), list(feed)


def without_row_one(batch_size):
    return read(np.arange(4), batch_size, map_sample=lambda row: row + 0 // int(row - 1), on_error="skip", ranks=2)


def with_many_iterators(*, keeps_them):
    with started(np.arange(4), 2, workers=1) as feed:
        kept, firsts = [], []
        for _ in range(257):
            kept = [*(kept if keeps_them else ()), feed.epoch(0)]
            firsts.append(next(kept[-1]).tolist())
        return firsts


def grown(*, starts_anew):
    listed = [0, 1]
    start = partial(started, np.arange(4), 2, order=lambda epoch, rng: listed, workers=1)
    with start() as feed:
        list(feed)
        listed.extend([2, 3])
        if not starts_anew:
            return list(feed)
    with start() as feed:
        return list(feed)


def counting_epochs(prepare):
    count = bytearray(1)

    class Counting(Indexed):
        def on_epoch_end(self):
            nonlocal count
            count = prepare(count)
            count[0] += 1

    dataset = Counting(1, lambda _: count[0])
    return [read(samples(dataset), 1, epochs=2) for _ in range(2)]


def in_another_run(*, seed, epoch=None):
    """Goes on from the position of a run whose seed was 0, or else from the start of `epoch`."""
    with started(samples(Reversing(drawn(0).ravel())), 2) as feed:
        next(iter(feed))
        saved = feed.state_dict()
    with started(samples(Reversing(drawn(seed).ravel())), 2) as feed:
        if epoch is None:
            feed.load_state_dict(saved)
        return list(feed.epoch(epoch) if epoch else feed)


def drawn(seed):
    return np.reshape(random.Random(seed).sample(range(6), 6), (3, 2))


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else np.arange(2)


CASES = {
    "a hook that a worker runs again": repeats_itself(partial(after_hooks, workers=1), "np.random"),
    "many open iterators": [
        partial(with_many_iterators, keeps_them=True),
        ("Let go of the old ones", partial(with_many_iterators, keeps_them=False), [[0, 1]] * 257),
    ],
    "an order that grows": [
        partial(grown, starts_anew=False),
        ("Start a new feed for that", partial(grown, starts_anew=True), HALVES),
    ],
    "a change that cannot be taken back": [
        partial(counting_epochs, lambda count: count),
        ("a copy of it, and assign that", partial(counting_epochs, copy.copy), [[[0], [1]]] * 2),
    ],
    "an object that is made in another order": [
        partial(in_another_run, seed=1),
        ("Seed it before it is made", partial(in_another_run, seed=0), drawn(0)[1:]),
        ("start at a new epoch", partial(in_another_run, seed=1, epoch=1), drawn(1)[::-1, ::-1]),
    ],
    "a sample that cannot be pickled": [
        reading(samples(lambda: iter([lambda: 1])), 1, workers=1),
        (
            "Yield arrays, numbers and text",
            reading(samples(lambda: iter([([1], 2, "a")])), 1, workers=1),
            [[[[1]], [2], ["a"]]],
        ),
    ],
    "fields that are nested deeply": [reading(nested(40), 2), ("Flatten them", reading(nested(1), 2), [nested(1)])],
    "a generator that is replayed": repeats_itself(after_a_kill, "random,", "np.random", "shmfeed.rng()"),
    "a hook that runs again": repeats_itself(after_hooks, "random,", "np.random", "shmfeed.rng()"),
    "an order that is called again": repeats_itself(after_an_order, "random,", "np.random"),
    "a name that is no word": [
        reading(np.arange(4), 2, name="my/feed", workers=1),
        ("a plain word", reading(np.arange(4), 2, name=NAME, workers=1), HALVES),
    ],
    "a pipe from before the start": [
        with_an_early_pipe,
        ("Open it on first use", lambda: read(samples(Echoing()), 2, workers=2), HALVES),
    ],
    "a large array that a pass changes": [
        partial(changing_a_large_array, np.asarray),
        ("Change a copy of it", partial(changing_a_large_array, np.copy), [[1, 1], [1, 1]]),
    ],
    "set_epoch with another epoch": [
        partial(told, 7),
        ("Leave your own call out", told, [[2]]),
        ("feed.epoch(e)", partial(told, 7, through_feed=True), [[7]]),
    ],
    "one object for two feeds": [
        partial(two_feeds, lambda dataset: dataset),
        ("copy.deepcopy(obj)", partial(two_feeds, copy.deepcopy), [[1], [2]]),
        ("change it back", partial(two_feeds, lambda dataset: dataset, changes_back=True), [[1], [2]]),
    ],
    "hooks on several ranks": [
        reading(samples(Reversing(range(4))), 2, ranks=2),
        ("use shmfeed.connect in each rank", through_one_server, [[[[0, 1]], [[2, 3]]], [[[3, 2]], [[1, 0]]]]),
    ],
    "a feed after a fork": [
        partial(elsewhere, lambda feed: feed),
        ("shmfeed.connect in the child", partial(elsewhere, lambda feed: shmfeed.connect(NAME)), HALVES),
    ],
    "a pickled feed": [
        pickled,
        ("Call shmfeed.connect", partial(elsewhere, lambda feed: shmfeed.connect(NAME)), HALVES),
    ],
    "counting an endless generator": [counted, ("Give steps=N", partial(counted, steps=2), (2, HALVES))],
    "a step that fails whole on one rank": [
        partial(without_row_one, 1),
        ("use larger batches", partial(without_row_one, 2), [[[0]], [[2, 3]]]),
    ],
    "whole batches that change their keys": [
        reading(batches([{"a": [1]}, {"b": [2]}])),
        ("the same tuples and keys", reading(batches([{"a": [1]}, {"a": [2]}])), [{"a": [1]}, {"a": [2]}]),
    ],
}


@each(CASES)
def test_each_remedy_leads_to_the_right_batches(case):
    follow(*case)


def test_steps_give_a_generator_or_an_iterable_its_length():
    for make, batch_size, items in (generator, None, HALVES), (samples, 2, range(4)):
        endless = partial(itertools.cycle, items)
        with started(make(endless), batch_size) as feed, pytest.raises(TypeError, match=f"steps=N.*{make.__name__}"):
            len(feed)
        with started(make(endless, steps=2), batch_size) as feed:
            assert (len(feed), plain(list(feed))) == (2, HALVES)
