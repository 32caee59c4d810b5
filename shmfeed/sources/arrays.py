"""`arrays()`: rows of the arrays in HDF5, MATLAB, NetCDF and NumPy files."""

import difflib
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from shmfeed import nest
from shmfeed.errors import DataError, UsageError
from shmfeed.formats import library
from shmfeed.formats.array import AnyArray, FileArray, native
from shmfeed.formats.audit import Audit
from shmfeed.formats.container import MAX_NESTING, MAX_ROW_BYTES, Container, Variable, reading
from shmfeed.formats.derived import Converted, Reshaped
from shmfeed.formats.detect import opened
from shmfeed.sources.column import Column
from shmfeed.sources.rows import Rows
from shmfeed.storage import files as stored
from shmfeed.storage.paths import Paths, expand

# A message lists no more of a file's arrays than this.
MAX_SHOWN = 20


def arrays(paths: Paths, keys: Any = None, *, axis: Any = None) -> Rows:
    """Rows of the arrays in HDF5, `.mat`, NetCDF, `.npy` or `.npz` files.

    `paths` is a path, a glob or a list; shards join end to end. `keys` is a name, or a tuple or dict of
    names, and batches have that structure; None needs a file with one array. `axis` is the sample axis, one
    for all keys or in the structure of `keys`. None means 0, but in a `.mat` file the only axis that fits.
    """
    structure, names = nest.flatten(keys)
    if keys is not None and not all(isinstance(name, str) for name in names):
        raise UsageError(f"keys must be a name, or a tuple or dict of names, but is {keys!r:.200}.")
    axes = _spread(axis, structure, keys)
    listing = expand(paths)
    shards: list[list[FileArray]] = []
    inferred = None
    audit = Audit()
    try:
        for path in listing.paths:
            with opened(path, audit) as container:
                variables = [find(container, name) for name in names]
                chosen = axes
                if container.matlab and None in axes:
                    # The first shard decides, so that no later one is read another way.
                    chosen = inferred = inferred or infer_axes(variables, axes)
                shards.append([reader(v, each or 0) for v, each in zip(variables, chosen, strict=True)])
    finally:
        stored.close_all()
        library.close_all()
    columns = [Column.of(column, ambiguous=listing.ambiguous) for column in zip(*shards, strict=True)]
    return Rows.of(nest.unflatten(structure, columns))


def _spread(axis: Any, structure: nest.Structure, keys: Any) -> list[Any]:
    """One axis, or None, for each key."""
    if axis is None or (isinstance(axis, int | np.integer) and not isinstance(axis, bool)):
        return [axis] * len(nest.paths(structure))
    if isinstance(structure, dict) and isinstance(axis, dict) and axis.keys() == structure.keys():
        return [each for key, child in structure.items() for each in _spread(axis[key], child, keys)]
    if isinstance(structure, list) and isinstance(axis, tuple | list) and len(axis) == len(structure):
        return [each for part, child in zip(axis, structure, strict=True) for each in _spread(part, child, keys)]
    raise UsageError(f"axis must be a whole number, or numbers arranged as keys={keys!r:.200}, but has {axis!r:.200}.")


def find(container: Container, name: str | None) -> Variable:
    path = container.file.path
    if name is None:
        names = container.names()
        if not names:
            raise DataError(f"{path} holds no arrays, so it has no rows. Give another file.")
        if len(names) > 1:
            raise UsageError(f"{path} has several arrays, so keys must say which. {_contents(container, names)}")
        name = names[0]
    if variable := _look_up(container, name):
        return variable
    names = container.names()
    if names == [""]:
        raise UsageError(f"{path} is a .npy file, whose one array has no name such as {name!r}. Leave keys out.")
    if len(names) > MAX_SHOWN:
        names = list(dict.fromkeys(difflib.get_close_matches(name[:200], names[:10_000], 5) + names))
    raise UsageError(f"{path} has no array {name!r:.200}. {_contents(container, names)}")


def _look_up(container: Container, name: str) -> Variable | None:
    """A variable, or by `name/field` a field of one with a compound type."""
    if name.count("/") > 2 * MAX_NESTING:
        return None
    if (variable := container.get(name)) or not name:
        return variable
    parent, _, field = name.rpartition("/")
    whole = _look_up(container, parent)
    if whole is None or field not in (whole.dtype.names or ()):
        return None
    label, dtype = container.label(name), native(whole.dtype[field])

    def along(axis: int) -> FileArray:
        if axis >= len(whole.shape):
            raise UsageError(f"axis={axis} lies within the field {label}. Use an axis of {whole.label}.")
        return Converted([whole.along(axis)], itemgetter(field), dtype, f"field {field!r}", label)

    return replace(whole, label=label, shape=whole.shape + dtype.shape, dtype=dtype.base, along=along)


def _contents(container: Container, names: list[str]) -> str:
    shown = []
    for name in names[:MAX_SHOWN]:
        try:
            with reading(name):
                variable = container.get(name)
        except DataError:
            variable = None
        shown.append(f"{name} {variable.shape} {variable.dtype}" if variable else f"{name} (unreadable)")
    if len(names) > MAX_SHOWN:
        shown.append(f"and {len(names) - MAX_SHOWN} more, which `shmfeed inspect` lists")
    return f"It has: {', '.join(shown) or 'no arrays'}."


def infer_axes(variables: list[Variable], axes: list[Any]) -> list[Any]:
    """The sample axes, where exactly one choice gives every variable the same number of rows."""
    options: list[dict[int, list[int]]] = []
    for variable, axis in zip(variables, axes, strict=True):
        _require_rows(variable)
        options.append({})
        for each in range(len(variable.shape)) if axis is None else [_checked(variable, axis)]:
            options[-1].setdefault(variable.shape[each], []).append(each)
    # Every MATLAB vector has an axis of length 1, which pairs any two of them and means nothing.
    lengths = set(options[0]).intersection(*options) - {1}
    if all(set(option) == {1} for option in options):
        return [option[1][0] for option in options]
    if len(lengths) == 1 and all(len(option[min(lengths)]) == 1 for option in options):
        return [option[min(lengths)][0] for option in options]
    shapes = ", ".join(f"{variable.label} is {variable.shape}" for variable in variables)
    if not lengths:
        raise UsageError(f"These share no length that could count the samples: {shapes}. Check keys, or give axis.")
    raise UsageError(
        f"MATLAB files do not say which axis holds the samples, and several fit: {shapes}. "
        "Give axis=0 if samples are rows, axis=-1 if they are along the last axis, or one axis for each key."
    )


def _require_rows(variable: Variable) -> None:
    if not variable.shape:
        raise DataError(f"{variable.label} is a scalar, which has no rows. Choose an array with a sample axis.")
    if not any(variable.shape) and len(variable.shape) > 1:
        raise DataError(f"{variable.label} is empty: it has no rows. Choose another key.")


def _checked(variable: Variable, axis: int) -> int:
    if not -len(variable.shape) <= axis < len(variable.shape):
        raise UsageError(f"{variable.label} has the shape {variable.shape}, so no axis {axis}. Choose another.")
    return int(axis) % len(variable.shape)


def reader(variable: Variable, axis: int) -> FileArray:
    _require_rows(variable)
    if variable.dtype.names and variable.dtype.hasobject:
        raise UsageError(
            f"{variable.label} has fields of variable length, which one array cannot hold. "
            f"Choose fields by adding to its key: {', '.join('/' + name for name in variable.dtype.names)}."
        )
    array = variable.along(_checked(variable, axis))
    if array.row_bytes > MAX_ROW_BYTES:
        raise DataError(
            f"A row of {array.label}, of the shape {array.shape[1:]}, would take {array.row_bytes:,} bytes, "
            "and the limit is 4 GiB. Choose another axis, or write the file again if its header is damaged."
        )
    if array.dtype.hasobject and len(array.shape) > 1:
        return Reshaped(array, partial(_stack_objects, array.label), array.shape[:1], "stacked")
    return array


def _stack_objects(label: str, rows: AnyArray) -> AnyArray:
    """Rows that each hold several strings or sequences, as one array a row."""
    out = np.empty(len(rows), object)
    for index, row in enumerate(rows):
        try:
            out[index] = row.flat[0] if row.size == 1 else np.array(row.tolist())
        except ValueError:
            raise DataError(
                f"A row of {label} holds several sequences of unequal lengths, which make no array. "
                "Store one sequence a row, or read the file with shmfeed.samples."
            ) from None
    return out
