"""Notices what the caller changes in its objects after `start`, while the workers have a copy of them."""

import argparse
import re
import weakref
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace

from shmfeed.batching import objects, snapshots
from shmfeed.batching.snapshots import Snapshot
from shmfeed.batching.user_code import UserCode
from shmfeed.errors import UsageError
from shmfeed.protocol import Info

# Code that uses one of these may read an attribute which it does not name.
_READ_BY_OTHER_MEANS = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
# The same goes for a template such as "{0.size}".
_FORMAT_WITH_ATTRIBUTE = re.compile(r"\{\w*\.")
# These base classes read no attribute of the user's.
_PASSIVE_BASES = re.compile(
    r"torch\.utils\.data\.dataset\.Dataset|keras\..*\.PyDataset|abc\.ABC|typing\.Generic|builtins\.object"
    r"|.*lightning.*\.(LightningDataModule|DataHooks|HyperparametersMixin)"
)
# As a dataclass has them, these name every field.
_NOT_FOR_LOADING = {"__eq__", "__repr__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__", "__post_init__"}
_watched: "weakref.WeakSet[Changes]" = weakref.WeakSet()


class Changes:
    def __init__(self, code: UserCode, info: Info) -> None:
        self._code, self._info = code, info
        self._is_unused = partial(_is_unused, _names_in(code))
        self._snapshot = self._take()
        #: Whether another feed was started from these objects in another state.
        self._is_shared = False
        _watched.add(self)

    def _take(self) -> Snapshot:
        return snapshots.take(self._code.roots, snapshots.THOROUGH, self._is_unused)

    @staticmethod
    def note_new_feed(code: UserCode) -> None:
        ours = _holders(code) if _watched else set()
        for other in list(_watched):
            if ours & _holders(other._code) and snapshots.changes(other._snapshot, other._take()):
                other._is_shared = True

    def before(self, epoch: int, *, may_restart: bool) -> str | None:
        """A part that the workers have in an older state, now that a pass over that epoch begins."""
        now = self._take()
        changed = [path for path in snapshots.changes(self._snapshot, now) if not self._is_ours(path, now, epoch)]
        changed = [path for path in changed if not self._comes_from_reading(path, strictly=may_restart)]
        if not changed:
            self._snapshot, self._is_shared = now, False
            return None
        if self._is_shared:
            raise UsageError(
                f"{changed[0]} was changed for another feed, so it is unclear which value this one should use. Give "
                "each feed an object of its own, as with copy.deepcopy(obj), or change it back."
            )
        return changed[0]

    def close(self) -> None:
        _watched.discard(self)

    def _comes_from_reading(self, path: str, *, strictly: bool) -> bool:
        """Whether the caller may merely have looked at a sample, and so have filled a cache or opened a file.

        `strictly`, only a container may have grown. Labels that were loaded on first use might have been edited too.
        """
        before, volatile = self._snapshot.get(path), self._info.volatile
        if before is None:
            return any(path.startswith(part) and self._may_fill(part, strictly) for part in volatile)
        return path in volatile and self._may_fill(path, strictly)

    def _may_fill(self, path: str, strictly: bool) -> bool:
        before = self._snapshot.get(path)
        return not strictly or (before is not None and isinstance(before.content, snapshots.Length))

    def _is_ours(self, path: str, now: Snapshot, epoch: int) -> bool:
        """Whether the caller has only called `set_epoch`, as we do."""
        values = self._info.epoch_effects.get(path)
        if values is None:
            return False
        is_the_epoch = values == [str(number) for number in range(len(values))]
        expected = str(epoch) if is_the_epoch else values[epoch] if epoch < len(values) else None
        if expected is not None and (path not in now or str(now[path].content) != expected):
            raise UsageError(
                f"{path} is not what set_epoch({epoch}) makes it, which shmfeed calls for this pass. Leave your own "
                "call out, or choose the epoch with feed.epoch(e)."
            )
        return True


def _is_unused(names: set[str] | None, holder: object, step: str) -> bool:
    """Such as the best loss so far, which the trainer keeps in the same configuration as the loader's settings."""
    if names is None or not step.startswith(".") or step.startswith(".__") or step[1:] in names:
        return False
    kind = type(holder)
    others = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__ if not objects.is_users_class(base))
    is_read_by_users_alone = objects.is_users_class(kind) and all(map(_PASSIVE_BASES.fullmatch, others))
    return kind in (argparse.Namespace, SimpleNamespace, ModuleType) or is_read_by_users_alone


def _holders(code: UserCode) -> set[int]:
    """The objects in which a setting may lie."""
    found = objects.walk(code.roots, 1000)
    return {id(each) for each in found if not isinstance(each, type | ModuleType | tuple) and objects.parts(each)}


def _names_in(code: UserCode) -> set[str] | None:
    """Every name and text in the user's functions. None if they may read attributes that they do not name."""
    names: set[str] = set()
    # Each round follows the attributes that the last has found named, so a trainer that is only held is left out.
    while True:
        is_unused = partial(_is_unused, set(names))
        reachable = list(objects.walk(code.roots, entries=snapshots.THOROUGH.entries, is_unused=is_unused))
        functions = [each for each in reachable if isinstance(each, FunctionType)]
        own = [each.__code__ for each in functions if each.__name__ not in _NOT_FOR_LOADING]
        steps = [step for each in own if objects.is_users_file(each.co_filename) for step in objects.instructions(each)]
        found = {name for _, name in steps if isinstance(name, str)}
        is_dynamic = found & _READ_BY_OTHER_MEANS or any(map(_FORMAT_WITH_ATTRIBUTE.search, found))
        if is_dynamic or len(reachable) >= objects.MAX_OBJECTS or any(action == "IMPORT_NAME" for action, _ in steps):
            return None
        if found <= names:
            return names
        names |= found
