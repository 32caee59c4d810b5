"""A shared-memory data server that feeds Keras, tf.data and torch in flat memory.

Names load on first use, so that a client which only connects imports no file reader.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "arrays": "sources.arrays",
    "images": "sources.images",
    "table": "sources.table",
    "files": "sources.user",
    "batches": "sources.user",
    "samples": "sources.user",
    "generator": "sources.user",
    "rows": "sources.rows",
    "Pipeline": "pipeline.pipeline",
    "rng": "pipeline.seeding",
    "start": "launch",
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
