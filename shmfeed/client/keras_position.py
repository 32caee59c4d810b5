"""The callback that keeps the data's position beside Keras's checkpoints.

Weights are saved at moments that we do not choose, and a process may die between their file and ours. So the file
holds, besides the latest position, an anchor for each recent epoch: its first position, and the optimizer's step
count then. Restored weights carry their own step count, from which their exact position follows.
"""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import keras
import msgspec

from shmfeed.client import keras_frames
from shmfeed.client.cursor import Position
from shmfeed.client.feed import Feed
from shmfeed.client.keras_adapter import Reader
from shmfeed.errors import UsageError

VERSION = 1
MAX_ANCHORS = 64


class Anchor(msgspec.Struct):
    #: Keras's number for the epoch.
    epoch: int
    iterations: int
    state: dict[str, Any]


class Checkpoint(msgspec.Struct):
    version: int
    anchors: list[Anchor]
    #: The batches trained since the last anchor.
    steps: int


class SavePosition(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, feed: Feed, path: "str | os.PathLike[str]") -> None:
        super().__init__()
        self._feed, self._path = feed, Path(path)
        if self._path.is_dir():
            self._path /= "shmfeed_position.json"
        self._saved: Checkpoint | None = None
        self._anchored = self._with_backup = False

    def on_train_begin(self, logs: object = None) -> None:
        if call := keras_frames.calling():
            others = call.callbacks.callbacks
            self._with_backup = any(isinstance(other, keras.callbacks.BackupAndRestore) for other in others)
            # Last of all, once other callbacks have restored the weights.
            others.append(keras.callbacks.LambdaCallback(on_train_begin=lambda _: self._begin(call)))

    def _begin(self, call: keras_frames.Call) -> None:
        self._count_iterations()
        self._saved = self._restore(self.model._initial_epoch or call.initial_epoch, call.steps)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._count_iterations()
        self._epoch, self._anchored = epoch, False

    def _count_iterations(self) -> None:
        # `iterations` counts updates, which are fewer than batches where gradients accumulate.
        self._iterations = int(keras.ops.convert_to_numpy(self.model.optimizer._iterations))

    def _restore(self, epoch: int, steps_per_epoch: int | None) -> Checkpoint:
        fresh = Checkpoint(VERSION, [], 0)
        # A feed that has trained in this process, and was not interrupted, knows its place.
        if not self._path.exists() or (
            self._feed.trained.epoch + self._feed.trained.step and not self._feed.fitting and not self._with_backup
        ):
            return fresh
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=Checkpoint)
        except msgspec.DecodeError as error:
            raise UsageError(
                f"{self._path} is not a saved position ({error}). Delete it, or name another file."
            ) from None
        if saved.version > VERSION:
            raise UsageError(f"{self._path} has format version {saved.version}, from a later shmfeed. Upgrade shmfeed.")
        steps = saved.steps
        if self._with_backup or self._iterations:
            saved.anchors = [anchor for anchor in saved.anchors if anchor.iterations <= self._iterations]
            if self._with_backup:
                saved.anchors = [anchor for anchor in saved.anchors if anchor.epoch <= epoch]
            steps = self._iterations - saved.anchors[-1].iterations if saved.anchors else 0
        if not saved.anchors or (self._with_backup and not self._iterations):
            return fresh
        self._feed.load_state_dict(saved.anchors[-1].state)
        reader = Reader(self._feed, self._feed.trained, joined=True)
        if steps and not self._feed.info.known_length:
            with closing(reader):
                reader.get(steps)
        at = reader.locate(steps)
        # Keras repeats the epoch in which the weights were saved. If none of that is left, it goes on to the next.
        repeated = self._with_backup and saved.anchors[-1].epoch == epoch and self._feed.info.known_length
        if repeated and steps and at == Position(at.epoch) and steps_per_epoch in (None, len(self._feed)):
            self.model._initial_epoch = epoch + 1
        self._feed.go_to(at, loaded=True)
        return saved

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if not self._anchored:
            if self._feed.fitting is None:
                raise UsageError(
                    "keras_callback belongs to a feed that this fit does not train on. Pass its keras() to fit."
                )
            assert self._saved is not None
            self._anchored = True
            earlier = [anchor for anchor in self._saved.anchors if anchor.iterations < self._iterations]
            self._saved.anchors = [
                *earlier[-MAX_ANCHORS:],
                Anchor(self._epoch, self._iterations, self._feed.save(self._feed.fitting.position(0))),
            ]
            self._write(0, durable=True)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if not self._with_backup:
            self._write(min(batch + 1, self._feed.fitting.steps_in_epoch()), durable=False)

    def _write(self, steps: int, *, durable: bool) -> None:
        assert self._saved is not None
        self._saved.steps = steps
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(msgspec.json.encode(self._saved))
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(self._path)
        except OSError as error:
            raise UsageError(
                f"Cannot save the position to {self._path}: {error}. Free space, or name another file."
            ) from None
