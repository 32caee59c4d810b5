"""A feed as an iterable of torch tensors, for wherever a DataLoader goes."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch

from shmfeed import nest
from shmfeed.client.cursor import END, Position
from shmfeed.client.feed import Feed
from shmfeed.errors import UsageError

# On these, a copy can overlap the model's work if it has a stream of its own.
STREAMED = ("cuda", "xpu")


def _to_tensor(leaf: Any) -> Any:
    """It shares the array's memory, and keeps its lease. Text becomes a list, as it does in a DataLoader."""
    if leaf.dtype.kind in "OSU":
        return leaf.tolist()
    if leaf.dtype.name == "bfloat16":
        return torch.from_numpy(leaf.view("int16")).view(torch.bfloat16)
    if leaf.dtype.names:
        return {name: _to_tensor(leaf[name].copy()) for name in leaf.dtype.names}
    native = leaf.astype(leaf.dtype.newbyteorder("="), copy=False)
    try:
        return torch.from_numpy(native.view("int64") if leaf.dtype.kind in "mM" else native)
    except TypeError:
        raise UsageError(f"torch has no type for {leaf.dtype}. Convert that field in map_batch.") from None


class Copier:
    """Copies batches to a device on a thread. Each copy blocks that thread, which so holds the region."""

    def __init__(self, device: Any) -> None:
        # The current device is one for each thread, so "cuda" gets its index here.
        self._device = torch.empty(0, device=device).device
        self._module = torch.get_device_module(self._device) if device.type in STREAMED else None
        self._stream = self._module.Stream(self._device) if self._module else None
        self.thread = ThreadPoolExecutor(1, "shmfeed-copy", self._choose_device)

    def _choose_device(self) -> None:
        # A new thread is on device 0, where entering and leaving a stream would open a context for every rank.
        if self._module:
            self._module.set_device(self._device)

    def start(self, batch: Any) -> Future[Any]:
        return self.thread.submit(self._copy, nest.map_leaves(_to_tensor, batch))

    def _copy(self, tensors: Any) -> Any:
        # Lists are text, and stay as they are.
        structure, leaves = nest.flatten(tensors, (tuple,))
        with self._module.stream(self._stream) if self._module else nullcontext():
            moved = [leaf.to(self._device) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return nest.unflatten(structure, moved)

    def finish(self, copy: Future[Any]) -> Any:
        tensors = copy.result()
        if self._module:
            # Or their memory could go to the next copy while the model's stream still reads it.
            for tensor in filter(torch.is_tensor, nest.flatten(tensors, (tuple,))[1]):
                tensor.record_stream(self._module.current_stream(self._device))
        return tensors


class FeedLoader:
    """Each pass is an epoch of the feed. Lightning saves and restores its position through `state_dict`."""

    def __init__(self, feed: Feed, device: Any) -> None:
        try:
            self._feed, self._device = feed, torch.device("cpu" if device is None else device)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f'device={device!r} is no torch device, such as "cuda:0": {error}') from None

    @property
    def batch_size(self) -> int | None:
        return self._feed.info.identity["batch_size"]  # type: ignore[no-any-return]

    @property
    def dataset(self) -> range:
        """Stands in for the source, for `len(loader.dataset)`."""
        return range(self._feed.info.identity["length"] or 0)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._feed)

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._feed.load_state_dict(saved)

    def __iter__(self) -> Iterator[Any]:
        return self._feed.passes(plain=True, through=self._tensors)

    def _tensors(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self._device.type == "cpu":
            return (nest.map_leaves(_to_tensor, batch) for batch in batches)
        return self._ahead(batches, Copier(self._device))

    def _ahead(self, batches: Iterator[Any], copier: Copier) -> Iterator[Any]:
        with copier.thread:
            if (first := next(batches, END)) is END:
                return
            # Nothing is read ahead of the first batch, since the pass may be only a peek.
            yield copier.finish(copier.start(first))
            del first
            copy, position = self._read_ahead(batches, copier)
            while copy:
                following = self._read_ahead(batches, copier)
                tensors = copier.finish(copy)
                self._feed.position = position
                yield tensors
                copy, position = following
            self._feed.position = position

    def _read_ahead(self, batches: Iterator[Any], copier: Copier) -> tuple[Future[Any] | None, Position]:
        """The next batch's copy, or None at the end, and the position that the feed is to have after it."""
        handed_out = self._feed.position
        try:
            batch = next(batches, END)
            return None if batch is END else copier.start(batch), self._feed.position
        except Exception as error:
            # It is raised in its turn, after the good batch before it.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed, handed_out
        finally:
            self._feed.position = handed_out
