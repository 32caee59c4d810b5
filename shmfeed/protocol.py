"""The messages between a client and its server, and the framing of a stream socket.

Requests travel on the Unix socket that also hands over the arena, so its closing tells each side, in order,
that the other is gone. Notices travel back over ZeroMQ. All are msgpack, checked against these types.
"""

import socket
import struct
from collections import deque
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta
from msgspec import Raw as Raw

from shmfeed import errors

VERSION = 2
# A request lists at most a few thousand released regions.
MAX_REQUEST = 1 << 20
MAX_RANKS = 1 << 16
# A server drops a client that asks for a step or an epoch past this.
MAX_STEPS = 1 << 36

Count = Annotated[int, Meta(ge=0, le=1 << 60)]
encode = msgspec.msgpack.Encoder().encode


class Misuse(Exception):
    """A request that no client of ours would send. Its sender is dropped."""


class Record(msgspec.Struct, array_like=True, frozen=True, gc=False):
    pass


class Message(Record, tag=True, frozen=True):
    pass


class Failure(Record, frozen=True):
    """One of our errors, on its way to the client that will raise it."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: errors.ShmfeedError) -> "Failure":
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return cls(kind.__name__, str(error))

    def error(self) -> errors.ShmfeedError:
        kind = getattr(errors, self.kind, None)
        known = isinstance(kind, type) and issubclass(kind, errors.ShmfeedError)
        return (kind if known and kind else errors.ServerError)(self.message)


class View(Record, frozen=True):
    """Which of an epoch's batches a client takes: its rank's share of the positions from `base` on."""

    rank: Count = 0
    world_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    base: Count = 0


class Info(Record, frozen=True):
    """What a client needs to know of the pipeline."""

    #: Everything that sets the order. A saved position loads only where this is equal.
    identity: dict[str, Any]
    #: Positions in a full batch: its rows, or 1 where whole batches pass through.
    unit: int
    #: Whether every epoch has the same length, and whether it takes a pass over the source to learn one.
    known_length: bool
    counts: bool
    #: Why its output would not line up with the source's rows, or None.
    reorders: str | None
    #: Whether going back means replaying a generator, and whether that generator spans epochs.
    replays: bool
    endless: bool
    hooked: bool
    #: Whether all batches are known to have the same shapes, apart from their rows.
    fixed_shapes: bool
    #: The axes that `pad` was seen to fill, by the path of their field.
    padded: dict[str, list[int]]
    #: Why several ranks may not divide it, with the remedy, or None.
    indivisible: str | None = None
    #: Whether it may take its rank's share by itself, so that no trainer may divide it unasked.
    may_divide_itself: bool = False
    #: Whether that is so likely that only a rank given as a number divides it.
    names_a_rank: bool = False
    #: The `__len__` of a DataLoader's iterable, which may be only an estimate.
    hinted_samples: int | None = None
    #: Whether it stands for a DataLoader, so that tensors arrive as tensors, and arrays as arrays.
    keeps_types: bool = False
    #: The parts of the user's objects that change as they are read, such as a cache.
    volatile: list[str] = []
    #: Those that `set_epoch` changes, with their values in the first epochs.
    epoch_effects: dict[str, list[str]] = {}


# ---- From the server, on the Unix socket


class Welcome(msgspec.Struct, frozen=True):
    """Sent as a map, with the arena's descriptor, so that any version can read `version`."""

    version: int
    failure: Raw = Raw(b"\xc0")
    info: Raw = Raw(b"\xc0")
    pid: int = 0
    #: The name, in the runtime folder, at which the client is to listen for notices.
    address: str = ""
    #: Whether other clients may read the same regions.
    shared: bool = False


# ---- From a client


class Listening(Message, frozen=True):
    """The client has bound its address. An observer only asks for statistics."""

    observer: bool


class Open(Message, frozen=True):
    """Send this view of `epoch` from `step` on, then the next epoch (or the same again, if `repeat`)."""

    stream: Count
    view: View
    epoch: Count
    step: Count
    repeat: bool


class Measure(Message, frozen=True):
    """Answer with the steps in an epoch, counting rows first if need be."""

    stream: Count
    view: View


class Took(Message, frozen=True):
    """The client has begun on a stream's oldest parcel, after `waited` seconds, and gives regions back."""

    stream: Count
    released: list[Count]
    waited: Annotated[float, Meta(ge=0, le=1e9)]


class Release(Message, frozen=True):
    released: list[Count]


class Waiting(Message, frozen=True):
    """The answer to Starved, once the client is blocked on that stream."""

    stream: Count


class Close(Message, frozen=True):
    stream: Count


class AskStats(Message, frozen=True):
    stream: Count


class Stop(Message, frozen=True):
    pass


Request = Listening | Open | Measure | Took | Release | Waiting | Close | AskStats | Stop


# ---- From the server, over ZeroMQ, several to a message


class Parcel(Message, frozen=True):
    """`count` consecutive batches in one region, which is the client's until it releases it."""

    stream: int
    epoch: int
    step: int
    count: int = 0
    ends_epoch: bool = False
    #: 0 where there is no region to release.
    region: int = 0
    offset: int = 0
    size: int = 0
    layout: Raw = Raw(b"\x90")
    #: Whether it lies in the room that is never leased, so that it must be copied.
    reserved: bool = False
    #: The bytes that this client may hold on lease.
    share: int = 0
    #: What `on_error="skip"` passed over: a number of samples, and why. With no samples, it is a warning.
    skipped: list[tuple[int, str]] = []
    #: What ends the stream, after these batches.
    failure: Failure | None = None


class Starved(Message, frozen=True):
    """The stream's next batch needs room that only a waiting client is given."""

    stream: int


class ClientStats(Record, frozen=True):
    """One connected client. `pid` is 0 where it is in another PID namespace."""

    pid: int
    rank: int
    world_size: int
    epoch: int
    step: int
    batches_served: int
    leased_bytes: int
    #: Seconds since its first batch, and how many of those it spent waiting for one.
    seconds: float
    waiting_seconds: float


class Stats(Record, frozen=True):
    """What `Feed.stats()` returns. Counts and seconds are totals since the server started."""

    pid: int
    #: Where the pipeline has your code, the fork of your process from which templates are forked. Otherwise 0.
    origin_pid: int
    template_pids: list[int]
    worker_pids: list[int]
    uptime_seconds: float
    batches_made: int
    batches_served: int
    bytes_served: int
    blocks_decoded: int
    #: Samples that `on_error="skip"` left out of the batches served.
    skipped: int
    workers_replaced: int
    budget_bytes: int
    #: The arena's size, the part that has ever been used (and so takes memory), and the part in use now.
    arena_bytes: int
    arena_touched_bytes: int
    arena_used_bytes: int
    #: Batches that are made and wait for a client.
    batches_ready: int
    #: Workers' time: blocked on storage, in built-in decoders, in the user's code, and moving bytes.
    disk_seconds: float
    decode_seconds: float
    user_seconds: float
    transport_seconds: float
    clients: list[ClientStats]


class Answer(Message, frozen=True):
    stream: int
    value: int | Stats


Notice = Parcel | Starved | Answer

T = TypeVar("T")
_LENGTH = struct.Struct("<I")


def frame(message: object) -> bytes:
    body = encode(message)
    return _LENGTH.pack(len(body)) + body


class Channel(Generic[T]):
    """Whole messages from a stream socket, and descriptors that came with them."""

    def __init__(self, sock: socket.socket, decoder: "msgspec.msgpack.Decoder[T]", limit: int = 1 << 31) -> None:
        self.socket, self._decode, self._limit = sock, decoder.decode, limit
        self.descriptors: list[int] = []
        self._buffer = b""
        self._unread: deque[T] = deque()

    def receive(self, *, descriptors: bool = False) -> list[T]:
        """Read once. Raises EOFError when the peer is gone, and ValueError for what is not a message."""
        try:
            if descriptors:
                data, received, _, _ = socket.recv_fds(self.socket, 65536, 16)
                self.descriptors += received
            else:
                data = self.socket.recv(65536)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        buffer, messages, start = self._buffer + data, [], 0
        while len(buffer) - start >= 4:
            end = start + 4 + _LENGTH.unpack_from(buffer, start)[0]
            if end - start > self._limit:
                raise ValueError(f"a message of {end - start} bytes")
            if end > len(buffer):
                break
            try:
                messages.append(self._decode(buffer[start + 4 : end]))
            except (msgspec.DecodeError, RecursionError) as error:
                raise ValueError(str(error)) from None
            start = end
        self._buffer = buffer[start:]
        return messages

    def next(self, *, descriptors: bool = False) -> T:
        """Wait for the next message."""
        while not self._unread:
            self._unread += self.receive(descriptors=descriptors)
        return self._unread.popleft()

    def put_back(self, messages: list[T]) -> None:
        self._unread.extendleft(reversed(messages))

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)
