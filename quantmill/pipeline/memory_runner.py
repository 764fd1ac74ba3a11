"""The runner behind the Python API: every stage in this process, with no cache, Prefect or MLflow."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from quantmill.pipeline.out_of_memory import watching_memory
from quantmill.pipeline.stage import Context, Stage
from quantmill.pipeline.state import Output, RunState
from quantmill.quantization import Plan
from quantmill.storage import requiring_unchanged


class MemoryRunner:
    def __init__(self, workspace: Path, device: torch.device) -> None:
        self._workspace, self._device = workspace, device

    def run(self, stage: Stage, state: RunState) -> Output:
        folder = Path(tempfile.mkdtemp(prefix=f"{stage.name}-", dir=self._workspace))
        context = Context(state.settings, state.decisions, state.inputs, self._device, folder)
        with requiring_unchanged(state.inputs.stamps), watching_memory(stage.name, stage.on_device):
            result = stage.function(context, *map(state.load, stage.artifacts))
        return Output(result.artifacts(), result.findings, result.decisions)

    def load(self, name: str, artifacts: Mapping[str, Any]) -> Any:
        return artifacts[name]

    def store(self, plan: Plan) -> Mapping[str, Any]:
        return {"model": plan.model, "plan": plan}
