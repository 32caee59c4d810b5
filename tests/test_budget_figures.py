"""The figure in a BudgetError works the first time, and large batches and long runs stay within the budget."""

import re

import numpy as np
import pytest
from support import arena_memory, private_memory, run_with_helpers
from user_checks import Indexed

import shmfeed

SIZES = [4, *np.random.default_rng(5).integers(1, 500, 24).tolist()]


def varying(index):
    return np.zeros((SIZES[index], 6000), "f4")


PIPELINES = {
    "mixed items": lambda: shmfeed.Pipeline(shmfeed.batches(Indexed(25, varying)), 48, shuffle=True),
    "listed items": lambda: shmfeed.Pipeline(shmfeed.batches(list(map(varying, range(25)))), 48, shuffle=True),
    "whole items": lambda: shmfeed.Pipeline(shmfeed.batches(Indexed(25, varying)), shuffle=False),
    "large samples": lambda: shmfeed.Pipeline(
        shmfeed.samples(Indexed(40, lambda i: np.zeros(10**5))), 16, shuffle=True
    ),
    "growing map": lambda: shmfeed.Pipeline(np.arange(9), 3, shuffle=True, map_batch=lambda x: np.zeros((3, 10**6))),
    "shards": lambda: shmfeed.Pipeline(
        shmfeed.generator(lambda shard: (np.zeros((8, 10**5)) for _ in range(2)), shards=range(8)), 5, shuffle=False
    ),
}


@pytest.mark.parametrize("workers", [2, None, 0])
@pytest.mark.parametrize("kind", PIPELINES)
def test_the_figure_in_a_refusal_works_the_first_time(kind, workers):
    def rows(memory, workers):
        with shmfeed.start(pipeline, memory=memory, workers=workers) as feed:
            return sum(map(len, feed))

    pipeline = PIPELINES[kind]()
    with pytest.raises(shmfeed.BudgetError) as refusal:
        rows("60MiB", workers)
    figure = re.search(r"Give (?:at least |memory=)(\d+MiB)", str(refusal.value))[1]
    assert rows(figure, workers) == {"large samples": 40, "growing map": 9, "shards": 128}.get(kind, sum(SIZES))


def test_batches_of_a_million_shuffled_rows_stay_within_the_budget(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(6 * 10**6))
    pipeline = shmfeed.Pipeline(shmfeed.arrays(tmp_path / "rows.npy")[: 5 * 10**6], 10**6, shuffle=True)
    with shmfeed.start(pipeline, memory="128MiB") as feed:
        sums, used = zip(*((batch.sum(), private_memory(feed) + arena_memory(feed)) for batch in feed), strict=True)
    assert sum(sums) == sum(range(5 * 10**6))
    assert max(used) <= 128 << 20


@pytest.mark.heavy
def test_400_epochs_with_hooks_leave_memory_and_processes_level():
    source = """
        import numpy as np, psutil, shmfeed
        from support import pids
        from user_checks import joined, megabytes_with_trainer

        class Rotating:
            first = 0
            def __len__(self): return 3
            def __getitem__(self, index): return np.array([self.first + index])
            def on_epoch_end(self): self.first += 1

        def level():
            try:
                return megabytes_with_trainer(feed), len(pids(feed)), psutil.Process(feed.stats().pid).num_fds()
            except OSError:
                # A process of the epoch before has just ended.
                return level()

        with shmfeed.start(shmfeed.Pipeline(shmfeed.batches(Rotating()), shuffle=False)) as feed:
            for epoch in range(400):
                assert joined(feed) == [epoch, epoch + 1, epoch + 2]
                if 20 <= epoch < 25 or epoch >= 395:
                    print(*level())
    """
    early, late = np.median(np.loadtxt(run_with_helpers(source).splitlines()).reshape(2, 5, 3), axis=1)
    megabytes, processes, descriptors = late - early
    assert megabytes < 10 and processes <= 2 and descriptors <= 6
