"""A source read in the caller's own process."""

import os
import pickle
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

import shmfeed
from shmfeed.linux import disk
from shmfeed.plan.reading import arrange
from shmfeed.storage import files

X = np.arange(40 * 6, dtype="f4").reshape(40, 6)


def source_of(layout, folder):
    if layout == "memory":
        return shmfeed.rows(X.copy())
    if layout == "objects":
        return shmfeed.samples(list(X.copy()))
    if layout == "table":
        np.savetxt(folder / "x.csv", X + 0.0, "%.1f", ",", header="a,b,c,d,e,f", comments="")
        return shmfeed.table(folder / "x.csv", list("abcdef"))
    if layout == "stream":
        np.savez_compressed(folder / "x.npz", X)
        return shmfeed.arrays(folder / "x.npz")
    if layout == "shards":
        for number, part in enumerate(np.split(X, [7, 30])):
            np.save(folder / f"{number}.npy", part)
        return shmfeed.arrays(folder / "*.npy")
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(7, 6), compression=layout)
    return shmfeed.arrays(folder / "x.h5")


LAYOUTS = ["memory", "objects", "table", "stream", "shards", "gzip", "lzf"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_index_and_iteration_give_samples_of_ones_own(tmp_path, layout):
    source = source_of(layout, tmp_path)
    pickled = pickle.dumps(source)
    source[3][:] = -1
    for sample in source:
        sample[:] = -1
    assert np.array_equal(list(source), X)
    assert np.array_equal([source[np.int32(3)], source[-1], source[[5, 2]][1]], X[[3, -1, 2]])
    assert np.array_equal(source.sliding([0, 2], across_files=True)[6], X[[6, 8]])
    assert np.array_equal(list(source.sliding(3, 30, across_files=True)), [X[:3], X[30:33]])
    with pytest.raises(IndexError):
        source[40]
    assert source.paths == sorted(str(path) for path in tmp_path.iterdir())
    assert pickle.dumps(source) == pickled


def test_a_sample_has_the_structure_of_its_source():
    ragged = np.array([np.arange(1), np.arange(2), np.arange(3)], object)
    source = shmfeed.rows({"x": X[:3], "more": (ragged, shmfeed.samples([("a", 1), ("b", 2), ("c", 3)]))})
    source[1]["more"][0][:] = 9
    np.testing.assert_equal(source[1], {"x": X[1], "more": (np.arange(2), ("b", 2))})
    np.testing.assert_equal(source.sliding(2)[1]["more"], ([np.arange(2), np.arange(3)], (["b", "c"], [2, 3])))


def test_a_file_that_was_looked_at_can_be_opened_for_writing(tmp_path):
    samples = iter(source_of("lzf", tmp_path))
    next(samples)
    h5py.File(tmp_path / "x.h5", "r+").close()


def test_a_file_that_is_replaced_after_a_look_never_gives_other_values(tmp_path):
    source = source_of("stream", tmp_path)
    list(source)
    np.savez_compressed(tmp_path / "other.npz", X + 1)
    os.replace(tmp_path / "other.npz", tmp_path / "x.npz")
    with pytest.raises(shmfeed.DataError, match="after its source was made"):
        list(source)


def test_iteration_gives_every_sample_before_a_corrupt_one(tmp_path):
    source_of("gzip", tmp_path)
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file["x"].id.write_direct_chunk((14, 0), b"damaged")
    seen = []
    with pytest.raises(shmfeed.DataError, match="rows 14 to 20"):
        seen.extend(shmfeed.arrays(tmp_path / "x.h5")[3:])
    assert np.array_equal(seen, X[3:14])


def test_each_path_of_images_belongs_to_its_sample(tmp_path):
    for number in range(12):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    source = shmfeed.images(tmp_path, size=(4, 4), mode="grey")
    for part in source, source[::-1], *source.split(0.25):
        assert part.paths == [f"{tmp_path}/{'ab'[label]}/{image[0, 0, 0]}.png" for image, label in part]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arranging_a_source_leaves_it_as_it_was(tmp_path, layout):
    source = source_of(layout, tmp_path)[::-1]
    pickled = pickle.dumps(source)
    reading = arrange(shmfeed.Pipeline(source, 4, shuffle=True), 0)
    list(reading.rows)
    reading.close()
    del reading
    assert pickle.dumps(source) == pickled
    assert not any(str(tmp_path) in file.path for file in psutil.Process().open_files())


def test_threads_that_read_more_files_than_stay_open_get_their_own_rows(tmp_path):
    count = 2 * files.MAX_OPEN
    for number in range(count):
        np.save(tmp_path / f"{number}.npy", np.full((200, 4), number))
    source = shmfeed.arrays(tmp_path / "*.npy")

    def is_right(seed):
        chance = np.random.default_rng(seed)
        # One thread stays long in a file, while the others open all the rest.
        rows = chance.integers(200, size=30_000) if seed % 4 == 0 else chance.integers(len(source), size=400)
        return (source.columns[0].read(rows)[:, 0] == rows // 200).all()

    before, interval = psutil.Process().num_fds(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(is_right, range(16)))
    finally:
        sys.setswitchinterval(interval)
    assert psutil.Process().num_fds() <= before + files.MAX_OPEN + 4


def test_reading_needs_no_call_that_only_linux_has(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fadvise")
    monkeypatch.delattr(resource, "RUSAGE_THREAD")
    monkeypatch.setattr(disk, "has_private_pages", lambda address: None)
    monkeypatch.setattr(files, "_cold", True)
    source = source_of("shards", tmp_path)
    for rows in source, arrange(shmfeed.Pipeline(source, 4, shuffle=True), 0).rows:
        assert np.array_equal(rows.columns[0].read(np.array([20, 9, 35])), X[[20, 9, 35]])
    mapped = np.load(tmp_path / "0.npy", "c")
    assert np.array_equal(shmfeed.rows(mapped)[2], X[2])
    mapped[6, 5] = -1
    with pytest.raises(shmfeed.UsageError, match="changes that are not in its file"):
        shmfeed.rows(mapped)


def test_unpacking_leaves_the_callers_progress_bars_alone(tmp_path):
    from tqdm import tqdm

    before = tqdm.monitor_interval, tqdm.get_lock()
    source_of("stream", tmp_path)[0]
    assert (tqdm.monitor_interval, tqdm.get_lock()) == before


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["stream", "shards", "gzip", "lzf"])
def test_a_source_is_a_torch_dataset(tmp_path, layout):
    from torch.utils.data import DataLoader

    source = source_of(layout, tmp_path)
    source[0]
    assert np.array_equal(np.concatenate(list(DataLoader(source, 8, num_workers=2))), X)
