import numpy as np
import pytest
from scipy.stats import spearmanr

from quantmill.errors import InputError
from quantmill.metrics import make_scorer
from quantmill.settings import EvalSettings
from tests.data.builders import in_order, model, opened, spec


def scored(answers, labels, *, batch="n", **evaluation):
    """Score a model that answers sample k with answers[k]."""
    answers = np.asarray(answers)
    output = spec("y", batch, *answers.shape[1:], dtype=answers.dtype.name)
    interface = model(spec("x", batch, dtype="int64"), outputs=[output])
    samples = in_order(interface, source={"x": np.arange(len(answers)), "labels": labels})
    scorer = make_scorer(EvalSettings(**evaluation), samples, interface)
    for part in samples.batches() if scorer else ():
        scorer.update({"y": answers[part.inputs["x"]]}, part)
    return scorer


def closeness(outputs, labels):
    return 100 - np.abs(outputs["y"] - labels)


def nothing(outputs, labels):
    return None


class Largest:
    most = 0

    def update(self, outputs, labels):
        self.most = max(self.most, outputs["y"].max())

    def result(self):
        return self.most


@pytest.mark.parametrize("batch", ["n", 3])
@pytest.mark.parametrize("labels", [[0, 4, 5, 0], [[0], [4], [5], [0]], np.eye(8)[[0, 4, 5, 0]], [0.0, 4.0, 5.0, 0.0]])
def test_top_1_and_top_5(labels, batch):
    scorer = scored(np.tile(-np.arange(8.0), (4, 1)), labels, batch=batch)
    assert (scorer.name, scorer.higher_is_better, scorer.result()) == ("top-1", True, {"score": 50, "score_top5": 75})


@pytest.mark.parametrize(
    "answers",
    [
        [1, 0, 1, 1],
        [[2.0], [-3.0], [0.2], [0.1]],
        [0.9, 0.4, 0.6, 0.7],
        [[0.0, 1.0], [1.0, 1.0], [0.0, 1.0], [np.nan, np.nan]],
        np.array([[0, 9], [9, 0], [0, 200], [3, 4]], np.uint8),
    ],
)
def test_a_class_a_logit_a_probability_or_two_scores(answers):
    assert scored(answers, [1, 0, 1, 0]).result() == {"score": 75}


def test_a_score_near_chance_blames_preprocessing():
    random = np.random.default_rng(0)
    labels = random.integers(0, 10, 200)
    assert "Wrong preprocessing" in scored(random.random((200, 10)), labels).chance_warning()
    assert scored(np.eye(10)[labels] + 2 * random.random((200, 10)), labels).chance_warning() is None
    assert "Wrong preprocessing" in scored(np.ones(200), random.random(200)).chance_warning()


def test_always_answering_with_the_majority_class_is_chance():
    labels = (np.arange(200) < 20).astype(int)
    assert "top-1 is 90.0, near chance (90.0)" in scored(np.eye(2)[labels * 0], labels).chance_warning()
    assert "near chance (90.0)" in scored(np.full(200, -3.0), labels).chance_warning()
    # It finds every rare case, at the price of a lower accuracy than the majority class has.
    assert scored(np.eye(2)[(np.arange(200) < 50).astype(int)], labels).chance_warning() is None
    assert scored(np.eye(2)[labels * 0], labels * 0).chance_warning() is None


@pytest.mark.parametrize(
    ("classes", "samples", "skill", "least", "most"),
    [
        (2, 3, 0.8, 0, 1),
        (2, 8, 0.8, 0, 1),
        (10, 4, 0.7, 0, 1),
        (2, 32, 0.7, 0, 1),
        (2, 200, 0, 46, 50),
        (10, 32, 0, 46, 50),
    ],
)
def test_a_guessing_model_is_near_chance_and_a_good_one_on_few_samples_is_not(classes, samples, skill, least, most):
    random, warned = np.random.default_rng(0), 0
    for _ in range(50):
        labels, guesses = random.integers(0, classes, (2, samples))
        answers = np.where(random.random(samples) < skill, labels, guesses)
        warned += scored(np.eye(classes)[answers], labels).chance_warning() is not None
    assert least <= warned <= most


def test_one_number_against_real_labels_gives_spearman_with_ties():
    random = np.random.default_rng(0)
    labels = random.integers(0, 5, 50) / 2
    answers = np.round(labels + random.normal(size=50))
    assert scored(answers, labels).result()["score"] == pytest.approx(100 * spearmanr(answers, labels).statistic)


@pytest.mark.parametrize("labels", [[0, 1, 10], [0, -1, 1], [0.5, 1, 2], ["a", "b", "c"], np.ones((3, 4, 4), int)])
def test_labels_that_auto_cannot_use_only_warn(labels):
    interface, source = model(spec("x", "n", 2)), {"x": np.eye(3, 2), "labels": labels}
    split = opened(interface, source=source)
    assert make_scorer(EvalSettings(), split.verify, interface) is None
    assert "The labels are not scored" in split.warnings[-1]
    with pytest.raises(InputError, match="top1 does not apply"):
        opened(interface, source=source, evaluation=EvalSettings(score="top1"))


def test_no_labels_or_no_wish_means_no_score():
    interface = model(spec("x", "n", 2))
    assert make_scorer(EvalSettings(), in_order(interface, source=np.eye(2)), interface) is None
    assert scored(np.eye(2), [0, 1], score="none") is None


def test_the_output_is_picked_by_shape_or_by_name():
    interface = model(spec("x", "n", 2), outputs=[spec("map", "n", 4, 4), spec("a", "n", 2), spec("b", "n", 2)])
    samples = in_order(interface, source={"x": np.eye(2), "labels": [0, 1]})
    for output, expected in [(None, 100), ("b", 0)]:
        scorer = make_scorer(EvalSettings(output=output), samples, interface)
        scorer.update({"a": np.eye(2), "b": 1 - np.eye(2)}, next(samples.batches()))
        assert scorer.result()["score"] == expected
    with pytest.raises(InputError, match="Did you mean map"):
        make_scorer(EvalSettings(output="mapp"), samples, interface)


def test_perplexity_from_arrays_of_tokens():
    interface = model(spec("ids", "n", "t", dtype="int64"), outputs=[spec("logits", "n", "t", 20)])
    samples = in_order(interface, source=np.arange(12).reshape(3, 4))
    scorer = make_scorer(EvalSettings(), samples, interface)
    scorer.update({"logits": np.zeros((3, 4, 20), np.float16)}, next(samples.batches()))
    assert scorer.result() == {"score": pytest.approx(20)}
    assert "tokenizer" in scorer.chance_warning()
    scorer.update({"logits": np.full((3, 4, 20), np.nan)}, next(samples.batches()))
    assert 1e30 < scorer.result()["score"] < np.inf


def test_the_users_function_is_averaged_over_real_samples():
    scorer = scored([1.0, 2, 3, 10], [0, 0, 0, 0], batch=3, score=f"{__name__}.closeness", higher_is_better=False)
    assert (scorer.name, scorer.higher_is_better, scorer.result()) == ("closeness", False, {"score": 96})
    assert scored([1.0, 7, 3, 2], [0] * 4, batch=3, score=f"{__name__}.Largest").result() == {"score": 7}
    with pytest.raises(InputError, match="returned None"):
        scored([1.0], [0], score=f"{__name__}.nothing")


def test_the_users_score_is_part_of_the_verify_digest_only():
    plain, own = (
        opened(model(spec("x", "n", 16)), source=np.eye(16), evaluation=EvalSettings(score=score))
        for score in ("auto", f"{__name__}.closeness")
    )
    assert plain.fit.digest == own.fit.digest
    assert plain.verify.digest != own.verify.digest
