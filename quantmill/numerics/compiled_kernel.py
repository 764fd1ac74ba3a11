"""Runs a fake-quant kernel as one loop from torch.compile where that is faster and possible, and op by op elsewhere."""

import functools
import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantmill.numerics.policy import NumberFormat, Policy, Rounding

# Takes tensors of one shape, then scale-like ones that broadcast against them, then qmin, qmax and the rounding mode.
# Returns a tensor of the first shape, then any sums of the second.
Kernel = Callable[..., tuple[Tensor, ...]]

MIN_FUSED_ELEMENTS = 1 << 17  # Smaller tensors stay in the cache, so compiling would not repay its seconds.

# The shapes of the values and of the scales for which each loop is laid out. Fixed examples make the order of its
# sums, and so its last bits, independent of what it meets first.
_EXAMPLES = {"whole": ((1 << 21,), ()), "rows": ((384, 2304), (384, 1)), "columns": ((768, 1536), (1, 1536))}

_log = logging.getLogger("quantmill")


def run_kernel(kernel: Kernel, values: Sequence[Tensor], scales: Sequence[Tensor], policy: Policy) -> Sequence[Tensor]:
    first = values[0]
    is_usual = policy.format is NumberFormat.INTEGER and policy.rounding is Rounding.HALF_EVEN
    layout = _layout(first, scales[0]) if is_usual and first.numel() >= MIN_FUSED_ELEMENTS else None
    loop = layout and _compiled(kernel, layout[0], len(values), len(scales), first.dtype, first.device)
    if not layout or not loop:
        return kernel(*values, *scales, policy.qmin, policy.qmax, policy.rounding)
    _, shape, scale_shape = layout
    flat = [laid_out_as(first, value).as_strided(shape, (*shape[1:], 1)).detach() for value in values]
    flat += [scale.reshape(scale_shape).detach() for scale in scales]
    result, *sums = _call(loop, flat, policy)
    return result.as_strided(first.shape, first.stride()), *(part.reshape(scales[0].shape) for part in sums)


def _layout(tensor: Tensor, scale: Tensor) -> tuple[str, tuple[int, ...], tuple[int, ...]] | None:
    """Return how to see the tensor's memory as a vector or a matrix, with the shape that its scales then take."""
    order = memory_order(tensor)
    if tensor.is_meta or not tensor.permute(order).is_contiguous():
        return None
    count, size = scale.numel(), tensor.numel()
    if count == 1:
        return "whole", (size,), ()
    varying = [tensor.ndim - scale.ndim + axis for axis, length in enumerate(scale.shape) if length > 1]
    if len(varying) > 1 or count == size:
        return None
    before = math.prod(tensor.shape[axis] for axis in order[: order.index(varying[0])])
    if before == 1:
        return "rows", (count, size // count), (count, 1)
    return ("columns", (before, count), (1, count)) if before * count == size else None


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def laid_out_as(like: Tensor, value: Tensor) -> Tensor:
    """A fused kernel walks memory in order, whatever the strides."""
    return value if value.stride() == like.stride() else torch.empty_like(like).copy_(value)


@functools.cache
def _compiled(
    kernel: Kernel, layout: str, values: int, scales: int, dtype: torch.dtype, device: torch.device
) -> Kernel | None:
    shape, scale_shape = _EXAMPLES[layout]
    example = [torch.ones(shape, dtype=dtype, device=device) for _ in range(values)]
    example += [torch.ones(scale_shape, device=device) for _ in range(scales)]
    try:
        # These two are torch's private APIs. If they change, the kernel runs unfused.
        # Triton's default division is approximate, which would move values that lie near a tie.
        exact = {name: True for name in torch._inductor.list_options() if name.endswith("division_rounding")}
        loop = torch.compile(kernel, dynamic=True, fullgraph=True, options=dict(exact))
        with torch._dynamo.config.patch(recompile_limit=64):
            _call(loop, example, Policy())
    except Exception as error:  # Mostly a missing compiler. Torch's errors here share no narrower base.
        _log.debug("Fake quantization is not fused: %s", error)
        return None
    return loop


@torch.no_grad()
def _call(loop: Kernel, tensors: Sequence[Tensor], policy: Policy) -> tuple[Tensor, ...]:
    # While a step is lowered, autograd's dispatch keys are off. A loop that met both states would compile again.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return loop(*tensors, *_limits(policy.qmin, policy.qmax, tensors[0].device), Rounding.HALF_EVEN)


@functools.cache
def _limits(qmin: int, qmax: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """As tensors, so that one loop serves every bit width."""
    return torch.full((), float(qmin), device=device), torch.full((), float(qmax), device=device)
