"""What a Feed and its adapters all stand on: this process's share, its bookmark, and passes over the epochs."""

import operator
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias

from shmfeed.client import lightning_frames, state
from shmfeed.client.accelerate_lengths import ToldLengths
from shmfeed.client.callers import caller
from shmfeed.client.cursor import CursorPool
from shmfeed.client.position import STEP_LIMIT, Bookmark, Position
from shmfeed.client.ranks import RankRequest
from shmfeed.client.share import Share, Steps
from shmfeed.client.supplier import Supplier
from shmfeed.errors import UnknownLengthError, UsageError
from shmfeed.protocol import View

#: Turns batches into a framework's own, and may read ahead.
Convert: TypeAlias = Callable[[Steps], Iterator[tuple[Any, Position]]]


class Originals(NamedTuple):
    """What the caller still has of its pipeline, where the feed was started in this process."""

    #: Its dataset or source.
    dataset: object = None
    #: Gives the epoch that it has last set on its DataLoader's own sampler or dataset.
    stated_epoch: Callable[[], int] | None = None
    #: Whether that DataLoader took only this rank's share.
    is_divided: bool = False


class FeedCore:
    """It keeps the server for as long as the Feed, an adapter or a pass refers to it."""

    def __init__(
        self, supplier: Supplier, view: View, close: Callable[[], None], rank: int | str | None, originals: Originals
    ) -> None:
        self.dataset, self._stated_epoch, self.came_divided = originals
        self._last_stated = self._stated_epoch() if self._stated_epoch else 0
        self.supplier, self.info = supplier, supplier.info
        self._close = weakref.finalize(self, close)
        self._cursors, self._lock = CursorPool(supplier), threading.Lock()
        self.request = RankRequest(
            rank, view, may_divide_itself=self.info.may_divide_itself, names_a_rank=self.info.names_a_rank
        )
        self.bookmark, self.told_lengths = Bookmark(), ToldLengths()
        #: The share in whose steps the bookmark counts.
        self.share = Share(supplier, self._cursors, view)
        self._shares = {view: self.share}

    def __reduce__(self) -> Any:
        raise UsageError("A feed cannot be pickled. Call shmfeed.connect in the process that needs one.")

    def close(self) -> None:
        self._cursors.drop_all()
        self._close()

    # ---- Ranks

    def share_now(self, *, for_trainer: bool) -> Share:
        """The share of whoever is reading now."""
        return self._share_of(self.request.share(for_trainer=for_trainer))

    def _share_of(self, view: View) -> Share:
        if view not in self._shares:
            self._shares[view] = Share(self.supplier, self._cursors, view)
        return self._shares[view]

    def follow_group(self, *, for_trainer: bool = False) -> None:
        """Take the share that this process has by now. Every position keeps its meaning in rows."""
        before, share = self.share, self.share_now(for_trainer=for_trainer)
        if share is not before:
            self.bookmark.change_share(lambda at: share.taken_over(at, before))
            self.share = share
            self._cursors.drop(before.view)

    def length(self, *, undivided: bool = False) -> int:
        """This rank's steps in a whole epoch, or those that a lone rank would have."""
        if not self.has_length:
            raise UnknownLengthError(
                "This source's length is unknown. Give steps=N to shmfeed.generator or shmfeed.samples for one."
            )
        share = self._share_of(View()) if undivided else self.share_now(for_trainer=True)
        return share.count() if share.hinted_steps is None else share.hinted_steps

    @property
    def has_length(self) -> bool:
        return self.info.known_length or self.info.hinted_samples is not None

    # ---- Reading

    def read(self, at: Position, *, repeat: bool = False, python_loop: bool = False) -> Steps:
        """The rest of an epoch, for as long as the share stays the same. It moves no position.

        Keras and tf.data count on every step, and read on threads of their own. Only a `python_loop` may pass over a
        batch that failed whole, or be asked which group it is in.
        """
        share, ask_again = self.share, python_loop
        with closing(share.read(at, repeat=repeat, may_skip=python_loop)) as steps:
            for step in steps:
                if ask_again and self._stated_epoch:
                    # With workers=0, our own call of set_epoch has just reached the caller's dataset.
                    self._last_stated = self._stated_epoch()
                yield step
                del step
                # A look at the first batch is what comes before a group is made.
                if ask_again:
                    ask_again = False
                    self.follow_group()
                if share is not self.share:
                    self._cursors.drop_all()
                    raise UsageError(
                        "This pass began before the process joined its group, so it has other ranks' rows too. "
                        "Start a new pass once the group exists."
                    )

    def next_pass(
        self, convert: Convert = iter, *, python_loop: bool = True, from_step: int | None = None
    ) -> Generator[Any, None, None]:
        """One epoch, which the bookmark chooses at the first batch, and then follows."""
        self.follow_group()
        bookmark = self.bookmark
        if self._stated_epoch and (stated := self._stated_epoch()) != self._last_stated:
            self._last_stated = stated
            bookmark.set_epoch(stated)
        is_over = from_step is None and bookmark.is_resuming and self.share.is_over(bookmark.handed_out)
        with self._lock:
            this = bookmark.begin_pass(several_ranks=self.share.view.world_size > 1, epoch_is_over=is_over)
        if from_step is not None:
            bookmark.skip(this, from_step, length=self.share.count() if self.info.known_length else STEP_LIMIT)
        try:
            with closing(self.read(this.start, python_loop=python_loop)) as steps:
                for batch, after in convert(steps):
                    bookmark.hand_out(this, after)
                    yield batch
                    del batch
        finally:
            bookmark.close_pass(this)
        bookmark.end_pass(this)

    def set_epoch(self, epoch: int) -> None:
        if not hasattr(epoch, "__index__") or not 0 <= epoch < STEP_LIMIT:
            raise UsageError(f"epoch must be a whole number from 0 up, but is {epoch!r}.")
        # Fabric counts from 0 in each run, which would undo a resume.
        if caller().package not in lightning_frames.PACKAGES:
            self.bookmark.set_epoch(operator.index(epoch))

    def load(self, saved: dict[str, Any], *, steps_left: int | None = None) -> None:
        loaded = state.load(saved, self.info.identity)
        self.follow_group(for_trainer=True)
        self.bookmark.load(self.share.find(loaded), steps_left=steps_left)
