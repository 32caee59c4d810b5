"""Carries a pipeline to a fresh interpreter, as a pickle in a memfd.

Large arrays are written once and mapped, not read. Open HDF5 objects and memmaps travel as their file names.
"""

import marshal
import mmap
import os
import pickle
import random
import struct
import sys
from contextlib import suppress
from types import CodeType
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

from shmfeed.arena.space import aligned
from shmfeed.batching import objects
from shmfeed.batching.held_generators import GLOBAL_GENERATORS, global_generator
from shmfeed.batching.user_code import UserCode
from shmfeed.errors import ShmfeedError, UsageError
from shmfeed.formats import memmap
from shmfeed.linux.memory import memfd
from shmfeed.plan.recipe import Recipe

_SIZE = struct.Struct("<Q")
MAX_SEARCH_DEPTH = 12


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        h5py, torch = sys.modules.get("h5py"), sys.modules.get("torch")
        if type(obj) is CodeType:
            # cloudpickle would drop the file name, which tracebacks need. Version 2 gives the same bytes every time.
            return marshal.loads, (marshal.dumps(obj, 2),)
        if isinstance(obj, np.ndarray) and (place := memmap.place_of(obj)):
            return memmap.Place.open, (place,)
        if isinstance(obj, random.Random | np.random.RandomState):
            # `from random import random` holds the global generator, and a copy would not follow `random.seed`.
            for module in GLOBAL_GENERATORS:
                if obj is global_generator(module):
                    return global_generator, (module,)
        if h5py and isinstance(obj, h5py.HLObject):
            if not obj:
                # An attribute left from a `with` block. It is no more usable there than here.
                return type(None), ()
            if obj.file.driver in ("core", "fileobj"):
                raise UsageError(f"The HDF5 file {obj.file.filename} is not open by path, so workers cannot reopen it.")
            if obj.file.mode != "r":
                obj.file.flush()
            name = None if isinstance(obj, h5py.File) else obj.name
            return _reopen, (os.path.abspath(obj.file.filename), name, "hdf5plugin" in sys.modules)
        if torch and type(obj) is torch.Tensor and not obj.requires_grad:
            try:
                return _to_tensor, (obj.numpy(),)
            except (TypeError, RuntimeError):
                return NotImplemented
        return super().reducer_override(obj)


def _reopen(path: str, name: str | None, plugins: bool) -> Any:
    import h5py

    if plugins:
        __import__("hdf5plugin")
    file = h5py.File(path, "r")
    return file if name is None else file[name]


def _to_tensor(values: Any) -> Any:
    return __import__("torch").from_numpy(values)


def _dump(obj: object, file: BinaryIO) -> list[pickle.PickleBuffer]:
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, 5, lambda buffer: buffer.raw().nbytes < 65536 or buffers.append(buffer)).dump(obj)  # type: ignore[func-returns-value]
    return buffers


def ship(recipe: Recipe, *extras: object, into: int | None = None) -> int:
    """A descriptor from which `unpack` reads a tuple of the pipeline and the extras."""
    with open(memfd("pipeline") if into is None else os.dup(into), "wb") as file:
        try:
            buffers = _dump((recipe, *extras), file)
        except ShmfeedError:
            raise
        except Exception as error:
            roots = (root for root in UserCode(recipe).roots.items() if _fails_to_pickle(root[1]))
            name, root = next(roots, ("its source", recipe.source))
            path, part = _culprit(root, name, set(), 0)
            advice = "use shmfeed.generator(lambda: gen(args))" if hasattr(part, "gi_frame") else "or leave it out"
            raise UsageError(
                f"The pipeline cannot be sent to the workers: {path}, a {type(part).__name__}, cannot be pickled "
                f"({error}). Create it inside the function that uses it, {advice}."
            ) from None
        places = []
        for buffer in buffers:
            places.append((file.seek(aligned(file.tell())), file.write(buffer.raw())))
        index = file.tell()
        file.write(pickle.dumps(places) + _SIZE.pack(index))
        file.flush()
        return os.dup(file.fileno())


def unpack(descriptor: int) -> Any:
    data = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    places = pickle.loads(data[_SIZE.unpack(data[-8:])[0] :])
    return pickle.loads(data, buffers=[data[start : start + size] for start, size in places])


def _culprit(obj: object, path: str, seen: set[int], depth: int) -> tuple[str, object]:
    """The innermost part that fails to pickle, and how it is reached."""
    seen.add(id(obj))
    for step, part in objects.parts(obj) if depth < MAX_SEARCH_DEPTH else ():
        if id(part) not in seen and _fails_to_pickle(part):
            return _culprit(part, path + step, seen, depth + 1)
    return path, obj


def _fails_to_pickle(obj: object) -> bool:
    with suppress(Exception), open(os.devnull, "wb") as sink:
        _dump(obj, sink)
        return False
    return True
