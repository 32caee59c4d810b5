"""Finds image files and their classes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from shmfeed.errors import DataError, UsageError
from shmfeed.formats.array import Indices
from shmfeed.formats.images.names import is_extra, is_image, stem
from shmfeed.storage.files import StoredFiles
from shmfeed.storage.paths import Listing, Paths, expand, natural_key

# Archivers, file servers and Python leave these, and as classes they would shift the labels.
LITTER = frozenset({"__MACOSX", "@eaDir", "__pycache__"})
#: A list of names, False for none, or None for a folder's subfolders.
Classes: TypeAlias = list[str] | Literal[False] | None


class ImageFiles(StoredFiles, Sequence[str]):
    """As a sequence, the names that pair them: relative paths without extensions."""

    def __getitem__(self, row: Any) -> Any:
        return stem(self.relative(range(len(self))[row]))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Sequence) and len(self) == len(other) and all(map(str.__eq__, self, other))
        )


@dataclass
class Found:
    files: ImageFiles
    classes: list[str] | None = None
    labels: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    #: See `Listing.ambiguous`.
    ambiguous: str | None = None
    #: The folder, glob or path that was given, or None for a list.
    pattern: str | None = None


def find(given: Paths, classes: Classes) -> Found:
    listing = expand(given)
    if not isinstance(given, str | os.PathLike):
        return _in_listing(listing, classes)
    pattern = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(pattern):
        found = _in_folder(pattern, classes)
    else:
        found = _in_listing(listing if listing.paths == [pattern] else _images_among(listing, pattern), classes)
    found.pattern = pattern
    return found


def _images_among(matches: Listing, pattern: str) -> Listing:
    if paths := list(filter(is_image, matches.paths)) or list(filter(is_extra, matches.paths)):
        return Listing(paths, matches.ambiguous)
    raise DataError(f"{pattern} matches no image files. Give their folder, or a pattern like photos/*.jpg.")


def _in_folder(root: str, classes: Classes) -> Found:
    for wanted in (is_image, is_extra):
        if (found := _search(root, classes, wanted)).files:
            return found
    raise DataError(f"{root} holds no images. For other files, give a glob: FOLDER/*.npy")


def _search(root: str, classes: Classes, wanted: Callable[[str], bool]) -> Found:
    found = Found(ImageFiles(root))
    files, folders = _entries(root)
    if classes is False or (classes is None and not folders):
        _add_tree(found, "", wanted)
    else:
        found.classes = sorted(folders) if classes is None else _check_classes(root, classes, folders)
        counts = [_add_tree(found, name + "/", wanted) if name in folders else 0 for name in found.classes]
        found.labels = np.repeat(np.arange(len(counts)), counts)
        filled = [name + "/" for name, count in zip(found.classes, counts, strict=True) if count]
        if not filled == sorted(filled) == sorted(filled, key=natural_key):
            found.ambiguous = root
        if classes is None and (loose := [name for name in files if wanted(found.files.root + name)]):
            if not filled:
                return _search(root, False, wanted)
            raise DataError(
                f"{root} has class folders, but {min(loose)} lies outside them ({len(loose)} such images). "
                "Move them, name the classes to read, or pass classes=False for all images and no labels."
            )
    return found


def _in_listing(listing: Listing, classes: Classes) -> Found:
    """With `classes`, each file's class is the name of the folder that it is in."""
    parents = {os.path.dirname(path) for path in listing.paths}
    found = Found(ImageFiles(os.path.commonpath(list(parents))), classes or None, ambiguous=listing.ambiguous)
    for path in listing.paths:
        found.files.add(path[len(found.files.root) :])
    if classes:
        numbers = {name: number for number, name in enumerate(classes)}
        if strays := [parent for parent in parents if os.path.basename(parent) not in numbers]:
            raise UsageError(
                f"The folder {min(strays)} is not among the classes {_some(classes)}. Add it or leave it out."
            )
        found.labels = np.array([numbers[path.rsplit("/", 2)[-2]] for path in listing.paths], np.int64)
    return found


def _check_classes(root: str, classes: list[str], folders: set[str]) -> list[str]:
    """A list may leave out folders, or hold classes that have none. Both at once looks like a misspelling."""
    absent = set(classes) - folders
    if absent and (folders.difference(classes) or not folders):
        raise UsageError(
            f"{root} has no folder for the class {min(absent)!r}. It has: {_some(folders) or 'none'}. "
            "Check the spelling."
        )
    return classes


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:20]) + (", ..." if len(listed) > 20 else "")


def _add_tree(found: Found, prefix: str, wanted: Callable[[str], bool]) -> int:
    """Add every image below a folder, and count them."""
    files = found.files
    plain = sorted(name for name in _walk(files.root, prefix, ()) if wanted(files.root + name))
    # Extensions are left out of the order, so that images and their masks sort alike.
    natural = sorted(plain, key=lambda name: natural_key(stem(name)))
    if natural != plain:
        found.ambiguous = os.path.dirname(files.root)
    for name in natural:
        files.add(name)
    return len(natural)


def _walk(root: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(root + prefix)
    if real in above:
        raise DataError(f"{root}{prefix} links back to {real}, so the folder has no end. Remove the link.")
    names, folders = _entries(root + prefix)
    yield from (prefix + name for name in names)
    for folder in folders:
        yield from _walk(root, f"{prefix}{folder}/", (*above, real))


def _entries(folder: str) -> tuple[list[str], set[str]]:
    """The files and subfolders of one folder, without the hidden ones."""
    names, folders = [], set()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in LITTER:
                    continue
                if entry.is_dir():
                    folders.add(entry.name)
                else:
                    names.append(entry.name)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check the folder.") from None
    return names, folders
