"""GPTQ (Frantar et al. 2023): quantizes each layer's weights for the least output error on its real inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain

import onnx_ir as ir
import torch

from quantmill.data import Samples
from quantmill.executor import TorchExecutor
from quantmill.graph.nodes import name_of
from quantmill.numerics import along
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.calibration.hessians import (
    PART_WIDTH,
    PART_WIDTH_UNDER_8_BITS,
    Hessian,
    HessianCollector,
    Key,
    cut,
    key_of,
    parts,
)
from quantmill.stages.hooks import enough_for, walk_with_hook
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.gptq_solver import DAMPING_FOR_FEW_ROWS, MIN_DAMPING, Factored, Grid, compensated
from quantmill.stages.refine.layers import Layer, layers_of

_ROWS_TO_DRAW_FROM = 12288


@REFINEMENTS.register("gptq", order=60)
def gptq(plan: Plan, context: RefineContext) -> Plan | None:
    return apply_gptq(plan, context.data.calibration, context.device, known=context.statistics.hessians)


@torch.no_grad()
def apply_gptq(
    plan: Plan,
    samples: Samples,
    device: torch.device | str,
    only: Collection[ir.Value] | None = None,
    known: Mapping[Key, Hessian] | None = None,
) -> Plan | None:
    """Return a copy with tuned weights, all or `only` some, or None if no layer fits."""
    plan = plan.copy()
    # A weight that several layers share is tuned for the last.
    layers = {layer.weight: layer for layer in layers_of(plan) if only is None or layer.weight in only}.values()
    sharing = defaultdict(list)
    for layer in layers:
        sharing[key_of(layer)].append(layer)
    coarse = {key_of(layer) for layer in layers if layer.config.policy.bits < 8}
    known = {key: hessian for key, hessian in (known or {}).items() if key not in coarse}
    missing = [group[0] for key, group in sharing.items() if key not in known]
    width = PART_WIDTH_UNDER_8_BITS if coarse else PART_WIDTH
    for hessians in chain([known], _collected(plan, missing, width, samples, device)):
        keys = [key for key in sharing if key in hessians]
        for key in track(keys, "GPTQ", len(keys)):
            _tune(plan, sharing[key], hessians[key], device)
    return plan if layers else None


def _collected(
    plan: Plan, layers: list[Layer], max_width: int, samples: Samples, device: torch.device | str
) -> Iterator[Mapping[Key, Hessian]]:
    """Yield the Hessians of one block at a time."""
    executor, axes = TorchExecutor(plan, device), {name_of(layer.input): layer.channel_axis for layer in layers}
    samples = enough_for(executor, axes, samples, _ROWS_TO_DRAW_FROM)
    collector = HessianCollector(layers, len(samples), max_width)
    blocks = walk_with_hook(executor, axes.keys(), samples, "Collecting Hessians", collector.add, collector.bytes)
    return map(collector.take, blocks)


def _tune(plan: Plan, layers: list[Layer], hessian: Hessian, device: torch.device | str) -> None:
    sums = hessian.of(layers[0], device)
    if sums.isfinite().all():
        factored = Factored.of(sums, MIN_DAMPING + DAMPING_FOR_FEW_ROWS * sums.shape[-1] / hessian.rows)
        plan.tuned |= {name_of(layer.weight): _tuned(plan, layer, factored, hessian.max_width) for layer in layers}


def _tuned(plan: Plan, layer: Layer, factored: Factored, max_width: int) -> torch.Tensor:
    weight, policy = plan.variable(layer.weight).value.to(factored.order.device), layer.config.policy
    matrices = layer.blocks(weight).flatten(2)
    groups, outputs, inputs = matrices.shape
    scales, zero_points = (_by_input(layer, part, weight, max_width) for part in layer.config.encoding())
    bounds = [cut(layer.blocks(side).flatten(2), max_width) for side in _pair_bounds(layer, weight)]
    moved = compensated(cut(matrices, max_width), factored, Grid(scales, zero_points, policy), bounds)
    tuned = layer.from_blocks(moved.reshape(groups, -1, outputs)[:, :inputs].mT, weight).contiguous().cpu()
    # Training gains from what rounding cuts off only where the steps are coarse.
    is_rounded = plan.model.is_large or (policy.bits == 8 and not plan.model.is_small)
    if is_rounded and policy.symmetric and policy.qmax < 128:
        return layer.config.fake_quantize(tuned).bfloat16()  # Half the size, with the same quantized values.
    return tuned


def _pair_bounds(layer: Layer, weight: torch.Tensor) -> list[torch.Tensor]:
    """Clipping inside GPTQ is compensated like any other error. The quantizer's own, afterwards, would not be."""
    policy = layer.config.policy
    if policy.pairs is None:
        return []
    scale = along(layer.config.encoding()[0], weight, policy)
    return [side.mul_(scale) for side in policy.pairs.bounds(weight / scale)]


def _by_input(layer: Layer, values: torch.Tensor, weight: torch.Tensor, max_width: int) -> torch.Tensor:
    """Lay scales or zero points out as `cut` does the weight. Without blocks, one input stands for all."""
    matrices = layer.blocks(along(values, weight, layer.config.policy).expand(weight.shape))
    if layer.config.policy.block_size is not None:
        return cut(matrices.flatten(2), max_width, fill=1)
    return matrices[:, None, :, 0, 0].repeat_interleave(parts(layer.row_length, max_width)[0], 0)
