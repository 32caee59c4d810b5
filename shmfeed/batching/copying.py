"""Copies a sample for a map that may write to it. It may be part of what the user's object holds for later epochs."""

import copy
import pickle
from collections import UserDict, deque
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from shmfeed.batching.objects import is_users_class
from shmfeed.values.classes import attributes_of, with_attributes
from shmfeed.values.tensors import is_tensor

# An attribute past these sizes is taken for data that all samples refer to, which is not copied for each.
MAX_ATTRIBUTE_BYTES = 32 << 20
MAX_ATTRIBUTE_ITEMS = 10_000
_ARRAYS = (np.ndarray, np.void)
_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})


def private(value: Any, *, in_object: bool = False) -> Any:
    if isinstance(value, _ARRAYS):
        return copy.deepcopy(value) if value.dtype.hasobject else value.copy()
    if isinstance(value, str | int | float):
        return value
    kind = type(value)
    if kind in (tuple, list):
        if _IMMUTABLE.issuperset(map(type, value)):
            return kind(value)
        return kind([private(child, in_object=in_object) for child in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(private(child, in_object=in_object) for child in value)
    if isinstance(value, dict | UserDict | SimpleNamespace):
        own = copy.copy(value)
        fields = own if isinstance(own, dict | UserDict) else vars(own)
        fields.update({key: private(child, in_object=in_object) for key, child in fields.items()})
        return own
    if hasattr(kind, "iloc"):
        # pandas's own deep copy shares the lists and arrays in its cells.
        return pickle.loads(pickle.dumps(value))
    if isinstance(value, bytearray | set | deque) or kind.__module__.startswith(("PIL.", "scipy.sparse")):
        return value.copy() if hasattr(value, "copy") else value
    if is_tensor(value):
        return value.clone()
    if is_dataclass(kind):
        attributes = {name: private(child, in_object=in_object) for name, child in attributes_of(value).items()}
        return with_attributes(copy.copy(value), attributes)
    # An object inside an object may be the dataset itself.
    return _with_own_attributes(value) if not in_object and _is_plain_object(value) else value


def _is_plain_object(value: Any) -> bool:
    """A class of the user's, which leaves copying and deleting to Python."""
    kind = type(value)
    return (
        hasattr(value, "__dict__")
        and not any("__reduce_ex__" in vars(base) or "__reduce__" in vars(base) for base in kind.__mro__[:-1])
        and not hasattr(kind, "__del__")
        and is_users_class(kind)
    )


def _with_own_attributes(value: Any) -> Any:
    own = copy.copy(value)
    for name, attribute in list(vars(own).items()):
        if isinstance(attribute, np.ndarray) and attribute.nbytes > MAX_ATTRIBUTE_BYTES:
            vars(own)[name] = view = attribute.view()
            view.flags.writeable = False
        elif _size(attribute) <= MAX_ATTRIBUTE_ITEMS:
            vars(own)[name] = private(attribute, in_object=True)
    return own


def _size(container: Any) -> int:
    return len(container) if isinstance(container, list | tuple | dict | set) or hasattr(container, "iloc") else 0
