"""Conversions between the executor's values, numpy arrays and Python numbers.

Inside, a tensor is a torch tensor, a sequence is a list and an empty optional is None. Strings and types narrower
than torch computes with (int4, float8 and the like) stay numpy arrays.
"""

from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

# Types that torch has kernels for.
COMPUTED_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.BOOL: torch.bool,
}
# These and the types that it can only store and cast.
HELD_TYPES = COMPUTED_TYPES | {
    ir.DataType.UINT16: torch.uint16,
    ir.DataType.UINT32: torch.uint32,
    ir.DataType.UINT64: torch.uint64,
}
_HELD_ARRAY_TYPES = frozenset(dtype.numpy() for dtype in HELD_TYPES)
_BFLOAT16 = ir.DataType.BFLOAT16.numpy()


def to_torch(value: Any) -> Any:
    """Return an array, an IR tensor or a list of them in the executor's form.

    The result shares memory with `value` where it can, even if that is read-only: clone it before writing to it.
    """
    if isinstance(value, list):
        return [to_torch(item) for item in value]
    if value is None or isinstance(value, torch.Tensor | dict):
        return value
    array = value.numpy() if hasattr(value, "numpy") else np.asarray(value)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in _HELD_ARRAY_TYPES:
        return array
    if array.dtype == _BFLOAT16:
        return _share(array.view(np.int16)).view(torch.bfloat16)
    return _share(array)


def to_numpy(value: Any) -> Any:
    """Undo `to_torch`, leaving the device and the autograd graph behind."""
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(_BFLOAT16)
    return value.numpy(force=True)


def upcast(x: torch.Tensor) -> torch.Tensor:
    """Return half precision as float32, for sums that would overflow and kernels that torch lacks."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _share(array: np.ndarray) -> torch.Tensor:
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.dtype.kind in "iu":  # C has two names for some widths, and torch knows only one.
        array = array.view(array.dtype.name)
    if not array.flags.writeable:
        array = np.asarray(_Writable(array))
    return torch.from_numpy(array)


class _Writable:
    """Presents read-only memory as writable, since torch warns otherwise and warning filters are not thread-safe."""

    def __init__(self, array: np.ndarray) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def integers(tensor: Tensor) -> list[int]:
    return tensor.reshape(-1).tolist()


def is_given(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Exporters leave an operand out by passing an empty tensor, too."""
    return tensor is not None and tensor.numel() > 0


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether taking a Python number from it would neither wait for a device nor lose a gradient."""
    return tensor.is_cpu and tensor.numel() == 1 and not tensor.requires_grad
