"""The file of the Keras callback. Users store these, so every version that was ever released must go on loading."""

import os
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec

from shmfeed.errors import UsageError

VERSION = 2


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


class Save(msgspec.Struct):
    """A moment at which the weights were saved."""

    #: The digests of the weights, and of the optimizers.
    weights: str
    optimizers: str
    #: Keras's number for the epoch that is to go on.
    epoch: int
    state: dict[str, Any]


class Checkpoint(msgspec.Struct):
    version: int
    anchors: list[Anchor]
    #: The batches trained since the last anchor.
    steps: int
    saves: list[Save] = msgspec.field(default_factory=list)


class _Versioned(msgspec.Struct):
    version: int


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
        text = self.path.read_bytes()
        try:
            version = msgspec.json.decode(text, type=_Versioned).version
            if version > VERSION:
                raise UsageError(f"{self.path} has format version {version}, from a later shmfeed. Upgrade shmfeed.")
            return msgspec.structs.replace(msgspec.json.decode(text, type=Checkpoint), version=VERSION)
        except msgspec.DecodeError as error:
            raise UsageError(
                f"{self.path} is not a saved position ({error}). Delete it, or name another file."
            ) from None

    def write(self, checkpoint: Checkpoint, *, durable: bool) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._partial.open("wb") as file:
                file.write(msgspec.json.encode(checkpoint))
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            self._partial.replace(self.path)
        except OSError as error:
            raise UsageError(
                f"Cannot save the position to {self.path}: {error}. Free space, or name another file."
            ) from None
