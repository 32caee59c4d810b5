"""The shuffle window: which blocks are mixed at each point of an epoch.

The blocks are divided into `window` lanes of neighbours, so that the blocks in play, one from each lane, are
always spread evenly over the data, however it is sorted. Each lane goes through its blocks in a random order.

An epoch is a series of phases. A block lives for about four, and gives each an interleaved share of its rows;
the rows of a phase are then permuted. Lanes change blocks at staggered times, so only a quarter of the window
is replaced at once and it needs no second buffer. The first and last phases are as wide as any.
"""

import random
from collections.abc import Iterator

WIDTH = 128
LIFE = 4

#: A block, and the residue and modulus of the rows that it gives to a phase.
Slice = tuple[int, int, int]


def phases(blocks: int, window: int, key: int) -> Iterator[list[Slice]]:
    """With a window of 0, the blocks in order."""
    if not window:
        yield from ([(block, 0, 1)] for block in range(blocks))
    elif blocks <= window:
        yield [(block, 0, 1) for block in range(blocks)]
    else:
        chance = random.Random(key)
        turn, length = chance.randrange(blocks), LIFE * -(-blocks // window)
        lanes = []
        for lane in range(window):
            first, last = (turn + blocks * edge // window for edge in (lane, lane + 1))
            order = sorted((block % blocks for block in range(first, last)), key=lambda _: chance.random())
            lanes.append(_lane(order, length, (lane % LIFE + 0.5) / LIFE - 0.5, chance))
        yield from map(list, zip(*lanes, strict=True))


def _lane(order: list[int], length: int, stagger: float, chance: random.Random) -> Iterator[Slice]:
    born = 0
    for done, block in enumerate(order, 1):
        dies = length if done == len(order) else int(length * (done + stagger) / len(order) + 0.5)
        life = dies - born
        first = int(chance.random() * life)
        yield from ((block, (first + age) % life, life) for age in range(life))
        born = dies
