"""The kinds of work that make up an epoch, as plain data. The scheduler plans them and a Maker does them."""

import struct
from bisect import bisect_left, bisect_right
from enum import IntEnum
from operator import attrgetter
from typing import Literal

from msgspec import Raw
from xxhash import xxh3_64_intdigest

from shmfeed.pipeline.window import Slice
from shmfeed.protocol import Failure, Info, Message, Record

# A generator's shards take turns, this many at a time. It is fixed, since it sets the order.
OPEN_SHARDS = 32


class Stage(IntEnum):
    """Where a worker is. Each has seeds of its own, so the numbers are part of what makes a stream."""

    NONE = 0
    SHUFFLE = 1
    ORDER = 2
    HOOK_BEGIN = 3
    HOOK_END = 4
    LOAD = 5
    MAP_SAMPLE = 6
    MAP_BATCH = 7
    GENERATE = 8
    READ_MANY = 9
    READ_ONE = 10
    MIX = 11


#: A stage and two numbers: what a worker was doing, precisely enough to leave it out of a retry.
Spot = tuple[int, int, int]
SPOT = struct.Struct("<3q")
_KEY = struct.Struct("<5Q").pack


def derive(seed: int, stage: int, epoch: int, position: int = 0, lane: int = 0) -> int:
    """A 64-bit key. Hashed, since a sum such as seed + epoch makes runs with nearby seeds repeat each other."""
    return xxh3_64_intdigest(_KEY(seed, stage, epoch, position, lane))


class Plan(Record, frozen=True):
    """All that the server knows of a pipeline."""

    info: Info
    #: How a position finds its row: computed, through a listed order, or through blocks of one of three kinds.
    route: Literal["direct", "listed", "blocks", "items", "generator"]
    seed: int
    drop_last: bool
    #: Whether positions are whole batches, which cannot be divided.
    passes_through: bool
    #: The positions in an epoch, or None until they are counted.
    total: int | None
    #: Blocks, items or a generator's shards; how many are mixed (0 for none); the rows in each, as int64.
    blocks: int = 0
    window: int = 0
    block_rows: bytes = b""
    block_bytes: int = 0
    #: Whether blocks are worth keeping for the next epoch.
    keep_blocks: bool = False
    #: Whether the samples of one batch can be made by several workers.
    divisible: bool = False
    #: From the first batch: its size, that of a row before map_batch, and the seconds that it took.
    batch_bytes: int = 0
    row_bytes: int = 0
    batch_seconds: float = 0.0
    #: Heap for built-in decoders in each worker, and for arrays that the template holds for all.
    scratch_bytes: int = 0
    held_bytes: int = 0


class Cut(Message, frozen=True):
    """`count` batches of `size` positions, the first at `start` and each `stride` after the one before."""

    epoch: int
    start: int
    size: int
    stride: int = 0
    count: int = 1

    @property
    def end(self) -> int:
        return self.start + self.stride * (self.count - 1) + self.size


class Block(Message, frozen=True):
    """Decode a block of built-in rows."""

    index: int


class Item(Message, frozen=True):
    """Load one of the user's whole batches, to be cut anew."""

    epoch: int
    index: int


class Pull(Message, frozen=True):
    """Take up to `count` items, from the `start`th on, from one shard in one run of a generator."""

    epoch: int
    run: int
    lane: int
    start: int
    count: int
    #: Of all the items before `start`. A worker that has to replay them must arrive at the same.
    digest: int
    #: Whether it was pulled before, so that the same number of items is expected.
    exact: bool = False


class Order(Message, frozen=True):
    """Call the user's `order`."""

    epoch: int


Work = Cut | Block | Item | Pull | Order


class Phase(Record, frozen=True):
    """Positions `start` to `end`: of each block, the rows whose number is `residue` modulo `modulus`."""

    number: int
    start: int
    end: int
    blocks: list[int]
    rows: list[int]
    residues: list[int]
    moduli: list[int]
    #: Which of a Pull's items is meant.
    item: int = 0

    @classmethod
    def of(cls, number: int, start: int, slices: list[Slice], rows: list[int]) -> "Phase":
        """`rows` is the length of each slice's whole block."""
        blocks, residues, moduli = map(list, zip(*slices, strict=True))
        size = sum(-((residue - n) // modulus) for n, (_, residue, modulus) in zip(rows, slices, strict=True))
        return cls(number, start, start + size, blocks, rows, residues, moduli)


def phases_over(phases: list[Phase], start: int, end: int) -> list[Phase]:
    """Those of ascending, non-empty phases that hold any of the positions."""
    return phases[
        bisect_right(phases, start, key=attrgetter("end")) : bisect_left(phases, end, key=attrgetter("start"))
    ]


class Held(Record, frozen=True):
    """Batches that lie in the arena."""

    offset: int
    size: int
    layout: Raw
    #: Tells this result from others that lay in the same place.
    serial: int = 0


class Task(Message, frozen=True):
    """Work, with the region for its result and the places of all that it reads."""

    work: Work
    offset: int
    size: int
    phases: list[Phase] = []
    #: By the number of a block: its offset, its batches if it is the user's, and its rows that failed.
    offsets: dict[int, int] = {}
    held: dict[int, Held] = {}
    bad: dict[int, list[tuple[int, int, Failure]]] = {}
    #: Make only these rows of the one batch, up to map_batch. Or, finish the batch from such parts.
    part: tuple[int, int] | None = None
    parts: list[Held] = []
    #: Spots that kill or hang a worker, and how.
    poison: list[tuple[Spot, str]] = []
    #: The runs of a generator that are still wanted.
    runs: list[int] = []
    #: Blocks that come soon, which the disk can fetch meanwhile.
    hints: list[int] = []


class Need(Message, frozen=True):
    """The first result is larger than the task's region."""

    size: int


class Grant(Message, frozen=True):
    """The offset of a region of that size, or None to give the task up."""

    offset: int | None


class Done(Message, frozen=True):
    #: Batches or items written, which may be fewer than were asked for.
    count: int = 0
    used: int = 0
    largest: int = 0
    layout: Raw = Raw(b"\x90")
    failure: Failure | None = None
    skipped: list[tuple[int, str]] = []
    #: Of an Item or Pull: each item's rows, whether the generator ended, and its digest so far.
    rows: list[int] = []
    ended: bool = False
    digest: int = 0
    #: Of a generator's first Pull: whether it is known never to end.
    endless: bool = False
    #: Of a Block: ranges of rows that could not be read.
    bad: list[tuple[int, int, Failure]] = []
    #: Whether the worker ever slept, on storage or in the user's code.
    slept: bool = False
    #: Seconds in all, and of those: blocked on storage, decoding, and in the user's code.
    seconds: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
