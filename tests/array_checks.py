"""What the tests of array formats share."""

import pickle

import numpy as np

import shmfeed
from shmfeed.sources import cache
from shmfeed.sources.formats.detect import opened


def array_of(path, key=None, axis=None):
    """The reader as a worker gets it: after pickling."""
    (column,) = shmfeed.arrays(path, key, axis=axis).columns
    (array,) = pickle.loads(pickle.dumps(column.shards))
    array.prepare()
    return array


def read(array, rows=None):
    rows = np.arange(len(array)) if rows is None else np.asarray(rows, np.int64)
    out = np.empty((len(rows), *array.shape[1:]), array.dtype)
    if not out.dtype.hasobject:
        # A reader that leaves anything unwritten must not pass by luck.
        out.reshape(-1).view(np.uint8)[:] = 0xA5
    array.read_into(rows, out)
    return out


def names_in(path):
    with opened(str(path)) as container:
        return container.names()


def assert_same(got, expected):
    assert got.shape == expected.shape
    if got.dtype == object:
        for one, other in zip(got, expected, strict=True):
            np.testing.assert_array_equal(one, other, strict=isinstance(other, np.ndarray))
    else:
        assert got.dtype == expected.dtype.newbyteorder("=")
        np.testing.assert_array_equal(got, expected)


def assert_reads(path, key, expected, axis=0):
    """In order, at random with repeats, as a sorted subset, and from the cache."""
    array, expected = array_of(path, key, axis), np.moveaxis(expected, axis, 0)
    chosen = np.random.default_rng(0).integers(len(expected), size=min(len(expected) + 2, 40))
    assert_same(read(array), expected)
    assert_same(read(array, chosen), expected[chosen])
    assert_same(read(array, np.unique(chosen)), expected[np.unique(chosen)])
    assert_same(read(cache.unpacked(array)), expected)
    return array
