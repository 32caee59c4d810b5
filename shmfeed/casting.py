"""Changing the type of whole numbers, which NumPy calls safe even where it rounds them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def first_altered(values: NDArray[Any], dtype: np.dtype[Any]) -> int | None:
    """The first whole number of an array that would have another value as `dtype`, if there is one."""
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
