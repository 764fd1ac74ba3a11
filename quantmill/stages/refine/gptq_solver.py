"""GPTQ's error compensation, in the LDLQ form that needs no inverse Hessian (Chee et al. 2023)."""

from collections.abc import Callable, Sequence

import torch

from quantmill.numerics import Policy, quantize

MIN_DAMPING = 0.01
DAMPING_FOR_FEW_ROWS = 0.1  # Times inputs / rows: a Hessian from few rows is noisy.
_COLUMNS_AT_ONCE = 32


def on_grid(weights: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, policy: Policy) -> torch.Tensor:
    """Fake-quantize with a scale and zero point that broadcast. `policy` must be elementwise."""
    return quantize(weights / scale, scale.new_ones(()), zero_point, policy).sub_(zero_point).mul_(scale)


def compensated(
    weights: torch.Tensor,
    hessians: torch.Tensor,
    damping: float,
    fake_quantize: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    bounds: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Move each weight so that, when quantized, it compensates for the errors of those before it.

    `weights` is problems x inputs x outputs, and `hessians` holds each problem's sum of outer products of its
    inputs. `fake_quantize` takes one input's weights, problems x outputs, given which input that is in each problem.
    `bounds`, if given, are the least and greatest value of each weight. The result is not yet quantized.
    """
    # Activation order: the strongest inputs go first, while most others are still free to compensate.
    order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)[:, :, None]
    problems = torch.arange(len(order), device=order.device)[:, None, None]
    feedback = _feedback(hessians[problems, order, order.mT], damping)
    original = weights[problems[:, 0], order[:, :, 0]]
    moved, errors = original.clone(), torch.empty_like(original)
    for start in range(0, original.shape[1], _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, original.shape[1])
        moved[:, start:end] += feedback[:, start:end, :start] @ errors[:, :start]
        for index in range(start, end):
            column = moved[:, index]
            column += (feedback[:, index, None, start:index] @ errors[:, start:index])[:, 0]
            if bounds:
                column.clamp_(*(side[problems[:, 0, 0], order[:, index, 0]] for side in bounds))
            torch.sub(original[:, index], fake_quantize(column, order[:, index, 0]), out=errors[:, index])
    return errors.index_put_((problems[:, 0], order[:, :, 0]), moved)


def _feedback(hessians: torch.Tensor, damping: float) -> torch.Tensor:
    """Return the unit lower triangle L of H = L' D L. Row k weighs the errors before input k."""
    sizes = hessians.diagonal(dim1=1, dim2=2)
    # An input that was silent in these samples may not be so in others.
    sizes = (sizes + damping * sizes.median(dim=1, keepdim=True).values + 1e-6 * sizes.mean(1, keepdim=True)).sqrt()
    sizes = torch.where(sizes > 0, sizes, 1)
    correlations = hessians / sizes[:, :, None] / sizes[:, None, :]
    correlations.diagonal(dim1=1, dim2=2).fill_(1 + damping)
    factor = torch.linalg.cholesky(correlations.flip(1, 2)).flip(1, 2) * sizes[:, :, None]
    return (factor / factor.diagonal(dim1=1, dim2=2)[:, None, :]).mT.contiguous()
