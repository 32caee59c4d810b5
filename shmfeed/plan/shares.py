"""Which positions of an epoch make each step of each rank.

Rank r takes batches r, r + W, r + 2W and so on, while a whole round of W batches remains. The rows left over
are divided evenly, so every rank has the same number of steps and no row is repeated or dropped. Where
positions are whole batches, those that are left over may be cut into one piece for each rank.
"""

from collections.abc import Sequence

from shmfeed.errors import UsageError
from shmfeed.plan.tasks import Span
from shmfeed.protocol import View

UNKNOWN = 1 << 62


class RankShare:
    def __init__(
        self,
        total: int | None,
        view: View,
        batch_size: int | None,
        *,
        drop_last: bool,
        cuts_batches: bool = False,
        last_lengths: Sequence[int] | None = None,
    ) -> None:
        """With no `batch_size`, positions are whole batches, which are divided only with `cuts_batches`.

        Given `last_lengths`, the rows in each of the last batches, a tail with too few joins the round before.
        """
        self.view, self.unit = view, batch_size or 1
        self.round = self.unit * view.world_size
        self.is_final, self._has_rows = total is not None, batch_size is not None
        self._joins_tail = (self._has_rows or last_lengths is not None) and view.world_size > 1 and not drop_last
        left = max((UNKNOWN if total is None else total) - view.base, 0)
        self.rounds, self.tail = divmod(left, self.round)
        if drop_last or total is None:
            self.tail = 0
        if self.tail and not self._has_rows and not cuts_batches:
            first_remedy = "Set drop_last=True" if self.rounds or view.base else "Use fewer ranks"
            raise UsageError(
                f"{left} whole batches do not divide among {view.world_size} ranks. {first_remedy}, "
                "or a batch_size so that their rows can be divided."
            )
        tail_rows = sum(last_lengths[-self.tail :]) if last_lengths and self.tail else self.tail
        if self._joins_tail and 0 < tail_rows < view.world_size:
            if not self.rounds:
                raise UsageError(
                    f"Only {tail_rows} rows {'remain' if view.base else 'exist'} for {view.world_size} ranks, and each "
                    "needs at least one. Use fewer ranks" + (", or resume at the next epoch." if view.base else ".")
                )
            self.rounds, self.tail = self.rounds - 1, self.tail + self.round
        self.steps = self.rounds + bool(self.tail)
        if left and not self.steps and not view.base:
            units, remedy = ("rows", "a smaller batch_size") if self._has_rows else ("batches", "fewer ranks")
            raise UsageError(
                f"drop_last leaves no batch: an epoch has {left} {units}, and a step takes {self.round}. "
                f"Use {remedy}, or keep the last batch."
            )

    def round_start(self, step: int) -> int:
        return self.view.base + step * self.round

    def least_total(self, step: int) -> int:
        """The positions from which on that step is a whole round, however many more the epoch has."""
        return self.round_start(step + 1) + (self.view.world_size if self._joins_tail else 0)

    def span(self, epoch: int, step: int, count: int) -> Span:
        """Up to `count` steps of equal size, from `step` on."""
        rank, start = self.view.rank, self.round_start(step)
        if step < self.rounds:
            return Span(epoch, start + rank * self.unit, self.unit, self.round, min(count, self.rounds - step))
        if not self._has_rows:
            return Span(epoch, start, self.tail, piece=(rank, self.view.world_size))
        rows = even_part(self.tail, rank, self.view.world_size)
        return Span(epoch, start + rows.start, rows.stop - rows.start)


def even_part(rows: int, place: int, parts: int) -> slice:
    each, extra = divmod(rows, parts)
    start = place * each + min(place, extra)
    return slice(start, start + each + (place < extra))


def piece_of(lengths: Sequence[int], rank: int, world_size: int) -> tuple[int, slice]:
    """Which of an epoch's last batches a rank gets, and which of its rows. `lengths` are the rows of each.

    No piece spans two batches, since they may differ in shape.
    """
    if sum(lengths) < world_size:
        raise UsageError(
            f"The epoch ends with {len(lengths)} of the {world_size} batches that a step takes, and their "
            f"{sum(lengths)} rows are too few to give each rank one. Set drop_last=True to leave them out."
        )
    pieces = [min(length, 1) for length in lengths]
    for _ in range(world_size - sum(pieces)):
        sizes = [length / max(count, 1) for length, count in zip(lengths, pieces, strict=True)]
        pieces[sizes.index(max(sizes))] += 1
    batch, place = [(batch, place) for batch, count in enumerate(pieces) for place in range(count)][rank]
    return batch, even_part(lengths[batch], place, pieces[batch])
