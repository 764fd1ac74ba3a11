"""GPTQ's error compensation, in the LDLQ form that needs no inverse Hessian (Chee et al. 2023)."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from quantmill.numerics import NumberFormat, Policy, quantize

MIN_DAMPING = 0.01
DAMPING_FOR_FEW_ROWS = 0.1  # Times inputs / rows: a Hessian from few rows is noisy.
_COLUMNS_AT_ONCE = 32


class Grid(NamedTuple):
    """Scales and zero points are problems x inputs x outputs. Without blocks, one input stands for all."""

    scales: torch.Tensor
    zero_points: torch.Tensor
    policy: Policy

    def nearest(self, weights: torch.Tensor) -> torch.Tensor:
        quantized = quantize(weights / self.scales, weights.new_ones(()), self.zero_points, self.policy.elementwise())
        return quantized.sub_(self.zero_points).mul_(self.scales)


class Factored(NamedTuple):
    """What GPTQ needs of Hessians, which are problems x inputs x inputs."""

    order: torch.Tensor
    feedback: torch.Tensor

    @classmethod
    def of(cls, hessians: torch.Tensor, damping: float) -> Self:
        # Activation order: the strongest inputs go first, while most others are still free to compensate.
        order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
        backwards = order.flip(1)
        rows = hessians[torch.arange(len(order), device=order.device)[:, None], backwards]
        return cls(order, _feedback(rows.gather(2, backwards[:, None].expand_as(rows)), damping))


def compensated(
    weights: torch.Tensor, factored: Factored, grid: Grid, bounds: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """Move each weight so that, when quantized, it compensates for the errors of those before it.

    `weights` is problems x inputs x outputs. `bounds`, if given, are the least and greatest value of each weight.
    The result is not yet quantized.
    """
    (order, feedback), policy = factored, grid.policy
    places = torch.arange(len(order), device=order.device)[:, None], order
    original = weights[places]
    moved, errors = original.clone(), torch.empty_like(original)

    def columns(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return [tensor] * order.shape[1] if tensor.shape[1] == 1 else tensor[places].split(1, 1)

    # The loop runs once for each input, so all that it needs is sliced beforehand.
    steps = (grid.zero_points.round().neg_().add_(end) for end in (policy.qmin, policy.qmax))
    scales, least, most, *limits = map(columns, (grid.scales, *steps, *bounds))
    originals, moving, erring = (tensor.split(1, 1) for tensor in (original, moved, errors))
    for start in range(0, order.shape[1], _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, order.shape[1])
        moved[:, start:end] += feedback[:, start:end, :start] @ errors[:, :start]
        for index, shares in enumerate(feedback[:, start:end, start:end].split(1, 1), start):
            column = moving[index].add_(shares[:, :, : index - start] @ errors[:, start:index])
            if limits:
                column.clamp_min_(limits[0][index]).clamp_max_(limits[1][index])
            if policy.format is NumberFormat.INTEGER:
                rounded = policy.rounding.apply(column / scales[index]).clamp_min_(least[index]).clamp_max_(most[index])
            else:
                one = column.new_ones(())
                rounded = quantize(column / scales[index], one, 0 * one, policy.elementwise())
            torch.addcmul(originals[index], rounded, scales[index], value=-1, out=erring[index])
    return errors.index_put_(places, moved)


def _feedback(hessians: torch.Tensor, damping: float) -> torch.Tensor:
    """Return the unit lower triangle L of H = L' D L. Row k weighs the errors before input k.

    `hessians` come with the last input first, and are overwritten.
    """
    sizes = hessians.diagonal(dim1=1, dim2=2)
    # An input that was silent in these samples may not be so in others.
    sizes = (sizes + damping * sizes.median(dim=1, keepdim=True).values + 1e-6 * sizes.mean(1, keepdim=True)).sqrt()
    sizes = torch.where(sizes > 0, sizes, 1)
    correlations = hessians.div_(sizes[:, :, None]).div_(sizes[:, None, :])
    correlations.diagonal(dim1=1, dim2=2).fill_(1 + damping)
    factor = torch.linalg.cholesky(correlations).mT.mul_(sizes[:, None, :])
    return factor.div_(factor.diagonal(dim1=1, dim2=2)[:, :, None].clone()).flip(1, 2).contiguous()
