"""Quality gates: the exported file's metrics against `gate.*`."""

import math
from typing import Any

from quantmill.backends import backend_of
from quantmill.backends.qdq.versions import newest_loadable_opset
from quantmill.errors import InputError
from quantmill.findings import Findings
from quantmill.metrics import make_scorer
from quantmill.pipeline.inputs import Inputs
from quantmill.settings import GateSettings, Settings
from quantmill.stages.verify.evidence import all_flaws, evidence_warnings

_ROUNDING = 1e-9  # 80.4 - 79.4 is a drop of 1, and not of a little more.


class GateError(Exception):
    """The run finished and wrote its outputs, but missed a gate. `result` is what it would have returned."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def score_sign(settings: Settings, inputs: Inputs) -> int:
    """Return 1 if a higher score is better, -1 if a lower is, and 0 if there is no score."""
    if inputs.chat is not None:
        return -1  # Perplexity.
    scorer = make_scorer(settings.eval, inputs.data.verify, inputs.source.interface)
    if scorer is None:
        return 0
    return 1 if scorer.higher_is_better else -1


def require_measurable(settings: Settings, inputs: Inputs) -> None:
    """Refuse, before the work, a run whose file could not be measured as its settings ask."""
    if inputs.chat is not None:
        return
    if settings.gate.max_kl is not None:
        raise InputError("gate.max_kl is for chat models. Give a model's folder, or state gate.min_sqnr_db instead.")
    opset, is_run = settings.export.opset, "auto" in (settings.verify.method, settings.search.method)
    if opset is not None and is_run and opset > (newest := newest_loadable_opset()):
        raise InputError(
            f"export.opset is {opset}, and the ONNX Runtime here loads none above {newest}, so it could not check the "
            "file. Lower it, leave it out, or upgrade onnxruntime."
        )
    is_timed = settings.placement.verify is not None or backend_of(settings.target).can_time()
    if settings.gate.min_speedup is not None and not is_timed:
        raise InputError(
            f"gate.min_speedup cannot be judged, as the runtime of target={settings.target.name} is not here to be "
            "timed. Leave the gate out, or run where that runtime is."
        )
    if inputs.has_task:  # Without labels, the float model's answers stand in for them.
        return
    if settings.gate.max_drop is not None and not score_sign(settings, inputs):
        raise InputError(
            "gate.max_drop needs a score, and these samples give none. Add labelled data as eval.path, or state "
            "gate.min_sqnr_db instead."
        )
    searches_by_score = settings.search.method == "auto" and settings.gate.max_drop is not None
    if searches_by_score and make_scorer(settings.eval, inputs.data.select, inputs.source.interface) is None:
        raise InputError(
            "search=auto never sees eval.path, so for gate.max_drop it needs labels in data.path. Add them, or state "
            "gate.min_sqnr_db instead."
        )


def with_evidence(findings: Findings, inputs: Inputs) -> Findings:
    """Add the warnings about the inputs and, as the detail `flaws`, each reason why accuracy is not shown."""
    details = inputs.float_details | findings.details
    flaws = all_flaws(inputs.sample_flaws, details, inputs.source.path)
    warnings = [*evidence_warnings(flaws, details), *inputs.data.warnings]
    metrics = {"evidence_flaws": float(len(flaws))} if flaws else {}  # So that no script trusts the figures.
    findings_before = Findings(
        metrics, warnings, [*inputs.data.notes], details={"flaws": [flaw.cause for flaw in flaws]}
    )
    return Findings.merged(findings_before, findings)


def missed_gates(gate: GateSettings, findings: Findings, sign: int) -> list[str]:
    """Return a sentence for each gate that is missed. A figure that was not measured meets no gate."""
    metrics, objections = findings.metrics, _objections(gate, findings.details)
    scored = {"score", "float_score"} <= set(metrics)
    drop, dropped = sign * (metrics["float_score"] - metrics["score"]) if scored else None, "the drop"
    if not sign and "task" in findings.details:
        drop, dropped = 100 - metrics["agreement"], "the drop in agreement"
    figures = {
        "min_sqnr_db": (metrics.get("sqnr_db"), "the SQNR", " dB"),
        "max_drop": (drop, dropped, " points"),
        "min_speedup": (metrics.get("speedup"), "the speedup", "x"),
        "max_size_mb": (metrics.get("size_mb"), "the size", " MB"),
        "max_kl": (metrics.get("kl"), "the KL", ""),
    }
    missed = []
    for name, bound in gate.stated().items():
        value, what, unit = figures[name]
        if value is None or name in objections:
            cause = f", as {objections[name]}" if name in objections else ""
            missed.append(f"gate.{name}={bound:g} is missed: {what} could not be measured{cause}.")
            continue
        gap = bound - value if name.startswith("min_") else value - bound
        if gap > _ROUNDING or math.isnan(gap):
            missed.append(f"gate.{name}={bound:g} is missed by {gap:.3g}{unit}: {what} is {value:.4g}{unit}.")
    return missed


def _objections(gate: GateSettings, details: dict[str, Any]) -> dict[str, str]:
    """Return, by gate, why its figure is no evidence."""
    objections = {}
    if flaws := details.get("flaws"):
        objections = dict.fromkeys(("min_sqnr_db", "max_drop", "max_kl"), " and ".join(flaws))
    elif details.get("chance_warning"):
        objections["max_drop"] = "the score does not apply to these samples"
    timing = details.get("latency") or {}
    if timing.get("doubt") and (timing["interval"] or [0])[0] < (gate.min_speedup or 0):
        objections["min_speedup"] = timing["doubt"]
    return objections
