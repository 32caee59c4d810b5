"""Lets an Accelerator gather the results of batches that differ in size.

accelerate fills the last batches with repeated rows, and cuts those from what it gathers. A feed repeats no row, so
its ranks' last batches may differ by one, on which accelerate's own `gather` would fail or hang.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any


def _map_tensors(function: Callable[[Any], Any], value: Any, **options: Any) -> Any:
    return import_module("accelerate.utils").recursively_apply(function, value, **options)


def first_axes(batch: Any) -> list[int]:
    """Of each tensor in the batch. The first is taken for its count of rows, as accelerate takes it."""
    shapes: list[Any] = []
    _map_tensors(lambda tensor: shapes.append(tensor.shape), batch)
    return [shape[0] for shape in shapes if shape]


def allow_uneven_batches(accelerator: Any) -> None:
    """It changes this one object, and only once."""
    if getattr(accelerator.gather_for_metrics, "func", None) is gather_each_row:
        return
    accelerator.gather_for_metrics = partial(gather_each_row, accelerator.gather_for_metrics, accelerator, None)
    if accelerator.num_processes > 1:
        accelerator.gather = partial(_gather_uneven, accelerator.gather)


def _gather_uneven(gather: Callable[[Any], Any], tensor: Any) -> Any:
    import torch

    def gather_one(ours: Any) -> Any:
        if ours.ndim == 0:
            return gather(ours)
        sizes = gather(ours.new_tensor([len(ours)], dtype=torch.int64)).tolist()
        if min(sizes) == max(sizes):
            return gather(ours)
        padded = torch.cat([ours, ours.new_zeros(max(sizes) - len(ours), *ours.shape[1:])])
        return torch.cat([part[:size] for part, size in zip(gather(padded).split(max(sizes)), sizes, strict=True)])

    return _map_tensors(gather_one, tensor, error_on_other_type=True)


def gather_each_row(
    gather: Callable[..., Any], accelerator: Any, batch_size: int | None, input_data: Any, *more: Any, **options: Any
) -> Any:
    """`gather`, where a `loss.repeat(batch_size)` counts once for each row that the batch really has.

    That is how accelerate's users weigh a batch's mean loss. They rely on it to cut the surplus of a short batch.
    """
    progress = accelerator.gradient_state.active_dataloader
    if (batch := getattr(progress, "feed_batch", None)) is None:
        return gather(input_data, *more, **options)
    repeats, axes = batch_size or progress.batch_size, first_axes(batch)

    def fitted(tensor: Any) -> Any:
        is_repeated = tensor.shape == (repeats,) and tensor.is_floating_point() and (tensor == tensor[0]).all()
        return tensor[0].repeat(axes[0]) if is_repeated else tensor

    if axes and repeats not in axes:
        input_data = _map_tensors(fitted, input_data)
    return gather(input_data, *more, **options)
