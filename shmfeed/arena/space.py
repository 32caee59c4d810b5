"""Which bytes of a stretch of the arena are free."""

from bisect import bisect_left

# TensorFlow and JAX copy any buffer that is not aligned to 64 bytes.
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Space:
    """First fit from the lowest address, so that few pages are ever touched and those stay in cache."""

    def __init__(self, start: int, size: int) -> None:
        self.start, self.size = start, size
        self.used = 0
        self.touched = 0
        self._gaps = [(start, start + size)]

    def take(self, size: int, within: int) -> int | None:
        """The offset of `size` bytes among the first `within`, or None."""
        for index, (low, high) in enumerate(self._gaps):
            if low + size > self.start + within:
                break
            if high - low >= size:
                self._gaps[index : index + 1] = [(low + size, high)] if high - low > size else []
                self.used += size
                return low
        return None

    def shrink(self, offset: int, size: int, filled: int) -> int:
        """Give back all but the first bytes of a region, which have been written to. Returns its new size."""
        if filled < size:
            self.give(offset + filled, size - filled)
            size = filled
        self.touched = max(self.touched, offset + size - self.start)
        return size

    def give(self, offset: int, size: int) -> None:
        self.used -= size
        first = last = bisect_left(self._gaps, (offset, 0))
        low, high = offset, offset + size
        if first and self._gaps[first - 1][1] == low:
            first -= 1
            low = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == high:
            high = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(low, high)]
