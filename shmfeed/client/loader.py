"""What a Feed and `feed.torch()` have in common: either may be given to a loop of the user's, or to a trainer."""

from collections.abc import Iterator
from typing import Any

from shmfeed.client import lightning_frames
from shmfeed.client.core import Convert, FeedCore
from shmfeed.client.lightning_passes import LightningPasses
from shmfeed.errors import UnknownLengthError


class Loader:
    def __init__(self, core: FeedCore, lightning: LightningPasses) -> None:
        self._core, self._lightning = core, lightning

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        if not self._core.info.known_length:
            raise UnknownLengthError("A generator's length is unknown. Give shmfeed.generator(fn, steps=N) for one.")
        return self._core.share_now(for_trainer=True).count()

    def _next_pass(self, convert: Convert) -> Iterator[Any]:
        if trainer := lightning_frames.reading():
            return self._lightning.next_pass(trainer, convert)
        return self._core.next_pass(convert)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as small JSON data."""
        if trainer := lightning_frames.reading():
            return self._lightning.state(trainer)
        return self._core.share.save(self._core.bookmark.handed_out)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Make the next pass, or the next `fit`, go on from a saved position. The world size may differ."""
        self._core.load(saved)
