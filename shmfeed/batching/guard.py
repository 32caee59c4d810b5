"""Every call into user code goes through here: seeded, timed, noted in case it kills the worker, and caught."""

import traceback
from collections.abc import Callable
from resource import RUSAGE_SELF, getrusage
from time import perf_counter
from typing import Any

from shmfeed.batching.progress import RECORD
from shmfeed.batching.seeding import Seeder
from shmfeed.errors import DataError, NeedsThreads, ShmfeedError, UserCodeError
from shmfeed.plan.keys import Stage, derive
from shmfeed.plan.tasks import Call
from shmfeed.storage.files import SourceChangedError

MAX_TRACEBACK = 8000


class Unlocated(Exception):
    """User code failed. The caller knows which sample it was working on."""

    def at(self, what: str, where: str) -> ShmfeedError:
        return UserCodeError(f"{what} failed on {where}: {self}")


class Guard:
    def __init__(self, seed: int, seeder: Seeder, salt: int = 0) -> None:
        self.seed, self.seeder, self._salt = seed, seeder, salt
        self._record: Any = bytearray(RECORD.size)
        self._calls = 0
        self.uncaught: tuple[type[BaseException], ...] = (NeedsThreads,)
        #: What the user's code last raised. It is kept only on request, since it holds their frames.
        self.last_error: BaseException | None = None
        self._keeps_errors = False
        self.begin_task([])

    def report_to(self, record: Any) -> None:
        """Note each call in that memory, which another process can read."""
        self._record = record

    def keep_errors(self) -> None:
        self._keeps_errors = True

    def forget_error(self) -> None:
        self.last_error = None

    def let_through(self, *kinds: type[BaseException]) -> None:
        self.uncaught += kinds

    def begin_task(self, fatal_calls: list[tuple[Call, str]]) -> None:
        self._fatal_calls = dict(fatal_calls)
        self.disk_seconds = self.decode_seconds = self.user_seconds = 0.0

    def call(self, call: Call, epoch: int, position: int | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """With no `position`, the random generators go on from where they are."""
        if self._fatal_calls and call in self._fatal_calls:
            raise Unlocated(self._fatal_calls[call])
        self._calls += 1
        RECORD.pack_into(self._record, 0, self._calls, *call)
        began, stage = perf_counter(), call[0]
        if position is not None:
            shard = call[1] if stage == Stage.GENERATE else 0 if stage == Stage.ORDER else self._salt
            self.seeder.seed(derive(self.seed, stage, epoch, position, shard))
        try:
            return function(*arguments)
        except self.uncaught:
            raise
        except BaseException as error:
            self.last_error = error if self._keeps_errors else None
            raise Unlocated(_describe(error, is_map=stage in (Stage.MAP_SAMPLE, Stage.MAP_BATCH))) from None
        finally:
            self.user_seconds += perf_counter() - began
            RECORD.pack_into(self._record, 0, self._calls, 0, 0, 0)

    def note_progress(self) -> None:
        """Within a call that loads many samples, each has the whole timeout."""
        self._calls += 1
        RECORD.pack_into(self._record, 0, self._calls, *RECORD.unpack_from(self._record)[1:])

    def read(self, call: Call, read: Callable[[], None], where: Callable[[], str], *, decodes: bool) -> None:
        """Run a built-in reader, which may crash or hang on a damaged file too."""
        if self._fatal_calls and call in self._fatal_calls:
            # SIGBUS is how a mapped file reports that its storage has failed.
            kind = SourceChangedError if "SIGBUS" in self._fatal_calls[call] else DataError
            raise kind(f"Reading {where()} failed: {self._fatal_calls[call]}")
        self._calls += 1
        RECORD.pack_into(self._record, 0, self._calls, *call)
        began, before = perf_counter(), getrusage(RUSAGE_SELF)
        try:
            read()
        finally:
            after, took = getrusage(RUSAGE_SELF), perf_counter() - began
            # Time off the processor is the disk's only if we slept, and were not merely pushed aside.
            if after.ru_nvcsw > before.ru_nvcsw:
                blocked = max(took - (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime), 0.0)
                self.disk_seconds += blocked
                took -= blocked
            if decodes:
                self.decode_seconds += took
            RECORD.pack_into(self._record, 0, self._calls, 0, 0, 0)


def _describe(error: BaseException, *, is_map: bool) -> str:
    lines = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    summary = f"{type(error).__name__}: {error}"
    if isinstance(error, TypeError) and len(lines) == 1 and is_map:
        summary, lines = f"{summary}. A tuple is unpacked, so give the map one argument for each field.", []
    if "Bad file descriptor" in summary:
        summary += (
            ". Workers cannot share a socket or pipe, nor write to a readable file, that was opened before them. "
            "Open it on first use, inside __getitem__ or the map."
        )
    return f"{summary:.500}\n\n{''.join(lines)[-MAX_TRACEBACK:]}"
