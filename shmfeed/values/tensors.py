"""Arrays as torch tensors, and back, on the same memory. Neither imports torch until it must."""

import sys
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmfeed.errors import UsageError, import_extra

# NumPy has these only through ml_dtypes, under the same names as torch.
_SMALL_FLOATS = ("bfloat16", "float8_")


def is_tensor(value: object) -> bool:
    """Of torch, and of any device and layout. Unlike `isinstance`, it runs none of the value's own code."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.Tensor)


def to_array(tensor: Any) -> NDArray[Any]:
    """Raises TypeError or RuntimeError where NumPy has no such array."""
    name, torch = str(tensor.dtype).removeprefix("torch."), sys.modules["torch"]
    if not name.startswith(_SMALL_FLOATS):
        return tensor.numpy(force=True)  # type: ignore[no-any-return]
    bits = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy(force=True)
    return bits.view(np.dtype(getattr(import_module("ml_dtypes"), name)))  # type: ignore[no-any-return]


def to_tensor(array: NDArray[Any]) -> Any:
    """It keeps the array's lease. Text becomes a list, as it does in a DataLoader."""
    torch, dtype = sys.modules.get("torch") or import_extra("torch", "torch", "A batch of tensors"), array.dtype
    if dtype.kind in "OSU":
        return array.tolist()
    if dtype.names:
        return {name: to_tensor(array[name].copy()) for name in dtype.names}
    try:
        if dtype.type.__module__ == "ml_dtypes":
            return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
        native = array if dtype.isnative else array.astype(dtype.newbyteorder("="))
        return torch.from_numpy(native.view("int64") if dtype.kind in "mM" else native)
    except (TypeError, AttributeError):
        raise UsageError(f"torch has no type for {dtype}. Convert that field in map_batch.") from None
