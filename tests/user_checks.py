"""What the tests of user code and of chosen rows share."""

import os
from contextlib import contextmanager

import numpy as np
from support import pids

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


def log_call(path, *values):
    """Leaves a line that the test can read, from whichever process runs the user's code."""
    with open(path, "a") as file:
        file.write(" ".join(map(str, values)) + "\n")


def logged_calls(path):
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


class Indexed:
    """`length` items, each made by `make(index)`."""

    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def megabytes_with_trainer(feed):
    """Anonymous and shared memory in all. A fork shares the trainer's pages, so only the sum means anything."""
    return sum(_megabytes([os.getpid(), *pids(feed)], field) for field in ("Pss_Anon", "Pss_Shmem"))


def megabytes(feed, field):
    """The sum of a field of smaps_rollup over the server's processes."""
    return _megabytes(pids(feed), field)


def _megabytes(processes, field):
    total = 0
    for pid in set(processes):
        with open(f"/proc/{pid}/smaps_rollup") as lines:
            total += next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
    return total / 1024
