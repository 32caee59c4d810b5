import os
import pickle
import resource
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from array_checks import array_of, assert_reads, assert_same, leave_edges_unfiltered, needs_h5py, read

import shmfeed
from shmfeed.formats import audit, chunk_table, chunked, hdf5, library, unpack, virtual
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.stitched import Stitched
from shmfeed.formats.unpack import unpacked
from shmfeed.storage import cache
from shmfeed.storage import files as stored
from shmfeed.storage.files import SourceChangedError
from shmfeed.storage.streams import Plain

DATA = np.random.default_rng(0).integers(1000, size=(40, 6, 5), dtype="i2")


@pytest.fixture(autouse=True)
def closed_files():
    yield
    library.close_all()


def write(path, data=DATA, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, **options)
    return path


def spoil(path, corner):
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info_by_coord(corner)
    with open(path, "r+b") as raw:
        raw.seek(chunk.byte_offset + chunk.size // 2)
        raw.write(b"\xde\xad\xbe\xef")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("written", [np.s_[:], np.s_[:8], np.s_[:, :2], np.s_[:8, :2, :2], np.s_[8:16, 2:4, :2]])
@pytest.mark.parametrize("maxshape", [(40, None, 5), (50, 9, None)])
def test_an_unlimited_axis_need_not_be_the_first(tmp_path, maxshape, written, libver):
    expected = np.zeros_like(DATA)
    expected[written] = DATA[written]
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("x", DATA.shape, DATA.dtype, chunks=(8, 2, 2), maxshape=maxshape)[written] = DATA[written]
    assert not needs_h5py(assert_reads(tmp_path / "a.h5", "x", expected))


@pytest.mark.parametrize("chunks", [(16, 6, 5), (8, 4, 5), (16, 4, 2)])
def test_edge_chunks_may_skip_the_filters(tmp_path, chunks):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk(chunks)
    plist.set_shuffle()
    plist.set_deflate(4)
    leave_edges_unfiltered(plist)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I16LE, h5py.h5s.create_simple(DATA.shape), plist)
        file["x"][...] = DATA
    assert not needs_h5py(assert_reads(tmp_path / "a.h5", "x", DATA))


def test_a_corrupt_edge_chunk_of_full_size_is_not_taken_for_an_unfiltered_one(tmp_path):
    path = write(tmp_path / "a.h5", chunks=(16, 6, 5), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((32, 0, 0), DATA[:16].tobytes())
    with pytest.raises(shmfeed.DataError, match="corrupt chunk in rows 32 to 39"):
        read(array_of(path))


@pytest.mark.parametrize(("dtype", "fill"), [("S4", b"ab"), ("?", True), (">c8", 1 + 2j), ("f2", np.nan)])
def test_chunks_that_were_never_written_hold_the_fill_value(tmp_path, dtype, fill):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (6, 2), dtype, chunks=(2, 2), fillvalue=fill)[2:4] = np.zeros((2, 2), dtype)
    expected = np.full((6, 2), fill, dtype)
    expected[2:4] = np.zeros((), dtype)
    assert not needs_h5py(assert_reads(tmp_path / "a.h5", "x", expected))


def break_chunk_tables(monkeypatch):
    listed = chunk_table._list_chunks
    monkeypatch.setattr(chunk_table, "_list_chunks", lambda *arguments: listed(*arguments)[::-1].copy())


@pytest.mark.parametrize("options", [{}, {"chunks": (8, 6, 5)}, {"chunks": (8, 3, 5), "compression": "gzip"}])
def test_every_shard_of_a_layout_that_is_misread_goes_through_h5py(tmp_path, monkeypatch, options):
    paths = [write(tmp_path / f"{length}.h5", DATA[:length], **options) for length in (40, 24)]
    break_chunk_tables(monkeypatch)
    monkeypatch.setattr(hdf5, "Plain", lambda file, start, size: Plain(file, start - 2, size))
    (column,) = shmfeed.arrays(paths).columns
    assert_same(column.read(np.arange(64)), np.concatenate([DATA, DATA[:24]]))


def test_virtual_sources_that_are_joined_wrongly_go_through_h5py(tmp_path, monkeypatch):
    path, expected = make_virtual(tmp_path, np.s_[:20, 20:])
    monkeypatch.setattr(virtual, "Stitched", lambda address, label, parts: Stitched(address, label, parts[::-1]))
    assert_reads(path, "x", expected)


def test_a_large_chunk_table_that_is_wrong_is_refused_and_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(chunk_table, "MAX_LISTED", 10)
    break_chunk_tables(monkeypatch)
    with pytest.raises(shmfeed.DataError, match=r"a\.h5.*differ from what h5py reads"):
        array_of(write(tmp_path / "a.h5", chunks=(1, 3, 5)))
    assert cache.entries() == []


def test_h5py_reads_a_little_of_each_layout_and_not_of_each_shard(tmp_path, monkeypatch):
    paths = [write(tmp_path / f"{length}.h5", DATA[:length], chunks=(4, 6, 5)) for length in range(20, 40)]
    paths += [write(tmp_path / f"plain{length}.h5", DATA[:length]) for length in range(20, 40)]
    paths += [write(tmp_path / "large.h5", chunks=DATA.shape, compression="gzip")]
    monkeypatch.setattr(audit, "MAX_COMPARED_BYTES", DATA.nbytes - 1)
    calls, get = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda own, box: calls.append(own.file.filename) or get(own, box))
    shmfeed.arrays(paths)
    assert calls == [str(paths[0])] * 3 + [str(paths[20])] * 3


def test_values_that_this_process_has_not_flushed_are_never_read_as_zeros(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=np.zeros_like(DATA))
        file.flush()
        os.utime(tmp_path / "a.h5", (0, 0))
        dataset[7] = DATA[7]
        chunks = file.create_dataset("y", data=DATA, chunks=(4, 6, 5), compression="gzip")
        source = shmfeed.arrays(tmp_path / "a.h5", ("x", "y"))
        with shmfeed.start(shmfeed.Pipeline(source, len(DATA), shuffle=False), workers=1) as feed:
            np.testing.assert_equal(list(feed), [(dataset[()], chunks[()])])
        dataset[8] = DATA[8]
        assert_reads(tmp_path / "a.h5", "x", dataset[()])


def test_fast_paths_need_no_libhdf5_in_a_worker(tmp_path):
    layouts = [{}, {"chunks": (4, 6, 5)}, {"chunks": (4, 3, 5), "compression": "gzip", "shuffle": True}]
    arrays = [array_of(write(tmp_path / f"{i}.h5", **options)) for i, options in enumerate(layouts)]
    assert isinstance(arrays[0], Contiguous)
    assert [(array.chunk_rows, array.decoded) for array in arrays] == [(1, False), (1, False), (4, True)]
    script = (
        "import pickle, sys, numpy as np\n"
        "for array in pickle.load(sys.stdin.buffer):\n"
        "    array.prepare(); out = np.empty(array.shape, array.dtype)\n"
        "    array.read_into(np.arange(len(array)), out); print(out.sum())\n"
        "print('h5py' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(arrays), capture_output=True)
    assert done.stdout.decode().split() == [str(DATA.sum())] * 3 + ["False"]


@pytest.mark.parametrize(("chunks", "count"), [((1, 6, 5), 40), ((8, 6, 5), 5), ((8, 3, 2), 30)])
def test_each_chunk_is_inflated_once_a_call(tmp_path, monkeypatch, chunks, count):
    array, calls = array_of(write(tmp_path / "a.h5", chunks=chunks, compression="gzip")), []
    inflate = chunked.deflate.zlib_decompress
    monkeypatch.setattr(chunked.deflate, "zlib_decompress", lambda *args: calls.append(1) or inflate(*args))
    rows = np.random.default_rng(0).permutation(80) // 2
    assert_same(read(array, rows), DATA[rows])
    assert len(calls) == count
    monkeypatch.setattr(unpack, "PIECE_BYTES", 100)
    assert_same(read(unpacked(array)), DATA)
    assert len(calls) == 2 * count


def test_a_chunk_may_be_taller_than_its_dataset(tmp_path):
    path = write(tmp_path / "a.h5", DATA[:1], chunks=(4, 6, 5), maxshape=(None, 6, 5), compression="gzip")
    assert_reads(path, "x", DATA[:1])


def test_chunks_that_skip_a_filter_are_read(tmp_path):
    path = write(tmp_path / "a.h5", chunks=(8, 6, 5), compression="gzip", shuffle=True)
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((8, 0, 0), DATA[8:16].tobytes(), filter_mask=3)
        file["x"].id.write_direct_chunk((16, 0, 0), DATA[16:24].view("u1").reshape(-1, 2).T.tobytes(), 2)
    assert_reads(path, "x", DATA)


def test_a_large_chunk_table_waits_for_the_server_and_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(chunk_table, "MAX_LISTED", 10)
    monkeypatch.setattr(chunk_table, "STEP", 7)
    path = write(tmp_path / "a.h5", chunks=(1, 3, 5), compression="gzip")
    shmfeed.arrays(path)
    assert cache.entries() == []
    assert_same(read(array_of(path, axis=1)), DATA.swapaxes(0, 1))
    assert ["chunk table" in entry.label for entry in cache.entries()] == [True]


def test_types_that_libhdf5_converts_are_left_to_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        twelve_bits.set_offset(2)
        h5py.h5d.create(file.id, b"x", twelve_bits, h5py.h5s.create_simple(DATA.shape))
        file["x"][...] = DATA - 500
        file.create_dataset("nested", (40, 6), np.dtype(("i2", (5,))), chunks=(3, 4))[...] = DATA
    assert_reads(tmp_path / "a.h5", "x", DATA - 500)
    for axis in range(3):
        assert_reads(tmp_path / "a.h5", "nested", DATA, axis)


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_corrupt_chunk_names_its_rows_and_spares_the_rest(tmp_path, options):
    path = write(tmp_path / "a.h5", chunks=(8, 3, 5), **options)
    spoil(path, (16, 3, 0))
    sound = np.r_[0:16, 24:40]
    for array in (array_of(path), unpacked(array_of(path))):
        assert_same(read(array, sound), DATA[sound])
        with pytest.raises(shmfeed.DataError, match=r"a\.h5\['x'\] has a corrupt chunk in rows 16 to 23"):
            read(array, [3, 20])


@pytest.mark.parametrize("options", [{"chunks": (8, 6, 5)}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_a_file_that_changes_during_a_run_is_an_error(tmp_path, options):
    array = array_of(write(tmp_path / "a.h5", **options))
    read(array)
    os.truncate(tmp_path / "a.h5", 3000)
    with pytest.raises(SourceChangedError, match=r"a\.h5"):
        read(array)


def test_links_are_followed_and_a_dangling_one_is_named(tmp_path):
    write(tmp_path / "target.h5")
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file["there"], file["gone"] = h5py.ExternalLink("target.h5", "x"), h5py.ExternalLink("lost.h5", "x")
        file["loop"], file["root"] = h5py.SoftLink("/loop"), h5py.SoftLink("/")
    assert isinstance(assert_reads(tmp_path / "a.h5", None, DATA), Contiguous)
    with pytest.raises(shmfeed.DataError, match=r"link to 'x' in lost\.h5"):
        shmfeed.arrays(tmp_path / "a.h5", "gone")


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_chain_of_links_never_leads_to_a_namesake(tmp_path, compression):
    with h5py.File(tmp_path / "target.h5", "w") as file:
        file.create_dataset("g/x", data=DATA, compression=compression)
        for decoy in ("direct", "soft", "group/x", "softer/x"):
            file.create_dataset(decoy, data=-DATA, compression=compression)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["direct"], file["group"] = (h5py.ExternalLink("target.h5", name) for name in ("g/x", "g"))
        file["soft"], file["softer"] = h5py.SoftLink("/direct"), h5py.SoftLink("/group")
    for key in ("direct", "soft", "group/x", "softer/x"):
        assert_reads(tmp_path / "a.h5", key, DATA)


@pytest.mark.parametrize("rows", [np.s_[5:25], np.s_[::2]])
def test_virtual_sources_in_the_same_file_or_the_working_folder_are_found(tmp_path, monkeypatch, rows):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    write("data/part.h5")
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[:20] = h5py.VirtualSource("data/part.h5", "x", DATA.shape)[rows]
    layout[20:] = h5py.VirtualSource(".", "own", DATA.shape)[rows]
    with h5py.File("data/all.h5", "w") as file:
        file["own"] = -DATA
        file.create_virtual_dataset("x", layout)
    array = array_of("data/all.h5", "x")
    monkeypatch.chdir("/")
    assert_same(read(array), np.concatenate([DATA[rows], -DATA[rows]]))


def make_virtual(folder, places, shape=DATA.shape, **options):
    layout = h5py.VirtualLayout(shape, DATA.dtype)
    data = np.resize(DATA, shape)
    for index, place in enumerate(places):
        write(folder / f"part{index}.h5", data[place], **options)
        layout[place] = h5py.VirtualSource(f"part{index}.h5", "x", data[place].shape)
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
        return folder / "all.h5", file["x"][()]


@pytest.mark.parametrize(
    "places",
    [np.s_[13:, :13], np.s_[::2, 1::2], np.s_[:10, 30:], (np.s_[:, :2], np.s_[:, 2:]), tuple(range(40))],
    ids=["joined", "interleaved", "gap", "side by side", "stacked"],
)
def test_virtual_datasets_read_and_a_lost_source_is_never_fill_values(tmp_path, places):
    path, expected = make_virtual(tmp_path, places, compression="gzip")
    assert (expected >= 0).any()
    assert_reads(path, "x", expected)
    assert_reads(path, "x", expected, axis=2)
    array = array_of(path)
    library.close_all()
    stored.close_all()
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(shmfeed.DataError, match=r"part1\.h5"):
        read(array)
    with pytest.raises(shmfeed.DataError, match=r"part1\.h5.* is missing"):
        shmfeed.arrays(path)
    with h5py.File(tmp_path / "part1.h5", "w") as file:
        file["x"] = h5py.ExternalLink("lost.h5", "x")
    with pytest.raises(shmfeed.DataError, match=r"part1\.h5.* is missing"):
        shmfeed.arrays(path)


def test_external_storage_reads_and_a_short_file_is_never_zeros(tmp_path):
    DATA.tofile(tmp_path / "raw.bin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", DATA.shape, DATA.dtype, external=[("raw.bin", 0, DATA.nbytes)])
    assert_reads(tmp_path / "a.h5", "x", DATA)
    library.close_all()
    os.truncate(tmp_path / "raw.bin", 100)
    with pytest.raises(shmfeed.DataError, match=r"raw\.bin.* is truncated"):
        shmfeed.arrays(tmp_path / "a.h5")


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"compression": "lzf"}])
def test_more_shards_than_descriptors_are_read(tmp_path, options):
    whole, expected = make_virtual(tmp_path, [np.s_[i : i + 1] for i in range(300)], (300, 6, 5), **options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        for source in (shmfeed.arrays(tmp_path / "part*.h5"), shmfeed.arrays(whole)):
            rows = np.random.default_rng(0).permutation(300)
            assert_same(source.columns[0].read(rows), np.resize(DATA, expected.shape)[rows])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_missing_plugin_names_the_install_command(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", **hdf5plugin.Zstd())
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(shmfeed.UsageError, match=r"pip install .*\[formats\]"):
        shmfeed.arrays(path)


def test_an_unknown_filter_is_refused_at_once(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "u1", compression=40000, allow_unknown_filter=True)
    with pytest.raises(shmfeed.DataError, match="filter 40000"):
        shmfeed.arrays(tmp_path / "a.h5")


@pytest.mark.parametrize(("shape", "message"), [((2**40, 2**20), "absurd"), ((2, 2**40), "limit is 4 GiB")])
def test_an_absurd_shape_is_refused(tmp_path, shape, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "u1", chunks=(1, 1))
    with pytest.raises(shmfeed.DataError, match=message):
        shmfeed.arrays(tmp_path / "a.h5")
