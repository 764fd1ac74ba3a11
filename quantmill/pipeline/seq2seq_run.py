"""The run of an encoder and a decoder: each graph as a run of its own, and then all of them together."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantmill.backends import backend_of
from quantmill.errors import InputError
from quantmill.findings import Findings
from quantmill.graph.io.model_folder import CACHED_STEP, ENCODER, FIRST_STEP
from quantmill.graph.io.reader import read_model
from quantmill.metrics import make_scorer
from quantmill.metrics.selection import find_task
from quantmill.pipeline import stages
from quantmill.pipeline.seq2seq_stages import EXPORTS, assemble, generate, judge, timing, trace
from quantmill.pipeline.stage import Decisions, Stage
from quantmill.pipeline.state import RunState, run_stages
from quantmill.seq2seq.trace import graphs_in, samples_in
from quantmill.settings import DataSettings, EvalSettings, GateSettings, Override, Settings, changed
from quantmill.settings.methods import RefineSettings
from quantmill.settings.run import POOR_SQNR_DB, ModelSettings, SearchSettings
from quantmill.stages.dispatch.overrides import overridden

Run = Callable[[Stage, RunState], RunState]
Subflow = Callable[[str, Callable[[], RunState]], RunState]  # Runs the work on the graph of that name.

_ROUNDS, _STEP_DB = 3, 5.0
_ON_SQNR = "Output SQNR is", "The fallback cannot reach", "No plan met"  # The texts tell more than these warnings.

_log = logging.getLogger("quantmill")


def run_seq2seq(start: RunState, run: Run, subflow: Subflow) -> RunState:
    """While the texts lose too much, the graphs are quantized again with a higher floor."""
    traced, floors, best = run_stages([trace], start, run), dict[str, float](), None
    for _ in range(_ROUNDS):
        graphs = _quantize_graphs(traced, floors, run, subflow)
        state = run_stages([assemble, judge], _with_graphs(traced, graphs, floors), run)
        if best is not None and _excess(state) >= _excess(best):
            break
        if _excess(best := state) <= 0:
            break
        measured = {name: graph.findings.metrics.get("sqnr_db", POOR_SQNR_DB) for name, graph in graphs.items()}
        floors = {name: math.ceil(max(floors.get(name, 0), sqnr_db) + _STEP_DB) for name, sqnr_db in measured.items()}
    assert best is not None
    return run_stages([generate, timing], best, run)


def _excess(state: RunState) -> float:
    """Return by how much the held-out samples miss the gates or, without any, clearly lose about a point."""
    losses, settings, data = state.decisions.losses, state.settings, state.inputs.data
    if losses is None:
        return 0
    gate = settings.gate if settings.search.method == "auto" else GateSettings()
    excesses = [] if gate.min_sqnr_db is None else [gate.min_sqnr_db - losses["sqnr_db"]]
    task = find_task(settings.eval, data.select, data.select.interface)
    if gate.max_drop is not None and "drop" in losses:
        excesses.append(losses["drop"] - gate.max_drop)
    elif gate.max_drop is not None and task and "disagreement" in losses:
        is_on_score = make_scorer(settings.eval, data.verify, data.verify.interface) is not None
        excesses.append(losses["disagreement"] - gate.max_drop * (task.tolerance if is_on_score else 1))
    elif not excesses and task and "disagreement" in losses and settings.search.floor_db is not None:
        lost = losses["drop"] - losses["drop_error"] - 1 if "drop" in losses else math.inf
        excesses.append(min(losses["disagreement"] - losses["disagreement_error"] - task.tolerance, lost))
    return max(excesses, default=0)


def _quantize_graphs(state: RunState, floors: Mapping[str, float], run: Run, subflow: Subflow) -> dict[str, RunState]:
    assert state.inputs.folder is not None
    traced = state.load("traced")
    paths, done = graphs_in(state.inputs.folder, traced), dict[str, RunState]()
    overrides = _overrides_by_graph(state.settings.overrides, paths)
    for name, path in paths.items():
        settings = _settings_of(
            name, path, traced, changed(state.settings, overrides=overrides[name]), floors.get(name)
        )
        if leader := done.get(FIRST_STEP):
            # Both are branches of one graph, and the weights may need a newer opset.
            opset = int(leader.findings.metrics["opset"]) if name == CACHED_STEP else settings.export.opset
            settings = changed(settings, export__opset=opset)

        def work(name: str = name, settings: Settings = settings, leader: RunState | None = leader) -> RunState:
            _log.info("%s:", name)
            start = state.runner.open_graph(name, settings)
            shared = {f"other_{key}": leader.artifacts[key] for key in ("plan", "model", "loaded")} if leader else {}
            start = replace(start, artifacts=shared, decisions=Decisions(shares=leader is not None))
            loaded = run_stages([stages.load], start, run)
            loaded = replace(loaded, artifacts={**loaded.artifacts, "loaded": loaded.artifacts["model"]})
            return run_stages(stages.stages_between(stages.dispatch, stages.verify), loaded, run)

        done[name] = subflow(name, work)
    return done


def _settings_of(name: str, path: Path, traced: Path, given: Settings, floor_db: float | None) -> Settings:
    data, evaluation = (str(samples_in(traced, name, part)) for part in ("data", "eval"))
    settings = replace(
        given,
        model=ModelSettings(str(path)),
        data=DataSettings(data, discover=False, samples=given.data.samples, batch_size=1),
        eval=EvalSettings(evaluation, score="none"),
        gate=GateSettings(),
        search=SearchSettings(floor_db=given.search.floor_db),
    )
    if name == CACHED_STEP:  # It takes the first step's weights. A scale for its one token is the best there is.
        is_free = given.calibration.method == "auto" and backend_of(given.target).has_dynamic_scales
        calibration = changed(given.calibration, method="dynamic") if is_free else given.calibration
        return changed(settings, calibration=calibration, refine=RefineSettings("none"), search__floor_db=None)
    if floor_db is None:
        return settings
    if given.search.method == "auto" and given.verify.method != "none":
        return replace(settings, search=replace(given.search, margin_db=0), gate=GateSettings(floor_db))
    return changed(settings, search__floor_db=floor_db)


def _overrides_by_graph(overrides: list[Override], paths: Mapping[str, Path]) -> dict[str, list[Override]]:
    found: dict[str, list[Override]] = {name: [] for name in paths}
    for name in (ENCODER, FIRST_STEP) if overrides else ():
        nodes = list(read_model(paths[name]).graph.all_nodes())
        for override in overrides:
            with suppress(InputError):
                found[name] += [override] * bool(overridden(nodes, [override]))
    if unused := [item for item in overrides if not any(item in own for own in found.values())]:
        raise InputError(
            f"The override for {unused[0].name or unused[0].op_type} matches no op of the encoder or of the decoder's "
            "first step, which the cached steps follow. An earlier run's encodings/ lists their names."
        )
    return found


def _with_graphs(state: RunState, graphs: Mapping[str, RunState], floors: Mapping[str, float]) -> RunState:
    exports = {
        artifact: graphs.get(name, graphs[FIRST_STEP]).artifacts["exported"] for name, artifact in EXPORTS.items()
    }
    findings = Findings(details={"graphs": []})
    for name in (name for name in EXPORTS if name in graphs):
        own = graphs[name].findings
        findings.details["graphs"].append({"name": name, "metrics": own.metrics, "notes": [*own.warnings, *own.notes]})
        findings.warnings += [f"{name}: {text}" for text in own.warnings if not text.startswith(_ON_SQNR)]
        findings.notes += [
            f"{name}: {text}" for text in own.notes if text.startswith(("Fell back", "The search tried"))
        ]
        wanted = ("sqnr_db", "integer_share", "changed_layers", "shared_weights", "float32_ops")
        findings.metrics |= {f"{EXPORTS[name]}_{key}": own.metrics[key] for key in wanted if key in own.metrics}
    if floors:
        findings.notes.append(
            "As the texts changed too much on held-out samples, each graph was held to a higher SQNR."
        )
    return replace(state, artifacts={**state.artifacts, **exports}, findings=Findings.merged(state.findings, findings))
