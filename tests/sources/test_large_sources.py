"""The budget holds with any number of shards, and any selection."""

import re
import tracemalloc

import h5py
import numpy as np
import pytest
from support import arena_memory, as_bytes, private_memory

import shmfeed
from shmfeed.formats import packed
from shmfeed.plan.reading import arrange

LAYOUTS = {"contiguous": {}, "gzip": {"chunks": (2, 64), "compression": "gzip"}, "lzf": {"compression": "lzf"}}


def write(path, number, layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.full((4, 64), number, "f4"), **LAYOUTS[layout])
        file.create_dataset("y", data=np.arange(4) + 4 * number, **{"compression": "gzip"} if layout == "lzf" else {})
    return path


def epoch(source, **options):
    with shmfeed.start(shmfeed.Pipeline(source, 5, **options), workers=2) as feed:
        return as_bytes(feed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_shards_give_the_same_batches(tmp_path, monkeypatch, layout):
    paths = [str(write(tmp_path / f"{number}.h5", number, layout)) for number in range(40)]
    live = shmfeed.arrays(paths, ("x", "y"))
    monkeypatch.setattr(packed, "MAX_LIVE", 10)
    source = shmfeed.arrays(paths, ("x", "y"))
    assert source.paths == paths and source[-1][1] == 159
    assert source.describe(6) == live.describe(6)
    assert epoch(source, shuffle=True) == epoch(live, shuffle=True)
    assert epoch(source.sliding(3), shuffle=True) == epoch(live.sliding(3), shuffle=True)


def test_a_virtual_dataset_packs_its_sources_too(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "MAX_LIVE", 2)
    layout = h5py.VirtualLayout((20, 64), "f4")
    for number in range(5):
        path = write(tmp_path / f"{number}.h5", number, "gzip")
        layout[4 * number : 4 * number + 4] = h5py.VirtualSource(path, "x", (4, 64))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert [row[0] for row in shmfeed.arrays(tmp_path / "all.h5")] == np.arange(5).repeat(4).tolist()


@pytest.mark.parametrize("count", [packed.MAX_LIVE, 2 * packed.MAX_LIVE])
@pytest.mark.heavy
def test_thousands_of_shards_keep_the_least_budget(tmp_path, count):
    source = shmfeed.arrays([write(tmp_path / "a.h5", 0, "gzip")] * count, ("x", "y"))
    pipeline = shmfeed.Pipeline(source, 64, shuffle=True)
    with pytest.raises(shmfeed.BudgetError) as refusal:
        shmfeed.start(pipeline, workers=4, memory="50MiB")
    (least,) = re.findall(r"at least (\d+)MiB", str(refusal.value))
    with shmfeed.start(pipeline, workers=4, memory=f"{least}MiB") as feed:
        assert sum(len(y) for _, y in feed) == 4 * count
        assert private_memory(feed) + arena_memory(feed) <= int(least) << 20


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("is_sorted", "row_bytes"), [(True, 4), (False, 12)])
def test_a_large_selection_is_counted_and_never_copied(tmp_path, is_sorted, row_bytes):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "i8", (40_000_000,))
    chosen = np.arange(0, 40_000_000, 8)
    pipeline = shmfeed.Pipeline(shmfeed.arrays(tmp_path / "x.npy")[chosen[:: 1 if is_sorted else -1]], 64, shuffle=True)
    reading, peak = peak_of(lambda: arrange(pipeline, 2))
    assert reading.edges is not None and reading.held_bytes >= row_bytes * len(chosen)
    assert peak < (row_bytes - 4) * len(chosen) + (10 << 20)


@pytest.mark.parametrize("choose", [lambda s: s[::2], lambda s: s.sliding([0, 2]), lambda s: s.sliding(2)])
def test_reading_a_large_batch_takes_little_more_than_the_batch(tmp_path, choose):
    values = np.arange(1 << 20, dtype="i4")
    for number, part in enumerate(np.split(values, 4)):
        np.save(tmp_path / f"{number}.npy", part)
    (column,) = choose(shmfeed.arrays(tmp_path / "*.npy")).columns
    samples = np.random.default_rng(0).integers(len(column), size=150_000)
    out, peak = peak_of(lambda: column.read(samples))
    assert np.array_equal(out, column.spanned(samples)) and peak < out.nbytes + (3 << 20)
