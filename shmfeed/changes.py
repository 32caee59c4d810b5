"""Notices what the caller changes in its objects after `start`, while the workers have a copy of them."""

import weakref

from shmfeed.batching import snapshots
from shmfeed.batching.user_code import UserCode
from shmfeed.errors import UsageError

_watched: "weakref.WeakSet[Changes]" = weakref.WeakSet()


class Changes:
    def __init__(self, code: UserCode, volatile: list[str]) -> None:
        """`volatile` are the parts that change whenever the objects are read, which the caller may do too."""
        self._code, self._volatile = code, set(volatile)
        self._state = self._state_now()
        #: Whether another feed was started from these objects in another state.
        self._is_shared = False
        _watched.add(self)

    def _state_now(self) -> snapshots.Snapshot:
        return snapshots.take(self._code.roots, snapshots.THOROUGH, self._volatile)

    @staticmethod
    def note_new_feed(code: UserCode) -> None:
        for other in list(_watched):
            if {*map(id, code.roots.values())} & {*map(id, other._code.roots.values())}:
                other._is_shared |= bool(snapshots.changes(other._state, other._state_now()))

    def before(self, epoch: int) -> str | None:
        """A part that the workers have in an older state, now that a pass over that epoch begins."""
        state = self._state_now()
        changed = [path for path in snapshots.changes(self._state, state) if not self._is_epoch(path, state, epoch)]
        if not changed:
            self._state, self._is_shared = state, False
            return None
        if self._is_shared:
            raise UsageError(
                f"{changed[0]} was changed for another feed, so it is unclear which value this one should use. Give "
                "each feed an object of its own, as with copy.copy(obj), or change it back."
            )
        return changed[0]

    def close(self) -> None:
        _watched.discard(self)

    def _is_epoch(self, path: str, state: snapshots.Snapshot, epoch: int) -> bool:
        """Whether the caller has only called `set_epoch` as we do."""
        owners = (name for name, owner in self._code.told.items() if hasattr(owner, "set_epoch"))
        if "epoch" not in path.lower() or not path.startswith(tuple(owners)) or path not in state:
            return False
        value = state[path].content
        if isinstance(value, int) and value != epoch:
            raise UsageError(
                f"{path} was set to {value}, but this pass is epoch {epoch}, and shmfeed calls set_epoch({epoch}) "
                f"itself. Leave your call out, or choose the epoch with feed.epoch({value})."
            )
        return value == epoch
