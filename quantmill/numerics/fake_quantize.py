"""Fake quantization as QuantizeLinear and DequantizeLinear compute it, with the gradients of LSQ, LSQ+ and PACT."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from quantmill.numerics.compiled_kernel import run_kernel
from quantmill.numerics.policy import NumberFormat, Policy, Rounding
from quantmill.numerics.scales import scale_from_range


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
    if torch.is_grad_enabled() and (tensor.requires_grad or scale.requires_grad or offset.requires_grad):
        return _FakeQuantize.apply(tensor, scale, offset, policy, (covered * policy.qmax) ** -0.5)
    return _on_grid(tensor, scale, offset, policy)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Rounding is never done in less than float32."""
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def forward_kernel(
    tensor: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, qmin: Any, qmax: Any, rounding: Rounding
) -> tuple[torch.Tensor]:
    offset = offset.round()
    codes = rounding.apply(widened(tensor) / scale).add_(offset).clamp_(qmin, qmax)
    return (codes.sub_(offset).mul_(scale).to(tensor.dtype),)


def backward_kernel(
    tensor: torch.Tensor,
    gradient: torch.Tensor,
    scale: torch.Tensor,
    offset: torch.Tensor,
    qmin: Any,
    qmax: Any,
    rounding: Rounding,
) -> tuple[torch.Tensor, ...]:
    steps, gradient, offset = widened(tensor) / scale, widened(gradient), offset.round()
    unclipped = rounding.apply(steps).add_(offset)
    codes = unclipped.clamp(qmin, qmax)
    inside = codes == unclipped
    to_tensor = torch.where(inside, gradient, 0)
    to_scale = codes.sub_(offset).sub_(torch.where(inside, steps, 0)).mul_(gradient).sum_to_size(scale.shape)
    return to_tensor.to(tensor.dtype), to_scale, (to_tensor - gradient).sum_to_size(scale.shape) * scale


def _codes(steps: torch.Tensor, offset: torch.Tensor, policy: Policy) -> torch.Tensor:
    if policy.format is NumberFormat.FLOAT8_E4M3:
        return steps.clamp(policy.qmin, policy.qmax).to(torch.float8_e4m3fn).to(steps.dtype)
    codes = policy.rounding.apply(steps).add_(offset).clamp_(policy.qmin, policy.qmax)
    return codes if policy.pairs is None else policy.pairs.enforce(codes)


def _on_grid(tensor: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, policy: Policy) -> torch.Tensor:
    offset = offset.round()
    return _codes(widened(tensor) / scale, offset, policy).sub_(offset).mul_(scale).to(tensor.dtype)


def _rounded(tensor: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, policy: Policy) -> torch.Tensor:
    if policy.format is not NumberFormat.INTEGER or policy.pairs is not None:
        return _on_grid(tensor, scale, offset, policy)
    return run_kernel(forward_kernel, [tensor], [scale, offset], policy)[0]


class _FakeQuantize(torch.autograd.Function):
    """Saves only its inputs, and works the rest out again on the way back."""

    @staticmethod
    def forward(
        context: Any, tensor: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, policy: Policy, factor: float
    ) -> torch.Tensor:
        context.save_for_backward(tensor, scale, offset)
        context.policy, context.factor, context.redo = policy, factor, _rounded
        return _rounded(tensor, scale, offset, policy)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensor, *encoding = context.saved_tensors
        to_tensor, to_scale, to_offset = run_kernel(backward_kernel, [tensor, *gradients], encoding, context.policy)
        return to_tensor, to_scale * context.factor, to_offset, None, None


def pact_fake_quantize(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    """Each bound gets the gradient of what it clips, and the tensor gets the rest."""
    if torch.is_grad_enabled():
        return _ClipAndRound.apply(tensor, low, high, policy)
    return _pact_unfused(tensor, low, high, policy)


def _pact_unfused(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    return fake_quantize(widened(tensor).clamp(low, high), *scale_from_range(low, high, policy), policy).to(
        tensor.dtype
    )


def _pact_forward_kernel(tensor: Tensor, low: Tensor, high: Tensor, *encoding_and_grid: Any) -> tuple[Tensor]:
    return (forward_kernel(widened(tensor).clamp(low, high), *encoding_and_grid)[0].to(tensor.dtype),)


def _pact_backward_kernel(
    tensor: Tensor, gradient: Tensor, low: Tensor, high: Tensor, *grid: Any
) -> tuple[Tensor, ...]:
    above, below, gradient = widened(tensor) >= high, widened(tensor) < low, widened(gradient)
    to_tensor = torch.where(above | below, 0, gradient).to(tensor.dtype)
    return to_tensor, torch.where(below, gradient, 0).sum(), torch.where(above, gradient, 0).sum()


def _pact_forward(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    if policy.format is not NumberFormat.INTEGER:
        return _pact_unfused(tensor, low, high, policy)
    return run_kernel(_pact_forward_kernel, [tensor], [low, high, *scale_from_range(low, high, policy)], policy)[0]


class _ClipAndRound(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
        context.save_for_backward(tensor, low, high)
        context.policy, context.redo = policy, _pact_forward
        return _pact_forward(tensor, low, high, policy)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensor, *bounds = context.saved_tensors
        return *run_kernel(_pact_backward_kernel, [tensor, *gradients], bounds, context.policy), None


def recomputing_in_backward() -> AbstractContextManager:
    """Within this, an op that would save a rounded tensor saves the rounding's node, which holds its inputs anyway."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> Any:
    return tensor.grad_fn if hasattr(tensor.grad_fn, "redo") else tensor.detach()


def _unpack(kept: Any) -> torch.Tensor:
    return kept if isinstance(kept, torch.Tensor) else kept.redo(*kept.saved_tensors, kept.policy)
