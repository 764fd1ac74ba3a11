import numpy as np
import pytest

from quantmill.data import Batch
from quantmill.metrics import score_changes
from quantmill.metrics.accuracy import Accuracy
from quantmill.metrics.perplexity import Perplexity
from quantmill.metrics.scorer import FunctionScorer
from quantmill.metrics.spearman import Spearman

RANDOM = np.random.default_rng(0)
CLASSES, TOKENS = RANDOM.integers(7, size=40), RANDOM.integers(9, size=(40, 5))


def by_sample(outputs, labels):
    return np.abs(outputs["y"][:, 0] - labels)


def by_batch(outputs, labels):
    return by_sample(outputs, labels).mean()


class Whole:
    def update(self, outputs, labels):
        pass

    def result(self):
        return 1.0


def scored(scorer, outputs, labels, tokens=None, batch=8):
    for start in range(0, len(outputs), batch):
        part = slice(start, start + batch)
        inputs = {} if tokens is None else {"ids": tokens[part]}
        scorer.update({"y": outputs[part]}, Batch(inputs, labels[part], len(outputs[part])))
    return scorer


def own(name):
    return FunctionScorer(globals()[name], name, True)


@pytest.mark.parametrize(
    ("make", "outputs", "labels"),
    [
        (lambda: Accuracy("y", True), RANDOM.normal(size=(40, 7)) + 2 * np.eye(7)[CLASSES], CLASSES),
        (lambda: Accuracy("y", True), RANDOM.normal(size=(40, 1)), CLASSES % 2),
        (lambda: Spearman("y", None, False), (CLASSES + RANDOM.normal(size=40)).round()[:, None], CLASSES),
        (lambda: Perplexity("y", "ids", None), RANDOM.normal(size=(40, 5, 9)), CLASSES),
        (lambda: own("by_sample"), RANDOM.normal(size=(40, 1)), CLASSES),
    ],
)
def test_a_replicate_is_the_score_of_the_samples_drawn(make, outputs, labels):
    drawn = np.random.default_rng(1).integers(40, size=40)
    replicate = scored(make(), outputs, labels, TOKENS).resampled(np.bincount(drawn, minlength=40)[None] * 1.0)
    assert replicate == pytest.approx([scored(make(), outputs[drawn], labels[drawn], TOKENS[drawn]).result()["score"]])


def test_the_changes_are_paired_and_repeatable():
    labels = np.zeros(400, int)
    before = np.arange(400) % 2
    after = before | (np.arange(400) < 80)  # Loses 40 answers of 400, and gains none.
    scorers = [scored(Accuracy("y", True), answers, labels) for answers in (before, after)]
    changes = score_changes(*scorers)
    assert changes.mean() == pytest.approx(-10, abs=0.2)
    assert changes.std() == pytest.approx(100 * np.sqrt(0.1 * 0.9 / 400), rel=0.1)
    assert np.array_equal(changes, score_changes(*scorers))
    assert not score_changes(scorers[0], scorers[0]).any()


@pytest.mark.parametrize(("name", "batch", "units"), [("by_batch", 8, 5), ("by_batch", 40, 1), ("Whole", 8, 0)])
def test_a_users_score_is_drawn_by_batch_or_not_at_all(name, batch, units):
    scorer = scored(own(name), np.ones((40, 1)), CLASSES, batch=batch)
    assert scorer.units == units
    assert (score_changes(scorer, scorer) is None) == (units < 2)
