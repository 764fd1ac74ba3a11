"""`calibration=auto`: each tensor gets the range with the least output error to expect on new samples."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from quantmill.data import Samples, first
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.operands import activation_bounds
from quantmill.graph.nodes import name_of
from quantmill.numerics import NumberFormat, Policy, scale_from_range
from quantmill.progress import track
from quantmill.quantization import Plan, Port, TensorQuantizationConfig
from quantmill.stages.calibration.histogram import Histogram, Observer, Range
from quantmill.stages.calibration.mse import squared_errors
from quantmill.stages.calibration.peaks import Peaks
from quantmill.stages.calibration.statistics import quantized_activations
from quantmill.stages.calibration.tail import Clipping, Tail
from quantmill.stages.hooks import halved_if_large
from quantmill.stages.sensitivity import gradients

Config = TensorQuantizationConfig

_SAMPLES = 24
# Rounding errors cancel, but clipping pushes every value the same way, which a sum of squares understates.
_CLIPPING_WEIGHT = 3
_FACTORS = 2 ** np.linspace(-1, 1, 17)  # On the extremes: where the model of the tail holds.
# A dynamic scale costs a pass over the tensor, and makes a result depend on the rest of its batch.
_MIN_GAIN_FOR_DYNAMIC = 1.5
_MIN_SHARE_FOR_DYNAMIC = 0.005


@dataclass
class _HeldOut:
    """One group's values in the held-out samples."""

    plain: Histogram = field(default_factory=Histogram)
    weighted: Histogram = field(default_factory=Histogram)  # Each by its sensitivity.
    dynamic_error: float = 0.0
    clipping: dict[str, Clipping] = field(default_factory=lambda: defaultdict(Clipping))


def choose_ranges(
    plan: Plan,
    observers: Sequence[Observer],
    seen: Mapping[Config, Histogram],
    peaks: Mapping[str, Peaks],
    select: Samples,
    device: torch.device | str,
) -> dict[Config, Range | None]:
    """Return each root's range, or None where dynamic quantization is clearly better. Of `seen`, the extremes count."""
    groups = {root: ports for root, ports in plan.groups().items() if root in seen}
    held_out = _measure(plan, groups, peaks, select, device)
    ranges, static = dict[Config, Range](), dict[Config, float]()
    for root, ports in track(groups.items(), "Scaling activations", len(groups)):
        extremes = Histogram(low=seen[root].low, high=seen[root].high)
        ranges[root], static[root] = _best(root.policy, ports, observers, extremes, peaks, held_out[root])
    able = {root for root, ports in groups.items() if all(port.config.may_be_dynamic for port in ports)}
    dynamic = {root: held_out[root].dynamic_error if root in able else torch.inf for root in groups}
    total = sum(min(static[root], dynamic[root]) for root in groups)

    def needs_dynamic(root: Config) -> bool:
        gain = static[root] - dynamic[root]
        return static[root] > _MIN_GAIN_FOR_DYNAMIC * dynamic[root] and gain > _MIN_SHARE_FOR_DYNAMIC * total

    return {root: None if needs_dynamic(root) else ranges[root] for root in groups}


def _measure(
    plan: Plan,
    groups: Mapping[Config, list[Port]],
    peaks: Mapping[str, Peaks],
    select: Samples,
    device: torch.device | str,
) -> dict[Config, _HeldOut]:
    roots = defaultdict(list)
    for root, ports in groups.items():
        for name in quantized_activations(ports):
            roots[name].append(root)
    held_out: dict[Config, _HeldOut] = defaultdict(_HeldOut)
    few = first(select, halved_if_large(select, _SAMPLES))
    for name, tensor, gradient, batch in gradients(TorchExecutor(plan, device), roots, few):
        visible = batch.unmasked(tensor)
        plain, weighted = (
            Histogram.of(visible),
            Histogram.of(visible, batch.unmasked(gradient).square().nan_to_num_(0, 0)),
        )
        whole = Histogram.of_extremes(tensor) if batch.visible is not None else plain
        for root in roots[name]:
            found = held_out[root]
            found.plain, found.weighted = found.plain + plain, found.weighted + weighted
            if name in peaks:
                found.clipping[name].add(tensor, gradient, batch, peaks[name].axis)
            if root.may_be_dynamic:
                found.dynamic_error += float(_errors(weighted, [], [(whole.low, whole.high)], root.policy)[0])
    return held_out


def _best(
    policy: Policy,
    ports: list[Port],
    observers: Sequence[Observer],
    extremes: Histogram,
    peaks: Mapping[str, Peaks],
    held_out: _HeldOut,
) -> tuple[Range, float]:
    """Take the best of the observers' ranges, and then move each end. Errors are computed for a uniform grid."""
    values = held_out.plain + extremes
    if policy.format is not NumberFormat.INTEGER or not len(values.bins):
        return (values.low, values.high), 0.0
    producers = {name_of(port.value): port.value.producer() for port in ports}
    bounds = {name: _bounds(producers[name]) for name in quantized_activations(ports)}
    tails = [Tail(peaks[name], clipping, bounds[name]) for name, clipping in held_out.clipping.items()]
    lower, upper = min(low for low, _ in bounds.values()), max(high for _, high in bounds.values())

    def best(ranges: list[Range]) -> tuple[Range, float]:
        errors = _errors(held_out.weighted, tails, ranges, policy)
        return ranges[errors.argmin()], float(errors.min())

    (low, high), error = best([observer(values, policy) for observer in observers])
    if policy.symmetric and policy.signed:
        wider = zip((values.low * _FACTORS).clip(min=lower), (values.high * _FACTORS).clip(max=upper), strict=True)
        return best([(low, high), *((float(start), float(end)) for start, end in wider)])
    if values.high > 0:
        (_, high), error = best([(low, high), *((low, min(float(end), upper)) for end in values.high * _FACTORS)])
    if values.low < 0:
        (low, _), error = best([(low, high), *((max(float(end), lower), high) for end in values.low * _FACTORS)])
    return (low, high), error


def _bounds(producer: ir.Node | None) -> Range:
    return (-math.inf, math.inf) if producer is None else activation_bounds(producer)


def _errors(histogram: Histogram, tails: list[Tail], ranges: list[Range], policy: Policy) -> np.ndarray:
    left, right, weights = histogram.intervals()
    starts, ends = torch.tensor(ranges).T
    scales, zero_points = scale_from_range(starts, ends, policy)
    lows, highs = (((end - zero_points) * scales).numpy() for end in (policy.qmin, policy.qmax))
    middle = (left.numpy() + right.numpy()) / 2
    clipping = (middle - middle.clip(lows[:, None], highs[:, None])) ** 2 @ weights.numpy()
    errors = (
        squared_errors(left, right, weights, scales, zero_points, policy).numpy() + (_CLIPPING_WEIGHT - 1) * clipping
    )
    return errors + sum(tail.errors(lows, highs) for tail in tails)
