"""One slow batch, divided among workers. Each fills a slice of its region, and one then joins them in place."""

from shmfeed.arena.space import aligned
from shmfeed.pipeline.work import Done, Held


class Parts:
    def __init__(self, rows: int, count: int, row_bytes: int) -> None:
        each = -(-rows // count)
        self.ranges = [(low, min(low + each, rows)) for low in range(0, rows, each)]
        self.slice = aligned(each * row_bytes)
        self.size = self.slice * len(self.ranges)
        self.waiting = list(reversed(range(len(self.ranges))))
        self.results: dict[int, Done] = {}
        #: Whether a part outgrew its slice, so that the batch must be divided anew.
        self.overflowed = False

    @property
    def has_next(self) -> bool:
        return bool(self.waiting) and not self.overflowed

    def in_order(self) -> list[Done]:
        return [self.results[index] for index in sorted(self.results)]

    def held(self, offset: int) -> list[Held]:
        return [
            Held(offset + index * self.slice, self.slice, done.layout) for index, done in enumerate(self.in_order())
        ]
