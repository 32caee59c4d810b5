"""The two ways in which a template holds the pipeline for its workers.

As a rule it is loaded, and workers share it. But once TensorFlow or JAX has started its threads, as a model in
the user's object makes it do, a forked worker would wait for ever on threads that it lacks. The pipeline is then
shelved: it stays a pickle, in a template that has only imported the framework, and each worker loads its own.
"""

import faulthandler
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from shmfeed.errors import ShmfeedError, UserCodeError
from shmfeed.pipeline import shipping
from shmfeed.pipeline.fetching import Direct
from shmfeed.pipeline.maker import Maker
from shmfeed.protocol import Failure
from shmfeed.server import forking
from shmfeed.server.control import Boot

T = TypeVar("T")


@dataclass
class Loaded:
    loaded: Maker
    boot: Boot

    def maker(self) -> Maker:
        return self.loaded

    def trial(self, function: Callable[[Maker], T], kind: type[T]) -> T | None:
        """The function's result on a copy, which it may spoil. None if it crashed or hung."""
        if not forking.framework_is_running():
            return forking.in_child(partial(function, self.loaded), kind, self.boot.timeout)
        shelved = self.shelved()
        faulthandler.dump_traceback_later(self.boot.timeout, exit=True)
        try:
            return function(shelved.maker())
        finally:
            faulthandler.cancel_dump_traceback_later()
            os.close(shelved.descriptor)

    def fingerprint(self) -> int:
        """A hash of the objects with hooks."""
        hooked = getattr(self.loaded.pipeline.source, "hooked", ())

        def hash_state() -> int:
            with suppress(Exception):
                return shipping.fingerprint(hooked)
            return int.from_bytes(os.urandom(7))

        # In a child, since pickling writes to every object, which would unshare its page.
        return (forking.in_child(hash_state, int, self.boot.timeout) or 0) if hooked and not self.loaded.broken else 0

    def advanced(self, after: int, until: int) -> "Loaded":
        """With the hooks from one epoch to another run. If one fails, every task fails with its error."""
        try:
            if not self.loaded.broken:
                self.loaded.run_hooks(after, until)
        except ShmfeedError as error:
            self.loaded.broken = error
        return self

    def shelved(self, descriptor: int | None = None) -> "Shelved":
        first_order = getattr(self.loaded.batcher.fetcher, "first_order", None)
        return Shelved(shipping.ship(self.loaded.pipeline, first_order, into=descriptor), self.boot)


@dataclass
class Shelved:
    descriptor: int
    boot: Boot
    broken: ShmfeedError | None = None

    def maker(self) -> Maker:
        pipeline, first_order = shipping.unpack(self.descriptor)
        maker = Maker(pipeline, self.boot.workers)
        if isinstance(maker.batcher.fetcher, Direct):
            maker.batcher.fetcher.first_order = first_order
        maker.broken = self.broken
        return maker

    def fingerprint(self) -> int:
        with mmap.mmap(self.descriptor, 0) as pickled:
            return xxh3_64_intdigest(pickled)

    def advanced(self, after: int, until: int) -> "Shelved":
        def advance() -> list[Failure]:
            loaded = Loaded(self.maker(), self.boot).advanced(after, until)
            try:
                if loaded.loaded.broken:
                    raise loaded.loaded.broken
                loaded.shelved(descriptor)
            except ShmfeedError as error:
                return [Failure.of(error)]
            return []

        descriptor = os.memfd_create("shmfeed-pipeline")
        failures = forking.in_child(advance, list[Failure], min(self.boot.timeout * (until - after), 1e9))
        if failures == []:
            os.close(self.descriptor)
            return Shelved(descriptor, self.boot)
        os.close(descriptor)
        lost = UserCodeError(f"The epoch hooks before epoch {until} crashed or passed the timeout. Try them by hand.")
        return replace(self, broken=failures[0].error() if failures else lost)
