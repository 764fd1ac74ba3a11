"""Constants, ranges and random tensors.

What is made from a shape alone stays on the CPU. Random ops draw from torch's generator and ignore their `seed`
attribute, so that `torch.manual_seed` repeats a whole run.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantmill.ops.casts import torch_type
from quantmill.ops.conversion import integers
from quantmill.ops.registry import NotNative, Role, register_op


@register_op("Constant")
def constant(
    *,
    value: Any = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Any:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)
    return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)


@register_op("ConstantOfShape", Role.SHAPE)
def constant_of_shape(shape: Tensor, *, value: Any = None) -> Tensor:
    if value is None:
        return torch.zeros(integers(shape), dtype=torch.float32)
    if not isinstance(value, Tensor):
        raise NotNative
    return torch.full(integers(shape), value.item(), dtype=value.dtype)


@register_op("Range", *[Role.SHAPE] * 3)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, step = start.item(), delta.item()
    count = max(math.ceil((limit.item() - first) / step), 0)
    counts = torch.arange(count, dtype=torch.float64 if start.is_floating_point() else torch.int64)
    return (first + step * counts).to(start.dtype)


@register_op("EyeLike", Role.MEASURED)
def eye_like(like: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=like.device) for size in like.shape)
    return (rows[:, None] + k == columns).to(_type_or_same(dtype, like))


@register_op("RandomNormal")
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    return torch.empty(shape, dtype=torch_type(dtype)).normal_(mean, scale)


@register_op("RandomNormalLike", Role.MEASURED)
def random_normal_like(
    like: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    return like.new_empty(like.shape, dtype=_type_or_same(dtype, like)).normal_(mean, scale)


@register_op("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float = 0.0
) -> Tensor:
    return torch.empty(shape, dtype=torch_type(dtype)).uniform_(low, high)


@register_op("RandomUniformLike", Role.MEASURED)
def random_uniform_like(
    like: Tensor, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float = 0.0
) -> Tensor:
    return like.new_empty(like.shape, dtype=_type_or_same(dtype, like)).uniform_(low, high)


@register_op("Bernoulli")
def bernoulli(probabilities: Tensor, *, dtype: int = 0, seed: float = 0.0) -> Tensor:
    return torch.bernoulli(probabilities).to(_type_or_same(dtype, probabilities))


@register_op("Multinomial")
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0) -> Tensor:
    return torch.multinomial(logits.softmax(-1), sample_size, replacement=True).to(torch_type(dtype))


@register_op("Dropout", Role.DATA, Role.SHAPE, Role.SHAPE, passive=lambda node: not any(node.inputs[2:]), since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training is None or not training:
        return x, x.new_ones((), dtype=torch.bool).expand_as(x)
    dropped = 0.5 if ratio is None else float(ratio)
    kept = torch.rand_like(x) >= dropped
    return x * kept / (1 - dropped), kept


def _type_or_same(onnx_type: int, like: Tensor) -> torch.dtype:
    return torch_type(onnx_type) if onnx_type else like.dtype
