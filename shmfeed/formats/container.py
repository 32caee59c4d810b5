"""What every format offers: named variables, each of which can be read along any of its axes."""

import errno
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmfeed.errors import DataError, ShmfeedError
from shmfeed.formats.array import FileArray
from shmfeed.formats.audit import Audit
from shmfeed.storage.files import StoredFile, storage_failure

# Limits far above real use, past which a header is taken to be damaged.
MAX_AXES = 32
MAX_ARRAY_BYTES = 1 << 50
MAX_ROW_BYTES = 1 << 32
MAX_HEADER_BYTES = 16 << 20
MAX_NESTING = 32


@dataclass(frozen=True)
class Variable:
    """An array as its format's own tools show it."""

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: How it is stored, in a few words.
    layout: str
    #: Makes the reader whose first axis is the given one. It works only while the container is open.
    along: Callable[[int], FileArray]

    def __post_init__(self) -> None:
        cells = math.prod(max(size, 1) for size in self.shape[:MAX_AXES]) * max(self.dtype.itemsize, 1)
        if len(self.shape) > MAX_AXES or min(self.shape, default=0) < 0 or cells > MAX_ARRAY_BYTES:
            raise DataError(
                f"{self.label} claims the shape {self.shape!s:.200}, which is absurd (the limits are "
                f"{MAX_AXES} axes and 1 PiB). Its header is damaged: copy or write the file again."
            )


class Container(ABC):
    """An open file."""

    kind: str
    #: Whether the format has no convention for which axis holds the samples.
    matlab = False

    def __init__(self, file: StoredFile, audit: Audit) -> None:
        self.file, self.audit = file, audit

    def label(self, name: str) -> str:
        return f"{self.file.path}[{name!r}]"

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def get(self, name: str) -> Variable | None:
        """None where there is no such name. Raises DataError where it is no array that we can read."""


def axis_order(ndim: int, axis: int, reverse: bool = False) -> tuple[int, ...]:
    """The stored axis behind each axis of a reader. `reverse` is for Fortran order, a stored transpose."""
    order = (axis, *(other for other in range(ndim) if other != axis))
    return tuple(ndim - 1 - each for each in order) if reverse else order


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Name the file in whatever a parser raises: on damaged input, h5py and zipfile raise most types."""
    try:
        yield
    except ShmfeedError:
        raise
    except Exception as error:
        # A damaged header may lead to a seek before the start of the file, which is EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL, errno.EOVERFLOW, errno.ENOMEM):
            raise storage_failure(label, error) from error
        raise DataError(
            f"Cannot read {label}: {str(error) or type(error).__name__:.300}. "
            "If the file is truncated or damaged, copy or write it again."
        ) from error
