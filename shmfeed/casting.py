"""Changes of type that NumPy calls safe, though they round whole numbers or wrap dates around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# float64 holds every whole number up to this size.
EXACT_IN_FLOAT = 2**53


def first_altered(values: NDArray[Any], dtype: np.dtype[Any]) -> object | None:
    """The first whole number or time in an array that would have another value as `dtype`, if there is one."""
    if values.dtype.names and dtype.names:
        altered = (first_altered(values[name], dtype[name].base) for name in dtype.names)
        return next((value for value in altered if value is not None), None)
    if values.dtype.kind in "mM" and values.dtype != dtype:
        returned = values.astype(dtype).astype(values.dtype)
        return next(iter(values[(returned != values) & ~np.isnat(values)]), None)
    if values.dtype.kind not in "iu" or values.dtype == dtype or dtype.kind not in "iufc":
        return None
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        most = 2 ** (np.finfo(dtype).nmant + 1)
        least = -most
    doubtful = values[(values < least) | (values > most)]
    # Python compares an int with a float exactly.
    pairs = zip(doubtful.tolist(), doubtful.astype(dtype).tolist(), strict=True)
    return next((before for before, after in pairs if before != after), None)
