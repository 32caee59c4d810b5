"""The remedies for values that make no batch."""

from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from remedies.following import each, follow, reading

from shmfeed import batches, generator, samples

HUGE = 2**53 + 1
MASKED = np.ma.array([1, 2], mask=[False, True])
FRAMES = [pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [4], "a": [3]})]
SENTENCES = [{"ids": [7], "labels": [8]}, {"ids": [7, 7], "labels": [8, 8]}]
RAGGED = [np.array([1]), np.array([2, 3])]
RAGGED_BATCHES = [np.array([[1]]), np.array([[2, 3]])]
mixed = reading(batches([np.full((3, length), length) for length in range(1, 6)]), 9, shuffle=True)


def pair(one, other, **options):
    """Reads one batch of two samples."""
    return reading(samples([one, other]), 2, **options)


def collated(value):
    return reading(np.arange(2), 2, collate=lambda rows: value)


def ragged(source):
    mistake = reading(source, 2)
    return [
        mistake,
        ("Set …=VALUE to pad", lambda option: mistake(**{option: 0}), [[[1, 0], [2, 3]]]),
        ("resize them", partial(mistake, map_sample=lambda row: np.resize(row, 2)), [[[1, 1], [2, 3]]]),
        ("keep them apart with collate=list", partial(mistake, collate=list), [[[1], [2, 3]]]),
    ]


def changing(source):
    mistake = reading(source, 2)
    return [mistake, ("apart with collate=list", partial(mistake, collate=list), [[{"a": 1}, {"b": 2}]])]


class Point:
    def __init__(self, x):
        self.x = x


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


CASES = {
    "ragged samples": ragged(samples(RAGGED)),
    "a ragged iterable": ragged(samples(lambda: iter(RAGGED))),
    "ragged batches": ragged(batches(RAGGED_BATCHES)),
    "a ragged generator": ragged(generator(lambda: iter(RAGGED_BATCHES))),
    "ragged batches that are mixed": [
        mixed,
        (
            "collate=list",
            lambda: mixed(collate=list, workers=1) == [[[row[0]] * row[0] for row in rows] for rows in mixed(pad=0)],
            True,
        ),
    ],
    "other axes": [
        pair([1], [[2]]),
        ("Give them the same number of axes", pair([[1]], [[2]]), [[[[1]], [[2]]]]),
        ("collate=list", pair([1], [[2]], collate=list), [[[1], [[2]]]]),
    ],
    "a field with no pad": [
        pair(*SENTENCES, pad={"ids": 0}),
        (
            "Give pad an entry for this field",
            pair(*SENTENCES, pad={"ids": 0, "labels": -1}),
            [{"ids": [[7, 0], [7, 7]], "labels": [[8, -1], [8, 8]]}],
        ),
    ],
    "a pad with no field": [
        pair((1, 1), (2, 2), pad={"ids": 0}),
        (
            "their structure",
            pair(*zip(RAGGED, RAGGED, strict=True), pad=(0, 9)),
            [[[[1, 0], [2, 3]], [[1, 9], [2, 3]]]],
        ),
        ("or one value", pair(*zip(RAGGED, RAGGED, strict=True), pad=0), [[[[1, 0], [2, 3]]] * 2]),
    ],
    "a pad that is no value": [
        pair(*SENTENCES, pad=max),
        (
            "one for each field, such as …, but",
            lambda pad: pair(*SENTENCES, pad=eval(pad))(),
            [{"ids": [[7, 0], [7, 7]], "labels": [[8, -100], [8, 8]]}],
        ),
    ],
    "a pad outside its type": [
        pair(np.uint8([1]), np.uint8([2, 3]), pad=-1),
        ("Change its type", pair(np.int16([1]), np.int16([2, 3]), pad=-1), [[[1, -1], [2, 3]]]),
        ("or the value", pair(np.uint8([1]), np.uint8([2, 3]), pad=255), [[[1, 255], [2, 3]]]),
    ],
    "pad beside collate": [
        pair(*RAGGED, pad=0, collate=list),
        (
            "Pad inside it, and leave pad out",
            pair(*RAGGED, collate=lambda rows: np.stack([np.pad(row, (0, 2 - len(row))) for row in rows])),
            [[[1, 0], [2, 3]]],
        ),
    ],
    "samples that change their keys": changing(samples([{"a": 1}, {"b": 2}])),
    "an iterable that changes its keys": changing(samples(lambda: iter([{"a": 1}, {"b": 2}]))),
    "batches that change their keys": changing(batches([{"a": [1]}, {"b": [2]}])),
    "a generator that changes its keys": changing(generator(lambda: [{"a": [1]}, {"b": [2]}], batched=True)),
    "a list that holds rows": [
        reading(batches([([np.ones(3), np.zeros(3)], np.arange(2))])),
        (
            "np.stack",
            reading(batches([(np.stack([np.ones(3), np.zeros(3)]), np.arange(2))])),
            [[[[1] * 3, [0] * 3], [0, 1]]],
        ),
        ("collate=fn", pair([1], [2, 3], collate=lambda rows: (np.concatenate(rows), [0, 1])), [[[1, 2, 3], [0, 1]]]),
    ],
    "an object": [
        pair(Point(1), Point(2)),
        ("in tuples and dicts", pair(vars(Point(1)), vars(Point(2))), [{"x": [1, 2]}]),
        ("with collate=", lambda: [point.x for point in pair(Point(1), Point(2), collate=list)()[0]], [1, 2]),
    ],
    "None beside an array": [
        pair(([1, 2],), (None,)),
        ("Return an array always", pair(([1, 2],), ([0, 0],)), [[[[1, 2], [0, 0]]]]),
        ("or use collate=", pair(([1, 2],), (None,), collate=list), [[[[1, 2]], [None]]]),
    ],
    "text beside numbers": [pair("a", 1), ("Give it one type", pair("a", "1"), [["a", "1"]])],
    "a date beside a float": [
        pair(np.datetime64(1, "ns"), 0.5),
        ("Give it one type", pair(1.0, 0.5), [[1, 0.5]]),
    ],
    "a number past 64 bits": [pair(2**70, 1), ("Return it as text", pair(str(2**70), "1"), [[str(2**70), "1"]])],
    "an id beside a float": [
        pair([HUGE, 0.5], [1, 1.5]),
        ("as a field of their own", pair((HUGE, 0.5), (1, 1.5)), [[[HUGE, 1], [0.5, 1.5]]]),
    ],
    "an id beside a float in a frame": [
        reading(batches([pd.DataFrame({"id": [HUGE], "x": [0.5]})])),
        ("as a field of their own", reading(batches([(pd.Series([HUGE]), pd.Series([0.5]))])), [[[HUGE], [0.5]]]),
    ],
    "a mask": [pair(MASKED, MASKED), ("filled(VALUE)", pair(MASKED.filled(9), MASKED.filled(0)), [[[1, 9], [1, 0]]])],
    "columns that change places": [
        reading(batches(FRAMES)),
        ("frame[names]", reading(batches([frame[["a", "b"]] for frame in FRAMES])), [[[1, 2]], [[3, 4]]]),
        ("to_numpy()", reading(batches([frame.to_numpy() for frame in FRAMES])), [[[1, 2]], [[4, 3]]]),
    ],
    "keys that are no text": [
        pair({(0, 1): 1}, {(0, 1): 2}),
        ("Use strings", pair({"0": 1}, {"0": 2}), [{"0": [1, 2]}]),
    ],
    "no fields": [
        pair((), ()),
        ("Return from 1 to … arrays", lambda most: pair(*[(1,) * int(most)] * 2)()[0][-1], [1, 1]),
    ],
    "a deep sample": [pair(nested(99), nested(99)), ("Flatten", pair({"a": 1}, {"a": 2}), [{"a": [1, 2]}])],
    "a deep collated batch": [collated(nested(99)), ("Flatten", collated({"a": 1}), [{"a": 1}])],
    "a collated defaultdict": [
        collated(defaultdict(lambda: 0, a=1)),
        ("Return dict(that)", collated(dict(defaultdict(lambda: 0, a=1))), [{"a": 1}]),
    ],
    "a collated category": [
        collated(pd.Series(["a", "b"], dtype="category")),
        ("Convert them with astype", collated(pd.Series(["a", "b"], dtype="category").astype(str)), [["a", "b"]]),
    ],
    "a collated iterator": [
        reading(np.arange(2), 2, collate=reversed),
        ("in lists", reading(np.arange(2), 2, collate=lambda rows: list(reversed(rows))), [[1, 0]]),
    ],
    "map_sample on a scalar field": [
        reading(batches([(np.arange(2), 5)]), map_sample=lambda x, n: x + n),
        ("map_batch", reading(batches([(np.arange(2), 5)]), map_batch=lambda x, n: x + n), [[5, 6]]),
    ],
    "collate on a scalar field": [
        reading(batches([(np.arange(2), 5)]), collate=list),
        ("map_batch", reading(batches([(np.arange(2), 5)]), map_batch=lambda x, n: x + n), [[5, 6]]),
    ],
    "a map of one argument": [
        pair((1, 2), (3, 4), map_sample=lambda sample: sum(sample)),
        ("one argument for each field", pair((1, 2), (3, 4), map_sample=lambda x, y: x + y), [[3, 7]]),
    ],
}


@each(CASES)
def test_each_remedy_leads_to_the_right_batch(case):
    follow(*case)
