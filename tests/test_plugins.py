"""Observers and refinements of the user's own, and plugins as Python objects."""

import dataclasses
import importlib
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import quantmill
from quantmill import InputError, plugins
from quantmill.settings import Settings, build
from quantmill.settings.keywords import settings_from_keywords
from tests.support.models import model_from, normal, weight

EXAMPLES = Path(__file__).parents[1] / "examples"
DATA = normal(160, 32)
QUICK = dict(refine="none", verify="none")


def linear():
    return model_from("g (float[N,32] x) => (float[N,8] y) { y = Gemm(x, w, b) }", w=weight(32, 8), b=normal(8))


def input_range(plan):
    [config] = plan.variable("x").dest_op_configs
    return float(config.scale) * (config.policy.qmax - config.policy.qmin)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_the_example_observer_sets_the_range_and_is_saved_by_its_path(example, tmp_path):
    observer = example("own_observer").sigma_clip
    result = quantmill.quantize(
        linear(), DATA, calibration=observer, calibration__width=2, output_dir=tmp_path, **QUICK
    )
    assert input_range(result.plan) == pytest.approx(2 * 2 * DATA.std(), rel=0.03)
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())["calibration"]
    assert saved == dict(method="custom", _target_="own_observer.sigma_clip", percentile=99.99, width=2)
    assert input_range(quantmill.prepare(linear(), DATA, calibration=saved, **QUICK)) == input_range(result.plan)
    assert quantmill.load_plan(tmp_path).origin.settings.calibration.arguments == {"width": 2}


def test_the_example_refinement_raises_the_sqnr_of_the_file(example, tmp_path):
    weights, data = weight(32, 8), DATA.copy()
    weights[0], data[:, 0] = 3 * np.abs(weights).max(), 0  # Outliers that no output depends on.
    model = model_from("g (float[N,32] x) => (float[N,8] y) { y = MatMul(x, w) }", w=weights)
    instance = example("own_refinement").ScaleSearch([1, 0.4])
    plain, refined, by_path = (
        quantmill.quantize(model, data, precision="w4a8", calibration="minmax", refine=refine, output_dir=tmp_path)
        for refine in ("none", instance, {"_target_": "own_refinement.ScaleSearch", "ratios": [1, 0.4]})
    )
    assert refined.metrics["custom_gain_db"] > 4
    assert by_path.metrics["sqnr_db"] == refined.metrics["sqnr_db"] > plain.metrics["sqnr_db"] + 4


def test_lambdas_closures_and_classes_serve_as_every_plugin(tmp_path):
    trained = []

    class Delegate(quantmill.LSQDelegator):
        def __init__(self, config, variable):
            super().__init__(config, variable)
            trained.append(variable.name)

    def shift_bias(plan, context):
        plan.tuned["b"] = plan.variable("b").value + 1
        return plan

    plan = quantmill.prepare(
        linear(),
        "unread",
        data__loader=lambda path: DATA,
        calibration=lambda histogram, policy, percentile: (-percentile / 20, percentile / 20),
        calibration__percentile=80,
        refine=shift_bias,
        search__floor_db=None,
    )
    assert input_range(plan) == pytest.approx(8)
    torch.testing.assert_close(plan.variable("b").value, torch.from_numpy(normal(8)) + 1)
    result = quantmill.export(
        plan,
        "unread",
        train={"method": "lsq", "steps": 1, "weights": Delegate},
        eval__score=lambda outputs, labels: outputs["y"].shape[1],
        output_dir=tmp_path,
    )
    assert trained == ["w"] and result.metrics["score"] == 8


@pytest.mark.parametrize("kind", ["observer", "refinement"])
def test_the_plugin_and_the_test_in_the_docs_run(kind, tmp_path, monkeypatch):
    page = (EXAMPLES.parent / "docs" / "extending" / f"{kind}.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    [test] = (item for name, item in vars(importlib.import_module(f"test_my_{kind}")).items() if name[:5] == "test_")
    test()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(calibration=lambda histogram, policy: None), "returned None. Return \\(low, high\\)"),
        (dict(calibration=lambda histogram, policy: (1, -1)), "returned \\(1, -1\\)"),
        (dict(calibration=lambda histogram, policy: (0, np.nan)), "returned \\(0, nan\\)"),
        (dict(calibration=lambda histogram, policy: 1 / 0), "failed with ZeroDivisionError.*test_plugins.py"),
        (
            dict(calibration=lambda histogram, policy: (0, 1), calibration__width=1),
            "unexpected keyword argument 'width'",
        ),
        (dict(calibration="mse", calibration__percentil=99), "no setting calibration.percentil. Did you mean perc"),
        (dict(calibration___target_="plain"), "Give a dotted path"),
        (dict(calibration___target_="absent.observer"), "cannot be imported"),
        (dict(refine=lambda plan, context: plan.tuned), "returned a dict. Return the plan"),
        (dict(refine="smoothquan"), "Did you mean smoothquant"),
    ],
)
def test_a_faulty_plugin_gets_one_message(settings, message):
    with pytest.raises(InputError, match=message):
        quantmill.prepare(linear(), DATA, **settings)


def test_an_alias_means_the_released_refinement():
    aliases = dict(smoothquant="smoothing", outlier_split="bypass", im2col="unfolding", float_fallback="sparing")
    for alias, released in (aliases | dict(cross_layer_equalization="equalization")).items():
        assert settings_from_keywords({"refine": alias}) == settings_from_keywords({"refine__method": released})


def test_only_an_importable_object_has_a_stable_digest():
    def digests(plugin):
        return plugins.code_digests(dataclasses.asdict(settings_from_keywords({"calibration": plugin})))

    assert digests(json.loads) == digests(json.loads) != digests(json.dumps)
    stateful = partial(json.loads)
    assert digests(stateful) != digests(stateful)


def test_code_that_was_edited_after_its_import_does_not_take_the_digest_of_the_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited_observer.py").write_text("def observe(histogram, policy): return 0, 1")
    module = importlib.import_module("edited_observer")
    file.write_text("def observe(histogram, policy): return 0, 100")
    stale = plugins.code_digest("calibration", plugins.name_of(module.observe))
    assert stale != plugins.code_digest("calibration", plugins.name_of(importlib.reload(module).observe))


def test_the_config_of_an_object_cannot_be_replayed_elsewhere(monkeypatch):
    saved = dataclasses.asdict(settings_from_keywords({"refine": lambda plan, context: plan}))
    monkeypatch.setattr(plugins, "_objects", {})  # As in a new process.
    with pytest.raises(InputError, match=r"refine._target_ was given as a Python object \(lambda\).*Pass the object"):
        plugins.code_digests(dataclasses.asdict(build(Settings, saved)))


def test_a_built_in_is_one_file_whose_name_is_known_without_importing_it(tmp_path):
    (tmp_path / "quantmill").mkdir()
    source = Path(quantmill.__file__).parent
    for item in source.iterdir():  # The package, with one more file in the observers' folder.
        if item.name not in ("stages", "plugins.py", "__pycache__"):
            (tmp_path / "quantmill" / item.name).symlink_to(item)
    (tmp_path / "quantmill" / "plugins.py").write_text((source / "plugins.py").read_text())
    (folder := tmp_path / "quantmill" / "stages" / "calibration").mkdir(parents=True)
    (folder / "unit.py").write_text(
        "from quantmill.settings.methods import OBSERVERS\n"
        "@OBSERVERS.register('unit', 'one')\n"
        "def unit(histogram, policy): return -1, 1\n"
    )
    program = """
import sys
from quantmill.flows.config.composition import settings_from
settings = settings_from({}, ["calibration=one", "refine=none"]).calibration
assert "torch" not in sys.modules and "quantmill.stages" not in sys.modules
print(settings.method, settings.instantiate("calibration", settings.method)(None, None))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout == "unit (-1, 1)\n", done.stderr
