"""The Feed, which is all that a training script sees of a server."""

import json
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from shmfeed import protocol, runtime
from shmfeed.client import ranks, state
from shmfeed.client.connection import Connection
from shmfeed.client.cursor import END, Cursor, Position, Record, log
from shmfeed.errors import DataError, ServerError, UnknownLengthError, UsageError, import_extra
from shmfeed.protocol import Stats, View


@dataclass
class Pass:
    start: Position
    #: Whether it starts where the one before did, which was a peek.
    again: bool = False
    taken: int = 0
    complete: bool = False


class Feed:
    """Batches from a server. Each is the receiver's own: it is writable, and never changes while it is held."""

    def __init__(self, connection: Connection, view: View, close: Callable[[], None]) -> None:
        self._connection, self._view, self.info = connection, view, connection.info
        self._close = weakref.finalize(self, close)
        self._record, self._lock = Record(), threading.Lock()
        self._parked: Cursor | None = None
        self._steps: dict[int, int] = {}
        #: The first batch of the latest pass over an object with hooks, by its epoch.
        self._witnesses: dict[int, state.Witness] = {}
        #: After the last batch handed out.
        self.position = Position(0)
        self._pass: Pass | None = None
        #: Where the next `fit` goes on from, if later than its `initial_epoch`.
        self.trained = Position(0)
        #: Its steps from the start of epoch 0, where epochs of unknown length were joined.
        self.trained_steps = 0
        #: Whether that was loaded, and not reached by training. And the `fit` that is under way, if any.
        self.loaded = False
        self.fitting: Any = None
        if self.info.hooked and view.world_size > 1 and not connection.shared:
            raise UsageError(
                "An object with epoch hooks may have shuffled itself differently in each rank. Run it once, with "
                "`shmfeed serve`, and use shmfeed.connect in each rank."
            )
        if view.world_size > 1 and not self.info.known_length:
            raise UsageError(
                "Several ranks need equal steps, but this generator's length is unknown. "
                "Give shmfeed.generator(fn, steps=N), with N a multiple of the world size."
            )
        if view.world_size > 1 or not self.info.counts:
            self.count()

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        # Keras shows this when it is given the feed itself.
        return "<shmfeed.Feed: iterate over it, or pass on its keras(), tf_dataset() or torch()>"

    def __reduce__(self) -> Any:
        raise UsageError("A feed cannot be pickled. Call shmfeed.connect in the process that needs one.")

    def close(self) -> None:
        """Let go of the server. Batches that are still held stay as they are."""
        self._parked = None
        self._close()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        if not self.info.known_length:
            raise UnknownLengthError("A generator's length is unknown. Give shmfeed.generator(fn, steps=N) for one.")
        return self.count()

    def count(self, base: int = 0) -> int:
        """The steps of an epoch from position `base`. Where that is unknown, those of epoch 0, by a pass over it."""
        if base not in self._steps:
            if self.info.counts and not self._steps:
                log.warning("shmfeed: counting the steps of an epoch, in one pass over the source.")
            view = View(self._view.rank, self._view.world_size, base)
            self._steps[base] = self._connection.ask(lambda number: protocol.Measure(number, view))
        return self._steps[base]

    # ---- Passes

    def _cursor(self, at: Position, repeat: bool) -> Cursor:
        self._connection.check()
        with self._lock:
            cursor, self._parked = self._parked, None
        if cursor and cursor.repeat == repeat and cursor.seek(at):
            return cursor
        if cursor:
            cursor.close()
        return Cursor(self._connection, self._record, self._view, at, repeat)

    def read(
        self, at: Position, *, repeat: bool = False, plain: bool = False, track: bool = False
    ) -> Generator[Any, None, Position]:
        """The batches from `at` to the end of its epoch, for the adapters. Returns the position at that end.

        With `repeat`, the same epoch is read ahead again, and not the next. Only a `plain` loop may pass over
        a batch that failed whole. With `track`, the feed's own position follows.
        """
        cursor: Cursor | None = self._cursor(at, repeat)
        assert cursor is not None
        end = at
        try:
            while (batch := cursor.next()) is not END:
                end = Position(cursor.epoch, cursor.step, cursor.base)
                if batch is None and not (plain and self._view.world_size == 1):
                    raise DataError(
                        f"Every sample of step {cursor.step - 1} in epoch {cursor.epoch} failed, and only a plain "
                        "loop on one rank may pass over a step. Fix the data, or use larger batches. "
                        f"{self._record.last_report}"
                    )
                if self.info.hooked and batch is not None and cursor.step == at.step + 1:
                    self._note_witness(at, batch)
                if self.info.counts and self.info.known_length and self._steps and cursor.step == self.count(at.base):
                    # The end comes in a notice of its own, which a loop that stops here would never take.
                    cursor.at_end()
                if track:
                    self.position = cursor.position
                if batch is not None:
                    yield batch
                    del batch
            if track:
                self.position = cursor.position
        except GeneratorExit:
            raise
        except BaseException:
            cursor.close()
            cursor = None
            raise
        finally:
            # Its read-ahead serves the next pass, if that starts where this one stopped.
            if cursor and cursor.close.alive and not self._connection.closed:
                self._parked = cursor
        return end

    def __iter__(self) -> Iterator[Any]:
        """One epoch. The next pass is the next epoch, whether or not this one is finished."""
        return self.passes(plain=True)

    def passes(self, *, plain: bool) -> Iterator[Any]:
        if self.is_resuming:
            self.position = self._past_end(self.position)
        with self._lock:
            this = self._pass = self._next_pass()
            self.position = this.start
        with closing(self.read(this.start, plain=plain, track=True)) as batches:
            for batch in batches:
                this.taken += 1
                this.complete = self.position.epoch > this.start.epoch and this.taken > 1
                yield batch
                del batch
        this.complete = True

    @property
    def is_resuming(self) -> bool:
        """Whether the next pass starts in mid-epoch."""
        return self._pass is None and self.position != Position(self.position.epoch)

    def _next_pass(self) -> Pass:
        """Where a pass starts follows from how far the one before it got."""
        before, several = self._pass, self._view.world_size > 1
        if before is None:
            return Pass(self.position)
        if not before.complete and several and before.again:
            raise UsageError(
                "Two passes in a row were left unfinished, so ranks could fall out of step, or never get "
                "past this epoch. Choose the epoch yourself: for batch in feed.epoch(e)."
            )
        if not before.complete and (several or (before.taken <= 1 and not before.again)):
            return Pass(before.start, again=True)
        return Pass(Position(before.start.epoch + 1))

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """Epoch `epoch` from this rank's step `start`. It leaves the feed's own position alone."""
        try:
            at = Position(operator.index(epoch), operator.index(start))
        except TypeError:
            at = Position(-1)
        if not 0 <= min(at) <= max(at) < 1 << 36:
            raise UsageError(f"epoch and start must be whole numbers from 0 up, but are {epoch!r} and {start!r}.")
        if at.step and not self.info.counts and at.step > len(self):
            raise UsageError(f"start={start} is past the end: an epoch has {len(self)} steps.")
        return self.read(at, plain=True)

    # ---- Saved positions

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as small JSON data."""
        return self.save(self.position)

    def save(self, at: Position) -> dict[str, Any]:
        position, witness = self._rows_before(at), None
        if self.info.hooked and position:
            try:
                witness = state.Witness(position, self._digest_at(at.epoch, position))
            except (ServerError, UsageError):
                # The server is gone, which is when a position is needed most.
                if (witness := self._witnesses.get(at.epoch)) is None:
                    raise
        saved = state.State(state.VERSION, at.epoch, position, self.info.identity, witness)
        return json.loads(msgspec.json.encode(saved))  # type: ignore[no-any-return]

    def _rows_before(self, at: Position) -> int:
        return at.base + at.step * self.info.unit * self._view.world_size

    def _note_witness(self, at: Position, batch: Any) -> None:
        # The last step's batches depend on the world size.
        if self._view.world_size == 1 or at.step + 1 < self.count(at.base):
            position = self._rows_before(at) + self._view.rank * self.info.unit
            self._witnesses = {at.epoch: state.Witness(position, state.digest(batch))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Make the next pass, or the next `fit`, go on from a saved position. The world size may differ."""
        loaded = state.load(saved, self.info.identity)
        if loaded.witness and loaded.witness.digest != self._digest_at(loaded.epoch, loaded.witness.position):
            raise UsageError(
                "The source's next item is not the one that followed when this position was saved: it has "
                "reordered itself. Seed it before it is made (`shmfeed serve` does), or start at a new epoch."
            )
        steps, off_step = divmod(loaded.position, self.info.unit * self._view.world_size)
        at = Position(loaded.epoch, steps)
        # A short tail has joined the round before, so the last step may start earlier than `steps` says.
        if off_step or (self._view.world_size > 1 and steps >= self.count()):
            at = Position(loaded.epoch, 0, loaded.position)
        if at.base and self._view.world_size > 1:
            self.count(at.base)
        self.go_to(self._past_end(at), loaded=True)
        self.trained_steps = 0

    def _past_end(self, at: Position) -> Position:
        """The next epoch, where `at` is after the last batch of one whose end is learnt only by reaching it."""
        if not self.info.counts or at == Position(at.epoch):
            return at
        cursor = self._cursor(at, False)
        at, self._parked = Position(at.epoch + 1) if cursor.at_end() else at, cursor
        return at

    def go_to(self, at: Position, *, loaded: bool) -> None:
        self.position, self.trained, self.loaded = at, at, loaded
        self._pass = None

    def _digest_at(self, epoch: int, position: int) -> str:
        cursor = Cursor(self._connection, self._record, View(), Position(epoch, 0, position), True)
        try:
            batch = cursor.next()
        finally:
            cursor.close()
        return state.digest(() if batch is None or batch is END else batch)

    def stats(self) -> Stats:
        """The server's processes, counts and memory, and where its time went."""
        return self._connection.ask(protocol.AskStats)  # type: ignore[no-any-return]

    # ---- Adapters

    def keras(self) -> Any:
        """A `keras.utils.PyDataset` for `fit`, `evaluate` and `predict`, on any backend."""
        import_extra("keras", "tensorflow", "feed.keras()")
        return import_module("shmfeed.client.keras_adapter").FeedDataset(self)

    def keras_callback(self, checkpoint: "str | os.PathLike[str]") -> Any:
        """A callback that saves, to that file, the position of the last batch trained on, and restores it."""
        import_extra("keras", "tensorflow", "feed.keras_callback()")
        return import_module("shmfeed.client.keras_position").SavePosition(self, checkpoint)

    def tf_dataset(self, element_spec: Any = None) -> Any:
        """A `tf.data.Dataset` with a new epoch on each pass. Its spec is that of the first batches, unless given."""
        import_extra("tensorflow", "tensorflow", "feed.tf_dataset()")
        return import_module("shmfeed.client.tf_adapter").dataset(self, element_spec)

    def torch(self, device: Any = None) -> Any:
        """Batches of tensors, for wherever a DataLoader goes. With a `device`, they are copied there one step ahead."""
        import_extra("torch", "torch", "feed.torch()")
        return import_module("shmfeed.client.torch_adapter").FeedLoader(self, device)


def dial(name: str, wait: float, *, observer: bool = False) -> Connection:
    """A connection to the named server, once it is ready."""
    runtime.check_name(name)
    if not isinstance(wait, int | float) or not wait >= 0:
        raise UsageError(f"wait is a number of seconds, but is {wait!r}.")
    folder, deadline = runtime.Folder(), time.monotonic() + wait
    try:
        while (sock := folder.dial(name)) is None:
            if time.monotonic() >= deadline:
                raise ServerError(
                    f"No server is named {name!r} in {folder.path}. "
                    f"Running there: {', '.join(folder.servers()) or 'none'}. "
                    + f"Start it with: shmfeed serve module:pipeline --name {name} --detach"
                    * (not observer)
                )
            time.sleep(0.05)
    except BaseException:
        folder.close()
        raise
    connection = Connection(sock, folder, f"The server {name!r}")
    try:
        connection.greet(observer=observer, timeout=min(max(deadline - time.monotonic(), 2), 1e9))
    except BaseException:
        connection.close()
        raise
    return connection


def connect(name: str, *, rank: int | str | None = None, world_size: int | None = None, wait: float = 60) -> Feed:
    """A feed from the named server, for which it waits up to `wait` seconds.

    `rank="auto"` reads the rank and the world size from torchrun, Slurm, MPI or TF_CONFIG.
    """
    view, connection = ranks.resolve(rank, world_size), dial(name, wait)
    close = partial(connection.close, keep_leases=True)
    try:
        return Feed(connection, view, close)
    except BaseException:
        close()
        raise
