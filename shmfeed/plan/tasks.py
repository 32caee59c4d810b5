"""The kinds of work that make up an epoch, and their results, as plain data. Planners ask, and a Maker does them."""

from typing import ClassVar, Self

from msgspec import Raw
from msgspec.structs import replace

from shmfeed.plan.phases import Phase
from shmfeed.protocol import Failure, Message, Record

#: A stage and two numbers: one call of user code or of a reader, precisely enough to leave it out of a retry.
Call = tuple[int, int, int]
#: Rows of a block that could not be read: the first, the one after the last, and why.
BadRows = tuple[int, int, Failure]


class Span(Record, frozen=True):
    """`count` batches of `size` positions, the first at `start` and each `stride` after the one before."""

    epoch: int
    start: int
    size: int
    stride: int = 0
    count: int = 1
    #: A rank and the world size, where the positions are whole batches of which that rank gets one piece.
    piece: tuple[int, int] | None = None

    @property
    def end(self) -> int:
        return self.start + self.stride * (self.count - 1) + self.size

    def bounds(self, index: int) -> tuple[int, int]:
        """The positions of that batch."""
        start = self.start + index * self.stride
        return start, start + self.size

    def first(self, count: int) -> "Span":
        return Span(self.epoch, self.start, self.size, self.stride, count, self.piece)

    def after(self, count: int) -> "Span":
        return Span(
            self.epoch, self.start + count * self.stride, self.size, self.stride, self.count - count, self.piece
        )


class Stored(Record, frozen=True):
    """A result that lies in the arena, for another task to read."""

    offset: int
    size: int
    layout: Raw
    #: Tells this result from others that lay in the same place.
    serial: int = 0
    bad_rows: list[BadRows] = []


class ItemFacts(Record, frozen=True):
    """What a task learnt of the user's own batches."""

    #: The positions that each takes.
    rows: list[int]
    #: Of a generator: whether it has ended, the digest of all its items so far, and whether it can never end.
    ended: bool = False
    digest: int = 0
    endless: bool = False
    #: Of an iterable: the samples in each chunk.
    samples: list[int] = []


class Usage(Record, frozen=True):
    """What a task cost its worker."""

    seconds: float = 0.0
    #: Of those: blocked on storage, decoding, in the user's code, and waiting for anything but a core.
    disk_seconds: float = 0.0
    decode_seconds: float = 0.0
    user_seconds: float = 0.0
    asleep_seconds: float = 0.0
    cpu_seconds: float = 0.0
    #: How far the worker's memory has ever grown.
    heap_bytes: int = 0


class Done(Message, frozen=True):
    #: Batches or items written, which may be fewer than were asked for.
    count: int = 0
    used_bytes: int = 0
    largest_bytes: int = 0
    layout: Raw = Raw(b"\x90")
    usage: Usage = Usage()
    failure: Failure | None = None
    skipped: list[tuple[int, str]] = []
    items: ItemFacts | None = None
    bad_rows: list[BadRows] = []
    #: The digest of an order, which must be the same whenever its epoch is listed again.
    witness: int | None = None

    @property
    def ended(self) -> bool:
        return self.items is not None and self.items.ended


class Work(Message, frozen=True):
    epoch: int
    #: Whether making its result again means replaying a generator.
    replays: ClassVar[bool] = False

    @property
    def results(self) -> int:
        """How many batches or items it asks for."""
        return 1

    @property
    def home(self) -> tuple[int, int] | None:
        """A run and a shard. Work with the same home goes to one worker, which keeps state between its tasks."""
        return None

    def repeated(self, done: Done) -> Self:
        """The work that makes just this result again."""
        return self


class MakeBatches(Work, frozen=True):
    """The batches of a span. `epoch` is the feed's, while the span of an endless generator counts from epoch 0."""

    span: Span
    phases: list[Phase] = []


class MakePart(Work, frozen=True):
    """Positions `start` to `end` of one slow batch, up to but not including map_batch."""

    whole: MakeBatches
    start: int
    end: int


class JoinParts(Work, frozen=True):
    whole: MakeBatches
    parts: list[Stored]


class DecodeBlock(Work, frozen=True):
    """Decode a block of built-in rows, which serves every epoch."""

    index: int
    #: Blocks that come soon, which the disk can fetch meanwhile.
    hints: list[int] = []


class LoadItem(Work, frozen=True):
    """Load one of the user's whole batches, to be cut anew."""

    index: int


class Generate(Work, frozen=True):
    """Take up to `count` items, from the `start`th on, from one shard in one run of a generator."""

    run: int
    shard: int
    start: int
    count: int
    #: Of all the items before `start`. A worker that has to replay them must arrive at the same.
    digest: int
    #: Whether it was done before, so that the same number of items is expected.
    exact: bool = False
    #: Whether other processes take the rest of the epoch, as ranks do, or did before a resume.
    must_repeat: bool = False
    #: Whether it follows an earlier epoch, where no run has reached its end.
    follows_cut: bool = False
    replays: ClassVar[bool] = True

    @property
    def results(self) -> int:
        return self.count

    @property
    def home(self) -> tuple[int, int]:
        return self.run, self.shard

    def repeated(self, done: Done) -> Self:
        return replace(self, count=done.count + done.ended, exact=True)


class ListOrder(Work, frozen=True):
    """Call the user's `order`."""

    @property
    def home(self) -> tuple[int, int]:
        return 0, 0


AnyWork = MakeBatches | MakePart | JoinParts | DecodeBlock | LoadItem | Generate | ListOrder


class Task(Message, frozen=True):
    """Work, with the region for its result and the results that it reads."""

    work: AnyWork
    offset: int
    size: int
    inputs: dict[int, Stored] = {}
    #: Calls that kill or hang a worker, and how. They fail instead of being made.
    fatal_calls: list[tuple[Call, str]] = []


class NeedRoom(Message, frozen=True):
    """The first result is larger than the task's region."""

    size: int


class Grant(Message, frozen=True):
    """The offset of a region of that size, or None to give the task up."""

    offset: int | None


class CloseRun(Message, frozen=True):
    """Nobody wants more of that run of a generator."""

    run: int
