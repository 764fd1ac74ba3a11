"""Scales and zero points of weights, by min-max or by MSE. They need no histogram."""

import torch
from torch.nn import functional

from quantmill.numerics import Policy, extremes, fake_quantize, scale_from_range

_CLIP_RATIOS = (1 - 0.8 * torch.linspace(0, 1, 20) ** 1.5).tolist()


def full_range_encoding(weight: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    return scale_from_range(*_range(weight, policy), policy)


def least_error_encoding(weight: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    """Return, for each channel or block, the clipped range with the least squared error."""
    low, high = _range(weight, policy)
    candidates = [scale_from_range(low * share, high * share, policy) for share in _CLIP_RATIOS]
    errors = [_sums(fake_quantize(weight, *pair, policy).sub_(weight).square_(), policy) for pair in candidates]
    best = torch.stack(errors).argmin(0, keepdim=True)
    scale, zero_point = (torch.stack(side).gather(0, best)[0] for side in zip(*candidates, strict=True))
    return scale, zero_point


def _range(weight: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the narrowest range under which neither a weight nor a pair of them is clipped."""
    low, high = extremes(weight, policy)
    if policy.pairs is None:
        return low, high
    min_sum, max_sum = (side / policy.pairs.limit for side in extremes(policy.pairs.sums(weight), policy))
    return torch.minimum(low, min_sum * -policy.qmin), torch.maximum(high, max_sum * policy.qmax)


def _sums(tensor: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Return one sum for each scale."""
    if policy.axis is None or policy.block_size is None:
        return tensor.sum([axis for axis in range(tensor.ndim) if axis != policy.axis])
    if short := -tensor.shape[policy.axis] % policy.block_size:
        tensor = functional.pad(tensor, (0, 0) * (tensor.ndim - policy.axis - 1) + (0, short))
    return tensor.unflatten(policy.axis, (-1, policy.block_size)).sum(policy.axis + 1)
