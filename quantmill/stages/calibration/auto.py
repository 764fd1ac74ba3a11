"""`calibration=auto`: each tensor gets the observer with the least output error on the validation samples."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from quantmill.data import Samples, first
from quantmill.executor import TorchExecutor
from quantmill.numerics import scale_from_range
from quantmill.quantization import Plan, TensorQuantizationConfig
from quantmill.stages.calibration.histogram import Histogram, Range
from quantmill.stages.calibration.mse import squared_errors
from quantmill.stages.calibration.statistics import quantized_activations
from quantmill.stages.sensitivity import sensitivities

Config = TensorQuantizationConfig

_SAMPLES = 24
_SAMPLES_TO_TRUST = 16
# Rounding errors cancel, but clipping pushes every value the same way, which a sum of squares understates.
_CLIPPING_WEIGHT = 3
# A dynamic scale costs a pass over the tensor, and makes a result depend on the rest of its batch.
_MIN_GAIN_FOR_DYNAMIC = 1.5
_MIN_SHARE_FOR_DYNAMIC = 0.005


@dataclass
class _HeldOut:
    """One group's values, each weighted by its sensitivity."""

    histogram: Histogram = field(default_factory=Histogram)
    dynamic_error: float = 0.0


def choose_ranges(
    plan: Plan,
    candidates: Mapping[Config, list[Range]],
    seen: Mapping[Config, Histogram],
    select: Samples,
    device: torch.device | str,
) -> dict[Config, Range | None]:
    """Return the best of each root's candidates, or None where dynamic quantization is clearly better."""
    held_out = _measure(plan, candidates, select, device)
    prior = max(0.0, 1 - len(select) / _SAMPLES_TO_TRUST)
    errors = {
        root: _errors(_blended(held_out[root].histogram, seen[root], prior), ranges, root)
        for root, ranges in candidates.items()
    }
    static = {root: float(values.min()) for root, values in errors.items()}
    able = {root for root, ports in plan.groups().items() if all(port.config.may_be_dynamic for port in ports)}
    dynamic = {root: held_out[root].dynamic_error if root in able else torch.inf for root in candidates}
    total = sum(min(static[root], dynamic[root]) for root in candidates)

    def needs_dynamic(root: Config) -> bool:
        gain = static[root] - dynamic[root]
        return static[root] > _MIN_GAIN_FOR_DYNAMIC * dynamic[root] and gain > _MIN_SHARE_FOR_DYNAMIC * total

    return {root: None if needs_dynamic(root) else candidates[root][errors[root].argmin()] for root in candidates}


def _measure(
    plan: Plan, candidates: Mapping[Config, list[Range]], select: Samples, device: torch.device | str
) -> dict[Config, _HeldOut]:
    roots, groups = defaultdict(list), plan.groups()
    for root in candidates:
        for name in quantized_activations(groups[root]):
            roots[name].append(root)
    held_out: dict[Config, _HeldOut] = defaultdict(_HeldOut)
    for name, tensor, sensitivity, batch in sensitivities(TorchExecutor(plan, device), roots, first(select, _SAMPLES)):
        histogram = Histogram.of(batch.unmasked(tensor), batch.unmasked(sensitivity))
        whole = Histogram.of_extremes(tensor) if batch.visible is not None else histogram
        for root in roots[name]:
            held_out[root].histogram += histogram
            if root.may_be_dynamic:
                held_out[root].dynamic_error += float(_errors(histogram, [(whole.low, whole.high)], root))
    return held_out


def _blended(held_out: Histogram, seen: Histogram, prior: float) -> Histogram:
    """Very few held-out samples miss the tails, so calibration's values join them, each with the mean sensitivity."""
    if not prior:
        return held_out
    sensitivity = float(held_out.counts.sum()) / float(seen.counts.sum())
    trusted = dataclasses.replace(held_out, counts=held_out.counts * (1 - prior))
    return trusted + dataclasses.replace(seen, counts=seen.counts * (prior * sensitivity))


def _errors(histogram: Histogram, ranges: list[Range], root: Config) -> torch.Tensor:
    left, right, weights = histogram.intervals()
    lows, highs = torch.tensor(ranges).T
    scales, zero_points = scale_from_range(lows, highs, root.policy)
    step, zero, middle = scales.numpy()[:, None], zero_points.numpy()[:, None], (left.numpy() + right.numpy()) / 2
    excess = middle - middle.clip((root.policy.qmin - zero) * step, (root.policy.qmax - zero) * step)
    clipping = torch.from_numpy((excess**2 * weights.numpy()).sum(1))
    return squared_errors(left, right, weights, scales, zero_points, root.policy) + (_CLIPPING_WEIGHT - 1) * clipping
