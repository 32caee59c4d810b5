"""A shared-memory data server that feeds Keras, tf.data and torch in flat memory.

Names load on first use, so that a client which only connects imports no file reader.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shmfeed.batching.seeding import epoch as epoch
    from shmfeed.batching.seeding import rng as rng
    from shmfeed.client.feed import Feed as Feed
    from shmfeed.client.feed import connect as connect
    from shmfeed.dataloaders import from_dataloader as from_dataloader
    from shmfeed.errors import BudgetError as BudgetError
    from shmfeed.errors import DataError as DataError
    from shmfeed.errors import ServerError as ServerError
    from shmfeed.errors import ShmfeedError as ShmfeedError
    from shmfeed.errors import UsageError as UsageError
    from shmfeed.errors import UserCodeError as UserCodeError
    from shmfeed.pipeline import Pipeline as Pipeline
    from shmfeed.private import start as start
    from shmfeed.sources.arrays import arrays as arrays
    from shmfeed.sources.generated import generator as generator
    from shmfeed.sources.images import images as images
    from shmfeed.sources.rows import rows as rows
    from shmfeed.sources.table import table as table
    from shmfeed.sources.user import batches as batches
    from shmfeed.sources.user import files as files
    from shmfeed.sources.user import samples as samples

_HOMES = {
    "arrays": "sources.arrays",
    "images": "sources.images",
    "table": "sources.table",
    "files": "sources.user",
    "batches": "sources.user",
    "samples": "sources.user",
    "generator": "sources.generated",
    "rows": "sources.rows",
    "Pipeline": "pipeline",
    "from_dataloader": "dataloaders",
    "rng": "batching.seeding",
    "epoch": "batching.seeding",
    "start": "private",
    "connect": "client.feed",
    "Feed": "client.feed",
    "ShmfeedError": "errors",
    "UsageError": "errors",
    "DataError": "errors",
    "UserCodeError": "errors",
    "BudgetError": "errors",
    "ServerError": "errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'shmfeed' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
