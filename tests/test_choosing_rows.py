"""Selection, split, sliding and `order` deliver the rows that NumPy indexing would."""

import os

import h5py
import numpy as np
import pytest
from PIL import Image
from user_checks import Indexed, batches_of, epochs_of, feed_of, joined, megabytes

import shmfeed
from shmfeed import DataError, UsageError, UserCodeError

ROWS = 240
X = (np.arange(ROWS)[:, None] * 10 + np.arange(3)).astype("i4")
SEAMS = [50, 57, 170]
LAYOUTS = ["contiguous", "gzip", "shards", "memmap", "memory"]


def source_of(layout, folder, values=X, chunk=16):
    if layout == "memory":
        return shmfeed.rows(values)
    if layout == "memmap":
        (folder / "x.bin").write_bytes(b"header" + values.tobytes())
        return shmfeed.rows(np.memmap(folder / "x.bin", values.dtype, "r", 6, values.shape))
    if layout == "shards":
        for number, part in enumerate(np.split(values, SEAMS)):
            np.save(folder / f"x{number}.npy", part)
        return shmfeed.arrays(folder / "x*.npy")
    options = {"chunks": (chunk, *values.shape[1:]), "compression": "gzip"} if layout == "gzip" else {}
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=values, **options)
    return shmfeed.arrays(folder / "x.h5")


def read(source):
    return source.columns[0].read(np.arange(len(source)))


def random_choice(rng, length):
    low, high = sorted(rng.integers(length + 1, size=2))
    return [
        slice(low // 3, high + length // 2),
        slice(-high - 1, None, int(rng.integers(1, 4))),
        slice(None, None, -int(rng.integers(1, 3))),
        rng.integers(-length, length, size=length),
        rng.permutation(length)[: high + 1].tolist(),
        np.r_[low // 2 : length, : low // 2 + 1],
        (rng.random(length) < 0.9) | (np.arange(length) == 0),
    ][rng.integers(7)]


def slid(rows, offsets, stride, seams):
    """The sliding samples of those row numbers, worked out one by one."""
    runs = [[]]
    for row in rows:
        if runs[-1] and (row != runs[-1][-1] + 1 or row in seams):
            runs.append([])
        runs[-1].append(row)
    return np.array(
        [[run[at + offset] for offset in offsets] for run in runs for at in range(0, len(run) - max(offsets), stride)]
    )


def random_chain(rng, source, seams):
    """A source after some random steps, and the row numbers that it should hold."""
    rows = np.arange(ROWS)
    for step in rng.choice(["select", "split", "slide"], rng.integers(1, 6), p=[0.5, 0.2, 0.3]):
        if step == "select" or rows.ndim > 1 or len(rows) < 2:
            chosen = random_choice(rng, len(rows))
            if len(rows[chosen]):
                source, rows = source[chosen], rows[chosen]
        elif step == "split":
            fraction, seed, side = rng.uniform(0.05, 0.5), int(rng.integers(99)), int(rng.random() < 0.3)
            places = read(shmfeed.rows(np.arange(len(rows))).split(fraction, seed)[side])
            source, rows = source.split(fraction, seed)[side], rows[places]
        else:
            length = int(rng.integers(1, 12)) if rng.random() < 0.6 else rng.integers(9, size=3).tolist()
            stride, across = int(rng.integers(1, 4)), bool(rng.integers(2))
            offsets = length if isinstance(length, list) else range(length)
            expected = slid(rows, offsets, stride, [] if across else seams)
            if len(expected):
                source, rows = source.sliding(length, stride, across_files=across), expected
            else:
                with pytest.raises(UsageError, match="smaller length"):
                    source.sliding(length, stride, across_files=across)
    return source, rows


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chains_of_selection_split_and_sliding_agree_with_numpy(tmp_path, layout):
    whole = source_of(layout, tmp_path)
    for seed in range(400):
        rng = np.random.default_rng(seed)
        source, rows = random_chain(rng, whole, SEAMS if layout == "shards" else [])
        assert np.array_equal(read(source), X[rows]), seed
        some = rng.integers(len(rows), size=9)
        assert np.array_equal(source.columns[0].read(some), X[rows[some]]), seed


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chains_agree_with_numpy_through_feeds(tmp_path, layout):
    whole = shmfeed.rows((source_of(layout, tmp_path), np.arange(ROWS)))
    for seed in range(int(os.environ.get("SHMFEED_TEST_CHAINS", 6))):
        rng = np.random.default_rng([seed, LAYOUTS.index(layout)])
        source, rows = random_chain(rng, whole, SEAMS if layout == "shards" else [])
        batches = batches_of(source, 7, shuffle=bool(seed % 2))
        arrange = sorted if seed % 2 else list
        assert arrange(joined(batches, 1)) == arrange(rows.tolist()), seed
        assert joined(batches, 0) == X[joined(batches, 1)].tolist(), seed


def test_split_is_disjoint_random_ordered_and_set_by_its_seed():
    source = shmfeed.rows(np.arange(1000))
    train, validation = (read(part).tolist() for part in source.split(0.2))
    assert (len(train), sorted(train + validation)) == (800, list(range(1000)))
    assert (train, validation) == (sorted(train), sorted(validation))
    assert np.bincount(np.array(validation) // 250).min() > 30
    assert read(source.split(0.2)[1]).tolist() == validation != read(source.split(0.2, seed=1)[1]).tolist()


def test_a_selection_keeps_its_own_copy_of_the_indices():
    indices = np.array([3, 1], np.uint32)
    source = shmfeed.rows(X)[indices]
    indices[:] = 0
    assert np.array_equal(read(source), X[[3, 1]])


@pytest.mark.parametrize("batch_size", [None, 3])
def test_user_code_can_be_selected_and_split(batch_size):
    source = shmfeed.batches(Indexed(10, lambda i: np.array([i, i])))
    assert joined(batches_of(source[2:][[5, 0, 0]], batch_size)) == [7, 7, 2, 2, 2, 2]
    parts = [joined(batches_of(part, batch_size, shuffle=True)) for part in source.split(0.3)]
    assert len(parts[1]) == 6 and sorted(parts[0] + parts[1]) == np.arange(10).repeat(2).tolist()


def test_samples_of_user_code_slide():
    source = shmfeed.samples(Indexed(6, lambda i: np.array([i, -i])))[1:].sliding(3)
    assert joined(batches_of(source, 2)) == [[[i, -i] for i in range(at, at + 3)] for at in (1, 2, 3)]


def test_scikit_learn_splits_work_as_they_come(tmp_path):
    from sklearn import model_selection as splits

    source, labels, groups = source_of("gzip", tmp_path), np.arange(ROWS) % 3, np.arange(ROWS) // 20
    for folds in (
        splits.KFold(3, shuffle=True, random_state=0).split(X),
        splits.GroupKFold(3).split(X, groups=groups),
        splits.StratifiedShuffleSplit(2, random_state=0).split(X, labels),
    ):
        for train, test in folds:
            assert np.array_equal(read(source[train]), X[train])
            assert np.array_equal(read(source[test]), X[test])
        assert joined(batches_of(source[test], 16)) == X[test].tolist()
    assert sorted(joined(batches_of(source[train], 16, shuffle=True))) == sorted(X[train].tolist())


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_chunk_that_holds_no_chosen_row_is_never_decoded(tmp_path, shuffle):
    source_of("gzip", tmp_path)
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        for start in range(16, ROWS, 32):
            file["x"].id.write_direct_chunk((start, 0), b"not gzip")
    source, chosen = (
        shmfeed.arrays(tmp_path / "x.h5"),
        (np.arange(ROWS) % 32 < 16) & (np.arange(ROWS) % 3 > 0),
    )
    assert sorted(joined(batches_of(source[chosen], 8, shuffle=shuffle))) == X[chosen].tolist()
    backwards = np.flatnonzero(chosen)[::-1]
    assert sorted(joined(batches_of(source[backwards], 8, shuffle=shuffle))) == X[chosen].tolist()
    with pytest.raises(DataError, match=r"x\.h5"):
        batches_of(source, 8, shuffle=shuffle)


def sparse(path, size):
    with open(path, "wb") as file:
        file.truncate(size)
    return np.memmap(path, "u2", "r")


def test_an_index_array_is_held_once_however_many_workers_run(tmp_path):
    indices = np.random.default_rng(0).integers(1 << 16, size=10_000_000)
    source = shmfeed.rows(sparse(tmp_path / "x.bin", 1 << 30).reshape(1 << 16, -1))[indices]
    memory = []
    for workers in (1, 6):
        with feed_of(source, 64, shuffle=True, workers=workers) as feed:
            assert sum(len(batch) for _, batch in zip(range(500), feed, strict=False)) == 32000
            memory.append(megabytes(feed, "Pss_Anon"))
    assert memory[1] - memory[0] < 30


def test_sliding_over_200_gb_needs_no_index_and_fits_the_default_budget(tmp_path):
    source = shmfeed.rows(sparse(tmp_path / "tokens.bin", 200 * 10**9)).sliding(1025)
    assert len(source) == 10**11 - 1024
    with feed_of(source, 32, shuffle=True) as feed:
        assert {batch.shape for _, batch in zip(range(50), feed, strict=False)} == {(32, 1025)}
        assert megabytes(feed, "Pss_Anon") + megabytes(feed, "Pss_Shmem") < 256


@pytest.mark.parametrize("layout", ["contiguous", "gzip", "memmap"])
def test_sliding_samples_get_a_real_shuffle(tmp_path, layout):
    source = source_of(layout, tmp_path, np.arange(20_015), chunk=100).sliding(16)
    epochs = [np.array(joined(batches)) for batches in epochs_of(source, 100, epochs=2, shuffle=True)]
    assert not np.array_equal(*epochs)
    for samples in epochs:
        assert np.array_equal(samples, samples[:, :1] + np.arange(16))
        assert np.array_equal(np.sort(samples[:, 0]), np.arange(20_000))
        # A true shuffle puts 63.4 of the 100 stretches in a batch, on average.
        stretches = [len(set(batch // 200)) for batch in samples[:, 0].reshape(-1, 100)]
        assert min(np.mean(stretches[:10]), np.mean(stretches), np.mean(stretches[-10:])) > 59


def test_negative_offsets_look_back():
    assert read(shmfeed.rows(np.arange(6)).sliding([-3, -1, 0])).tolist() == [[0, 2, 3], [1, 3, 4], [2, 4, 5]]


def test_views_of_a_memmap_are_read_from_its_file(tmp_path):
    X.astype(">i4").tofile(tmp_path / "x.bin")
    mapped = np.memmap(tmp_path / "x.bin", ">i4", "r", shape=X.shape)
    views = lambda x: (x[100:150], x[:100:2, 1:], x[49::-1, ::2], x[:50, 0])  # noqa: E731
    assert {column.shards[0].path for column in shmfeed.rows(views(mapped)).columns} == {str(tmp_path / "x.bin")}
    batches = batches_of(views(mapped), 16)
    assert [joined(batches, field) for field in range(4)] == [view.tolist() for view in views(X)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_order_lists_the_rows_of_each_epoch(tmp_path, layout):
    def order(epoch, rng):
        return [(7 * i + epoch) % 100 for i in range(130)]

    with feed_of(source_of(layout, tmp_path)[::2], 16, order=order) as feed:
        assert len(feed) == 9
        for epoch in range(4):
            assert joined(feed) == X[::2][order(epoch, None)].tolist()
        assert joined(feed.epoch(1, 2)) == X[::2][order(1, None)[32:]].tolist()


def test_order_is_called_once_an_epoch(tmp_path):
    def order(epoch, rng):
        with open(tmp_path / "calls", "a") as calls:
            print(epoch, file=calls)
        return rng.permutation(ROWS)

    epochs_of(X, 4, epochs=3, order=order, workers=4)
    assert [(tmp_path / "calls").read_text().split().count(epoch) for epoch in "012"] == [1, 1, 1]


LABELS = np.repeat([0, 1, 2], [1800, 150, 50])


@pytest.mark.parametrize(
    ("recipe", "shares", "tolerance"),
    [("balanced", [1 / 3] * 3, 0.04), ("weighted", [0.6, 0.3, 0.1], 0.04), ("quota", [1 / 3] * 3, 1e-9)],
)
def test_order_recipes_give_the_shares_asked_for_at_any_worker_count(recipe, shares, tolerance):
    weights = 1 / np.bincount(LABELS)[LABELS] if recipe == "balanced" else np.array([1, 6, 6])[LABELS]
    members = [np.flatnonzero(label == LABELS) for label in range(3)]

    def order(epoch, rng):
        if recipe == "quota":
            return rng.permutation(np.concatenate([rng.choice(rows, 50, replace=False) for rows in members]))
        return rng.choice(len(weights), len(weights), p=weights / weights.sum())

    one, three = (
        [joined(batches) for batches in epochs_of(np.arange(2000), 64, epochs=2, order=order, workers=workers)]
        for workers in (1, 3)
    )
    assert one == three and one[0] != one[1]
    for rows in one:
        assert np.bincount(LABELS[rows]) / len(rows) == pytest.approx(shares, abs=tolerance)


@pytest.mark.heavy
def test_a_torch_sampler_is_an_order():
    from torch.utils.data import WeightedRandomSampler

    sampler = WeightedRandomSampler(1 / np.bincount(LABELS)[LABELS], 1500)
    with feed_of(np.arange(2000), 64, order=lambda epoch, rng: sampler) as feed:
        epochs = [joined(feed) for _ in range(4)]
        assert joined(feed.epoch(1)) == epochs[1] != epochs[0]
    for rows in epochs:
        assert np.bincount(LABELS[rows]) / 1500 == pytest.approx([1 / 3] * 3, abs=0.05)


def test_images_pair_with_masks_by_name_and_masks_keep_their_values(tmp_path):
    rng = np.random.default_rng(0)
    for folder in "images", "masks":
        (tmp_path / folder).mkdir()
    for i in range(12):
        Image.fromarray(np.full((37, 53, 3), 20 * i, "u1")).save(tmp_path / f"images/{i}.bmp")
        Image.fromarray(rng.choice(np.uint8([i, 200]), (37, 53))).save(tmp_path / f"masks/{i}.png")

    def pairs(size):
        images = shmfeed.images(tmp_path / "images", size=size, mode="grey")
        return shmfeed.rows((images, shmfeed.images(tmp_path / "masks", size=size, mode="mask")))

    for size in (16, 16), (64, 90):
        batches = batches_of(pairs(size).split(0.25)[0], 4, shuffle=True)
        images, masks = (np.array(joined(batches, field)) for field in (0, 1))
        assert images.shape == masks.shape == (9, *size, 1)
        assert [set(np.unique(mask)) for mask in masks] == [{image.max() // 20, 200} for image in images]
    (tmp_path / "masks/7.png").unlink()
    with pytest.raises(DataError, match=r"'7'.*no file of the same name"):
        pairs((8, 8))


@pytest.mark.parametrize(
    ("choose", "words"),
    [
        (lambda s: s[[0, 240]], "Index 240 is out of range.*240 rows"),
        (lambda s: s[[-241]], "Index -241 is out of range"),
        (lambda s: s[:10][[10]], "out of range.*10 rows"),
        (lambda s: s[np.ones(239, bool)], "239 entries.*240 rows"),
        (lambda s: s[[1.0, 2.0]], "must be integers"),
        (lambda s: s[: 0.8 * len(s)], "cannot select rows"),
        (lambda s: s[[]], "empty"),
        (lambda s: s[5:5], "empty"),
        (lambda s: s[np.zeros(240, bool)], "empty"),
        (lambda s: s[3.0], "For one sample, give an int"),
        (lambda s: s[240], "Index 240 is out of range"),
        (lambda s: s[np.where(X[:, 0] > 50)], "flat list"),
        (lambda s: s.split(10), "between 0 and 1"),
        (lambda s: s.split(0.1, seed=-1), "seed"),
        (lambda s: s.split(0.1, seed=None), "seed"),
        (lambda s: s.sliding(241), "longer than all 240 rows"),
        (lambda s: s.sliding(114), "longest run.*113.*across_files"),
        (lambda s: s[::2].sliding(2), "gap in a selection"),
        (lambda s: s.sliding(0), "at least 1"),
        (lambda s: s.sliding(2, 0), "stride"),
        (lambda s: s.sliding(4).split(0.1), "split after sliding"),
        (lambda s: s.sliding(4)[::2].split(0.1), "split after sliding"),
        (lambda s: shmfeed.rows((s.sliding(1), np.arange(240))).split(0.1), "split after sliding"),
        (lambda s: shmfeed.Pipeline(s, 4, shuffle=True, order=lambda *_: [0]), "exactly one"),
    ],
)
def test_a_wrong_choice_of_rows_is_refused_with_its_cause(tmp_path, choose, words):
    with pytest.raises(UsageError, match=words):
        choose(source_of("shards", tmp_path))


@pytest.mark.parametrize("choose", [lambda s: s[:2], lambda s: s.split(0.5), lambda s: s.sliding(2)])
def test_generators_and_objects_that_reorder_themselves_refuse_selection(choose):
    class Hooked(Indexed):
        def on_epoch_end(self):
            self.make = float

    with pytest.raises(UsageError, match="generator or iterable cannot be indexed"):
        choose(shmfeed.generator(list))
    hooked = shmfeed.samples(Hooked(4, int))
    for source in hooked, shmfeed.rows((hooked, np.arange(4))):
        with pytest.raises(UsageError, match="Hooked has an epoch hook"):
            choose(source)


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ([0, 1, 2], "4 rows in epoch 0, but 3 in epoch 1"),
        ([0, 1, 2, 240], "240 is out"),
        ([0.0] * 4, "integers"),
    ],
)
def test_a_bad_order_fails_in_its_own_epoch(later, words):
    with feed_of(X, 2, order=lambda epoch, rng: later if epoch else range(4)) as feed:
        assert joined(feed) == X[:4].tolist()
        with pytest.raises(UserCodeError, match=words):
            list(feed)
