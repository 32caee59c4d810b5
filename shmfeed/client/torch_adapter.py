"""A feed as an iterable of torch tensors, for wherever a DataLoader goes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shmfeed.client.core import FeedCore
from shmfeed.client.lightning_passes import LightningPasses
from shmfeed.client.loader import Loader
from shmfeed.client.torch_tensors import tensors
from shmfeed.errors import UsageError


class FeedLoader(Loader):
    """Each pass is an epoch of the feed. Lightning saves and restores its position through `state_dict`."""

    def __init__(self, core: FeedCore, lightning: LightningPasses, device: Any) -> None:
        super().__init__(core, lightning)
        try:
            self._device = torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f'device={device!r} is no torch device, such as "cuda:0": {error}') from None

    @property
    def batch_size(self) -> int | None:
        return self._core.info.identity["batch_size"]  # type: ignore[no-any-return]

    @property
    def dataset(self) -> range:
        """Stands in for the source, for `len(loader.dataset)`."""
        return range(self._core.info.identity["length"] or 0)

    def __iter__(self) -> Iterator[Any]:
        return self._next_pass(partial(tensors, device=self._device, info=self._core.info))
