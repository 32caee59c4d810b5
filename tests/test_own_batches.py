"""A delivered batch is the receiver's own: nobody else sees its changes, and keeping it keeps only its memory."""

import gc
import multiprocessing
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import joined, numbered
from user_checks import epochs_of

import shmfeed

MIB = 1 << 20
private_and_named = pytest.mark.parametrize("name", [None, "own"])


def wide(rows, row_bytes, batch_size=8):
    """Batches of (x, y), where each row of x is filled with its y."""
    return numbered(rows, batch_size, map_batch=lambda y: (y[:, None].repeat(row_bytes // 8, 1), y))


def arena_bytes():
    """What the kernel holds for the arenas that this process has open."""
    arenas = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if "shmfeed-arena" in os.readlink(f"/proc/self/fd/{name}"):
                status = os.fstat(int(name))
                arenas[status.st_ino] = status.st_blocks * 512
    return sum(arenas.values())


@private_and_named
@pytest.mark.parametrize("rows", [8, 400])
def test_writing_to_a_batch_changes_no_later_pass_and_no_other_iterator(name, rows):
    with shmfeed.start(wide(rows, 1 << 16), name=name) as feed:
        peeked, _ = next(iter(feed))
        peeked[:] = -1
        for (one, y), (other, _), (third, _) in zip(feed, feed.epoch(0), feed.epoch(0), strict=True):
            for x in (one, other, third):
                assert (x == y[:, None]).all()
                x[:] = -2
        assert (peeked == -1).all()


@private_and_named
@pytest.mark.parametrize(("field", "most"), [(0, 2 * MIB), (1, 0)], ids=["rows", "labels"])
def test_an_array_kept_from_a_closed_feed_keeps_only_its_own_memory(name, field, most):
    gc.collect()
    before = arena_bytes()
    with shmfeed.start(wide(80, 1 << 17), name=name, workers=4) as feed:
        held = [*feed, *feed]
        kept, labels = held[3][field], held[3][1].copy()
        assert arena_bytes() - before > 16 * MIB
        del held
    # A named server knows only regions, which may hold a few batches.
    assert arena_bytes() - before <= most * (4 if name else 1)
    assert (labels == kept.T).all()
    del kept
    assert arena_bytes() == before


def test_batches_dropped_after_closing_give_their_memory_back():
    gc.collect()
    before = arena_bytes()
    with shmfeed.start(wide(160, 1 << 17)) as feed:
        held = list(feed)
    assert arena_bytes() - before >= 20 * MIB
    (x, y), held = held[0], None
    assert arena_bytes() - before < 2 * MIB and (y == x.T).all()


@private_and_named
def test_the_labels_of_an_epoch_do_not_keep_its_rows(name):
    with shmfeed.start(wide(4000, 1 << 15), name=name, workers=2, memory="64MiB") as feed:
        first_rows = [x for (x, _), _ in zip(feed.epoch(1), range(40), strict=False)]
        tracemalloc.start()
        labels = [y for _, y in feed]
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert sorted(joined(labels)) == list(range(4000)) and len(first_rows) == 40
    assert kept < 4 * MIB


def test_other_threads_may_write_to_their_batches_while_the_feed_closes():
    def count_up(x):
        for _ in range(200):
            x += 1
        return x

    with ThreadPoolExecutor(4) as pool:
        with shmfeed.start(wide(32, 1 << 17)) as feed:
            work = [(pool.submit(count_up, x), y) for x, y in feed]
        assert all((y + 200 == result.result().T).all() for result, y in work)


@private_and_named
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_its_batch_and_cannot_change_the_parents(name):
    context = multiprocessing.get_context("fork")
    written, parent_is_done = context.Event(), context.Event()

    def child(x, y, shared):
        shared[:] = -1
        written.set()
        parent_is_done.wait(60)
        os._exit(int(not (y == x.T).all()))

    with shmfeed.start(wide(400, 1 << 16), name=name, workers=2, memory="64MiB") as feed:
        batches = iter(feed)
        (x, y), (shared, labels) = next(batches), next(batches)
        process = context.Process(target=child, args=(x, y, shared))
        process.start()
        x[:] = -2
        del x, y
        assert sum(1 for _ in batches) == 48
    assert written.wait(60) and (labels == shared.T).all()
    parent_is_done.set()
    process.join()
    assert process.exitcode == 0


def test_a_map_that_writes_in_place_leaves_a_column_of_objects_alone():
    def double(x):
        x *= 2
        return x.sum()

    ragged = np.array([np.ones(2), np.ones(3)], object)
    assert [joined(epoch) for epoch in epochs_of(ragged, 2, epochs=3, workers=1, map_sample=double)] == [[4, 6]] * 3


def test_a_map_that_draws_on_a_stored_picture_leaves_it_alone():
    def brighten(picture):
        picture.putpixel((0, 0), picture.getpixel((0, 0)) + 1)
        return picture.getpixel((0, 0))

    source = shmfeed.samples([Image.new("L", (1, 1), 5)])
    assert [joined(epoch) for epoch in epochs_of(source, 1, epochs=3, workers=1, map_sample=brighten)] == [[6]] * 3


@pytest.mark.parametrize("kind", ["a DataFrame's cell", "a record", "an object"])
def test_a_map_that_writes_in_place_leaves_any_stored_sample_alone(kind):
    class Sample:
        def __init__(self):
            self.x, self.everything = np.ones(2), np.zeros(40 * MIB, "u1")

    def double(sample):
        x = sample.x if kind == "an object" else sample["x"]
        x *= 2
        return x

    stored = {
        "a DataFrame's cell": pd.DataFrame({"x": [np.ones(2)], "label": [0]}),
        "a record": np.ones(1, [("x", "f8", 2)]),
        "an object": [Sample()],
    }[kind]
    epochs = epochs_of(shmfeed.samples(stored), 1, epochs=3, workers=1, map_sample=double)
    assert [joined(epoch) for epoch in epochs] == [[[2, 2]]] * 3
