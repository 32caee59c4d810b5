"""A named server's place in the runtime folder: the lock that holds its name, and the socket that clients dial."""

import fcntl
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from shmfeed.errors import ServerError, UsageError
from shmfeed.linux import sockets
from shmfeed.runtime import Folder
from shmfeed.server.link import Poller

BACKLOG = 256
# A cleaner gets this long to finish, or it would fail on the files that are made anew.
PAUSE_SECONDS = 0.5


class Door:
    """A cleaner of temporary files may remove either, or the whole folder. They are then made again."""

    def __init__(self, folder: Folder, name: str, poller: Poller) -> None:
        self._folder, self._name, self._poller = folder, name, poller
        #: When the files are next to be looked at, or None while the kernel watches them.
        self.due: float | None = None
        self._watcher = sockets.file_watcher()
        if self._watcher >= 0:
            poller.add(self._watcher, self._disturbed)
        #: The lock and the socket, by their names in the folder.
        self._files: dict[str, os.stat_result] = {}
        self._listener = self._listen()

    def __enter__(self) -> "Door":
        return self

    def __exit__(self, *_: object) -> None:
        # A file that was removed may by now be another server's.
        for name in filter(self._is_ours, self._files):
            self._folder.remove(name)

    def open(self, admit: Callable[[socket.socket], None]) -> None:
        """Let in those who dial, and those who have been waiting."""
        self._admit = admit
        self._poller.add(self._listener.fileno(), self._accept)
        self.due = time.monotonic()

    def look(self) -> None:
        """Claim the name again if need be. Where that raises, another look is due."""
        self.due = time.monotonic() + PAUSE_SECONDS
        if not self._is_reachable():
            self._folder.renew()
            old, self._listener = self._listener, self._listen()
            self._poller.remove(old.fileno())
            old.close()
            self._poller.add(self._listener.fileno(), self._accept)
        # A user has only so many watchers. Without one, the files are looked at again and again.
        if all(map(self._watch, (".", *self._files))) and self._is_reachable():
            self.due = None

    def _watch(self, name: str) -> bool:
        return sockets.watch(self._watcher, self._folder / name, is_folder=name == ".")

    def _disturbed(self, _: int) -> None:
        os.read(self._watcher, 65536)
        self.due = time.monotonic() + PAUSE_SECONDS

    def _accept(self, _: int) -> None:
        with suppress(BlockingIOError, ConnectionError):
            self._admit(self._listener.accept()[0])

    def _listen(self) -> socket.socket:
        lock_name, socket_name = f"{self._name}.lock", f"{self._name}.sock"
        try:
            if not self._is_ours(lock_name):
                self._files[lock_name] = os.fstat(self._lock(lock_name))
            self._folder.remove(socket_name)
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            listener.bind(self._folder / socket_name)
            listener.listen(BACKLOG)
            self._files = {socket_name: os.stat(self._folder / socket_name), lock_name: self._files[lock_name]}
        except OSError as error:
            raise ServerError(
                f"Cannot listen in {self._folder.path}: {error.strerror}. Set SHMFEED_RUNTIME_DIR to another folder."
            ) from None
        return listener

    def _lock(self, name: str) -> int:
        """The lock shows who owns a name, since a socket file outlives a crash. It is held until the process ends."""
        while True:
            lock = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                raise UsageError(
                    f"The name {self._name!r} is in use by a running server. "
                    f"Choose another, or run: shmfeed stop {self._name}"
                ) from None
            # A server that was just leaving may have unlinked the file that we locked.
            if os.fstat(lock).st_nlink:
                return lock
            os.close(lock)

    def _is_ours(self, name: str) -> bool:
        try:
            return name in self._files and os.path.samestat(self._files[name], os.stat(f"{self._folder.path}/{name}"))
        except OSError:
            return False

    def _is_reachable(self) -> bool:
        return all(map(self._is_ours, self._files))
