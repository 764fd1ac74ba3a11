"""Cross-layer equalization (Nagel et al. 2019): evens out neighbouring layers' weight ranges. It needs no data."""

import torch

from quantmill.quantization import Plan
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.layers import Layer
from quantmill.stages.refine.regions import Region, find_regions
from quantmill.stages.refine.rescaler import rescale

_SWEEPS = 8


@REFINEMENTS.register("equalization", "cross_layer_equalization", order=40)
def cross_layer_equalization(plan: Plan, context: RefineContext) -> Plan | None:
    if context.is_auto and context.settings.target.weights.per_channel:
        return None  # Per-channel scales leave nothing to equalize.
    factors = equalizing_factors(plan)
    return context.recalibrate(plan, *rescale(plan.model, factors)) if factors else None


def equalizing_factors(plan: Plan) -> dict[Region, torch.Tensor]:
    regions = [region for region in find_regions(plan) if region.sources and region.sinks and not region.new_ops]
    layers = {layer for region in regions for layer in region.sources + region.sinks}
    peaks = {layer: peak_weights(plan, layer) for layer in layers}
    factors = {region: torch.ones(region.channels) for region in regions}
    # A layer between two regions changes with both, so a chain settles over several sweeps.
    for region in regions * _SWEEPS:
        produced = torch.stack([peaks[layer].amax(2).flatten() for layer in region.sources]).amax(0)
        consumed = torch.stack([peaks[layer].amax(1).flatten() for layer in region.sinks]).amax(0)
        change = torch.where((produced > 0) & (consumed > 0), (produced / consumed).sqrt(), 1)
        factors[region] *= change
        for layer in region.sources:
            peaks[layer] /= change.reshape(layer.groups, -1, 1)
        for layer in region.sinks:
            peaks[layer] *= change.reshape(layer.groups, 1, -1)
    return factors


def peak_weights(plan: Plan, layer: Layer) -> torch.Tensor:
    """Return the largest tap by group, output channel and input channel."""
    return layer.blocks(plan.variable(layer.weight).value).abs().amax(3)
