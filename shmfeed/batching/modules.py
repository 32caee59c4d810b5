"""A torch module as a map. It gets tensors, since torchvision's transforms pass an array through untouched."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmfeed.formats.array import AnyArray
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
    return module(*_converted(arguments, _ForTorchvision().convert if is_for_images else _to_tensor))


def _converted(value: Any, convert: Callable[[AnyArray], Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU":
        return convert(np.asarray(value))
    if type(value) is dict:
        return {key: _converted(child, convert) for key, child in value.items()}
    if type(value) in (tuple, list) or classes.is_namedtuple(value):
        return getattr(value, "_make", type(value))(_converted(child, convert) for child in value)
    return value


def _to_tensor(array: AnyArray) -> Any:
    return tensors.to_tensor(np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))


class _ForTorchvision:
    """Its transforms take the first plain tensor of a sample for the image, and leave the others as they are."""

    def __init__(self) -> None:
        self._image_size: tuple[int, ...] | None = None

    def convert(self, array: AnyArray) -> Any:
        if array.ndim < 2 and self._image_size is None:
            return array
        if array.ndim >= 3 and array.shape[-1] <= _MOST_CHANNELS < min(array.shape[-3:-1]):
            raise ValueError(
                f"torchvision expects channels first, but this image is {array.shape}. "
                "Begin map_sample with v2.ToImage(), which moves them"
            )
        if array.shape[-2:] == self._image_size:
            raise ValueError(
                "torchvision would change the first image of this sample, and not the second. Call the transform "
                "from a function, on tv_tensors.Image(image) and tv_tensors.Mask(mask)"
            )
        self._image_size = self._image_size or array.shape[-2:]
        return _to_tensor(array)
