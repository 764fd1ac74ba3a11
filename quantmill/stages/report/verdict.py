"""What the metrics amount to, in words."""

import math
from dataclasses import dataclass

from quantmill.settings.run import POOR_KL, POOR_SQNR_DB
from quantmill.stages.report.run import Run
from quantmill.stages.verify.stopwatch import MIN_REAL_SPEEDUP
from quantmill.stages.verify.task_figures import is_far_from_float

_FEWEST_UNITS = 30  # A bootstrap of fewer gives intervals that are too narrow.
_NEGLIGIBLE = 0.01  # Of the float score, where no gate says what matters.


@dataclass(frozen=True)
class Reading:
    tone: str  # good, warn, bad or plain.
    text: str
    needs_samples: bool = False


def verdict(run: Run) -> Reading:
    stated, score = len(run.settings.gate.stated()), score_reading(run)
    if run.missed:
        return Reading("bad", "Misses its gate" if stated == 1 else f"Misses {len(run.missed)} of {stated} gates")
    if not run.is_verified:
        return Reading("plain", "Not verified")
    if run.findings.details.get("flaws"):
        return Reading("warn", "Accuracy could not be verified")
    if stated:
        return Reading("good", {1: "Meets its gate", 2: "Meets both gates"}.get(stated, f"Meets all {stated} gates"))
    metrics = run.findings.metrics
    if metrics["kl"] > POOR_KL if run.is_chat else is_poor(run):
        return Reading("warn", "Far from the float model")
    if score is not None and score.tone == "warn":
        return Reading("warn", "Scores below the float model")
    if metrics["speedup"] < 1 if run.is_chat else latency_reading(run).tone == "warn":
        return Reading("warn", "Close to the float model, but slower")
    if metrics["size_ratio"] < 1:
        return Reading("warn", "Close to the float model, but larger")
    return Reading("good", "Close to the float model")


def is_poor(run: Run) -> bool:
    """By the task's own figure, where there is one."""
    findings = run.findings
    return is_far_from_float(findings) if "task" in findings.details else findings.metrics["sqnr_db"] < POOR_SQNR_DB


def score_reading(run: Run) -> Reading | None:
    metrics, score = run.findings.metrics, run.findings.details.get("score")
    if not {"score", "float_score"} <= metrics.keys():
        return None
    if run.findings.details.get("flaws"):
        return Reading("plain", "This score is no evidence: see the warnings.")
    if not score or score["interval"] is None:
        return Reading("plain", "No interval: this score is not given sample by sample.")
    least, most = sorted(-end if score["higher_is_better"] else end for end in score["interval"])  # Of the loss.
    size, allowed = abs(metrics["float_score"]), run.settings.gate.max_drop
    negligible = 1.0 if "task" in run.findings.details else _NEGLIGIBLE * size  # A good WER is near 0.
    bearable = allowed if allowed is not None and allowed > 0 else negligible
    # The rule of three: what harms fewer than 3 samples in n may well harm none of those at hand.
    unseen = 3 / score["units"] * size
    if score["units"] < _FEWEST_UNITS:
        return Reading("plain", "Too few samples to tell whether the score changed.", needs_samples=True)
    if most < 0:
        return Reading("good", "The gain is more than chance.")
    if least > 0:
        if most <= bearable:
            return Reading("plain", "The loss is small, but more than chance.")
        return Reading("warn", "The loss is more than chance.")
    if most > bearable or unseen > bearable:
        text = f"Too few samples to tell: a loss of over {bearable:.2g} cannot be ruled out."
        return Reading("plain", text, needs_samples=True)
    return Reading("good", f"No change beyond chance, and a loss of over {bearable:.2g} is unlikely.")


def latency_reading(run: Run) -> Reading:
    timing = run.findings.details.get("latency")
    if timing is None:
        return Reading("plain", "Not measured.")
    if not run.settings.target.integer_kernels:
        return Reading("plain", "This target is for measuring accuracy, and is not meant to be fast.")
    low, high = timing["interval"] or (0, math.inf)
    if high < 1:
        return Reading("warn", "Slower, by more than the noise.")
    if timing["doubt"]:
        return Reading("plain", f"Not to be trusted, as {timing['doubt']}.")
    if low >= MIN_REAL_SPEEDUP:
        return Reading("good", "Faster, by more than the noise.")
    return Reading("plain", "No clear difference.")
