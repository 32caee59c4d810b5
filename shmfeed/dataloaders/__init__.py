"""Turns a torch DataLoader into the Pipeline that does the same."""

from typing import Any

from shmfeed.errors import import_extra
from shmfeed.pipeline import Pipeline


def from_dataloader(loader: Any, *, seed: int | None = None) -> Pipeline:
    """The Pipeline that does what that torch DataLoader does. Its feeds give batches of the same types.

    Args:
        loader: Its dataset, samplers, `collate_fn`, `drop_last` and `worker_init_fn` are honoured.
        seed: Sets the order and the randomness of its code, in place of `torch.manual_seed`. None means 0, and lets
            a generator that the sampler holds keep its own seed.
    """
    import_extra("torch", "torch", "from_dataloader")
    from shmfeed.dataloaders.convert import convert

    return convert(loader, seed)
