"""A feed as an iterable of torch tensors, for wherever a DataLoader goes."""

from collections.abc import Iterator
from typing import Any

import torch

from shmfeed.client.core import FeedCore
from shmfeed.client.lightning_passes import LightningPasses
from shmfeed.client.loader import Loader
from shmfeed.errors import UsageError


class FeedLoader(Loader):
    """Each pass is an epoch of the feed."""

    # A DataLoader with batch_size=None asks for one item at a time.
    __getitem__ = Loader.__getitems__

    def __init__(self, core: FeedCore, lightning: LightningPasses, device: Any) -> None:
        super().__init__(core, lightning)
        self._gives_tensors = True
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f'device={device!r} is no torch device, such as "cuda:0": {error}') from None
        # Fabric's wrapper has only what it copies from here.
        for name in ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler"):
            vars(self)[name] = getattr(self, name, None)

    def __iter__(self) -> Iterator[Any]:
        return self._next_pass(self._as_tensors())
