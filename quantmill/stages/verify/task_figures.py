"""The scores of the float and the quantized model, and for a known task their agreement."""

import heapq
import math

import numpy as np

from quantmill.findings import Findings
from quantmill.metrics import Scorer, score_changes
from quantmill.metrics.comparison import disagreement
from quantmill.metrics.task import TaskScorer

_SHOWN = {"boxes": 6}
_SHOWN_OTHERWISE = 8
_INTERVAL = 2.5, 97.5
_BEARABLE = 1.0  # Points of the score.


def score_findings(before: Scorer, after: Scorer) -> Findings:
    findings = Findings(score_name=after.name, details={"chance_warning": before.chance_warning()})
    for prefix, scorer in (("float_", before), ("", after)):
        findings.metrics |= {prefix + name: value for name, value in scorer.result().items() if math.isfinite(value)}
    if before.result():
        changes = score_changes(before, after)
        findings.details["score"] = {
            "higher_is_better": after.higher_is_better,
            "units": after.units,
            "interval": None if changes is None else np.percentile(changes, _INTERVAL).tolist(),
        }
    if isinstance(before, TaskScorer) and isinstance(after, TaskScorer):
        _add_task(findings, before, after)
    return findings


def is_far_from_float(findings: Findings) -> bool:
    """For a known task. Answers may differ much at no cost to the score, so labels have the last word."""
    metrics, task = findings.metrics, findings.details["task"]
    if "score" in metrics and "float_score" in metrics:
        sign = 1 if findings.details["score"]["higher_is_better"] else -1
        if sign * (metrics["float_score"] - metrics["score"]) <= _BEARABLE:
            return False
    return bool(metrics["agreement"] < task["floor"])


def _add_task(findings: Findings, before: TaskScorer, after: TaskScorer) -> None:
    if (lost := disagreement(before, after)) is None:
        return
    changes, metrics = list(after.changes(before)), findings.metrics
    interval = None if lost.replicates is None else np.percentile(100 - lost.replicates, _INTERVAL).tolist()
    metrics["agreement"] = 100 - lost.points
    findings.details["task"] = {
        "kind": after.kind,
        "by": after.agreement_by,
        "floor": 100 - after.tolerance,
        "interval": interval,
        "changed": len(changes),
        "samples": heapq.nlargest(_SHOWN.get(after.kind, _SHOWN_OTHERWISE), changes, key=lambda item: item["change"]),
    }
    agreement = f"{metrics['agreement']:.1f} of 100{_in_words(interval, '.1f')}"
    note = f"The agreement with the float model's {after.kind}, by {after.agreement_by}, is {agreement}."
    if "score" in metrics and "float_score" in metrics:
        change = f"{metrics['score'] - metrics['float_score']:+.2f}"
        note = f"{after.name} changed by {change}{_in_words(findings.details['score']['interval'], '+.2f')}. {note}"
    else:
        note += " No labels were found for these samples: eval.labels or data.labels can name them." * (
            after.kind != "rankings"
        )
    findings.notes.append(note)
    if is_far_from_float(findings):
        findings.warnings.append(
            f"By {after.agreement_by}, the agreement with the float model is {metrics['agreement']:.1f}, under the "
            f"{100 - after.tolerance:g} at which about a point is lost. search=auto looks for a plan that keeps it."
        )


def _in_words(interval: list[float] | None, form: str) -> str:
    return (
        " (too few samples for an interval)"
        if interval is None
        else f" (95% interval {interval[0]:{form}} to {interval[1]:{form}})"
    )
