"""Turns batches into torch tensors, on the CPU or on a device."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice, starmap
from typing import Any

import torch

from shmfeed.client.position import Position
from shmfeed.client.share import Steps
from shmfeed.protocol import Info
from shmfeed.values.parts import AS_GIVEN, TENSORS, Style
from shmfeed.values.sealed import opened, opening

# On these, a copy can overlap the model's work if it has a stream of its own.
STREAMED = ("cuda", "xpu")


class Copier:
    """Copies batches to a device on a thread. Each copy blocks that thread, which so holds the region."""

    def __init__(self, device: Any, style: Style = TENSORS) -> None:
        self._style = style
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
        return self.thread.submit(self._copy, batch)

    def _copy(self, batch: Any) -> tuple[Any, list[Any]]:
        """The batch on the device, and each of its tensors."""
        moved = []

        def move(tensor: Any) -> Any:
            moved.append(tensor.to(self._device))
            return moved[-1]

        with self._module.stream(self._stream) if self._module else nullcontext():
            return opened(batch, replace(self._style, place=move)), moved

    def _finished(self, step: tuple[Future[Any], Position]) -> tuple[Any, Position]:
        copy, after = step
        batch, moved = copy.result()
        if self._module:
            # Or their memory could go to the next copy while the model's stream still reads it.
            for tensor in moved:
                if tensor.layout == torch.strided:
                    tensor.record_stream(self._module.current_stream(self._device))
        return batch, after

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


def tensors(steps: Steps, *, device: Any, info: Info) -> Iterator[tuple[Any, Position]]:
    style = AS_GIVEN if info.keeps_types else TENSORS
    return opening(steps, style) if device.type == "cpu" else Copier(device, style).one_ahead(steps)
