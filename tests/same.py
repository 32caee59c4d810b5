"""Compares two batches of any form in their values, types and containers."""

import collections
import enum
import sys

import numpy as np


def _is(value, module, name):
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def assert_same(got, expected, path="batch"):
    if _is(expected, "PIL.Image", "Image"):
        assert _is(got, "PIL.Image", "Image"), path
        assert (got.mode, got.size, got.getpalette()) == (expected.mode, expected.size, expected.getpalette()), path
        assert got.tobytes() == expected.tobytes(), path
        return
    assert type(got) is type(expected), f"{path} is a {type(got)}, not a {type(expected)}"
    if _is(expected, "torch", "Tensor"):
        sys.modules["torch"].testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=path)
        assert_same(vars(got), vars(expected), path)
    elif _is(expected, "pandas", "Series"):
        sys.modules["pandas"].testing.assert_series_equal(got, expected)
    elif _is(expected, "pandas", "DataFrame"):
        sys.modules["pandas"].testing.assert_frame_equal(got, expected)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(got, expected, path, strict=True)
    elif isinstance(expected, collections.abc.Mapping):
        assert list(got) == list(expected), path
        for key in expected:
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), path
        for place, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{place}]")
    elif hasattr(expected, "__dict__") and not isinstance(expected, enum.Enum) and vars(expected):
        assert_same(vars(got), vars(expected), path)
    else:
        assert got is expected or got == expected, path
