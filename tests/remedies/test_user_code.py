"""The remedies for datasets, iterables and generators."""

import itertools
import threading
from functools import partial

import numpy as np
from remedies.following import each, follow, plain, plus, read, reading, started, written
from user_checks import Indexed

import shmfeed
from shmfeed import batches, generator, samples

TOKENS = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6]}]
TOKEN_BATCH = [{"input_ids": [[1, 2, 3], [4, 5, 6]]}]
HALVES = [[0, 1], [2, 3]]
in_twos = partial(read, batch_size=2)


def gen(args):
    yield from args


def halves():
    return map(np.array, HALVES)


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


class Miscounted(Stream):
    def __len__(self):
        return 3


class Counted(Stream):
    def __len__(self):
        return len(self.items)


class Advancing:
    """Each pass goes on from the one before."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([self.epoch - 1] * 2)


class Told(Advancing):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


class Walker(Indexed):
    at = -1

    def __getitem__(self, index):
        self.at += 1
        return self.make(self.at)


class Reshuffling(Indexed):
    def on_epoch_end(self):
        self.make = self.make.__self__[::-1].__getitem__


class Growing(Indexed):
    def set_epoch(self, epoch):
        self.length = epoch + 1


class Threaded(Indexed):
    def __init__(self):
        super().__init__(4, int)
        self.done = threading.Event()
        threading.Thread(target=self.read_ahead, daemon=True).start()

    def read_ahead(self):
        self.done.wait()


def read_threaded():
    dataset = Threaded()
    try:
        return in_twos(samples(dataset), workers=1)
    finally:
        dataset.done.set()


def looping(obj):
    return lambda: (obj[index] for index in range(len(obj)))


def forever():
    for number in itertools.count():
        yield np.array([[number]])


def stamped():
    for _ in itertools.count():
        yield np.array([[shmfeed.epoch()]])


def length_of(source, batch_size=None):
    with started(source, batch_size) as feed:
        return len(feed), plain(list(feed))


def read_changed(*, anew):
    """Changes an object whose hook has run, and reads the next epoch."""
    dataset = Growing(1, lambda index: 0)
    dataset.set_epoch = lambda epoch: None
    with started(samples(dataset), 1, workers=1) as feed:
        list(feed), list(feed)
        dataset.make = lambda index: 5
        return read(samples(dataset), 1, workers=1) if anew else list(feed)


def large(megabytes, length=2):
    return batches(Indexed(length, lambda index: np.broadcast_to(np.uint8(index), (1, megabytes << 20))))


def corners(source, batch_size=None, **options):
    with started(source, batch_size, **options) as feed:
        return sorted(batch[:, -1].tolist() for batch in feed)


CASES = {
    "a class": [
        lambda: samples(Stream),
        ("Pass an instance: …(...)", lambda name: in_twos(samples(eval(name)(range(4)))), HALVES),
    ],
    "an iterable as batches": [
        lambda: batches(Stream(TOKENS)),
        ("use … if it yields single samples", written(in_twos, that=Stream(TOKENS)), TOKEN_BATCH),
        ("samples, and … if it yields batches", written(read, that=Stream(np.array(HALVES))), HALVES),
    ],
    "an iterable as a generator": [
        lambda: generator(Stream(TOKENS)),
        ("single samples, write …. If", written(in_twos, that=Stream(TOKENS)), TOKEN_BATCH),
        ("yields batches, write ….\n", written(read, that=Stream(np.array(HALVES))), HALVES),
    ],
    "an iterable as a source": [
        reading(Stream(TOKENS), 2),
        ("shmfeed.samples", reading(samples(Stream(TOKENS)), 2), TOKEN_BATCH),
    ],
    "an object as a source": [
        reading(Indexed(4, int), 2),
        ("shmfeed.samples or", reading(samples(Indexed(4, int)), 2), HALVES),
        ("shmfeed.batches for an object", reading(batches(Indexed(2, HALVES.__getitem__))), HALVES),
    ],
    "a generator object": [
        lambda: generator(gen([])),
        ("Write ….\n", written(partial(read, epochs=2), gen=gen, args=np.array(HALVES)), HALVES * 2),
    ],
    "a generator object as samples": [
        lambda: samples(gen([])),
        ("each epoch: ….\n", written(partial(in_twos, epochs=2), gen=gen, args=range(4)), HALVES * 2),
    ],
    "a generator object in a closure": [
        lambda: read(generator((lambda made: lambda: made)(gen(np.array(HALVES))))),
        ("as in … for batches", written(partial(read, epochs=2), gen=gen, args=np.array(HALVES)), HALVES * 2),
        ("batches, or … for single samples", written(partial(in_twos, epochs=2), gen=gen, args=range(4)), HALVES * 2),
    ],
    "an exhausted iterator": [
        lambda: read(generator((lambda made: lambda: made)(halves())), epochs=2),
        (
            "in each call: ….\n",
            written(lambda fn: read(generator(fn), epochs=2), gen=gen, args=np.array(HALVES)),
            HALVES * 2,
        ),
    ],
    "an iterator made before the pass": [
        lambda: in_twos(samples(Stream(iter(range(4))))),
        ("Make or open that inside __iter__", reading(samples(Stream(range(4))), 2, epochs=2), HALVES * 2),
    ],
    "a set": [lambda: samples({3, 2, 1, 0}), ("Write ….\n", written(in_twos, that={3, 2, 1, 0}), HALVES)],
    "a generator of samples": [
        reading(generator(lambda: iter(TOKENS)), 2),
        ("use shmfeed.samples in place of shmfeed.generator", reading(samples(lambda: iter(TOKENS)), 2), TOKEN_BATCH),
        (
            "say so with ….\n",
            written(partial(read, batch_size=6), fn=lambda: iter(TOKENS)),
            [{"input_ids": [1, 2, 3, 4, 5, 6]}],
        ),
    ],
    "a scalar field": [
        reading(generator(lambda: iter([([1, 2], 0), ([3, 4], 1)])), 2),
        (
            "shmfeed.samples",
            reading(samples(lambda: iter([([1, 2], 0), ([3, 4], 1)])), 2),
            [[[[1, 2], [3, 4]], [0, 1]]],
        ),
        (
            "as in ….\n",
            lambda code: in_twos(generator(lambda: (eval(code, {"value": np.array(row)}) for row in HALVES))),
            [HALVES],
        ),
    ],
    "an object that cannot leave its worker": [
        reading(samples(lambda: iter([threading.Lock()])), 1, map_sample=lambda lock: 1, workers=1),
        ("numbers or text", reading(samples(lambda: iter([1])), 1, map_sample=abs, workers=1), [[1]]),
    ],
    "shards as a count": [
        lambda: generator(gen, shards=8),
        ("such as …, not", written(lambda shards: read(generator(lambda n: [[n]], shards=shards))), np.c_[:8]),
    ],
    "steps for an indexed object": [
        lambda: samples(Indexed(4, int), steps=2),
        ("Leave them out", reading(samples(Indexed(4, int)), 2), HALVES),
    ],
    "a wrong length": [
        reading(samples(Miscounted(range(4))), 2),
        ("Correct its __len__", lambda: length_of(samples(Counted(range(4))), 2), (2, HALVES)),
        ("or remove it", reading(samples(Stream(range(4))), 2), HALVES),
    ],
    "state for the next pass": [
        reading(samples(Advancing()), 2, epochs=2),
        ("shmfeed.epoch()", reading(samples(lambda: [shmfeed.epoch()] * 2), 2, epochs=2), [[0, 0], [1, 1]]),
        ("a set_epoch(epoch) method", reading(samples(Told()), 2, epochs=2), [[0, 0], [1, 1]]),
    ],
    "a cursor over samples": [
        reading(samples(Walker(4, int)), 2),
        ("Follow the index", reading(samples(Indexed(4, int)), 2), HALVES),
        (
            "move any reshuffle into on_epoch_end",
            reading(samples(Reshuffling(2, [0, 1].__getitem__)), 2, epochs=2),
            [[0, 1], [1, 0]],
        ),
        (
            "batches, or … for single samples",
            written(partial(in_twos, epochs=2), fn=lambda: looping(Walker(4, int))()),
            HALVES * 2,
        ),
    ],
    "a cursor over batches": [
        reading(batches(Walker(2, lambda at: [2 * at, 2 * at + 1]))),
        (
            "shuffle=False: … for batches",
            written(partial(read, epochs=2), fn=lambda: looping(Walker(2, HALVES.__getitem__))()),
            HALVES * 2,
        ),
    ],
    "samples that grow": [
        reading(samples(Growing(1, int)), 2, epochs=2),
        (
            "batches, or … for single samples",
            written(partial(in_twos, epochs=2), fn=lambda: range(shmfeed.epoch() + 1)),
            [[0], [0, 1]],
        ),
    ],
    "batches that gain rows": [
        reading(batches(Indexed(2, lambda index: [[index]] * (shmfeed.epoch() + 1))), 4, epochs=2),
        (
            "or use shmfeed.generator",
            reading(generator(looping(Indexed(2, lambda index: [[index]] * (shmfeed.epoch() + 1)))), 4, epochs=2),
            [[[0], [1]], [[0], [0], [1], [1]]],
        ),
    ],
    "a generator that ends before its steps": [
        reading(generator(halves, steps=2), epochs=2),
        ("Loop inside it", reading(generator(lambda: itertools.cycle(halves()), steps=2), epochs=2), HALVES * 2),
        ("or leave steps out", reading(generator(halves), epochs=2), HALVES * 2),
    ],
    "the epoch inside an endless generator": [
        reading(generator(stamped, steps=1), 1, epochs=2),
        (
            "Call shmfeed.epoch() in map_batch",
            reading(generator(forever, steps=1), 1, epochs=2, map_batch=lambda x: x * 0 + shmfeed.epoch()),
            [[[0]], [[1]]],
        ),
        ("or leave steps out", reading(generator(lambda: itertools.islice(stamped(), 1)), 1, epochs=2), [[[0]], [[1]]]),
    ],
    "a shuffled generator": [
        reading(generator(halves), shuffle=True),
        ("Pass … and shuffle inside it", plus(reading(generator(lambda: reversed(HALVES)))), HALVES[::-1]),
    ],
    "a selection of a generator": [
        lambda: generator(halves)[1:],
        ("Make one for each part", reading(generator(lambda: HALVES[1:])), HALVES[1:]),
        ("an object with __len__ and __getitem__", reading(batches(HALVES)[1:]), HALVES[1:]),
    ],
    "a selection of an object with a hook": [
        lambda: samples(Reshuffling(4, [0, 1, 2, 3].__getitem__))[2:],
        (
            "one object for each part",
            reading(samples(Reshuffling(2, [2, 3].__getitem__)), 2, epochs=2),
            [[2, 3], [3, 2]],
        ),
    ],
    "a running thread": [
        read_threaded,
        ("or leave it out", reading(samples(Indexed(4, int)), 2, workers=1), HALVES),
    ],
    "a change after a hook has run": [
        lambda: read_changed(anew=False),
        ("start a new feed", lambda: read_changed(anew=True), [[5]]),
    ],
    "a wide window": [
        lambda: corners(large(3, 100), 1, shuffle=True, workers=1),
        (
            "Set shuffle_window=N",
            lambda: corners(large(3, 100), 1, shuffle=True, workers=1, shuffle_window=2),
            np.c_[:100],
        ),
        ("leave batch_size out", lambda: corners(large(3, 100), shuffle=True, workers=1), np.c_[:100]),
    ],
    "a large batch": [
        lambda: corners(large(40), workers=1, memory="100MiB"),
        ("Give at least …,", lambda memory: corners(large(40), workers=1, memory=memory), [[0], [1]]),
    ],
    "a large batch of a generator": [
        lambda: corners(generator(looping(large(70))), workers=1, memory="100MiB"),
        (
            "Give memory=… or more",
            lambda memory: corners(generator(looping(large(70))), workers=1, memory=memory),
            [[0], [1]],
        ),
    ],
    "no room for batches": [
        reading(generator(halves), workers=1, memory="20MiB"),
        ("Give memory=…,", lambda memory: read(generator(halves), workers=1, memory=memory), HALVES),
    ],
}


@each(CASES)
def test_each_remedy_leads_to_the_right_batches(case):
    follow(*case)
