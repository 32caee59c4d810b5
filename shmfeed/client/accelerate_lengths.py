"""What `len` says of a loader that accelerate has not yet prepared.

A script sizes its scheduler from `len(loader)` before `prepare`, when a DataLoader is still undivided, and accelerate
then steps that scheduler once for each process. A feed is divided from the start. So while `prepare` may still come,
it gives the undivided length, and it raises once a length that it gave turns out to have been the wrong one.
"""

import gc
import sys
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Any

from shmfeed.client import lightning_frames
from shmfeed.client.callers import caller
from shmfeed.errors import UsageError

#: They ask for the length of a pass that is about to begin.
PROGRESS_BARS = ("tqdm", "rich")


class ToldLengths:
    """Which lengths a feed has given to a script before `prepare`."""

    def __init__(self) -> None:
        self.is_prepared = False
        #: Whether a pass is open, or one went past its first batch.
        self._is_read = False
        self._told_undivided = self._told_share = False

    def tells_undivided(self, *, can_be_undivided: bool) -> bool:
        """Whether whoever is asking for the length is to get the undivided one. The answer is remembered."""
        if self.is_prepared or caller().package in PROGRESS_BARS:
            return False
        if can_be_undivided and not self._is_read and _may_yet_be_prepared():
            self._told_undivided = True
            return True
        self._told_share = True
        return False

    def check_schedulers(self, accelerator: Any) -> None:
        is_stepped_for_each = any(scheduler.step_with_optimizer for scheduler in accelerator._schedulers)
        if self._told_share and is_stepped_for_each and accelerator.num_processes > 1:
            raise UsageError(
                "len(loader) gave the steps of one process before accelerator.prepare, so a scheduler that was sized "
                f"from it would run {accelerator.num_processes} times too fast. Take the length only after the loader "
                "is prepared, and give the scheduler len(loader) * accelerator.num_processes steps for each epoch."
            )

    def unprepared_pass(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        # Set at once, since `list` asks for the length before it takes a batch.
        was_read, self._is_read = self._is_read, True
        return self._checked_after_a_peek(batches, was_read)

    def _checked_after_a_peek(self, batches: Generator[Any, None, None], was_read: bool) -> Generator[Any, None, None]:
        with closing(batches):
            try:
                yield from islice(batches, 1)
            except GeneratorExit:
                self._is_read = was_read
                raise
            if self._told_undivided and not self.is_prepared:
                raise UsageError(
                    "len(loader) gave the steps of all processes together, as a DataLoader's does before "
                    "accelerator.prepare, but the loader is being read unprepared, and gives only this one's share. "
                    "Call loader = accelerator.prepare(loader) before you read it. len(loader) is then the share."
                )
            yield from batches


def _may_yet_be_prepared() -> bool:
    """Whether the script has an Accelerator on several processes, and no Trainer, which reads a loader as it is."""
    module = sys.modules.get("accelerate.state")
    if module is None or module.AcceleratorState._shared_state.get("num_processes", 1) == 1:
        return False
    # transformers' Trainer makes an Accelerator of its own, and leaves no trace but itself.
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    return not (lightning_frames.calling() or (trainer and _has_instance(trainer)))


def _has_instance(kind: type) -> bool:
    return any(type(each) is kind for each in gc.get_referrers(kind)) or any(map(_has_instance, kind.__subclasses__()))
