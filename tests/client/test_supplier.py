"""What a Feed promises to whoever makes its batches."""

import gc

import numpy as np
import pytest
from support import joined, numbered

import shmfeed
from shmfeed.client.feed import Feed, dial
from shmfeed.protocol import View


class Watched:
    """A real connection. It notes passes and open streams, and can report a change or raise."""

    def __init__(self, connection):
        self.connection, self.passes, self.opened, self.streams = connection, [], 0, set()
        self.has_changed, self.error = False, None

    def __getattr__(self, name):
        return getattr(self.connection, name)

    def begin_pass(self, epoch):
        self.passes.append(epoch)
        has_changed, self.has_changed = self.has_changed, False
        return has_changed

    def open(self, *arguments, **options):
        stream = self.connection.open(*arguments, **options)
        self.streams.add(stream)
        self.opened += 1
        return stream

    def take(self, stream):
        if self.error:
            raise self.error
        return self.connection.take(stream)

    def shut(self, stream):
        self.streams.remove(stream)
        self.connection.shut(stream)


@pytest.fixture
def watch():
    servers = []

    def watched(pipeline):
        servers.append(shmfeed.start(pipeline, workers=1, name="watched"))
        supplier = Watched(dial("watched", 10))
        return Feed(supplier, View(), supplier.close), supplier

    yield watched
    for server in servers:
        server.close()


def generated():
    return shmfeed.Pipeline(shmfeed.generator(lambda: iter(np.eye(5))), shuffle=False)


def test_each_pass_is_announced_and_one_stream_serves_them_until_something_changes(watch):
    feed, supplier = watch(numbered(30))
    epochs = [joined(feed), joined(feed)]
    assert supplier.opened == 1
    supplier.has_changed = True
    epochs.append(joined(feed))
    assert supplier.opened == 2 and len(supplier.streams) == 1
    assert epochs == [joined(feed.epoch(epoch)) for epoch in range(3)]
    assert supplier.passes == [0, 1, 2, 0, 1, 2]


def test_a_stream_that_was_in_use_during_a_change_serves_no_later_pass(watch):
    feed, supplier = watch(generated())
    peek = feed.epoch(0)
    next(peek)
    supplier.has_changed = True
    next(feed.epoch(1))
    peek.close()
    assert len(list(feed.epoch(0))) == 5 and supplier.opened == 3


@pytest.mark.parametrize("use", [list, lambda feed: feed.epoch(0, 2)], ids=["a pass", "a look for the end"])
def test_any_exception_from_the_supplier_closes_its_stream_and_leaves_the_feed_usable(watch, use):
    feed, supplier = watch(generated())
    supplier.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        use(feed)
    assert not supplier.streams
    supplier.error = None
    np.testing.assert_array_equal(list(feed), np.eye(5))


def test_a_pass_keeps_the_supplier_and_dropping_it_needs_no_garbage_collector(watch):
    gc.disable()
    try:
        feed, supplier = watch(numbered(30))
        batches = iter(feed)
        del feed
        next(batches)
        assert not supplier.closed
        del batches
        assert supplier.closed
    finally:
        gc.enable()
