"""Fake quantization as QuantizeLinear and DequantizeLinear compute it, with the gradients of LSQ, LSQ+ and PACT."""

import functools
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from quantmill.numerics.compiled_kernel import run_kernel
from quantmill.numerics.policy import NumberFormat, Policy, Rounding
from quantmill.numerics.scales import scale_from_range

_shards = ContextVar("shards", default=1)


def along(values: Tensor, tensor: Tensor, policy: Policy) -> Tensor:
    """Shape a scale or a zero point so that it broadcasts against `tensor`."""
    values = values.to(tensor.device)
    if policy.axis is None:
        return values
    if policy.block_size is None:
        return values.reshape(-1, *[1] * (tensor.ndim - policy.axis - 1))
    return values.repeat_interleave(policy.block_size, policy.axis).narrow(policy.axis, 0, tensor.shape[policy.axis])


def quantize(tensor: Tensor, scale: Tensor, zero_point: Tensor, policy: Policy) -> Tensor:
    """Return the quantized values, as floats."""
    return _quantized(tensor / along(scale, tensor, policy), along(zero_point, tensor, policy).round(), policy)


def fake_quantize(tensor: Tensor, scale: Tensor, zero_point: Tensor, policy: Policy) -> Tensor:
    """Quantize and dequantize. The scale's gradient is multiplied by 1/sqrt(N qmax), N elements to a scale."""
    covered = max(tensor.numel() // scale.numel(), 1) * _shards.get()
    scale, zero_point = along(scale, tensor, policy), along(zero_point, tensor, policy)
    if torch.is_grad_enabled() and (tensor.requires_grad or scale.requires_grad or zero_point.requires_grad):
        return _FakeQuantize.apply(tensor, scale, zero_point, policy, (covered * policy.qmax) ** -0.5)
    return _unfused(tensor, scale, zero_point, policy)


def fused_fake_quantize(tensor: Tensor, scale: Tensor, zero_point: Tensor, policy: Policy) -> Tensor:
    """As `fake_quantize`, in one op even where nothing needs a gradient. That repays its compilation in training."""
    if tensor.requires_grad or scale.requires_grad or zero_point.requires_grad:
        return fake_quantize(tensor, scale, zero_point, policy)
    return _forward(tensor, along(scale, tensor, policy), along(zero_point, tensor, policy), policy)


@contextmanager
def sharded(count: int) -> Iterator[None]:
    """Take each tensor for one of `count` parts of a batch, so that the parts' gradients sum to the whole's."""
    token = _shards.set(count)
    try:
        yield
    finally:
        _shards.reset(token)


def _upcast(tensor: Tensor) -> Tensor:
    """Quantization is never computed in less than float32."""
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def forward_kernel(
    tensor: Tensor, scale: Tensor, zero_point: Tensor, qmin: Any, qmax: Any, rounding: Rounding
) -> tuple[Tensor]:
    zero_point = zero_point.round()
    quantized = rounding.apply(_upcast(tensor) / scale).add_(zero_point).clamp_(qmin, qmax)
    return (quantized.sub_(zero_point).mul_(scale).to(tensor.dtype),)


def backward_kernel(
    tensor: Tensor, gradient: Tensor, scale: Tensor, zero_point: Tensor, qmin: Any, qmax: Any, rounding: Rounding
) -> tuple[Tensor, ...]:
    steps, gradient, zero_point = _upcast(tensor) / scale, _upcast(gradient), zero_point.round()
    unclipped = rounding.apply(steps).add_(zero_point)
    quantized = unclipped.clamp(qmin, qmax)
    inside = quantized == unclipped
    to_tensor = torch.where(inside, gradient, 0)
    to_scale = quantized.sub_(zero_point).sub_(torch.where(inside, steps, 0)).mul_(gradient).sum_to_size(scale.shape)
    return to_tensor.to(tensor.dtype), to_scale, (to_tensor - gradient).sum_to_size(scale.shape) * scale


def _quantized(steps: Tensor, zero_point: Tensor, policy: Policy) -> Tensor:
    """May overwrite `steps`: a new tensor costs more than all the arithmetic."""
    if policy.format is NumberFormat.FLOAT8_E4M3:
        return steps.clamp(policy.qmin, policy.qmax).to(torch.float8_e4m3fn).to(steps.dtype)
    rounded = steps.round_() if policy.rounding is Rounding.HALF_EVEN else policy.rounding.apply(steps)
    quantized = rounded.add_(zero_point).clamp_(policy.qmin, policy.qmax)
    return quantized if policy.pairs is None else policy.pairs.enforce(quantized)


def _unfused(tensor: Tensor, scale: Tensor, zero_point: Tensor, policy: Policy) -> Tensor:
    zero_point = zero_point.round()
    return _quantized(_upcast(tensor) / scale, zero_point, policy).sub_(zero_point).mul_(scale).to(tensor.dtype)


@functools.cache
def _encoded(policy: Policy) -> str:
    return json.dumps(policy.to_dict())


@functools.cache
def _decoded(text: str) -> Policy:
    return Policy.from_dict(json.loads(text))


# As ops of their own, the two passes stay whole in a lowered graph, where each is one compiled kernel.
_OPS = torch.library.Library("quantmill", "DEF")
_OPS.define("fake_quantize(Tensor x, Tensor scale, Tensor zero_point, str policy) -> Tensor")
_OPS.define(
    "fake_quantize_backward(Tensor x, Tensor gradient, Tensor scale, Tensor zero_point, str policy, float factor)"
    " -> (Tensor, Tensor, Tensor)"
)


def _forward_op(tensor: Tensor, scale: Tensor, zero_point: Tensor, text: str) -> Tensor:
    if (policy := _decoded(text)).format is not NumberFormat.INTEGER or policy.pairs is not None:
        return _unfused(tensor, scale, zero_point, policy)
    return run_kernel(forward_kernel, [tensor], [scale, zero_point], policy)[0]


def _backward_op(
    tensor: Tensor, gradient: Tensor, scale: Tensor, zero_point: Tensor, text: str, factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = run_kernel(backward_kernel, [tensor, gradient], [scale, zero_point], _decoded(text))
    return gradients[0], gradients[1] * factor, gradients[2]


_OPS.impl("fake_quantize", _forward_op, "CompositeExplicitAutograd")
_OPS.impl("fake_quantize_backward", _backward_op, "CompositeExplicitAutograd")


def _forward(tensor: Tensor, scale: Tensor, zero_point: Tensor, policy: Policy) -> Tensor:
    return torch.ops.quantmill.fake_quantize(tensor, scale, zero_point, _encoded(policy))


class _FakeQuantize(torch.autograd.Function):
    """Saves only its inputs, and recomputes the rest in backward."""

    @staticmethod
    def forward(
        context: Any, tensor: Tensor, scale: Tensor, zero_point: Tensor, policy: Policy, factor: float
    ) -> Tensor:
        context.save_for_backward(tensor, scale, zero_point)
        context.policy, context.factor, context.recompute = policy, factor, _forward
        return _forward(tensor, scale, zero_point, policy)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensor, *encoding = context.saved_tensors
        backward = torch.ops.quantmill.fake_quantize_backward
        return *backward(tensor, *gradients, *encoding, _encoded(context.policy), context.factor), None, None


def pact_fake_quantize(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    """Clip and fake-quantize. Each bound gets the gradient of what it clips, and the tensor gets the rest."""
    if torch.is_grad_enabled():
        return _PactFakeQuantize.apply(tensor, low, high, policy)
    return _pact_unfused(tensor, low, high, policy)


def _pact_unfused(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    clipped = _upcast(tensor).clamp(low, high)
    return fake_quantize(clipped, *scale_from_range(low, high, policy), policy).to(tensor.dtype)


def _pact_forward_kernel(tensor: Tensor, low: Tensor, high: Tensor, *encoding: Any) -> tuple[Tensor]:
    return (forward_kernel(_upcast(tensor).clamp(low, high), *encoding)[0].to(tensor.dtype),)


def _pact_backward_kernel(
    tensor: Tensor, gradient: Tensor, low: Tensor, high: Tensor, *limits: Any
) -> tuple[Tensor, ...]:
    above, below, gradient = _upcast(tensor) >= high, _upcast(tensor) < low, _upcast(gradient)
    to_tensor = torch.where(above | below, 0, gradient).to(tensor.dtype)
    return to_tensor, torch.where(below, gradient, 0).sum(), torch.where(above, gradient, 0).sum()


def _pact_forward_op(tensor: Tensor, low: Tensor, high: Tensor, text: str) -> Tensor:
    if (policy := _decoded(text)).format is not NumberFormat.INTEGER:
        return _pact_unfused(tensor, low, high, policy)
    return run_kernel(_pact_forward_kernel, [tensor], [low, high, *scale_from_range(low, high, policy)], policy)[0]


def _pact_backward_op(tensor: Tensor, gradient: Tensor, low: Tensor, high: Tensor, text: str) -> tuple[Tensor, ...]:
    return tuple(run_kernel(_pact_backward_kernel, [tensor, gradient], [low, high], _decoded(text)))


_OPS.define("pact(Tensor x, Tensor low, Tensor high, str policy) -> Tensor")
_OPS.define("pact_backward(Tensor x, Tensor gradient, Tensor low, Tensor high, str policy) -> (Tensor, Tensor, Tensor)")
_OPS.impl("pact", _pact_forward_op, "CompositeExplicitAutograd")
_OPS.impl("pact_backward", _pact_backward_op, "CompositeExplicitAutograd")


def _pact_forward(tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
    return torch.ops.quantmill.pact(tensor, low, high, _encoded(policy))


class _PactFakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, low: Tensor, high: Tensor, policy: Policy) -> Tensor:
        context.save_for_backward(tensor, low, high)
        context.policy, context.recompute = policy, _pact_forward
        return _pact_forward(tensor, low, high, policy)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensor, *bounds = context.saved_tensors
        return *torch.ops.quantmill.pact_backward(tensor, *gradients, *bounds, _encoded(context.policy)), None


def recomputing_in_backward() -> AbstractContextManager:
    """Recompute fake-quant outputs in backward instead of saving them. Their autograd nodes hold the inputs anyway."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    return tensor.grad_fn if hasattr(tensor.grad_fn, "recompute") else tensor.detach()


def _unpack(kept: Any) -> Tensor:
    return kept if isinstance(kept, Tensor) else kept.recompute(*kept.saved_tensors, kept.policy)
