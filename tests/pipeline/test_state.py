"""Stages called one by one, as a flow of the user's own does."""

import pytest

import quantmill
from quantmill import api
from quantmill.pipeline import stages
from quantmill.pipeline.publish import publish
from quantmill.pipeline.state import run_stages
from tests.support.models import images, residual_cnn


@pytest.fixture
def start(tmp_path):
    settings = dict(calibration="minmax", refine="gptq", verify="none", output_dir=tmp_path)
    with api._started(settings, dict(model=residual_cnn(), data=images(32)), writes=True) as (state, _):
        yield state


def through(first, last, state):
    return run_stages(stages.stages_between(first, last), state)


def test_a_stage_that_was_asked_for_cannot_be_left_out_and_an_exported_plan_cannot_change(start, tmp_path):
    state = through(stages.export, stages.latency, through(stages.load, stages.calibrate, start))
    with pytest.raises(quantmill.InputError, match="have not run: refine"):
        publish(state)
    assert not list(tmp_path.iterdir())
    with pytest.raises(quantmill.InputError, match="before export"):
        state.with_plan(state.plan)


def test_an_edit_before_calibration_keeps_the_biases_and_is_warned_of_before_refinement(start, caplog):
    state = through(stages.load, stages.dispatch, start)
    state = through(stages.observe, stages.refine, state.with_plan(state.plan))
    assert state.plan.operations["C2"].inputs[2].state is quantmill.State.PASSIVE
    assert "The refine stage may dispatch again" in caplog.text
