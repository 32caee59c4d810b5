"""Which positions of an epoch make each step of each rank.

Rank r takes batches r, r + W, r + 2W and so on, while a whole round of W batches remains. The rows left over
are divided evenly, so every rank has the same number of steps and no row is repeated or dropped.
"""

from shmfeed.errors import UsageError
from shmfeed.plan.tasks import Span
from shmfeed.protocol import View

UNKNOWN = 1 << 62


class RankShare:
    def __init__(self, total: int | None, view: View, batch_size: int | None, *, drop_last: bool) -> None:
        """With no `batch_size`, positions are whole batches, which cannot be divided."""
        self.view, self.unit = view, batch_size or 1
        self.round = self.unit * view.world_size
        if total is None and view.world_size > 1:
            raise UsageError(
                "Several ranks need equal steps, but this generator's length is unknown. "
                "Give shmfeed.generator(fn, steps=N), with N a multiple of the world size."
            )
        left = max((UNKNOWN if total is None else total) - view.base, 0)
        self.rounds, self.tail = divmod(left, self.round)
        if drop_last:
            self.tail = 0
        if self.tail and batch_size is None:
            raise UsageError(
                f"{left} whole batches do not divide among {view.world_size} ranks. Set drop_last=True, "
                "or a batch_size so that their rows can be divided."
            )
        if 0 < self.tail < view.world_size:
            if not self.rounds:
                raise UsageError(
                    f"Only {left} rows {'remain' if view.base else 'exist'} for {view.world_size} ranks, and each "
                    "needs at least one. Use fewer ranks" + (", or resume at the next epoch." if view.base else ".")
                )
            self.rounds, self.tail = self.rounds - 1, self.tail + self.round
        self.steps = self.rounds + bool(self.tail)
        if left and not self.steps and not view.base:
            raise UsageError(
                f"drop_last leaves no batch: an epoch has {left} rows, and a step takes {self.round}. "
                "Use a smaller batch_size, or keep the last batch."
            )

    def span(self, epoch: int, step: int, count: int) -> Span:
        """Up to `count` steps of equal size, from `step` on."""
        rank, start = self.view.rank, self.view.base + step * self.round
        if step < self.rounds:
            return Span(epoch, start + rank * self.unit, self.unit, self.round, min(count, self.rounds - step))
        each, extra = divmod(self.tail, self.view.world_size)
        return Span(epoch, start + rank * each + min(rank, extra), each + (rank < extra))
