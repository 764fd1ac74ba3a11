"""The stages in their order. The runners, cache keys, placement and the docs' table all come from `STAGES`."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from quantmill.backends import backend_of
from quantmill.findings import Findings
from quantmill.graph import PreparedModel, load_model
from quantmill.memory import release_memory
from quantmill.pipeline.stage import Context, Decisions, Stage, StageResult, declared_in, verifies
from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.stages import calibration, training
from quantmill.stages import dispatch as dispatcher
from quantmill.stages import export as exporter
from quantmill.stages import refine as refinement
from quantmill.stages import search as mixed_precision
from quantmill.stages import verify as verification
from quantmill.stages.calibration import Statistics
from quantmill.stages.calibration.takeover import takeover_notes
from quantmill.stages.export import MODEL_FILE
from quantmill.stages.refine.shared_weights import share_weights
from quantmill.stages.report import TrainingCurves
from quantmill.stages.verify.saturation import may_overflow

STAGES: dict[str, Stage] = {}

_PLANNING = ("target", "precision", "early_overrides", "calibration")
_REPLANNING = (*_PLANNING, "overrides", "search", "refine.method")
_SCORING = ("eval", "-eval.path", "-eval.labels")  # Samples and labels count by their content.

_log = logging.getLogger("quantmill")
stage = partial(declared_in, STAGES)


def stages_between(first: Stage, last: Stage) -> list[Stage]:
    stages = list(STAGES.values())
    return stages[stages.index(first) : stages.index(last) + 1]


def _plans(settings: Settings, decisions: Decisions) -> bool:
    return settings.export.encodings is None


def _uses(section: str) -> Callable[[Settings, Decisions], bool]:
    return lambda settings, decisions: _plans(settings, decisions) and getattr(settings, section).method != "none"


def _replans(settings: Settings, decisions: Decisions) -> bool:
    return _plans(settings, decisions) and mixed_precision.needs_replanning(settings, decisions.refined)


def _has_time_limit(settings: Settings, decisions: Decisions) -> bool:
    return _uses("train")(settings, decisions) and settings.train.max_minutes is not None


@stage("load", settings=("target",), inputs=("source.digest", "encodings_digest"), when=lambda *run: not _plans(*run))
def read(run: Context) -> StageResult:
    """The plan in `export.encodings`, in place of all the stages up to `export`."""
    assert run.inputs.encodings is not None
    plan = exporter.read_encodings(run.inputs.encodings, run.inputs.source.interface, run.settings.target)
    has_limit = any(port.config.policy.pairs for port in plan.ports())
    is_full_range = not has_limit and any(map(may_overflow, plan.operations.values()))
    if is_full_range and run.settings.target.weights.pair_limit is not None:
        _log.warning(
            "export.encodings holds full-range weights, which can saturate on x86 without VNNI, and they are exported "
            "as they are. For a file that is right on every x86 processor, quantize again without export.encodings."
        )
    return StageResult(run.inputs.encodings.name, plan.model, plan, decisions=Decisions(is_full_range=is_full_range))


@stage("load", settings=("target.rewritten_ops",), inputs=("source.digest", "probe_digest"), when=_plans)
def load(run: Context) -> StageResult:
    """The cleaned float graph."""
    model = load_model(run.inputs.source, run.inputs.probe, run.inputs.probe_results, run.settings.target.rewritten_ops)
    return StageResult(f"{model.ir.graph.num_nodes()} ops", model, findings=Findings(notes=list(model.notes)))


@stage("dispatch", settings=("target", "precision", "early_overrides"), when=_plans)
def dispatch(run: Context, model: PreparedModel) -> StageResult:
    """A plan that says what is quantized, and how."""
    settings = run.settings
    plan = dispatcher.dispatch(model, settings.target, settings.precision, settings.early_overrides)
    backend_of(settings.target).require_runnable(model, run.inputs.probe)
    decisions = Decisions(sorted(calibration.observed_tensors(plan)), any(map(may_overflow, plan.operations.values())))
    return StageResult(f"{settings.precision} on {settings.target.name}", plan=plan, decisions=decisions)


@stage(
    "calibrate",
    settings=("needs_histograms", "needs_hessians"),
    samples=("calibration",),
    decisions=("observed",),
    on_device=True,
    when=_plans,
)
def observe(run: Context, model: PreparedModel) -> StageResult:
    """Histograms, peaks and Hessians of the float tensors, which other bit widths and observers share."""
    names, samples = run.decisions.observed or [], run.inputs.data.calibration
    is_shared = run.is_cached and run.settings.needs_histograms
    extremes_only = not is_shared and calibration.needs_only_extremes(run.settings.calibration)
    statistics = calibration.collect_statistics(
        model, names, samples, run.device, extremes_only, with_hessians=run.settings.needs_hessians
    )
    return StageResult(f"{len(names)} tensors on {len(samples)} samples", statistics=statistics)


@stage("calibrate", settings=("calibration",), samples=("select",), on_device=True, when=_plans)
def calibrate(run: Context, plan: Plan, statistics: Statistics) -> StageResult:
    """Scales and zero points."""
    settings = run.settings.calibration
    plan = calibration.calibrate(plan, statistics, settings, run.inputs.data.select, run.device)
    return StageResult(settings.method, plan=plan, findings=Findings(notes=takeover_notes(plan)))


@stage(
    "refine",
    settings=(*_PLANNING, "refine", "-refine.reconstruct", "tries_reconstruction"),
    samples=("calibration", "select", "fit"),
    inputs=("has_task",),
    on_device=True,
    may_replan=True,
    when=_uses("refine"),
)
def refine(run: Context, plan: Plan, statistics: Statistics) -> StageResult:
    """Refined scales and weights, and the graph if it changed."""
    refined, findings, sqnr = refinement.refine(plan, statistics, run.settings, run.inputs.data, run.device)
    sqnr = None if run.inputs.has_task else sqnr  # It cannot then tell whether the fallback has to run.
    model, summary = None if refined.model is plan.model else refined.model, f"{sum(findings.metrics.values()):+.1f} dB"
    return StageResult(summary, model, refined, findings=findings, decisions=Decisions(refined=sqnr))


@stage(
    "search",
    settings=(*_REPLANNING, *_SCORING, "gate", "export", "verify.threads"),
    samples=("calibration", "select", "fit"),
    inputs=("data.verify.score_digest", "task"),
    on_device=True,
    in_runtime=True,
    is_timed=True,
    may_replan=True,
    when=_uses("search"),
)
def search(run: Context, plan: Plan) -> StageResult:
    """The overrides that meet the gates. `replan` applies them, as it does for the saved config."""
    outcome = mixed_precision.search(plan, run.settings, run.inputs.source, run.inputs.data, run.device)
    summary = f"{outcome.findings.metrics['changed_layers']:.0f} layers changed, for {run.settings.search.objective}"
    return StageResult(summary, findings=outcome.findings, decisions=Decisions(overrides=outcome.overrides))


@stage(
    "search",
    settings=(*_REPLANNING, "allows_fallback"),
    samples=("calibration", "select", "fit"),
    inputs=("task",),
    decisions=("refined",),
    on_device=True,
    may_replan=True,
    when=_replans,
)
def replan(run: Context, plan: Plan) -> StageResult:
    """The plan with its `late` overrides and the default fallback."""
    outcome = mixed_precision.replan(plan, run.decisions.refined, run.settings, run.inputs.data, run.device)
    changed = len(run.settings.overrides) - len(run.settings.early_overrides) + len(outcome.overrides)
    return StageResult(f"{changed} ops at another precision", plan=outcome.plan, findings=outcome.findings)


@stage("train", settings=("train",), samples=("select", "fit"), on_device=True, when=_has_time_limit)
def budget(run: Context, plan: Plan) -> StageResult:
    """The number of steps that fit into `train.max_minutes`."""
    settings, data = run.settings.train, run.inputs.data
    steps = training.fit_to_budget(plan, data.fit, data.select, settings, run.device).steps
    return StageResult(f"{steps} steps in {settings.max_minutes:g} minutes", decisions=Decisions(train_steps=steps))


@stage(
    "train",
    settings=("train", "seed", "training_score"),
    samples=("select", "fit"),
    on_device=True,
    when=_uses("train"),
)
def train(run: Context, plan: Plan) -> StageResult:
    """Scales and weights after quantization-aware training (QAT)."""
    settings, data, curves = run.settings, run.inputs.data, TrainingCurves()
    history: list[tuple[int, dict[str, float]]] = []

    def on_step(step: int, metrics: dict[str, float]) -> None:
        history.append((step, metrics))
        curves.add(step, metrics)
        run.log_metrics(metrics, step)

    plan = training.train(
        plan,
        data.fit,
        data.select,
        settings.train,
        settings.seed,
        run.device,
        on_step,
        checkpoints=run.checkpoints(),
        evaluation=settings.eval,
    )
    summary = f"{settings.train.method}, {history[-1][0]} steps"
    return StageResult(summary, plan=plan, findings=curves.findings(), history=history)


@stage(
    "refine",
    settings=_PLANNING,
    samples=("calibration", "select"),
    on_device=True,
    when=lambda settings, decisions: bool(decisions.shares),
)
def share(run: Context, plan: Plan, other_plan: Plan, other_loaded: PreparedModel) -> StageResult:
    """For one of several graphs: the plan with an earlier graph's encodings, for the weights that both hold."""
    shared, findings = share_weights(plan, other_plan, other_loaded, run.settings, run.inputs.data, run.device)
    model = None if shared.model is plan.model else shared.model
    return StageResult(f"{findings.metrics['shared_weights']:.0f} weights", model, shared, findings=findings)


@stage("export", settings=("target", "export", "-export.encodings"), samples=("calibration",))
def export(run: Context, plan: Plan) -> StageResult:
    """`model.onnx`, `encodings.json` and what else the runtime takes."""
    findings = exporter.export(plan, run.settings.target, run.folder, run.settings.export, run.inputs.data.calibration)
    release_memory()  # The exported graph would otherwise stay in memory beside the sessions.
    summary = ", ".join(sorted(file.name for file in run.folder.iterdir()))
    return StageResult(summary, exported=run.folder, findings=findings)


@stage("verify", samples=("calibration",), inputs=("source.digest",))
def size(run: Context, plan: Plan, exported: Path) -> StageResult:
    """File sizes, and what stayed in float."""
    findings = Findings.merged(
        verification.measure_size(plan, run.inputs.source, exported / MODEL_FILE),
        verification.uncalibrated_branches(plan.model, run.inputs.data.calibration),
    )
    return StageResult(f"{findings.metrics['size_mb']:,.3f} MB", findings=findings)


@stage(
    "verify",
    settings=("target", *_SCORING),
    samples=("calibration", "verify"),
    inputs=("source.digest",),
    on_device=True,
    in_runtime=True,
    when=verifies,
)
def verify(run: Context, plan: Plan, exported: Path) -> StageResult:
    """The file's SQNR and scores, and the analysis for the report."""
    settings, inputs, samples = run.settings, run.inputs, run.inputs.data.verify
    reload = partial(load_model, inputs.source, inputs.probe, rewritten=settings.target.rewritten_ops)
    reference = None if inputs.has_float_weights else reload
    accuracy = verification.verify(
        plan, settings.target, inputs.source, exported / MODEL_FILE, samples, settings.eval, run.device, reference
    )
    branches = verification.unverified_branches(plan.model, inputs.data, run.device)
    return StageResult(f"{len(samples)} samples", findings=Findings.merged(accuracy, branches))


@stage(
    "verify",
    settings=("target", "verify.threads"),
    samples=("verify",),
    inputs=("source.digest",),
    in_runtime=True,
    is_timed=True,
    when=verifies,
)
def latency(run: Context, exported: Path) -> StageResult:
    """The file's latency beside the float model's."""
    threads, inputs = run.settings.verify.threads, run.inputs
    findings = verification.measure_latency(
        inputs.source, exported / MODEL_FILE, inputs.data.verify, threads, run.settings.target
    )
    return StageResult(f"{threads} thread{'s' * (threads > 1)}", findings=findings)
