"""What a refinement is given beside the plan."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

from quantmill.data import Split
from quantmill.graph import PreparedModel
from quantmill.quantization import Plan, State
from quantmill.settings import Settings
from quantmill.stages.calibration import (
    Statistics,
    calibrate,
    collect_statistics,
    needs_only_extremes,
)
from quantmill.stages.calibration.peaks import Peaks
from quantmill.stages.calibration.statistics import quantized_activations
from quantmill.stages.dispatch import dispatch, float_fallback_of
from quantmill.stages.dispatch.overrides import overridden
from quantmill.stages.refine.borrowed_scales import borrow_activations
from quantmill.stages.refine.rescaler import Divided


class CannotPay(Exception):
    """Raised under `refine=auto` by a refinement that expects too little gain for its time."""


@dataclass
class RefineContext:
    """`feeds`, `device` and `warnings` are for any refinement. The rest is for built-in ones, and may change."""

    settings: Settings  # Only those that the refine stage declares are in its cache key.
    data: Split
    device: torch.device | str
    statistics: Statistics  # Of the plan that was given, or of the one that `recalibrate` returned.
    warnings: list[str] = field(default_factory=list)

    def feeds(self) -> Iterator[dict[str, Any]]:
        """Yield the calibration samples in batches, as `TorchExecutor.run` takes them."""
        return (batch.inputs for batch in self.data.calibration.batches())

    @property
    def is_auto(self) -> bool:
        return self.settings.refine.method == "auto"

    def overridden(self, plan: Plan) -> Collection[ir.Node]:
        """Return the nodes whose precision the user has set."""
        return overridden(list(plan.model.ir.graph.all_nodes()), self.settings.early_overrides)

    def peaks(self, name: str, axis: int, channels: int) -> Peaks | None:
        """Return a tensor's peaks, if calibration took them along that axis."""
        peaks = self.statistics.peaks.get(name)
        return peaks if peaks is not None and (peaks.axis, peaks.values.shape[2]) == (axis, channels) else None

    def recalibrate(
        self,
        earlier: Plan,
        model: PreparedModel,
        divided: Mapping[str, Divided] | None = None,
        in_float: Collection[str] = (),
    ) -> Plan:
        """Return a calibrated plan for a rewritten model.

        `divided` holds the tensors that were rescaled, and `in_float` names more ops for the float fallback.
        """
        settings, in_float = self.settings, {*float_fallback_of(earlier), *in_float}
        plan = dispatch(model, settings.target, settings.precision, settings.early_overrides, in_float)
        extremes_only, known = needs_only_extremes(settings.calibration), self.statistics.without(divided or {})
        for name, (source, axis, factors) in (divided or {}).items() if extremes_only else ():
            if (peaks := self.peaks(source, axis, len(factors))) is not None:
                known |= Statistics.of_peaks({name: peaks.divided(factors)})
        by_source = defaultdict(list)
        for name, item in (divided or {}).items():
            by_source[item.source].append((name, item.factors))
        for (source, node), hessian in self.statistics.hessians.items():
            known.hessians |= {(name, node): hessian.divided(factors) for name, factors in by_source[source]}
        if model is earlier.model:
            borrow_activations(plan, earlier)
        waiting = (ports for root, ports in plan.groups().items() if root.state is State.INITIAL)
        missing = sorted({name for ports in waiting for name in quantized_activations(ports)} - known.histograms.keys())
        self.statistics = known | collect_statistics(model, missing, self.data.calibration, self.device, extremes_only)
        return calibrate(plan, self.statistics, settings.calibration, self.data.select, self.device)
