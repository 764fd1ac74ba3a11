"""Normalizations."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.conversion import upcast
from quantmill.ops.registry import register_op
from quantmill.ops.windows import pad_last_axes, per_channel


@register_op(
    "BatchNormalization",
    handles=lambda node: len(node.outputs) == 1 or "training_mode" in node.attributes,
)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    if not training_mode:
        return _normalize_channels(x, scale, bias, mean, variance, epsilon)
    seen_variance, seen_mean = torch.var_mean(upcast(x), [0, *range(2, x.ndim)], correction=0)
    y = _normalize_channels(x, scale, bias, seen_mean, seen_variance, epsilon)
    return y, seen_mean.to(mean.dtype).lerp(mean, momentum), seen_variance.to(mean.dtype).lerp(variance, momentum)


@register_op("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@register_op("GroupNormalization", since=18)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    repeats = x.shape[1] // len(scale)  # Before opset 21 there is one scale a group.
    return torch.group_norm(x, num_groups, scale.repeat_interleave(repeats), bias.repeat_interleave(repeats), epsilon)


@register_op("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> Tensor | tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if all(term is None or (term.shape == shape and term.dtype == x.dtype) for term in (scale, bias)):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale
        y = (y if bias is None else y + bias).to(scale.dtype)
    if output_count == 1:
        return y
    variance, mean = torch.var_mean(x.float(), list(range(-len(shape), 0)), correction=0, keepdim=True)
    return y, mean, torch.rsqrt(variance + epsilon)


@register_op("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(upcast(x), list(x.shape[axis:]), eps=epsilon).to(scale.dtype) * scale


@register_op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@register_op("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    deviation, mean = torch.std_mean(upcast(x), list(axes or range(x.ndim)), correction=0, keepdim=True)
    return ((x - mean) / (deviation + epsilon)).to(x.dtype)


@register_op("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = pad_last_axes(upcast(x).square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return (x / (bias + alpha * means) ** beta).to(x.dtype)


def _normalize_channels(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    # Unlike F.batch_norm, this has gradients for the statistics and takes them in any float type.
    gain = scale * torch.rsqrt(upcast(variance) + eps)
    return torch.addcmul(per_channel(bias - mean * gain, x), x, per_channel(gain, x)).to(x.dtype)
