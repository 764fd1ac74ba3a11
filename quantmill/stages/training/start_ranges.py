"""Replaces ranges that are far off before training, which moves a scale by only a fraction of a percent a step."""

import torch

from quantmill.data import Samples, first
from quantmill.numerics import NumberFormat, fake_quantize, scale_from_range
from quantmill.quantization import Plan, QuantableVariable, State, TensorQuantizationConfig
from quantmill.settings import TrainSettings
from quantmill.stages.biases import make_room_for_biases
from quantmill.stages.calibration import collect_statistics
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.calibration.mse import mse, squared_errors
from quantmill.stages.calibration.statistics import quantized_activations
from quantmill.stages.calibration.weights import least_error_encoding

RANGE_SAMPLES = 32
_MAX_ERROR_RATIO = 2  # Over that of the range with the least squared error.

Encoding = tuple[torch.Tensor, torch.Tensor]


@torch.no_grad()
def with_mse_ranges(plan: Plan, fit: Samples, settings: TrainSettings, device: torch.device | str) -> Plan | None:
    """Return a copy in which each such range has the least squared error, or None if there is none."""
    plan, better = plan.copy(), dict[TensorQuantizationConfig, Encoding | None]()
    groups = {root: ports for root, ports in plan.groups().items() if _is_learned(root)}
    names = {root: found for root, ports in groups.items() if (found := quantized_activations(ports))}
    if settings.delegate("activations") != "none":
        observed = sorted({name for found in names.values() for name in found})
        seen = collect_statistics(plan.model, observed, first(fit, RANGE_SAMPLES), device).histograms
        for root, found in names.items():
            better[root] = _for_activation(root, sum((seen.get(name, Histogram()) for name in found), Histogram()))
    for root in groups.keys() - names.keys() if settings.delegate("weights") != "none" else ():
        variable = plan.variable(next(port.value for port in groups[root] if port.config is root))
        if variable.is_parameter and variable.name not in plan.tuned:  # A tuned weight was fitted to its scale.
            better[root] = _for_weight(root, variable)
    for root, encoding in better.items():
        if encoding is not None:
            root.activate(*encoding)
    make_room_for_biases(plan)
    return plan if any(better.values()) else None


def _is_learned(root: TensorQuantizationConfig) -> bool:
    is_static = root.state is State.ACTIVATED and root.scale is not None and root.fixed_range is None
    return is_static and root.policy.format is NumberFormat.INTEGER


def _for_activation(root: TensorQuantizationConfig, histogram: Histogram) -> Encoding | None:
    if root.policy.axis is not None or not max(-histogram.low, histogram.high) > 0:
        return None
    low, high = torch.tensor(mse(histogram, root.policy))
    best = scale_from_range(low, high, root.policy)
    scales, zero_points = (
        torch.stack([ours.cpu(), theirs]) for ours, theirs in zip(root.encoding(), best, strict=True)
    )
    now, least = squared_errors(*histogram.intervals(), scales, zero_points, root.policy)
    return best if now > _MAX_ERROR_RATIO * least else None


def _for_weight(root: TensorQuantizationConfig, variable: QuantableVariable) -> Encoding | None:
    weight, policy = variable.value, root.policy
    best = least_error_encoding(weight, policy)
    now, least = ((fake_quantize(weight, *each, policy) - weight).square().sum() for each in (root.encoding(), best))
    return best if now > _MAX_ERROR_RATIO * least else None
