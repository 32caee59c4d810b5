"""Hands out views of the arena, and notices when the last view of a region has died."""

import os
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from shmfeed.protocol import Parcel
from shmfeed.ring import arena
from shmfeed.ring.layout import AnyArray
from shmfeed.ring.space import ALIGNMENT

# Below this, copying a region is cheaper than mapping it copy-on-write.
MIN_MAPPED = 256 << 10
# Each such mapping keeps a descriptor open.
MAX_MAPPINGS = 64

# Those that are closed but still have views out.
_lingering: set["Leases"] = set()


class Leases:
    def __init__(self, descriptor: int, *, shared: bool) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor, self._shared = descriptor, shared
        self._arena = arena.attach(descriptor, writable=not shared)
        weakref.finalize(self, os.close, descriptor)
        self._out: dict[int, tuple[weakref.ref[AnyArray], int]] = {}
        self._bytes = 0
        # Views die on any thread, at any moment, so all that happens then is an append.
        self._dead: deque[int] = deque()
        self._copies: dict[int, AnyArray] = {}
        self._after_close: Callable[[], None] | None = None

    def take(self, parcel: Parcel) -> AnyArray:
        """The parcel's bytes, as the receiver's own: on lease within its share, and a copy past it."""
        if (copy := self._copies.pop(parcel.region, None)) is not None:
            return copy
        unfit = self._shared and (parcel.size < MIN_MAPPED or len(self._out) >= MAX_MAPPINGS)
        if parcel.reserved or unfit or self._bytes + parcel.size > parcel.share:
            return self._copy(parcel)
        if self._shared:
            memory = arena.copy_on_write(self._descriptor, parcel.offset, parcel.size)
        else:
            memory = self._arena[parcel.offset : parcel.offset + parcel.size]
        # A fresh array for each lease: NumPy would make views of a slice refer to the whole, and not to the slice.
        region, number = np.frombuffer(memory, np.uint8), parcel.region
        self._out[number] = weakref.ref(region, lambda _: self._died(number)), parcel.size
        self._bytes += parcel.size
        return region

    def evacuate(self, parcel: Parcel) -> None:
        """Copy a parcel before its turn, to free its region."""
        if parcel.region not in self._copies:
            self._copies[parcel.region] = self._copy(parcel)

    def forget(self, parcel: Parcel) -> None:
        self._copies.pop(parcel.region, None)

    def _copy(self, parcel: Parcel) -> AnyArray:
        spacious = np.empty(parcel.size + ALIGNMENT, np.uint8)
        copy = spacious[-spacious.ctypes.data % ALIGNMENT :][: parcel.size]
        copy[:] = np.frombuffer(self._arena, np.uint8, parcel.size, parcel.offset)
        self._dead.append(parcel.region)
        return copy

    def _died(self, region: int) -> None:
        self._dead.append(region)
        if self._after_close:
            self._after_close()

    def collect(self) -> list[int]:
        """The regions that have come free since the last call."""
        regions = []
        while self._dead:
            regions.append(self._dead.popleft())
            self._bytes -= self._out.pop(regions[-1], (None, 0))[1]
        return regions

    def close(self, release: Callable[[list[int]], None], finish: Callable[[], None]) -> None:
        """From now on, report regions as their views die, and call `finish` after the last."""

        def report() -> None:
            release(self.collect())
            if not self._out:
                self._after_close = None
                _lingering.discard(self)
                finish()

        _lingering.add(self)
        self._after_close = report
        report()
