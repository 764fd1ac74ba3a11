"""Data-parallel training, on two real processes."""

import os

import psutil
import pytest
import torch

from quantmill import InputError, TorchExecutor
from quantmill.settings import TrainSettings
from quantmill.stages.training import loop
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.stage import units_of
from quantmill.tasks.faults import is_transient
from tests.support.training import bytes_of, cnn, encoder, labelled, start_of, trained

pytestmark = pytest.mark.slow


def first_step(case, processes, monkeypatch, **given):
    settings, found = TrainSettings(**dict(batch_size=16, bfloat16=False, processes=processes) | given), []
    monkeypatch.setattr(DelegateOptimizer, "apply", lambda self, gradients: found.append(gradients))
    executor, fit = TorchExecutor(start_of(case)), case.data.fit.with_batch_size(16)
    [unit] = units_of("model", executor, fit, fit, None, settings, seed=3)
    with unit.installed() as optimizer:
        return unit.step(optimizer, unit.read(200), 200, lr_factor=1.0), found[0]


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (labelled, dict(method="lsq", task_weight=1.0)),
        (labelled, dict(method="adaround", loss="torch.nn.CrossEntropyLoss")),
        (encoder, dict(method="pact")),
    ],
)
def test_the_gradients_equal_one_processs_on_the_same_batch(case, settings, monkeypatch):
    case = case()
    (loss, alone), (shared_loss, shared) = (first_step(case, count, monkeypatch, **settings) for count in (1, 2))
    assert shared_loss.item() == pytest.approx(loss.item(), rel=1e-5) and len(alone) > 3
    for index, gradient in alone.items():
        torch.testing.assert_close(shared[index], gradient, rtol=0, atol=1e-3 * float(gradient.abs().max()) + 1e-10)


def followers():
    return [child for child in psutil.Process().children() if "parallel.follower" in " ".join(child.cmdline())]


def test_a_killed_rank_fails_at_once_and_the_retry_resumes_to_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    settings, killed_at, resumed = dict(processes=2, steps=50, drop=0.5), [], []

    def kill(step, metrics):
        if step == 20:
            [rank] = followers()
            assert {connection.laddr.ip for connection in rank.net_connections("tcp")} <= {"127.0.0.1", "::1"}
            rank.kill()
        killed_at.append(step)

    with pytest.raises(ConnectionError, match="A training process was lost") as failure:
        trained(cnn(), on_step=kill, checkpoints=tmp_path, **settings)
    assert max(killed_at) == 20 and is_transient(failure.value) and not followers()

    apply = DelegateOptimizer.apply
    monkeypatch.setattr(DelegateOptimizer, "apply", lambda *arguments: resumed.append(apply(*arguments)))
    again = trained(cnn(), checkpoints=tmp_path, **settings)
    assert len(resumed) == 30
    assert bytes_of(cnn(), again) == bytes_of(cnn(), trained(cnn(), **settings)) != bytes_of(cnn(), start_of(cnn()))


def fails_elsewhere(outputs, labels, teacher, process):
    if os.getpid() != process:
        raise KeyError("boxes")
    return (outputs - teacher).square()


def test_an_error_on_another_rank_is_reported_and_not_retried():
    loss = {"_target_": "tests.stages.training.test_parallel.fails_elsewhere", "process": os.getpid()}
    with pytest.raises(InputError, match=r"On rank 1: train\.loss=.* failed with KeyError: 'boxes'") as failure:
        trained(cnn(), processes=2, loss=loss)
    assert not is_transient(failure.value) and not followers()
