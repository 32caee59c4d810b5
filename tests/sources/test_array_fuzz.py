"""Damaged headers and chunk tables give values or a ShmfeedError, and nothing else.

SHMFEED_FUZZ_ROUNDS lengthens the run.
"""

import os
import resource
from contextlib import suppress

import h5py
import netCDF4
import numpy as np
import psutil
import pytest
import scipy.io
import scipy.sparse
from array_checks import array_of, names_in, read

import shmfeed
from shmfeed.formats.chunked import ENTRY

ROUNDS = int(os.environ.get("SHMFEED_FUZZ_ROUNDS", "120"))
DATA = np.arange(24.0).reshape(6, 4)
MATRICES = {"x": DATA, "z": DATA * 1j, "s": scipy.sparse.csc_array(DATA[:3]), "t": "text"}
NESTED = {"c": np.fromiter([DATA[:1], "ab"], object), "r": {"a": DATA > 3, "b": {"c": 1}}}


def write_netcdf(file):
    with netCDF4.Dataset(file.name, "w", format="NETCDF3_CLASSIC") as dataset:
        dataset.createDimension("t", None)
        dataset.createDimension("x", 4)
        for name in "ab":
            variable = dataset.createVariable(name, "i2", ("t", "x"), fill_value=3)
            variable.scale_factor = 0.5
            variable[:] = DATA


WRITERS = {
    "npy": lambda file: np.save(file, DATA),
    "npz": lambda file: np.savez(file, x=DATA),
    "deflated npz": lambda file: np.savez_compressed(file, x=DATA),
    "mat4": lambda file: scipy.io.savemat(file, MATRICES, format="4"),
    "mat6": lambda file: scipy.io.savemat(file, MATRICES | NESTED),
    "mat7": lambda file: scipy.io.savemat(file, MATRICES | NESTED, do_compression=True),
    "netcdf3": write_netcdf,
}


@pytest.fixture(autouse=True)
def capped_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMFEED_CACHE", str(tmp_path / "cache"))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


def damaged(raw, rng):
    raw = bytearray(raw)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(len(raw)))
        if rng.random() < 0.5:
            raw[at] = rng.choice([0, 1, 2, 14, 127, 255, rng.integers(256)])
        else:
            at -= at % 4
            raw[at : at + 4] = [b"\xff" * 4, b"\xff\xff\xff\x7f", b"\x7f\xff\xff\xff", bytes(4)][rng.integers(4)]
    return raw[: rng.integers(len(raw))] if rng.random() < 0.1 else raw


def survives(function, *arguments):
    try:
        return function(*arguments)
    except shmfeed.ShmfeedError as error:
        assert not isinstance(error.__cause__, MemoryError), error
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", WRITERS)
def test_a_damaged_file_gives_only_our_errors(tmp_path, kind):
    with open(tmp_path / "sound", "wb") as file:
        WRITERS[kind](file)
    sound, rng, refused = (tmp_path / "sound").read_bytes(), np.random.default_rng(0), 0
    if sound.startswith(b"MATLAB"):
        # Its text holds the time, and damage there tests nothing.
        sound = b"MATLAB".ljust(116) + sound[116:]
    for index in range(ROUNDS):
        path = tmp_path / str(index)
        path.write_bytes(damaged(sound, rng))
        names = survives(names_in, path)
        refused += names is None
        for name in names or ():
            array = survives(array_of, path, name, -(index % 2))
            # A sparse matrix may rightly have rows far larger than its file.
            refused += array is None or (array.row_bytes < 1 << 20 and survives(read, array, [0]) is None)
    assert refused > ROUNDS // 10


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "shuffle": True}])
@pytest.mark.parametrize("chunks", [(1, 4), (2, 4), (4, 3)])
def test_a_damaged_chunk_table_gives_only_our_errors(tmp_path, chunks, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=DATA, chunks=chunks, **options)
    array, rng, passed = array_of(tmp_path / "a.h5"), np.random.default_rng(0), 0
    sound = array.table
    for _ in range(3 * ROUNDS):
        raw = damaged(sound.tobytes(), rng).ljust(sound.nbytes, b"\xff")[: sound.nbytes]
        array.table = np.frombuffer(raw, ENTRY).reshape(sound.shape)
        with suppress(shmfeed.DataError):
            read(array)
            passed += 1
    assert passed < 2 * ROUNDS
