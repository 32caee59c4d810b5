import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from array_checks import array_of, assert_reads, assert_same, names_in, read

import shmfeed
from shmfeed.formats.contiguous import Contiguous

RNG = np.random.default_rng(0)
CUBE = RNG.normal(size=(4, 3, 7))
SPARSE = scipy.sparse.random_array((9, 6), density=0.3, random_state=0, format="csc")


@pytest.fixture(params=[False, True], ids=["v6", "v7"])
def save(request, tmp_path):
    def save(**variables):
        scipy.io.savemat(tmp_path / "a.mat", variables, do_compression=request.param)
        return tmp_path / "a.mat"

    return save


def objects(*rows):
    return np.fromiter(rows, object)


def test_every_class_reads_along_every_axis(save):
    variables = {f"v{kind}": (CUBE * 9).astype(kind) for kind in ("f8", "f4", "i1", "i2", "i4", "i8")}
    variables |= {"flag": CUBE > 0, "z": CUBE + 2j * CUBE, "z4": (CUBE + 1j).astype("c8")}
    variables |= {"tiny": np.array([[[3, 4]]], "u1")}
    path = save(**variables)
    for name, expected in variables.items():
        for axis in range(3):
            assert_reads(path, name, expected, axis)


def test_fields_of_nested_structs_are_arrays(save):
    path = save(data={"train": {"x": CUBE, "y": np.arange(7.0)}, "note": "hé", "test": {"x": CUBE[..., :2]}})
    assert names_in(path) == ["data/train/x", "data/train/y", "data/note", "data/test/x"]
    assert_reads(path, "data/test/x", CUBE[..., :2], axis=-1)
    assert_reads(path, "data/note", np.array(["hé"]))
    assert len(shmfeed.arrays(path, ("data.train.x", "data.train.y"))) == 7


def test_cells_and_struct_arrays_give_a_value_a_row(save):
    cells = objects(CUBE[0], CUBE[1, :2].astype("f4") * 1j, "text", np.zeros((0, 3)))
    records = np.empty(2, [("image", object), ("name", object)])
    records[0], records[1] = (CUBE[0], "cat"), (CUBE[1], "dog")
    path = save(cells=cells, records=records, grid=cells.reshape(2, 2), words=np.array(["ab ", "cde"]))
    assert_same(read(array_of(path, "cells"), [3, 0, 1, 2]), cells[[3, 0, 1, 2]])
    assert_same(read(array_of(path, "records/image")), objects(CUBE[0], CUBE[1]))
    assert read(array_of(path, "records/name")).tolist() == ["cat", "dog"]
    assert_reads(path, "words", np.array(["ab ", "cde"]))
    with pytest.raises(shmfeed.DataError, match="several cells"):
        shmfeed.arrays(path, "grid", axis=0)


def test_sparse_matrices_give_dense_rows(save):
    variables = {"real": SPARSE, "complex": SPARSE * 1j, "logical": SPARSE > 0.5, "zeros": SPARSE * 0}
    path = save(**variables)
    for name, matrix in variables.items():
        for axis in range(2):
            assert_reads(path, name, matrix.toarray(), axis)


def test_a_sparse_element_that_is_stored_twice_is_a_sum_and_a_stored_zero_is_false(save):
    repeated = scipy.sparse.csc_array(([1.0, 2.0, 0.0], [1, 1, 0], [0, 2, 3]), (2, 2))
    path = save(repeated=repeated, logical=scipy.sparse.csc_array(([True, False], [1, 0], [0, 1, 2]), (2, 2)))
    assert_reads(path, "repeated", np.array([[0.0, 0], [3, 0]]))
    assert_reads(path, "logical", np.array([[False, False], [True, False]]))


def test_files_that_matlab_wrote_equal_scipy():
    """SciPy ships files from many versions of MATLAB, in both byte orders."""
    checked = 0
    for path in sorted((Path(scipy.io.__file__).parent / "matlab/tests/data").glob("test*_[4-7].[1-9]*.mat")):
        if "hdf5" in path.name:
            continue
        for name in names_in(path):
            top, *fields = name.split("/")
            expected = scipy.io.loadmat(path)[top]
            for field in fields:
                expected = expected[field].item() if expected.size == 1 else expected[field]
            if scipy.sparse.issparse(expected):
                expected = expected.toarray()
            if expected.dtype.kind in "iufcU" and expected.size:
                for axis in range(expected.ndim):
                    got = read(array_of(path, name, axis))
                    np.testing.assert_array_equal(got, np.moveaxis(expected, axis, 0), err_msg=str(path))
                checked += 1
    assert checked > 50


def test_version_4_reads(tmp_path):
    variables = {
        "x": CUBE[0],
        "z": CUBE[0] * 1j + 1,
        "s": SPARSE,
        "sz": SPARSE * 1j,
        "t": np.array(["ab", "cd"]),
    }
    scipy.io.savemat(tmp_path / "a.mat", variables, format="4")
    for name, expected in variables.items():
        for axis in range(expected.ndim):
            assert_reads(tmp_path / "a.mat", name, expected.toarray() if name[0] == "s" else expected, axis)


def test_version_4_needs_scipy_only_for_a_sparse_matrix(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "a.mat", {"x": CUBE[0], "s": SPARSE}, format="4")
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    assert isinstance(assert_reads(tmp_path / "a.mat", "x", CUBE[0], 1), Contiguous)
    with pytest.raises(shmfeed.UsageError, match=r"sparse MATLAB v4.*\[formats\]"):
        shmfeed.arrays(tmp_path / "a.mat", "s", axis=0)


def test_uncompressed_samples_along_the_last_axis_are_read_in_place(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"cube": CUBE, "matrix": CUBE[0]})
    assert isinstance(array_of(tmp_path / "a.mat", "matrix", -1), Contiguous)
    assert array_of(tmp_path / "a.mat", "cube", -1).chunk_rows == 1
    assert array_of(tmp_path / "a.mat", "cube", 0).must_unpack


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3, 2), "compression": "gzip"}])
def test_version_73_has_its_axes_put_back(tmp_path, options):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=CUBE.T, **options).attrs["MATLAB_class"] = np.bytes_("double")
        file.create_dataset("when", data=np.ones((1, 6), "u4")).attrs["MATLAB_class"] = np.bytes_("datetime")
    with open(tmp_path / "a.mat", "r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    for axis in range(3):
        assert_reads(tmp_path / "a.mat", "x", CUBE, axis)
    with pytest.raises(shmfeed.DataError, match="MATLAB datetime"):
        shmfeed.arrays(tmp_path / "a.mat", "when")


@pytest.mark.parametrize(
    ("x", "y", "rows"),
    [
        ((8, 8, 3, 50), (50, 1), [(8, 8, 3), (1,)]),
        ((50, 4), (1, 50), [(4,), (1,)]),
        ((20, 50), (10, 50), [(20,), (10,)]),
    ],
)
def test_the_one_length_that_keys_share_is_the_sample_axis(save, x, y, rows):
    source = shmfeed.arrays(save(x=np.zeros(x), y=np.zeros(y)), ("x", "y"))
    assert (len(source), [column.row_shape for column in source.columns]) == (50, rows)


@pytest.mark.parametrize(("x", "y"), [((50, 50), (50, 1)), ((50, 4), (50, 4)), ((50, 1), (1, 40)), ((50, 4), None)])
def test_an_unclear_axis_is_asked_for_and_never_guessed(save, x, y):
    path = save(x=np.zeros(x), y=np.zeros(y or 1))
    with pytest.raises(shmfeed.UsageError, match=rf"is \({x[0]}, {x[1]}\).*[Gg]ive axis"):
        shmfeed.arrays(path, ("x", "y") if y else "x")


def test_a_failed_checksum_is_an_error(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"x": RNG.normal(size=(99, 99))}, do_compression=True)
    raw = bytearray((tmp_path / "a.mat").read_bytes())
    raw[-1] ^= 1
    (tmp_path / "a.mat").write_bytes(raw)
    with pytest.raises(shmfeed.DataError, match=r"a\.mat\['x'\].*incorrect data check"):
        read(array_of(tmp_path / "a.mat", axis=0))
