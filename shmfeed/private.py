"""`start`, and the private server behind it, which follows what the caller does to its objects."""

import threading
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from shmfeed import launch
from shmfeed.batching import snapshots
from shmfeed.batching.user_code import UserCode
from shmfeed.changes import Changes
from shmfeed.client import ranks
from shmfeed.client.core import Originals
from shmfeed.client.feed import Feed
from shmfeed.client.supplier import Delivery, Supplier
from shmfeed.comparing import require_same_first_batch
from shmfeed.errors import ForkError, ShmfeedError, UsageError, remedy_for_a_loader
from shmfeed.local import LocalSupplier, undo_hooks
from shmfeed.plan.recipe import Recipe, whole_number
from shmfeed.processes import shipping
from shmfeed.processes.control import Settings, loaded_frameworks
from shmfeed.processes.portable import is_portable
from shmfeed.protocol import Stats, View
from shmfeed.sources.generated import Generated

# Another thread may have held a lock at just the moment of a fork.
FORK_TRIES = 2


class PrivateServer:
    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        self._recipe, self._settings, self._code = recipe, settings, UserCode(recipe)
        self._lock, self._needs_threads, self._pass_has_begun = threading.RLock(), False, False
        #: That of the latest pass.
        self._epoch = 0
        Changes.note_new_feed(self._code)
        self._use(self._launch())
        self.shared = self.connection.shared

    def _use(self, server: launch.Launched) -> None:
        self._server, self.connection, self.info = server, server.connection, server.connection.info
        self._changes = Changes(self._code, self.info)

    def _launch(self) -> launch.Launched:
        recipe, settings = self._recipe, self._settings
        undo_hooks(self._code)
        if is_portable(recipe):
            return launch.Launched(replace(settings, pipeline=shipping.ship(recipe)), owned=True)
        for _ in range(0 if self._needs_threads else FORK_TRIES):
            with suppress(ForkError):
                return launch.Launched(settings, owned=True, to_fork=recipe)
        self._needs_threads = True
        own_settings = snapshots.settings(snapshots.take(self._code.roots, snapshots.THOROUGH))
        settings = replace(
            settings, pipeline=shipping.ship(recipe, own_settings), pickled=True, frameworks=loaded_frameworks()
        )
        server = launch.Launched(settings, owned=True)
        try:
            require_same_first_batch(recipe, server.connection)
        except BaseException:
            server.stop()
            raise
        return server

    def _replace_server(self) -> None:
        """Open streams are lost, and so are opened again where they were."""
        old, new = self._server, self._launch()
        if _lengths(new.connection.info.identity) != _lengths(self.info.identity):
            new.stop()
            raise UsageError("After a change to your objects, an epoch has another length. Start a new feed for that.")
        self._changes.close()
        self._use(new)
        old.stop()

    # ---- What a Feed asks of it

    @property
    def closed(self) -> bool:
        return self.connection.closed

    def check(self) -> None:
        self.connection.check()

    def begin_pass(self, epoch: int) -> bool:
        self.check()
        with self._lock:
            self._pass_has_begun = False
            undo_hooks(self._code)
            obstacles = {
                "its epoch hooks have already run on their copy": self._code.told and epoch > 0,
                "its generator goes on from epoch to epoch": self.info.endless and epoch > 0,
                "other processes may be reading from this server": self.shared,
            }
            obstacle = next((why for why, holds in obstacles.items() if holds), None)
            # A DataLoader reads nothing before its pass begins, so people rewrite its files between epochs.
            is_stale, self._epoch = self._recipe.loader is not None and epoch != self._epoch, epoch
            if (changed := self._changes.before(epoch, may_restart=obstacle is None)) is None:
                return is_stale
            if obstacle:
                raise UsageError(
                    f"{changed} has changed since the feed started. That cannot reach the workers, since {obstacle}. "
                    "Let your code choose the value by shmfeed.epoch(), or start a new feed. If you or Keras called a "
                    "hook of the object, leave that out, or give the feed a copy.deepcopy of it."
                )
            self._replace_server()
            return True

    def open(self, view: View, epoch: int, step: int, *, repeat: bool) -> int:
        return self.connection.open(view, epoch, step, repeat=repeat)

    def take(self, stream: int) -> Delivery | None:
        connection = self.connection
        try:
            delivery = connection.take(stream)
        except ShmfeedError as error:
            self._recover(connection, error)
            return None
        self._pass_has_begun = True
        return delivery

    def measure(self, view: View) -> int:
        while True:
            connection = self.connection
            try:
                return connection.measure(view)
            except ShmfeedError as error:
                self._recover(connection, error)

    def _recover(self, connection: Supplier, error: ShmfeedError) -> None:
        """Raise the error, unless another server can take over from that one."""
        with self._lock:
            if connection is self.connection:
                # Hooks and generators may have randomness of their own, with which half an epoch cannot be made again.
                might_differ = self._pass_has_begun and (self.info.replays or bool(self._code.told))
                if not isinstance(error, ForkError) or self._needs_threads or might_differ:
                    raise error
                self._needs_threads = True
                self._replace_server()

    def shut(self, stream: int) -> None:
        self.connection.shut(stream)

    def stats(self) -> Stats:
        return self.connection.stats()

    def close(self) -> None:
        self._changes.close()
        self._server.stop()


def _lengths(identity: dict[str, Any]) -> object:
    """An `order` may list other rows, as long as they are as many."""
    return identity["length"], str(identity["order"]).partition(",")[0]


def start(
    pipeline: Recipe,
    *,
    workers: int | None = None,
    memory: int | str | None = None,
    name: str | None = None,
    timeout: float = 300,
    rank: int | str | None = None,
    world_size: int | None = None,
) -> Feed:
    """A feed from a private server, which ends with this process however that ends.

    Args:
        pipeline: What the batches are.
        workers: Worker processes. None means the usable cores, and more while tasks sleep, within the budget.
            With 0 there is no other process, and each batch is made when it is asked for.
        memory: The budget for the server, its workers and the arena, as bytes or text such as "512MiB".
        name: Lets other processes `connect` to the server while it lasts.
        timeout: The seconds that one call of your code may take before its worker is replaced.
        rank: This process's share of the batches, or "auto" to take it from the framework or the launcher.
        world_size: The number of ranks.
    """
    if not isinstance(pipeline, Recipe):
        wrap = f"Wrap a source: shmfeed.Pipeline(source, batch_size, shuffle={not isinstance(pipeline, Generated)})."
        remedy = remedy_for_a_loader(pipeline) or wrap
        raise UsageError(f"start takes a Pipeline, but got a {type(pipeline).__name__}. {remedy}")
    if loader := pipeline.loader:
        workers = loader.workers if workers is None else workers
        if loader.share and rank is None and world_size is None:
            rank, world_size = loader.share.rank, loader.share.world_size
    stated_epoch = loader.stated_epoch if loader else None
    # Before the feed's own call of set_epoch can reach the same object.
    first_epoch = stated_epoch() if stated_epoch else 0
    view = ranks.resolve(rank, world_size, may_divide_itself=isinstance(pipeline.source, Generated))
    supplier: Supplier
    if workers is None or whole_number("workers", workers, 0):
        supplier = PrivateServer(pipeline, launch.configure(None, workers, memory, name, timeout))
    elif name is None:
        supplier = LocalSupplier(pipeline, launch.memory_bytes(memory), launch.timeout_seconds(timeout))
    else:
        raise UsageError("With workers=0 there is no server for others to connect to. Leave name out, or give workers.")
    try:
        originals = Originals(pipeline.dataset, stated_epoch, is_divided=bool(loader and loader.share))
        feed = Feed(supplier, view, supplier.close, rank, originals)
        if first_epoch:
            feed.set_epoch(first_epoch)
        return feed
    except BaseException:
        supplier.close()
        raise
