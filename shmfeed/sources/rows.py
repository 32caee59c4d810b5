"""A source of rows: a nest of columns of one length, with selection, splitting and sliding."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, overload

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from shmfeed import nest
from shmfeed.errors import DataError, UsageError, remedy_for_a_loader
from shmfeed.formats import library, memmap
from shmfeed.formats.array import AnyArray, Forgetful, InMemory
from shmfeed.sources import selection
from shmfeed.sources.column import Column, Pick, Runs

# Iterating reads a chunk's worth of samples at once, up to this size, so that no chunk is decoded for each row.
MAX_READ_AHEAD = 16 << 20


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Forgetful):
    structure: nest.Structure
    columns: tuple[Column, ...]
    #: The call that made it. A saved position records it.
    kind: str = "arrays"
    #: The class names of an image folder, in the order of their labels.
    classes: list[str] | None = None
    #: The user's objects among the columns that have epoch hooks.
    hooked: tuple[Any, ...] = ()
    #: Whether it is an object whose items are whole batches.
    whole: bool = False

    @classmethod
    def of(cls, columns: Any, **fields: Any) -> "Rows":
        """From a Column, or a nest of tuples and dicts of them."""
        structure, leaves = nest.flatten(columns)
        if not leaves:
            raise UsageError("The source is an empty tuple or dict. Name at least one array.")
        _check_pairing(leaves)
        if not len(leaves[0]):
            raise DataError(f"{leaves[0].label} is empty: it has no rows. Give data with at least one row.")
        return cls(structure, tuple(leaves), **fields)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __repr__(self) -> str:
        return f"<shmfeed source: {len(self)} rows of {', '.join(column.label for column in self.columns)}>"

    def __iter__(self) -> Iterator[Any]:
        chunk_rows = max(column.chunk_rows for column in self.columns)
        step = min(chunk_rows, MAX_READ_AHEAD // (1 + sum(column.row_bytes for column in self.columns))) or 1
        if any(column.dtype.hasobject for column in self.columns):
            # The user's code runs only when its sample is asked for.
            step = 1
        for low in range(0, len(self), step):
            numbers = range(low, min(low + step, len(self)))
            try:
                samples: Iterable[Any] = self._read(numbers)
            except DataError:
                if step == 1:
                    raise
                # The error belongs to one sample, and those before it are sound.
                samples = (self[number] for number in numbers)
            yield from samples

    @overload
    def __getitem__(self, chosen: int | np.integer[Any]) -> Any: ...

    @overload
    def __getitem__(self, chosen: slice | Sequence[int] | Sequence[bool] | AnyArray) -> "Rows": ...

    def __getitem__(self, chosen: Any) -> Any:
        """One sample, read in this process. Or as a source, the rows of a slice, of indices or of a mask."""
        if isinstance(chosen, int | np.integer) and not isinstance(chosen, bool):
            number = selection.to_index(int(chosen), len(self))
            return self._read(range(number, number + 1))[0]
        self._refuse_if_hooked("selection")
        return self.select(selection.to_pick(chosen, len(self)))

    def _read(self, numbers: range) -> list[Any]:
        try:
            fields = [column.samples(np.arange(numbers.start, numbers.stop)) for column in self.columns]
        finally:
            # While libhdf5 has a file open, no program can open it for writing.
            library.close_all()
        return [nest.unflatten(self.structure, leaves) for leaves in zip(*fields, strict=True)]

    @cached_property
    def paths(self) -> list[str]:
        """Its files, in order. Where a sample is a file, as in `images`, `paths[i]` is that of `source[i]`."""
        for column in self.columns:
            if paths := column.sample_paths():
                return paths
        for column in self.columns:
            if paths := [path for path in column.shard_paths() if path]:
                return paths
        return []

    @property
    def dataset(self) -> object:
        """The user's own object, where this is all of it and nothing else. Otherwise this source."""
        is_whole_object = self.kind in ("samples", "batches") and self.structure is None and not self.columns[0].picks
        return getattr(self.columns[0].shards[0], "owner", self) if is_whole_object else self

    def select(self, pick: Pick) -> "Rows":
        return replace(self, columns=tuple(column.select(pick) for column in self.columns))

    def split(self, fraction: float, seed: int = 0) -> tuple["Rows", "Rows"]:
        """`(train, validation)`: disjoint and random, each in this source's order. `fraction` is the second's."""
        self._refuse_if_hooked("split")
        if self.slides:
            raise UsageError(
                "split after sliding would put overlapping samples on both sides. Hold out a period first, "
                "and slide each part: source[:cut].sliding(...) and source[cut:].sliding(...)."
            )
        held_out = selection.draw(len(self), fraction, seed)
        return self[~held_out], self[held_out]

    def sliding(self, length: int | Sequence[int], stride: int = 1, *, across_files: bool = False) -> "Rows":
        """Samples of `length` consecutive rows, or of the rows at a list of offsets, every `stride` rows."""
        self._refuse_if_hooked("sliding")
        if self.slides or self.whole:
            raise UsageError("sliding needs single rows, but these are batches or sliding samples already.")
        offsets = selection.to_offsets(length, len(self))
        if not isinstance(stride, int | np.integer) or not 1 <= stride < 1 << 62:
            raise UsageError(f"stride must be a whole number of at least 1, but is {stride!r}.")
        span, edges = int(offsets.max()) + 1, selection.unbroken_runs(self.columns, across_files)
        sizes = np.diff(edges)
        fits = sizes >= span
        if not fits.any():
            raise UsageError(
                f"A sliding sample spans {span} rows, but the longest run of {self.columns[0].label} has "
                f"{sizes.max()}. A sample never spans a gap in a selection or a table's empty row, nor two files "
                "unless across_files=True. Use a smaller length."
            )
        counts = (sizes[fits] - span) // stride + 1
        runs = Runs(edges[:-1][fits], np.concatenate([[0], counts.cumsum()]), operator.index(stride))
        return replace(self, columns=tuple(replace(c.select(runs), offsets=offsets) for c in self.columns))

    @property
    def slides(self) -> bool:
        return any(column.offsets is not None for column in self.columns)

    def describe(self, sample: int) -> str:
        return max(self.columns, key=lambda column: column.shards[0].path is not None).describe(sample)

    def fields(self) -> str:
        """Its fields, without the paths of their files, which may move."""
        described = []
        for path, column in zip(nest.paths(self.structure), self.columns, strict=True):
            first = column.shards[0]
            key = first.label.rpartition("[")[2].removesuffix("]") if "[" in first.label else ""
            described.append(f"{path}{key} {column.row_shape} {column.dtype.str}")
        text = "; ".join(described)
        return text if len(text) <= 200 else f"{text:.180}...{xxh3_64_hexdigest(text.encode(errors='replace'))}"

    def selection_digest(self) -> str:
        """Tells one choice of rows from another of the same length."""
        state = xxh3_64()
        for column in self.columns:
            for pick in (*column.picks, column.offsets):
                for part in (pick.starts, pick.edges, pick.stride) if isinstance(pick, Runs) else (pick,):
                    state.update(part.data if isinstance(part, np.ndarray) else repr(part).encode())
        return state.hexdigest()

    def _refuse_if_hooked(self, action: str) -> None:
        if self.hooked:
            raise UsageError(
                f"{type(self.hooked[0]).__name__} has an epoch hook and may reorder itself, so {action} would "
                "choose other rows each epoch. Make one object for each part instead."
            )


def rows(source: Any) -> Rows:
    """Join a tuple or dict of row sources and NumPy arrays into one source, which has `split` and the rest."""
    if isinstance(source, Rows):
        return source
    structure, leaves = nest.flatten(source, (tuple,))
    parts = [_as_rows(leaf, path) for leaf, path in zip(leaves, nest.paths(structure), strict=True)]
    columns = [column for part in parts for column in part.columns]
    parts = [replace(part, columns=tuple(_paired(column, columns) for column in part.columns)) for part in parts]
    return Rows.of(
        nest.unflatten(structure, (nest.unflatten(part.structure, part.columns) for part in parts)),
        kind="+".join(dict.fromkeys(part.kind for part in parts)),
        classes=next((part.classes for part in parts if part.classes), None),
        hooked=tuple(owner for part in parts for owner in part.hooked),
    )


def _paired(column: Column, columns: list[Column]) -> Column:
    """Tell a column of masks which images they may belong to, if it can be checked against all of them."""
    shard = column.shards[0]
    partners = [other for other in columns if shard.paired_with(other.shards) is not shard]
    if not partners or len(column.shards) > 1:
        return column
    samples = np.arange(len(column))
    located = column.locate(samples)
    if all(len(other) == len(column) and np.array_equal(located, other.locate(samples)) for other in partners):
        return replace(column, shards=(shard.paired_with([other.shards[0] for other in partners]),))
    return column


def _as_rows(leaf: Any, path: str) -> Rows:
    if isinstance(leaf, Rows) and not leaf.whole:
        return leaf
    if isinstance(leaf, np.ndarray):
        if hasattr(leaf, "filled") and np.ma.is_masked(leaf):
            raise UsageError(f"The array{path} has masked values, whose mask would be lost. Pass its filled(VALUE).")
        return Rows.of(
            Column.of([memmap.as_array(leaf) or InMemory(leaf, f"a NumPy array{path and f' (field {path})'}")])
        )
    remedy = {
        "h5py": "Name its file and key: shmfeed.arrays(path, key).",
        "pandas": "Pass its to_numpy(), or read its file with shmfeed.table.",
    }.get(
        type(leaf).__module__.partition(".")[0],
        "Use shmfeed.arrays for files, np.asarray for a list of labels, a tuple to pair sources, and "
        "shmfeed.samples or shmfeed.batches for an object.",
    )
    raise UsageError(f"A {type(leaf).__name__} is not a source of single rows. {remedy_for_a_loader(leaf) or remedy}")


def _check_pairing(columns: list[Column]) -> None:
    """Refuse columns whose rows may not belong together."""
    named = [column for column in columns if column.names is not None]
    for other in named[1:]:
        _check_names(named[0], other)
    for column in columns:
        if len(column) != len(columns[0]):
            raise DataError(
                f"{columns[0].label} has {len(columns[0])} rows, but {column.label} has {len(column)}. "
                "Fields of one source need equal lengths: choose other keys, or slice the longer."
            )
    sharded = [column for column in columns if len(column.shards) > 1 and not column.picks]
    for one, other in combinations(sharded, 2):
        if not np.array_equal(one.edges, other.edges):
            pairs = zip(one.shards, other.shards, strict=False)
            a, b = next(((a, b) for a, b in pairs if len(a) != len(b)), (one.shards[-1], other.shards[-1]))
            raise DataError(
                f"Paired shards must match one by one, but {a.label} ({len(a)} rows, of {len(one.shards)} "
                f"shards) is paired with {b.label} ({len(b)} rows, of {len(other.shards)}). Check both lists."
            )
    unsharded = any(len(column.shards) == 1 and column.names is None for column in columns if not column.ambiguous)
    for column in columns:
        if column.ambiguous and unsharded:
            raise UsageError(
                f"The files of {column.ambiguous} sort one way naturally (2 before 10) and another by sorted(), "
                "so it is unclear which rows of the paired source belong to them. Pass a list of paths."
            )


def _check_names(one: Column, other: Column) -> None:
    assert one.names is not None and other.names is not None
    if one.names == other.names:
        return
    for here, there in ((one, other), (other, one)):
        if lone := set(here.names or ()).difference(there.names or ()):
            raise DataError(
                f"{min(lone)!r} of {here.label} has no file of the same name in {there.label} "
                f"({len(lone)} lack one). Add the missing files, or pass lists of the pairs there are."
            )
    raise DataError(f"{one.label} and {other.label} list the same names in different orders. Sort both alike.")
