"""Picks the metric that `eval.score` names, or the first that applies."""

from dataclasses import replace

from quantmill.data.checks import no_effect
from quantmill.data.samples import Samples
from quantmill.errors import InputError, require_choice
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import FunctionScorer, NotApplicable, Scorer
from quantmill.plugins import resolve
from quantmill.settings.data import METRICS, EvalSettings


def make_scorer(evaluation: EvalSettings, samples: Samples, interface: Interface) -> Scorer | None:
    """Return a fresh scorer, or None if there is nothing to score. A score asked for by name must apply."""
    try:
        return _pick(evaluation, samples, interface)
    except NotApplicable as reason:
        if evaluation.score == "auto":
            return None
        raise InputError(f"eval.score={evaluation.score} does not apply: {reason}. Use eval.score=auto.") from None


def scoring_warnings(evaluation: EvalSettings, samples: Samples, interface: Interface) -> list[str]:
    """Refuse a named score that cannot apply, and say why labels will go unused."""
    if make_scorer(evaluation, samples, interface) is not None:
        return []
    if samples.has_labels:
        try:
            _pick(evaluation, samples, interface)
        except NotApplicable as reason:
            return [f"The labels are not scored: {reason}. To score them your own way, name a function in eval.score."]
    return [] if evaluation.output is None else [no_effect(["eval.output"], "runs with a score, which needs labels")]


def _pick(evaluation: EvalSettings, samples: Samples, interface: Interface) -> Scorer | None:
    if evaluation.output is not None:
        require_choice("eval.output", evaluation.output, [spec.name for spec in interface.outputs])
        interface = replace(interface, outputs=tuple(s for s in interface.outputs if s.name == evaluation.output))
    if evaluation.score == "none":
        return None
    if evaluation.score != "auto":
        return _create(evaluation, evaluation.score, samples, interface)
    ranks = {name: METRICS.traits(name).get("auto") for name in METRICS.names(aliases=False)}
    reasons = []
    for _, name in sorted((rank, name) for name, rank in ranks.items() if rank is not None):
        try:
            return _create(evaluation, name, samples, interface)
        except NotApplicable as reason:
            reasons.append(reason)
    raise reasons[0]


def _create(evaluation: EvalSettings, name: str, samples: Samples, interface: Interface) -> Scorer:
    metric = resolve("eval.score", name) if evaluation.has_own_score else METRICS[name]
    if isinstance(metric, type) and issubclass(metric, Scorer):
        if evaluation.has_own_score and metric.higher_is_better and not evaluation.higher_is_better:
            raise InputError(f"eval.higher_is_better is false, but {name} states the opposite. Set it in the class.")
        return metric.create(samples, interface, strict=evaluation.score != "auto")
    traits = {"higher_is_better": evaluation.higher_is_better} if evaluation.has_own_score else METRICS.traits(name)
    return FunctionScorer(metric, name, traits.get("higher_is_better", True))
