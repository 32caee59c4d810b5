"""Turns batches into torch tensors, on the CPU or on a device."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice, starmap
from typing import Any

import torch

from shmfeed import nest
from shmfeed.client.position import Position
from shmfeed.client.share import Steps
from shmfeed.errors import UsageError
from shmfeed.protocol import Info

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

    def _finished(self, step: tuple[Future[Any], Position]) -> tuple[Any, Position]:
        copy, after = step
        tensors = copy.result()
        if self._module:
            # Or their memory could go to the next copy while the model's stream still reads it.
            for tensor in filter(torch.is_tensor, nest.flatten(tensors, (tuple,))[1]):
                tensor.record_stream(self._module.current_stream(self._device))
        return tensors, after

    def one_ahead(self, steps: Steps) -> Steps:
        """Each batch on the device, where the next is copied while the caller works on it."""
        copies = starmap(lambda batch, after: (self.start(batch), after), steps)
        with self.thread:
            # Nothing is read ahead of the first batch, since the pass may be only a peek.
            yield from map(self._finished, islice(copies, 1))
            current = next(copies, None)
            while current:
                try:
                    following = next(copies, None)
                except Exception:
                    # It is raised in its turn, after the good batch before it.
                    yield self._finished(current)
                    raise
                yield self._finished(current)
                current = following


def tensors(steps: Steps, *, device: Any, info: Info) -> Steps:
    if device.type == "cpu":
        return ((nest.map_leaves(_to_tensor, batch), after) for batch, after in steps)
    return Copier(device).one_ahead(steps)
