"""A path, a glob or a list, turned into files in a definite order."""

import glob
import os
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from shmfeed.errors import DataError, UsageError

PathLike: TypeAlias = "str | os.PathLike[str]"
Paths: TypeAlias = "PathLike | Iterable[PathLike]"


class Listing(NamedTuple):
    #: Absolute, since the server's working folder is its own.
    paths: list[str]
    #: The pattern or folder, where we chose the order and a plain `sorted()` would have chosen another.
    ambiguous: str | None = None


def in_natural_order(paths: Iterable[str], origin: str) -> Listing:
    """Sort `a2` before `a10`, and note whether that differs from plain sorting."""
    from natsort import natsorted  # Its import costs more than a start with one file should pay.

    plain = sorted(paths)
    natural = natsorted(plain)
    return Listing([os.path.abspath(path) for path in natural], origin if natural != plain else None)


def expand(paths: Paths) -> Listing:
    """A list keeps its order. A name that exists is taken as it is, even where it looks like a glob."""
    if isinstance(paths, str | os.PathLike):
        pattern = os.path.expanduser(paths)
        if os.path.exists(pattern) or glob.escape(pattern) == pattern:
            return Listing([os.path.abspath(pattern)])
        if matches := glob.glob(pattern, recursive=True):
            return in_natural_order(matches, pattern)
        raise DataError(f"No file matches {pattern}. Check the pattern, and the folder {os.getcwd()}.")
    try:
        listed = [os.path.abspath(os.path.expanduser(path)) for path in paths]
    except TypeError:
        raise UsageError(f"Expected a path, a glob or a list of paths, but got {paths!r:.80}.") from None
    if not listed:
        raise DataError("The list of paths is empty, so there are no rows. Give at least one file.")
    return Listing(listed)
