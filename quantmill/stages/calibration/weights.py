"""Scales for weights, which are at hand and need no histogram."""

import torch

from quantmill.numerics import Policy, extremes, fake_quantize, scale_from_range

_SHRINKAGES = (1 - 0.8 * torch.linspace(0, 1, 20) ** 1.5).tolist()


def full_range_encoding(weight: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    return scale_from_range(*extremes(weight, policy), policy)


def least_error_encoding(weight: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    """Return, channel by channel, the clipped range with the least squared error."""
    low, high = extremes(weight, policy)
    candidates = [scale_from_range(low * share, high * share, policy) for share in _SHRINKAGES]
    others = [axis for axis in range(weight.ndim) if axis != policy.axis]
    errors = [fake_quantize(weight, *candidate, policy).sub_(weight).square_().sum(others) for candidate in candidates]
    best = torch.stack(errors).argmin(0, keepdim=True)
    scale, offset = (torch.stack(side).gather(0, best)[0] for side in zip(*candidates, strict=True))
    return scale, offset
