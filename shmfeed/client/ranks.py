"""Which share of the data a feed takes, from what it was given, the launcher and the framework.

A feed is often made before its framework has formed a group, so the question is put again whenever it is used.
"""

import operator

from shmfeed.client import groups
from shmfeed.client.groups import Group
from shmfeed.client.launchers import launched
from shmfeed.errors import UsageError
from shmfeed.protocol import MAX_RANKS, View

EVERYTHING = View(0, 1)


def resolve(rank: int | str | None, world_size: int | None, *, may_divide_itself: bool = False) -> View:
    """The share that a feed starts with."""
    if rank is None and world_size is None:
        if (launch := launched()) and launch.world_size > 1:
            raise _rank_needed(launch.name, launch.world_size, may_divide_itself=may_divide_itself)
        return EVERYTHING
    if isinstance(rank, str) and rank == "auto":
        view = group.share if (group := groups.current()) else _by_launcher()
        if world_size not in (None, view.world_size):
            raise UsageError(
                f'rank="auto" found a world size of {view.world_size}, not {world_size}. Leave world_size out.'
            )
        return view
    return _checked(rank, world_size)


def _by_launcher() -> View:
    launch = launched()
    return _checked(launch.rank, launch.world_size) if launch else EVERYTHING


def _checked(rank: object, world_size: object) -> View:
    try:
        view = View(operator.index(rank), operator.index(world_size))  # type: ignore[arg-type]
    except TypeError:
        raise UsageError(
            f'Give rank and world_size as two numbers, or rank="auto", not {rank!r} and {world_size!r}.'
        ) from None
    if not 0 <= view.rank < view.world_size <= MAX_RANKS:
        raise UsageError(
            f"rank={rank} is out of range for world_size={world_size}. Ranks go from 0 to world_size - 1, "
            f"and world_size from 1 to {MAX_RANKS}."
        )
    return view


def _rank_needed(name: str, processes: int, *, may_divide_itself: bool) -> UsageError:
    if may_divide_itself:
        return UsageError(
            f"This is one of {processes} processes under {name}, and the feed has no rank. If the source takes this "
            "process's share by itself, as after shard(world_size, rank), pass rank=0, world_size=1: dividing it "
            'again would lose rows. If it is the same in every process, pass rank="auto" to divide it.'
        )
    return UsageError(
        f"This is one of {processes} processes under {name}, and each would train on the same data. "
        'Pass rank="auto" to divide it, or rank=0, world_size=1 to give each all of it.'
    )


class RankRequest:
    """What a feed was given. Its share follows from that, and from who is reading now."""

    def __init__(
        self, rank: int | str | None, first: View, *, may_divide_itself: bool = False, names_a_rank: bool = False
    ) -> None:
        self._rank, self._may_divide_itself, self._names_a_rank = rank, may_divide_itself, names_a_rank
        #: Whether it was given numbers.
        self.is_given = rank is not None and not isinstance(rank, str)
        self._outside_groups = _by_launcher() if isinstance(rank, str) else first
        self._is_divided = False
        self._unasked(first)

    def _unasked(self, view: View) -> View:
        """A share that may have been found, and not given."""
        if self._names_a_rank and not self.is_given and view.world_size > 1:
            raise UsageError(
                "The source's code names a rank, so it seems to take this process's share by itself, and "
                'rank="auto" would divide it again and lose rows. Pass rank=0, world_size=1. If it is the same in '
                f"every process, give the share as numbers: here rank={view.rank}, world_size={view.world_size}."
            )
        return view

    def note_divided(self) -> None:
        """A trainer has divided the feed. Like a DataLoader, one with no rank then stays whole for other readers."""
        self._is_divided = True

    def share(self, *, for_trainer: bool) -> View:
        """`for_trainer` holds for a trainer's own loop, and where only a length or a position is wanted."""
        if (self.is_given and self._outside_groups == EVERYTHING) or (group := groups.current()) is None:
            return self._outside_groups
        if self.is_given:
            return self._given(group)
        if self._rank is not None or (for_trainer and group.divides and not self._may_divide_itself):
            return self._unasked(group.share)
        if group.share.world_size > 1 and not self._is_divided:
            raise _rank_needed(group.name, group.process.world_size, may_divide_itself=self._may_divide_itself)
        return EVERYTHING

    def _given(self, group: Group) -> View:
        given = self._outside_groups
        if group.process.world_size == 1 or given == group.share:
            return given
        if given == group.process:
            return group.share
        # A bare group does not know which of its processes hold parts of one model.
        if given.world_size < group.process.world_size and not group.divides:
            return given
        raise UsageError(
            f"This feed was given rank={given.rank}, world_size={given.world_size}, but under {group.name} this "
            f"process takes share {group.share.rank} of {group.share.world_size}, so rows would be lost or repeated. "
            'Pass rank="auto".'
        )
