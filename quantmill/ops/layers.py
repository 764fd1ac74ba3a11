"""Ops with weights: convolutions and matrix products."""

from collections.abc import Callable

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.conversion import upcast
from quantmill.ops.onednn import conv2d, product
from quantmill.ops.registry import NotNative, Role, input_rank, register_op
from quantmill.ops.windows import AutoPad, Ints, Window, pad_last_axes, per_channel, split_padding

_LAYER = Role.DATA, Role.WEIGHT, Role.BIAS
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {3: F.conv1d, 4: conv2d, 5: F.conv3d}
_TRANSPOSED: dict[int, Callable[..., Tensor]] = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


@register_op("Conv", *_LAYER, weight_axis=0)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    if x.ndim not in _CONVOLUTIONS:
        raise NotNative
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = window.before
    if window.before != window.after:
        x, padding = pad_last_axes(x, window.before, window.after), [0] * len(padding)
    if x.ndim == 4:  # Convolutions and pooling are much faster so, and the layout carries on through other ops.
        x = x.contiguous(memory_format=torch.channels_last)
    return _CONVOLUTIONS[x.ndim](x, weight, bias, window.strides, padding, window.dilations, group)


@register_op("ConvTranspose", *_LAYER, weight_axis=1, since=11)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    if x.ndim not in _TRANSPOSED:
        raise NotNative
    sizes, rank = x.shape[2:], x.ndim - 2
    window = Window.over(sizes, weight.shape[2:], strides, dilations, pads, "NOTSET")
    extra, crops = output_padding or [0] * rank, [*window.before, *window.after]
    full = [(sizes[axis] - 1) * window.strides[axis] + window.spans[axis] + extra[axis] for axis in range(rank)]
    if output_shape:
        excess = [size - wanted for size, wanted in zip(full, output_shape[-rank:], strict=True)]
        crops = split_padding([max(0, amount) for amount in excess], auto_pad)
        extra = [amount + max(0, -over) for amount, over in zip(extra, excess, strict=True)]
    elif auto_pad.startswith("SAME"):
        crops = split_padding(
            [max(0, full[axis] - sizes[axis] * window.strides[axis]) for axis in range(rank)], auto_pad
        )
    before, after = crops[:rank], crops[rank:]
    convolve = _TRANSPOSED[x.ndim]
    if before == after and all(amount < stride for amount, stride in zip(extra, window.strides, strict=True)):
        return convolve(x, weight, bias, window.strides, before, extra, group, window.dilations)
    y = convolve(x, weight, None, window.strides, 0, 0, group, window.dilations)
    y = pad_last_axes(y, [-crop for crop in before], [more - crop for more, crop in zip(extra, after, strict=True)])
    return y if bias is None else y + per_channel(bias, y)


def _gemm_axis(node: ir.Node, index: int) -> int:
    return 0 if node.attributes.get_int("transB", 0) else 1


@register_op("Gemm", *_LAYER, weight_axis=_gemm_axis)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if not a.is_floating_point() or (a.ndim, b.ndim) != (2, 2):
        raise NotNative
    a, b = a.T if transA else a, b.T if transB else b
    y = product(a, b) if alpha == 1 else alpha * product(a, b)
    return y if c is None or beta == 0 else y.add(c, alpha=beta)


def _matmul_axis(node: ir.Node, index: int) -> int | None:
    # Rows of a left operand, columns of a right one.
    return index if input_rank(node, index) == 2 else None


@register_op("MatMul", Role.WEIGHT, Role.WEIGHT, weight_axis=_matmul_axis)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    _require_product_kernel(a)
    return product(a, b)


@register_op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    _require_product_kernel(operands[0])
    return torch.einsum(equation.replace(" ", ""), *operands).to(operands[0].dtype)


@register_op("Det")
def det(x: Tensor) -> Tensor:
    return torch.linalg.det(upcast(x)).to(x.dtype)


def _require_product_kernel(x: Tensor) -> None:
    if not (x.is_floating_point() or x.is_cpu):  # Torch multiplies integer matrices only on the CPU.
        raise NotNative
