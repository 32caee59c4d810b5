"""Every error of ours, split by who must act."""

import re
from importlib import import_module
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
#: How to give up indexing. Samples that went through `generator` would be cut along their first axis.
ITERATE_INSTEAD = (
    "make it anew in a function that yields its items, with shuffle=False: shmfeed.generator(fn) for batches, or "
    "shmfeed.samples(fn) for single samples"
)


def printable(text: str) -> str:
    """Spell out control characters, so that a file name or key cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def name_of(code: object) -> str:
    return getattr(code, "__name__", type(code).__name__)


def remedy_for_a_loader(found: object) -> str | None:
    """Advice for any other object would have a DataLoader's batches taken for samples."""
    is_loader = any(base.__name__ == "DataLoader" for base in type(found).__mro__)
    return "For a torch DataLoader, write shmfeed.start(shmfeed.from_dataloader(loader))." if is_loader else None


class ShmfeedError(Exception):
    """The base of every error that shmfeed raises."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UsageError(ShmfeedError):
    """A call was wrong: change its arguments."""


class DataError(ShmfeedError):
    """A file is missing, damaged, changed or not what the call says it is."""


class UserCodeError(ShmfeedError):
    """A map, dataset, hook or generator raised, crashed, hung or returned something unusable."""


class BudgetError(ShmfeedError):
    """The work does not fit in `memory`. The message gives a figure that does."""


class ServerError(ShmfeedError):
    """The server is absent, dead or of another version."""


class Unusable(Exception):
    """A value cannot be part of a batch. Whoever catches it adds where the value came from, and no user sees it."""


class NeedsThreads(BaseException):
    """User code needs threads that a fork does not carry. It passes through their `except`, and no user sees it."""


class ForkError(ServerError):
    """The same, on its way to whoever can load the pipeline in another way."""


class UnknownLengthError(UsageError, TypeError):
    """`len()` of a stream whose length is unknown. `list()` expects a TypeError here."""


class SelectionError(UsageError, IndexError):
    """Rows were chosen that the source does not have."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {module}, which failed to import ({error}). "
            f'In a checkout of shmfeed, run: pip install ".[{extra}]"'
        ) from error
