"""What the tests of user code and of chosen rows share."""

from contextlib import contextmanager

import numpy as np
import psutil

import shmfeed


@contextmanager
def feed_of(source, batch_size=None, *, workers=2, memory=None, timeout=60, **options):
    if "order" not in options:
        options.setdefault("shuffle", False)
    pipeline = shmfeed.Pipeline(source, batch_size, **options)
    with shmfeed.start(pipeline, workers=workers, memory=memory, timeout=timeout) as feed:
        yield feed


def epochs_of(source, batch_size=None, *, epochs, **options):
    with feed_of(source, batch_size, **options) as feed:
        return [list(feed) for _ in range(epochs)]


def batches_of(source, batch_size=None, **options):
    return epochs_of(source, batch_size, epochs=1, **options)[0]


def joined(batches, field=None):
    return np.concatenate([batch if field is None else batch[field] for batch in batches]).tolist()


class Indexed:
    """`length` items, each made by `make(index)`."""

    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def megabytes(feed, field):
    """The sum of a field of smaps_rollup over the server's processes."""
    stats, total = feed.stats(), 0
    for pid in {stats.pid, *stats.template_pids, *stats.worker_pids}:
        assert psutil.pid_exists(pid)
        with open(f"/proc/{pid}/smaps_rollup") as lines:
            total += next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
    return total / 1024
