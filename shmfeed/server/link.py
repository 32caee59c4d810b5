"""A socket in the server's event loop, which never blocks on a peer that has stopped reading."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from shmfeed.protocol import Channel, frame


class Poller:
    def __init__(self) -> None:
        self.epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}

    def add(self, descriptor: int, handler: Callable[[int], None]) -> None:
        self._handlers[descriptor] = handler
        self.epoll.register(descriptor, select.EPOLLIN)

    def remove(self, descriptor: int) -> None:
        del self._handlers[descriptor]
        self.epoll.unregister(descriptor)

    def poll(self, timeout: float | None) -> None:
        for descriptor, events in self.epoll.poll(timeout):
            if handler := self._handlers.get(descriptor):
                handler(events)


class Link:
    """Calls `on_message` for each message, and `on_end` once if the peer goes or breaks the protocol."""

    def __init__(
        self,
        poller: Poller,
        sock: socket.socket,
        decoder: "msgspec.msgpack.Decoder[Any]",
        on_message: Callable[[Any], None],
        on_end: Callable[[], None],
        limit: int = 1 << 31,
    ) -> None:
        sock.setblocking(False)
        self._poller, self._socket, self._channel = poller, sock, Channel(sock, decoder, limit)
        self._on_message, self._on_end = on_message, on_end
        self._unsent = b""
        self.open = True
        poller.add(sock.fileno(), self._handle)

    def send(self, message: object, descriptors: tuple[int, ...] = ()) -> None:
        if descriptors:
            # These are tiny. If one does not fit, the peer is stuck and will be replaced for that.
            with suppress(OSError):
                socket.send_fds(self._socket, [frame(message)], descriptors)
        elif self.open:
            waiting, self._unsent = bool(self._unsent), self._unsent + frame(message)
            self._flush(waiting)

    def _flush(self, waiting: bool) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = b""  # The read side reports the peer's end.
        if waiting != bool(self._unsent):
            self._poller.epoll.modify(self._socket, select.EPOLLIN | (select.EPOLLOUT if self._unsent else 0))

    def _handle(self, events: int) -> None:
        if events & select.EPOLLOUT:
            self._flush(True)
        self.drain()

    def drain(self) -> None:
        """Deal with what has arrived."""
        if not self.open:
            return
        try:
            messages = self._channel.receive()
        except (EOFError, ValueError):
            self.close()
            self._on_end()
            return
        for message in messages:
            if self.open:
                self._on_message(message)

    def wait_for_end(self, seconds: float) -> None:
        """Say that nothing more will come, and wait until the peer has gone."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(seconds)
            while self._socket.recv(65536):
                pass

    def close(self) -> None:
        if self.open:
            self.open = False
            self._poller.remove(self._socket.fileno())
            self._socket.close()
