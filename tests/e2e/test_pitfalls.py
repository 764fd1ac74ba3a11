"""The ways in which quantizers commonly fail, each as a small graph through the default settings."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import quantmill
from quantmill.graph.io import writer
from tests.support.models import (
    images,
    model_from,
    normal,
    optimized_op_types,
    residual_cnn,
    run,
    sqnr_db,
    warnings_on_accuracy,
    weight,
)

ROWS = {"x": normal(160, 16)}
TOKENS = {"x": normal(160, 6, 16)}


@pytest.fixture
def quantized(tmp_path):
    """Quantize, and require 28 dB on every output, measured here and not by the product."""

    def quantize(model, data, layers, **settings):
        result = quantmill.quantize(model, data, output_dir=tmp_path / "out", **settings)
        feed = {name: array[-result_batch(model) :] for name, array in data.items()}
        for reference, output in zip(run(model, feed), run(result.model_path, feed), strict=True):
            assert output.dtype == reference.dtype and sqnr_db(reference, output) >= 28
        assert result.metrics["sqnr_db"] >= 28 and result.metrics["integer_layers"] == layers
        assert warnings_on_accuracy(result) == []
        return result

    return quantize


def result_batch(model):
    return model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 16


def stored(result, dtype, size):
    tensors = onnx.load(result.model_path).graph.initializer
    return [item for item in tensors if item.data_type == dtype and np.prod(item.dims) == size]


def linear(opset=17, batch="N", **constants):
    text = f"g (float[{batch},16] x) => (float[{batch},16] y) {{ y = Gemm(x, w, b) }}"
    return model_from(text, opset, **{"w": weight(16, 16), "b": normal(16)} | constants)


def test_the_runtime_agrees_with_the_simulation_and_runs_integer_kernels(quantized):
    result = quantized(residual_cnn(), images(160), layers=3)
    assert result.metrics["simulation_sqnr_db"] > result.metrics["sqnr_db"] + 6
    assert "Conv" not in optimized_op_types(result.model_path)


def test_a_dead_channel(quantized):
    kernel = weight(16, 16)
    kernel[:, 3] = 0
    result = quantized(linear(w=kernel), ROWS, layers=1)
    np.testing.assert_allclose(run(result.model_path, ROWS)[0][:, 3], normal(16)[3], rtol=1e-5)


@pytest.mark.parametrize("opset", [7, 9, 11, 12, 21, 23])
def test_old_and_new_opsets(quantized, opset):
    text = "g (float[N,6,16] x) => (float[N,6,16] y) { h = MatMul(x, w) y = Softmax<axis=1>(h) }"
    quantized(model_from(text, opset, w=weight(16, 16)), TOKENS, layers=1)


def test_fused_attention(quantized):
    text = """g (float[N,6,16] x) => (float[N,6,16] y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)
    }"""
    quantized(model_from(text, 23, **{f"w{name}": weight(16, 16, seed=ord(name)) for name in "qkv"}), TOKENS, layers=3)


def test_an_op_that_the_executor_lacks(quantized):
    text = "g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) a = com.microsoft.QuickGelu(h) y = MatMul(a, v) }"
    model = model_from(text, w=weight(16, 16), v=weight(16, 16, seed=1))
    quantized(model, ROWS, layers=2)
    quantized(model, ROWS, layers=2, train="lsq", train__steps=20)


@pytest.mark.parametrize("batch", [1, 7])
def test_a_fixed_batch_size_with_a_ragged_end(quantized, batch):
    quantized(linear(batch=batch), ROWS, layers=1)


def test_a_batch_of_one_hidden_in_a_reshape(tmp_path):
    text = "g (float[N,4,4] x) => (float[1,16] y) { f = Reshape(x, shape) y = MatMul(f, w) }"
    model = model_from(text, shape=np.int64([1, 16]), w=weight(16, 16))
    assert quantmill.quantize(model, normal(160, 4, 4), output_dir=tmp_path).metrics["sqnr_db"] >= 28


def test_a_tensor_that_is_empty_for_some_batches(tmp_path):
    text = """g (float[N,16] x) => (float[M,16] y) {
        first = Gather<axis=1>(x, zero)  keep = Greater(first, bar)  rows = Compress<axis=0>(x, keep)
        y = MatMul(rows, w)
    }"""
    model = model_from(text, zero=np.int64(0), bar=np.float32(0), w=weight(16, 16))
    assert quantmill.quantize(model, ROWS, output_dir=tmp_path, data__batch_size=2).metrics["sqnr_db"] >= 28


@pytest.mark.parametrize("masked", [-3.4e38, -np.inf, -10000])
@pytest.mark.parametrize("target", ["onnxruntime", "academic"])
def test_an_attention_mask_sets_no_scale(tmp_path, masked, target):
    text = """g (float[N,6,16] x, bool[N,1,6] mask) => (float[N,6,16] y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  t = Transpose<perm=[0,2,1]>(k)  scores = MatMul(q, t)
        bias = Where(mask, zero, masked)  hidden = Add(scores, bias)  p = Softmax(hidden)
        mixed = MatMul(p, x)  y = MatMul(mixed, wo)
    }"""
    kernels = {f"w{name}": weight(16, 16, seed=ord(name)) / 2 for name in "qko"}
    model = model_from(text, zero=np.float32(0), masked=np.float32(masked), **kernels)
    data = TOKENS | {"mask": np.arange(6) <= np.arange(160).reshape(-1, 1, 1) % 6}
    assert quantmill.quantize(model, data, target=target, output_dir=tmp_path).metrics["sqnr_db"] >= 28


def test_weights_in_external_files(tmp_path, monkeypatch):
    """A stand-in for a model over 2 GB, which benchmarks/large_model.py quantizes for real."""
    model = model_from("g (float[N,64] x) => (float[N,512] y) { y = MatMul(x, w) }", w=weight(64, 512))
    onnx.save(model, tmp_path / "float.onnx", save_as_external_data=True, location="weights.bin")
    monkeypatch.setitem(writer.save_onnx.__kwdefaults__, "single_file_limit", 1000)
    result = quantmill.quantize(tmp_path / "float.onnx", normal(160, 64), precision="w8", output_dir=tmp_path / "out")
    assert (tmp_path / "out" / "model.onnx.data").stat().st_size >= 64 * 512
    assert result.metrics["sqnr_db"] >= 28 and 3 < result.metrics["size_ratio"] < 4


def test_no_compiler_is_needed(quantized, monkeypatch):
    for name in ("PATH", "CC", "CXX"):
        monkeypatch.setenv(name, "/nonexistent")
    quantized(linear(), ROWS, layers=1, train="lsq", train__steps=5)


def test_products_that_saturate_without_vnni_come_out_right(tmp_path):
    """All codes are near their maximum."""
    model, data = linear(w=1 - np.abs(normal(16, 16, std=0.02))), 1 - np.abs(normal(160, 16, std=0.02))
    result = quantmill.quantize(model, data, output_dir=tmp_path)
    assert sqnr_db(run(model, {"x": data})[0], run(result.model_path, {"x": data})[0]) >= 45
    assert not any("VNNI" in warning for warning in result.warnings)


@pytest.mark.parametrize("method", ["lsq", "pact"])
def test_learned_scales_stay_positive_at_any_rate(quantized, method):
    quantized(residual_cnn(), images(160), layers=3, train=method, train__steps=10, train__scale_rate=3.0)


@pytest.mark.parametrize("calibration", ["percentile", "mse"])
def test_a_histogram_keeps_the_negative_side_of_a_graph_output(quantized, calibration):
    model = model_from(
        "g (float[N,3,8,8] x) => (float[N,4,8,8] y) { y = Conv(x, w, b) }", w=weight(4, 3, 1, 1), b=np.float32([-5] * 4)
    )
    quantized(model, images(160), layers=1, calibration=calibration)


def test_a_float16_model(quantized):
    text = "g (float16[N,16] x) => (float16[N,16] y) { y = Gemm(x, w, b) }"
    model = model_from(text, w=(weight(16, 16) / 1000).astype(np.float16), b=normal(16, std=1e-5).astype(np.float16))
    quantized(model, {"x": (ROWS["x"] / 10).astype(np.float16)}, layers=1)


def test_a_shared_weight_is_stored_once_and_a_shared_bias_for_each_use(quantized):
    text = "g (float[N,64] x) => (float[N,64] y) { a = Gemm(x, w, b) s = Mul(a, a) y = Gemm(s, w, b) }"
    result = quantized(model_from(text, w=weight(64, 64), b=normal(64)), {"x": normal(160, 64)}, layers=2)
    assert len(stored(result, TensorProto.INT8, 64 * 64)) == 1 and not stored(result, TensorProto.FLOAT, 64 * 64)


@pytest.mark.parametrize("precision", ["w8a8", "w4a8"])
def test_tied_embeddings_are_stored_once(tmp_path, precision):
    text = """g (int64[N,6] x) => (float[N,6,100] y) {
        e = Gather(table, x)  h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t)
    }"""
    data = {"x": np.random.default_rng(0).integers(0, 100, (160, 6))}
    result = quantmill.quantize(model_from(text, table=weight(100, 32)), data, precision=precision, output_dir=tmp_path)
    tables = [item for item in onnx.load(result.model_path).graph.initializer if np.prod(item.dims) == 3200]
    assert [item.data_type for item in tables] == [TensorProto.INT8]
    assert result.metrics["integer_layers"] == 1 and result.metrics["simulation_sqnr_db"] > 50
    assert result.metrics["sqnr_db"] >= (28 if precision == "w8a8" else 18)


def test_one_weight_read_along_both_axes(quantized):
    text = "g (float[N,64] x) => (float[N,64] y) { a = Gemm(x, w) y = Gemm<transB=1>(a, w) }"
    result = quantized(model_from(text, w=weight(64, 64)), {"x": normal(160, 64)}, layers=2)
    assert len(stored(result, TensorProto.INT8, 64 * 64)) == 1


def test_names_that_clash_with_generated_ones(quantized):
    text = """g (float[N,16] x) => (float[N,16] x_q_dq) {
        x_q = MatMul(x, w)  w_q = Tanh(x_q)  x_scale = MatMul(w_q, w_scale)  x_q_dq = Neg(x_scale)
    }"""
    result = quantized(model_from(text, w=weight(16, 16), w_scale=weight(16, 16, seed=1)), ROWS, layers=2)
    onnx.checker.check_model(result.model_path, full_check=True)


@pytest.mark.parametrize("train", ["none", "lsq"])
def test_a_large_bias_beside_tiny_weights(quantized, train):
    bias = normal(16, std=100)
    bias[0] = 0  # So that one output depends on the sample.
    quantized(linear(w=weight(16, 16) * 1e-7, b=bias), ROWS, layers=1, train=train, train__steps=10)


def test_a_detectors_scores_do_not_share_a_scale_with_its_boxes(quantized):
    text = """g (float[N,3,8,8] x) => (float[N,6,8,8] y) {
        a = Conv(x, wb)  b = Conv(x, ws)  unit = Sigmoid(a)  boxes = Mul(unit, side)  scores = Sigmoid(b)
        y = Concat<axis=1>(boxes, scores)
    }"""
    model = model_from(text, wb=weight(4, 3, 1, 1), ws=weight(2, 3, 1, 1), side=np.float32(640))
    result = quantized(model, images(160), layers=2)
    assert sqnr_db(run(model, images())[0][:, 4:], run(result.model_path, images())[0][:, 4:]) >= 28


@pytest.mark.parametrize(
    ("op", "shape", "axis", "layers"),
    [
        ("Conv(x, w)", (6, 6, 1), 0, 1),
        ("ConvTranspose(x, w)", (6, 6, 1), 1, 0),
        ("MatMul(x, w)", (6, 6), 1, 1),
        ("MatMul(w, x)", (6, 6), 0, 0),
        ("Gemm(row, w, b)", (6, 6), 1, 1),
        ("Gemm<transB=1, alpha=0.5, beta=2.0>(row, w, b)", (6, 6), 0, 1),
    ],
)
def test_each_op_has_its_own_channel_axis(quantized, op, shape, axis, layers):
    """Channels differ a thousandfold, and a division evens them out again: scales on another axis would fail."""
    sizes = np.float32([1, 1, 1, 1e-3, 1e-3, 1e-3])
    kernel = np.moveaxis(np.moveaxis(weight(*shape), axis, -1) * sizes, -1, axis)
    is_last = "Gemm" in op or op == "MatMul(x, w)"
    if op.startswith("Conv("):
        kernel = np.abs(kernel)  # A Conv's output has one scale, so only its weights can be checked.
        sizes = np.ones(6, np.float32)
    text = f"""g (float[N,6,6] x) => (float[N,A] y) {{
        row = ReduceMean<axes=[1], keepdims=0>(x)  h = {op}  t = Sin(h)  e = Div(t, sizes)  y = Flatten(e)
    }}"""
    model = model_from(text, w=kernel / 4, b=(normal(6) * sizes / 9)[None], sizes=sizes if is_last else sizes[:, None])
    result = quantized(model, {"x": normal(160, 6, 6)}, layers)
    (codes,) = (onnx.numpy_helper.to_array(item) for item in stored(result, TensorProto.INT8, 36))
    assert (np.abs(np.moveaxis(codes.astype(int), axis, 0).reshape(6, -1)).max(1) >= 64).all()


@pytest.mark.slow
def test_calibration_keeps_no_activations(tmp_path):
    def peak(samples):
        np.savez(tmp_path / "data.npz", x=normal(samples, 3, 64, 64))
        model = model_from("g (float[N,3,64,64] x) => (float[N,2,64,64] y) { y = Conv(x, w) }", w=weight(2, 3, 1, 1))
        tracemalloc.start()
        result = quantmill.quantize(model, tmp_path / "data.npz", data__samples=samples, output_dir=tmp_path / "out")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.metrics["sqnr_db"] >= 28
        return size

    peak(64)  # The first run in a process also imports modules and fills caches.
    assert peak(1600) < 1.5 * peak(400)


def test_floats_that_feed_resize_scales_stay_exact(quantized):
    text = """g (float[N,3,8,8] x) => (float[N,3,H,W] y) {
        c = Conv(x, w)  s = Shape(c)  f = Cast<to=1>(s)  wanted = Mul(f, growth)  scales = Div(wanted, f)
        up = Resize<mode="nearest">(c, , scales)  y = Conv(up, v)
    }"""
    model = model_from(text, w=weight(3, 3, 1, 1), v=weight(3, 3, 1, 1, seed=1), growth=np.float32([1, 1, 3, 3]))
    quantized(model, images(160), layers=2)


def test_layers_inside_if_and_loop(quantized):
    text = """g (float[N,16] x) => (float[N,16] y) {
        total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)
        chosen = If(positive) <
            then_branch = a () => (float[N,16] left) { left = MatMul(x, w) },
            else_branch = b () => (float[N,16] right) { right = MatMul(x, v) }>
        y = Loop(three, , chosen) <body = c (int64 i, bool go, float[N,16] h) => (bool on, float[N,16] next) {
            on = Identity(go)  mixed = MatMul(h, u)  next = Tanh(mixed)
        }>
    }"""
    kernels = {name: weight(16, 16, seed=ord(name)) for name in "wvu"}
    model = model_from(text, zero=np.float32(0), three=np.int64(3), **kernels)
    for train in ("none", "lsq"):
        result = quantized(model, ROWS, layers=3, train=train, train__steps=10)
        assert not stored(result, TensorProto.FLOAT, 256)


def test_nothing_to_quantize_is_an_error(tmp_path):
    with pytest.raises(quantmill.InputError, match="Nothing would be quantized"):
        quantmill.quantize(
            model_from("g (float[N,16] x) => (float[N,16] y) { y = Tanh(x) }"), ROWS, output_dir=tmp_path
        )
    assert list(tmp_path.iterdir()) == []
