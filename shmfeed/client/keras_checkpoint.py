"""The file of the Keras callback. Users store these, so every version that was ever released must go on loading."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec

from shmfeed.client.state import check_version
from shmfeed.errors import UsageError

VERSION = 2
# The file is written at every step, so it is kept to some tens of kilobytes.
MAX_ANCHORS = 64
MAX_SAVES = 128


class Anchor(msgspec.Struct):
    """The start of an epoch of `fit`."""

    #: Keras's number for the epoch.
    epoch: int
    #: The compiled optimizer's count of steps then.
    iterations: int
    state: dict[str, Any]
    #: How far that count was seen to rise by one with each batch. Format 1 has neither this nor the world size.
    counted_steps: int | None = None
    #: Whether it then did otherwise.
    miscounts: bool = False
    world_size: int | None = None
    #: The steps that the epoch was to have.
    length: int | None = None


class Save(msgspec.Struct):
    """A moment at which the weights were saved."""

    #: The digests of the weights, which may be those of a model within the model, and of the optimizers.
    weights: str
    optimizers: str
    #: Keras's number for the epoch that is to go on.
    epoch: int
    state: dict[str, Any]
    #: The steps that were left of that epoch, if it had begun.
    steps_left: int | None = None
    #: One more than that of the save before. It orders the saves of processes that share the file.
    number: int = 0


class Checkpoint(msgspec.Struct):
    version: int
    anchors: list[Anchor]
    #: The batches trained since the last anchor.
    steps: int
    saves: list[Save] = msgspec.field(default_factory=list)

    def add_anchor(self, anchor: Anchor) -> None:
        """It replaces those of a run that had got further."""
        earlier = [other for other in self.anchors if other.iterations < anchor.iterations]
        self.anchors, self.steps = [*earlier[-MAX_ANCHORS:], anchor], 0

    def note_steps(self, steps: int, iterations: int) -> None:
        anchor, self.steps = self.anchors[-1], steps
        anchor.miscounts = anchor.miscounts or iterations != anchor.iterations + steps
        if not anchor.miscounts:
            anchor.counted_steps = steps

    def add_save(self, save: Save) -> None:
        save.number = self.saves[-1].number + 1 if self.saves else 0
        self.saves = [*self.saves[1 - MAX_SAVES :], save]

    def merge_saves(self, theirs: list[Save]) -> None:
        """Keep each save once, however many processes noted it."""
        saves = sorted([*theirs, *self.saves], key=lambda save: save.number)
        latest = {(save.weights, save.optimizers, save.state["epoch"], save.state["position"]): save for save in saves}
        self.saves = sorted(latest.values(), key=lambda save: save.number)[-MAX_SAVES:]


class CheckpointFile:
    def __init__(self, path: "str | os.PathLike[str]") -> None:
        self.path = Path(path)
        if self.path.is_dir():
            self.path /= "shmfeed_position.json"
        # Ranks may share the file, and must not write into each other's copy.
        self._partial = self.path.with_name(f".{self.path.name}.{uuid4().hex[:8]}.partial")

    def read(self) -> Checkpoint:
        if not self.path.exists():
            return Checkpoint(VERSION, [], 0)
        try:
            saved = msgspec.json.decode(self.path.read_bytes())
            check_version(saved, VERSION, str(self.path))
            return msgspec.structs.replace(msgspec.convert(saved, Checkpoint), version=VERSION)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(
                f"{self.path} is not a saved position ({error}). Delete it, or name another file."
            ) from None

    def write(self, checkpoint: Checkpoint, *, durable: bool, shared: bool) -> None:
        """Where other processes may write to the file too, `checkpoint` first gains the saves that they have noted."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._locked() if shared else nullcontext():
                if shared:
                    checkpoint.merge_saves(self.read().saves)
                self._replace(checkpoint, durable)
        except OSError as error:
            raise UsageError(
                f"Cannot save the position to {self.path}: {error}. Free space, or name another file."
            ) from None

    def _replace(self, checkpoint: Checkpoint, durable: bool) -> None:
        with self._partial.open("wb") as file:
            file.write(msgspec.json.encode(checkpoint))
            file.flush()
            if durable:
                os.fsync(file.fileno())
        self._partial.replace(self.path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self.path.with_name(f".{self.path.name}.lock").open("ab") as lock:
            # Some cluster file systems have no locks. A save that is lost there returns with its process's next write.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
