"""Ops that pick or replace elements."""

import math
from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor

from quantmill.ops.conversion import integers, is_free_to_read, is_given
from quantmill.ops.registry import Role, input_rank, register_op
from quantmill.ops.windows import along

Reduction = Literal["none", "add", "mul", "max", "min"]

_INDEXED = Role.DATA, Role.INDEX
_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_OPEN_ENDS = 2**31 - 1, 2**63 - 1  # The runtime reads these as "to the end" in either direction.


@register_op("Slice", Role.DATA, *[Role.SHAPE] * 4, passive=True, since=10)
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    chosen = integers(axes) if is_given(axes) else range(starts.numel())
    strides = integers(steps) if is_given(steps) else [1] * starts.numel()
    for axis, start, end, step in zip(chosen, integers(starts), integers(ends), strides, strict=True):
        size = x.shape[axis]
        if step < 0:  # Count from the other end instead.
            first = min(max(start + size if start < 0 else start, 0), size - 1)
            last = -1 if end in _OPEN_ENDS else min(max(end + size if end < 0 else end, -1), size - 1)
            x, start, end, step = x.flip(axis), size - 1 - first, size - 1 - last, -step
        start, end, _ = slice(start, end).indices(size)
        axes_before = [slice(None)] * (axis % x.ndim)
        x = x[*axes_before, start : end : min(step, size + 1)]
    return x


def _gather_axis(node: ir.Node, index: int) -> int | None:
    axis, rank = node.attributes.get_int("axis", 0), input_rank(node, index)
    if axis >= 0:
        return axis
    return None if rank is None else axis + rank


@register_op("Gather", Role.WEIGHT, Role.INDEX, weight_axis=_gather_axis, passive=True)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.ndim == 0 and is_free_to_read(indices):
        return x.select(axis, int(indices))
    axis %= x.ndim
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).flatten())
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@register_op("GatherElements", *_INDEXED, passive=True)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@register_op("GatherND", *_INDEXED, passive=True)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis in range(batch_dims)
    ]
    return x[(*batches, *indices.long().unbind(-1))]


@register_op("ScatterElements", *_INDEXED)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _SCATTER_REDUCTIONS[reduction])


@register_op("ScatterND", *_INDEXED)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1])
    for axis in range(depth):
        rows = rows * x.shape[axis] + _from_start(indices[..., axis], x.shape[axis])
    table = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(rows.numel(), table.shape[1])
    if reduction == "none":
        return table.index_put((rows.flatten(),), updates).reshape(x.shape)
    spread = rows.reshape(-1, 1).expand_as(updates)
    return table.scatter_reduce(0, spread, updates, _SCATTER_REDUCTIONS[reduction]).reshape(x.shape)


@register_op("TensorScatter", Role.DATA, Role.DATA, Role.INDEX)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    positions = along(torch.arange(update.shape[axis], device=cache.device), axis, cache.ndim)
    if starts is not None:
        positions = positions + along(starts, 0, cache.ndim)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return cache.scatter(axis, positions.expand_as(update), update)


@register_op("Compress", Role.DATA, Role.MASK, passive=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = x.flatten(), 0
    return x.index_select(axis, condition[: x.shape[axis]].nonzero().flatten())


@register_op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return torch.atleast_1d(x).nonzero().T


@register_op("OneHot", Role.INDEX, Role.SHAPE)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = along(torch.arange(int(depth), device=indices.device), axis, indices.ndim + 1)
    return torch.where(_from_start(indices.long(), int(depth)).unsqueeze(axis) == classes, values[1], values[0])


@register_op("ReverseSequence", *_INDEXED, passive=True)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times = along(torch.arange(x.shape[time_axis], device=x.device), time_axis, x.ndim)
    lengths = along(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand_as(x))


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()
