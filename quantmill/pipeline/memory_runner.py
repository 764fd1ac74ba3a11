"""The runner behind the Python API: every stage in this process, with no cache, Prefect or MLflow."""

import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from quantmill.graph.prepared import PreparedModel, release_weights
from quantmill.pipeline.inputs import open_inputs
from quantmill.pipeline.out_of_memory import watching_memory
from quantmill.pipeline.stage import Context, Stage
from quantmill.pipeline.state import Output, RunState
from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.storage import requiring_unchanged


class MemoryRunner:
    def __init__(self, workspace: Path, device: torch.device) -> None:
        self._workspace, self._device = workspace, device

    def run(self, stage: Stage, state: RunState) -> Output:
        if "model" in state.artifacts:
            release_weights(state.load("model"))
        folder = Path(tempfile.mkdtemp(prefix=f"{stage.name}-", dir=self._workspace))
        context = Context(state.settings, state.decisions, state.inputs, self._device, folder)
        current = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()  # For GPU runtimes.
        with requiring_unchanged(state.inputs.stamps), watching_memory(stage.name, stage.on_device), current:
            result = stage.function(context, *map(state.load, stage.artifacts))
        artifacts = result.artifacts()
        if result.plan is None and (model := result.model) is not None and not (model.is_mapped or model.is_large):
            # Each executor would copy weights that were parsed from the file, and shares those that are mapped.
            model.save(folder)
            artifacts["model"] = PreparedModel.load(folder)
        return Output(artifacts, result.findings, result.decisions)

    def load(self, name: str, artifacts: Mapping[str, Any]) -> Any:
        return artifacts[name]

    def open_graph(self, name: str, settings: Settings) -> RunState:
        return RunState(self, settings, open_inputs(settings, self._workspace, is_quiet=True))

    def store(self, plan: Plan) -> Mapping[str, Any]:
        return {"model": plan.model, "plan": plan}
