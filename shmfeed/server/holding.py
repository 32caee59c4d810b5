"""The two ways in which a template holds the pipeline for its workers.

As a rule it is loaded, and workers share it. But once TensorFlow or JAX has started its threads, as a model in
the user's object makes it do, a forked worker would wait for ever on threads that it lacks. The pipeline is then
shelved: it stays a pickle, in a template that has only imported the framework, and each worker loads its own.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar, cast

from shmfeed.arena.memory import memfd
from shmfeed.errors import ShmfeedError, UserCodeError
from shmfeed.pipeline import shipping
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
        try:
            copy = shelved.maker()
            with forking.time_limit(self.boot.timeout):
                return function(copy)
        finally:
            os.close(shelved.descriptor)

    def fingerprint(self) -> int:
        """A hash of the objects with hooks."""
        hooked = self.loaded.pipeline.source.hooked

        def hash_state() -> int:
            with suppress(Exception):
                return shipping.fingerprint(hooked)
            return int.from_bytes(os.urandom(7))

        if not hooked or self.loaded.broken:
            return 0
        if forking.framework_is_running():
            return hash_state()
        # In a child, since pickling writes to every object, which would unshare its page.
        return forking.in_child(hash_state, int, self.boot.timeout) or 0

    def advanced(self, after: int, until: int) -> "Loaded":
        """With the hooks from one epoch to another run. If one fails, every task fails with its error."""
        try:
            if not self.loaded.broken:
                self.loaded.run_hooks(after, until)
        except ShmfeedError as error:
            self.loaded.broken = error
        return self

    def shelved(self, descriptor: int | None = None) -> "Shelved":
        first_order = self.loaded.batcher.fetcher.first_order
        # Twin generators are known by their equal states, which must so be equal again.
        self.loaded.guard.seeder.seed(0)
        return Shelved(shipping.ship(self.loaded.pipeline, first_order, into=descriptor), self.boot)


@dataclass
class Shelved:
    descriptor: int
    boot: Boot
    broken: ShmfeedError | None = None
    #: The fingerprint that it had when it was last loaded.
    digest: int = 0

    def maker(self) -> Maker:
        pipeline, first_order = shipping.unpack(self.descriptor)
        maker = Maker(pipeline, self.boot.workers)
        maker.batcher.fetcher.first_order = first_order
        maker.broken = self.broken
        return maker

    def fingerprint(self) -> int:
        return self.digest

    def advanced(self, after: int, until: int) -> "Shelved":
        def advance() -> Failure | int:
            held = Loaded(self.maker(), self.boot).advanced(after, until)
            try:
                if held.loaded.broken:
                    raise held.loaded.broken
                held.shelved(descriptor)
            except ShmfeedError as error:
                return Failure.of(error)
            return held.fingerprint()

        descriptor, kind = memfd("pipeline"), cast(type[Failure | int], Failure | int)
        result = forking.in_child(advance, kind, min(self.boot.timeout * (until - after), 1e9))
        if isinstance(result, int):
            os.close(self.descriptor)
            return Shelved(descriptor, self.boot, digest=result)
        os.close(descriptor)
        lost = UserCodeError(f"The epoch hooks before epoch {until} crashed or passed the timeout. Try them by hand.")
        return replace(self, broken=result.error() if result else lost, digest=0)
