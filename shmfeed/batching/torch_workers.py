"""Makes torch's `get_worker_info()` answer as it would in a worker of a DataLoader."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class Process:
    #: Its place among the workers that are running, from 0.
    slot: int = 0


this_process = Process()


def worker_info(number: int, workers: int, seed: int, dataset: object) -> Any:
    """None where torch is not loaded, since no code can then ask."""
    module = sys.modules.get("torch.utils.data._utils.worker")
    return module and module.WorkerInfo(id=number, num_workers=workers, seed=seed + number, dataset=dataset)


@contextmanager
def reporting(info: Any) -> Iterator[None]:
    """Keep a collate function outside it: torch's own would then stack each field in new shared memory."""
    module: Any = sys.modules.get("torch.utils.data._utils.worker")
    if module is None:
        yield
        return
    before, module._worker_info = module._worker_info, info
    try:
        yield
    finally:
        module._worker_info = before
