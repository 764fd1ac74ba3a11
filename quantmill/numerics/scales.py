"""From ranges to scales. Every scale in quantmill passes through `valid_scale`."""

import torch
from torch.nn import functional

from quantmill.numerics.policy import Policy

# The product of two scales, which a bias uses, is then still a normal and finite float32.
_MIN_SCALE = 2.0**-60
_MAX_SCALE = 2.0**60


def valid_scale(scale: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Return the nearest finite, positive float32 scale that `policy` allows."""
    scale = scale.nan_to_num(nan=_MIN_SCALE).clamp(_MIN_SCALE, _MAX_SCALE).float()
    if not policy.power_of_two:
        return scale
    mantissa, exponent = torch.frexp(scale)
    return torch.where(mantissa == 0.5, scale, torch.exp2(exponent.float()))


def scale_from_range(low: torch.Tensor, high: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scale and zero point that cover `low` to `high`, extended to hold 0 exactly."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    if policy.symmetric:
        needed = high / policy.qmax
        scale = valid_scale(torch.maximum(needed, low / policy.qmin) if policy.qmin else needed, policy)
        return scale, torch.zeros_like(scale)
    scale = valid_scale((high - low) / (policy.qmax - policy.qmin), policy)
    return scale, (policy.qmin - low / scale).round().clamp(policy.qmin, policy.qmax).float()


def extremes(tensor: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the minimum and maximum under each of the policy's scales."""
    if policy.axis is None:
        return tensor.amin(), tensor.amax()
    if policy.block_size is None:
        rows = tensor.movedim(policy.axis, 0).reshape(tensor.shape[policy.axis], -1)
        return rows.amin(1), rows.amax(1)
    last = tensor.movedim(policy.axis, -1)
    # Padding with zeros changes nothing, as every range holds 0.
    blocks = functional.pad(last, (0, -last.shape[-1] % policy.block_size)).unflatten(-1, (-1, policy.block_size))
    return blocks.amin(-1).movedim(-1, policy.axis), blocks.amax(-1).movedim(-1, policy.axis)
