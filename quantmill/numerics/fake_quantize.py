"""Rounding as QuantizeLinear and DequantizeLinear do it, with the gradients of LSQ and LSQ+."""

from typing import Any

import torch

from quantmill.numerics.policy import NumberFormat, Policy


def along(values: torch.Tensor, tensor: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Shape a scale or an offset so that it broadcasts against `tensor`."""
    values = values.to(tensor.device)
    if policy.axis is None:
        return values
    if policy.block_size is None:
        return values.reshape(-1, *[1] * (tensor.ndim - policy.axis - 1))
    return values.repeat_interleave(policy.block_size, policy.axis).narrow(policy.axis, 0, tensor.shape[policy.axis])


def quantize(tensor: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Return the stored codes, as floats."""
    return _codes(tensor / along(scale, tensor, policy), along(offset, tensor, policy).round(), policy)


def fake_quantize(tensor: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Return `tensor` on the grid. The scale's gradient is multiplied by 1/sqrt(N qmax), N elements to a scale."""
    covered = max(tensor.numel() // scale.numel(), 1)
    scale, offset = along(scale, tensor, policy), along(offset, tensor, policy)
    return _FakeQuantize.apply(tensor, scale, offset, policy, (covered * policy.qmax) ** -0.5)


def _codes(steps: torch.Tensor, offset: torch.Tensor, policy: Policy) -> torch.Tensor:
    if policy.format is NumberFormat.FLOAT8_E4M3:
        return steps.clamp(policy.qmin, policy.qmax).to(torch.float8_e4m3fn).to(steps.dtype)
    return policy.rounding.apply(steps).add_(offset).clamp_(policy.qmin, policy.qmax)


class _FakeQuantize(torch.autograd.Function):
    """Saves only its inputs, and works the rest out again on the way back."""

    @staticmethod
    def forward(
        context: Any, tensor: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, policy: Policy, factor: float
    ) -> torch.Tensor:
        offset = offset.round()
        context.save_for_backward(tensor, scale, offset)
        context.policy, context.factor = policy, factor
        return _codes(tensor / scale, offset, policy).sub_(offset).mul_(scale)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gradient,), (tensor, scale, offset), policy = gradients, context.saved_tensors, context.policy
        steps = tensor / scale
        unclipped = policy.rounding.apply(steps).add_(offset)
        codes = unclipped.clamp(policy.qmin, policy.qmax)
        inside = codes == unclipped
        to_tensor = gradient * inside
        to_scale = to_offset = None
        if context.needs_input_grad[1]:
            slope = codes.sub_(offset).sub_(torch.where(inside, steps, 0))
            to_scale = slope.mul_(gradient).sum_to_size(scale.shape) * context.factor
        if context.needs_input_grad[2]:
            to_offset = (to_tensor - gradient).sum_to_size(offset.shape) * scale
        return to_tensor, to_scale, to_offset, None, None
