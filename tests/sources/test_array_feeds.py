"""Each format and way of reading, through a real server."""

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import shmfeed

ROWS = 300
X = np.random.default_rng(0).integers(100, size=(ROWS, 6, 5)).astype("f4")
Y = np.arange(ROWS)


def hdf5(**options):
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=X, **options)
            file["y"] = Y

    return write


def virtual(path):
    hdf5(chunks=(7, 6, 5), compression="gzip")(path.with_name("part.h5"))
    layout, source = h5py.VirtualLayout(X.shape, X.dtype), h5py.VirtualSource("part.h5", "x", X.shape)
    layout[:100], layout[100:] = source[:100], source[100:]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
        file["y"] = Y


def mat73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        cells = [file.create_dataset(f"#refs#/{row}", data=X[row].T) for row in Y]
        file["x"], file["y"] = np.array([[cell.ref for cell in cells]], h5py.ref_dtype), Y[None]
        for node, kind in [(file["x"], "cell"), (file["y"], "int64"), *((cell, "single") for cell in cells)]:
            node.attrs["MATLAB_class"] = np.bytes_(kind)
    with open(path, "r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file")


def mat(x, **options):
    return lambda path: scipy.io.savemat(path, {"x": x, "y": Y}, appendmat=False, **options)


def netcdf(kind):
    def write(path):
        with netCDF4.Dataset(path, "w", format=kind) as file:
            for name, length in zip("tab", (None, 6, 5), strict=True):
                file.createDimension(name, length)
            file.createVariable("x", "i2", tuple("tab"), zlib=True).scale_factor = np.float32(0.5)
            file.createVariable("y", "i4", "t")
            file["x"][:], file["y"][:] = X, Y

    return write


WRITERS = {
    "contiguous": hdf5(),
    "plain chunks": hdf5(chunks=(7, 6, 5)),
    "gzip": hdf5(chunks=(7, 4, 5), compression="gzip", shuffle=True),
    "a row a chunk": hdf5(chunks=(1, 6, 5), compression="gzip"),
    "plugin": hdf5(chunks=(7, 6, 5), **hdf5plugin.Blosc()),
    "virtual": virtual,
    "npz": lambda path: np.savez_compressed(path, x=np.asfortranarray(X), y=Y),
    "mat4": mat(X.reshape(ROWS, -1), format="4"),
    "mat6": mat(np.moveaxis(X, 0, -1)),
    "mat7": mat(X, do_compression=True),
    "mat7 cells": mat(np.fromiter(X, object), do_compression=True),
    "mat7 sparse": mat(scipy.sparse.csc_array(X.reshape(ROWS, -1)), do_compression=True),
    "mat73 cells": mat73,
    "netcdf3": netcdf("NETCDF3_CLASSIC"),
    "netcdf4": netcdf("NETCDF4"),
}


def epoch_of(path, **options):
    pipeline = shmfeed.Pipeline(shmfeed.arrays(path, ("x", "y")), 32, shuffle=True, **options)
    with shmfeed.start(pipeline, workers=2) as feed:
        xs, ys = zip(*feed, strict=True)
    x, y = np.concatenate(xs), np.concatenate(ys).reshape(-1).astype(int)
    np.testing.assert_array_equal(x.reshape(len(y), 6, 5), X[y])
    return y.tolist()


@pytest.mark.parametrize("kind", WRITERS)
def test_a_shuffled_epoch_has_every_row_once_with_its_label(tmp_path, kind):
    WRITERS[kind](tmp_path / "data.npz")
    order = epoch_of(tmp_path / "data.npz")
    assert sorted(order) == Y.tolist() != order


def test_a_corrupt_chunk_stops_a_feed_or_is_skipped(tmp_path):
    hdf5(chunks=(10, 6, 5), compression="gzip")(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["x"].id.write_direct_chunk((50, 0, 0), b"not a zlib stream")
    with pytest.raises(shmfeed.DataError, match=r"a\.h5\['x'\] has a corrupt chunk in rows 50 to 59"):
        epoch_of(tmp_path / "a.h5")
    assert sorted(epoch_of(tmp_path / "a.h5", on_error="skip")) == [*range(50), *range(60, ROWS)]
