"""The fields of a batch of any form, for commands that show or count them."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from shmfeed.formats.array import AnyArray
from shmfeed.values import classes, tensors


def arrays_in(value: Any, path: str = "") -> Iterator[tuple[str, AnyArray]]:
    """Each with its path. Whatever is no array counts as an array of objects."""
    if isinstance(value, np.ndarray | np.generic | int | float):
        yield path, np.asarray(value)
    elif tensors.is_tensor(value):
        yield path, tensors.to_array(value.to_dense())
    elif isinstance(value, list | tuple) and value and all(isinstance(item, str | int | float) for item in value):
        yield path, np.array(value)
    elif isinstance(value, list | tuple | Mapping) or is_dataclass(value):
        children: Any = classes.attributes_of(value) if is_dataclass(value) else value
        for key, child in children.items() if isinstance(children, Mapping) else enumerate(children):
            yield from arrays_in(child, f"{path}[{key!r}]")
    else:
        yield path, np.fromiter([value], object).reshape(())
