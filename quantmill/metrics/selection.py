"""Picks the metric that `eval.score` names, or the first that applies."""

from contextlib import suppress
from dataclasses import replace

from quantmill.data.checks import no_effect
from quantmill.data.samples import Samples
from quantmill.errors import InputError, require_choice
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import FunctionScorer, NotApplicable, Scorer
from quantmill.metrics.task import MissingPackage, TaskScorer
from quantmill.plugins import resolve
from quantmill.settings.data import METRICS, EvalSettings

_LABELS_FOR = {"boxes": "boxes", "masks": "masks", "text": "a text", "rankings": "relevance as numbers"}
_SCORE_OF = {"boxes": "map", "masks": "miou", "text": "wer"}


def make_scorer(evaluation: EvalSettings, samples: Samples, interface: Interface) -> Scorer | None:
    """Return a fresh scorer, or None if there is nothing to score. A score asked for by name must apply."""
    scorer = make_judge(evaluation, samples, interface)
    return None if isinstance(scorer, TaskScorer) and not scorer.is_labelled else scorer


def make_judge(evaluation: EvalSettings, samples: Samples, interface: Interface) -> Scorer | None:
    """As `make_scorer`, but also for a task without labels, whose answers are compared with the float model's."""
    try:
        return _pick(evaluation, samples, interface)
    except NotApplicable as reason:
        if evaluation.score == "auto":
            return None
        raise InputError(f"eval.score={evaluation.score} does not apply: {reason}. Use eval.score=auto.") from None


def find_task(evaluation: EvalSettings, samples: Samples, interface: Interface) -> TaskScorer | None:
    """For samples other than those that are verified, to which a named score need not apply."""
    with suppress(NotApplicable):
        if not evaluation.has_own_score and isinstance(scorer := _pick(evaluation, samples, interface), TaskScorer):
            return scorer
    return None


def scoring_warnings(evaluation: EvalSettings, samples: Samples, interface: Interface) -> list[str]:
    """Refuse a named score that cannot apply, and say why labels will go unused."""
    scorer, annotations = make_judge(evaluation, samples, interface), samples.source.annotations
    if isinstance(scorer, TaskScorer):
        if scorer.is_labelled or not (annotations or samples.has_labels):
            return []
        which = f"The labels in {annotations.origin}" if annotations else "The labels"
        return [f"{which} are not scored: {scorer.name} needs {_LABELS_FOR[scorer.kind]} for these samples."]
    if scorer is not None or evaluation.score == "none":
        return []
    own = "To score them your own way, name a function in eval.score."
    try:
        _pick(replace(evaluation, score=_SCORE_OF[annotations.kind]) if annotations else evaluation, samples, interface)
    except MissingPackage as reason:
        return [f"The task is not scored, as {reason}."]
    except NotApplicable as reason:
        if annotations or samples.has_labels:
            return [f"The labels{f' in {annotations.origin}' if annotations else ''} are not scored: {reason}. {own}"]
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
    reasons: list[NotApplicable] = []
    for _, name in sorted((rank, name) for name, rank in ranks.items() if rank is not None):
        is_task = isinstance(metric := METRICS[name], type) and issubclass(metric, TaskScorer)
        if is_task and not samples.source.discovers and samples.source.annotations is None:
            continue
        try:
            return _create(evaluation, name, samples, interface)
        except MissingPackage:
            raise
        except NotApplicable as reason:
            reasons += [] if is_task else [reason]
    raise reasons[0]


def _create(evaluation: EvalSettings, name: str, samples: Samples, interface: Interface) -> Scorer:
    metric = resolve("eval.score", name) if evaluation.has_own_score else METRICS[name]
    if isinstance(metric, type) and issubclass(metric, Scorer):
        if evaluation.has_own_score and metric.higher_is_better and not evaluation.higher_is_better:
            raise InputError(f"eval.higher_is_better is false, but {name} states the opposite. Set it in the class.")
        if issubclass(metric, TaskScorer):
            return metric.for_task(samples, interface, evaluation)
        return metric.create(samples, interface, strict=evaluation.score != "auto")
    traits = {"higher_is_better": evaluation.higher_is_better} if evaluation.has_own_score else METRICS.traits(name)
    return FunctionScorer(metric, name, traits.get("higher_is_better", True), samples.source)
