"""Sets the scale and zero point of every config from the statistics."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress

import onnx_ir as ir
import torch

from quantmill.data import Samples
from quantmill.errors import InputError
from quantmill.graph.analysis.attention_masks import mask_ranges
from quantmill.graph.passes.mask_floor import HIDING
from quantmill.numerics import Policy, scale_from_range
from quantmill.plugins import blamed_on
from quantmill.progress import track
from quantmill.quantization import Plan, Port, State, TensorQuantizationConfig
from quantmill.settings import CalibrationSettings
from quantmill.settings.methods import OBSERVERS
from quantmill.stages.biases import settle_biases
from quantmill.stages.calibration.auto import choose_ranges
from quantmill.stages.calibration.histogram import Histogram, Observer, Range
from quantmill.stages.calibration.statistics import Statistics, quantized_activations
from quantmill.stages.calibration.takeover import source_encodings
from quantmill.stages.calibration.weights import full_range_encoding, least_error_encoding

Config = TensorQuantizationConfig
Groups = Mapping[Config, list[Port]]


@torch.no_grad()
def calibrate(
    plan: Plan,
    statistics: Statistics,
    settings: CalibrationSettings,
    select: Samples,
    device: torch.device | str = "cpu",
) -> Plan:
    """Return a calibrated copy. Only `auto` reads `select`."""
    plan = plan.copy()
    for root, encoding in source_encodings(plan).items():
        if root.state is State.INITIAL and not (settings.method == "dynamic" and root.may_be_dynamic):
            root.activate(*encoding)
    _calibrate_weights(plan, settings.method, device)
    _settle_dynamic_only(plan, settings.method)
    groups = {root: ports for root, ports in plan.groups().items() if root.state is State.INITIAL}
    ranges = _ranges(plan, _histograms(groups, statistics), statistics, settings, select, device)
    masks = _mask_ranges(plan)
    for root, ports in groups.items():
        is_free = settings.method == "dynamic" and all(port.config.may_be_dynamic for port in ports)
        if is_free or (root in ranges and ranges[root] is None):
            root.policy = dataclasses.replace(root.policy, dynamic=True, symmetric=False)
            root.activate()
        elif (
            chosen := root.fixed_range or _covering([ranges.get(root), *(masks.get(port.value) for port in ports)])
        ) is not None:
            low, high = torch.tensor(chosen)
            root.activate(*scale_from_range(low, high, root.policy))
        else:
            for port in ports:
                port.config.keep_float("no calibration sample gave it a value other than zero")
    settle_biases(plan)
    return plan


def _mask_ranges(plan: Plan) -> dict[ir.Value, Range]:
    """Only floored masks count, and only where the Softmax reads integers."""
    if not any(operation.node.op_type == "Softmax" for operation in plan.operations.values()):
        return {}
    return {value: span for value, span in mask_ranges(plan.model.ir).items() if 0 < span[1] - span[0] < 10 * HIDING}


def _covering(ranges: list[Range | None]) -> Range | None:
    ends = [end for span in ranges for end in span or ()]
    return (min(ends), max(ends)) if ends else None


def _settle_dynamic_only(plan: Plan, method: str) -> None:
    """A static calibration promises results that do not depend on the batch, so it does without such kernels."""
    for root, ports in plan.groups().items():
        if root.state is State.INITIAL and root.policy.dynamic:
            if method in ("auto", "dynamic"):
                root.activate()
                continue
            for port in ports:
                port.config.keep_float("its integer kernel has dynamic scales, and the calibration is static")


def needs_only_extremes(settings: CalibrationSettings) -> bool:
    return settings.method in ("auto", "dynamic") or _has_trait(settings.method, "extremes_only")


def _has_trait(method: str, trait: str) -> bool:
    return method in OBSERVERS.names() and OBSERVERS.traits(method).get(trait, False)


def _calibrate_weights(plan: Plan, method: str, device: torch.device | str) -> None:
    roots = [port for port in plan.ports() if port.config.state is State.INITIAL and port.value.is_initializer()]
    for _, value, config in track(roots, "Scaling weights", len(roots)):
        # At 8 full bits, clipping gains too little to pay for the search.
        is_coarse = config.policy.qmax < 127 or config.policy.power_of_two
        clips = _has_trait(method, "clips_weights") or (method == "auto" and is_coarse)
        encode = least_error_encoding if clips else full_range_encoding
        scale, zero_point = encode(plan.variable(value).value.to(device), config.policy)
        config.activate(scale.cpu(), zero_point.cpu())


def _histograms(groups: Groups, statistics: Statistics) -> dict[Config, Histogram]:
    """Return one histogram for each group that needs a range, and in which something was seen."""
    merged = {
        root: sum((statistics.histograms.get(name, Histogram()) for name in quantized_activations(ports)), Histogram())
        for root, ports in groups.items()
        if root.fixed_range is None
    }
    return {root: histogram for root, histogram in merged.items() if max(-histogram.low, histogram.high) > 0}


def _ranges(
    plan: Plan,
    histograms: Mapping[Config, Histogram],
    statistics: Statistics,
    settings: CalibrationSettings,
    select: Samples,
    device: torch.device | str,
) -> Mapping[Config, Range | None]:
    names = {"auto": OBSERVERS.in_order(), "dynamic": ["minmax"]}.get(settings.method, [settings.method])
    observers = [_observer(settings, name) for name in names]
    if settings.method == "auto":
        return choose_ranges(plan, observers, histograms, statistics.peaks, select, device)
    pairs = track(histograms.items(), "Scaling activations", len(histograms))
    return {root: observers[0](histogram, root.policy) for root, histogram in pairs}


def _observer(settings: CalibrationSettings, name: str) -> Observer:
    observer = settings.instantiate("calibration", name, percentile=settings.percentile)
    what = f"The observer {settings._target_}"

    def checked(histogram: Histogram, policy: Policy) -> Range:
        with blamed_on(what):
            found = observer(histogram, policy)
        with suppress(TypeError, ValueError, RuntimeError):
            low, high = torch.tensor([float(end) for end in found]).tolist()  # As float32, which scales are.
            if -math.inf < low <= high < math.inf and (low, high) != (0, 0):
                return low, high
        raise InputError(f"{what} returned {found!r}. Return (low, high): finite, in order and not both 0.")

    return checked if settings._target_ else observer
