"""Changes of element type, quantization among them."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from quantmill.ops.conversion import HELD_TYPES
from quantmill.ops.registry import NotNative, Role, register_op


def torch_type(onnx_type: int) -> torch.dtype:
    if onnx_type not in HELD_TYPES:
        raise NotNative
    return HELD_TYPES[ir.DataType(onnx_type)]


def _require_tensors(*values: Any) -> None:
    if not all(value is None or isinstance(value, Tensor) for value in values):
        raise NotNative


def _types_are_held(node: ir.Node) -> bool:
    types: list[int | None] = [value.dtype for value in node.inputs if value is not None]
    types += [node.attributes.get_int(name) for name in ("to", "output_dtype")]
    return all(dtype in HELD_TYPES for dtype in types if dtype)


# `saturate` and `round_mode` concern only the 8-bit floats, which are left to the runtime.
@register_op("Cast", handles=_types_are_held, any_type=True)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    _require_tensors(x)
    return x.to(torch_type(to))


@register_op("CastLike", Role.DATA, Role.MEASURED, handles=_types_are_held, any_type=True)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    _require_tensors(x, like)
    return x.to(like.dtype)


@register_op("QuantizeLinear", handles=_types_are_held, any_type=True)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    _require_tensors(x, scale, zero_point)
    dtype = torch_type(output_dtype or ir.DataType.UINT8) if zero_point is None else zero_point.dtype
    steps = torch.round(x.float() / _spread(scale, x, axis, block_size))
    if zero_point is not None:
        steps = steps + _spread(zero_point, x, axis, block_size)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@register_op("DequantizeLinear", handles=_types_are_held, any_type=True)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    _require_tensors(x, scale, zero_point)
    steps = x.float() if zero_point is None else x.float() - _spread(zero_point, x, axis, block_size)
    return (steps * _spread(scale, x, axis, block_size)).to(torch_type(output_dtype) if output_dtype else scale.dtype)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    parameter = parameter.float()
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
