"""What a refinement is given beside the plan."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

from quantmill.data import Split
from quantmill.graph import PreparedModel
from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.stages.calibration import (
    Statistics,
    calibrate,
    collect_statistics,
    needs_only_extremes,
    observed_tensors,
)
from quantmill.stages.dispatch import dispatch
from quantmill.stages.dispatch.overrides import overridden
from quantmill.stages.refine.float_fallback import with_float_fallback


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

    def recalibrate(self, earlier: Plan, model: PreparedModel, changed: Collection[str] = ()) -> Plan:
        """Return a calibrated plan for a rewritten model. `changed` names the tensors whose values are new."""
        settings = self.settings
        plan = dispatch(model, settings.target, settings.precision, settings.early_overrides)
        plan = with_float_fallback(plan, earlier)
        kept = {name: histogram for name, histogram in self.statistics.histograms.items() if name not in changed}
        missing = [name for name in observed_tensors(plan) if name not in kept]
        extremes_only = needs_only_extremes(settings.calibration)
        fresh = collect_statistics(model, missing, self.data.calibration, self.device, extremes_only)
        self.statistics = Statistics(kept | fresh.histograms)
        return calibrate(plan, self.statistics, settings.calibration, self.data.select, self.device)
