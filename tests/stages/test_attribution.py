import math
import weakref

import numpy as np
import pytest
import torch

from quantmill.executor import TorchExecutor
from quantmill.executor.gradient_executor import GradientExecutor
from quantmill.executor.parameters import Parameters
from quantmill.graph import prepared
from quantmill.stages.attribution import layer_errors
from quantmill.stages.sqnr import Evaluator
from tests.support.models import Case, images, model_from, normal, residual_cnn, token_ids, transformer, weight

CASES = {"cnn": (residual_cnn, images), "transformer": (transformer, token_ids)}


def chain(outlier_before):
    """Four products. One channel is made huge before one of them, which undoes that with tiny weights."""
    weights = [weight(32, 32, seed=seed) for seed in range(4)]
    weights[outlier_before - 1][:, 0] *= 100
    weights[outlier_before][0] /= 100
    text = """g (float[N,32] x) => (float[N,32] y) {
        m0 = MatMul(x, w0)  r0 = Relu(m0)  m1 = MatMul(r0, w1)  r1 = Relu(m1)
        m2 = MatMul(r1, w2)  r2 = Relu(m2)  m3 = MatMul(r2, w3)  y = Neg(m3)
    }"""
    return model_from(text, **{f"w{index}": array for index, array in enumerate(weights)})


@pytest.mark.parametrize("precision", ["w8a8", "w4a8", "w4"])
@pytest.mark.parametrize("name", CASES)
def test_the_layers_errors_add_up_to_the_simulated_error(name, precision):
    model, arrays = CASES[name]
    case = Case(model(), arrays(), precision=precision)
    plan, samples = case.calibrated(), case.data.calibration
    total = sum(layer.weights + layer.activations for layer in layer_errors(plan, samples))
    executor = TorchExecutor(plan)
    assert -10 * math.log10(total) == pytest.approx(
        Evaluator(executor, samples, len(samples)).sqnr_db(executor), abs=3.5
    )


@pytest.mark.parametrize("place", [1, 2, 3])
def test_a_planted_outlier_ranks_first_and_is_laid_to_its_activations(place):
    case = Case(chain(place), {"x": normal(64, 32)})
    worst, second, *_ = layer_errors(case.calibrated(), case.data.calibration)
    assert worst.name == f"M{place}"
    assert worst.activations > 10 * (second.weights + second.activations)
    assert set(worst.tensors) == {f"r{place - 1}", f"w{place}"}


def test_a_fused_relu_counts_with_its_layer_and_float_activations_add_nothing():
    case = Case(residual_cnn(), images())
    layers = {layer.name: layer for layer in layer_errors(case.calibrated(), case.data.select)}
    assert set(layers["C1"].tensors) == {"x", "w1", "r1"} and "R1" not in layers
    case.precision = "w8"
    assert {layer.activations for layer in layer_errors(case.calibrated(), case.data.select)} == {0}


def test_an_error_that_the_outputs_do_not_feel_is_not_counted():
    text = """g (float[N,32] x) => (float[N,32] y) {
        loud = MatMul(x, w0)  quiet = MatMul(x, w1)  faint = Mul(quiet, little)  y = Add(loud, faint)
    }"""
    model = model_from(text, w0=weight(32, 32, seed=0), w1=weight(32, 32, seed=1), little=np.float32(0.01))
    case = Case(model, {"x": normal(64, 32)}, precision="w4")
    loud, quiet = layer_errors(case.calibrated(), case.data.calibration)
    assert quiet.weights / loud.weights == pytest.approx(1e-4, rel=0.5)


def test_a_backward_pass_that_loads_weights_again_gives_the_same_errors_and_holds_none(monkeypatch):
    case = Case(residual_cnn(), images())
    plan, samples = case.calibrated(), case.data.select.with_batch_size(1)
    expected, loaded, load = layer_errors(plan, samples), [], Parameters.__call__

    def remembered(parameters, value):
        tensor = load(parameters, value)
        loaded.extend([weakref.ref(tensor)] * (tensor.ndim == 4))
        return tensor

    monkeypatch.setattr(prepared, "_SMALL_BYTES", 0)
    assert layer_errors(plan, samples) == expected
    monkeypatch.setattr(Parameters, "__call__", remembered)
    ((name, array),) = case.feed.items()
    (output,) = GradientExecutor(plan).run({name: torch.tensor(array, requires_grad=True)}, quantized=False).values()
    assert output.requires_grad and loaded and not any(weight() is not None for weight in loaded)
