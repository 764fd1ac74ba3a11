"""Ops that read a shape or rearrange a tensor."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.conversion import integers, is_free_to_read, is_given
from quantmill.ops.registry import Role, register_op
from quantmill.ops.windows import Ints, pad_last_axes

_SHAPED = Role.DATA, Role.SHAPE


@register_op("Shape", Role.MEASURED, any_type=True)
def shape_of(x: Any, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@register_op("Size", Role.MEASURED, any_type=True)
def size_of(x: Any) -> Tensor:
    return torch.tensor(math.prod(x.shape))


@register_op("Identity", passive=True, any_type=True)
def identity(x: Any) -> Any:
    return x


@register_op("Reshape", *_SHAPED, passive=True)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))])


@register_op("Flatten", passive=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register_op("Squeeze", *_SHAPED, passive=True, since=13)
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze(integers(axes)) if is_given(axes) else x.squeeze()


@register_op("Unsqueeze", *_SHAPED, passive=True, since=13)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(axis % (x.ndim + axes.numel()) for axis in integers(axes)):
        x = x.unsqueeze(axis)
    return x


@register_op("Transpose", passive=True)
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@register_op("Expand", *_SHAPED, passive=True)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    sizes = integers(shape)
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    new_axes = len(sizes) - x.ndim
    return x.expand([-1 if size == 1 and axis >= new_axes else size for axis, size in enumerate(sizes)])


@register_op("Tile", *_SHAPED, passive=True)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(integers(repeats))


@register_op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    # The runtime ignores the other sizes of an empty part.
    return torch.cat([part for part in parts if part.numel()] or parts, axis)


@register_op("Split", *_SHAPED, passive=True, since=13)
def split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0, output_count: int
) -> tuple[Tensor, ...]:
    if is_given(sizes):
        return tuple(x.split(integers(sizes), axis))
    width = math.ceil(x.shape[axis] / output_count)
    return tuple(x.tensor_split([width * part for part in range(1, output_count)], axis))


@register_op("DepthToSpace", passive=True)
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@register_op("SpaceToDepth", passive=True)
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)


@register_op("Trilu", *_SHAPED, passive=True)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else int(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)


def _adds_only_zeros(node: ir.Node) -> bool:
    filler = node.inputs[2] if len(node.inputs) > 2 else None
    if filler is None or node.attributes.get_string("mode", "constant") != "constant":
        return not node.attributes.get_float("value", 0.0)
    constant = ir.convenience.get_const_tensor(filler)
    return constant is not None and not constant.numpy().any()


@register_op("Pad", Role.DATA, Role.SHAPE, Role.DATA, Role.SHAPE, passive=_adds_only_zeros, since=11)
def pad(
    x: Tensor,
    pads: Tensor,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    amounts, before, after = integers(pads), [0] * x.ndim, [0] * x.ndim
    for position, axis in enumerate(range(x.ndim) if axes is None else integers(axes)):
        before[axis], after[axis] = amounts[position], amounts[position + len(amounts) // 2]
    if mode != "constant":
        return _pad_from_itself(x, before, after, mode)
    if not is_given(filler):
        return pad_last_axes(x, before, after)
    if is_free_to_read(filler) and x.is_floating_point():
        return pad_last_axes(x, before, after, filler.item())
    inside = pad_last_axes(torch.ones_like(x, dtype=torch.bool), before, after)
    return torch.where(inside, pad_last_axes(x, before, after), filler.reshape(()))


@register_op("CenterCropPad", *_SHAPED, passive=True)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, size in zip(axes or range(x.ndim), integers(shape), strict=True):
        before[axis] = int((size - x.shape[axis]) / 2)
        after[axis] = size - x.shape[axis] - before[axis]
    return pad_last_axes(x, before, after)


def _pad_from_itself(x: Tensor, before: Ints, after: Ints, mode: str) -> Tensor:
    x = pad_last_axes(x, [min(amount, 0) for amount in before], [min(amount, 0) for amount in after])
    for axis, size in enumerate(x.shape):
        if before[axis] <= 0 and after[axis] <= 0:
            continue
        sources = torch.arange(-max(before[axis], 0), size + max(after[axis], 0), device=x.device)
        if mode == "wrap":
            sources = sources % size
        elif mode == "reflect" and size > 1:
            sources = size - 1 - (sources % (2 * size - 2) - size + 1).abs()
        x = x.index_select(axis, sources.clamp(0, size - 1))
    return x
