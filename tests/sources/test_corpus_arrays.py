"""Every array file of the corpus, along every axis, against its reference reader."""

import warnings

import h5py
import hdf5plugin  # noqa: F401
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from array_checks import array_of, assert_reads, assert_same, names_in, read

import shmfeed


def files_in(folder):
    found = sorted(folder.iterdir())
    assert found
    return found


def check_every_axis(path, key, expected):
    if expected.ndim and expected.size:
        for axis in range(expected.ndim):
            assert_reads(path, key, expected, axis)
    else:
        with pytest.raises(shmfeed.DataError, match="no rows"):
            shmfeed.arrays(path, key, axis=0)


def test_hdf5_files_equal_h5py(corpus):
    for path in files_in(corpus / "hdf5"):
        with h5py.File(path) as file:
            names, visited = names_in(path), []
            file.visit(visited.append)
            assert {file[n] for n in visited if isinstance(file[n], h5py.Dataset)} <= {file[n] for n in names}
            for name in names:
                check_dataset(path, name, file[name])


def h5py_reads(dataset):
    """Older versions of libhdf5 read what newer ones refuse."""
    try:
        return dataset[()] is not None
    except OSError:
        return False


def check_dataset(path, name, dataset):
    if dataset.shape is None:
        with pytest.raises(shmfeed.DataError, match="no rows"):
            shmfeed.arrays(path, name)
    elif name == "minbits_full" and not h5py_reads(dataset):
        with pytest.raises(shmfeed.DataError, match=r"minbits_full.*corrupt"):
            read(array_of(path, name))
    elif dataset.dtype.names and dataset.dtype.hasobject:
        with pytest.raises(shmfeed.UsageError, match=f"/{dataset.dtype.names[0]}"):
            shmfeed.arrays(path, name)
        for field in dataset.dtype.names:
            expected = dataset[()][field]
            if expected.dtype == object and expected.ndim > 1:
                expected = np.fromiter((np.array(row.tolist()) for row in expected), object)
            assert_reads(path, f"{name}/{field}", expected)
    else:
        check_every_axis(path, name, dataset[()])


def test_numpy_files_equal_numpy(corpus):
    for path in files_in(corpus / "numpy"):
        if path.suffix == ".npy":
            check_every_axis(path, None, np.load(path))
        else:
            with np.load(path) as archive:
                for name in archive:
                    check_every_axis(path, name, archive[name])


def test_classic_mat_files_equal_scipy(corpus):
    for path in files_in(corpus / "mat5"):
        loaded = {k: v for k, v in scipy.io.loadmat(path, mat_dtype=True).items() if not k.startswith("__")}
        assert names_in(path) == list(loaded)
        for name, expected in loaded.items():
            check_every_axis(path, name, expected)


@pytest.mark.parametrize(("new", "old"), [("array", "array"), ("partial", "partial_v6")])
def test_mat73_files_equal_their_classic_twins(corpus, new, old):
    path = corpus / f"mat73/matjl_{new}.mat"
    twin = scipy.io.loadmat(corpus / f"mat5/matjl_{old}.mat", mat_dtype=True)
    assert set(names_in(path)) == {name for name in twin if not name.startswith("__")}
    for name in names_in(path):
        check_every_axis(path, name, twin[name])


def test_mat73_classes_structs_and_cells_are_what_matlab_shows(corpus):
    folder = corpus / "mat73"
    for name in names_in(folder / "matjl_simple.mat"):
        assert_reads(folder / "matjl_simple.mat", name, np.ones((1, 1), name.replace("logical", "bool")))
    with h5py.File(folder / "matjl_complex.mat") as file:
        check_every_axis(file.filename, "imaginary", file["imaginary"][()].view("c16").T)
    with h5py.File(folder / "purehdf_sine_chunked.mat") as file:
        check_every_axis(file.filename, "sine", file["sine"][()].T)
    assert_reads(folder / "matjl_struct.mat", "s.c", np.array([[1.0, 2, 3]]), axis=1)
    fields = array_of(folder / "matjl_struct.mat", "s2/a")
    assert_same(read(fields), np.fromiter([np.array([[1.0]]), np.array([[2.0]])], object))
    cells = array_of(folder / "matjl_cell.mat")
    assert_same(read(cells, [2, 1]), np.fromiter(["string", np.array([[2.01]])], object))
    with pytest.raises(shmfeed.DataError, match=r"Element 3 .* is a MATLAB cell"):
        read(cells, [3])


def test_mat73_sparse_matrices_equal_scipy(corpus):
    path = corpus / "mat73/matjl_sparse.mat"
    with h5py.File(path) as file:
        for name, group in file.items():
            expected = np.zeros((int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1))
            if "data" in group:
                data = group["data"][()]
                data = data.view("c16") if data.dtype.names else data.astype(bool if "logical" in name else "f8")
                expected = scipy.sparse.csc_array((data, group["ir"], group["jc"]), expected.shape).toarray()
            check_every_axis(path, name, expected)


def test_netcdf_files_equal_netcdf4(corpus):
    for path in files_in(corpus / "netcdf"):
        with netCDF4.Dataset(path) as file, warnings.catch_warnings(action="ignore"):
            assert set(names_in(path)) == set(file.variables)
            loaded = {name: np.ma.asarray(variable[...]) for name, variable in file.variables.items()}
        for name, masked in loaded.items():
            dtype = array_of(path, name).dtype if masked.ndim else np.dtype(float)
            assert dtype == masked.dtype or masked.dtype.kind in "iu" or not masked.ndim
            check_every_axis(path, name, masked.astype(dtype).filled(np.nan) if dtype.kind == "f" else masked.data)


def test_a_label_vector_settles_the_axis_of_a_real_mat_file(corpus):
    source = shmfeed.arrays(corpus / "mat5/pyod_mnist.mat", ("X", "y"))
    assert (len(source), [column.row_shape for column in source.columns]) == (7603, [(100,), (1,)])
