"""The position's arithmetic, against plain lists of steps. No server is needed."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmfeed.client.position import Bookmark, JoinedStart, Position
from shmfeed.errors import UsageError

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
small = st.integers(0, 12)
lengths = st.integers(1, 6)


def steps_from(at, left, length):
    yield from (at._replace(step=at.step + step) for step in range(left))
    for epoch in itertools.count(at.epoch + 1):
        yield from (Position(epoch, step) for step in range(length))


def run_pass(bookmark, length, taken=None, several_ranks=False):
    """As a feed does. With `taken`, the loop is left after so many batches. Returns where they were."""
    this = bookmark.begin_pass(several_ranks=several_ranks)
    places = [this.start.later(step) for step in range(length - this.start.step)][:taken]
    for at in places:
        bookmark.hand_out(this, at.later(1, left=length - at.step))
    if taken is None:
        bookmark.end_pass(this)
    return places


@quick
@given(st.builds(Position, small, small, small), small, lengths, st.integers(0, 50))
def test_later_counts_through_the_epochs(at, left, length, steps):
    expected = next(itertools.islice(steps_from(at, left, length), steps, None))
    assert at.later(steps, left=left, length=length) == expected


@quick
@given(st.builds(Position, small, small, small), lengths, lengths, lengths)
def test_a_position_keeps_its_rows_under_any_step_size(at, saved_with, step_rows, length):
    rows = at.rows_before(saved_with)
    found = Position.after_rows(at.epoch, rows, step_rows=step_rows, length=length)
    assert (found.epoch, found.rows_before(step_rows)) == (at.epoch, rows)
    assert found.step < length and found.is_mid_epoch == bool(rows)


@quick
@given(st.integers(2, 6), st.lists(st.none() | st.integers(1, 6), max_size=12))
def test_each_pass_is_the_next_epoch_but_for_one_after_a_lone_peek(length, passes):
    bookmark, epoch, was_peeked = Bookmark(), 0, False
    for taken in passes:
        places = run_pass(bookmark, length, taken)
        assert places == [Position(epoch, step) for step in range(length)][:taken]
        assert bookmark.handed_out == Position(epoch).later(len(places), left=length)
        was_peeked = taken == 1 and not was_peeked
        if not was_peeked:
            epoch += 1
    assert bookmark.trained == Position(0)


def test_with_several_ranks_an_unfinished_pass_comes_again_once():
    bookmark = Bookmark()
    assert run_pass(bookmark, 5, 3, several_ranks=True) == run_pass(bookmark, 5, 3, several_ranks=True)
    with pytest.raises(UsageError, match="Two passes"):
        run_pass(bookmark, 5, several_ranks=True)


def test_a_loaded_epoch_is_finished_and_one_that_a_fit_broke_off_is_not():
    loaded, broken_off = Bookmark(), Bookmark()
    loaded.load(Position(2, 3))
    broken_off.note_trained(Position(2, 3))
    assert [loaded.fit_start(epoch) for epoch in (0, 2, 3)] == [Position(2, 3), Position(2, 3), Position(3)]
    assert [broken_off.fit_start(epoch) for epoch in (0, 4)] == [Position(3), Position(4)]
    assert loaded.is_resuming and run_pass(loaded, 5) == [Position(2, 3), Position(2, 4)]
    assert broken_off.begin_pass(several_ranks=False, epoch_is_over=True).start == Position(3)


@quick
@given(small, lengths, lengths, st.integers(0, 50), st.booleans())
def test_a_joined_fit_starts_at_its_first_epoch_or_after_what_was_trained(first_epoch, steps, length, trained, known):
    def after(steps):
        return Position(*divmod(steps, length))

    bookmark = Bookmark()
    bookmark.note_trained(after(trained), steps=trained)
    start = bookmark.joined_start(first_epoch, steps, together=1, length=length if known else None)
    reached = start.at.later(start.steps_to_skip, left=length - start.at.step, length=length)
    assert reached == after(max(first_epoch * steps, trained)) and not start.steps_done


def test_a_resumed_joined_epoch_has_the_steps_that_were_left_in_whole_executions():
    bookmark = Bookmark()
    bookmark.load(Position(1, 2), steps_left=3)
    assert bookmark.joined_start(2, 8, together=1, length=5) == JoinedStart(Position(1, 2), 21, steps_done=5)
    assert bookmark.joined_start(2, 8, together=4, length=5).steps_done == 4


@pytest.mark.parametrize(("taken", "expected"), [(2, Position(1, base=4)), (None, Position(2))])
def test_another_share_reads_an_unfinished_pass_again(taken, expected):
    bookmark = Bookmark()
    bookmark.load(Position(1, 1))
    run_pass(bookmark, 5, taken)
    bookmark.change_share(lambda at: Position.after_rows(at.epoch, at.rows_before(4), step_rows=8, length=3))
    assert bookmark.begin_pass(several_ranks=True).start == expected
    assert bookmark.trained == Position(1, base=4)


def test_the_users_pass_after_a_trainers_is_the_next_epoch_and_moves_no_training():
    bookmark = Bookmark()
    bookmark.note_trained(Position(4))
    bookmark.hand_to_trainer(3, Position(3, 1))
    assert bookmark.handed_out == Position(3, 1)
    assert run_pass(bookmark, 1) == [Position(4)] and bookmark.trained == Position(4)
