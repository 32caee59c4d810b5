"""Copies an iterable for one pass, as a fork would, since several shards and epochs may run in one process.

What a pass may change is copied: the user's objects, other iterables, closures, containers and small arrays. Data is
shared: large arrays, the entries of long containers, tables, models, and the other objects of libraries. No object is
asked to copy itself, since that may share all of its state, or fail on a handle.
"""

import copy
import io
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from shmfeed.batching import objects
from shmfeed.batching.copying import MAX_ATTRIBUTE_BYTES, MAX_ATTRIBUTE_ITEMS
from shmfeed.batching.held_generators import as_generator

# Such an array is copied even once larger ones have used up MAX_ATTRIBUTE_BYTES.
SMALL_BYTES = 64 << 10
_DICTS = (dict, defaultdict, OrderedDict)


class Clone:
    def __init__(self, original: object, shared: Iterable[object]) -> None:
        """`shared` are objects that the copy is to have in common with the original."""
        #: Each original with its copy, by the `id` of the first.
        self.pairs: dict[int, tuple[object, Any]] = {id(each): (each, each) for each in shared}
        self._root, self._bytes_left, self._files = original, MAX_ATTRIBUTE_BYTES, ExitStack()
        self.value = self._copy(original)

    def close(self) -> None:
        self._files.close()

    def _copy(self, found: Any) -> Any:
        if issubclass(type(found), objects.SCALARS):
            return found
        if id(found) not in self.pairs:
            self._note(found, self._new_copy(found))
        return self.pairs[id(found)][1]

    def _note(self, found: object, made: Any) -> Any:
        """Called before the parts are copied, where those may lead back to it."""
        self.pairs[id(found)] = found, made
        return made

    def _new_copy(self, found: Any) -> Any:
        kind = type(found)
        if kind in objects.CONTAINERS or kind in _DICTS:
            return self._container(found)
        if kind is np.ndarray or objects.is_dense_tensor_on_cpu(found):
            return self._array(found)
        if kind is FunctionType or kind is MethodType or kind is partial:
            return self._function(found)
        if as_generator(found) and not objects.attributes(found).get("total_batches_seen"):
            with suppress(NotImplementedError):
                return copy.deepcopy(found)
        if issubclass(kind, io.IOBase):
            return self._file(found)
        if self._is_copied(found):
            return self._object(found)
        return _Shared(kind) if issubclass(kind, Iterator) else found

    def _container(self, found: Any) -> Any:
        kind, is_dict = type(found), isinstance(found, dict)
        has_parts = len(found) <= objects.SAMPLED_ENTRIES or (
            len(found) <= MAX_ATTRIBUTE_ITEMS and self._is_copied(next(iter(found.values() if is_dict else found)))
        )
        if not has_parts or kind in (set, frozenset):
            return copy.copy(found)
        if kind is tuple:
            return tuple(map(self._copy, found))
        made: list[Any] | deque[Any] | dict[Any, Any] = self._note(found, copy.copy(found))
        for key, part in found.items() if is_dict else enumerate(found):
            made[key] = self._copy(part)
        return made

    def _array(self, found: Any) -> Any:
        is_numpy = type(found) is np.ndarray
        if found.nbytes <= max(self._bytes_left, SMALL_BYTES):
            self._bytes_left -= found.nbytes
            return found.copy("K") if is_numpy else found.clone()
        if not is_numpy:
            return found
        view = found.view()
        view.flags.writeable = False
        return view

    def _function(self, found: Any) -> Any:
        """One that is bound to the object, or closes over it, must see the copy."""
        if isinstance(found, MethodType):
            return MethodType(found.__func__, self._copy(found.__self__))
        if isinstance(found, partial):
            return partial(self._copy(found.func), *self._copy(found.args), **self._copy(found.keywords))
        if not (found.__closure__ and objects.is_users_file(found.__code__.co_filename)):
            return found
        unseen = [cell for cell in found.__closure__ if id(cell) not in self.pairs]
        for cell in unseen:
            self._note(cell, CellType())
        cells = tuple(self.pairs[id(cell)][1] for cell in found.__closure__)
        made = self._note(found, FunctionType(found.__code__, found.__globals__, None, found.__defaults__, cells))
        made.__kwdefaults__, made.__dict__ = found.__kwdefaults__, found.__dict__
        for cell in unseen:
            # It is empty if its variable has no value yet.
            with suppress(ValueError):
                self.pairs[id(cell)][1].cell_contents = self._copy(cell.cell_contents)
        return made

    def _file(self, found: Any) -> Any:
        """Each copy needs a position of its own."""
        if found.closed or not found.readable():
            return found
        if isinstance(found, io.BytesIO | io.StringIO):
            return copy.copy(found)
        binary = getattr(found, "buffer", found)
        if isinstance(getattr(binary, "raw", binary), io.FileIO) and isinstance(found.name, str):
            with suppress(OSError):
                text = {} if binary is found else {"encoding": found.encoding, "errors": found.errors}
                again = self._files.enter_context(open(found.name, "r" if text else "rb", **text))  # noqa: SIM115
                again.seek(found.tell())
                return again
        return _Shared(type(found))

    def _is_copied(self, found: Any) -> bool:
        kind = type(found)
        is_data = issubclass(kind, type) or hasattr(kind, "iloc") or hasattr(kind, "forward")
        is_other_iterable = hasattr(kind, "__iter__") and not (hasattr(kind, "__del__") or objects.is_machinery(kind))
        is_wanted = objects.is_users_class(kind) or is_other_iterable or kind is SimpleNamespace
        if found is not self._root and (is_data or not is_wanted):
            return False
        try:
            _blank(kind)
        except TypeError:
            # Its class keeps state in C.
            return False
        return True

    def _object(self, found: object) -> object:
        made = self._note(found, _blank(type(found)))
        objects.attributes(made).update({name: self._copy(part) for name, part in objects.attributes(found).items()})
        for name, part in objects.slots(found).items():
            object.__setattr__(made, name, self._copy(part))
        return made


def _blank(kind: type) -> Any:
    if hasattr(kind, "__del__"):
        # It might close a handle, or delete a folder, that the original still needs.
        kind = type(kind.__name__, (kind,), {"__del__": lambda _: None, "__module__": kind.__module__})
    return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)


class _Shared:
    """Stands for an iterator or file that cannot be copied. It is harmless where it is left over from another pass."""

    def __init__(self, kind: type) -> None:
        self._name = kind.__name__

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"It reads from a {self._name} object that was made before this pass, and that other shards and epochs "
            "would use up. Make or open that inside __iter__."
        )

    __iter__ = __next__ = __getattr__ = _refuse
