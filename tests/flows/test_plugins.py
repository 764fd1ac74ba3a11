"""Observers and refinements of the user's own, through the command and through a flow of the user's own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from quantmill.flows.config.composition import settings_from
from quantmill.settings import CalibrationSettings, RefineSettings
from tests.flows.command import stages
from tests.flows.test_config import settings_of
from tests.flows.test_pipeline import EXAMPLES, write_inputs

WORDS = [
    "calibration._target_=own_observer.sigma_clip",
    "+calibration.width=3",
    "refine._target_=own_refinement.ScaleSearch",
    "+refine.ratios=[1,0.9]",
]
FLOW = """
from prefect import flow
from quantmill import tasks

class Clip:
    def __call__(self, histogram, policy):
        return -self.limit, self.limit

@flow
def scale_with(limit: float):
    observer.limit = limit
    with tasks.open_run("m.onnx", "data.npz", calibration=observer) as state:
        for stage in (tasks.load, tasks.dispatch, tasks.observe, tasks.calibrate):
            state = stage(state)
        return float(state.plan.operations["M1"].inputs[0].scale)

observer = Clip()
print(scale_with(4) / scale_with(1))
"""


@pytest.fixture
def words(tmp_path):
    for name in ("own_observer.py", "own_refinement.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    model, data = write_inputs(tmp_path)
    return [f"model.path={model}", f"data.path={data}", "search.floor_db=null", "verify=none", *WORDS]


def test_arguments_stand_beside_the_target_in_a_file_and_go_when_a_method_is_chosen(tmp_path):
    (file := Path(tmp_path, "mine.yaml")).write_text(
        "calibration: {_target_: own_observer.sigma_clip, width: 3}\n"
        "refine._target_: own_refinement.ScaleSearch\nrefine.ratios: [1, 0.9]\n"
    )
    assert settings_of(saved=file) == settings_of(*WORDS)
    assert settings_of("calibration.width=5", saved=file).calibration.arguments == {"width": 5}
    chosen = settings_of("calibration=mse", "refine=smoothquant", saved=file)
    assert (chosen.calibration, chosen.refine) == (CalibrationSettings("mse"), RefineSettings("smoothing"))


def test_a_method_beside_a_target_is_reported_as_unused(caplog):
    settings_from({}, WORDS)
    assert not caplog.text
    settings_from({}, ["calibration=mse", *WORDS])
    assert "calibration has no effect with calibration._target_" in caplog.text


def test_the_examples_are_saved_logged_and_keyed_by_their_arguments(command, words, tmp_path):
    command.call(*words, cwd=tmp_path)
    saved, run = yaml.safe_load((tmp_path / "out" / "config.yaml").read_text()), command.runs()[-1].data
    assert (saved["calibration"]["width"], saved["refine"]["ratios"]) == (3, [1, 0.9])
    assert (run.params["calibration._target_"], run.params["calibration.width"]) == ("own_observer.sigma_clip", "3")
    assert "custom_gain_db" in run.metrics
    done = command.call("--config", "out/config.yaml", "refine.ratios=[0.8]", cwd=tmp_path)
    assert "calibrate" in stages(done.stdout, "reused") and "refine" in stages(done.stdout, "computed")


@pytest.mark.slow
def test_an_edit_of_a_plugin_recomputes_its_stage(command, words, tmp_path):
    command.run(*words, cwd=tmp_path)
    for name, first in (("own_refinement.py", "refine"), ("own_observer.py", "calibrate")):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "# Changed.\n")
        assert stages(command.run("--config", "out/config.yaml", cwd=tmp_path).stdout, "computed")[0] == first


@pytest.mark.slow
def test_an_instance_whose_state_changed_gets_no_cached_result(command, tmp_path):
    write_inputs(tmp_path)
    (tmp_path / "flow.py").write_text(FLOW)
    environment = command.environment()
    done = subprocess.run([sys.executable, "flow.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) == pytest.approx(4)
