"""Makes a parcel's batches the receiver's own, and notices when the last view of a region has died.

Each field is handed out in slabs: one batch's array, or those of several small batches. A slab is a view of a
leased region or a copy, and keeping an array keeps only its slab.
"""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pickle import PickleBuffer

import numpy as np
from numpy.lib.array_utils import byte_bounds

from shmfeed.arena import layout
from shmfeed.arena.layout import AnyArray, Field, Run
from shmfeed.linux import memory
from shmfeed.protocol import Parcel

# Below this, copying a region is cheaper than mapping it copy-on-write.
MIN_MAPPED = 256 << 10
# Each such mapping keeps a descriptor open.
MAX_MAPPINGS = 64
# Making a slab takes a few microseconds, which small batches share.
LEASED_SLAB = 256 << 10

# Those that are open, or still have views out.
_active: set["Leases"] = set()


@dataclass(slots=True)
class Lease:
    parcel: Parcel
    buffer: weakref.ref[PickleBuffer]
    slabs: list[weakref.ref[AnyArray]]


class Leases:
    # A batch may die as the interpreter ends, when the names in modules are gone.
    _is_too_late = staticmethod(sys.is_finalizing)

    def __init__(self, descriptor: int, *, shared: bool) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor, self._shared = descriptor, shared
        self._arena = memory.attach(descriptor, writable=not shared)
        weakref.finalize(self, os.close, descriptor)
        self._out: dict[int, Lease] = {}
        self._bytes = 0
        # Views die on any thread, at any moment, so all that happens then is an append.
        self._dead: deque[int] = deque()
        self._copies: dict[int, layout.Contents] = {}
        self._after_close: Callable[[Parcel], None] | None = None
        _active.add(self)

    def take(self, parcel: Parcel) -> layout.Contents:
        """The parcel's batches, as the receiver's own: on lease within its share, and copies past it."""
        if (copy := self._copies.pop(parcel.region, None)) is not None:
            return copy
        unfit = self._shared and (parcel.size < MIN_MAPPED or len(self._out) >= MAX_MAPPINGS)
        if parcel.reserved or unfit or self._bytes + parcel.size > parcel.share:
            return self._copy(parcel)
        if self._shared:
            region = memory.copy_on_write(self._descriptor, parcel.offset, parcel.size)
        else:
            region = self._arena[parcel.offset : parcel.offset + parcel.size]
        # NumPy makes a view refer to the last array under it. On a buffer that is no array, that is the slab.
        buffer = PickleBuffer(region)
        lease = self._out[parcel.region] = Lease(parcel, weakref.ref(buffer, lambda _: self._died(parcel)), [])
        self._bytes += parcel.size

        def lend(run: Run, field: Field) -> list[AnyArray]:
            if run.is_minor(field):
                return layout.copied_slabs(region, run, field)
            slabs = layout.slabs(buffer, field, run.count, LEASED_SLAB)
            lease.slabs += map(weakref.ref, slabs)
            return slabs

        return layout.read(parcel.layout, region, lend)

    def evacuate(self, parcel: Parcel) -> None:
        """Copy a parcel before its turn, to free its region."""
        if parcel.region not in self._copies:
            self._copies[parcel.region] = self._copy(parcel)

    def forget(self, parcel: Parcel) -> None:
        self._copies.pop(parcel.region, None)

    def _copy(self, parcel: Parcel) -> layout.Contents:
        region = self._arena[parcel.offset : parcel.offset + parcel.size]
        contents = layout.read(parcel.layout, region, partial(layout.copied_slabs, region))
        self._dead.append(parcel.region)
        return contents

    def _died(self, parcel: Parcel) -> None:
        self._dead.append(parcel.region)
        if self._after_close and not self._is_too_late():
            self._after_close(parcel)

    def collect(self) -> list[int]:
        """The regions that have come free since the last call."""
        regions = []
        while self._dead:
            try:
                regions.append(self._dead.popleft())
            except IndexError:
                break  # After `close`, another thread may have taken it.
            if lease := self._out.pop(regions[-1], None):
                self._bytes -= lease.parcel.size
        return regions

    def held(self) -> list[AnyArray]:
        """The leased slabs that are alive."""
        slabs = (reference() for lease in list(self._out.values()) for reference in lease.slabs)
        return [slab for slab in slabs if slab is not None and slab.size]

    def close(self, release: Callable[[list[int]], None], finish: Callable[[], None]) -> None:
        """From now on, report regions as their views die, and call `finish` after the last.

        A view, or a forked child, keeps the whole arena in existence. A private one, whose server is gone by now,
        is emptied around the views.
        """

        # It takes no lock of its own, since a view may die inside any other.
        def report(dead: Parcel | None = None) -> None:
            release(self.collect())
            if not self._out:
                self._after_close = None
                _active.discard(self)
                finish()
            elif dead and not self._shared:
                memory.free(self._arena, dead.offset, dead.offset + dead.size)

        self._copies.clear()
        self._after_close = report
        report()
        if not self._shared:
            start = np.frombuffer(self._arena, np.uint8).ctypes.data
            addresses = map(byte_bounds, self.held())
            memory.free_all_but(self._arena, [(low - start, high - start) for low, high in addresses])

    def disown(self) -> None:
        """In a forked child, whose views are no longer of the arena."""
        self._after_close = None
        self._out.clear()


# A fork would leave the batches shared: the child's would change once the parent wrote to them or let them go.
# So they are copied before it, and the child puts the copies at the same addresses.
_forking = threading.local()


def _before_fork() -> None:
    # Held meanwhile, so that no other thread can unmap one.
    _forking.slabs = [slab for leases in list(_active) for slab in leases.held()]
    _forking.pages = memory.read_pages(map(byte_bounds, _forking.slabs))


def _after_fork() -> None:
    _forking.slabs = _forking.pages = ()


def _in_child() -> None:
    memory.replace_pages(_forking.pages)
    while _active:
        _active.pop().disown()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
