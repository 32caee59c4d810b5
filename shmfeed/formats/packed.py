"""Any number of shards in flat memory.

A shard is a few dozen Python objects, and each worker that uses it copies their pages as it counts references. So
past a number, shards are kept as pickles in flat buffers, and a process revives only those that it is reading.
"""

import os
import pickle
import zlib
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from shmfeed.formats.array import AnyArray, Array, Forgetful
from shmfeed.storage.blobs import Blobs
from shmfeed.storage.recent import Recent

# Reviving a shard takes about as long as opening its file, so up to this many of a column are kept as they are.
MAX_LIVE = 2048
# Of those that are packed, a process keeps this many alive.
MAX_REVIVED = 32
# The heap of one live shard. One of chunked HDF5 takes 2.5 KB, before the allocator's own share.
SHARD_BYTES = 3072
# A pickle is deflated with the first as its dictionary, which leaves little but the file's name and times. This
# window has room for both, and a small one is much quicker to set up.
WINDOW_BITS = -12

_SIZES = ("chunk_rows", "scratch_bytes", "mappable_bytes")
_FLAGS = ("decoded", "must_unpack", "verbatim", "ready")
#: What planning needs to know of every shard: its length, and the attributes of `Array` with these names.
TRAITS = np.dtype([(name, np.int64) for name in ("rows", *_SIZES)] + [(name, bool) for name in _FLAGS])
_attributes = attrgetter(*_SIZES, *_FLAGS)


class Packed(Sequence[Array], Forgetful):
    def __init__(self, shards: Iterable[Array], count: int) -> None:
        self.traits = np.empty(count, TRAITS)
        #: For each shard its pickle, and then the contents of its arrays, which are used where they lie.
        self._blobs, self._firsts = Blobs(), array("q", [0])
        self._paths = Blobs()
        for number, shard in enumerate(shards):
            buffers: list[pickle.PickleBuffer] = []
            pickled = pickle.dumps(shard, 5, buffer_callback=buffers.append)
            if not number:
                self._dictionary = pickled
            deflater = zlib.compressobj(wbits=WINDOW_BITS, memLevel=3, zdict=self._dictionary)
            self._blobs.append(deflater.compress(pickled) + deflater.flush())
            for buffer in buffers:
                self._blobs.append(buffer.raw())
            self._firsts.append(len(self._blobs))
            self._paths.append(os.fsencode(shard.path or ""))
            self.traits[number] = (len(shard), *_attributes(shard))

    def __len__(self) -> int:
        return len(self.traits)

    def __getitem__(self, number: Any) -> Any:
        return self._revived.use(range(len(self))[number], self._revive)

    @cached_property
    def _revived(self) -> Recent[int, Array]:
        return Recent(MAX_REVIVED)

    def _revive(self, number: int) -> Array:
        deflated, *buffers = (self._blobs[each] for each in range(self._firsts[number], self._firsts[number + 1]))
        pickled = zlib.decompressobj(WINDOW_BITS, self._dictionary).decompress(deflated)
        shard: Array = pickle.loads(pickled, buffers=buffers)
        return shard

    def paths(self) -> list[str | None]:
        return [os.fsdecode(bytes(self._paths[number])) or None for number in range(len(self))]

    @property
    def nbytes(self) -> int:
        return self._blobs.nbytes + self._paths.nbytes + 8 * len(self._firsts)


def compact(shards: Iterable[Array], count: int) -> Sequence[Array]:
    """`count` shards, in the form that suits their number."""
    return Packed(shards, count) if count > MAX_LIVE else tuple(shards)


def traits_of(shards: Sequence[Array]) -> AnyArray:
    if isinstance(shards, Packed):
        return shards.traits
    return np.array([(len(shard), *_attributes(shard)) for shard in shards], TRAITS)


def paths_of(shards: Sequence[Array]) -> list[str | None]:
    return shards.paths() if isinstance(shards, Packed) else [shard.path for shard in shards]


def shared_bytes(shards: Sequence[Array]) -> int:
    """What these descriptions take in flat buffers, which forks share."""
    if isinstance(shards, Packed):
        # The pickle that carried them stays in memory too.
        return 2 * (shards.nbytes + shards.traits.nbytes)
    return sum(shard.table_bytes for shard in shards)


def private_bytes(shards: Sequence[Array]) -> int:
    """What they take as objects, in each process that reads them."""
    return SHARD_BYTES * (MAX_REVIVED if isinstance(shards, Packed) else len(shards))
