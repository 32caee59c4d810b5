"""Promise 1: the server, its workers and the arena stay within the budget."""

import gc
from itertools import islice

import numpy as np
import psutil
import pytest
from support import arena_memory, pids, private_memory

import shmfeed

MIB = 1 << 20


def sparse(path, shape):
    np.lib.format.open_memmap(path, "w+", "u1", shape)
    return shmfeed.arrays(path)


def use(pipeline, steps, **options):
    """The memory of the processes, and of the arena, after some work."""
    with shmfeed.start(pipeline, **options) as feed:
        for _ in islice(feed, steps):
            pass
        return private_memory(feed), arena_memory(feed)


def test_a_worker_costs_under_3_mb_and_the_budget_holds(tmp_path):
    pipeline = shmfeed.Pipeline(sparse(tmp_path / "x.npy", (40_000, 128, 128, 3)), 64, shuffle=True)
    used = {workers: use(pipeline, 300, workers=workers, memory="512MiB") for workers in (1, 8, 64)}
    assert all(sum(parts) <= 512 * MIB for parts in used.values())
    assert (used[8][0] - used[1][0]) / 7 <= 3e6 and (used[64][0] - used[8][0]) / 56 <= 3e6


@pytest.mark.parametrize("row", [(128, 128, 3), (200,)])
def test_200_gb_of_rows_need_no_more_memory(tmp_path, row):
    source = sparse(tmp_path / "x.npy", (200 * 10**9 // int(np.prod(row)), *row))
    assert sum(use(shmfeed.Pipeline(source, 64, shuffle=True), 100, workers=8)) <= 512 * MIB


def test_the_least_budget_is_kept_too(tmp_path):
    pipeline = shmfeed.Pipeline(sparse(tmp_path / "x.npy", (4000, 128, 128, 3)), 64, shuffle=True)
    assert sum(use(pipeline, 60, workers=4, memory="70MiB")) <= 70 * MIB


@pytest.mark.heavy
def test_many_epochs_with_validation_and_hooks_stay_level():
    class Shuffling(list):
        def on_epoch_end(self):
            np.random.shuffle(self)

    def level(feed):
        gc.collect()
        processes = [psutil.Process(pid) for pid in pids(feed)]
        descriptors = processes[0].num_fds() + psutil.Process().num_fds()
        return private_memory(feed), descriptors, len(processes[0].children(recursive=True))

    source = shmfeed.batches(Shuffling(np.full((4, 1000), number) for number in range(6)))
    with shmfeed.start(shmfeed.Pipeline(source, shuffle=False), workers=2) as feed:
        levels = []
        for epoch in range(200):
            assert sorted(batch[0, 0] for batch in feed) == list(range(6))
            assert len(list(feed.epoch(0))) == 6 if epoch % 10 == 0 else True
            levels += [level(feed)] if epoch in (25, 195) else []
    (memory, descriptors, processes), later = levels
    assert later[0] < memory + 12 * MIB and later[1] <= descriptors + 4 and later[2] <= processes + 4


def test_many_workers_that_share_large_batches_of_images_stay_within_the_budget(tmp_path):
    from PIL import Image

    Image.effect_noise((300, 300), 60).convert("RGB").save(tmp_path / "photo.jpg")
    source = shmfeed.images([tmp_path / "photo.jpg"] * 6000, size=(224, 224))
    with shmfeed.start(shmfeed.Pipeline(source, 64, shuffle=True), workers=24, memory="350MiB") as feed:
        peak = max(private_memory(feed) + arena_memory(feed) for step, _ in enumerate(feed) if step % 10 == 9)
    assert peak <= 350 << 20
