"""Nests of tuples and dicts, taken apart into a structure and its leaves, and put back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from shmfeed.errors import UsageError

# None stands for a leaf. A structure is plain data, so that it can travel in a message.
Structure: TypeAlias = "list[Structure] | dict[Any, Structure] | None"

MAX_DEPTH = 32
#: The structure of a batch of any other form. Its first leaf describes it, and any number of arrays follow.
PACKED: Structure = {"<packed>": None}


class Named(list[Structure]):
    """The structure of a namedtuple. To all but whoever builds the value, it is that of a tuple."""

    def __init__(self, children: Iterable[Structure], owner: Any) -> None:
        super().__init__(children)
        self.owner = owner


class Attributes(dict[Any, Structure]):
    """The same for a dataclass, which is otherwise a dict."""

    def __init__(self, children: dict[Any, Structure], owner: Any) -> None:
        super().__init__(children)
        self.owner = owner


class Nothing(dict[Any, Structure]):
    """A None in a whole batch, which has no leaf."""


def flatten(nest: Any, branches: tuple[type, ...] = (tuple, list)) -> tuple[Structure, list[Any]]:
    """Split a nest into its structure and leaves. Dicts and the types in `branches` are its inner nodes."""
    leaves: list[Any] = []
    return _walk(nest, branches, leaves, 0), leaves


# Not a closure: one that calls itself is a cycle, which would keep the leaves, and so their leases, alive.
def _walk(node: Any, branches: tuple[type, ...], leaves: list[Any], depth: int) -> Structure:
    if depth > MAX_DEPTH:
        raise UsageError(f"Tuples and dicts are nested more than {MAX_DEPTH} deep. Flatten them.")
    if isinstance(node, branches):
        return [_walk(child, branches, leaves, depth + 1) for child in node]  # type: ignore[attr-defined]
    if isinstance(node, dict):
        return {key: _walk(child, branches, leaves, depth + 1) for key, child in node.items()}
    leaves.append(node)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`, with tuples for lists."""
    return _fill(structure, iter(leaves))


def _fill(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, dict):
        return {key: _fill(child, leaves) for key, child in structure.items()}
    return tuple([_fill(child, leaves) for child in structure])


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    structure, leaves = flatten(nest)
    return unflatten(structure, map(function, leaves))


def paths(structure: Structure, prefix: str = "") -> list[str]:
    """How each leaf is reached, such as `[0]['image']`."""
    if structure is None:
        return [prefix]
    children = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return [path for key, child in children for path in paths(child, f"{prefix}[{key!r}]")]


def same_order(one: Structure, other: Structure) -> bool:
    """Whether two equal structures also list the keys of their dicts alike."""
    if isinstance(one, dict) and isinstance(other, dict):
        return list(one) == list(other) and all(map(same_order, one.values(), other.values()))
    return not (one and any(one)) or all(map(same_order, one, other or ()))


def has_dicts(structure: Structure) -> bool:
    return isinstance(structure, dict) or any(map(has_dicts, structure or ()))


def is_plain(structure: Structure) -> bool:
    """Whether it is only tuples and dicts of leaves."""
    if type(structure) is dict:
        return structure != PACKED and all(map(is_plain, structure.values()))
    return structure is None or (type(structure) is list and all(map(is_plain, structure)))


def sketch(structure: Structure) -> str:
    """A structure as text for a message, such as `(array, {'label': array})`."""
    if structure is None or isinstance(structure, Nothing):
        return "array" if structure is None else "None"
    if isinstance(structure, dict):
        return f"{{{', '.join(f'{key!r}: {sketch(child)}' for key, child in structure.items())}}}"
    return f"({', '.join(map(sketch, structure))}{',' if len(structure) == 1 else ''})"
