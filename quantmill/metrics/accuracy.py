"""Top-1 and top-5 accuracy."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from quantmill.data.input_shapes import is_float
from quantmill.data.samples import Batch, Samples
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.metrics.scorer import SIGNIFICANCE, USUAL_CAUSE, NotApplicable, Scorer, probe_labels, values_per_sample
from quantmill.settings.data import METRICS

_PROBABILITY_SLACK = 0.01  # A quantized sigmoid may overshoot by a step.
_NO_CLASS = -1


def class_numbers(labels: np.ndarray) -> np.ndarray | None:
    """Return one class for each row of labels, plain or one-hot, or None if they are not classes."""
    if labels.dtype.kind not in "biuf" or (labels != np.round(labels.astype(np.float64))).any() or (labels < 0).any():
        return None
    flat = labels.reshape(len(labels), -1)
    if flat.shape[1] == 1:
        return flat[:, 0].astype(np.int64)
    return flat.argmax(1) if labels.ndim == 2 and (flat.sum(1) == 1).all() else None


@METRICS.register("top1", auto=1)
class Accuracy(Scorer):
    """Takes a score for each class, the class itself, or one logit or probability."""

    name = "top-1"

    def __init__(self, output: str, strict: bool) -> None:
        self.output, self._strict = output, strict
        self._truths: Counter[int] = Counter()
        self._hits: list[np.ndarray] = []  # By answer: top-1 (of a probability), top-1 of a logit, top-5.
        self._answers: tuple[Counter[int], ...] = Counter(), Counter()  # Read as a probability, and as a logit.
        self._classes = 0
        self._probabilities = True  # Until a lone output leaves [0, 1].
        self._mismatch: str | None = None

    @classmethod
    def create(cls, samples: Samples, interface: Interface, strict: bool) -> Scorer:
        truth = class_numbers(probe_labels(samples))
        if truth is None or samples.source.paired or samples.source.next_token:
            raise NotApplicable("the labels are not class numbers from 0")
        names, highest = samples.source.classes, int(truth.max())
        vectors = [(spec, count) for spec in interface.outputs if (count := values_per_sample(spec)) is not None]
        vectors += [(spec, 0) for spec in interface.outputs if strict and spec.shape is None]
        if not strict:
            vectors = [(spec, count) for spec, count in vectors if not _is_named_as_features(spec)]
        for spec, count in sorted(vectors, key=lambda pair: (pair[1] == 1, "logit" not in pair[0].name.lower())):
            classes = _classes(spec, count)
            if classes is None or (highest < classes and (strict or len(names) in (0, classes))):
                return cls(spec.name, strict=strict)
        if not vectors:
            raise NotApplicable("no output has one class, or one score for each class")
        if names:
            raise NotApplicable(
                f"they name {len(names)} classes, which cannot be matched to the output {vectors[0][0]} "
                "(give class numbers instead)"
            )
        raise NotApplicable(f"they reach {highest}, beyond the classes of the output {vectors[0][0]} (count from 0)")

    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        output, labels = np.asarray(batch.trim(outputs[self.output])), np.asarray(batch.labels)
        if output.ndim > 1 and labels.shape == (1, len(output)):  # The sample is itself a batch.
            labels = labels[0]
        truth = class_numbers(labels)
        rows = output.shape[0] if output.ndim else 1
        if truth is None or not output.size or (rows != len(truth) and (len(truth), output.ndim) != (1, 1)):
            self._mismatch = f"output '{self.output}' of shape {list(output.shape)} has no one answer for each label"
            if self._strict:
                raise InputError(f"eval.score=top1 does not apply: {self._mismatch}. Check eval.output and the labels.")
            self._truths[_NO_CLASS] += batch.count
            self._hits.append(np.zeros((batch.count, 3), bool))
            return
        self._truths.update(truth.tolist())
        *answers, in_top5 = self._predictions(output.reshape(len(truth), -1), truth)
        for counter, answer in zip(self._answers, answers, strict=True):
            counter.update(answer.tolist())
        self._hits.append(np.stack([*(answer == truth for answer in answers), in_top5], axis=1))

    def _predictions(self, scores: np.ndarray, truth: np.ndarray) -> list[np.ndarray]:
        """Return the predicted class, the same with a lone output read as a logit, and the top-5 hits."""
        if scores.shape[1] > 1:
            self._classes = scores.shape[1]
            # Ties go to the lower class, as with argmax; NaN sorts last.
            best = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :5]
            best[np.isnan(scores.astype(np.float64)).all(axis=1)] = _NO_CLASS
            return [best[:, 0], best[:, 0], (best == truth[:, None]).any(axis=1)]
        value = scores[:, 0]
        if scores.dtype.kind != "f":
            return [value, value, value == truth]
        self._probabilities &= bool((np.abs(value - 0.5) <= 0.5 + _PROBABILITY_SLACK).all())
        answers = [np.where(np.isnan(value), _NO_CLASS, value > threshold) for threshold in (0.5, 0.0)]
        return [*answers, answers[0] == truth]

    def _top1_and_top5(self) -> np.ndarray:
        return np.concatenate([np.zeros((0, 3), bool), *self._hits]).T[[0 if self._probabilities else 1, 2]]

    def result(self) -> dict[str, float]:
        top1, top5 = (100 * int(hits.sum()) / max(self.units, 1) for hits in self._top1_and_top5())
        return {"score": top1, **({"score_top5": top5} if self._classes > 5 else {})}

    @property
    def units(self) -> int:
        return self._truths.total()

    def resampled(self, times: np.ndarray) -> np.ndarray:
        return np.asarray(100 * (times @ self._top1_and_top5()[0]) / times.sum(axis=1))

    def chance_warning(self) -> str | None:
        if self._mismatch:
            return f"The score means nothing: {self._mismatch}. Set eval.output, or eval.score=none."
        if not (total := self.units):
            return None
        from scipy.special import bdtr  # The binomial distribution function.

        score, (chance, variance) = self.result()["score"] / 100, self._chance()
        # Within luck of chance (two standard errors, and half a sample), or a small part of the way to perfect.
        near = score <= chance + max(2 * math.sqrt(variance / total) + 0.5 / total, 0.05 * (1 - chance))
        # On few samples a good model is within luck of chance too. So one that is halfway to perfect must be ruled out.
        if not near or bdtr(round(score * total), total, (1 + chance) / 2) > SIGNIFICANCE:
            return None
        return (
            f"The float model's top-1 is {100 * score:.1f}, near chance ({100 * chance:.1f}). {USUAL_CAUSE} "
            "(mean, std, channel order, tokenizer); labels numbered differently from the model's classes are the next."
        )

    def _chance(self) -> tuple[float, float]:
        """Return the accuracy of the same answers in a random order, as in Cohen's kappa, and its variance a sample.

        For a model that always answers with the majority class, that is the share of this class.
        """
        if len(self._truths) == 1:  # Any order would score the same.
            chance = 1 / (self._classes or 2)
            return chance, chance * (1 - chance)
        answers = self._answers[0 if self._probabilities else 1]
        true, given = np.array([(count, answers[label]) for label, count in self._truths.items()]).T / self.units
        chance = float(true @ given)
        return chance, max(chance + chance**2 - float(true * given @ (true + given)), 0)


def _classes(spec: TensorSpec, answers: int) -> int | None:
    """One float decides between two classes. One integer is the class itself, and does not tell how many there are."""
    if answers == 1 and is_float(spec):
        return 2
    return answers if answers > 1 else None


def _is_named_as_features(spec: TensorSpec) -> bool:
    return any(word in spec.name.lower() for word in ("embed", "pooler", "hidden"))
