"""Our decoders give a value or a ShmfeedError, whatever they are fed."""

import socket
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import joined, numbered

import shmfeed
from shmfeed import protocol
from shmfeed.arena import layout

seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=600, suppress_health_check=list(HealthCheck)
)
numbers = st.integers(-(2**63), 2**64 - 1) | st.integers(-2, 70)
plain = st.recursive(
    st.none() | st.booleans() | numbers | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)
dtypes = st.sampled_from(
    ["<f4", "|O", "O", "|u1", "<U3", "[('a', 'O')]", "[('a', '<i2')]", "[", "[1]", "ml_dtypes.x", "T", "V0"]
)
fields = st.tuples(dtypes, st.lists(numbers, max_size=3), numbers, numbers)


@seeded
@given(
    st.lists(st.tuples(numbers, st.none() | st.just([None, None]) | plain, st.lists(fields, max_size=2)), max_size=2)
)
def test_a_layout_never_reaches_outside_its_region(runs):
    region = np.zeros(256, np.uint8)
    with suppress(shmfeed.ShmfeedError):
        for run, columns in layout.read(msgspec.msgpack.encode(runs), region):
            next(layout.batches(run, columns))
            for array in (column for column in columns if isinstance(column, np.ndarray) and column.nbytes):
                low, high = np.lib.array_utils.byte_bounds(array)
                assert region.ctypes.data <= low and high <= region.ctypes.data + 256 and not array.dtype.hasobject


@seeded
@given(
    st.binary(max_size=40)
    | st.tuples(st.sampled_from(["Open", "Took", "Close", "x"]), plain, plain, plain).map(protocol.frame)
)
def test_a_channel_gives_typed_requests_or_refuses(data):
    ours, theirs = socket.socketpair()
    with ours, theirs, suppress(ValueError):
        theirs.sendall(data + b"\0")
        channel = protocol.Channel(ours, msgspec.msgpack.Decoder(protocol.Request), protocol.MAX_REQUEST)
        assert all(isinstance(request, protocol.Request) for request in channel.receive())


@pytest.fixture(scope="module")
def feed():
    with shmfeed.start(numbered(30)) as feed:
        yield feed


@settings(seeded, max_examples=300)
@given(st.dictionaries(st.sampled_from(["version", "epoch", "position", "pipeline", "witness"]), plain, max_size=2))
def test_a_damaged_position_is_refused_or_gives_the_end_of_an_epoch(feed, damage):
    saved = feed.state_dict() | {"epoch": 0, "position": 0} | damage
    try:
        feed.load_state_dict(saved)
    except shmfeed.UsageError:
        return
    # The last of the four batches has 6 rows, and counts as 8.
    assert saved["position"] <= 30 or saved["position"] == 32
    assert [row for batch in feed for row in batch] == joined(feed.epoch(saved["epoch"]))[saved["position"] :]
