"""The runtime folder, where named servers listen. Only its owner can enter it."""

import os
import re
import socket
import stat
import sys
from contextlib import suppress

from shmfeed.errors import ServerError, UsageError


def check_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,47}", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a server. Use a plain word: up to 48 letters, digits, '_' and '-'.")
    return name


class Folder:
    """The folder, held open: what was checked is what is used, and socket paths stay under 107 bytes."""

    def __init__(self, path: str | None = None) -> None:
        if sys.platform != "linux":
            raise UsageError(f"shmfeed needs Linux, but this is {sys.platform}. Use WSL 2, a container, or workers=0.")
        # Not XDG_RUNTIME_DIR: a daemon, a Slurm step and a login shell would each see another.
        chosen = path or os.environ.get("SHMFEED_RUNTIME_DIR") or f"/tmp/shmfeed-{os.geteuid()}"
        self.path = os.path.abspath(chosen)
        self.descriptor = self._open()

    def _open(self) -> int:
        remedy = "Set SHMFEED_RUNTIME_DIR to a folder of your own with mode 0700."
        try:
            os.makedirs(self.path, 0o700, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            raise ServerError(f"Cannot use the runtime folder {self.path}: {error.strerror}. {remedy}") from None
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            os.close(descriptor)
            raise ServerError(
                f"The runtime folder {self.path} (user {status.st_uid}, mode {stat.S_IMODE(status.st_mode):04o}) "
                f"could be written by another user. {remedy}"
            )
        if status.st_mode & 0o077:
            os.fchmod(descriptor, 0o700)
        return descriptor

    def renew(self) -> None:
        """Go by the path again, since a cleaner of temporary files may have removed the folder that is held."""
        descriptor = self._open()
        os.dup2(descriptor, self.descriptor, inheritable=False)
        os.close(descriptor)

    def __truediv__(self, name: str) -> str:
        return f"/proc/self/fd/{self.descriptor}/{name}"

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.descriptor)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.descriptor)

    def dial(self, name: str) -> socket.socket | None:
        """A connection to that server, or None if it is not running."""
        self.renew()
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(self / f"{check_name(name)}.sock")
        except (FileNotFoundError, ConnectionRefusedError):
            sock.close()
            return None
        return sock

    def servers(self) -> list[str]:
        """The names of the servers that are running."""
        names = []
        for entry in sorted(os.listdir(self.descriptor)):
            with suppress(UsageError):
                if entry.endswith(".sock") and (sock := self.dial(entry.removesuffix(".sock"))):
                    sock.close()
                    names.append(entry.removesuffix(".sock"))
        return names
