"""The disk cache, for what has no random access.

An entry is `ROOT/<source paths>/<source state>-<tag>/`, each part a hash. It is filled under another name and
then renamed, so an entry that exists is whole. One lock for each source makes concurrent runs take turns.
"""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from shmfeed.errors import DataError, UsageError, printable
from shmfeed.sources import unpack
from shmfeed.sources.array import Array
from shmfeed.sources.stored import SourceChangedError, StoredFile

# Raise it whenever the same source and tag would be written differently.
FORMAT = 1
RECORD = "entry.json"
HASH_GLOB = "[0-9a-f]" * 32
# Smaller work is over before a line about it could be read, and there may be thousands of shards.
ANNOUNCED_BYTES = 16 << 20
_BAR_LOCK = threading.RLock()


class Entry(NamedTuple):
    folder: Path
    label: str
    size: int
    #: Whether its source has changed or gone, so that it will never be used again.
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
            if folder.stat().st_mode & stat.S_ISVTX or not all(p.match(HASH_GLOB) for p in folder.iterdir()):
                raise UsageError(
                    f"The cache must be private, but {folder} is open to others and has other uses. "
                    f"Set SHMFEED_CACHE to a folder of its own, such as {folder / 'shmfeed'}."
                )
            folder.chmod(0o700)
    return folder


def cached(files: Sequence[StoredFile], tag: str, label: str, size_hint: int, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` wrote for this state of `files` and this `tag`, written now if absent."""
    state = _state(files)
    home = root() / _hash([file.path for file in files])
    version = _hash([FORMAT, state])
    folder = home / f"{version}-{_hash(tag)}"
    with _writing(home.parent, label):
        home.mkdir(0o700, exist_ok=True)
        _require_own(home)
        if not folder.exists():
            with _lock(home):
                if not folder.exists():
                    for other in home.glob("*-*"):
                        if not other.name.startswith((version, f"draft-{os.getpid()}-")):
                            _remove(other)
                    _require_space(home, label, size_hint)
                    with _draft(home) as draft:
                        fill(draft)
                        if _state(files) != state:
                            raise _changed(label)
                        (draft / RECORD).write_text(json.dumps({"label": label, "state": state}))
                        _publish(draft, folder)
        _require_own(folder)
    return folder


def unpacked(array: Array) -> Array:
    """A copy of `array` in the cache, whose rows are cheap to read alone: `Contiguous` unless ragged."""
    files, tag = array.origin()
    if not files:
        raise UsageError(f"{array.label} has no file, so it cannot be cached. Save it to one.")
    size = sum(file.size for file in files) if array.dtype.hasobject else len(array) * array.row_bytes

    def fill(folder: Path) -> None:
        total = len(array) if array.dtype.hasobject else size
        text, unit = f"Unpacking {array.label} to the cache, once", " rows" if array.dtype.hasobject else "B"
        with progress(text, total, unit, quiet=size < ANNOUNCED_BYTES) as bar:
            unpack.write(array, folder, bar.update)

    return unpack.reader(array, cached(files, tag, array.label, size, fill))


def progress(text: str, total: int | None = None, unit: str = "B", *, quiet: bool = False) -> Any:
    """One line on stderr, and under it a tqdm bar where that is a terminal. Use it in a `with`."""
    from tqdm import tqdm

    # tqdm's defaults start a thread and make a semaphore, and the template goes on to fork.
    tqdm.monitor_interval = 0
    tqdm.set_lock(_BAR_LOCK)
    if not quiet:
        print(f"shmfeed: {printable(text)}", file=sys.stderr, flush=True)
    return tqdm(total=total, unit=unit, unit_scale=True, leave=False, disable=quiet or None)


def entries() -> list[Entry]:
    found = []
    for record in sorted(root().glob(f"{HASH_GLOB}/{HASH_GLOB}-*/{RECORD}")):
        try:
            size = sum(path.stat().st_size for path in record.parent.rglob("*"))
            saved = json.loads(record.read_text())
            now = [_state_of(path) for path, *_ in saved["state"]]
            stale = not record.parent.name.startswith(_hash([FORMAT, now]))
            found.append(Entry(record.parent, saved["label"], size, stale))
        except (OSError, ValueError, KeyError, TypeError):
            found.append(Entry(record.parent, "a damaged entry", 0, True))
    return found


def remove(chosen: Sequence[Entry]) -> None:
    """Delete entries, and the drafts that a machine's crash left. A draft that is being filled stays."""
    from filelock import Timeout

    with _writing(root(), "the cache"):
        for entry in chosen:
            _remove(entry.folder)
        for draft in root().glob(f"{HASH_GLOB}/draft-*"):
            with suppress(Timeout), _lock(draft.parent).acquire(timeout=0):
                _remove(draft)


def _hash(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def _state_of(path: str) -> list[Any]:
    try:
        status = os.stat(path)
    except OSError:
        return [path]
    # A rewrite can keep the size and restore the mtime, but not the ctime.
    return [path, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns]


def _state(files: Sequence[StoredFile]) -> list[list[Any]]:
    state = [_state_of(file.path) for file in files]
    for file, now in zip(files, state, strict=True):
        if now[1:4] != [file.size, file.mtime_ns, file.inode]:
            raise _changed(file.path)
    return state


def _changed(name: str) -> SourceChangedError:
    return SourceChangedError(f"{name} was changed or deleted after its source was made. Make the source again.")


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
    draft = tempfile.mkdtemp(prefix=f"draft-{os.getpid()}-", dir=home)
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
    draft.rename(folder)


def _remove(folder: Path) -> None:
    """Renamed first, so that a removal cut short leaves nothing that looks whole."""
    doomed = folder.with_name(f"draft-{os.urandom(8).hex()}")
    with suppress(FileNotFoundError):
        folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)
