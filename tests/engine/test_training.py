import logging

import pytest
import torch

from quantmill import TorchExecutor
from quantmill.settings import TrainSettings
from quantmill.stages.training import train
from quantmill.stages.training.distillation import Distillation
from quantmill.stages.verification.kernels import optimized_op_types
from tests.engine.building import Case, images, residual_cnn, run, sqnr_db


@pytest.fixture(scope="module")
def case():
    return Case(residual_cnn(), images(256), "academic", "w3a3")


def trained(case, method="lsq", history=None, **settings):
    settings = TrainSettings(method, **{"steps": 60} | settings)
    on_step = ({} if history is None else history).__setitem__
    return train(case.calibrated("mse"), case.data.fit, case.data.select, settings, on_step=on_step)


def unseen_sqnr(case, plan):
    feed = images(128, seed=9)
    return sqnr_db(run(case.proto, feed)[0], run(case.exported(plan), feed)[0])


@pytest.mark.parametrize("method", ["lsq", "pact"])
def test_training_lowers_the_error_on_unseen_samples(case, method):
    history, start = {}, case.calibrated("mse")
    plan = trained(case, method, history)
    assert unseen_sqnr(case, plan) > unseen_sqnr(case, start) + 2
    assert [step for step, figures in history.items() if "train_loss" in figures] == list(range(1, 61))
    assert plan.operations["C2"].inputs[0].scale != start.operations["C2"].inputs[0].scale
    assert set(plan.tuned) == {"w1", "w2", "w3", "b1", "b2", "b3"}


def test_the_same_seed_gives_the_same_file(case):
    assert len({case.exported(trained(case, steps=10)).read_bytes() for _ in range(2)}) == 1


@pytest.mark.parametrize("method", ["lsq", "pact"])
def test_training_that_does_harm_is_withdrawn(case, method, caplog):
    with caplog.at_level(logging.WARNING):
        plan = trained(case, method, steps=5, weight_rate=50, scale_rate=5)
    assert case.exported(plan).read_bytes() == case.exported(case.calibrated("mse")).read_bytes()
    assert "calibrated model is kept" in caplog.text


def test_a_non_finite_loss_rolls_back_and_training_goes_on(case, monkeypatch):
    steps, loss = iter(range(1, 100)), Distillation.loss

    def poisoned(self, feed):
        if next(steps) == 20:
            self._executor.plan.tuned["w2"].data.fill_(float("nan"))
        return loss(self, feed)

    monkeypatch.setattr(Distillation, "loss", poisoned)
    history = {}
    plan = trained(case, history=history)
    assert "train_loss" not in history[20] and "train_loss" in history[21]
    assert unseen_sqnr(case, plan) > unseen_sqnr(case, case.calibrated("mse")) + 1


@pytest.mark.parametrize("method", ["lsq", "pact"])
def test_a_trained_file_keeps_its_integer_kernels_and_equals_the_simulation(method):
    case = Case(residual_cnn(), images(256), precision="w4a8")
    plan = trained(case, method)
    path = case.exported(plan)
    assert plan.tuned and optimized_op_types(path).count("QLinearConv") == 2
    with torch.no_grad():
        assert sqnr_db(TorchExecutor(plan).run(case.feed)["y"], run(path, case.feed)[0]) > 45
