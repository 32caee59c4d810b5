"""What accelerate's `skip_first_batches` is shown in place of a dataset and a batch sampler.

That function builds a new DataLoader from the attributes of the one that it is given, and drops the first entries of
the batch sampler. Here those entries are mere numbers of steps, and the dataset answers the first one that it is asked
for by starting a pass of the feed there. So the skipped batches are never made.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from shmfeed.errors import UsageError

#: The new loader passes its count of passes to `set_epoch`. From here, that stays negative until it is told an epoch.
NO_EPOCH = -(1 << 62)


@dataclass
class Walk:
    """One pass of the new loader."""

    batches: Iterator[Any] | None = None
    next_step: int = 0


class StepSampler:
    def __init__(self, length: Callable[[], int]) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[list[tuple[Walk, int]]]:
        """It has no end: the dataset ends the pass, since its length may be unknown."""
        walk = Walk()
        return ([(walk, step)] for step in count())


class StepDataset:
    """To everyone but the new loader, it has the length and attributes of the user's dataset."""

    def __init__(
        self, dataset: Any, pass_from: Callable[[int], Iterator[Any]], set_epoch: Callable[[int], None]
    ) -> None:
        self._dataset, self._pass_from, self._set_epoch = dataset, pass_from, set_epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def set_epoch(self, epoch: int) -> None:
        if epoch >= 0:
            self._set_epoch(epoch)

    def __getitems__(self, entries: list[tuple[Walk, int]]) -> Any:
        walk, step = entries[0]
        if walk.batches is None:
            walk.batches = self._pass_from(step)
        elif step != walk.next_step:
            raise UsageError(
                "This feed's batches were divided among processes a second time. Call accelerator.prepare first, "
                "and skip_first_batches on what it returns."
            )
        walk.next_step = step + 1
        return next(walk.batches)


def unchanged(batch: Any) -> Any:
    return batch
