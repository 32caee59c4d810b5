"""A file that is lost, changed or on failing storage is an error that `skip` does not cover. Nothing else is."""

import ctypes
import errno
import os
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from PIL import Image
from support import until

import shmfeed
from shmfeed.formats import library
from shmfeed.formats.unpack import unpacked
from shmfeed.storage import files as stored
from shmfeed.storage.files import SourceChangedError, StoredFile

VALUES = np.random.default_rng(0).integers(0, 200, (64, 32, 128), np.uint8)


def hdf5(**options):
    def write(folder, values):
        with h5py.File(folder / "data", "w") as file:
            file.create_dataset("x", data=values, **options)

    return write, lambda folder: shmfeed.arrays(folder / "data")


def write_npy(folder, values):
    with open(folder / "data", "wb") as file:
        np.save(file, values)


def write_virtual(folder, values):
    hdf5()[0](folder, values)
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:, ::2] = h5py.VirtualSource("data", "x", values.shape)[:, ::2]
    with h5py.File(folder / "view", "w") as file:
        file.create_virtual_dataset("x", layout)


def write_external(folder, values):
    values.tofile(folder / "data")
    with h5py.File(folder / "view", "w") as file:
        file.create_dataset("x", values.shape, values.dtype, external=[("data", 0, values.nbytes)])


#: How to write the file `data`, and how to make a source that reads it.
ROUTES = {
    "contiguous": (write_npy, lambda folder: shmfeed.arrays(folder / "data")),
    "memmap": (write_npy, lambda folder: shmfeed.rows(np.load(folder / "data", "r"))),
    "strided": (write_npy, lambda folder: shmfeed.rows(np.load(folder / "data", "r")[:, ::2])),
    "plain chunks": hdf5(chunks=(8, 32, 128)),
    "gzip": hdf5(chunks=(8, 32, 128), compression="gzip"),
    "lzf": hdf5(chunks=(8, 32, 128), compression="lzf"),
    "virtual": (write_virtual, lambda folder: shmfeed.arrays(folder / "view")),
    "external": (write_external, lambda folder: shmfeed.arrays(folder / "view")),
    "image": (
        lambda folder, values: Image.fromarray(values[0]).save(folder / "data", "BMP"),
        lambda folder: shmfeed.images([folder / "data"], size=(4, 4)),
    ),
}


def read(source):
    """As a new worker would, with no file open."""
    stored.close_all()
    library.close_all()
    return source.columns[0].read(np.arange(len(source)))


def made(route, folder):
    write, make = ROUTES[route]
    write(folder, VALUES)
    return make(folder)


def disguise(path, original):
    """Give a file another's modification time, and a later change time."""
    until(lambda: os.utime(path, ns=(0, original.st_mtime_ns)) or path.stat().st_ctime_ns > original.st_ctime_ns)


def replace_last_byte(path):
    other, data = path.with_name("other"), path.read_bytes()
    other.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    disguise(other, path.stat())
    other.replace(path)


def rewrite_in_place(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    disguise(path, before)


HARMS = {
    "deleted": os.unlink,
    "truncated": lambda path: os.truncate(path, 100),
    "replaced by a folder": lambda path: path.unlink() or path.mkdir(),
    "replaced by a pipe": lambda path: path.unlink() or os.mkfifo(path),
    "replaced with the same size and time": replace_last_byte,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_lost_or_changed_file_is_no_samples_fault(tmp_path, route, harm):
    source = made(route, tmp_path)
    HARMS[harm](tmp_path / "data")
    with pytest.raises(SourceChangedError, match="/data"):
        read(source)


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "image"])
def test_a_rewrite_that_restores_the_time_is_seen(tmp_path, route):
    source = made(route, tmp_path)
    rewrite_in_place(tmp_path / "data")
    with pytest.raises(SourceChangedError, match="/data was rewritten"):
        read(source)


@pytest.mark.parametrize("route", ROUTES)
def test_new_permissions_and_links_change_nothing(tmp_path, route):
    source, path = made(route, tmp_path), tmp_path / "data"
    expected, before = read(source), path.stat()
    os.link(path, tmp_path / "backup")
    until(lambda: path.chmod(0o400) or path.stat().st_ctime_ns > before.st_ctime_ns)
    assert (read(source) == expected).all()


@pytest.mark.parametrize(("call", "number"), [("open", errno.EACCES), ("fstat", errno.ESTALE), ("read", errno.EIO)])
@pytest.mark.parametrize("route", ["contiguous", "plain chunks", "gzip", "image"])
def test_a_refusal_by_the_system_is_no_samples_fault(tmp_path, monkeypatch, route, call, number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    source = made(route, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SourceChangedError, match=os.strerror(number)):
        for name in ("read", "pread", "preadv") if call == "read" else (call,):
            patch.setattr(os, name, fail)
        read(source)


def test_skip_does_not_hide_deleted_shards(tmp_path):
    shards = [tmp_path / f"{number}.npy" for number in range(2 * stored.MAX_OPEN)]
    for path in shards:
        np.save(path, VALUES[:2])
    with shmfeed.start(shmfeed.Pipeline(shmfeed.arrays(shards), 16, shuffle=True, on_error="skip")) as feed:
        assert sum(map(len, feed)) == 2 * len(shards)
        for path in shards[::2]:
            path.unlink()
        with pytest.raises(shmfeed.DataError, match=r"\.npy was removed"):
            for _ in range(1000):
                assert sum(map(len, feed)) == 2 * len(shards)


def test_a_memmap_whose_file_was_replaced_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    mapped = np.load(tmp_path / "a.npy", "r")
    np.save(tmp_path / "b.npy", VALUES + 1)
    os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    with pytest.raises(shmfeed.UsageError, match=r"a\.npy was truncated or replaced"):
        shmfeed.rows(mapped)


def test_a_new_inode_number_alone_is_a_change_only_where_numbers_last(tmp_path, monkeypatch):
    write_npy(tmp_path, VALUES)
    now = StoredFile.at(str(tmp_path / "data"))
    earlier = replace(now, inode=now.inode + 1)
    monkeypatch.setattr(stored, "renumbers", lambda device: False)
    with pytest.raises(SourceChangedError):
        earlier.check()
    monkeypatch.setattr(stored, "renumbers", lambda device: True)
    earlier.check()
    assert earlier.identity() == now.identity()
    for other in (replace(earlier, ctime_ns=0), replace(earlier, head=0)):
        for check in (other.check, other.check_path):
            with pytest.raises(SourceChangedError):
                check()


# It shows one folder at another with fixed times, and fails past a file's first pages while `failing` exists.
FILE_SYSTEM = """
import errno, os, sys, fuse
real, point = sys.argv[1:]
class Shown(fuse.Operations):
    def getattr(self, path, handle=None):
        status = os.stat(real + path)
        return {"st_mode": status.st_mode, "st_size": status.st_size, "st_nlink": 1, "st_mtime": 1e9}
    def read(self, path, size, offset, handle):
        if os.path.exists(real + "/failing") and path == "/data" and offset + size > 4096:
            raise fuse.FuseOSError(errno.EIO)
        with open(real + path, "rb") as file:
            return os.pread(file.fileno(), size, offset)
fuse.FUSE(Shown(), point, foreground=True, ro=True, entry_timeout=0, attr_timeout=0)
"""


@pytest.fixture
def mounted(tmp_path):
    """A folder, and a FUSE mount of it."""
    real, point = tmp_path / "real", tmp_path / "point"
    real.mkdir(), point.mkdir()
    if os.geteuid():
        pytest.skip("needs root")
    with subprocess.Popen([sys.executable, "-c", FILE_SYSTEM, real, point], stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: point.is_mount() or server.poll() is not None)
            if not point.is_mount():
                pytest.skip("needs fusepy, libfuse2 and leave to mount")
            # Device numbers are used again.
            stored.renumbers.cache_clear()
            yield real, point
        finally:
            stored.close_all()
            library.close_all()
            ctypes.CDLL(None).umount2(bytes(point), 2)  # MNT_DETACH
            server.kill()
            stored.renumbers.cache_clear()


def renumber(path):
    """Remounting makes the kernel forget files that are not open, as memory pressure does."""
    before = path.stat().st_ino
    stored.close_all()
    library.close_all()
    remount = ctypes.CDLL(None).mount
    until(lambda: remount(None, bytes(path.parent), None, 32 | 1, None) == 0 and path.stat().st_ino != before)


@pytest.mark.parametrize("route", ["contiguous", "gzip", "lzf", "virtual", "image"])
def test_a_fuse_mount_may_renumber_its_files(mounted, route):
    (real, point), (write, make) = mounted, ROUTES[route]
    write(real, VALUES)
    source = make(point)
    expected = read(source)
    renumber(point / "data")
    assert (read(source) == expected).all()


def test_a_fuse_mount_keeps_its_cache_entries_until_the_contents_differ(mounted):
    real, point = mounted
    write_npy(real, np.asfortranarray(VALUES))
    source = shmfeed.arrays(point / "data")
    copy = unpacked(source.columns[0].shards[0])
    renumber(point / "data")
    assert unpacked(shmfeed.arrays(point / "data").columns[0].shards[0]).origin() == copy.origin()
    write_npy(real, np.asfortranarray(VALUES + 1))
    with pytest.raises(SourceChangedError):
        read(source)
    assert (read(shmfeed.arrays(point / "data")[1:]) == VALUES[1:] + 1).all()


@pytest.mark.parametrize("route", ["contiguous", "plain chunks", "gzip", "lzf", "virtual", "external", "image"])
def test_failing_storage_is_no_samples_fault(mounted, route):
    (real, point), (write, make) = mounted, ROUTES[route]
    write(real, VALUES)
    source = make(point)
    (real / "failing").touch()
    with pytest.raises(SourceChangedError):
        read(source)


def test_skip_does_not_hide_failing_storage_behind_a_mapping(mounted):
    real, point = mounted
    write_npy(real, np.zeros((1 << 17, 64), np.uint8))
    pipeline = shmfeed.Pipeline(shmfeed.arrays(point / "data"), 4, shuffle=True, on_error="skip")
    with shmfeed.start(pipeline, workers=1) as feed:
        (real / "failing").touch()
        # Opening a file again drops its cached pages.
        (point / "data").open().close()
        with pytest.raises(shmfeed.DataError, match="/data"):
            for _ in feed:
                assert feed.stats().skipped == 0
