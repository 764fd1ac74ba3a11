"""From statistics to a plan in which every config has its scale."""

import torch

from quantmill.data import Samples
from quantmill.executor import TorchExecutor
from quantmill.numerics import scale_from_range
from quantmill.progress import track
from quantmill.quantization import Plan, State
from quantmill.settings import CalibrationSettings
from quantmill.stages.biases import make_room_for_biases
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.calibration.observers import OBSERVERS, Observer
from quantmill.stages.calibration.statistics import Statistics, observed_tensors, rounded_activations
from quantmill.stages.calibration.weights import full_range_encoding, least_error_encoding
from quantmill.stages.fidelity import Judge

_SAMPLES_TO_CHOOSE_ON = 16
_UNSEEN = "no calibration sample gave it a value other than zero"


@torch.no_grad()
def calibrate(
    plan: Plan,
    statistics: Statistics,
    settings: CalibrationSettings,
    select: Samples,
    device: torch.device | str = "cpu",
) -> Plan:
    """Return a calibrated copy. `auto` tries each observer, and keeps the one closest to float on `select`."""
    plan = plan.copy()
    _calibrate_weights(plan, settings.method, device)
    if settings.method != "auto" or not observed_tensors(plan):
        return _with_activations(plan, statistics, OBSERVERS.get(settings.method, OBSERVERS["minmax"]), settings)
    judge = Judge(TorchExecutor(plan, device), select, _SAMPLES_TO_CHOOSE_ON)
    observers = track(OBSERVERS.values(), "Comparing observers", len(OBSERVERS))
    candidates = (_with_activations(plan, statistics, observer, settings) for observer in observers)
    return max(candidates, key=lambda candidate: judge.sqnr_db(TorchExecutor(candidate, device)))


def _calibrate_weights(plan: Plan, method: str, device: torch.device | str) -> None:
    roots = [port for port in plan.ports() if port.config.state is State.INITIAL and port.value.is_initializer()]
    for _, value, config in track(roots, "Scaling weights", len(roots)):
        # At 8 bits, clipping gains too little to pay for the search.
        clips = method == "mse" or (method == "auto" and config.policy.bits < 8)
        encode = least_error_encoding if clips else full_range_encoding
        scale, offset = encode(plan.variable(value).value.to(device), config.policy)
        config.activate(scale.cpu(), offset.cpu())


def _with_activations(plan: Plan, statistics: Statistics, observer: Observer, settings: CalibrationSettings) -> Plan:
    plan = plan.copy()
    for root, ports in plan.groups().items():
        if root.state is not State.INITIAL:
            continue
        histogram = sum(
            (statistics.histograms.get(name, Histogram()) for name in rounded_activations(ports)), Histogram()
        )
        if root.fixed_range is not None or max(-histogram.low, histogram.high) > 0:
            low, high = torch.tensor(root.fixed_range or observer(histogram, root.policy, settings))
            root.activate(*scale_from_range(low, high, root.policy))
        else:
            for port in ports:
                port.config.keep_float(_UNSEEN)
    for port in plan.ports():
        if any(source.state is State.FP32 for source in port.config.derived_from):
            port.config.keep_float("its layer's input stays in float")
    make_room_for_biases(plan)
    return plan
