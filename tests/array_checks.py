"""What the tests of array formats share."""

import ctypes
import pickle
from functools import cache as once

import h5py
import numpy as np

import shmfeed
from shmfeed.formats.detect import opened
from shmfeed.formats.library import ThroughH5py
from shmfeed.formats.unpack import unpacked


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


def needs_h5py(array):
    inner = [*getattr(array, "parts", ()), getattr(array, "source", None)]
    return isinstance(array, ThroughH5py) or any(needs_h5py(each) for each in inner if each is not None)


@once
def _libhdf5():
    """h5py's own copy, as netCDF4 brings another. A look-up in a module goes on to the libraries that it uses."""
    return ctypes.CDLL(h5py.h5p.__file__)


def leave_edges_unfiltered(plist):
    """H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS, which h5py does not offer. The plist must have its chunks already."""
    assert _libhdf5().H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) >= 0


def assert_same(got, expected):
    assert got.shape == expected.shape
    if got.dtype == object:
        for one, other in zip(got, expected, strict=True):
            np.testing.assert_array_equal(one, other, strict=isinstance(other, np.ndarray))
    elif got.dtype.names:
        assert got.dtype == expected.dtype.newbyteorder("=")
        for name in got.dtype.names:
            assert_same(got[name], expected[name])
    else:
        assert got.dtype == expected.dtype.newbyteorder("=")
        np.testing.assert_array_equal(got, expected)


def assert_reads(path, key, expected, axis=0):
    """In order, at random with repeats, as a sorted subset, from the cache, mapped, and as a box."""
    array, expected = array_of(path, key, axis), np.moveaxis(expected, axis, 0)
    chosen = np.random.default_rng(0).integers(len(expected), size=min(len(expected) + 2, 40))
    assert_same(read(array), expected)
    assert_same(read(array, chosen), expected[chosen])
    assert_same(read(array, np.unique(chosen)), expected[np.unique(chosen)])
    assert_same(read(unpacked(array)), expected)
    assert_same(read(array.mapped(), chosen), expected[chosen])
    if expected.size and not array.dtype.hasobject:
        box = tuple(slice(size // 3, size - size // 4) for size in expected.shape)
        assert_same(array.read_box(box).astype(array.dtype), expected[box])
    return array
