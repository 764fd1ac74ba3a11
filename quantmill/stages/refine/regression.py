"""Least squares for one layer: the quantized weights, scales and bias that best reproduce a target output."""

import dataclasses

import torch

from quantmill.graph.nodes import name_of
from quantmill.numerics import valid_scale
from quantmill.quantization import Plan
from quantmill.stages.refine.bias_correction import bias_of
from quantmill.stages.refine.fisher import Fisher
from quantmill.stages.refine.gptq_solver import DAMPING_FOR_FEW_ROWS, MIN_DAMPING, Factored, Grid, compensated
from quantmill.stages.refine.layers import Layer

_RIDGE_FOR_FEW_ROWS = 1.0
_MIN_RIDGE = 0.01
# Weights that compensate for each other spread further than those that the scale was calibrated on.
_SCALE_RATIOS = 1.0, 0.85, 1.15, 1.3


class Moments:
    """Sums over rows of a layer's inputs, and of the residuals: the target less what its stored weights give."""

    def __init__(self) -> None:
        self.rows = 0

    def add(self, inputs: torch.Tensor, residuals: torch.Tensor) -> None:
        """Both are groups x rows x channels."""
        if not self.rows:
            groups, _, width = inputs.shape
            # Sums are taken about a rough mean, as a large one would cost float32 its digits.
            self.origin = inputs.mean(1, keepdim=True)
            self.inputs, self.residuals = torch.zeros_like(self.origin), torch.zeros_like(residuals[:, :1])
            self.squares = inputs.new_zeros(groups, width, width)
            self.products = inputs.new_zeros(groups, width, residuals.shape[-1])
        inputs = inputs - self.origin
        self.rows += inputs.shape[1]
        self.inputs += inputs.sum(1, keepdim=True)
        self.residuals += residuals.sum(1, keepdim=True)
        self.squares.baddbmm_(inputs.mT, inputs)
        self.products.baddbmm_(inputs.mT, residuals)

    def means(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.origin + self.inputs / self.rows, self.residuals / self.rows

    def sums(self, centred: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the inputs' products with themselves and with the residuals, about their means or about zero."""
        squares = torch.baddbmm(self.squares, self.inputs.mT, self.inputs, alpha=-1 / self.rows)
        products = torch.baddbmm(self.products, self.inputs.mT, self.residuals, alpha=-1 / self.rows)
        if not centred:
            inputs, residuals = self.means()
            squares.baddbmm_(inputs.mT, inputs, alpha=self.rows)
            products.baddbmm_(inputs.mT, residuals, alpha=self.rows)
        return squares, products


def fit_layer(plan: Plan, layer: Layer, moments: Moments, fisher: Fisher | None = None) -> None:
    """Tune the layer in `plan`, unless its samples show nothing that can be solved."""
    if moments.rows < 2:
        return
    bias, weight = bias_of(layer), plan.variable(layer.weight).stored_value
    assert weight is not None
    squares, products = moments.sums(centred=bias is not None)  # A bias takes care of the means.
    stored = layer.blocks(weight.to(squares.device)).flatten(2).mT
    scarcity = layer.row_length / moments.rows  # Fewer rows need more regularization.
    try:
        wanted = stored + _ridge(squares, products, _MIN_RIDGE + _RIDGE_FOR_FEW_ROWS * scarcity)
        if fisher is not None:
            squares = fisher.mixed_into(squares, 0.0 if bias is None else moments.means()[0])
        moved, scale = _best_quantization(layer, wanted, squares, MIN_DAMPING + DAMPING_FOR_FEW_ROWS * scarcity)
    except torch.linalg.LinAlgError:
        return
    if not moved.isfinite().all():
        return
    layer.config.activate(scale.cpu(), layer.config.zero_point)
    tuned = plan.tuned[name_of(layer.weight)] = layer.from_blocks(moved.mT, weight).contiguous().cpu()
    if bias is not None and (start := plan.variable(bias).stored_value) is not None:
        inputs, residuals = moments.means()
        change = layer.blocks(layer.config.fake_quantize(tuned).to(stored.device)).flatten(2).mT - stored
        plan.tuned[name_of(bias)] = start + (residuals - inputs @ change).reshape(start.shape).cpu()


def _ridge(squares: torch.Tensor, products: torch.Tensor, strength: float) -> torch.Tensor:
    sizes = squares.diagonal(dim1=1, dim2=2)
    penalties = strength * (sizes + sizes.median(dim=1, keepdim=True).values) + 1e-6 * sizes.mean(1, keepdim=True)
    damped = squares + torch.where(penalties > 0, penalties, 1).diag_embed()
    return torch.cholesky_solve(products, torch.linalg.cholesky(damped))


def _best_quantization(
    layer: Layer, wanted: torch.Tensor, squares: torch.Tensor, damping: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run GPTQ at a few scales side by side, and return the moved weights and the scale with the least error."""
    policy, (groups, _, outputs) = layer.config.policy, wanted.shape
    scale, zero_point = (part.to(wanted.device) for part in layer.config.encoding())
    tried = valid_scale(torch.stack([ratio * scale for ratio in _SCALE_RATIOS]), policy)
    scales, zero_points = (
        parts.reshape(len(tried), -1)
        .expand(-1, groups * outputs)
        .unflatten(1, (groups, outputs))
        .movedim(0, 1)
        .flatten(1)
        for parts in (tried, zero_point.expand_as(tried))
    )
    grid = Grid(scales[:, None], zero_points[:, None], policy)
    wanted = wanted.repeat(1, 1, len(tried))
    moved = compensated(wanted, Factored.of(squares, damping), grid, _pair_bounds(layer, wanted, grid.scales))
    deviations = grid.nearest(moved) - wanted
    damped = squares @ deviations + damping * squares.diagonal(dim1=1, dim2=2)[:, :, None] * deviations
    errors = (deviations * damped).sum(1)
    errors = errors.unflatten(1, (len(tried), outputs)).movedim(1, 0).reshape(len(tried), scale.numel(), -1).sum(2)
    best = errors.argmin(0)
    chosen = best.expand(groups * outputs).reshape(groups, 1, 1, outputs)
    moved = moved.unflatten(2, (len(tried), outputs)).take_along_dim(chosen, 2)[:, :, 0]
    return moved, tried.reshape(len(tried), -1).gather(0, best[None]).reshape(scale.shape)


def _pair_bounds(layer: Layer, weights: torch.Tensor, scales: torch.Tensor) -> list[torch.Tensor]:
    """`weights` is groups x (channels x taps) x outputs."""
    if (pairs := layer.config.policy.pairs) is None:
        return []
    steps = (weights / scales).unflatten(1, (layer.inputs // layer.groups, -1))
    return [side.flatten(1, 2) * scales for side in dataclasses.replace(pairs, axes=(2, 1)).bounds(steps)]
