"""Picks the score that suits the labels and the model's outputs."""

import math
from dataclasses import replace

import numpy as np

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.samples import Samples
from quantmill.data.token_roles import embedding, rank, token_logits, token_roles
from quantmill.data.unused import no_effect
from quantmill.errors import InputError, require_choice
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.metrics.accuracy import Accuracy, class_numbers
from quantmill.metrics.perplexity import Perplexity
from quantmill.metrics.scorer import Scorer, UserScorer
from quantmill.metrics.spearman import Spearman
from quantmill.settings.data import SCORES, EvalSettings

_LABELS_PROBED = 256
_TEXTS_PROBED = 16


class _Unsuitable(Exception):
    """Says why a score does not apply."""


def make_scorer(evaluation: EvalSettings, samples: Samples, interface: Interface) -> Scorer | None:
    """Return a fresh scorer, or None if there is nothing to score. A score asked for by name must apply."""
    try:
        return _pick(evaluation, samples, interface)
    except _Unsuitable as reason:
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
        except _Unsuitable as reason:
            return [f"The labels are not scored: {reason}. To score them your own way, name a function in eval.score."]
    return [] if evaluation.output is None else [no_effect(["eval.output"], "runs with a score, which needs labels")]


def _pick(evaluation: EvalSettings, samples: Samples, interface: Interface) -> Scorer | None:
    if evaluation.output is not None:
        require_choice("eval.output", evaluation.output, [spec.name for spec in interface.outputs])
        interface = replace(interface, outputs=tuple(s for s in interface.outputs if s.name == evaluation.output))
    if evaluation.score not in SCORES:
        return UserScorer(evaluation.score, evaluation.higher_is_better)
    if evaluation.score == "none":
        return None
    builders = {"top1": _accuracy, "spearman": _spearman, "perplexity": _perplexity}
    if evaluation.score != "auto":
        return builders[evaluation.score](samples, interface, True)
    reasons = []
    for build in builders.values():
        try:
            return build(samples, interface, False)
        except _Unsuitable as reason:
            reasons.append(reason)
    raise reasons[0]


def _some_labels(samples: Samples) -> np.ndarray:
    """Return labels from all over the selection."""
    if not samples.has_labels or not len(samples):
        raise _Unsuitable("the data has no labels")
    step = math.ceil(len(samples) / _LABELS_PROBED)
    found = [np.asarray(samples.source.label(int(index))) for index in samples.indices[::step]]
    if not samples.source.stackable and found[0].ndim == 1 and len({label.size for label in found} | {1}) > 1:
        together = np.concatenate([label.ravel() for label in found])
        first = samples.source.read(int(samples.indices[0])).inputs[samples.interface.inputs[0].name]
        if first.ndim == rank(samples.interface.inputs[0]) and first.shape[:1] == found[0].shape:
            return together  # Each sample is itself a batch.
    if len({label.shape for label in found}) > 1:
        raise _Unsuitable("the labels differ in shape")
    return np.stack(found)


def _answers(spec: TensorSpec) -> int | None:
    """Return how many values an output has for each sample: 0 if that is open, None if they form no vector."""
    if spec.shape is None or spec.dtype == "object":
        return None
    sizes = [fixed(size) for size in spec.shape[1:] if size != 1]
    if len(sizes) > 1 or (sizes and not is_float(spec) and spec.dtype not in ("uint8", "int8")):
        return None
    return (sizes[0] or 0) if sizes else 1


def _classes(spec: TensorSpec, answers: int) -> int | None:
    """One float decides between two classes. One integer is the class itself, and does not tell how many there are."""
    if answers == 1 and is_float(spec):
        return 2
    return answers if answers > 1 else None


def _is_named_as_features(spec: TensorSpec) -> bool:
    return any(word in spec.name.lower() for word in ("embed", "pooler", "hidden"))


def _accuracy(samples: Samples, interface: Interface, asked: bool) -> Scorer:
    truth = class_numbers(_some_labels(samples))
    if truth is None or samples.source.paired or samples.source.next_token:
        raise _Unsuitable("the labels are not class numbers from 0")
    names, highest = samples.source.classes, int(truth.max())
    vectors = [(spec, count) for spec in interface.outputs if (count := _answers(spec)) is not None]
    vectors += [(spec, 0) for spec in interface.outputs if asked and spec.shape is None]
    if not asked:
        vectors = [(spec, count) for spec, count in vectors if not _is_named_as_features(spec)]
    for spec, count in sorted(vectors, key=lambda pair: (pair[1] == 1, "logit" not in pair[0].name.lower())):
        classes = _classes(spec, count)
        if classes is None or (highest < classes and (asked or len(names) in (0, classes))):
            return Accuracy(spec.name, strict=asked)
    if not vectors:
        raise _Unsuitable("no output has one class, or one score for each class")
    if names:
        raise _Unsuitable(
            f"they name {len(names)} classes, which cannot be matched to the output {vectors[0][0]} "
            "(give class numbers instead)"
        )
    raise _Unsuitable(f"they reach {highest}, beyond the classes of the output {vectors[0][0]} (count from 0)")


def _spearman(samples: Samples, interface: Interface, asked: bool) -> Scorer:
    labels, mask = _some_labels(samples), token_roles(interface).get("mask")
    if samples.source.classes or labels.dtype.kind == "U":
        raise _Unsuitable("the labels are names, which have no order")
    if samples.source.paired:
        spec = embedding(interface) or interface.outputs[0]
        if rank(spec) in (2, 3):
            return Spearman(spec.name, mask.name if mask else None, paired=True)
    elif labels.size == len(labels):
        for spec in interface.outputs:
            if is_float(spec) and (_answers(spec) == 1 or (asked and spec.shape is None)):
                return Spearman(spec.name, None, paired=False)
    raise _Unsuitable("it needs a table of sentence pairs and an embedding, or one number for each label")


def _perplexity(samples: Samples, interface: Interface, asked: bool) -> Scorer:
    roles = token_roles(interface)
    if "ids" not in roles or not len(samples):
        raise _Unsuitable("the model takes no tokens")
    tokens = [samples.source.read(int(index)).inputs[roles["ids"].name] for index in samples.indices[:_TEXTS_PROBED]]
    spec = token_logits(interface, max(int(row.max(initial=0)) for row in tokens) + 1)
    if asked:
        spec = spec or next((spec for spec in interface.outputs if is_float(spec) and rank(spec) in (3, None)), None)
    # Segment numbers mark an encoder, which sees the token that it is asked to predict.
    elif not (samples.source.next_token or (samples.source.raw_values and "types" not in roles)):
        spec = None
    if spec is None or rank(roles["ids"]) not in (2, None):
        raise _Unsuitable("no output has a logit for each token of the vocabulary")
    return Perplexity(spec.name, roles["ids"].name, roles["mask"].name if "mask" in roles else None)
