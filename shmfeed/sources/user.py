"""The user's own loading code as a source: objects with `__getitem__`, and a loader of files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from shmfeed.errors import DataError, UsageError, name_of, remedy_for_a_loader
from shmfeed.formats.array import AnyArray, Array, Indices
from shmfeed.sources.column import Column
from shmfeed.sources.iterated import is_iterable, iterated
from shmfeed.sources.rows import Rows
from shmfeed.storage.files import StoredFiles, storage_failure
from shmfeed.storage.paths import Listing, Paths, expand

# An object with one of these may reorder itself.
HOOKS = ("on_epoch_end", "on_epoch_begin")
# What `files` may be given apart from files: a folder, or a URL or other key that only `load` understands.
FOLDER, KEY = -1, -2


class Items(Array):
    """An object that is indexed one item at a time. The maker seeds and watches each call to `get`."""

    dtype = np.dtype(object)

    def __init__(self, owner: Any, label: str, length: int) -> None:
        self.owner, self.label, self.shape = owner, label, (length,)

    def get(self, index: int) -> Any:
        return self.owner[index]

    @property
    def has_own_form(self) -> bool:
        """Whether it has torch's `__getitems__`, whose result only its collate function need understand."""
        return bool(getattr(type(self.owner), "__getitems__", None))

    @property
    def loads_many(self) -> bool:
        return self.has_own_form

    def get_many(self, rows: list[int], note_progress: Callable[[], None]) -> Any:
        """The samples of one batch."""
        return self.owner.__getitems__(rows)

    def read_into(self, rows: Indices, out: AnyArray) -> None:
        for place, row in enumerate(rows.tolist()):
            out[place] = self.get(row)

    def hook(self, name: str) -> Callable[..., object] | None:
        return hook(self.owner, name)

    @property
    def is_told_of_epochs(self) -> bool:
        return any(map(self.hook, (*HOOKS, "set_epoch")))

    def length_now(self) -> int | None:
        return length_of(self.owner)

    @property
    def runs_code(self) -> bool:
        """Whether getting an item may change the object."""
        return type(self.owner) not in (list, tuple, np.ndarray) and not _is_pandas(self.owner)

    def require_unchanged(self, row: int, *, failed: bool) -> None:
        """Called after an item was loaded, or failed to be. Raises if the source has changed under it."""

    def describe(self, row: int) -> str:
        # In a list of paths, the item says more than its index.
        item = self.get(row) if isinstance(self.owner, list | tuple | np.ndarray) or _is_pandas(self.owner) else None
        path = f" ({item})" if isinstance(item, str) or hasattr(item, "__fspath__") else ""
        return f"index {row} of {self.label}{path}"


class PandasItems(Items):
    """A Series or DataFrame, whose own brackets would look up a label or a column."""

    def __init__(self, owner: Any, label: str, length: int) -> None:
        super().__init__(owner, label, length)
        self._is_mixed = owner.ndim == 2 and owner.dtypes.nunique() > 1

    def get(self, index: int) -> Any:
        row = self.owner.iloc[index]
        if self._is_mixed and row.dtype != object:
            # pandas has made floats of the whole numbers, which rounds large ids.
            cells = [self.owner.iat[index, column] for column in range(len(row))]
            return type(row)(cells, row.index, object, row.name)
        return row


def _is_pandas(owner: Any) -> bool:
    return hasattr(type(owner), "iloc")


class Files(Items):
    def __init__(self, listing: Listing, load: Callable[[str], Any]) -> None:
        super().__init__(load, f"files loaded by {name_of(load)}", len(listing.paths))
        self.paths, self._given, self._folder = listing.paths, listing.given, os.getcwd()
        self._stored = StoredFiles("")
        #: Each path's row in `_stored`, or what else it is.
        self._rows = np.empty(len(self.paths), np.int64)
        for index, path in enumerate(self.paths):
            try:
                self._stored.add(path)
                self._rows[index] = len(self._stored) - 1
            except DataError:
                self._rows[index] = FOLDER if os.path.isdir(path) else KEY

    def get(self, index: int) -> Any:
        """The user's code may take a path apart, or look it up, so it gets the path as it was given."""
        given = self._given[index]
        if os.getcwd() != self._folder and self._is_relative_path(given):
            given = Path(self.paths[index]) if isinstance(given, Path) else self.paths[index]
        return self.owner(given)

    def length_now(self) -> int:
        return len(self)

    def row_paths(self, rows: Indices) -> list[str]:
        return [self.paths[row] for row in rows.tolist()]

    def _is_relative_path(self, given: Any) -> bool:
        """As opposed to a key, such as "pipe:cat a.tar". The stem of a file's name counts if it has a folder."""
        named = os.path.join(self._folder, os.path.dirname(given) or given)
        return not os.path.isabs(given) and os.path.exists(named)

    def require_unchanged(self, row: int, *, failed: bool) -> None:
        if self._rows[row] >= 0:
            file = self._stored.file(self._rows[row])
            # `load` may have moved its time, as opening HDF5 for writing does.
            if failed or (os.path.exists(file.path) and os.path.getsize(file.path) != file.size):
                file.check_path()
        elif self._rows[row] == FOLDER and not os.path.isdir(self.paths[row]):
            raise storage_failure(self.paths[row], FileNotFoundError())

    def describe(self, row: int) -> str:
        return f"{self.paths[row]} (index {row})"


def hook(owner: Any, name: str) -> Callable[..., object] | None:
    """That epoch hook of an object, unless it only has Keras's empty default."""
    method = getattr(owner, name, None)
    is_default = getattr(method, "__qualname__", "") == f"PyDataset.{name}" and method.__module__.startswith("keras")
    return method if callable(method) and not is_default else None


def length_of(owner: Any) -> int | None:
    if hasattr(owner, "__len__"):
        return len(owner)
    try:
        return getattr(owner, "num_batches", None)
    except NotImplementedError:
        return None


def _indexed_length(owner: Any) -> int | None:
    getter: Any = getattr(owner, "__getitem__", None)
    # A torch IterableDataset inherits one that only raises.
    is_stub = getattr(getter, "__qualname__", None) == "Dataset.__getitem__" and getter.__module__.startswith("torch")
    return None if getter is None or is_stub or isinstance(owner, str) else length_of(owner)


def _indexed(owner: Any, kind: str) -> Rows:
    name = type(owner).__name__
    if isinstance(owner, type):
        raise UsageError(f"shmfeed.{kind} got the class {owner.__name__}. Pass an instance: {owner.__name__}(...).")
    if (length := _indexed_length(owner)) is None:
        remedy = remedy_for_a_loader(owner) or (
            "For one with __iter__, use shmfeed.samples(that) if it yields single samples, and "
            "shmfeed.generator(lambda: that, batched=True) if it yields batches."
        )
        raise UsageError(
            f"shmfeed.{kind} needs an object with __len__ and __getitem__, which this {name} lacks. {remedy}"
        )
    hooked = (owner,) if any(hook(owner, which) for which in HOOKS) else ()
    items = (PandasItems if _is_pandas(owner) else Items)(owner, name, length)
    return Rows.of(Column.of([items]), kind=kind, hooked=hooked, whole=kind == "batches")


def samples(obj: Any, shards: int | None = None, steps: int | None = None) -> Any:
    """An object whose `__getitem__` returns one sample: a torch Dataset, a Grain source, a list of paths.

    Or one that only iterates over samples, such as a torch IterableDataset, or a function that returns an iterator.

    Args:
        obj: The object or function.
        shards: This many copies of an iterable run side by side, and torch's `get_worker_info()` tells each its own.
        steps: An iterable is gone through once, and an epoch is its next `steps` batches.
    """
    has_options = shards is not None or steps is not None
    if not isinstance(obj, type | str):
        is_indexed = _indexed_length(obj) is not None
        if (is_iterable(obj) and (has_options or not is_indexed)) or (callable(obj) and not is_indexed):
            return iterated(obj, shards, steps)
        if is_indexed and has_options:
            raise UsageError(
                f"shards and steps are for an iterable, but this {type(obj).__name__} is indexed, so all workers "
                "share it and its length is known. Leave them out."
            )
    return _indexed(obj, "samples")


def batches(obj: Any) -> Rows:
    """An object whose `__getitem__` returns a whole batch: a Keras Sequence or PyDataset."""
    return _indexed(obj, "batches")


def files(paths: Paths, load: Callable[[str], Any]) -> Rows:
    """One batch for each file: `load(path)` returns it."""
    if not callable(load):
        raise UsageError(f"load must be a function from a path to a batch, but is a {type(load).__name__}.")
    return Rows.of(Column.of([Files(expand(paths), load)]), kind="files", whole=True)
