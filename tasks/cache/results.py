"""A stage's result in the cache: what its key covers, and the files of its entry."""

import dataclasses
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from quantmill.findings import Findings
from quantmill.graph import PreparedModel
from quantmill.ops import plugin_digests
from quantmill.pipeline.stage import Decisions, Stage, StageResult
from quantmill.pipeline.state import Output, RunState
from quantmill.plugins import code_digest, code_digests
from quantmill.quantization import Plan
from quantmill.settings import build
from quantmill.stages.calibration import Statistics
from quantmill.storage import read_versioned_json, write_versioned_json
from quantmill.tasks.cache.store import Entry

_FILE, _FORMAT = "result.json", 1


def cache_key(stage: Stage, state: RunState, hardware: list[str]) -> dict[str, Any]:
    """Return all that the stage declares it reads, as plain data."""
    settings = {name: _plain(attrgetter(name)(state.settings)) for name in stage.settings if name[0] != "-"}
    for section, _, key in (name[1:].partition(".") for name in stage.settings if name[0] == "-"):
        del settings[section][key]
    backend = state.settings.target.backend_path() if "target" in settings else None
    return {
        "artifacts": [state.artifacts[name].key for name in stage.artifacts if name in state.artifacts],
        "settings": settings,
        "code": code_digests(settings)
        + plugin_digests()
        + ([code_digest("target.runtime", backend)] if backend else []),
        "samples": [getattr(state.inputs.data, part).digest for part in stage.samples],
        "inputs": [attrgetter(name)(state.inputs) for name in stage.inputs],
        "decisions": [_plain(getattr(state.decisions, name)) for name in stage.decisions],
        "hardware": hardware,
    }


def save_result(result: StageResult, folder: Path) -> str:
    """Return the summary. An artifact that is a path has its files in `folder` already."""
    for artifact in result.artifacts().values():
        if not isinstance(artifact, Path):
            artifact.save(folder)
    content = {
        "artifacts": list(result.artifacts()),
        "findings": dataclasses.asdict(result.findings),
        "decisions": dataclasses.asdict(result.decisions),
        # As text, since JSON has no NaN.
        "history": [(step, {name: str(value) for name, value in metrics.items()}) for step, metrics in result.history],
    }
    write_versioned_json(folder / _FILE, _FORMAT, content)
    return result.summary


def read_result(entry: Entry) -> tuple[Output, list[tuple[int, dict[str, float]]]]:
    """Return the output, whose artifacts stay on disk, and the history of its metrics."""
    content = read_versioned_json(entry.folder / _FILE, _FORMAT)
    artifacts, decisions = dict.fromkeys(content["artifacts"], entry), build(Decisions, content["decisions"])
    history = [(step, {name: float(value) for name, value in metrics.items()}) for step, metrics in content["history"]]
    return Output(artifacts, Findings(**content["findings"]), decisions), history


def load_artifact(name: str, entries: Mapping[str, Entry]) -> Any:
    folder = entries[name].folder
    match name:
        case "model" | "other_model" | "other_loaded":
            return PreparedModel.load(folder)
        case "plan" | "other_plan":
            return Plan.load(folder, load_artifact(name.replace("plan", "model"), entries))
        case "statistics":
            return Statistics.load(folder)
    return folder


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else value
