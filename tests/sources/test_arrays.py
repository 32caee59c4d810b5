"""`arrays()` itself, NumPy's formats, and bad input."""

import os

import h5py
import numpy as np
import pytest
from array_checks import array_of, assert_reads, assert_same, read

import shmfeed
from shmfeed.formats import audit, npy, unpack
from shmfeed.formats.contiguous import Contiguous
from shmfeed.formats.flat import flat_variable
from shmfeed.storage import cache

DATA = np.arange(5 * 4 * 3, dtype="f4").reshape(5, 4, 3)


def save(path, values, how="npy"):
    if how == "npy":
        np.save(path.with_suffix(".npy"), values)
        return path.with_suffix(".npy")
    (np.savez if how == "stored" else np.savez_compressed)(path.with_suffix(".npz"), x=values)
    return path.with_suffix(".npz")


@pytest.mark.parametrize("how", ["npy", "stored", "deflated"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", ">f8", "U3", "M8[s]", [("a", ">i2"), ("b", "f4", (2,))]])
def test_numpy_files_read_along_every_axis(tmp_path, monkeypatch, how, order, dtype):
    monkeypatch.setattr(unpack, "PIECE_BYTES", 100)
    values = DATA.astype(int).astype(dtype, order=order)
    path = save(tmp_path / "a", values, how)
    for axis in range(3):
        array = assert_reads(path, None, values, axis)
        assert array.must_unpack == (how == "deflated" or axis != {"C": 0, "F": 2}[order])
        assert array.chunk_rows == (len(array) if array.must_unpack else 1)


def test_a_field_of_a_compound_type_is_a_key(tmp_path):
    values = np.zeros(5, [("größe→", ">f4", (4, 3)), ("y", "i2")])
    values["größe→"] = DATA
    with pytest.warns(UserWarning, match="format 3.0"):
        path = save(tmp_path / "a", values)
    assert_reads(path, "größe→", DATA)


def test_the_format_is_known_by_content_and_not_by_name(tmp_path):
    path = save(tmp_path / "a", DATA, "stored").rename(tmp_path / "a.h5")
    assert isinstance(assert_reads(path, "x", DATA), Contiguous)


def test_keys_and_axes_nest_and_shards_of_any_format_join_in_natural_order(tmp_path):
    np.savez(tmp_path / "part2.npz", x=DATA[:2], y=DATA[:2, 0].T)
    with h5py.File(tmp_path / "part10.h5", "w") as file:
        file["x"], file["y"] = DATA[2:], DATA[2:, 0].T
    source = shmfeed.arrays(tmp_path / "part*", ({"a": "x", "b": "y"}, "x"), axis=({"b": -1, "a": None}, 0))
    assert source.structure == [{"a": None, "b": None}, None]
    for column, expected in zip(source.columns, (DATA, DATA[:, 0], DATA), strict=True):
        assert_same(column.read(np.array([4, 0, 2])), expected[[4, 0, 2]])


def test_describing_files_leaves_no_descriptor_and_no_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_CACHE", str(tmp_path / "cache"))
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("x", data=DATA, compression="lzf")
    shmfeed.arrays([save(tmp_path / "a", DATA, "deflated"), tmp_path / "b.h5"])
    held = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    assert not [path for path in held if path.startswith(str(tmp_path))]
    assert cache.entries() == []


@pytest.mark.parametrize(
    ("keys", "axis", "message"),
    [
        ("image", None, r"no array 'image'. It has: x \(5, 4, 3\) float32, y \(4,\) float32"),
        (None, None, r"several arrays.* x \(5, 4, 3\)"),
        (("x", "y"), None, "has 5 rows, but .* has 4"),
        (("x", 3), None, "keys must be a name"),
        ((), None, "at least one array"),
        ("x", 3, "no axis 3"),
        ("x", "0", "axis must be a whole number"),
        (("x", "y"), (0,), "axis must be a whole number"),
        ("scalar", None, "no rows"),
        ("empty", None, "no rows"),
        ("pickled", None, r"shmfeed\.files"),
        ("\x1b[2J", None, r"no array '\\x1b"),
    ],
)
def test_a_wrong_call_says_what_to_change(tmp_path, keys, axis, message):
    np.savez(tmp_path / "a.npz", x=DATA, y=DATA[0, :, 0], scalar=1, empty=DATA[:0], pickled=np.array([{}]))
    with pytest.raises(shmfeed.ShmfeedError, match=message):
        shmfeed.arrays(tmp_path / "a.npz", keys, axis=axis)


def test_shards_that_differ_are_refused(tmp_path):
    with pytest.raises(shmfeed.DataError, match="Shards must agree"):
        shmfeed.arrays([save(tmp_path / "a", DATA), save(tmp_path / "b", DATA.astype("f8"))])


@pytest.mark.parametrize(("content", "message"), [(b"", "empty"), (b"a,b\n1,2\n" * 30, r"shmfeed\.table")])
def test_a_file_of_another_kind_points_to_its_reader(tmp_path, content, message):
    (tmp_path / "a.h5").write_bytes(content)
    with pytest.raises(shmfeed.DataError, match=message):
        shmfeed.arrays(tmp_path / "a.h5")


def test_every_truncated_file_of_the_corpus_is_refused(corpus, tmp_path):
    names = ["hdf5/train_catvnoncat.h5", "mat5/pyod_mnist.mat", "mat5/matjl_v4_matrix.mat"]
    names += ["mat73/matjl_partial.mat", "numpy/lfw_subset.npy", "numpy/adbench_optdigits.npz"]
    for name in [*names, "netcdf/classic_CRM032.nc"]:
        raw = (corpus / name).read_bytes()
        (tmp_path / "cut").write_bytes(raw[: len(raw) * 9 // 10])
        with pytest.raises(shmfeed.DataError, match=r"cut.*truncated"):
            shmfeed.arrays(tmp_path / "cut", "MSLP" if "netcdf" in name else None, axis=0)


@pytest.mark.parametrize("shape", [(10**12, 10**12), (10**9, 3), (-1, 3), (1,) * 70])
def test_an_absurd_header_is_refused(tmp_path, shape):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": True, "shape": shape})
    with pytest.raises(shmfeed.DataError, match="header is damaged"):
        shmfeed.arrays(tmp_path / "a.npy")


def test_a_damaged_npz_member_is_an_error(tmp_path):
    path = save(tmp_path / "a", np.random.default_rng(0).random(9999), "deflated")
    raw = bytearray(path.read_bytes())
    raw[len(raw) * 3 // 4] ^= 1
    path.write_bytes(raw)
    with pytest.raises(shmfeed.DataError, match=r"a\.npz\['x'\]"):
        read(array_of(path))


def flip_a_bit(path, offset):
    raw = bytearray(path.read_bytes())
    raw[offset] ^= 64
    path.write_bytes(raw)
    return path


@pytest.mark.parametrize(("order", "length"), [("C", 5000), ("F", 5000), ("C", 200_000)])
def test_a_stored_npz_member_that_fails_its_crc_is_refused(tmp_path, order, length):
    np.savez(tmp_path / "a.npz", x=np.ones((length, 2), order=order), y=DATA)
    flip_a_bit(tmp_path / "a.npz", 12 * length)
    with pytest.raises(shmfeed.DataError, match=r"a\.npz\['x'\] fails its CRC"):
        shmfeed.arrays(tmp_path / "a.npz", "x")
    assert_reads(tmp_path / "a.npz", "y", DATA)


def test_the_crc_of_every_shard_is_checked_up_to_a_total_size(tmp_path, monkeypatch):
    paths = [save(tmp_path / str(index), np.arange(1000), "stored") for index in range(3)]
    flip_a_bit(paths[2], 5000)
    monkeypatch.setattr(audit, "MAX_CHECKSUM_BYTES", 25_000)
    with pytest.raises(shmfeed.DataError, match=r"2\.npz.*CRC"):
        shmfeed.arrays(paths)
    monkeypatch.setattr(audit, "MAX_CHECKSUM_BYTES", 24_000)
    assert len(shmfeed.arrays(paths)) == 3000


@pytest.mark.parametrize("how", ["npy", "stored", "deflated"])
@pytest.mark.parametrize("order", "CF")
def test_values_that_differ_from_those_of_numpy_are_refused(tmp_path, monkeypatch, how, order):
    def misplaced(packing, label, offset, *rest):
        return flat_variable(packing, label, offset - 4, *rest)

    monkeypatch.setattr(npy, "flat_variable", misplaced)
    with pytest.raises(shmfeed.DataError, match=r"differs from what np\.load reads"):
        shmfeed.arrays(save(tmp_path / "a", np.asarray(DATA, order=order), how))


def test_numpy_loads_one_shard_of_each_layout(tmp_path, monkeypatch):
    paths = [save(tmp_path / str(length), DATA[:length]) for length in range(1, 5)]
    paths.append(save(tmp_path / "swapped", DATA.astype(">f4")))
    calls, load = [], np.load
    monkeypatch.setattr(np, "load", lambda path, *rest, **options: calls.append(path) or load(path, *rest, **options))
    shmfeed.arrays(paths)
    assert calls == [str(paths[0]), str(paths[-1])]
