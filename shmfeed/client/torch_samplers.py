"""What `loader.sampler` and `loader.batch_sampler` are: they take `set_epoch`, and tell lengths and ranks."""

import re
from typing import NoReturn

from torch.utils.data import DistributedSampler

from shmfeed.client.accelerate_passes import told_length
from shmfeed.client.core import FeedCore
from shmfeed.errors import UnknownLengthError, UsageError


def _refuse_indices(_: object) -> NoReturn:
    raise UsageError(
        "A feed's sampler gives no indices, so another DataLoader cannot be made from it. Use the feed's loader as "
        "it is. To see the rows of a batch, call pipeline.indices(epoch, step)."
    )


class FeedSampler(DistributedSampler):  # type: ignore[misc]
    """A library that finds a DistributedSampler takes the data to be divided already, and adds none of its own."""

    __iter__ = _refuse_indices

    def __init__(self, core: FeedCore) -> None:
        self._core, self.set_epoch = core, core.set_epoch

    @property
    def rank(self) -> int:
        return self._core.share_now(for_trainer=True).view.rank

    @property
    def num_replicas(self) -> int:
        return self._core.share_now(for_trainer=True).view.world_size

    def __len__(self) -> int:
        """This rank's rows in an epoch."""
        info, identity = self._core.info, self._core.info.identity
        if info.counts or identity["batch_size"] is None:
            raise UnknownLengthError("This feed's rows are not known before they are read. Count them in the loop.")
        if identity["drop_last"] or info.replays:
            return self._core.length() * info.unit
        # An order of the user's own is recorded with its count of rows first.
        listed = re.match(r"\d+", str(identity["order"]))
        return len(range(self.rank, int(listed[0]) if listed else identity["length"], self.num_replicas))


class FeedBatchSampler:
    __iter__ = _refuse_indices

    def __init__(self, core: FeedCore) -> None:
        self._core, self.set_epoch, self.sampler = core, core.set_epoch, FeedSampler(core)
        self.batch_size, self.drop_last = core.info.identity["batch_size"], core.info.identity["drop_last"]
        # accelerate's name for repeating rows to fill the last batches.
        self.even_batches = False

    def __len__(self) -> int:
        return told_length(self._core, gives_tensors=True)
