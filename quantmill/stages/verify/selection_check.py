"""The SQNR of a run: the worse of that with the float model's selections, and that of the outputs as served."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from quantmill.data import Batch
from quantmill.findings import Findings, some_of
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.analysis.selections import Selections
from quantmill.graph.nodes import name_of
from quantmill.settings.run import POOR_SQNR_DB
from quantmill.stages.selected_outputs import aligned
from quantmill.stages.sqnr import SqnrMeter


class SelectionCheck:
    def __init__(self, model: ir.Model) -> None:
        selections = Selections(model)
        self.held, self._outputs = selections.held_names, selections.selected_outputs()
        self._deciding = [name_of(node) for node in selections.deciding_nodes() if weight_indices(node)]
        self._served = SqnrMeter(list(self._outputs))

    def add(self, reference: Mapping[str, Any], served: Mapping[str, Any], batch: Batch) -> None:
        self._served.add(*aligned(reference, served, self._outputs), batch)

    def findings(self, held: SqnrMeter) -> Findings:
        worse = self._served if self._outputs and self._served.sqnr_db < held.sqnr_db else held
        findings = Findings({"sqnr_db": worse.sqnr_db, "cosine": worse.tensors[worse.worst].cosine})
        if not (self.held or self._outputs):
            return findings
        findings.metrics["held_sqnr_db"] = held.sqnr_db
        said = [f"With the float model's selections and noise, the SQNR is {held.sqnr_db:.1f} dB."] * bool(self.held)
        if self._outputs:
            findings.metrics["served_sqnr_db"] = self._served.sqnr_db
            said.append(f"With the file's own selections, {self._served.worst} has {self._served.sqnr_db:.1f} dB.")
        if worse.sqnr_db >= POOR_SQNR_DB or worse is held:
            findings.notes.append(" ".join(said))
            return findings
        findings.warnings.append(
            f"{' '.join(said)} On some samples it selects other rows than the float model, or in another order. To "
            f"select the same, keep the layers that decide in float: {some_of(self._deciding, 6)}. If such changes may "
            "not matter to your task, score it on labelled samples as eval.path, and gate on gate.max_drop."
        )
        return findings
