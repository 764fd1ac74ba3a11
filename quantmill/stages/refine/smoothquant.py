"""SmoothQuant (Xiao et al. 2023): migrates the outlier channels of activations into the weights.

Each region's migration strength minimizes a model of the outputs' error: quantization noise in its activations and in
its consumers' weights, and the clipping to expect on new samples, each weighted by its sensitivity.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from quantmill.executor import TorchExecutor
from quantmill.graph.nodes import name_of
from quantmill.numerics import Policy
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.calibration import collect_statistics, needs_only_extremes
from quantmill.stages.refine.channels import Channels, measure_channels
from quantmill.stages.refine.context import CannotPay, RefineContext
from quantmill.stages.refine.cross_layer_equalization import peak_weights
from quantmill.stages.refine.layers import Layer
from quantmill.stages.refine.regions import Region, find_regions
from quantmill.stages.refine.rescaler import rescale

_STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0)
_FLOORS = (0.1, 0.6)  # Channels below this quantile are treated as at it: a quiet one may not stay quiet.
_CLIPPED_TOGETHER = 4  # A value that is clipped has neighbours that are too.
_MIN_GAIN = 1.05
_WEIGHT_NOISE_AFTER_GPTQ = 0.25  # The share of the weights' quantization error that GPTQ is expected to leave.
_MIN_TOTAL_GAIN = 0.05  # Of the error. Less is not worth calibrating again.
_PEAKS_AT_ONCE = 1 << 20
# New ops cost time, so the least useful are left out until they would have saved this share of the error.
_ERROR_TRADED_FOR_SPEED = 0.1


class _Activation(NamedTuple):
    channels: Channels
    policy: Policy


@dataclass
class _Proposal:
    region: Region
    factors: torch.Tensor
    error: float
    gain: float


@REFINEMENTS.register("smoothing", "smoothquant", order=50, burdens_weights=True)
def smoothquant(plan: Plan, context: RefineContext) -> Plan | None:
    weight_noise = _WEIGHT_NOISE_AFTER_GPTQ if context.is_auto else 1.0
    policies = {
        port.value: port.config.policy
        for port in plan.ports()
        if port.config.state.rounds and not port.value.is_initializer()
    }
    regions = [region for region in find_regions(plan) if not policies.keys().isdisjoint(region.values)]
    ranged = {name_of(value): axis for region in regions for value, axis in region.values.items() if value in policies}
    widths = {name_of(value): region.channels for region in regions for value in region.values}
    missing = [name for name, axis in ranged.items() if context.peaks(name, axis, widths[name]) is None]
    samples, only_extremes = context.data.calibration, needs_only_extremes(context.settings.calibration)
    context.statistics |= collect_statistics(plan.model, missing, samples, context.device, only_extremes, ranged)
    peaks = {name: context.statistics.peaks[name] for name in ranged.keys() & context.statistics.peaks.keys()}
    sinks = [layer for region in regions for layer in region.sinks]
    ends = {name_of(value): layer.channel_axis for layer in sinks for value in (layer.input, layer.node.outputs[0])}
    seen = measure_channels(TorchExecutor(plan, context.device), ranged | ends, peaks, samples)
    proposals = []
    for region in track(regions, "SmoothQuant", len(regions)):
        reached = (value for value in region.values if value in policies and value.name in seen)
        found = (_Activation(seen[name_of(value)], policies[value]) for value in reached)
        activations = [item for item in found if item.channels.highs.any() or item.channels.lows.any()]
        if activations:
            proposals.append(_ErrorModel(plan, region, activations, seen, weight_noise).best())
    chosen = _worthwhile(proposals, seen)
    gain = sum(proposal.gain for proposal in chosen)
    if context.is_auto and chosen and gain < _MIN_TOTAL_GAIN * sum(proposal.error for proposal in proposals):
        raise CannotPay
    factors = {proposal.region: proposal.factors for proposal in chosen}
    return context.recalibrate(plan, *rescale(plan.model, factors)) if factors else None


class _ErrorModel:
    def __init__(
        self,
        plan: Plan,
        region: Region,
        activations: list[_Activation],
        seen: Mapping[str, Channels],
        weight_noise: float,
    ) -> None:
        self._region, self._activations, self._seen, self._weight_noise = region, activations, seen, weight_noise
        reached = [layer for layer in region.sinks if {layer.input.name, layer.node.outputs[0].name} <= seen.keys()]
        self._peaks = {layer: peak_weights(plan, layer) for layer in reached}

    def best(self) -> _Proposal:
        ones = torch.ones(2, self._region.channels)
        candidates = torch.stack([ones, *self._candidates()])
        errors = self._errors(candidates).nan_to_num(torch.inf)
        index = int(errors.argmin()) if errors[0] > _MIN_GAIN * errors.min() else 0
        return _Proposal(
            self._region, candidates[index, 0].clone(), float(errors[index]), float(errors[0] - errors[index])
        )

    def _candidates(self) -> list[torch.Tensor]:
        """Each has two rows: the factors, and what each would have been without the batch that set its range."""
        sizes = [torch.maximum(item.channels.highs, item.channels.lows) for item in self._activations]
        size = torch.stack([size / size.max() for size in sizes]).amax(0)
        reads = [peaks.amax(1).flatten() for layer, peaks in self._peaks.items() if peaks.shape[2] > 1]
        read = torch.stack([read / read.max() for read in reads]).amax(0) if reads else torch.ones(size.shape[1])
        read = read.clamp(min=max(float(read.quantile(_FLOORS[0])), 1e-3))
        candidates = []
        for floor in _FLOORS:
            floored = size.clamp(min=float(size[0][size[0] > 0].quantile(floor)))
            candidates += [floored**strength / read ** (1 - strength) for strength in _STRENGTHS]
            candidates += [floored**strength for strength in _STRENGTHS[:-1:2]]
        return [factors / factors[0].median() for factors in candidates]

    def _errors(self, candidates: torch.Tensor) -> torch.Tensor:
        activations = sum(_activation_errors(*item, candidates) for item in self._activations)
        weights = sum(self._weight_errors(layer, candidates[:, 0]) for layer in self._peaks)
        return torch.as_tensor(activations + self._weight_noise * weights)

    def _weight_errors(self, layer: Layer, factors: torch.Tensor) -> torch.Tensor:
        peaks, policy = self._peaks[layer], layer.config.policy
        grouped = factors.reshape(len(factors), layer.groups, 1, -1)
        some = grouped.split(max(1, _PEAKS_AT_ONCE // peaks.numel()))
        steps = torch.cat([(peaks * part).amax(3) for part in some]) / policy.qmax
        steps = steps.amax((1, 2), keepdim=True) if policy.axis is None else steps
        power = (self._seen[name_of(layer.input)].power.reshape(grouped.shape[1:]) / grouped**2).sum(3)
        sensitivity = self._seen[name_of(layer.node.outputs[0])].sensitivity.reshape(layer.groups, -1)
        return layer.row_length / peaks.shape[2] * (sensitivity * steps**2 * power).sum((1, 2)) / 12


def _activation_errors(channels: Channels, policy: Policy, candidates: torch.Tensor) -> torch.Tensor:
    factors, unseen = candidates.unbind(1)
    high, low = ((side[0] / factors).amax(1, keepdim=True) for side in (channels.highs, channels.lows))
    if policy.symmetric and policy.signed:
        high = low = torch.maximum(high, low)
    step = (high + low)[:, 0] / (policy.qmax - policy.qmin)
    noise = step**2 / 12 * (channels.nonzero_sensitivity * factors**2).sum(1)
    excess = (channels.highs[0] - high * unseen).relu() ** 2 + (channels.lows[0] - low * unseen).relu() ** 2
    return noise + _CLIPPED_TOGETHER * (excess * channels.sensitivity).sum(1) / channels.elements


def _worthwhile(proposals: list[_Proposal], seen: Mapping[str, Channels]) -> list[_Proposal]:
    def gain_for_the_time(proposal: _Proposal) -> float:
        moved = sum(seen[name_of(value)].elements for value in proposal.region.new_ops if value.name in seen)
        return proposal.gain / max(moved * proposal.region.channels, 1)

    budget = _ERROR_TRADED_FOR_SPEED * sum(proposal.error for proposal in proposals)
    kept = []
    for proposal in sorted((proposal for proposal in proposals if proposal.gain > 0), key=gain_for_the_time):
        if proposal.region.new_ops and proposal.gain <= budget:
            budget -= proposal.gain
        else:
            kept.append(proposal)
    return kept
