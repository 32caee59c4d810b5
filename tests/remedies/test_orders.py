"""The remedies for orders, ranks, positions and the use of a feed."""

import os
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
from remedies.following import each, follow, plus, read, reading, started, written

import shmfeed
from shmfeed import batches, generator

ROWS = np.arange(4)
HALVES = [[0, 1], [2, 3]]
THIRDS = [[0, 1], [2, 3], [4, 5]]


def ordered(listed, batch_size=None, source=ROWS, **options):
    return reading(source, batch_size, order=lambda epoch, rng: listed, **options)


def launched(variables=None, **options):
    """Reads as the second of two processes."""
    with patch.dict(os.environ, {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"} | (variables or {})):
        return read(ROWS, 2, **options)


def one_epoch(pipeline):
    with shmfeed.start(pipeline, workers=0) as feed:
        return list(feed)


def resumed(batch_size=3, state=None, epoch=None, **options):
    """Goes on from the position after three of four rows."""
    with started(ROWS, 3) as feed:
        next(iter(feed))
        state = state or feed.state_dict()
    with started(ROWS, batch_size, **options) as feed:
        feed.load_state_dict(state)
        return list(feed)


def broken_off(*, sets_epoch):
    """Two steps of each of three epochs, on one of two ranks."""
    with started(np.arange(12), 2, rank=0, world_size=2, map_batch=lambda x: x + 100 * shmfeed.epoch()) as feed:
        seen = []
        for epoch in range(3):
            if sets_epoch:
                feed.set_epoch(epoch)
            seen += [batch[0] for batch in islice(feed, 2)]
        return seen


def closed():
    with started(ROWS, 2) as feed:
        pass
    return list(feed)


def growing(epoch, rng):
    return ROWS[: epoch + 1]


CASES = {
    "no batch_size": [
        reading(ROWS),
        ("needs a batch_size", reading(ROWS, 2), HALVES),
        ("an order that lists batches", ordered([[3], [0, 1]]), [[3], [0, 1]]),
    ],
    "no shuffle": [
        reading(ROWS, 4, shuffle=None),
        ("order: … to train", lambda option: sorted(plus(reading(ROWS, 4))(option)[0]), ROWS),
        ("train, … to evaluate", plus(reading(ROWS, 2)), HALVES),
    ],
    "a window with no shuffle": [reading(ROWS, 2, shuffle_window=2), ("Leave it out", reading(ROWS, 2), HALVES)],
    "listed batches with a batch_size": [ordered(HALVES, 2), ("leave batch_size out", ordered(HALVES), HALVES)],
    "listed rows with no batch_size": [
        ordered([3, 2, 1]),
        ("a list of indices for each batch", ordered([[3], [2, 1]]), [[3], [2, 1]]),
        ("give the Pipeline a batch_size", ordered([3, 2, 1], 2), [[3, 2], [1]]),
    ],
    "an empty batch": [ordered([[1], []]), ("Leave it out", ordered([[1]]), [[1]])],
    "an empty order": [ordered([], 2), ("at least one", ordered([3], 2), [[3]])],
    "masks as batches": [
        ordered([ROWS > 1]),
        ("Use ….\n", written(lambda rows: ordered([rows])(), np=np, mask=ROWS > 1), [[2, 3]]),
    ],
    "an order that grows": [
        reading(ROWS, 2, order=growing, epochs=2),
        (
            "repeating rows if need be",
            reading(ROWS, 2, order=lambda *place: np.resize(growing(*place), 2), epochs=2),
            [[0, 0], [0, 1]],
        ),
    ],
    "an order of whole batches with a batch_size": [
        ordered([1, 0], 2, batches(HALVES)),
        ("Leave batch_size out", ordered([1, 0], None, batches(HALVES)), HALVES[::-1]),
        ("a source of single rows", ordered([1, 0], 2), [[1, 0]]),
    ],
    "whole batches that do not divide": [
        reading(batches(THIRDS), ranks=2),
        ("Set …, or", plus(reading(batches(THIRDS), ranks=2)), [[[0, 1]], [[2, 3]]]),
        ("a batch_size", reading(batches(THIRDS), 2, ranks=2), [[[0, 1], [4]], [[2, 3], [5]]]),
    ],
    "fewer whole batches than ranks": [
        reading(batches(HALVES), ranks=4),
        ("Use fewer ranks", reading(batches(HALVES), ranks=2), [[[0, 1]], [[2, 3]]]),
        ("a batch_size", reading(batches(HALVES), 2, ranks=4), [[[0]], [[1]], [[2]], [[3]]]),
    ],
    "fewer listed batches than ranks": [
        ordered(HALVES, ranks=4, drop_last=True),
        ("Use fewer ranks", ordered(HALVES, ranks=2, drop_last=True), [[[0, 1]], [[2, 3]]]),
        ("keep the last batch", ordered(HALVES, ranks=4), [[[0]], [[1]], [[2]], [[3]]]),
    ],
    "a listed last batch of one row": [
        ordered([*HALVES, [0]], ranks=2),
        ("Set … to leave", plus(ordered([*HALVES, [0]], ranks=2)), [[[0, 1]], [[2, 3]]]),
    ],
    "a generated last batch with a scalar": [
        reading(generator(lambda: [(rows, 9) for rows in THIRDS]), ranks=2),
        (
            "Set … to leave",
            plus(reading(generator(lambda: [(rows, 9) for rows in THIRDS]), ranks=2)),
            [[[[0, 1], 9]], [[[2, 3], 9]]],
        ),
    ],
    "fewer rows than ranks": [
        reading(ROWS, 1, ranks=5),
        ("Use fewer ranks", reading(ROWS, 2, ranks=2), np.c_[HALVES][:, None]),
    ],
    "only a short batch": [
        reading(ROWS, 5, drop_last=True),
        ("a smaller batch_size", reading(ROWS, 3, drop_last=True), [[0, 1, 2]]),
        ("keep the last batch", reading(ROWS, 5), [ROWS]),
    ],
    "no rank under a launcher": [
        launched,
        ("Pass … to divide it", plus(launched), [[2, 3]]),
        ("it, or … to give each all", plus(launched), HALVES),
    ],
    "another world size than the launcher's": [
        partial(launched, rank="auto", world_size=3),
        ("Leave world_size out", partial(launched, rank="auto"), [[2, 3]]),
    ],
    "a launcher's broken variables": [
        partial(launched, {"RANK": "one"}, rank="auto"),
        ("Pass rank and world_size", partial(launched, {"RANK": "one"}, rank=1, world_size=2), [[2, 3]]),
    ],
    "a rank alone": [partial(launched, rank=1), ("two numbers, or …, not", plus(launched), [[2, 3]])],
    "passes that are broken off": [
        partial(broken_off, sets_epoch=False),
        ("call set_epoch(e) before each pass", partial(broken_off, sets_epoch=True), [0, 4, 100, 104, 200, 204]),
    ],
    "another pipeline's position": [partial(resumed, 2), ("Use the same source and settings", resumed, [[3]])],
    "no position": [partial(resumed, state={"epoch": 1}), ("what feed.state_dict() returned", resumed, [[3]])],
    "too few rows after a position": [partial(resumed, rank=0, world_size=2), ("Use fewer ranks", resumed, [[3]])],
    "a closed feed": [closed, ("inside its `with` block", reading(ROWS, 2), HALVES)],
    "a loop over a pipeline": [
        lambda: list(shmfeed.Pipeline(ROWS, 2, shuffle=False)),
        ("with shmfeed.start(pipeline) as feed", lambda: one_epoch(shmfeed.Pipeline(ROWS, 2, shuffle=False)), HALVES),
    ],
    "a source given to start": [
        lambda: shmfeed.start(ROWS),
        ("Wrap a source: ….\n", written(lambda made: sorted(*one_epoch(made)), source=ROWS, batch_size=4), ROWS),
    ],
    "a generator given to start": [
        lambda: shmfeed.start(generator(lambda: HALVES)),
        ("Wrap a source: ….\n", written(one_epoch, source=generator(lambda: HALVES), batch_size=2), HALVES),
    ],
    "a name with no workers": [
        reading(ROWS, 2, name="remedies"),
        ("Leave name out", reading(ROWS, 2), HALVES),
        ("give workers", reading(ROWS, 2, name=f"remedies-{os.getpid()}", workers=1), HALVES),
    ],
    "memory with no unit": [
        reading(ROWS, 2, memory=512, workers=1),
        ('as in "…".', lambda memory: read(ROWS, 2, memory=memory, workers=1), HALVES),
    ],
    "more memory than there is": [
        reading(ROWS, 2, memory="900TiB", workers=1),
        ("such as ….\n", lambda memory: read(ROWS, 2, memory=memory, workers=1), HALVES),
    ],
    "the indices of a generator": [
        lambda: shmfeed.Pipeline(generator(lambda: HALVES), shuffle=False).indices(0, 0),
        ("Return an id as a field", reading(generator(lambda: [{"id": [0, 1]}])), [{"id": [0, 1]}]),
    ],
}


@each(CASES)
def test_each_remedy_leads_to_the_right_rows(case):
    follow(*case)
