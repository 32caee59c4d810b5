"""The Feed, which is all that a training script sees of a server."""

import operator
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from shmfeed import runtime
from shmfeed.client import keras_frames, ranks
from shmfeed.client.connection import Connection
from shmfeed.client.core import FeedCore, Originals
from shmfeed.client.lightning_passes import LightningPasses
from shmfeed.client.loader import Loader
from shmfeed.client.position import STEP_LIMIT, Position
from shmfeed.client.share import Steps
from shmfeed.client.supplier import Supplier
from shmfeed.errors import ServerError, UsageError, import_extra
from shmfeed.protocol import Stats, View
from shmfeed.values.parts import own_style
from shmfeed.values.sealed import opening


class Feed(Loader):
    """Batches from a server. Each is the receiver's own: it is writable, and never changes while it is held."""

    def __init__(
        self,
        supplier: Supplier,
        view: View,
        close: Callable[[], None],
        rank: int | str | None = 0,
        originals: Originals | None = None,
    ) -> None:
        """`view` is the share to start with, and `rank` the argument from which it was resolved."""
        core, self.info = FeedCore(supplier, view, close, rank, originals or Originals()), supplier.info
        super().__init__(core, LightningPasses(core))

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        # Keras shows this when it is given the feed itself.
        return "<shmfeed.Feed: iterate over it, or pass on its keras(), tf_dataset() or torch()>"

    def close(self) -> None:
        """Let go of the server. Batches that are still held stay as they are."""
        self._core.close()

    def __iter__(self) -> Iterator[Any]:
        """One epoch. The next pass is the next epoch, whether or not this one is finished."""
        return self._next_pass(self._opened)

    def _opened(self, steps: Steps) -> Iterator[tuple[Any, Position]]:
        return opening(steps, own_style(keeps_types=self.info.keeps_types))

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """Epoch `epoch` from this rank's step `start`. It leaves the feed's own position alone."""
        try:
            at = Position(operator.index(epoch), operator.index(start))
        except TypeError:
            at = Position(-1)
        if not 0 <= min(at) <= max(at) < STEP_LIMIT:
            raise UsageError(f"epoch and start must be whole numbers from 0 up, but are {epoch!r} and {start!r}.")
        self._core.follow_group()
        share = self._core.share
        if at.step and share.is_end(at) and share.is_end(at.later(-1)):
            length = share.count() if share.is_counted else "fewer"
            raise UsageError(f"start={start} is past the end: epoch {epoch} has {length} steps.")
        return self._read_in_group(at)

    def _read_in_group(self, at: Position) -> Iterator[Any]:
        self._core.follow_group()
        yield from map(operator.itemgetter(0), self._opened(self._core.read(at, python_loop=True)))

    def count(self) -> int:
        """The steps of an epoch. Where that is unknown, those of epoch 0, by a pass over it."""
        return self._core.share.count()

    def stats(self) -> Stats:
        """The server's processes, counts and memory, and where its time went."""
        return self._core.supplier.stats()

    # ---- Adapters. Each imports its framework, and so is itself imported on first use.

    def keras(self) -> Any:
        """A `keras.utils.PyDataset` for `fit`, `evaluate` and `predict`, on any backend."""
        keras_frames.require_keras("feed.keras()")
        from shmfeed.client.keras_adapter import FeedDataset

        return FeedDataset(self._core)

    def keras_callback(self, checkpoint: "str | os.PathLike[str]") -> Any:
        """A callback that saves, to that file, the position of the last batch trained on, and restores it."""
        keras_frames.require_keras("feed.keras_callback()")
        from shmfeed.client.keras_position import SavePosition

        return SavePosition(self._core, checkpoint)

    def tf_dataset(self, element_spec: Any = None) -> Any:
        """A `tf.data.Dataset` with a new epoch on each pass. Its spec is that of the first batches, unless given."""
        import_extra("tensorflow", "tensorflow", "feed.tf_dataset()")
        from shmfeed.client.tf_adapter import dataset

        return dataset(self._core, element_spec)

    def torch(self, device: Any = None) -> Any:
        """Batches of tensors, for wherever a DataLoader goes. With a `device`, they are copied there one step ahead."""
        import_extra("torch", "torch", "feed.torch()")
        from shmfeed.client.torch_adapter import FeedLoader

        return FeedLoader(self._core, self._lightning, device)


def dial(name: str, wait: float, *, observer: bool = False) -> Connection:
    """A connection to the named server, once it is ready."""
    runtime.check_name(name)
    if not isinstance(wait, int | float) or not wait >= 0:
        raise UsageError(f"wait is a number of seconds, but is {wait!r}.")
    folder, deadline = runtime.Folder(), time.monotonic() + wait
    try:
        while (sock := folder.dial(name)) is None:
            if time.monotonic() >= deadline:
                running = ", ".join(folder.servers()) or "none"
                remedy = "" if observer else f"Start it with: shmfeed serve module:pipeline --name {name} --detach"
                raise ServerError(f"No server is named {name!r} in {folder.path}. Running there: {running}. {remedy}")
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
