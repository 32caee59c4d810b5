"""A torch module as a map. It gets tensors, since torchvision's transforms pass an array through untouched."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmfeed.values import classes, tensors

# These take an array to have its channels last, and a tensor to have them first.
_MADE_FOR_ARRAYS = ("ToImage", "ToTensor", "ToPILImage")
_MOST_CHANNELS = 4


def adapted(function: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """The map as it is to be called."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(function, torch.nn.Module):
        return function
    first = function
    while steps := first if isinstance(first, torch.nn.Sequential) else getattr(first, "transforms", None):
        if not isinstance(steps, list | torch.nn.Sequential):
            break
        first = steps[0]
    is_for_images = type(first).__module__.startswith("torchvision")
    if is_for_images and type(first).__name__ in _MADE_FOR_ARRAYS:
        return function  # type: ignore[no-any-return]
    return partial(_call, function, is_for_images)


def _call(module: Any, is_for_images: bool, *arguments: Any) -> Any:
    return module(*_as_tensors(arguments, is_for_images))


def _as_tensors(value: Any, is_for_images: bool) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU":
        array = np.require(np.asarray(value), requirements=["C_CONTIGUOUS", "WRITEABLE"])
        if is_for_images and array.ndim >= 3 and array.shape[-1] <= _MOST_CHANNELS < min(array.shape[-3:-1]):
            raise ValueError(
                f"torchvision expects channels first, but this image is {value.shape}. "
                "Begin map_sample with v2.ToImage(), which moves them"
            )
        return tensors.to_tensor(array)
    if type(value) is dict:
        return {key: _as_tensors(child, is_for_images) for key, child in value.items()}
    if type(value) in (tuple, list) or classes.is_namedtuple(value):
        return getattr(value, "_make", type(value))(_as_tensors(child, is_for_images) for child in value)
    return value
