"""Who is at the other end of a Unix socket, and news of its file."""

import os
import socket
import struct

from shmfeed.linux.processes import libc

IN_ATTRIB, IN_MOVE_SELF = 0x4, 0x800


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The pid and user of a socket's other end. The pid is 0 where that is in another PID namespace."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def file_watcher() -> int:
    """A descriptor that becomes readable when a watched file is moved or removed, or -1."""
    return int(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def watch(watcher: int, path: str, *, is_folder: bool) -> bool:
    # Removing a file changes an attribute of it: its count of links.
    events = IN_MOVE_SELF if is_folder else IN_MOVE_SELF | IN_ATTRIB
    return bool(libc.inotify_add_watch(watcher, os.fsencode(path), events) >= 0)
