"""The pure parts: the permutation, the window and the ranks' shares."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmfeed import protocol
from shmfeed.plan import window
from shmfeed.plan.permutation import Permutation
from shmfeed.plan.shares import RankShare

seeded = settings(derandomize=True, deadline=None, database=None)
keys = st.integers(0, 2**64 - 1)


@seeded
@given(st.integers(1, 100) | st.integers(4000, 70_000), keys, st.integers(1, 9000))
def test_a_permutation_holds_every_row_once_however_it_is_read(length, key, step):
    whole, pieces = Permutation(length, key).between(0, length), Permutation(length, key)
    assert np.array_equal(np.sort(whole), np.arange(length))
    starts = range(0, length, step)[:50][::-1]
    assert all(np.array_equal(pieces.between(at, min(at + step, length)), whole[at : at + step]) for at in starts)


def test_all_orders_of_a_few_rows_are_equally_likely():
    counts = Counter(tuple(Permutation(4, key * 0x1234567).between(0, 4)) for key in range(4800))
    assert len(counts) == 24 and 140 < min(counts.values()) <= max(counts.values()) < 260


@pytest.mark.parametrize("length", [40_000, 10**6, 10**10])
def test_neighbours_in_a_computed_permutation_are_independent(length):
    rows = Permutation(length, 7).between(0, 40_000)
    for coarse in (rows * 16 // length, rows % 16):
        pairs = np.bincount(coarse[:-1] * 16 + coarse[1:], minlength=256)
        assert ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum() < 340


@seeded
@given(st.integers(1, 700), st.sampled_from([0, 1, 3, 16, 128]), keys)
def test_the_window_gives_every_row_once_from_an_unbroken_life(blocks, width, key):
    lives = {}
    for number, phase in enumerate(window.phases(blocks, width, key)):
        assert len({block for block, _, _ in phase}) == len(phase) == min(blocks, width or 1)
        for block, residue, modulus in phase:
            lives.setdefault(block, []).append((number, residue, modulus))
    assert sorted(lives) == list(range(blocks))
    for life in lives.values():
        assert life[-1][0] - life[0][0] + 1 == len(life)
        assert sorted((residue, modulus) for _, residue, modulus in life) == [(n, len(life)) for n in range(len(life))]


@settings(seeded, max_examples=500)
@given(st.integers(1, 8), st.integers(1, 9), st.integers(0, 200), st.integers(0, 20), st.booleans())
def test_ranks_have_equal_steps_every_row_once_and_no_empty_batch(world, size, extra, base, drop_last):
    total = base + world * (size if drop_last else 1) + extra
    shares = [RankShare(total, protocol.View(rank, world, base), size, drop_last=drop_last) for rank in range(world)]
    assert len({share.steps for share in shares}) == 1
    spans = [share.span(0, step, 1) for step in range(shares[0].steps) for share in shares]
    assert all(1 <= span.size <= size + 1 for span in spans)
    end = total - (total - base) % (size * world) * drop_last
    assert [row for span in spans for row in range(span.start, span.end)] == list(range(base, end))
