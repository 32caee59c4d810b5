"""The disk cache, for what has no random access.

An entry is `ROOT/<source paths>/<source state>-<tag>/`, each part a hash. It is filled under another name and
then renamed, so an entry that exists is whole. One lock for each source makes concurrent runs take turns.

Hosts may share the cache, and have different files at one path. So an entry for another state of a source is
obsolete only if its record says that it was made from this host's folder, or if nobody has asked for it in a week.
"""

import errno
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from shmfeed.errors import DataError, UsageError, printable
from shmfeed.storage import in_use
from shmfeed.storage.files import SourceChangedError, StoredFile, renumbers

# Raise it whenever the same source and tag would be written differently.
FORMAT = 2
RECORD = "entry.json"
HASH_GLOB = "[0-9a-f]" * 32
# Smaller work is over before a line about it could be read, and there may be thousands of shards.
ANNOUNCED_BYTES = 16 << 20
FORGOTTEN_SECONDS = 7 * 24 * 3600
_BAR_LOCK = threading.RLock()


class Entry(NamedTuple):
    folder: Path
    label: str
    size: int
    #: Whether its source has changed or gone, as far as this host can tell.
    stale: bool


def root() -> Path:
    """The cache's folder, made if absent, and private to this user."""
    import platformdirs

    folder = Path(os.environ.get("SHMFEED_CACHE") or platformdirs.user_cache_dir("shmfeed"))
    folder = folder.expanduser().absolute()
    with _writing(folder, "the cache"):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        _require_own(folder)
        if folder.stat().st_mode & 0o077:
            # Closing a folder that has other uses, such as /tmp, would break them.
            only_ours = all(path.match(HASH_GLOB) or path.name == in_use.LOCK_FILE for path in folder.iterdir())
            if folder.stat().st_mode & stat.S_ISVTX or not only_ours:
                raise UsageError(
                    f"The cache must be private, but {folder} is open to others and has other uses. "
                    f"Set SHMFEED_CACHE to a folder of its own, such as {folder / 'shmfeed'}."
                )
            folder.chmod(0o700)
    return folder


def cached(files: Sequence[StoredFile], tag: str, label: str, size_hint: int, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` wrote for this state of `files` and this `tag`, written now if absent."""
    state = [file.identity() for file in files]
    home = root() / _hash([file.path for file in files])
    version = _hash([FORMAT, state])
    folder = home / f"{version}-{_hash(tag)}"
    with _writing(home.parent, label):
        home.mkdir(0o700, exist_ok=True)
        _require_own(home)
        in_use.hold(str(folder))
        if not folder.exists():
            with _lock(home):
                if not folder.exists():
                    origin = {"host": socket.gethostname(), "folder": _folder_number(files[0])}
                    _remove_obsolete(home, version, origin)
                    _require_space(home, label, size_hint)
                    with _draft(home) as draft:
                        fill(draft)
                        if [file.identity() for file in files] != state:
                            raise SourceChangedError(f"{label} changed while it was cached. Make the source again.")
                        (draft / RECORD).write_text(json.dumps({"label": label, "state": state, "origin": origin}))
                        _publish(draft, folder)
        _require_own(folder)
        # Its time tells other hosts that it is still wanted.
        with suppress(OSError):
            os.utime(folder)
    return folder


def progress(text: str, total: int | None = None, unit: str = "B", *, quiet: bool = False) -> Any:
    """One line on stderr, and under it a tqdm bar where that is a terminal. Use it in a `with`."""
    from tqdm import tqdm

    # tqdm's defaults start a thread and make a semaphore, and the template goes on to fork.
    # A subclass leaves the caller's own bars as they are.
    bar = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": _BAR_LOCK})
    if not quiet:
        print(f"shmfeed: {printable(text)}", file=sys.stderr, flush=True)
    return bar(total=total, unit=unit, unit_scale=True, leave=False, disable=quiet or None)


def entries() -> list[Entry]:
    found = []
    for record in sorted(root().glob(f"{HASH_GLOB}/{HASH_GLOB}-*/{RECORD}")):
        try:
            size = sum(path.stat().st_size for path in record.parent.rglob("*"))
            saved = json.loads(record.read_text())
            # Only the host that made it can see its source. An entry of an older format names none.
            elsewhere = "origin" in saved and saved["origin"]["host"] != socket.gethostname()
            now = _state_now([path for path, *_ in saved["state"]])
            current = record.parent.name.startswith(_hash([FORMAT, now]))
            stale = not current and (not elsewhere or _is_forgotten(record.parent))
            found.append(Entry(record.parent, saved["label"], size, stale))
        except (OSError, ValueError, KeyError, TypeError):
            found.append(Entry(record.parent, "a damaged entry", 0, True))
    return found


def remove(chosen: Sequence[Entry]) -> list[Entry]:
    """Delete entries and the drafts that a crash left, and return the entries that went. What is in use stays."""
    from filelock import Timeout

    with _writing(root(), "the cache"):
        removed = [entry for entry in chosen if _remove(entry.folder)]
        for draft in root().glob(f"{HASH_GLOB}/draft-*"):
            with suppress(Timeout), _lock(draft.parent).acquire(timeout=0):
                _remove(draft)
    return removed


def _hash(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _state_now(paths: Sequence[str]) -> list[Any] | None:
    try:
        return [StoredFile.at(path).identity() for path in paths]
    except DataError:
        return None


def _folder_number(file: StoredFile) -> int | None:
    """Tells apart the folders that containers of one host have mounted at one path."""
    status = os.stat(os.path.dirname(file.path))
    return None if renumbers(status.st_dev) else status.st_ino


def _remove_obsolete(home: Path, version: str, origin: dict[str, Any]) -> None:
    for other in home.glob("*-*"):
        if other.name.startswith((version, f"{_draft_prefix()}{os.getpid()}-")):
            continue
        # Another host's draft may be alive: on some network file systems, a lock holds on one host alone.
        if other.name.startswith(_draft_prefix()) or _origin_of(other) == origin or _is_forgotten(other):
            _remove(other)


def _origin_of(folder: Path) -> Any:
    try:
        return json.loads((folder / RECORD).read_text())["origin"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_forgotten(folder: Path) -> bool:
    try:
        return folder.stat().st_mtime < time.time() - FORGOTTEN_SECONDS
    except FileNotFoundError:
        return False


def _draft_prefix() -> str:
    return f"draft-{_hash(socket.gethostname())[:8]}-"


def _lock(home: Path) -> Any:
    from filelock import FileLock

    # One object for each path makes it re-entrant: filling one entry may need another of the same source.
    return FileLock(home / "lock", mode=0o600, is_singleton=True)


def _require_own(path: Path) -> None:
    if {path.lstat().st_uid, path.stat().st_uid} != {os.geteuid()}:
        raise UsageError(
            f"The cache folder {path} belongs to another user, who could change the data in it. "
            "Set SHMFEED_CACHE to a folder of your own."
        )


def _require_space(home: Path, label: str, size: int) -> None:
    if size > (free := shutil.disk_usage(home).free):
        raise DataError(
            f"Caching {label} takes {size:,} bytes, but {home.parent} has {free:,} free. "
            "Make room (shmfeed cache --clear), or set SHMFEED_CACHE to a folder on a larger disk."
        )


@contextmanager
def _writing(folder: Path, label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or error
        raise DataError(
            f"Cannot write {label} in {folder}: {cause}. "
            "Make room (shmfeed cache --clear), or set SHMFEED_CACHE to another folder."
        ) from error


@contextmanager
def _draft(home: Path) -> Iterator[Path]:
    draft = tempfile.mkdtemp(prefix=f"{_draft_prefix()}{os.getpid()}-", dir=home)
    with removed_afterwards(draft):
        yield Path(draft)


@contextmanager
def removed_afterwards(path: str) -> Iterator[None]:
    """Delete whatever is at `path` when the block ends, even if it ends by SIGKILL."""
    # The shell waits for a line, or for the end of its input, which this process's death brings.
    command = ["/bin/sh", "-c", 'read _; exec rm -rf -- "$1"', "sh", path]
    quiet = subprocess.DEVNULL
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        yield
    finally:
        shell.communicate(b"\n")


def _publish(draft: Path, folder: Path) -> None:
    # Without this, a power cut could keep the new name and lose the contents.
    for path in draft.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    try:
        draft.rename(folder)
    except OSError:
        # Another host, which our lock did not reach, may have been quicker.
        if not folder.exists():
            raise


def _remove(folder: Path) -> bool:
    """Unless it is in use. It is renamed first, so that a removal cut short leaves nothing that looks whole."""
    doomed = folder.with_name(_draft_prefix() + os.urandom(8).hex())
    with in_use.unused(str(folder)) as unused, suppress(FileNotFoundError):
        if not unused:
            return False
        folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)
    return True
