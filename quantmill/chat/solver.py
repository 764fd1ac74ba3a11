"""GPTQ (Frantar et al. 2023) for asymmetric blocks, which chooses each block's scale as its turn comes.

Weights are inputs x outputs. The kernel needs a block's inputs to be neighbours, so activation order applies among
the blocks and within each.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from quantmill.chat.packed import BlockFormat, Packed
from quantmill.ops.onednn import product

_WEIGHTS_AT_ONCE = 1 << 22
_FLOAT16_RANGE = 2.0**-24, 65504.0
# By bit width: the widest and the narrowest range to try, as shares of the block's own, and how many.
_RANGES = {2: (1.0, 0.45, 16), 4: (1.05, 0.75, 16), 8: (1.0, 1.0, 1)}
_SCALING_EXPONENT = 0.25
_MAX_SCALING = 16.0


class Feedback(NamedTuple):
    """H = L' D L, with the inputs in the order in which they are quantized."""

    order: Tensor
    shares: Tensor  # L. Row k weighs the errors before input k.
    pivots: Tensor  # D: what the square of an input's rounding error costs, once the later ones have compensated.

    @classmethod
    def of(cls, hessian: Tensor, block_size: int) -> Self:
        sizes = hessian.diagonal().reshape(-1, block_size)
        starts = torch.arange(0, len(hessian), block_size, device=hessian.device)[:, None]
        within = sizes.argsort(dim=1, descending=True, stable=True) + starts
        backwards = within[sizes.sum(1).argsort(descending=True, stable=True)].flatten().flip(0)
        factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards])
        roots = factor.diagonal().clone()
        return cls(backwards.flip(0), factor.div_(roots).T.flip(0, 1), roots.square().flip(0))


def damped(hessian: Tensor, strength: float) -> Tensor:
    """An input that was silent in these samples may not be so in others."""
    sizes, result = hessian.diagonal(), hessian.clone()
    result.diagonal().add_(strength * (sizes + sizes.median()) + 1e-6 * sizes.mean() + 1e-20)
    return result


def input_scales(hessian: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Return a factor for each input's weights, so that those whose errors cost most get finer steps, as in AWQ.

    For a block's error of sum(pivot / factor^2) x sum(factor^2 x weight^2), the fourth root is the best.
    """
    energies = torch.stack([weight.norm(dim=1).square() for weight in weights]).sum(0)
    feedback = Feedback.of(hessian, 1)
    pivots = torch.empty_like(feedback.pivots).index_put_((feedback.order,), feedback.pivots)
    factors = (pivots / (energies + 1e-3 * energies.mean() + 1e-20)) ** _SCALING_EXPONENT
    return (factors / factors.median()).clamp(1 / _MAX_SCALING, _MAX_SCALING)


def nearest(weight: Tensor, form: BlockFormat) -> Packed:
    """Round to nearest, on each block's whole range."""

    def rounded(part: Tensor) -> Packed:
        blocks = part.contiguous().unflatten(0, (-1, form.block_size))
        scales, zero_points = _grid(blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True), 1.0, form)
        values = (blocks / scales).round_().add_(zero_points).clamp_(0, form.top)
        return Packed.of(values, scales, zero_points, form.bits)

    return Packed.joined(map(rounded, by_outputs(weight)))


def by_outputs(weight: Tensor) -> Sequence[Tensor]:
    """Outputs are independent, so a wide layer needs no more memory than a narrow one."""
    return weight.split(max(_WEIGHTS_AT_ONCE // len(weight), 1024), 1)


def compensated(weight: Tensor, feedback: Feedback, form: BlockFormat) -> Packed:
    size, ordered = form.block_size, weight[feedback.order].contiguous()
    ranges = torch.linspace(*_RANGES[form.bits], device=weight.device)[:, None]
    errors, values = torch.empty_like(ordered), torch.empty_like(ordered)
    scales, zero_points = weight.new_empty(2, len(weight) // size, 1, weight.shape[1])
    for start in range(0, len(weight), size):
        own, place = slice(start, start + size), int(feedback.order[start]) // size
        inherited = product(feedback.shares[own, :start], errors[:start])
        steps, scale, zero_point = _best_block(
            ordered[own], inherited, feedback.shares[own, own], feedback.pivots[own], ranges, form
        )
        errors[own], values[feedback.order[own]] = ordered[own] - steps * scale, steps + zero_point
        scales[place], zero_points[place] = scale, zero_point
    return Packed.of(values.unflatten(0, (-1, size)), scales, zero_points, form.bits)


def _best_block(
    weights: Tensor, inherited: Tensor, shares: Tensor, pivots: Tensor, ranges: Tensor, form: BlockFormat
) -> tuple[Tensor, Tensor, Tensor]:
    """Run GPTQ through one block on several grids side by side, and keep for each output the best one."""
    wanted = weights + inherited
    scales, zero_points = _grid(wanted.amin(0), wanted.amax(0), ranges, form)
    least, most, losses = -zero_points, form.top - zero_points, torch.zeros_like(scales)
    errors = weights.new_empty(len(weights), *scales.shape)
    for index, pivot in enumerate(pivots.tolist()):
        moved = (shares[index, :index] @ errors[:index].flatten(1)).view_as(scales).add_(wanted[index])
        rounded = (moved / scales).round_().clamp_min_(least).clamp_max_(most).mul_(scales)
        torch.sub(weights[index], rounded, out=errors[index])
        losses.addcmul_(moved.sub_(rounded), moved, value=pivot)
    best = losses.argmin(0, keepdim=True)
    scale, error = scales.gather(0, best), errors.gather(1, best.expand(len(weights), 1, -1))[:, 0]
    return ((weights - error) / scale).round_(), scale, zero_points.gather(0, best)


def _grid(low: Tensor, high: Tensor, share: Tensor | float, form: BlockFormat) -> tuple[Tensor, Tensor]:
    """Return scales, as float16 holds them, and zero points for that share of each range."""
    low, high = low.clamp_max(0), high.clamp_min(0)
    scales = ((high - low) * share / form.top).clamp(*_FLOAT16_RANGE).half().float()
    return scales, (form.top / 2 - (high + low) / 2 / scales).round_().clamp_(0, form.top)
