"""The lowered step: equal to the interpreter's, in one graph, and with few op calls."""

import numpy as np
import pytest
import torch

from benchmarks.training_step import float_step, op_calls, quantized_steps
from quantmill.executor.replay import Replay
from quantmill.stages.training import autocast
from quantmill.stages.training.autocast import Autocast
from tests.support.models import Case, model_from, normal, weight
from tests.support.training import bytes_of, cnn, encoder, labelled, trained


@pytest.fixture
def replays(monkeypatch):
    made, initialize = [], Replay.__init__
    monkeypatch.setattr(Replay, "__init__", lambda self, *a, **k: (made.append(self), initialize(self, *a, **k))[1])
    return made


def interpreting(monkeypatch):
    monkeypatch.setattr(Replay, "__call__", lambda self, *arguments: self._function(*arguments))


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (labelled, dict(method="lsq", drop=0.5, task_weight=1.0)),
        (labelled, dict(method="lsq", loss="torch.nn.CrossEntropyLoss")),
        (cnn, dict(method="adaround", scope="both", drop=0.5)),
        (cnn, dict(method="lsq", weights="none", bfloat16=True)),
        (encoder, dict(method="pact")),
        (lambda: encoder("onnxruntime", "w4"), dict(method="lsq")),
    ],
)
def test_lowered_steps_give_the_interpreters_losses_and_file(case, settings, replays, monkeypatch):
    monkeypatch.setattr(autocast, "has_bfloat16", lambda device: True)
    case, lowered, interpreted = case(), {}, {}
    plan = trained(case, history=lowered, steps=15, **settings)
    assert replays and all(len(replay.graphs) == 1 and replay.obstacle is None for replay in replays)
    interpreting(monkeypatch)
    assert bytes_of(case, plan) == bytes_of(case, trained(case, history=interpreted, steps=15, **settings))
    assert lowered == interpreted


def test_a_branch_on_the_data_stays_with_the_interpreter(replays):
    proto = model_from(
        """g (float[N,8] x) => (float[N,8] y) {
            h = MatMul(x, w1)
            total = ReduceSum<keepdims=0>(x)
            is_positive = Greater(total, zero)
            r = If(is_positive) <
                then_branch = t () => (float[N,8] a) { a = Relu(h) },
                else_branch = e () => (float[N,8] b) { b = Neg(h) }>
            y = MatMul(r, w2)
        }""",
        w1=weight(8, 8),
        w2=weight(8, 8, seed=1),
        zero=normal() * 0,
    )
    history = {}
    trained(Case(proto, {"x": normal(256, 8)}, "academic", "w4a4"), history=history, steps=10)
    assert len({history[step]["train_loss"] for step in range(1, 11)}) == 10
    assert replays and all(
        not replay.graphs and "number or a shape of the data" in replay.obstacle for replay in replays
    )


@pytest.mark.slow
def test_a_step_of_resnet_18_is_one_graph_with_at_most_twice_the_op_calls_of_float_training(replays, tmp_path):
    pictures, device = np.random.default_rng(0).normal(size=(8, 3, 32, 32)).astype(np.float32), torch.device("cpu")
    with float_step(pictures, device, normalized=False) as plain, quantized_steps(pictures, device, tmp_path)() as ours:
        for step in (plain, ours, ours):
            step()
        calls = op_calls(ours)
        assert calls.total() <= 2 * op_calls(plain).total()
    [graph] = replays[-1].graphs
    in_graph = [node for node in graph.graph.nodes if not getattr(node.target, "is_view", True)]
    assert len(in_graph) == calls.total() - 1  # The learning rate is set outside.
    assert calls["_fused_adam_"] == 1 and not calls["_local_scalar_dense"]


CALLS = []


def counted_loss(outputs, labels):
    CALLS.append(torch.is_grad_enabled())
    return torch.nn.functional.cross_entropy(outputs, labels)


def test_a_loss_with_python_state_is_called_in_every_step():
    trained(labelled(), steps=7, loss=f"{__name__}.counted_loss")
    assert sum(CALLS) == 7


@pytest.mark.parametrize(("case", "cache_mb", "passes"), [(encoder, 64, 7), (encoder, 0, 21), (cnn, 64, 21)])
def test_the_teacher_runs_once_a_batch_unless_augmentation_changes_it(case, cache_mb, passes, monkeypatch):
    interpreting(monkeypatch)
    calls, teacher = [], Autocast.teacher
    monkeypatch.setattr(Autocast, "teacher", lambda *arguments: calls.append(1) or teacher(*arguments))
    trained(case(), steps=21, batch_size=-(-len(case().data.fit) // 7), cache_mb=cache_mb)
    assert len(calls) == passes


def test_the_teachers_cache_changes_nothing():
    kept, recomputed = (trained(encoder(), steps=20, cache_mb=size) for size in (64, 0))
    assert kept.tuned and bytes_of(encoder(), kept) == bytes_of(encoder(), recomputed)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
@pytest.mark.parametrize("case", [cnn, encoder])
def test_a_cuda_graph_gives_the_interpreters_losses(case, monkeypatch):
    replayed, interpreted, launches, replay = {}, {}, [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: launches.append(replay(self)))
    trained(case(), history=replayed, device="cuda", steps=10, bfloat16=False)
    interpreting(monkeypatch)
    trained(case(), history=interpreted, device="cuda", steps=10, bfloat16=False)
    assert len(launches) >= 8
    assert replayed[10]["train_loss"] == pytest.approx(interpreted[10]["train_loss"], rel=0.05)
