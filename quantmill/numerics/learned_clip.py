"""Rounding between two bounds, with the gradients of PACT."""

from typing import Any

import torch
from torch import Tensor

from quantmill.numerics.compiled_kernel import run_kernel
from quantmill.numerics.fake_quantize import fake_quantize, forward_kernel, widened
from quantmill.numerics.policy import NumberFormat, Policy
from quantmill.numerics.scales import scale_from_range


def clip_and_round(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    """Each bound gets the gradient of what it clips, and the tensor gets the rest."""
    if torch.is_grad_enabled():
        return _ClipAndRound.apply(tensor, low, high, policy)
    return _op_by_op(tensor, low, high, policy)


def _op_by_op(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    return fake_quantize(widened(tensor).clamp(low, high), *scale_from_range(low, high, policy), policy).to(
        tensor.dtype
    )


def _forward_kernel(tensor: Tensor, low: Tensor, high: Tensor, *encoding_and_grid: Any) -> tuple[Tensor]:
    return (forward_kernel(widened(tensor).clamp(low, high), *encoding_and_grid)[0].to(tensor.dtype),)


def _backward_kernel(tensor: Tensor, gradient: Tensor, low: Tensor, high: Tensor, *grid: Any) -> tuple[Tensor, ...]:
    above, below, gradient = widened(tensor) >= high, widened(tensor) < low, widened(gradient)
    to_tensor = torch.where(above | below, 0, gradient).to(tensor.dtype)
    return to_tensor, torch.where(below, gradient, 0).sum(), torch.where(above, gradient, 0).sum()


def _rounded(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    if policy.format is not NumberFormat.INTEGER:
        return _op_by_op(tensor, low, high, policy)
    return run_kernel(_forward_kernel, [tensor], [low, high, *scale_from_range(low, high, policy)], policy)[0]


class _ClipAndRound(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
        context.save_for_backward(tensor, low, high)
        context.policy, context.redo = policy, _rounded
        return _rounded(tensor, low, high, policy)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensor, *bounds = context.saved_tensors
        return *run_kernel(_backward_kernel, [tensor, *gradients], bounds, context.policy), None
