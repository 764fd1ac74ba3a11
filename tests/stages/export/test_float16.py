"""precision=fp16, and export.float_type=float16."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto

import quantmill
from quantmill.errors import InputError
from quantmill.graph.passes.downcast import emulate_float16
from tests.support.attention import encoder, padded_tokens
from tests.support.models import (
    Case,
    images,
    model_from,
    normal,
    residual_cnn,
    run,
    sqnr_db,
    token_ids,
    transformer,
    weight,
)

QUICK = dict(calibration="minmax", refine="none")


def output_types(path):
    """By the name of each node."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True)
    types = {item.name: item.type.tensor_type.elem_type for item in (*model.graph.value_info, *model.graph.output)}
    return {node.name: types.get(node.output[0]) for node in model.graph.node}


def in_true_float16(path, feed):
    model = ir.load(path)
    assert emulate_float16(model)
    return run(ir.to_proto(model), feed)[0]


@pytest.mark.parametrize(("network", "data"), [(residual_cnn, images), (transformer, token_ids)])
def test_fp16_halves_the_weights_and_keeps_the_interface(network, data, tmp_path):
    result = quantmill.quantize(network(), data(), precision="fp16", output_dir=tmp_path)
    model = onnx.load(result.model_path)
    onnx.checker.check_model(model, full_check=True)
    assert {item.data_type for item in model.graph.initializer} == {TensorProto.FLOAT16}
    assert (model.graph.input, model.graph.output) == (network().graph.input, network().graph.output)
    assert 55 < result.metrics["sqnr_db"] < 80 and result.metrics["float32_ops"] == 0


@pytest.mark.parametrize("mask", ["product", "where"])
def test_masks_and_a_spelled_out_normalization_need_no_float32(mask, tmp_path):
    result = quantmill.quantize(encoder(mask), padded_tokens(64), precision="fp16", output_dir=tmp_path)
    assert result.metrics["float32_ops"] == 0 and result.metrics["sqnr_db"] > 50


@pytest.mark.parametrize(
    ("steps", "numbers", "cause"),
    [
        ("big = Mul(a, k)  square = Mul(big, big)  back = Sqrt(square)  b = Div(back, k)", 300, "would overflow"),
        ("big = Add(a, k)  moved = Relu(big)  b = Sub(moved, k)", 3000, "would lose too much"),
        ("big = Mul(a, k)  square = Mul(big, big)  back = Sqrt(square)  b = Div(back, k)", 2e-4, "would lose too much"),
    ],
)
def test_what_float16_cannot_hold_stays_in_float32_and_nothing_else_does(steps, numbers, cause, tmp_path):
    text = f"g (float[N,16] x) => (float[N,16] y) {{ m = MatMul(x, w)  a = Sin(m)  {steps}  y = MatMul(b, v) }}"
    model = model_from(text, w=weight(16, 16), v=weight(16, 16, seed=1), k=np.float32(numbers))
    data = {"x": normal(64, 16)}
    result = quantmill.quantize(model, data, precision="fp16", output_dir=tmp_path)
    assert any(cause in note for note in result.notes) and result.metrics["sqnr_db"] > 45
    types = output_types(result.model_path)
    assert types["M"] == types["Y"] == TensorProto.FLOAT16
    case = Case(model, data, precision="fp16")
    unmeasured = in_true_float16(case.exported(case.dispatched()), data)
    assert not sqnr_db(run(model, data)[0], unmeasured) > 20


def test_verification_sees_an_overflow_that_the_cpu_would_hide(tmp_path):
    text = "g (float[N,16] x) => (float[N,16] y) { m = MatMul(x, w)  s = Mul(m, m)  y = Sqrt(s) }"
    model, loud = model_from(text, w=weight(16, 16)), 1000 * normal(16, 16)
    result = quantmill.quantize(model, normal(64, 16), eval=loud, precision="fp16", output_dir=tmp_path)
    assert result.metrics["sqnr_db"] < 0


def test_an_override_keeps_an_op_in_float32_and_subgraphs_are_converted(tmp_path):
    text = """g (float[N,16] x) => (float[N,16] y) {
        m = MatMul(x, w)  top = ReduceMax<keepdims=0>(m)  test = Greater(top, zero)
        y = If(test) <then_branch = t () => (float[N,16] a) { a = MatMul(m, v) },
                      else_branch = e () => (float[N,16] b) { b = Neg(m) }>
    }"""
    model = model_from(text, w=weight(16, 16), v=weight(16, 16, seed=1), zero=np.float32(0))
    result = quantmill.quantize(model, normal(64, 16), precision="fp16", overrides=[{"name": "Y"}], output_dir=tmp_path)
    stored = {item.name: item.data_type for item in onnx.load(result.model_path).graph.initializer}
    assert stored["v"] == TensorProto.FLOAT16 and result.metrics["sqnr_db"] > 55
    result = quantmill.quantize(model, normal(64, 16), precision="fp16", overrides=[{"name": "A"}], output_dir=tmp_path)
    stored = {item.name: item.data_type for item in onnx.load(result.model_path).graph.initializer}
    assert stored["v"] == TensorProto.FLOAT


@pytest.mark.parametrize("precision", ["w4", "w8"])
def test_blocks_become_matmulnbits_with_float16_scales_and_the_plan_is_read_back(precision, tmp_path):
    settings = dict(precision=precision, export__float_type="float16", output_dir=tmp_path)
    result = quantmill.quantize(transformer(), token_ids(), **settings, **QUICK)
    graph = onnx.load(result.model_path).graph
    stored = {item.name: item.data_type for item in graph.initializer}
    assert [stored[node.input[2]] for node in graph.node if node.op_type == "MatMulNBits"] == [TensorProto.FLOAT16] * 6
    assert result.metrics["simulation_sqnr_db"] > 50
    again = quantmill.export(quantmill.load_plan(tmp_path), token_ids(), output_dir=tmp_path / "again")
    np.testing.assert_array_equal(run(again.model_path, token_ids())[0], run(result.model_path, token_ids())[0])


def test_onnx_runtime_keeps_its_integer_kernels(tmp_path):
    result = quantmill.quantize(transformer(), token_ids(), export__float_type="float16", output_dir=tmp_path, **QUICK)
    assert result.metrics["integer_layers"] == 7 and output_types(result.model_path)["P"] == TensorProto.FLOAT16


def test_tensorrt_gets_no_cast_inside_and_a_layer_whose_scale_underflows_stays_in_float32(tmp_path):
    settings = dict(target="tensorrt", export__float_type="float16", output_dir=tmp_path, **QUICK)
    graph = onnx.load(quantmill.quantize(residual_cnn(), images(), **settings).model_path).graph
    assert [at for at, node in enumerate(graph.node) if node.op_type == "Cast"] == [0, len(graph.node) - 1]
    text = "g (float[N,16] x) => (float[N,16] y) { a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, v) }"
    faint = weight(16, 16)
    faint[:, 0] *= 1e-6
    result = quantmill.quantize(model_from(text, w=faint, v=weight(16, 16, seed=1)), normal(64, 16), **settings)
    types = output_types(result.model_path)
    assert (types["A"], types["Y"]) == (TensorProto.FLOAT, TensorProto.FLOAT16) and result.metrics["sqnr_db"] > 30


def test_a_float16_source_stays_float16(tmp_path):
    text = "g (float16[N,64] x) => (float16[N,64] y) { a = MatMul(x, w)  y = Tanh(a) }"
    model, data = model_from(text, w=weight(64, 64).astype(np.float16)), normal(64, 64).astype(np.float16)
    result = quantmill.quantize(model, data, precision="w4", export__float_type="float16", output_dir=tmp_path, **QUICK)
    assert [node.op_type for node in onnx.load(result.model_path).graph.node] == ["MatMulNBits", "Tanh"]
    assert result.metrics["sqnr_db"] > 17


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(target="qnn", export__float_type="float16"), "does not run on target=qnn"),
        (dict(export__float_type="half"), "export.float_type cannot be"),
        (dict(precision="fp16", train="lsq"), "nothing to search or train"),
    ],
)
def test_float16_is_refused_where_it_means_nothing(settings, message):
    with pytest.raises(InputError, match=message):
        quantmill.quantize("missing.onnx", "missing.npz", **settings)
