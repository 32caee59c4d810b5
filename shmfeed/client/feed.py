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
from importlib import import_module
from typing import Any

import msgspec

from shmfeed import runtime
from shmfeed.client import lightning_frames, ranks, state
from shmfeed.client.connection import Connection
from shmfeed.client.cursor import END, Cursor, Position, Record
from shmfeed.client.lightning_passes import LightningPasses
from shmfeed.client.steps import STEP_LIMIT, Steps
from shmfeed.client.supplier import Supplier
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

    def __init__(self, connection: Supplier, view: View, close: Callable[[], None], rank: int | str | None = 0) -> None:
        """`view` is the share to start with, and `rank` the argument from which it was resolved."""
        self._connection, self.info = connection, connection.info
        self._close = weakref.finalize(self, close)
        self._record, self._lock = Record(), threading.Lock()
        self._claim = ranks.Claim(rank, view)
        #: Of the share in which this feed's positions are counted.
        self.steps = Steps(connection, self._record, view)
        self._shares = {view: self.steps}
        self._lightning = LightningPasses()
        #: After the last batch handed out.
        self.position = Position(0)
        self._pass: Pass | None = None
        #: Where the next `fit` goes on from, if later than its `initial_epoch`.
        self.trained = Position(0)
        #: Its steps from the start of epoch 0, where epochs of unknown length were joined.
        self.trained_steps = 0
        #: The steps that were left there of an epoch of `fit`, where a saved position says so.
        self.steps_left: int | None = None
        #: Whether that was loaded, and not reached by training. And the `fit` that is under way, if any.
        self.loaded = False
        self.fitting: Any = None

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
        for steps in self._shares.values():
            steps.park(None)
        self._close()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        if not self.info.known_length:
            raise UnknownLengthError("A generator's length is unknown. Give shmfeed.generator(fn, steps=N) for one.")
        return self.share(for_trainer=True).count()

    def count(self, base: int = 0) -> int:
        """The steps of an epoch from position `base`. Where that is unknown, those of epoch 0, by a pass over it."""
        return self.steps.count(base)

    # ---- Ranks

    @property
    def view(self) -> View:
        return self.steps.view

    def share(self, *, for_trainer: bool) -> Steps:
        """The steps of whoever is reading now."""
        view = self._claim.share(for_trainer=for_trainer, may_be_whole=self._lightning.has_divided)
        if view not in self._shares:
            self._shares[view] = Steps(self._connection, self._record, view)
        return self._shares[view]

    def follow_group(self, *, for_trainer: bool = False) -> None:
        """Take the share that this process has by now. Every position keeps its meaning in rows."""
        before, steps = self.steps, self.share(for_trainer=for_trainer)
        if steps is before:
            return
        at = self.position
        if self._pass:
            # No rank has trained on a pass that was left unfinished outside the group.
            at = Position(self._pass.start.epoch + 1) if self._pass.complete else self._pass.start
        self.position, self.trained = steps.taken_over(at, before), steps.taken_over(self.trained, before)
        self.steps, self._pass = steps, None
        before.park(None)

    # ---- Passes

    def read(
        self, at: Position, *, repeat: bool = False, plain: bool = False, track: Any = None, share: Steps | None = None
    ) -> Generator[Any, None, Position]:
        """The batches from `at` to the end of its epoch, for the adapters. Returns the position at that end.

        With `repeat`, the same epoch is read ahead again, and not the next. Only a `plain` loop may pass over
        a batch that failed whole. The `position` of `track` follows. Without a `share`, the feed's own is read.
        """
        steps = share or self.steps
        if self._connection.begin_pass(at.epoch):
            for each in self._shares.values():
                each.park(None)
        cursor: Cursor | None = steps.cursor(at, repeat)
        assert cursor is not None
        end, ask_again = at, plain and share is None
        try:
            while (batch := cursor.next()) is not END:
                end = Position(cursor.epoch, cursor.step, cursor.base)
                if batch is None and not (plain and steps.view.world_size == 1):
                    raise DataError(
                        f"Every sample of step {cursor.step - 1} in epoch {cursor.epoch} failed, and only a plain "
                        "loop on one rank may pass over a step. Fix the data, or use larger batches. "
                        f"{self._record.last_report}"
                    )
                if self.info.hooked and batch is not None and cursor.step == at.step + 1:
                    steps.note_witness(at, batch)
                if self.info.counts and steps.is_counted and cursor.step == steps.count(at.base):
                    # The end comes in a notice of its own, which a loop that stops here would never take.
                    cursor.at_end()
                if track is not None:
                    track.position = cursor.position
                if batch is not None:
                    yield batch
                    del batch
                # A look at the first batch is what comes before a group is made.
                if ask_again:
                    ask_again = False
                    self.follow_group()
                if steps is not self.steps and share is None:
                    raise UsageError(
                        "This pass began before the process joined its group, so it has other ranks' rows too. "
                        "Start a new pass once the group exists."
                    )
            if track is not None:
                track.position = cursor.position
        except GeneratorExit:
            raise
        except BaseException:
            cursor.close()
            cursor = None
            raise
        finally:
            if cursor and cursor.close.alive and not self._connection.closed:
                steps.park(cursor)
        return end

    def __iter__(self) -> Iterator[Any]:
        """One epoch. The next pass is the next epoch, whether or not this one is finished."""
        return self.passes(plain=True)

    def passes(self, *, plain: bool, through: Callable[[Iterator[Any]], Iterator[Any]] = iter) -> Iterator[Any]:
        """The next pass, of Lightning's or of the feed's own. `through` may convert its batches, and read ahead."""
        if trainer := lightning_frames.reading():
            return self._lightning.next_pass(self, trainer, through)
        return through(self._own_pass(plain))

    def _own_pass(self, plain: bool) -> Iterator[Any]:
        self.follow_group()
        if self.is_resuming:
            self.position = self.steps.past_end(self.position)
        with self._lock:
            this = self._pass = self._next_pass()
            self.position = this.start
        with closing(self.read(this.start, plain=plain, track=self)) as batches:
            for batch in batches:
                this.taken += 1
                this.complete = self.position.epoch > this.start.epoch and this.taken > 1
                yield batch
                del batch
        this.complete = True

    def note_handed_out(self, epoch: int, position: Position) -> None:
        """A trainer has had a batch of that epoch, so the feed's own next pass is the epoch after."""
        self.position, self._pass = position, Pass(Position(epoch), complete=True)

    @property
    def is_resuming(self) -> bool:
        """Whether the next pass starts in mid-epoch."""
        return self._pass is None and self.position != Position(self.position.epoch)

    def _next_pass(self) -> Pass:
        """Where a pass starts follows from how far the one before it got."""
        before, several = self._pass, self.view.world_size > 1
        if before is None:
            return Pass(self.position)
        if before.complete:
            return Pass(Position(before.start.epoch + 1))
        if several and before.again:
            raise UsageError(
                "Two passes in a row were left unfinished, so ranks could fall out of step, or never get "
                "past this epoch. Choose the epoch yourself: for batch in feed.epoch(e)."
            )
        if several or (before.taken <= 1 and not before.again):
            return Pass(before.start, again=True)
        return Pass(Position(before.start.epoch + 1))

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """Epoch `epoch` from this rank's step `start`. It leaves the feed's own position alone."""
        try:
            at = Position(operator.index(epoch), operator.index(start))
        except TypeError:
            at = Position(-1)
        if not 0 <= min(at) <= max(at) < STEP_LIMIT:
            raise UsageError(f"epoch and start must be whole numbers from 0 up, but are {epoch!r} and {start!r}.")
        self.follow_group()
        if at.step and self.steps.is_end(at) and self.steps.is_end(Position(at.epoch, at.step - 1)):
            length = self.count() if self.steps.is_counted else "fewer"
            raise UsageError(f"start={start} is past the end: epoch {epoch} has {length} steps.")
        return self._read_in_group(at)

    def _read_in_group(self, at: Position) -> Iterator[Any]:
        self.follow_group()
        yield from self.read(at, plain=True)

    # ---- Saved positions

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as small JSON data."""
        if trainer := lightning_frames.reading():
            return self._lightning.state(self, trainer)
        return self.save(self.position)

    def save(self, at: Position, share: Steps | None = None) -> dict[str, Any]:
        steps = share or self.steps
        position = steps.rows_before(at)
        witness = steps.witness(at.epoch, position) if self.info.hooked and position else None
        saved = state.State(state.VERSION, at.epoch, position, self.info.identity, witness)
        return json.loads(msgspec.json.encode(saved))  # type: ignore[no-any-return]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Make the next pass, or the next `fit`, go on from a saved position. The world size may differ."""
        loaded = state.load(saved, self.info.identity)
        self.follow_group(for_trainer=True)
        at = self.steps.after_rows(loaded.epoch, loaded.position)
        if loaded.witness and loaded.witness.digest != self.steps.digest_at(loaded.epoch, loaded.witness.position):
            raise UsageError(
                "The source's next item is not the one that followed when this position was saved: it has "
                "reordered itself. Seed it before it is made (`shmfeed serve` does), or start at a new epoch."
            )
        self.go_to(at, loaded=True)
        self.trained_steps = 0

    def go_to(self, at: Position, *, loaded: bool) -> None:
        self.position, self.trained, self.loaded = at, at, loaded
        self._pass = self.steps_left = None

    def stats(self) -> Stats:
        """The server's processes, counts and memory, and where its time went."""
        return self._connection.stats()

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

    `rank="auto"` takes the rank and the world size from the framework, or else from the launcher.
    """
    view, connection = ranks.resolve(rank, world_size), dial(name, wait)
    try:
        return Feed(connection, view, connection.close, rank)
    except BaseException:
        connection.close()
        raise
