"""What a pipeline is made of: a source, and how its batches are ordered and preprocessed."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np

from shmfeed.errors import UsageError
from shmfeed.plan import padding
from shmfeed.plan.loader_traits import LoaderTraits
from shmfeed.plan.window import WIDTH
from shmfeed.sources.generated import Generated
from shmfeed.sources.rows import rows


@dataclass(frozen=True, eq=False)
class Recipe:
    """The arguments of a Pipeline, checked."""

    source: Any
    batch_size: int | None = None
    _: KW_ONLY
    shuffle: bool | None = None
    order: Callable[[int, np.random.Generator], Any] | None = None
    seed: int = 0
    drop_last: bool = False
    map_sample: Callable[..., Any] | None = None
    map_batch: Callable[..., Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    pad: Any = None
    shuffle_window: int | None = None
    on_error: Literal["raise", "skip"] = "raise"
    #: Whether the command line has imported it, which sets the order in which its random generators are seeded.
    is_imported: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.source, Generated):
            object.__setattr__(self, "source", rows(self.source))
        for name, least in (("batch_size", 1), ("shuffle_window", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None or name == "seed":
                object.__setattr__(self, name, whole_number(name, value, least))
        for name in ("order", "map_sample", "map_batch", "collate"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise UsageError(f"{name} must be a function, but is a {type(getattr(self, name)).__name__}.")
        for name in ("shuffle", "drop_last"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | np.bool_) and value in (0, 1)):
                raise UsageError(f"{name} must be True or False, but is {value!r}.")
            object.__setattr__(self, name, None if value is None and name == "shuffle" else bool(value))
        if not isinstance(self.on_error, str) or self.on_error not in ("raise", "skip"):
            raise UsageError(f'on_error must be "raise" or "skip", but is {self.on_error!r}.')
        padding.check(self.pad)
        if self.pad is not None and self.collate is not None:
            raise UsageError("collate makes the batch, so pad would have no effect. Pad inside it, and leave pad out.")
        self._check_order()
        if not self.whole and self.batch_size is None and self.order is None:
            raise UsageError(
                "This source gives single rows, so the Pipeline needs a batch_size, or an order that lists batches."
            )

    def _check_order(self) -> None:
        if (self.shuffle is None) == (self.order is None):
            raise UsageError(
                "Give exactly one of shuffle and order: shuffle=True to train, shuffle=False to evaluate. "
                "The shuffle argument of fit cannot reach the workers."
            )
        if self.shuffle_window and not self.shuffle:
            raise UsageError("shuffle_window only has a meaning with shuffle=True. Leave it out.")
        if isinstance(self.source, Generated) and (self.shuffle or self.order):
            raise UsageError(
                "A generator or iterable cannot be shuffled or ordered from outside. Pass shuffle=False and shuffle "
                "inside it, or use a source that can be indexed."
            )
        if self.order and self.whole and self.batch_size:
            raise UsageError(
                "order lists whole batches of this source, so it cannot also be cut to a batch_size. "
                "Leave batch_size out, or use a source of single rows."
            )

    def __iter__(self) -> NoReturn:
        raise UsageError("A Pipeline is read through a feed: with shmfeed.start(pipeline) as feed: for batch in feed.")

    def mark_imported(self, is_imported: bool) -> None:
        object.__setattr__(self, "is_imported", is_imported)

    @property
    def whole(self) -> bool:
        """Whether the source's items are whole batches."""
        return bool(self.source.whole)

    @property
    def lists_batches(self) -> bool:
        """Whether `order` gives the rows of each batch, as a batch sampler does."""
        return not self.whole and self.batch_size is None

    @property
    def loader(self) -> LoaderTraits | None:
        """Where it stands for a DataLoader."""
        return None

    @property
    def dataset(self) -> object:
        """The user's own object where the source is just that, or else the source."""
        return self.source.dataset

    @property
    def window(self) -> int:
        """How many blocks are mixed at once, where the source is read in blocks."""
        return (self.shuffle_window or WIDTH) * bool(self.shuffle)


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value < 1 << 63:
        raise UsageError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)
