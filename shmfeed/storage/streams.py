"""A stretch of a file, perhaps compressed, read from its start onwards."""

import zlib
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from shmfeed.storage.files import StoredFile

STEP_BYTES = 1 << 20
# The format of deflate allows no better compression than this.
MAX_DEFLATE_RATIO = 1032


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Packing(ABC):
    """A stretch of a file that holds bytes, perhaps compressed. Its `repr` is part of a key in the cache."""

    file: StoredFile

    @abstractmethod
    def open(self) -> AbstractContextManager[Readable]: ...

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The most bytes that it could hold."""


@dataclass(frozen=True)
class Plain(Packing):
    """`size` bytes from `start`. With `gaps`, in runs of `gaps[0]` bytes that begin `gaps[1]` apart."""

    file: StoredFile
    start: int
    size: int
    gaps: tuple[int, int] | None = None

    @property
    def capacity(self) -> int:
        return max(0, min(self.size, self.file.size - self.start))

    def open(self) -> "AbstractContextManager[PlainStream]":
        return nullcontext(PlainStream(self))


class PlainStream:
    def __init__(self, plain: Plain) -> None:
        self.plain, self.position = plain, 0

    def read(self, size: int) -> bytes:
        plain, parts = self.plain, []
        end = min(self.position + size, plain.capacity)
        run, stride = plain.gaps or (plain.size, 0)
        while self.position < end:
            index, within = divmod(self.position, run)
            offset = plain.start + index * stride + within
            parts.append(plain.file.read(offset, min(end - self.position, run - within)))
            if not parts[-1]:
                break
            self.position += len(parts[-1])
        return b"".join(parts)


@dataclass(frozen=True)
class Deflated(Packing):
    """A zlib stream of `size` bytes from `start`."""

    file: StoredFile
    start: int
    size: int

    @property
    def capacity(self) -> int:
        return self.size * MAX_DEFLATE_RATIO

    def open(self) -> AbstractContextManager[Readable]:
        return nullcontext(_Inflating(PlainStream(Plain(self.file, self.start, self.size))))


class _Inflating:
    def __init__(self, packed: Readable) -> None:
        self.packed, self.inflater = packed, zlib.decompressobj()

    def read(self, size: int) -> bytes:
        parts = []
        while size and not self.inflater.eof:
            data = self.inflater.unconsumed_tail or self.packed.read(1 << 15)
            parts.append(self.inflater.decompress(data, size))
            if not (data or parts[-1] or self.inflater.eof):
                raise EOFError("the compressed data ends early")
            size -= len(parts[-1])
        return b"".join(parts)


def exactly(stream: Readable, size: int) -> bytes:
    data = stream.read(size) if size >= 0 else b""
    if len(data) != size:
        raise EOFError(f"it ends early, with {len(data):,} bytes where {size:,} should follow")
    return data


def skip(stream: Readable, size: int) -> None:
    if isinstance(stream, PlainStream):
        stream.position += size
    else:
        for done in range(0, size, STEP_BYTES):
            exactly(stream, min(STEP_BYTES, size - done))


def finish(stream: Readable) -> None:
    """Read on to the end of a compressed stream, where its checksum is."""
    while not isinstance(stream, PlainStream) and stream.read(STEP_BYTES):
        pass
