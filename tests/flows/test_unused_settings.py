"""A setting that the user gives, and that will have no effect, is warned of."""

import pytest

import quantmill
from quantmill.flows.config.composition import compose_settings, composing
from quantmill.flows.config.session import Sources, hydra_session
from quantmill.flows.sweep.plan import plan_trials, some_trials
from quantmill.settings.saved_config import as_yaml
from quantmill.settings.unused import warn_of_unused
from tests.flows.command import Command
from tests.support.models import images, residual_cnn


@pytest.fixture
def warnings_of(caplog):
    def warnings(line, file=None, runs=lambda overrides: [compose_settings(overrides)], multirun=False):
        caplog.clear()
        with composing(line.split(), Sources(file), multirun) as job:
            warn_of_unused(job.given(), runs(job.overrides))
        return caplog.messages

    return warnings


@pytest.mark.parametrize(
    ("setting", "unused_with", "used_with"),
    [
        ("train.steps=9", "", "train=lsq"),
        ("train.weights={_target_:a.B}", "", "train=lsq"),
        ("train.augment=false", "train=lsq train.scope=blocks", "train=lsq"),
        ("train.clip_penalty=0.1", "train=lsq", "train=lsq train.activations=pact"),
        ("train.drop=0.5", "train=lsq precision=w4", "train=lsq"),
        ("train.weight_rate=0.1", "train=lsq train.weights=none", "train=lsq"),
        ("calibration.percentile=99", "calibration=mse", ""),
        ("refine.reconstruct=false", "refine=gptq", "precision=w4"),
        ("search.objective=size", "", "search=auto"),
        ("search.floor_db=30", "precision=w4a8", ""),
        ("search.floor_db=30", "refine=none verify=none", "verify=none"),
        ("verify.threads=2", "verify=none", "verify=none search=auto"),
        ("eval.path=val", "verify=none", ""),
        ("model.trust=true", "model.path=m.onnx", "model.path=m.pt2"),
        ("placement.train=gpu", "", "train=lsq"),
        ("placement.wait_seconds=5", "", "placement.load=cpu"),
        ("train=lsq", "export.encodings=e.json", ""),
        ("overrides=[{name:a}]", "export.encodings=e.json", ""),
    ],
)
def test_a_setting_is_warned_of_only_where_it_has_no_effect(setting, unused_with, used_with, warnings_of):
    [warning] = warnings_of(f"{setting} {unused_with}")
    assert warning.startswith(f"{setting.partition('=')[0]} has no effect")
    assert warnings_of(f"{setting} {used_with}") == []


def test_a_saved_config_warns_only_of_what_is_typed_beside_it_and_a_written_one_of_all(warnings_of, tmp_path):
    overrides, file = ["train.steps=9", "search.objective=size", "calibration=mse"], tmp_path / "config.yaml"
    with hydra_session(overrides, None):
        file.write_text(as_yaml(compose_settings(overrides)))
    assert warnings_of("", file) == warnings_of("train=none export.encodings=e.json", file) == []
    assert [text.partition(" no effect")[0] for text in warnings_of("train.drop=0.5", file)] == ["train.drop has"]
    file.write_text("train: {steps: 9}\ntrain.drop: 0.5")
    assert [text.partition(" no effect")[0] for text in warnings_of("", file)] == ["train.steps, train.drop have"]


@pytest.mark.parametrize("plan", [some_trials, plan_trials])
def test_a_sweep_warns_only_of_what_no_trial_uses(plan, warnings_of):
    def runs(overrides):
        return [trial.settings for trial in plan(overrides)]

    assert warnings_of("train=none,lsq train.steps=9,10", runs=runs, multirun=True) == []
    assert len(warnings_of("train=none,lsq train.clip_penalty=0.3,0.1", runs=runs, multirun=True)) == 1


@pytest.mark.parametrize("words", [[], ["-m", "seed=0,1"], ["deploy", "nightly"]])
def test_the_command_warns_before_any_work(words, tmp_path):
    done = Command(tmp_path).run(*words, "train.steps=9", "model.path=m.onnx", cwd=tmp_path, code=2)
    assert done.stderr.startswith("warning: train.steps has no effect without training. Add train=lsq")


@pytest.mark.parametrize("settings", [dict(train__steps=9), dict(train={"steps": 9})])
def test_python_warns_too(settings, caplog, tmp_path):
    quantmill.quantize(residual_cnn(), images(), refine="none", verify="none", output_dir=tmp_path, **settings)
    [warning] = [text for text in caplog.messages if "no effect" in text]
    assert warning.startswith("train.steps has no effect")
