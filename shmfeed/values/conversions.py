"""The library types that can be part of a batch: for each, a way to simpler values and a way back."""

import builtins
import datetime
import pathlib
from collections import defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from shmfeed.errors import Unusable


class Conversion(NamedTuple):
    simplify: Callable[[Any], Any]
    restore: Callable[[Any], Any]


def _by_attributes(kind: Callable[..., Any], *names: str) -> Conversion:
    return Conversion(lambda value: [getattr(value, name) for name in names], lambda parts: kind(*parts))


def _by_iso_format(kind: Any) -> Conversion:
    return Conversion(kind.isoformat, kind.fromisoformat)


def _library(module: str, name: str) -> Callable[..., Any]:
    """That class or function, imported when it is first called."""
    return lambda *arguments, **options: getattr(import_module(module), name)(*arguments, **options)


def _simplify_objects(array: Any) -> Any:
    return array.ravel().tolist(), array.shape, array.dtype.kind


def _restore_objects(parts: Any) -> Any:
    items, shape, kind = parts
    return np.fromiter(items, object, len(items)).reshape(shape).astype(kind, copy=False)


_FACTORIES: dict[Any, str | None] = {None: None, **{kind: kind.__name__ for kind in (list, dict, set, int, float, str)}}


def _simplify_defaultdict(mapping: Any) -> Any:
    if mapping.default_factory not in _FACTORIES:
        raise Unusable("is a defaultdict with a function of its own. Return dict(that)")
    return _FACTORIES[mapping.default_factory], dict(mapping)


def _restore_defaultdict(parts: Any) -> Any:
    factory, items = parts
    return defaultdict(getattr(builtins, factory) if factory and factory in _FACTORIES.values() else None, items)


def _simplify_image(image: Any) -> Any:
    palette = image.palette and (image.getpalette(None), image.palette.mode)
    info = {key: value for key, value in image.info.items() if type(value) in (int, float, str, bytes)}
    return image.mode, image.size, np.frombuffer(image.tobytes(), np.uint8), palette, info


def _restore_image(parts: Any) -> Any:
    mode, size, pixels, palette, info = parts
    image = import_module("PIL.Image").frombytes(mode, size, pixels)
    if palette:
        image.putpalette(*palette)
    image.info.update(info)
    return image


def _simplify_cells(column: Any) -> Any:
    """Of a pandas Series or Index."""
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy(), None
    if column.dtype == "category" or hasattr(column.dtype, "pyarrow_dtype"):
        raise Unusable(f"holds pandas values of the type {column.dtype}. Convert them with astype")
    return column.to_numpy(object, na_value=None), str(column.dtype)


def _restore_cells(kind: str, cells: Any, **labels: Any) -> Any:
    values, dtype = cells
    return _library("pandas", kind)(values, dtype=dtype or values.dtype, **labels)


def _restore_frame(parts: Any) -> Any:
    columns, names, index = parts
    frame = _library("pandas", "DataFrame")(
        {place: _restore_cells("Series", cells) for place, cells in enumerate(columns)}
    )
    return frame.set_axis(names, axis=1).set_axis(index)


def _restore_encoding(text: bytes) -> Any:
    """A tokenizer's record of words and offsets. Its state is JSON."""
    encoding = _library("tokenizers", "Encoding")()
    encoding.__setstate__(text)
    return encoding


def _simplify_sparse(tensor: Any) -> Any:
    entries = tensor.to_sparse_coo().coalesce()
    return entries.indices(), entries.values(), tensor.shape, str(tensor.layout).removeprefix("torch.")


def _restore_sparse(parts: Any) -> Any:
    torch, (indices, values, shape, layout) = import_module("torch"), parts
    entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=True)
    return entries.to_sparse(layout=getattr(torch, layout))


#: By the name that `key_of` gives.
CONVERSIONS = {
    "builtins.int": Conversion(hex, lambda text: int(text, 16)),
    "builtins.str": Conversion(
        lambda text: text.encode(errors="surrogatepass"), lambda raw: raw.decode(errors="surrogatepass")
    ),
    "builtins.complex": _by_attributes(complex, "real", "imag"),
    "builtins.range": _by_attributes(range, "start", "stop", "step"),
    "builtins.slice": _by_attributes(slice, "start", "stop", "step"),
    "builtins.bytearray": Conversion(bytes, bytearray),
    "builtins.set": Conversion(list, set),
    "builtins.frozenset": Conversion(list, frozenset),
    "collections.deque": Conversion(lambda queue: (list(queue), queue.maxlen), lambda parts: deque(*parts)),
    "collections.defaultdict": Conversion(_simplify_defaultdict, _restore_defaultdict),
    "types.SimpleNamespace": Conversion(vars, lambda attributes: SimpleNamespace(**attributes)),
    "datetime.date": _by_iso_format(datetime.date),
    "datetime.time": _by_iso_format(datetime.time),
    "datetime.datetime": _by_iso_format(datetime.datetime),
    "datetime.timedelta": _by_attributes(datetime.timedelta, "days", "seconds", "microseconds"),
    "decimal.Decimal": Conversion(str, Decimal),
    "uuid.UUID": Conversion(str, UUID),
    "pathlib.PosixPath": Conversion(str, pathlib.Path),
    "pathlib.PurePosixPath": Conversion(str, pathlib.PurePosixPath),
    "numpy.ndarray": Conversion(_simplify_objects, _restore_objects),
    "numpy.MaskedArray": Conversion(
        lambda array: (array.data, np.ma.getmaskarray(array), array.fill_value),
        lambda parts: np.ma.array(parts[0], mask=parts[1], fill_value=parts[2]),
    ),
    "PIL.Image": Conversion(_simplify_image, _restore_image),
    "pandas.Timestamp": Conversion(lambda time: time.isoformat(), _library("pandas", "Timestamp")),
    "pandas.Timedelta": Conversion(lambda time: time.to_timedelta64(), _library("pandas", "Timedelta")),
    "pandas.NAType": Conversion(lambda _: None, lambda _: import_module("pandas").NA),
    "pandas.NaTType": Conversion(lambda _: None, lambda _: import_module("pandas").NaT),
    "pandas.Index": Conversion(
        lambda index: (_simplify_cells(index), index.name),
        lambda parts: _restore_cells("Index", parts[0], name=parts[1]),
    ),
    "pandas.Series": Conversion(
        lambda series: (_simplify_cells(series), series.index, series.name),
        lambda parts: _restore_cells("Series", parts[0], index=parts[1], name=parts[2]),
    ),
    "pandas.DataFrame": Conversion(
        lambda frame: ([_simplify_cells(column) for _, column in frame.items()], frame.columns, frame.index),
        _restore_frame,
    ),
    "tokenizers.Encoding": Conversion(lambda encoding: encoding.__getstate__(), _restore_encoding),
    "torch.Size": Conversion(list, _library("torch", "Size")),
}
SPARSE_TENSOR = "torch.sparse"
CONVERSIONS[SPARSE_TENSOR] = Conversion(_simplify_sparse, _restore_sparse)
# Their libraries choose among subclasses that hold nothing more.
_WITH_SUBCLASSES = ("PIL.Image", "pandas.Index")


def _short_name(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def key_of(kind: type) -> str | None:
    names = [_short_name(base) for base in kind.__mro__]
    if names[0] in CONVERSIONS:
        return names[0]
    return next((name for name in names if name in _WITH_SUBCLASSES and names[0] != "pandas.MultiIndex"), None)
