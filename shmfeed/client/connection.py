"""A client's connection: sends requests, and sorts the notices that come back by stream. Any thread may use it."""

import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from time import perf_counter
from typing import Any

import msgspec
import zmq

from shmfeed import protocol
from shmfeed.client.leases import Leases
from shmfeed.client.supplier import Delivery
from shmfeed.errors import ServerError, ShmfeedError, UsageError
from shmfeed.protocol import Answer, Channel, Failure, Info, Parcel, Starved, Stats, View, Welcome
from shmfeed.runtime import Folder

# How often a waiting client looks whether the server is still there.
LIVENESS_MILLISECONDS = 100
_WELCOMES = msgspec.msgpack.Decoder(Welcome)
_decode = msgspec.msgpack.Decoder(list[protocol.Notice]).decode
# No two connections use the same stream number, so a stream of a server that was replaced is known to be lost.
_numbers = count(1)
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _disown_all() -> None:
    """A forked child that kept the sockets open would hide its parent's death from the server."""
    for connection in _connections:
        connection.inherited = True
        connection.socket.close()


os.register_at_fork(after_in_child=_disown_all)


class Inbox:
    def __init__(self) -> None:
        self.notices: deque[Any] = deque()
        self.starved = False


class Connection:
    def __init__(self, sock: socket.socket, folder: Folder, label: str) -> None:
        self.socket, self._folder, self.label = sock, folder, label
        self._channel = Channel(sock, _WELCOMES, protocol.MAX_REQUEST)
        #: Guards the leases and inboxes. Both locks are re-entrant, since a finalizer may run inside either.
        self.lock, self._sending = threading.RLock(), threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._inboxes: dict[int, Inbox] = {0: Inbox()}
        self._context: zmq.Context[Any] | None = None
        #: The thread that is receiving, and how many wait for it.
        self._receiver: int | None = None
        self._waiters = 0
        self.closed = self.inherited = self.shared = False
        self._ended: ShmfeedError | None = None
        self.leases: Leases | None = None
        _connections.add(self)

    def greet(self, *, observer: bool = False, timeout: float | None = None) -> None:
        """Wait until the server is ready, and take the arena from it."""
        self.socket.settimeout(timeout)
        try:
            welcome = self._channel.next(descriptors=True)
        except TimeoutError:
            raise ServerError(f"{self.label} is not ready after {timeout:.3g} s. Give it a longer wait.") from None
        except (EOFError, ValueError):
            raise ServerError(f"{self.label} ended before it was ready. Its output may say why.") from None
        self.socket.settimeout(None)
        if self._channel.descriptors:
            self.leases = Leases(self._channel.descriptors.pop(), shared=welcome.shared)
        if error := self._refusal(welcome):
            raise error
        self.info, self.pid = msgspec.msgpack.decode(welcome.info, type=Info), welcome.pid
        self.shared = welcome.shared
        self._context = zmq.Context()
        self._notices = self._context.socket(zmq.PULL)
        for option, value in ((zmq.LINGER, 0), (zmq.RCVTIMEO, LIVENESS_MILLISECONDS)):
            self._notices.setsockopt(option, value)
        self._folder.renew()
        try:
            self._notices.bind(f"ipc://{self._folder / welcome.address}")
            self.send(protocol.Listening(observer))
            self._next(0)
        finally:
            self._folder.remove(welcome.address)

    def _refusal(self, welcome: Welcome) -> ShmfeedError | None:
        if welcome.version != protocol.VERSION:
            return ServerError(
                f"{self.label} speaks protocol version {welcome.version}, and this client version {protocol.VERSION}. "
                "Install the same version of shmfeed for both, and restart the server."
            )
        failure: Failure | None = msgspec.msgpack.decode(welcome.failure, type=Failure | None)
        return failure.error() if failure else None

    def check(self) -> None:
        if self.inherited:
            raise UsageError(
                "This feed belongs to the process that made it, and cannot be used after a fork. Use it in the "
                "parent (with no workers of Keras or DataLoader on top), or call shmfeed.connect in the child."
            )
        if self.closed:
            raise UsageError("This feed is closed. Use it inside its `with` block, or start another.")

    def send(self, request: protocol.Request) -> None:
        """If the server is gone, the next wait says so."""
        if not self.inherited:
            with self._sending, suppress(OSError):
                self.socket.sendall(protocol.frame(request))

    def begin_pass(self, epoch: int) -> bool:
        return False

    def open(self, view: View, epoch: int, step: int, *, repeat: bool) -> int:
        return self._request(lambda number: protocol.Open(number, view, epoch, step, repeat))

    def measure(self, view: View) -> int:
        return self._ask(lambda number: protocol.Measure(number, view))  # type: ignore[no-any-return]

    def stats(self) -> Stats:
        return self._ask(protocol.AskStats)  # type: ignore[no-any-return]

    def take(self, stream: int) -> Delivery | None:
        began = perf_counter()
        self.check()
        if stream not in self._inboxes or (parcel := self._next(stream)) is None:
            return None
        waited, leases = perf_counter() - began, self.leases
        with self.lock:
            # Inside the lock, since closing empties the arena.
            self.check()
            assert leases is not None
            released = leases.collect()
            runs = leases.take(parcel) if parcel.count else []
            self.send(protocol.Took(stream, released + leases.collect(), waited))
        return Delivery.of(parcel, runs)

    def _request(self, request: Callable[[int], protocol.Request]) -> int:
        """Send a request under a new stream number."""
        self.check()
        number = next(_numbers)
        self._inboxes[number] = Inbox()
        self.send(request(number))
        return number

    def shut(self, stream: int) -> None:
        """The server takes back all that the stream has not taken."""
        if inbox := self._inboxes.pop(stream, None):
            for notice in list(inbox.notices):
                if isinstance(notice, Parcel) and self.leases:
                    self.leases.forget(notice)
            self.send(protocol.Close(stream))

    def _ask(self, request: Callable[[int], protocol.Request]) -> Any:
        number = self._request(request)
        try:
            answer = self._next(number) or self._next(number)
        finally:
            self.shut(number)
        if isinstance(answer, Answer):
            return answer.value
        raise answer.failure.error()

    def _next(self, number: int) -> Any:
        """A stream's next notice. One waiting thread receives for all."""
        self.check()
        inbox, starved, me = self._inboxes[number], False, threading.get_ident()
        try:
            # Locks are taken only by `with`, which Ctrl-C cannot leave half done.
            while not inbox.notices:
                with self.lock:
                    self.check()
                    if self._ended:
                        raise type(self._ended)(str(self._ended))
                    if starved := starved or inbox.starved:
                        self._make_room()
                    if inbox.starved:
                        inbox.starved = False
                        self.send(protocol.Waiting(number))
                    if inbox.notices:
                        break
                    if self._receiver not in (None, me):
                        self._waiters += 1
                        self._changed.wait()
                        continue
                    self._receiver = me
                self._receive()
        except KeyboardInterrupt:
            # A notice may have been lost. Each stream then starts again from where it is.
            for each in list(self._inboxes.values()):
                each.notices.append(None)
            raise
        finally:
            if self._receiver == me:
                self._receiver = None
                self._wake()
        inbox.starved = False
        return inbox.notices.popleft()

    def _wake(self) -> None:
        with self.lock:
            if self._waiters:
                self._waiters = 0
                self._changed.notify_all()

    def _make_room(self) -> None:
        """Give back all that the batch we wait for might need."""
        if self.leases:
            for inbox in list(self._inboxes.values()):
                for notice in inbox.notices:
                    if isinstance(notice, Parcel) and notice.reserved:
                        self.leases.evacuate(notice)
            if released := self.leases.collect():
                self.send(protocol.Release(released))

    def _receive(self) -> None:
        try:
            notices = _decode(self._notices.recv())
        except zmq.Again:
            notices = []
            self._look_for_end()
        for notice in notices:
            if inbox := self._inboxes.get(notice.stream):
                if isinstance(notice, Starved):
                    inbox.starved = True
                else:
                    inbox.notices.append(notice)
        self._wake()

    def _look_for_end(self) -> None:
        """The server writes to this socket only to say why it ends."""
        try:
            self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            self._ended = self._refusal(self._channel.next()) or self._gone()
        except BlockingIOError:
            pass
        except (OSError, EOFError, ValueError):
            self._ended = self._gone()

    def _gone(self) -> ServerError:
        return ServerError(
            f"{self.label} (pid {self.pid}) is gone: it was stopped, or it died, perhaps killed for lack of memory. "
            "Start it again, and resume from feed.state_dict()."
        )

    def close(self) -> None:
        """The socket stays open until the last batch is dropped, so that none is overwritten."""
        if self.closed or self.inherited:
            return
        self.closed = True
        for number in list(self._inboxes):
            self.shut(number)
        self._wake()
        with self.lock:
            # The socket must outlive a receive, which ends within its time limit.
            while self._receiver not in (None, threading.get_ident()):
                self._waiters += 1
                if not self._changed.wait(1):
                    break
        if self._context:
            self._context.destroy(0)
        self._folder.close()
        leases, self.leases = self.leases, None
        if leases:
            leases.close(lambda released: self.send(protocol.Release(released)), self.socket.close)
        else:
            self.socket.close()
