"""What to try next, drawn from the run's own findings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from quantmill.errors import InputError
from quantmill.findings import some_of
from quantmill.settings import Override, Precision
from quantmill.settings.run import POOR_SQNR_DB
from quantmill.stages.report.commands import overrides_word, pattern_for
from quantmill.stages.report.run import Run
from quantmill.stages.report.verdict import is_poor, latency_reading, score_reading

_MAX_RAISED = 3
_MIN_SHARE = 0.1  # Of the error, for a layer to be worth an override of its own.
_MAX_OVERRIDES = 40  # A list replaces the config's, so it must repeat them all.
_AMPLE_SQNR_DB = 35.0
_WORTHWHILE_DB = 3.0


@dataclass(frozen=True)
class Advice:
    title: str
    why: str
    words: tuple[str, ...] = ()  # Overrides. There are none where the user must bring something.


def advise(run: Run) -> list[Advice]:
    if not run.is_verified:
        return [Advice("Verify the file", "Its accuracy and speed are unknown until then.", ("verify=auto",))]
    if "graphs" in run.findings.details:
        return [*_search(run), *_evidence(run)]
    # Where the runtime adds most of the error, what the simulation blames is beside the point.
    simulated = [] if "departure" in run.findings.details else [*_layers(run), *_methods(run)]
    replanning = [*_saturation(run), *_search(run), *simulated, *_smaller(run)]
    if run.settings.export.encodings is not None:  # While it is set, no setting of the plan is read.
        replanning = [replace(item, words=(*item.words, "export.encodings=null")) for item in replanning]
    return [*replanning, *_evidence(run)]


def _lacks_accuracy(run: Run) -> bool:
    score = score_reading(run)
    scores_lower = score is not None and score.tone == "warn"
    return is_poor(run) or scores_lower or bool(run.misses("min_sqnr_db") or run.misses("max_drop"))


def _can_run(run: Run, precision: str) -> bool:
    try:
        replace(run.settings, precision=precision)
    except InputError:
        return False
    return precision != run.settings.precision


def _search(run: Run) -> Iterator[Advice]:
    settings, sqnr_db = run.settings, run.findings.metrics["sqnr_db"]
    if run.findings.details.get("search", {}).get("kind") == "search":
        return
    has_task = "task" in run.findings.details
    if run.missed and settings.gate.max_drop is not None and not (has_task or run.data.select.has_labels):
        yield Advice("Let the search meet the gates", "For gate.max_drop, search=auto needs labels in data.path.")
    elif run.missed:
        by_size = ("search.objective=size",) if run.misses("max_size_mb") else ()
        why = f"It looks for the {'smallest' if by_size else 'fastest'} mix of precisions that meets them."
        yield Advice("Let the search meet the gates", why, ("search=auto", *by_size))
    elif has_task and _lacks_accuracy(run):
        points = 1 if "score" in run.findings.metrics else 100 - run.findings.details["task"]["floor"]
        why = f"The search looks for the fastest mix of precisions that keeps the {run.findings.score_name}."
        yield Advice("Say what you need", why, ("search=auto", f"gate.max_drop={points:g}"))
    elif _lacks_accuracy(run):
        goal = math.ceil(max(sqnr_db + _WORTHWHILE_DB, POOR_SQNR_DB))
        why = f"The search looks for the fastest mix of precisions that reaches {goal} dB."
        yield Advice("Say what you need", why, ("search=auto", f"gate.min_sqnr_db={goal}"))


def _saturation(run: Run) -> Iterator[Advice]:
    if remedy := run.findings.details.get("saturation_remedy"):
        why = "The 8-bit kernels of this processor saturate on full-range weights. This keeps their sums in range."
        yield Advice("If you serve on processors without VNNI", why, (remedy,))


def _layers(run: Run) -> Iterator[Advice]:
    found = run.findings.details.get("sensitivity", {"layers": []})
    raised: dict[str, str] = {}
    layers: list[dict[str, Any]] = []
    for layer in found["layers"][:_MAX_RAISED]:
        more = _higher_precisions(run, layer) | raised
        leaves_a_layer = sum(precision == "float" for precision in more.values()) < found["weighted"]
        if layer["share"] >= _MIN_SHARE and leaves_a_layer:
            raised, layers = more, [*layers, layer]
    if not layers or len(run.settings.overrides) + len(raised) > _MAX_OVERRIDES:
        return
    share, names = sum(layer["share"] for layer in layers), [layer["name"] for layer in layers]
    others = " An activation gets more bits in the ops on both sides of it." * bool(raised.keys() - names)
    added = [Override(pattern_for(name), precision=precision, late=True) for name, precision in raised.items()]
    yield Advice(
        f"For more accuracy, give the most sensitive layer{'s' * (len(layers) > 1)} more bits",
        f"Simulated, {share:.0%} of the error comes from {some_of(names)}.{others} It may cost speed or size.",
        (overrides_word([*run.settings.overrides, *added]),),
    )


def _higher_precisions(run: Run, layer: dict[str, Any]) -> dict[str, str]:
    """Return the precisions, by op, that relieve the layer's larger error."""
    now = Precision.parse(run.settings.precision)
    if layer["weights"] > 0.5:
        names, wanted = [layer["name"]], _with_8_bit_weights(now) if layer["bits"] < 8 else "float"
    else:
        names, wanted = layer["rounded_by"], "w8"
    return dict.fromkeys(names, wanted if _can_run(run, wanted) else "float")


def _with_8_bit_weights(precision: Precision) -> str:
    if precision.is_float8:
        return "fp8"
    return f"w8a{precision.activation_bits}" if precision.activation_bits else "w8"


def _methods(run: Run) -> Iterator[Advice]:
    settings, found = run.settings, run.findings.details.get("sensitivity")
    if not _lacks_accuracy(run):
        return
    if settings.refine.method == "none":
        yield Advice("Refine", "Each refinement is kept only if it helps on held-out samples.", ("refine=auto",))
    if found and found["layers"]:
        side = "weights" if found["weights"] > 0.5 else "activations"
        now, share = Precision.parse(settings.precision), max(found["weights"], 1 - found["weights"])
        if side == "weights":
            wider = [_with_8_bit_weights(now)]
        else:
            bits = [f"a{bits}" for bits in (8, 16) if bits > (now.activation_bits or 16)]
            wider = [f"w{now.weight_bits}{suffix}" for suffix in (*bits, "")]
        if precision := next((item for item in wider if _can_run(run, item)), None):
            why = f"Simulated, {share:.0%} of the error comes from quantizing them."
            yield Advice(f"Give the {side} more bits", why, (f"precision={precision}",))
    if settings.train.method == "none":
        why = "QAT distils the float model, at the same size and speed. It needs no labels, but takes time."
        yield Advice("Train", why, ("train=lsq",))


def _smaller(run: Run) -> Iterator[Advice]:
    sqnr_db, now = run.findings.metrics["sqnr_db"], Precision.parse(run.settings.precision)
    narrower = "w4a8" if now.activation_bits else "w4"
    has_room = sqnr_db > _AMPLE_SQNR_DB and not _lacks_accuracy(run)
    if now.weight_bits > 4 and (has_room or run.misses("max_size_mb")) and _can_run(run, narrower):
        why = f"They take half the room, and cost accuracy. The output SQNR is now {sqnr_db:.0f} dB."
        yield Advice("For a smaller file, try 4-bit weights", why, (f"precision={narrower}",))
    if latency_reading(run).tone == "warn" and now.activation_bits and _can_run(run, f"w{now.weight_bits}"):
        why = "Quantized activations gain no speed here, so they only add error. For speed alone, keep the float model."
        yield Advice("Quantize only the weights", why, (f"precision=w{now.weight_bits}",))


def _evidence(run: Run) -> Iterator[Advice]:
    score, sqnr_db = score_reading(run), run.findings.metrics["sqnr_db"]
    if score is None:
        yield Advice("Score it on your task", "Give labelled samples as eval.path, or a function as eval.score.")
    elif score.needs_samples:
        yield Advice("Verify on more samples", "Four times as many in eval.path halve the score's interval.")
    if not run.settings.gate.stated() and not _lacks_accuracy(run):
        why = "A later run that falls more than 1 dB short of this one then fails, and registers nothing."
        gate = f"gate.min_sqnr_db={math.floor(10 * sqnr_db - 10) / 10}"
        yield Advice("Hold later runs to this result", why, (gate,))
