import numpy as np
import pytest
import torch

from quantmill import TorchExecutor, TorchQuantizeDelegate
from tests.support.models import Case, images, model_from, residual_cnn, run


class Recorder(TorchQuantizeDelegate):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor, self.calls = factor, []

    def forward(self, tensor, config):
        self.calls.append(config.id)
        return config.fake_quantize(tensor) * self.factor


@pytest.fixture(scope="module")
def case():
    return Case(residual_cnn(), images())


def test_the_simulation_of_one_layer_by_hand():
    model = model_from("g (float[N,2] x) => (float[N,1] y) { y = MatMul(x, w) }", w=np.float32([[1.27], [-0.504]]))
    plan = Case(model, {"x": np.tile(np.float32([0, 2.55]), (16, 1))}).calibrated()
    feed = {"x": np.float32([[1.004, 3.0]])}
    assert TorchExecutor(plan).run(feed)["y"].item() == pytest.approx(1.0 * 1.27 - 2.55 * 0.5, abs=1e-6)
    assert TorchExecutor(plan).run(feed, quantized=False)["y"].item() == pytest.approx(1.004 * 1.27 - 3 * 0.504)


def test_an_uncalibrated_plan_computes_in_float(case):
    result = TorchExecutor(case.dispatched()).run(case.feed)["y"]
    np.testing.assert_allclose(result, run(case.proto, case.feed)[0], atol=1e-5)


def test_a_block_gives_what_the_whole_graph_does_and_is_differentiable(case):
    executor = TorchExecutor(case.calibrated())
    whole = executor.run(case.feed, ["p", "r2"])
    entry = whole["p"].clone().requires_grad_()
    block = executor.run({"p": entry}, ["r2"])["r2"]
    assert torch.equal(block, whole["r2"])
    block.sum().backward()
    assert entry.grad.abs().sum() > 0


def test_a_delegate_takes_over_a_config_until_it_is_removed(case):
    plan = case.calibrated()
    executor, config, delegate = TorchExecutor(plan), plan.operations["M"].outputs[0], Recorder(factor=2)
    plain = executor.run(case.feed, ["m"])["m"]
    executor.register_quantize_delegate(config, delegate)
    assert torch.equal(executor.run(case.feed, ["m"])["m"], 2 * plain)
    assert executor.remove_quantize_delegate(config) is delegate
    assert torch.equal(executor.run(case.feed, ["m"])["m"], plain)


def test_the_context_manager_takes_its_delegates_back_after_an_exception(case):
    plan = case.calibrated()
    executor, config, earlier = TorchExecutor(plan), plan.operations["M"].outputs[0], Recorder()
    executor.register_quantize_delegate(config, earlier)
    passing = Recorder()
    with pytest.raises(ZeroDivisionError), executor.delegating({config: passing}):
        executor.run(case.feed)
        raise ZeroDivisionError
    executor.run(case.feed)
    assert passing.calls == earlier.calls == ["M:out0"]


def test_a_delegate_is_never_called_for_a_state_that_does_not_round(case):
    for plan, expected in ((case.calibrated(), ["Y:in1", "Y:in2"]), (case.dispatched(), [])):
        executor, delegate = TorchExecutor(plan), Recorder()
        with executor.delegating(dict.fromkeys(plan.operations["Y"], delegate)):
            executor.run(case.feed)
        assert delegate.calls == expected


def test_wrong_types_raise_type_error(case):
    plan = case.calibrated()
    executor, config = TorchExecutor(plan), plan.operations["M"].outputs[0]
    with pytest.raises(TypeError, match="TorchQuantizeDelegate"):
        executor.register_quantize_delegate(config, torch.nn.Identity())
    with pytest.raises(TypeError, match="TensorQuantizationConfig"):
        executor.register_quantize_delegate("M:out0", Recorder())
    with pytest.raises(TypeError, match="TensorQuantizationConfig"):
        executor.remove_quantize_delegate(plan.operations["M"])
