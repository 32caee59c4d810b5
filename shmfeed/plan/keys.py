"""The keys from which every shuffle and every call of user code takes its randomness."""

import struct
from enum import IntEnum

from xxhash import xxh3_64_intdigest


class Stage(IntEnum):
    """What a worker is doing. Each has keys of its own, so the numbers are part of what makes a stream."""

    NONE = 0
    SHUFFLE = 1
    ORDER = 2
    HOOK_BEGIN = 3
    HOOK_END = 4
    LOAD = 5
    MAP_SAMPLE = 6
    MAP_BATCH = 7
    GENERATE = 8
    READ_MANY = 9
    READ_ONE = 10
    MIX = 11
    SET_EPOCH = 12
    COLLATE = 13
    LOAD_MANY = 14
    ITERATE = 15


_pack = struct.Struct("<5Q").pack


def derive(seed: int, stage: int, epoch: int, position: int = 0, shard: int = 0) -> int:
    """A 64-bit key. Hashed, since a sum such as seed + epoch makes runs with nearby seeds repeat each other."""
    return xxh3_64_intdigest(_pack(seed, stage, epoch, position, shard))
