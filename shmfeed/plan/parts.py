"""One slow batch, divided among workers. Each fills a slice of its region, and one then joins them in place."""

from shmfeed.arena.space import aligned
from shmfeed.plan.tasks import Done, JoinParts, MakeBatches, MakePart, Stored


class Parts:
    def __init__(self, whole: MakeBatches, count: int, row_bytes: int) -> None:
        span, rows_each = whole.span, -(-whole.span.size // count)
        starts = range(span.start, span.end, rows_each)
        self._whole = whole
        self._works = [MakePart(whole.epoch, whole, start, min(start + rows_each, span.end)) for start in starts]
        self._unstarted = list(reversed(range(len(starts))))
        self._results: dict[int, Done] = {}
        self.slice_bytes = aligned(rows_each * row_bytes)
        self.size = self.slice_bytes * len(starts)
        #: Whether a part outgrew its slice, so that the batch must be divided anew.
        self.overflowed = False

    @property
    def unstarted(self) -> int:
        return 0 if self.overflowed else len(self._unstarted)

    def start_next(self) -> tuple[int, MakePart]:
        index = self._unstarted.pop()
        return index, self._works[index]

    def bytes_a_row(self, index: int, size: int) -> int:
        return -(-size // (self._works[index].end - self._works[index].start))

    def note_overflow(self) -> None:
        self.overflowed = True

    def note_lost(self, index: int) -> None:
        self._unstarted.append(index)

    def note_done(self, index: int, done: Done) -> None:
        self._results[index] = done

    def results(self) -> list[Done]:
        return [self._results[index] for index in sorted(self._results)]

    def joining(self, offset: int) -> JoinParts:
        layouts = enumerate(done.layout for done in self.results())
        stored = [Stored(offset + index * self.slice_bytes, self.slice_bytes, layout) for index, layout in layouts]
        return JoinParts(self._whole.epoch, self._whole, stored)
