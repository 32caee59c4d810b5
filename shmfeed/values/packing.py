"""Takes any value apart into its arrays and a description of the rest, so that it can cross the arena as it is."""

import pickle
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shmfeed import nest
from shmfeed.errors import Unusable
from shmfeed.values import classes, conversions, parts, tensors
from shmfeed.values.parts import AnyPart
from shmfeed.values.sealed import Sealed

_SIMPLE = frozenset({type(None), bool, int, float, str, bytes})
# Their tensors become arrays.
_OTHER_FRAMEWORKS = ("jax", "jaxlib", "keras", "tensorflow")
_encode = msgspec.msgpack.Encoder().encode


def pack(value: Any, *, may_pickle: bool = False) -> Sealed:
    """Its first leaf is the description, and the others are views of the value's own arrays.

    `may_pickle` is for a value that only another worker will open.
    """
    packer = _Packer(may_pickle)
    try:
        description = _encode(packer.part(value))
    except Unusable as error:
        path = "".join(packer.path)
        raise Unusable(f"{f'field {path:.200}' if path else 'it'} {error}") from None
    return Sealed(nest.PACKED, [np.frombuffer(description, np.uint8), *packer.arrays])


class _Packer:
    def __init__(self, may_pickle: bool) -> None:
        self._may_pickle = may_pickle
        self.arrays: list[NDArray[Any]] = []
        #: An array that stands in two places is stored once. Each is kept, so that no other gets its `id`.
        self._stored: dict[int, tuple[object, int]] = {}
        self._depth = 0
        #: The way to the part that failed, filled as the error passes each level.
        self.path: list[str] = []

    def part(self, value: Any) -> AnyPart:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return parts.Array(self._store(value, value))
        is_sequence = kind is list or kind is tuple
        if kind in _SIMPLE or (is_sequence and _SIMPLE.issuperset(map(type, value))):
            # msgpack has no whole numbers past 64 bits, and no lone surrogates.
            with suppress(OverflowError, UnicodeEncodeError):
                return parts.Simple(msgspec.Raw(_encode(value)), kind is tuple)
        if self._depth > nest.MAX_DEPTH:
            raise Unusable(f"is nested more than {nest.MAX_DEPTH} deep, or refers to itself. Flatten it")
        self._depth += 1
        try:
            if is_sequence:
                return parts.Items(self._children(enumerate(value)), kind is tuple)
            return self._dict(value) if kind is dict else self._other(value)
        finally:
            self._depth -= 1

    def _store(self, owner: object, array: NDArray[Any]) -> int:
        if id(owner) not in self._stored:
            self._stored[id(owner)] = owner, len(self.arrays)
            self.arrays.append(array)
        return self._stored[id(owner)][1]

    def _children(self, items: Iterable[tuple[Any, Any]]) -> list[AnyPart]:
        children = []
        for key, child in items:
            try:
                children.append(self.part(child))
            except Unusable:
                self.path.insert(0, f"[{key!r}]")
                raise
        return children

    def _dict(self, mapping: Mapping[Any, Any]) -> parts.Dict:
        return parts.Dict(self.part(list(mapping)), self._children(mapping.items()))

    def _other(self, value: Any) -> AnyPart:
        """Anything but NumPy's and Python's own plain types."""
        try:
            return self._without_pickle(value)
        except Unusable:
            if not self._may_pickle:
                raise
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                pickled = parts.Pickled(pickle.dumps(value))
                self.path.clear()
                return pickled
            raise

    def _without_pickle(self, value: Any) -> AnyPart:
        kind = type(value)
        if tensors.is_tensor(value):
            return self._tensor(value)
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return parts.Scalar(self._store(value, np.asarray(value)))
        if key := conversions.key_of(kind):
            return self._converted(key, value)
        if isinstance(value, Enum):
            return parts.Member(classes.name_of(kind), self.part(value.value))
        if classes.is_namedtuple(value):
            return parts.Items(self._children(enumerate(value)), True, classes.name_of(kind))
        if kind is np.memmap or (kind.__module__.partition(".")[0] in _OTHER_FRAMEWORKS and hasattr(kind, "__array__")):
            return self.part(np.asarray(value))
        if isinstance(value, UserDict):
            # Through its own `__getitem__`, since a row of `datasets` decodes a column only when that is asked for.
            return self._subclassed(value, self._dict(value), without="data")
        if isinstance(value, dict) and not isinstance(value, defaultdict):
            base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            return self._subclassed(value, self._dict(dict(base.items(value))))
        if isinstance(value, list):
            return self._subclassed(value, self.part(list.copy(value)))
        if _is_only_attributes(value):
            return parts.Instance(classes.name_of(kind), self._dict(classes.attributes_of(value)))
        raise Unusable(
            f"is a {kind.__name__}, which cannot be shared. Return arrays, tensors, numbers or text, in lists, "
            "tuples, dicts or dataclasses"
        )

    def _converted(self, key: str, value: Any) -> parts.Converted:
        return parts.Converted(key, self.part(conversions.CONVERSIONS[key].simplify(value)))

    def _subclassed(self, value: Any, content: AnyPart, *, without: str = "") -> parts.Subclassed:
        are_items = getattr(value, "__dict__", None) is value
        attributes = {} if are_items else classes.attributes_of(value)
        attributes.pop(without, None)
        return parts.Subclassed(classes.name_of(type(value)), self._dict(attributes), content, are_items)

    def _tensor(self, tensor: Any) -> AnyPart:
        try:
            if "sparse" in str(tensor.layout):
                return self._converted(conversions.SPARSE_TENSOR, tensor)
            array, axes = tensors.to_array(tensor), None
        except (TypeError, RuntimeError) as error:
            raise Unusable(f"is a tensor that cannot be shared ({error}). Return a plain one") from None
        if not array.flags.c_contiguous:
            in_memory = np.argsort(np.negative(array.strides), kind="stable")
            if array.transpose(in_memory).flags.c_contiguous:
                array, axes = array.transpose(in_memory), in_memory.argsort().tolist()
        part = parts.Tensor(self._store(tensor, array), axes, tensor.requires_grad)
        return part if classes.name_of(type(tensor)).module == "torch" else self._subclassed(tensor, part)


def _is_only_attributes(value: object) -> bool:
    """Whether another object of its class, with the same attributes, would be just like it."""
    kind = type(value)
    own_ways = ("__reduce__", "__reduce_ex__", "__del__", *(() if is_dataclass(value) else ("__getstate__",)))
    if any(name in vars(base) for base in kind.__mro__[:-1] for name in own_ways):
        return False
    try:
        # Both refuse a class that keeps part of its state in C.
        object.__new__(kind)
        object.__reduce_ex__(value, 2)
    except TypeError:
        return False
    return True
