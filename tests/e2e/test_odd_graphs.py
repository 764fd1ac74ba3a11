"""Unusual graphs and data that ONNX Runtime runs, each through the whole chain."""

import numpy as np
import onnx
import pytest

import quantmill
from tests.support.models import model_from, normal, optimized_op_types, run, sqnr_db, warnings_on_accuracy, weight

ROWS = {"x": normal(96, 16)}
KERNELS = {"w": weight(16, 16), "v": weight(16, 16, seed=1)}


@pytest.fixture
def quantized(tmp_path):
    """Quantize, and require 28 dB and so many integer kernels."""

    def quantize(model, data, layers, **settings):
        result = quantmill.quantize(model, data, output_dir=tmp_path, **settings)
        assert result.metrics["sqnr_db"] >= 28 and result.metrics["integer_layers"] == layers
        assert warnings_on_accuracy(result) == []
        return result

    return quantize


def test_a_classifier_that_returns_maps_as_scikit_learns_do(quantized):
    text = """g (float[N,16] x) => (int64[N] label, seq(map(int64, float)) chances) {
        a = MatMul(x, w)  p = Softmax(a)  label = ArgMax<axis=1, keepdims=0>(p)
        chances = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(p)
    }"""
    model = model_from(text, w=weight(16, 3))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    result = quantized(model, ROWS, layers=1)
    assert run(result.model_path, ROWS)[1][0] == pytest.approx(run(model, ROWS)[1][0], abs=0.03)


@pytest.mark.parametrize("limit", [-1e9, 1e9])
def test_an_input_that_is_also_read_in_a_branch_never_taken(tmp_path, limit):
    text = """g (float[N,16] x, float[N,1] rate) => (float[N,16] y) {
        total = ReduceSum<keepdims=0>(rate)  high = Greater(total, limit)
        y = If(high) <
            then_branch = a () => (float[N,16] left) { left = MatMul(x, w) },
            else_branch = b () => (float[N,16] right) { right = MatMul(x, v) }>
    }"""
    model = model_from(text, limit=np.float32(limit), **KERNELS)
    metrics = quantmill.quantize(model, ROWS | {"rate": normal(96, 1)}, output_dir=tmp_path).metrics
    assert metrics["integer_layers"] == 2 and metrics["sqnr_db"] >= 28


def test_a_layer_after_a_loop_with_no_trip_count(quantized):
    text = """g (float[N,16] x) => (float[N,16] y) {
        a = Loop("", yes, x) <body = b (int64 i, bool go, float[N,16] h) => (bool on, float[N,16] next) {
            on = Less(i, two)  mixed = MatMul(h, w)  next = Tanh(mixed)
        }>
        y = MatMul(a, v)
    }"""
    quantized(model_from(text, yes=np.array(True), two=np.int64(2), **KERNELS), ROWS, layers=2)


def test_layers_that_mix_along_different_axes(quantized):
    text = "g (float[N,6,16] x) => (float[N,4,16] y) { a = MatMul(x, w)  y = Conv(a, v) }"
    quantized(model_from(text, w=weight(16, 16), v=weight(4, 6, 1)), {"x": normal(96, 6, 16)}, layers=2)


def test_pact_leaves_dynamic_scales_alone(quantized):
    model = model_from("g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=weight(16, 16))
    result = quantized(model, ROWS, layers=1, calibration="dynamic", train="pact", train__steps=2)
    assert "DynamicQuantizeLinear" in {node.op_type for node in onnx.load(result.model_path).graph.node}


def test_a_hidden_batch_of_one_with_ragged_samples_and_training(quantized):
    text = "g (float[N,T,16] x) => (float[N,16] y) { m = ReduceMax<axes=[1]>(x)  r = Reshape(m, s)  y = MatMul(r, w) }"
    samples = [{"x": normal(3 + index % 3, 16, seed=index)} for index in range(48)]
    model = model_from(text, w=weight(16, 16), s=np.array([1, 16]))
    quantized(model, samples, layers=1, train="lsq", train__steps=2)


def test_a_loop_that_gathers_its_layers_results_in_a_sequence(quantized):
    text = """g (float[N,16] x) => (seq(float[N,16]) y) {
        none = SequenceEmpty()
        y = Loop(two, "", none) <body = b (int64 i, bool go, seq(float[N,16]) s) => (bool on, seq(float[N,16]) next) {
            on = Identity(go)  mixed = MatMul(x, w)  next = SequenceInsert(s, mixed)
        }>
    }"""
    model = model_from(text, two=np.int64(2), w=weight(16, 16))
    result = quantized(model, ROWS, layers=1, train="lsq", train__steps=2)
    assert result.metrics["sqnr_db"] < 60 and sqnr_db(run(model, ROWS), run(result.model_path, ROWS)) >= 28


def test_a_sample_that_its_mask_hides_whole(quantized):
    text = """g (float[1,6,16] x, float[1,6] mask) => (float[1,6,16] y) {
        a = MatMul(x, w)  shown = Unsqueeze(mask, last)  y = Mul(a, shown)
    }"""
    mask = np.float32(np.arange(6) < np.arange(48)[:, None] % 6)
    model = model_from(text, w=weight(16, 16), last=np.array([2]))
    quantized(model, {"x": normal(48, 6, 16), "mask": mask}, layers=1)


def test_a_float_layer_keeps_its_weight_when_a_quantized_one_shares_it(quantized):
    text = "g (float[N,16] x) => (float[N,16] y, float[N,16] z) { y = MatMul(x, w)  t = Tanh(x)  z = MatMul(t, w) }"
    model = model_from(text, w=weight(16, 16))
    result = quantized(model, ROWS, layers=1, refine="gptq", overrides=[{"name": "Z"}])
    np.testing.assert_array_equal(run(result.model_path, ROWS)[1], run(model, ROWS)[1])


@pytest.mark.parametrize(
    ("attributes", "opset", "in_integers"),
    [
        ("dilations=[1,1]", 19, True),
        ("dilations=[2,2]", 19, False),
        ("ceil_mode=1, count_include_pad=1", 17, True),
        ("ceil_mode=1, count_include_pad=1", 19, True),
        ("ceil_mode=1, count_include_pad=1, pads=[1,1,0,0]", 17, False),
    ],
)
def test_average_pools_that_the_integer_kernel_gets_wrong(quantized, attributes, opset, in_integers):
    text = f"""g (float[N,4,7,7] x) => (float[N,4,H,W] y) {{
        a = Conv(x, w)  b = AveragePool<kernel_shape=[3,3], strides=[3,3], {attributes}>(a)  y = Conv(b, v)
    }}"""
    model = model_from(text, opset, w=weight(4, 4, 1, 1), v=weight(4, 4, 1, 1, seed=1))
    result = quantized(model, {"x": normal(160, 4, 7, 7)}, layers=2)
    assert ("QLinearAveragePool" in optimized_op_types(result.model_path)) == in_integers


@pytest.mark.parametrize(
    ("product", "shape", "layers"),
    [
        ('Einsum<equation="abc,cd->abd">(x, w)', (16, 8), 1),
        ('Einsum<equation="dc, ...c -> ...d">(w, x)', (8, 16), 1),
        ('Einsum<equation="abc,dce->abde">(x, w)', (2, 16, 4), 1),
        ('Einsum<equation="...bc,bcd->...d">(x, w)', (6, 16, 8), 1),
        ("Gemm<transB=1>(w, flat)", (8, 96), 0),
    ],
)
def test_dense_layers_written_as_other_products(quantized, product, shape, layers):
    model = model_from(f"g (float[N,6,16] x) => (float[] y) {{ flat = Flatten(x)  y = {product} }}", w=weight(*shape))
    data = {"x": normal(96, 6, 16)}
    result = quantized(model, data, layers)
    assert 28 <= sqnr_db(run(model, data), run(result.model_path, data)) < 60


def test_a_residual_add_after_a_flat_matmul(quantized):
    text = "g (float[N,16] x) => (float[N,16] y) { a = MatMul(x, w)  b = Add(a, x)  y = MatMul(b, v) }"
    quantized(model_from(text, **KERNELS), {"x": normal(160, 16)}, layers=2, calibration="minmax")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("operands", ['(a, "", scales)', '(a, "", "", sizes)'])
def test_a_resize_of_chosen_axes(quantized, mode, operands):
    text = f"""g (float[N,4,7,7] x) => (float[N,4,H,W] y) {{
        a = Conv(x, w)  b = Resize<mode="{mode}", axes=[2,3]>{operands}  y = Conv(b, v)
    }}"""
    kernels = {"w": weight(4, 4, 1, 1), "v": weight(4, 4, 1, 1, seed=1)}
    model = model_from(text, 18, scales=np.float32([2, 3]), sizes=np.array([9, 12]), **kernels)
    quantized(model, {"x": normal(160, 4, 7, 7)}, layers=2)


def test_a_pad_of_chosen_axes(quantized):
    text = """g (float[N,4,7,7] x) => (float[N,4,H,W] y) {
        a = Conv(x, w)  b = Pad<mode="reflect">(a, pads, "", axes)  y = Conv(b, v)
    }"""
    kernels = {"w": weight(4, 4, 1, 1), "v": weight(4, 4, 1, 1, seed=1)}
    model = model_from(text, 18, pads=np.array([1, 0, 2, 0]), axes=np.array([2, -1]), **kernels)
    quantized(model, {"x": normal(160, 4, 7, 7)}, layers=2)
