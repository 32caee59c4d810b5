"""Every call into user code goes through here: seeded, timed, marked in case it kills the worker, and caught."""

import resource
import traceback
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from shmfeed.errors import DataError, ShmfeedError, UserCodeError
from shmfeed.pipeline.seeding import Seeder
from shmfeed.pipeline.work import SPOT, Spot, Stage, derive
from shmfeed.storage.files import SourceChangedError

MAX_TRACEBACK = 8000


class Unlocated(Exception):
    """User code failed. The caller knows which sample it was working on."""

    def at(self, what: str, where: str) -> ShmfeedError:
        return UserCodeError(f"{what} failed on {where}: {self}")


class Guard:
    def __init__(self, seed: int, roots: Iterable[object]) -> None:
        self.seed, self.seeder = seed, Seeder(roots)
        #: Where the current spot is written. A worker points it at memory that the server can read.
        self.marker: Any = bytearray(SPOT.size)
        self.poison: dict[Spot, str] = {}
        self.disk_seconds = self.decode_seconds = self.user_seconds = 0.0

    def call(self, spot: Spot, epoch: int, position: int, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.poison and spot in self.poison:
            raise Unlocated(self.poison[spot])
        SPOT.pack_into(self.marker, 0, *spot)
        began = perf_counter()
        self.seeder.seed(derive(self.seed, spot[0], epoch, position, spot[1] if spot[0] == Stage.GENERATE else 0))
        try:
            return function(*arguments)
        except BaseException as error:
            lines = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
            summary = f"{type(error).__name__}: {error}"
            if isinstance(error, TypeError) and len(lines) == 1 and spot[0] in (Stage.MAP_SAMPLE, Stage.MAP_BATCH):
                summary, lines = f"{summary}. A tuple is unpacked, so give the map one argument for each field.", []
            raise Unlocated(f"{summary:.500}\n\n{''.join(lines)[-MAX_TRACEBACK:]}") from None
        finally:
            self.user_seconds += perf_counter() - began
            SPOT.pack_into(self.marker, 0, 0, 0, 0)

    def read(
        self, spot: Spot, decoded: bool, where: Callable[[], str], function: Callable[..., Any], *args: Any
    ) -> None:
        """Run a built-in reader, which may crash or hang on a damaged file too."""
        if self.poison and spot in self.poison:
            # SIGBUS is how a mapped file reports that its storage has failed.
            kind = SourceChangedError if "SIGBUS" in self.poison[spot] else DataError
            raise kind(f"Reading {where()} failed: {self.poison[spot]}")
        SPOT.pack_into(self.marker, 0, *spot)
        began, before = perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
        try:
            function(*args)
        finally:
            after, took = resource.getrusage(resource.RUSAGE_SELF), perf_counter() - began
            # Time off the processor is the disk's only if we slept, and were not merely pushed aside.
            if after.ru_nvcsw > before.ru_nvcsw:
                blocked = max(took - (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime), 0.0)
                self.disk_seconds += blocked
                took -= blocked
            self.decode_seconds += took * decoded
            SPOT.pack_into(self.marker, 0, 0, 0, 0)
