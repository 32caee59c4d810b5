"""A random permutation that is computed, never stored.

It uses only integer arithmetic of our own, so a saved position means the same rows under any NumPy.
"""

import math

import numpy as np

from shmfeed.formats.array import AnyArray, Indices

# Up to here a table is small, and is uniform even for a handful of rows, which a Feistel network is not.
TABLE_BITS = 12
ROUNDS = 6
# Computing this many positions costs little more than computing one. Their temporaries stay in a worker's heap.
LOOK_AHEAD = 1024


def _noise(key: int, count: int) -> AnyArray:
    """SplitMix64."""
    state: AnyArray = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state


class Permutation:
    def __init__(self, length: int, key: int) -> None:
        self.length = length
        self._start, self._known = 0, np.empty(0, np.int64)
        if length <= 1 << TABLE_BITS:
            low = np.uint64((1 << TABLE_BITS) - 1)
            self._known = (np.sort(_noise(key, length) & ~low | np.arange(length, dtype=np.uint64)) & low).view(
                np.int64
            )
        else:
            # A position is two digits, and each round adds a random function of one to the other. The low digit
            # is a power of two, and the high one is rounded up, so few results fall outside and need another go.
            self._bits = math.isqrt(length).bit_length() - 1
            self._high = -(-length >> self._bits)
            noise = (_noise(key, ROUNDS * self._high) >> np.uint64(33)).astype(np.int32).reshape(ROUNDS, -1)
            self._tables = [(noise[r] % self._high, noise[r + 1] >> 1) for r in range(0, ROUNDS, 2)]

    def between(self, start: int, end: int) -> Indices:
        if not self._start <= start <= end <= self._start + len(self._known):
            stop = min(max(end, start + LOOK_AHEAD), self.length)
            self._start, self._known = start, self._walk(np.arange(start, stop))
        return self._known[start - self._start : end - self._start]

    def _walk(self, positions: Indices) -> Indices:
        mask = (1 << self._bits) - 1
        high, low = positions >> self._bits, positions & mask
        for to_high, to_low in self._tables:
            high += to_high.take(low)
            high -= (high >= self._high) * self._high
            low += to_low.take(high)
            low &= mask
        result: Indices = high << self._bits | low
        outside = np.flatnonzero(result >= self.length)
        if len(outside):
            result[outside] = self._walk(result[outside])
        return result
