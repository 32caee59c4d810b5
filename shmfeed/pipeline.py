"""The Pipeline: a recipe that can also be looked into, in the caller's process."""

from dataclasses import dataclass
from typing import Any

from shmfeed.formats.array import Indices
from shmfeed.plan.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Pipeline(Recipe):
    """What the batches are. Each is a pure function of this, the epoch and its index.

    Args:
        source: A source, a NumPy array, or a tuple or dict of those.
        batch_size: Rows in a batch. None passes a source's whole batches through.
        shuffle: Whether each epoch has a new random order. Give this or `order`.
        order: `order(epoch, rng)` returns the epoch's row indices, as many in every epoch.
            With no `batch_size`, on a source of rows, it returns a list of them for each batch.
        seed: Sets the order, and the randomness of user code.
        drop_last: Whether to leave out a short last batch.
        map_sample: Runs on each sample, in the workers. A tuple is unpacked into arguments.
        map_batch: The same, on each batch.
        collate: Gets the list of a batch's samples and returns the batch, in place of stacking them.
        pad: The value that pads ragged samples to the longest in their batch, or a tuple or dict of one for each field.
        shuffle_window: Mix this many blocks (chunks, files or batches) in place, instead of 128.
        on_error: "skip" reports, counts and leaves out a bad sample.
    """

    def batch(self, epoch: int, step: int, *, rank: int = 0, world_size: int = 1) -> Any:
        """That batch, made in this process: the same bytes as a feed gives."""
        # Every template imports this module, and needs none of that one.
        from shmfeed import looking

        return looking.batch(self, looking.BatchPlace.checked(epoch, step, rank, world_size))

    def indices(self, epoch: int, step: int, *, rank: int = 0, world_size: int = 1) -> Indices:
        """The source's rows in that batch, in its order. They include any that `on_error="skip"` leaves out."""
        from shmfeed import looking

        return looking.indices(self, looking.BatchPlace.checked(epoch, step, rank, world_size))
