"""A path, a glob or a list, turned into files in a definite order."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from shmfeed.errors import DataError, UsageError

PathLike: TypeAlias = "str | os.PathLike[str]"
Paths: TypeAlias = "PathLike | Iterable[PathLike]"
_DIGITS = re.compile(r"\d+")


class Listing:
    def __init__(self, given: Sequence[Any], ambiguous: str | None = None) -> None:
        self.given = given
        #: Absolute, since the working folder may change.
        self.paths: list[str] = [_absolute(os.fspath(path)) for path in given]
        #: The pattern or folder, where we chose the order and a plain `sorted()` would have chosen another.
        self.ambiguous = ambiguous


def _is_url(path: str) -> bool:
    return "://" in path and not os.path.exists(path)


def _absolute(path: str) -> str:
    if _is_url(path):
        return path
    folder, name = os.path.split(path)
    # After a symbolic link, ".." is not the folder that the text before it names.
    return os.path.abspath(os.path.join(os.path.realpath(folder), name) if ".." in folder.split(os.sep) else path)


def natural_key(name: str) -> str:
    """Sorts `a2` before `a10`. One string is several times quicker to make and to sort than a tuple of parts."""
    return _DIGITS.sub(lambda digits: "\0" + digits[0].zfill(24), name)


def _glob_key(path: str) -> str:
    """An accented letter sorts beside the plain one, and a digit of any script counts as its number."""
    if not path.isascii():
        path = "".join(str(unicodedata.digit(each, each)) for each in unicodedata.normalize("NFD", path))
    return natural_key(path)


def in_natural_order(paths: Iterable[str], origin: str) -> Listing:
    """Sort `a2` before `a10`, and note whether that differs from plain sorting."""
    plain = sorted(paths)
    natural = sorted(plain, key=_glob_key)
    return Listing(natural, origin if natural != plain else None)


def _matches(pattern: str) -> list[str]:
    """A folder that exists is taken as it is. After it, brackets are a set of characters, or part of a name."""
    folder = os.path.dirname(pattern)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    start, rest = glob.escape(folder), pattern[len(folder) :]
    as_set = glob.glob(start + rest, recursive=True)
    as_name = glob.glob(start + rest.replace("[", "[[]"), recursive=True) if "[" in rest else []
    if as_set and as_name and set(as_set) != set(as_name):
        raise UsageError(
            f"{pattern} matches {min(as_set)} if its brackets are a set of characters, and {min(as_name)} if they "
            "are part of a name. Pass a list of paths."
        )
    return as_set or as_name


def expand(paths: Paths) -> Listing:
    """A list keeps its order. A name that exists is taken as it is, even where it looks like a glob."""
    if isinstance(paths, str | os.PathLike):
        pattern = os.path.expanduser(paths)
        if _is_url(pattern) and "*" in pattern:
            raise UsageError(f"{pattern} is a URL, and only local folders can be listed. Pass a list of URLs.")
        if os.path.exists(pattern) or glob.escape(pattern) == pattern or _is_url(pattern):
            return Listing([pattern])
        if matches := _matches(pattern):
            return in_natural_order(matches, pattern)
        raise DataError(f"No file matches {pattern}. Check the pattern, and the folder {os.getcwd()}.")
    try:
        if isinstance(paths, set | frozenset):
            # Its order differs from one process, and so from one rank, to the next.
            paths = sorted(paths, key=os.fspath)
        listed = [os.path.expanduser(path) if os.fspath(path).startswith("~") else path for path in paths]
    except TypeError:
        raise UsageError(
            f"Expected a path, a glob or a list of paths, but got {paths!r:.80}. For pairs of files, list one of each "
            "and derive the other's name. For other keys, use shmfeed.samples(keys) with map_sample."
        ) from None
    if not listed:
        raise DataError("The list of paths is empty, so there are no rows. Give at least one file.")
    return Listing(listed)
