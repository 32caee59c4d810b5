"""A phase: a stretch of an epoch's positions, and the blocks whose rows fill it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter

from shmfeed.plan import window
from shmfeed.plan.keys import Stage, derive
from shmfeed.protocol import Record


class Phase(Record, frozen=True):
    """Positions `start` to `end`: of each block, the rows whose number is `residue` modulo `modulus`."""

    number: int
    start: int
    end: int
    blocks: list[int]
    rows: list[int]
    residues: list[int]
    moduli: list[int]
    #: Where a block holds several of a generator's items, the one that is meant.
    item: int = 0

    @classmethod
    def of(cls, number: int, start: int, slices: list[window.Slice], rows: list[int], item: int = 0) -> "Phase":
        """`rows` is the length of each slice's whole block."""
        blocks, residues, moduli = map(list, zip(*slices, strict=True))
        size = sum(-((residue - n) // modulus) for n, (_, residue, modulus) in zip(rows, slices, strict=True))
        return cls(number, start, start + size, blocks, rows, residues, moduli, item)


def mixing(blocks: int, width: int, seed: int, epoch: int) -> Iterator[tuple[int, list[window.Slice]]]:
    """The number and the slices of each phase of an epoch."""
    return enumerate(window.phases(blocks, width, derive(seed, Stage.SHUFFLE, epoch)))


def phases_of(block_rows: Sequence[int], width: int, seed: int, epoch: int) -> Iterator[Phase]:
    """An epoch's phases that hold any rows, where the rows in each block are known beforehand."""
    start = 0
    for number, slices in mixing(len(block_rows), width, seed, epoch):
        phase = Phase.of(number, start, slices, [block_rows[block] for block, _, _ in slices])
        if phase.end > start:
            yield phase
        start = phase.end


def phases_over(phases: list[Phase], start: int, end: int) -> list[Phase]:
    """Those of ascending, non-empty phases that hold any of the positions."""
    first = bisect_right(phases, start, key=attrgetter("end"))
    return phases[first : bisect_left(phases, end, key=attrgetter("start"))]
