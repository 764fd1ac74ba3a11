"""A metric from outside the package."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score, top_k_accuracy_score

import quantmill
from quantmill.pipeline.inputs import open_inputs
from quantmill.pipeline.stages import STAGES
from quantmill.pipeline.state import RunState
from quantmill.settings.keywords import settings_from_keywords
from quantmill.tasks.cache.results import cache_key
from tests.metrics.test_scores import scored
from tests.support.models import model_from, normal, run, weight

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = model_from("g (float[N,8] x) => (float[N,4] y) { y = MatMul(x, w) }", w=weight(8, 4))
DATA = {"x": normal(60, 8, seed=1), "labels": np.arange(60) % 4}


@pytest.mark.parametrize(
    ("name", "as_object", "expected"),
    [
        ("top2", False, lambda logits: top_k_accuracy_score(DATA["labels"], logits, k=2)),
        ("MacroF1", True, lambda logits: f1_score(DATA["labels"], logits.argmax(1), average="macro")),
    ],
)
def test_the_example_scores_the_float_model_and_the_exported_file(name, as_object, expected, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    score = getattr(importlib.import_module("own_metric"), name) if as_object else f"own_metric.{name}"
    settings = dict(calibration="minmax", refine="none", eval__score=score, output_dir=tmp_path)
    result = quantmill.quantize(MODEL, normal(64, 8, seed=2), eval=DATA, **settings)
    for key, network in (("float_score", MODEL), ("score", result.model_path)):
        assert result.metrics[key] == pytest.approx(100 * expected(run(network, {"x": DATA["x"]})[0]))


def test_an_edit_of_the_metric_changes_the_keys_of_search_and_verify(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def keys(edit):
        (tmp_path / "edited.py").write_text((EXAMPLES / "own_metric.py").read_text() + edit)
        os.utime(tmp_path / "edited.py", (0, 0))  # As if it had been saved before this process began.
        sys.modules.pop("edited", None)
        settings = settings_from_keywords({"eval__score": "edited.top2"})
        state = RunState(None, settings, open_inputs(settings, tmp_path, MODEL, DATA))
        return {name: cache_key(STAGES[name], state, []) for name in ("calibrate", "refine", "search", "verify")}

    before, again, after = keys(""), keys(""), keys("# edited\n")
    assert before == again
    assert {name for name in before if before[name] != after[name]} == {"search", "verify"}


def test_a_built_in_metric_can_be_named_as_the_users_own():
    scorer = scored(np.eye(3), [0, 1, 1], score="quantmill.metrics.accuracy.Accuracy")
    assert scorer.result() == {"score": pytest.approx(200 / 3)}
