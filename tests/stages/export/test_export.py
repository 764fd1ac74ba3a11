from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import TensorProto

import quantmill
from quantmill import TorchExecutor
from tests.ops.random_graphs import random_model
from tests.support.models import (
    Case,
    images,
    model_from,
    normal,
    optimized_op_types,
    residual_cnn,
    run,
    sqnr_db,
    weight,
)


def simulated(plan, feed):
    return [tensor.numpy() for tensor in TorchExecutor(plan).run(feed).values()]


def stored_sizes(path, dtype):
    return sorted(int(np.prod(item.dims)) for item in onnx.load(path).graph.initializer if item.data_type == dtype)


def relu6_network():
    return model_from(
        """g (float[N,3,8,8] x) => (float[N,4,4,4] y) {
            a = Conv(x, w1)  r = Clip(a, zero, six)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            b = Conv(p, w2)  s = Clip(b, zero, six)  c = Conv(s, w3)  y = Conv(c, w4)
        }""",
        w1=4 * weight(4, 3, 1, 1),
        **{f"w{seed}": weight(4, 4, 1, 1, seed=seed) for seed in (2, 3, 4)},
        zero=np.float32(0),
        six=np.float32(6),
    )


def test_export_refuses_a_plan_that_is_not_calibrated():
    case = Case(residual_cnn(), images())
    with pytest.raises(ValueError, match="C1:in0 has no scale"):
        case.exported(case.dispatched())


@pytest.mark.parametrize("precision", ["w8a8", "w4a8"])
def test_the_runtime_runs_the_whole_network_in_integers(precision):
    case = Case(residual_cnn(), images(), precision=precision)
    kernels = Counter(optimized_op_types(case.exported(case.calibrated())))
    assert [kernels[name] for name in ("QLinearConv", "QLinearAdd", "QGemm", "QuantizeLinear")] == [2, 1, 1, 1]
    assert not {"Conv", "FusedConv", "Relu", "DequantizeLinear"} & set(kernels)


def test_four_bit_tensors_have_four_bit_types():
    case = Case(residual_cnn(), images(), "academic", "w4a4")
    path = case.exported(case.calibrated())
    assert stored_sizes(path, TensorProto.INT4) == [8, 8 * 8 * 3 * 3]
    assert stored_sizes(path, TensorProto.UINT4) == [1]
    assert max(stored_sizes(path, TensorProto.FLOAT)) == 8


@pytest.mark.parametrize("network", [residual_cnn, relu6_network])
@pytest.mark.parametrize("precision", ["w2a2", "w2a4", "w3a5", "w4a4", "w7a3", "w8a8", "w4"])
def test_an_academic_file_computes_just_what_the_simulation_does(network, precision):
    case = Case(network(), images(), "academic", precision)
    plan = case.calibrated("mse")
    path = case.exported(plan)
    onnx.checker.check_model(path, full_check=True)
    assert sqnr_db(simulated(plan, case.feed)[0], run(path, case.feed)[0]) > 70


def test_a_clip_whose_range_training_widened_keeps_its_conv_in_integers():
    case = Case(relu6_network(), images())
    plan = case.calibrated()
    plan.operations["R"].outputs[0].activate(torch.tensor(8 / 255))
    path = case.exported(plan)
    assert optimized_op_types(path).count("QLinearConv") == 4
    assert sqnr_db(simulated(plan, case.feed)[0], run(path, case.feed)[0]) > 45


def test_a_float_layer_between_quantized_ones_stays_float_in_the_runtime():
    case = Case(relu6_network(), images(), overrides=({"name": "B"}, {"name": "C"}))
    assert optimized_op_types(case.exported(case.calibrated())).count("QLinearConv") == 2
    case = Case(relu6_network(), images(), overrides=({"name": "B"},))
    assert optimized_op_types(case.exported(case.calibrated())).count("QLinearConv") == 3


def test_weights_without_an_integer_kernel_are_stored_small_and_expanded_once():
    model = model_from(
        """g (float[N,6,16] x) => (float[6,1,N,32] y) {
            t = ConvTranspose(x, up)  s = Transpose<perm=[1,0,2]>(t)  y = LSTM<hidden_size=32>(s, w, r)
        }""",
        up=weight(6, 6, 1),
        w=normal(1, 128, 16, std=0.2),
        r=normal(1, 128, 32, std=0.2),
    )
    case = Case(model, {"x": normal(32, 6, 16)})
    plan = case.calibrated()
    path = case.exported(plan)
    assert stored_sizes(path, TensorProto.INT8) == [36, 128 * 16, 128 * 32]
    assert not {"Cast", "DequantizeLinear"} & set(optimized_op_types(path))
    assert sqnr_db(simulated(plan, case.feed)[0], run(path, case.feed)[0]) > 70


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize(("target", "precision"), [("onnxruntime", "w8a8"), ("academic", "w4a4")])
def test_the_export_of_a_random_graph_loads_and_equals_the_simulation(seed, target, precision):
    model, make_feed = random_model(seed)
    case = Case(model, make_feed(32), target, precision)
    plan = case.calibrated()
    path = case.exported(plan)
    onnx.checker.check_model(path, full_check=True)
    assert [*onnx.load(path).graph.input] == [*model.graph.input]
    assert [item.name for item in onnx.load(path).graph.output] == [item.name for item in model.graph.output]
    results = zip(run(model, case.feed), simulated(plan, case.feed), run(path, case.feed), strict=True)
    for reference, simulation, result in results:
        # A tie that falls the other way moves a value by a step, but far less often than rounding does.
        assert sqnr_db(simulation, result) > min(sqnr_db(reference, simulation) + 6, 70)


@pytest.mark.parametrize("width", [14, 20, 64])
def test_a_small_file_gets_the_short_names_that_it_needs_to_beat_its_source(width, tmp_path):
    layers = " ".join(f"m{n} = Gemm(h{n}, w{n}, b{n})  h{n + 1} = Relu(m{n})" for n in range(3))
    constants = {f"w{n}": weight(width, width, seed=n) for n in range(3)}
    constants |= {f"b{n}": normal(width, seed=n) for n in range(3)}
    model = model_from(f"g (float[N,{width}] h0) => (float[] h3) {{ {layers} }}", **constants)
    result = quantmill.quantize(model, normal(64, width), calibration="minmax", output_dir=tmp_path, refine="none")
    assert result.metrics["size_ratio"] >= 1 and result.metrics["integer_layers"] == 3
    assert ("M0_QuantizeLinear" in [node.name for node in onnx.load(result.model_path).graph.node]) == (width > 14)
    assert quantmill.load_plan(tmp_path).operations["M0"].reads_integers


@pytest.mark.parametrize("precision", ["w8a8", "w4a8"])
def test_a_matmuls_bias_runs_inside_its_integer_kernel(precision):
    text = "g (float[N,6,16] x) => (float[N,6,8] y) { h = MatMul(x, w) y = Add(b, h) }"
    case = Case(model_from(text, w=weight(16, 8), b=normal(8)), {"x": normal(32, 6, 16)}, precision=precision)
    plan = case.calibrated()
    path = case.exported(plan)
    onnx.checker.check_model(path, full_check=True)
    assert sorted(optimized_op_types(path)) == ["DequantizeLinear", "MatMulIntegerToFloat", "QuantizeLinear"]
    assert sqnr_db(simulated(plan, case.feed)[0], run(path, case.feed)[0]) > 80


def test_the_runtimes_own_remedy_for_saturation_loads_the_file():
    case = Case(relu6_network(), images())
    plan, options = case.calibrated(), ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (result,) = ort.InferenceSession(case.exported(plan), options).run(None, case.feed)
    assert sqnr_db(simulated(plan, case.feed)[0], result) > 45


@pytest.mark.parametrize("shape", [(16,), (6, 16)])
@pytest.mark.parametrize(
    ("rest", "copies"),
    [
        ("y = Relu(h)", 1),
        ("r = Relu(h) m = MatMul(r, v) y = Sub(m, r)", 1),
        ("r = Clip(h, half) y = MatMul(r, v)", 1),
        ("r = Relu(h) y = MatMul(r, v)", 0),
    ],
)
def test_a_product_before_a_relu_gets_an_integer_kernel(shape, rest, copies):
    axes = ",".join(map(str, ("N", *shape)))
    text = f"g (float[{axes}] x) => (float[{axes}] y) {{ h = MatMul(x, w) {rest} }}"
    model = model_from(text, w=weight(16, 16), v=weight(16, 16, seed=1), half=np.float32(0.5))
    case = Case(model, {"x": normal(32, *shape)})
    kernels = optimized_op_types(case.exported(case.calibrated()))
    assert not {"FusedGemm", "FusedMatMul", "Gemm", "MatMul"} & set(kernels)
    assert kernels.count("Sum") == copies
