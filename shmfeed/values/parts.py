"""The description of a packed value, as a tree of parts. Each builds its piece of the value from the batch's arrays."""

import pickle
from collections import OrderedDict, UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from shmfeed.errors import ServerError, UsageError
from shmfeed.values import classes, tensors
from shmfeed.values.classes import ClassName
from shmfeed.values.conversions import CONVERSIONS

Arrays: TypeAlias = Sequence[NDArray[Any]]


@dataclass(frozen=True)
class Style:
    """How a batch is handed to whoever receives it."""

    #: What arrays and tensors become: all NumPy's, all torch's, or each what it was.
    types: Literal["numpy", "torch", "given"]
    #: Whether there may be nothing but tuples and dicts of arrays, as Keras and tf.data need.
    is_plain: bool = False
    #: Puts a tensor on its device.
    place: Callable[[Any], Any] | None = None
    #: Only workers do, for samples that they pass to each other.
    unpickles: bool = False

    def placed(self, value: Any) -> Any:
        return self.place(value) if self.place and tensors.is_tensor(value) else value

    def array(self, array: NDArray[Any]) -> Any:
        if self.is_plain and array.dtype == object:
            return _text_of_paths(array)
        if self.types != "torch":
            return array
        converted = tensors.to_tensor(array)
        if isinstance(converted, dict):
            return {name: self.placed(column) for name, column in converted.items()}
        return self.placed(converted)

    def sequence(self, items: list[Any]) -> tuple[Any, ...]:
        """As a tuple. In the plain style, as for Keras's `(x, y, None)`, a None at its end is left out."""
        while self.is_plain and items and items[-1] is None:
            items.pop()
        if self.is_plain and any(item is None for item in items):
            raise UsageError("Keras and tf.data take no None before other fields of a batch. Return an array there.")
        return tuple(items)

    def mapping(self, items: dict[Any, Any]) -> dict[Any, Any]:
        return {key: item for key, item in items.items() if item is not None} if self.is_plain else items

    @property
    def as_given(self) -> "Style":
        """For the inside of an object whose own code expects the types that it had."""
        return replace(self, types="given", is_plain=False)


def _text_of_paths(array: NDArray[Any]) -> NDArray[Any]:
    items = (str(item) if isinstance(item, PurePath) else item for item in array.flat)
    return np.fromiter(items, object, array.size).reshape(array.shape)


def own_style(*, keeps_types: bool) -> Style:
    """That of a plain loop over a feed."""
    return AS_GIVEN if keeps_types else ARRAYS


ARRAYS, TENSORS, AS_GIVEN = Style("numpy"), Style("torch"), Style("given")
PLAIN = Style("numpy", is_plain=True)
AS_GIVEN_IN_WORKER = Style("given", unpickles=True)


class Part(msgspec.Struct, array_like=True, tag=True):
    def build(self, arrays: Arrays, style: Style) -> Any:
        raise NotImplementedError


class Array(Part):
    index: int

    def build(self, arrays: Arrays, style: Style) -> Any:
        return style.array(arrays[self.index])


class Scalar(Array):
    """One of NumPy's."""

    def build(self, arrays: Arrays, style: Style) -> Any:
        return arrays[self.index] if style.is_plain else arrays[self.index][()]


class Tensor(Array):
    #: It is stored in the order of its memory, as with channels last, and these axes lead back.
    axes: list[int] | None = None
    requires_grad: bool = False

    def build(self, arrays: Arrays, style: Style) -> Any:
        array = arrays[self.index] if self.axes is None else arrays[self.index].transpose(self.axes)
        if style.types == "numpy":
            return array
        tensor = style.placed(tensors.to_tensor(array))
        return tensor.requires_grad_() if self.requires_grad else tensor


class Simple(Part):
    """None, a number, text or bytes, or a list of those, in msgpack."""

    encoded: msgspec.Raw
    is_tuple: bool = False

    def build(self, arrays: Arrays, style: Style) -> Any:
        value = msgspec.msgpack.decode(self.encoded)
        if style.is_plain and self.is_tuple:
            return style.sequence([_as_array(item) for item in value])
        return _as_array(value) if style.is_plain else tuple(value) if self.is_tuple else value


def _as_array(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    is_text = any(isinstance(item, str | bytes) for item in items)
    return None if value is None else np.array(value, object if is_text else None)


class Items(Part):
    """A list, a tuple, or a namedtuple of that class."""

    items: "list[AnyPart]"
    is_tuple: bool
    owner: ClassName | None = None

    def build(self, arrays: Arrays, style: Style) -> Any:
        items = [item.build(arrays, style) for item in self.items]
        if style.is_plain:
            # A list of numbers, of paths or of lists of those is one field, and a list of arrays is several.
            is_one_field = all(isinstance(part, Simple) for part in self.items) or all(
                not isinstance(part, Tensor) and getattr(item, "ndim", None) == 0
                for part, item in zip(self.items, items, strict=True)
            )
            return np.stack(items) if is_one_field and items and not self.is_tuple else style.sequence(items)
        if self.owner and self.owner.name == "PackedSequence":
            # torch wants its batch_sizes on the CPU.
            items[1] = self.items[1].build(arrays, replace(style, place=None))
        return classes.make_namedtuple(self.owner, items) if self.owner else tuple(items) if self.is_tuple else items


class Dict(Part):
    keys: "AnyPart"
    values: "list[AnyPart]"

    def build(self, arrays: Arrays, style: Style) -> Any:
        values = [value.build(arrays, style) for value in self.values]
        return style.mapping(dict(zip(self.keys.build(arrays, AS_GIVEN), values, strict=True)))


class Instance(Part):
    """An object that is nothing but its attributes."""

    owner: ClassName
    attributes: Dict

    def build(self, arrays: Arrays, style: Style) -> Any:
        if style.is_plain:
            return self.attributes.build(arrays, style)
        is_dataclass = bool(self.owner.fields)
        return classes.make_object(self.owner, self.attributes.build(arrays, style if is_dataclass else style.as_given))


class Subclassed(Instance):
    """A mapping, list or tensor of a subclass. It is a plain one where that class is not loaded."""

    content: "AnyPart"
    #: As in a dict whose `__init__` says `self.__dict__ = self`.
    attributes_are_items: bool = False

    def build(self, arrays: Arrays, style: Style) -> Any:
        content = self.content.build(arrays, style)
        if style.is_plain or isinstance(content, np.ndarray) or not (kind := classes.find(self.owner)):
            return content
        attributes = self.attributes.build(arrays, style)
        value: Any
        if tensors.is_tensor(content):
            value = content.as_subclass(kind)
        elif issubclass(kind, UserDict):
            value, attributes["data"] = object.__new__(kind), content
        elif issubclass(kind, list):
            value = list.__new__(kind)
            list.extend(value, content)
        else:
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            value = base.__new__(kind)
            for key, item in content.items():
                base.__setitem__(value, key, item)
            if self.attributes_are_items:
                object.__setattr__(value, "__dict__", value)
        return classes.with_attributes(value, attributes)


class Member(Part):
    """Of an Enum. It is its value where that class is not loaded."""

    owner: ClassName
    value: "AnyPart"

    def build(self, arrays: Arrays, style: Style) -> Any:
        kind = None if style.is_plain else classes.find(self.owner, Enum)
        return kind(self.value.build(arrays, AS_GIVEN)) if kind else self.value.build(arrays, style)


class Converted(Part):
    key: str
    content: "AnyPart"

    def build(self, arrays: Arrays, style: Style) -> Any:
        value = CONVERSIONS[self.key].restore(self.content.build(arrays, style.as_given))
        return style.array(np.asarray(value)) if style.is_plain else style.placed(value)


class Pickled(Part):
    pickled: bytes

    def build(self, arrays: Arrays, style: Style) -> Any:
        if not style.unpickles:
            raise ServerError("The server sent a pickle, which a client never loads. Restart it.")
        return pickle.loads(self.pickled)


AnyPart: TypeAlias = (
    Array | Scalar | Tensor | Simple | Items | Dict | Instance | Subclassed | Member | Converted | Pickled
)
decode = msgspec.msgpack.Decoder(AnyPart).decode
