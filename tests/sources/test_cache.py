import errno
import os
import pickle
import socket
import subprocess
import sys
import time
import tracemalloc

import h5py
import numpy as np
import pytest
from array_checks import array_of, assert_same, read
from support import run, script

import shmfeed
from shmfeed.formats import unpack
from shmfeed.formats.unpack import unpacked
from shmfeed.storage import cache
from shmfeed.storage import files as stored
from shmfeed.storage.files import SourceChangedError, StoredFile

FILLER = """
import sys
from shmfeed.storage.cache import cached
from shmfeed.storage.files import StoredFile

def fill(folder):
    (folder / "data").write_text("half")
    print("filling", flush=True)
    sys.stdin.readline()
    (folder / "data").write_text("whole")

print("asking", flush=True)
print((cached([StoredFile.at(sys.argv[1])], "tag", "label", 0, fill) / "data").read_text())
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_text("one")
    return tmp_path / "source"


def copy_of(source, tag="tag", size=0, fill=None):
    fill = fill or (lambda folder: (folder / "data").write_text(source.read_text()))
    return cache.cached([StoredFile.at(str(source))], tag, "the source", size, fill)


def start_filler(source):
    pipe = subprocess.PIPE
    process = subprocess.Popen([sys.executable, "-c", FILLER, source], stdin=pipe, stdout=pipe, text=True)
    assert process.stdout.readline() == "asking\n"
    return process


def test_an_entry_is_filled_once_for_each_tag(source):
    first = copy_of(source)
    assert copy_of(source, fill=lambda folder: pytest.fail("filled again")) == first
    assert copy_of(source, "other") != first
    assert first.exists()


def test_a_rewrite_that_keeps_size_and_mtime_is_seen_and_old_entries_go(source):
    old, before = [copy_of(source), copy_of(source, "other")], source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_text("two")
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [entry.stale for entry in cache.entries()] == [True, True]
    assert (copy_of(source) / "data").read_text() == "two"
    assert not any(folder.exists() for folder in old)


def test_hosts_with_their_own_files_at_one_path_keep_their_own_entries(source, monkeypatch):
    folders = {}
    for host in ("one", "two"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        source.with_name(host).write_text(host)
        os.utime(source.with_name(host), (0, 0))
        source.with_name(host).replace(source)
        folders[host] = copy_of(source)
    assert [(folder / "data").read_text() for folder in folders.values()] == ["one", "two"]
    assert [entry.stale for entry in cache.entries()] == [False, False]
    os.utime(folders["one"], (0, time.time() - cache.FORGOTTEN_SECONDS - 1))
    assert [entry.folder for entry in cache.entries() if entry.stale] == [folders["one"]]
    copy_of(source, "other")
    assert [folder.exists() for folder in folders.values()] == [False, True]


def test_containers_with_their_own_folders_at_one_path_keep_their_own_entries(tmp_path):
    folders = []
    for name in ("one", "two", "one"):
        (tmp_path / name).mkdir(exist_ok=True)
        if not (tmp_path / name / "source").exists():
            (tmp_path / name / "source").write_text(name)
        (tmp_path / "mounted").symlink_to(name)
        folders.append(copy_of(tmp_path / "mounted/source"))
        (tmp_path / "mounted").unlink()
    assert [(folder / "data").read_text() for folder in folders] == ["one", "two", "one"]


def test_hosts_that_see_one_file_share_its_entry(source, monkeypatch):
    first = copy_of(source)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert copy_of(source, fill=lambda folder: pytest.fail("filled again")) == first


def test_hosts_whose_locks_do_not_meet_leave_each_others_drafts_alone(source, monkeypatch):
    def fill(folder):
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "another")
            copy_of(source)
        (folder / "data").write_text("one")

    assert (copy_of(source, fill=fill) / "data").read_text() == "one"


def test_an_entry_stays_while_another_process_uses_it(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("x\n1\n2\n")
    user = """
        import sys, shmfeed
        source = shmfeed.table(sys.argv[1], "x")
        print(flush=True), input()
        with shmfeed.start(shmfeed.Pipeline(source, 2, shuffle=False), workers=1) as feed:
            print(next(iter(feed)).astype(int).tolist())
    """
    with script(user, path) as process:
        process.stdout.readline()
        (old,) = cache.entries()
        path.write_text("x\n3\n4\n5\n")
        shmfeed.table(path, "x")
        assert cache.remove([old]) == []
        assert process.communicate("\n")[0] == "[1, 2]\n"
    assert cache.remove([old]) == [old]


def test_a_server_keeps_its_entries_after_their_maker_has_gone(tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n2\n")
    maker = "import pickle, sys, shmfeed; print(pickle.dumps(shmfeed.table(sys.argv[1], 'x')).hex())"
    source = pickle.loads(bytes.fromhex(run(maker, tmp_path / "a.csv")))
    with shmfeed.start(shmfeed.Pipeline(source, 2, shuffle=False), workers=1) as feed:
        assert cache.remove(cache.entries()) == []
        cleared = subprocess.check_output([sys.executable, "-m", "shmfeed", "cache", "--clear"], text=True)
        assert "Deleted 0 entries" in cleared and "Kept 1 entry" in cleared
        assert next(iter(feed)).tolist() == [1, 2]


def test_a_source_that_changes_while_it_is_cached_leaves_no_entry(source, root):
    with pytest.raises(SourceChangedError):
        copy_of(source, fill=lambda folder: source.write_text("longer"))
    assert not list(root.glob("*/*-*"))


def test_concurrent_runs_share_one_fill(source):
    first = start_filler(source)
    assert first.stdout.readline() == "filling\n"
    others = [start_filler(source) for _ in range(2)]
    assert [process.communicate("\n")[0] for process in (first, *others)] == ["whole\n"] * 3


def test_a_killed_fill_leaves_nothing(source, root):
    with start_filler(source) as process:
        assert process.stdout.readline() == "filling\n"
        cache.remove(cache.entries())
        assert len(list(root.glob("*/draft-*/data"))) == 1
        process.kill()
    while list(root.glob("*/*-*")):
        time.sleep(0.01)
    assert (copy_of(source) / "data").read_text() == "one"


def test_too_little_space_is_an_error_before_or_while_filling(source, root):
    def fill(folder):
        (folder / "data").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(shmfeed.DataError, match=r"takes 1,152,.* free.*SHMFEED_CACHE"):
        copy_of(source, size=2**60, fill=lambda folder: pytest.fail("filled"))
    with pytest.raises(shmfeed.DataError, match="the disk is full"):
        copy_of(source, fill=fill)
    assert not list(root.glob("*/*-*"))


def test_the_cache_is_private_and_another_users_is_refused(source, root, monkeypatch):
    root.mkdir(0o755)
    copy_of(source)
    assert root.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: root.stat().st_uid + 1)
    with pytest.raises(shmfeed.UsageError, match="belongs to another user"):
        copy_of(source)


def test_a_folder_with_other_uses_is_never_closed_to_others(source, root):
    (root / "theirs").mkdir(parents=True)
    root.chmod(0o755)
    with pytest.raises(shmfeed.UsageError, match="a folder of its own"):
        copy_of(source)
    assert root.stat().st_mode & 0o777 == 0o755


def test_clearing_touches_only_entries(source, root):
    copy_of(source)
    (root / "mine/draft-1").mkdir(parents=True)
    cache.remove(cache.entries())
    assert [path.relative_to(root).as_posix() for path in root.glob("*/*-*")] == ["mine/draft-1"]


def test_a_copy_keeps_its_name_and_its_loss_is_explained(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.eye(4))
    array = array_of(tmp_path / "a.npz")
    copy = unpacked(array)
    assert copy.verbatim and copy.mappable_bytes
    assert (copy.label, copy.path) == (array.label, array.path)
    cache.remove(cache.entries())
    stored.close_all()
    with pytest.raises(SourceChangedError, match=r"cached copy of .*a\.npz"):
        read(copy)


@pytest.mark.parametrize("name", ["fortran.npy", "tall_chunks.h5"])
def test_unpacking_takes_a_few_pieces_of_memory_whatever_the_layout(tmp_path, monkeypatch, name):
    values = np.random.default_rng(0).integers(9, size=(4000, 32, 32), dtype="i4")
    if name.endswith("npy"):
        np.save(tmp_path / name, np.asfortranarray(values))
    else:
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("x", data=values, chunks=(4000, 4, 2), compression=1)
    array = array_of(tmp_path / name)
    cache.progress("", quiet=True)
    monkeypatch.setattr(unpack, "PIECE_BYTES", values.nbytes // 32)
    tracemalloc.start()
    try:
        copy = unpacked(array)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * unpack.PIECE_BYTES
    assert_same(read(copy), values)


def test_progress_is_one_line_where_stderr_is_no_terminal(capsys):
    with cache.progress("Unpacking \x1b[2J", 10) as bar:
        bar.update(10)
    assert capsys.readouterr().err == "shmfeed: Unpacking \\x1b[2J\n"
