"""What the caller does to its DataLoader after a feed has taken its place."""

from typing import Any

from torch.utils.data import BatchSampler

from shmfeed.batching import samplers
from shmfeed.dataloaders.orders import iterates_as
from shmfeed.errors import UsageError

_NAMES_OF_EPOCH = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")


def _settings(loader: Any) -> dict[str, Any]:
    """Those that can be assigned, and that the pipeline has taken over by value."""
    batches = loader.batch_sampler
    of_batches = ("sampler", "batch_size", "drop_last") if iterates_as(batches, BatchSampler) else ()
    return {"collate_fn": loader.collate_fn} | {f"batch_sampler.{name}": getattr(batches, name) for name in of_batches}


class LoaderWatch:
    def __init__(self, loader: Any) -> None:
        self._loader, self._settings = loader, _settings(loader)
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._told = [each for each in (*samplers.layers(sampler), loader.dataset) if hasattr(each, "set_epoch")]

    def stated_epoch(self) -> int:
        for name, value in _settings(self._loader).items():
            if value is not self._settings[name] and value != self._settings[name]:
                raise UsageError(f"loader.{name} was changed after from_dataloader. Start a new feed from the loader.")
        epochs = (getattr(each, name, None) for each in self._told for name in _NAMES_OF_EPOCH)
        return max((epoch for epoch in epochs if isinstance(epoch, int)), default=0)
