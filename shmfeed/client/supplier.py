"""What a Feed needs of whoever makes its batches: a server, or with `workers=0` this process."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from shmfeed import nest
from shmfeed.arena import layout
from shmfeed.protocol import Failure, Info, Parcel, Stats, View


class Series(NamedTuple):
    """Consecutive batches of one structure."""

    structure: nest.Structure
    batches: Iterator[Any]
    #: Whether they failed whole and were skipped, so that each is None.
    is_gap: bool = False


class Delivery(NamedTuple):
    """The next batches of a stream, as the receiver's own."""

    size: int
    series: list[Series]
    ends_epoch: bool
    #: Why `on_error="skip"` passed over samples, and what else the user is to be told.
    reports: list[str]
    warnings: list[str]
    #: What ends the stream, after these batches.
    failure: Failure | None

    @classmethod
    def of(cls, parcel: Parcel, contents: layout.Contents) -> "Delivery":
        series = [Series(run.structure, layout.batches(run, columns), not columns) for run, columns in contents]
        reports = [why for samples, why in parcel.skipped if samples]
        warnings = [text for samples, text in parcel.skipped if not samples]
        return cls(parcel.count, series, parcel.ends_epoch, reports, warnings, parcel.failure)


class Supplier(Protocol):
    info: Info
    #: Whether other processes may read the same batches.
    shared: bool

    @property
    def closed(self) -> bool: ...

    def check(self) -> None:
        """Raise if this process may not use it now."""

    def begin_pass(self, epoch: int) -> bool:
        """Called before each pass. True if the user's objects have changed, so that what was read ahead is stale."""

    def open(self, view: View, epoch: int, step: int, *, repeat: bool) -> int:
        """A stream from that step on, and then through the next epoch, or with `repeat` the same again."""

    def take(self, stream: int) -> Delivery | None:
        """Wait for its next batches. None if the stream was lost, and must be opened again."""

    def shut(self, stream: int) -> None: ...

    def measure(self, view: View) -> int:
        """The steps of an epoch, after a pass over the source if its length is not yet known."""

    def stats(self) -> Stats: ...

    def close(self) -> None: ...
