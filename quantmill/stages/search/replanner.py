"""Plans at other precisions for a refined model, which keep every scale and tuned weight that still applies."""

from collections.abc import Collection, Sequence

import onnx_ir as ir
import torch

from quantmill.data import Split
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Port, State
from quantmill.settings import Override, Settings
from quantmill.stages.calibration import Statistics, calibrate, collect_statistics, needs_only_extremes
from quantmill.stages.calibration.statistics import quantized_activations
from quantmill.stages.dispatch import dispatch, float_fallback_of
from quantmill.stages.refine.bias_correction import bias_of
from quantmill.stages.refine.borrowed_scales import borrow_activations
from quantmill.stages.refine.float_fallback import without_late_pins
from quantmill.stages.refine.gptq import apply_gptq
from quantmill.stages.refine.layers import layers_of


class Replanner:
    """The same overrides give the same plan, whatever was asked for before. So a saved search replays to the byte."""

    def __init__(self, refined: Plan, settings: Settings, data: Split, device: torch.device | str) -> None:
        self._refined, self._settings, self._data, self._device = refined, settings, data, device
        self._in_float = float_fallback_of(refined)
        self._uniform = {settings.precision: refined}
        self._statistics, self._observed = Statistics(), set[str]()

    def uniform(self, precision: str) -> Plan:
        """Return the plan with `precision` in place of the run's."""
        if precision not in self._uniform:
            plan = self._dispatched(precision, self._settings.early_overrides)
            self._uniform[precision] = self._completed(plan, [self._refined])
        return self._uniform[precision]

    def with_overrides(self, found: Sequence[Override] = (), in_float: Collection[str] = ()) -> Plan:
        """Return the plan under all the run's overrides, then those in `found`, and a wider float fallback."""
        late = [override for override in (*self._settings.overrides, *found) if override.late]
        if not late:
            return self._refined
        precisions = sorted({override.precision for override in late} - {"float"})
        return self._completed(self.uncalibrated(found, in_float), [self._refined, *map(self.uniform, precisions)])

    def uncalibrated(self, found: Sequence[Override], in_float: Collection[str] = ()) -> Plan:
        overrides = sorted((*self._settings.overrides, *found), key=lambda override: override.late)
        return self._dispatched(self._settings.precision, overrides, in_float)

    def _dispatched(self, precision: str, overrides: Sequence[Override], in_float: Collection[str] = ()) -> Plan:
        in_float = without_late_pins({*self._in_float, *in_float}, self._refined.model, self._settings)
        return dispatch(self._refined.model, self._settings.target, precision, overrides, in_float)

    def _completed(self, plan: Plan, donors: list[Plan]) -> Plan:
        settings, data, device = self._settings, self._data, self._device
        for donor in donors:
            _borrow_weights(plan, donor)
            borrow_activations(plan, donor)
        waiting = [ports for root, ports in plan.groups().items() if root.state is State.INITIAL]
        names = sorted({name for ports in waiting for name in quantized_activations(ports)} - self._observed)
        seen = collect_statistics(
            plan.model, names, data.calibration, device, needs_only_extremes(settings.calibration)
        )
        self._statistics |= seen
        self._observed.update(names)
        plan = calibrate(plan, self._statistics, settings.calibration, data.select, device)
        # Blocks of 8 bits are too fine for a second pass over the data to pay.
        coarse = {
            value
            for ports in waiting
            for _, value, config in ports
            if value.is_initializer() and (config.policy.bits < 8 or config.policy.block_size is None)
        }
        if coarse and settings.refine.method in ("auto", "gptq"):
            return apply_gptq(plan, data.calibration, device, coarse) or plan
        return plan


def _borrow_weights(plan: Plan, donor: Plan) -> None:
    """A weight comes with its tuned values, and with the bias that was corrected for them."""
    offered = {(port.value, port.config.policy): port.config for port in _weights(donor, State.ACTIVATED)}
    borrowed: set[ir.Value | None] = set()
    for _, value, config in _weights(plan, State.INITIAL):
        if (source := offered.get((value, config.policy))) is not None:
            config.activate(*source.encoding())
            borrowed.add(value)
    borrowed |= {bias_of(layer) for layer in layers_of(plan) if layer.weight in borrowed}
    plan.tuned |= {name: donor.tuned[name] for name in map(name_of, filter(None, borrowed)) if name in donor.tuned}


def _weights(plan: Plan, state: State) -> list[Port]:
    return [port for port in plan.ports() if port.value.is_initializer() and port.config.state is state]
