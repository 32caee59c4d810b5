"""A batch that is more than tuples and dicts of arrays. It stays sealed until it is known who receives it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any, TypeVar

import msgspec
from numpy.typing import NDArray

from shmfeed import nest
from shmfeed.errors import ServerError
from shmfeed.values import classes, parts
from shmfeed.values.parts import Style

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Sealed:
    #: `nest.PACKED`, or a structure with classes in it.
    structure: nest.Structure
    leaves: list[NDArray[Any]]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """Its leaves, without the description of a packed batch."""
        return self.leaves[1:] if self.structure == nest.PACKED else self.leaves

    def open(self, style: Style) -> Any:
        if self.structure != nest.PACKED:
            return _build(self.structure, iter(self.leaves), style)
        try:
            return parts.decode(self.leaves[0].data).build(self.arrays, style)
        except (msgspec.DecodeError, LookupError) as error:
            raise ServerError(f"The server described a batch wrongly ({error}). Restart it.") from None


def _build(structure: nest.Structure, leaves: Iterator[NDArray[Any]], style: Style) -> Any:
    if structure is None:
        return style.array(next(leaves))
    owner = None if style.is_plain else getattr(structure, "owner", None)
    if isinstance(structure, nest.Nothing):
        return None
    if isinstance(structure, dict):
        fields = style.mapping({key: _build(child, leaves, style) for key, child in structure.items()})
        return classes.make_object(owner, fields) if owner else fields
    items = style.sequence([_build(child, leaves, style) for child in structure])
    return classes.make_namedtuple(owner, items) if owner else items


def sealed(batch: Any) -> Sealed:
    """Any batch from a stream, as its structure and arrays."""
    return batch if isinstance(batch, Sealed) else Sealed(*nest.flatten(batch))


def opened(batch: Any, style: Style) -> Any:
    """Any batch from a stream, as its receiver gets it."""
    is_ready = type(batch) is not Sealed and style.types != "torch" and not style.is_plain
    return batch if is_ready else sealed(batch).open(style)


def opening(steps: Iterator[tuple[Any, T]], style: Style) -> Iterator[tuple[Any, T]]:
    """The same for batches with their positions. It keeps none of them alive, as a generator's variables would."""
    return starmap(lambda batch, after: (opened(batch, style), after), steps)
