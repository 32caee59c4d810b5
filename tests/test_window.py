"""Blocks, window and batches, through real feeds."""

import h5py
import numpy as np
import pytest
from support import as_bytes, joined

import shmfeed

ROWS = 40_000


@pytest.fixture(scope="module", params=["gzip", "tiny"])
def source(request, tmp_path_factory):
    """Rows that hold their own number, in far more blocks than the window does."""
    folder = tmp_path_factory.mktemp("sorted")
    if request.param == "tiny":
        # More shards than are ever mapped.
        for shard, part in enumerate(np.array_split(np.arange(ROWS).repeat(4).reshape(ROWS, 4), 700)):
            np.save(folder / f"{shard:03}.npy", part)
        return shmfeed.rows((shmfeed.arrays(folder / "*.npy"), np.arange(ROWS)))
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.arange(ROWS).repeat(512).reshape(ROWS, -1), chunks=(64, 512), compression=1)
        file.create_dataset("y", data=np.arange(ROWS), chunks=(5000,), compression=1)
    return shmfeed.arrays(folder / "rows.h5", ("x", "y"))


def rows_of(batches):
    rows = []
    for x, y in batches:
        assert (x[:, 0] == y).all() and (x[:, -1] == y).all()
        rows.append(y.copy())
    return rows


def entropy(batches, classes):
    shares = [np.unique(batch * classes // ROWS, return_counts=True)[1] / len(batch) for batch in batches]
    return np.mean([-(share * np.log(share)).sum() for share in shares])


@pytest.mark.parametrize("size", [64, 1000])
def test_sorted_labels_are_really_shuffled_from_start_to_end(source, size):
    with shmfeed.start(shmfeed.Pipeline(source, size, shuffle=True)) as feed:
        first, second = rows_of(feed), rows_of(feed)
    assert sorted(joined(first)) == sorted(joined(second)) == list(range(ROWS))
    true = np.random.default_rng(0).permutation(ROWS).reshape(-1, size)
    edge = max(len(first) // 40, 1)
    for classes in (10, 100):
        for part in (first, first[:edge], first[-edge:]):
            assert entropy(part, classes) >= 0.95 * entropy(true, classes)
    later = np.argsort(joined(second)) // size
    assert np.mean([len(set(later[batch])) / min(size, len(first)) for batch in first]) > 0.7


def test_the_stream_does_not_depend_on_workers_or_budget_and_resumes_anywhere(source):
    pipeline = shmfeed.Pipeline(source, 100, shuffle=True)
    with shmfeed.start(pipeline, workers=1, memory="120MiB") as small, shmfeed.start(pipeline, workers=5) as large:
        whole = as_bytes(rows_of(small.epoch(1)))
        assert as_bytes(rows_of(large.epoch(1))) == whole
        assert as_bytes(rows_of(small.epoch(1, start=333))) == whole[333:]


def test_each_block_is_decoded_once_and_kept_where_there_is_room(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.zeros((400 * 4, 1 << 16), "u1"), chunks=(4, 1 << 16), compression=1)
    pipeline = shmfeed.Pipeline(shmfeed.arrays(tmp_path / "rows.h5"), 16, shuffle=True)
    decoded = {}
    for memory in ("120MiB", "512MiB"):
        with shmfeed.start(pipeline, workers=2, memory=memory) as feed:
            assert sum(len(batch) for _ in range(3) for batch in feed) == 3 * 1600
            decoded[memory] = feed.stats().blocks_decoded
    # The fourth epoch's first window is read ahead.
    assert decoded["512MiB"] == 400 < decoded["120MiB"] <= 3 * 400 + 200


def test_a_job_that_has_no_room_for_its_own_window_is_told_the_budget(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.zeros((900 * 4, 1 << 16), "u1"), chunks=(4, 1 << 16), compression=1)
    pipeline = shmfeed.Pipeline(shmfeed.arrays(tmp_path / "rows.h5"), 16, shuffle=True)
    with shmfeed.start(pipeline, workers=2, memory="120MiB") as feed:
        with pytest.raises(shmfeed.BudgetError, match=r"each need a shuffle window.*Give memory=(\w+)") as refusal:
            all(zip(feed.epoch(0), feed.epoch(1), strict=True))
        assert sum(map(len, feed)) == 3600
    with shmfeed.start(pipeline, workers=2, memory=str(refusal.value).split("memory=")[1].split()[0]) as feed:
        assert sum(1 for _ in zip(feed.epoch(0), feed.epoch(1), strict=True)) == 225


def test_cached_tiny_rows_skip_the_blocks_and_keep_their_order(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", "i4", (320_000, 256))
    rows[:] = np.arange(len(rows))[:, None]
    rows.flush()
    pipeline = shmfeed.Pipeline(shmfeed.arrays(tmp_path / "rows.npy"), 1000, shuffle=True)
    orders, blocks = [], []
    # So many workers cannot afford the page tables of a mapping.
    for workers in (2, 16):
        with shmfeed.start(pipeline, workers=workers) as feed:
            orders.append([row for epoch in (0, 1) for batch in feed.epoch(epoch, 7) for row in batch[:, -1].tolist()])
            blocks.append(feed.stats().blocks_decoded)
    assert orders[0] == orders[1] and len(set(orders[0][:313_000])) == 313_000
    assert blocks[0] == 0 < blocks[1]
