"""The exported file against the simulation, end to end."""

from collections.abc import Mapping
from typing import Any

import torch

from quantmill.data import Batch
from quantmill.executor import TorchExecutor
from quantmill.findings import Findings
from quantmill.graph.analysis.compared_tensors import between_selections
from quantmill.quantization import Plan
from quantmill.settings import Target
from quantmill.stages.sqnr import SqnrMeter
from quantmill.stages.verify.saturation import can_saturate, saturation_remedy

_SAMPLES_TO_SIMULATE = 16
# Kernels differ from the simulation by a step here and there, which moves the error about but does not double it.
_TOLERATED_DEPARTURE_DB = 3.0
_NOTICEABLE_SATURATION_DB = 1.0
_FLOAT_NOISE_DB = 60.0


class SimulationCheck:
    def __init__(self, plan: Plan, names: list[str], device: torch.device | str) -> None:
        self._executor = TorchExecutor(plan, device)
        lenient = between_selections(plan.model.ir)
        self._promised, self._delivered, self._match = (SqnrMeter(names, lenient) for _ in range(3))
        self._seen = 0

    @torch.no_grad()
    def add(
        self, feed: Mapping[str, Any], reference: Mapping[str, Any], result: Mapping[str, Any], batch: Batch
    ) -> None:
        if self._seen >= _SAMPLES_TO_SIMULATE:
            return
        self._seen += batch.count
        simulated = self._executor.run(feed, self._match.names)
        self._promised.add(reference, simulated, batch)
        self._delivered.add(reference, result, batch)
        self._match.add(simulated, result, batch)

    def findings(self, target: Target) -> Findings:
        findings = Findings({"simulation_sqnr_db": self._match.sqnr_db})
        promised, delivered = self._promised.sqnr_db, self._delivered.sqnr_db
        figures = f"{delivered:.1f} dB at {self._delivered.worst} where the simulation gives {promised:.1f} dB"
        if delivered < min(promised - _TOLERATED_DEPARTURE_DB, _FLOAT_NOISE_DB):
            findings.details["departure"] = {"file_db": delivered, "simulated_db": promised}
        if delivered < promised - _NOTICEABLE_SATURATION_DB and can_saturate(self._executor.plan, target):
            findings.details["saturation_remedy"] = saturation_remedy(target)
            findings.warnings.append(
                f"This processor has no VNNI, and its 8-bit kernels saturate: the file gives {figures}. "
                f"To serve on such processors, use {saturation_remedy(target)}."
            )
        elif "departure" in findings.details:
            findings.warnings.append(f"End to end, the file gives {figures}.")
        return findings
