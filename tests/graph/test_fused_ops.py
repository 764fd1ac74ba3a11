"""Graphs that ONNX Runtime's optimizer has fused."""

import numpy as np
import onnx
import pytest

import quantmill
from quantmill import TorchExecutor, ops
from quantmill.ort_session import open_session, session_options
from tests.graph.models import build, normal, op_counts, op_types, prepare, run
from tests.support.models import Case, model_from, optimized_op_types, sqnr_db, weight

MS = "com.microsoft"
FEED = {"x": normal(2, 4, 4, 4)}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ('FusedConv<activation="Relu">(x, w, b)', ["Conv", "Relu"]),
        ('FusedConv<activation="Clip", activation_params=[-0.5, 1.0]>(x, w)', ["Conv", "Clip"]),
        ('FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, w, b, x)', ["Conv", "Add", "LeakyRelu"]),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w)', ["Conv", "HardSigmoid"]),
        ("FusedMatMul<transB=1, alpha=0.5>(x, m)", ["MatMul", "Mul"]),
        ("FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)", ["Transpose", "Transpose", "MatMul"]),
        ("BiasGelu(x, b)", ["Add", "Gelu"]),
        ("FastGelu(x, b)", ["Add", "FastGelu"]),
        ("QuickGelu<alpha=1.0>(x)", ["Sigmoid", "Mul"]),
        ("QuickGelu(x)", ["QuickGelu"]),
    ],
)
def test_a_fused_op_becomes_native_ones_with_the_same_result(node, expected, tmp_path):
    constants = dict(w=normal(4, 4, 1, 1), b=normal(4), m=normal(4, 4))
    model = build(f"g (float[N,4,4,4] x) => (float[] y) {{ y = {MS}.{node} }}", **constants)
    assert op_types(prepare(model, FEED, tmp_path)) == expected
    case = Case(model, {"x": normal(16, 4, 4, 4)})
    assert all(ops.is_native(node, case.model.ir.opset_imports) for node in case.model.ir.graph)
    np.testing.assert_allclose(TorchExecutor(case.model).run(FEED)["y"], run(model, FEED)[0], atol=1e-4)


def test_a_fused_gemm_keeps_its_activations_parameter(tmp_path):
    node = f'{MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, w, b)'
    model = build(f"g (float[N,4] x) => (float[] y) {{ y = {node} }}", w=normal(3, 4), b=normal(3))
    assert op_types(prepare(model, {"x": normal(5, 4)}, tmp_path)) == ["Gemm", "LeakyRelu"]


@pytest.mark.parametrize(
    ("equation", "shape", "expected"),
    [
        ("nhsd,de", (6, 7), ["MatMul", "Transpose"]),
        ("...d,dz", (6, 7), ["MatMul"]),
        ("nhsd,hde->nse", (4, 6, 7), ["Transpose", "Reshape", "MatMul"]),
        ("n...d,hdk->nh...k", (2, 6, 7), ["MatMul", "Reshape", "Transpose"]),
        ("nc...,co->no...", (4, 7), ["Transpose", "MatMul", "Transpose"]),
        ("nhsd,hde->nhse", (4, 6, 7), ["Einsum"]),
    ],
)
def test_a_dense_einsum_becomes_a_matmul_whatever_the_order_of_its_axes(equation, shape, expected, tmp_path):
    model = build(
        f'g (float[N,4,5,6] x) => (float[] y) {{ y = Einsum<equation="{equation}">(x, w) }}', w=normal(*shape)
    )
    assert op_types(prepare(model, {"x": normal(2, 4, 5, 6)}, tmp_path)) == expected


def bert(attention, opset=17):
    text = f"""g (int32[N,S] ids, int32[N,S] kinds, int32[N,S] mask) => (float[N,S,32] y, float[N,S,32] total) {{
        [embed] e, lengths = {MS}.EmbedLayerNormalization(ids, kinds, words, places, segments, gain, shift, mask)
        [attend] a = {MS}.Attention{attention}  p = MatMul(a, w)
        y, "", "", total = {MS}.SkipLayerNormalization<epsilon=0.001>(e, p, gain, shift, shift)
    }}"""
    matrices = dict(words=normal(200, 32), places=normal(16, 32), segments=normal(2, 32), w=normal(32, 32) / 6)
    vectors = dict(gain=1 + normal(32) / 8, shift=normal(32, seed=1) / 8, bias=normal(96) / 8)
    return build(text, opset, qkv=normal(32, 96) / 6, **matrices, **vectors)


def sentences(count):
    random = np.random.default_rng(0)
    mask = np.arange(6) < random.integers(2, 7, (count, 1))
    arrays = dict(ids=random.integers(200, size=(count, 6)), kinds=random.integers(2, size=(count, 6)), mask=mask)
    return {name: array.astype(np.int32) for name, array in arrays.items()}


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    "attention",
    [
        "<num_heads=4>(e, qkv, bias, lengths)",
        "<num_heads=2, scale=0.1, mask_filter_value=-3.0>(e, qkv, bias, mask)",
        "<num_heads=2, unidirectional=1, qkv_hidden_sizes=[32,32,32]>(e, qkv, bias)",
    ],
)
def test_a_fused_transformer_runs_in_torch_with_the_same_result(attention, opset, tmp_path):
    model, feed = bert(attention, opset), sentences(3)
    counts = op_counts(prepare(model, feed, tmp_path))
    assert (counts["MatMul"], counts["MultiHeadAttention"], counts["Attention"]) == (4, 1, 0)
    case = Case(model, sentences(16))
    assert all(ops.is_native(node, case.model.ir.opset_imports) for node in case.model.ir.graph)
    for found, expected in zip(TorchExecutor(case.model).run(feed).values(), run(model, feed), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("declared", "mask"),
    [("M", [5, 3, 4]), ("M", [5, 3, 4, 0, 1, 2]), ("N,1", [[1], [0], [1]]), ("N,S,S", np.tril(np.ones((3, 5, 5))))],
)
def test_attention_is_split_with_any_mask(declared, mask, tmp_path):
    text = f"""g (float[N,S,8] x, int32[{declared}] mask) => (float[N,S,8] y) {{
        y = {MS}.Attention<num_heads=2>(x, qkv, bias, mask)
    }}"""
    model, feed = build(text, qkv=normal(8, 24), bias=normal(24)), {"x": normal(3, 5, 8), "mask": np.int32(mask)}
    assert op_counts(prepare(model, feed, tmp_path))["MatMul"] == 3


def test_a_cnn_that_the_runtime_saved_is_quantized_like_its_source(tmp_path):
    text = """g (float[N,3,H,W] x) => (float[] y, float[] z) {
        a = Conv<pads=[1,1,1,1]>(x, stem, b)  h = HardSwish(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(h)
        d = Conv<group=32, pads=[1,1,1,1]>(p, depthwise)  s = Add(d, p)  r = Relu(s)
        m = GlobalAveragePool(r)  g = Conv(m, gate)  e = Add(r, g)
        u = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(e, "", twice)
        n = Conv<pads=[1,1,1,1]>(u, narrow)  t = Erf(n)  c = Conv(t, last)  y = Transpose<perm=[0,2,3,1]>(c)
        z = AveragePool<kernel_shape=[2,2]>(c)
    }"""
    shapes = dict(stem=(32, 3, 3, 3), depthwise=(32, 1, 3, 3), gate=(32, 32, 1, 1), narrow=(20, 32, 3, 3))
    weights = {name: weight(*shape) for name, shape in (shapes | dict(last=(12, 20, 1, 1))).items()}
    model, options = model_from(text, b=normal(32), twice=np.float32([1, 1, 2, 2]), **weights), session_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    open_session(model.SerializeToString(), options)
    settings = dict(refine="none", search__floor_db=None, output_dir=tmp_path / "out")
    result = quantmill.quantize(tmp_path / "saved.onnx", normal(32, 3, 8, 8), **settings)
    assert result.metrics["integer_layers"] == 5 and not any("skipped" in note for note in result.notes)
    feed = {"x": normal(2, 3, 8, 8)}
    assert sqnr_db(run(model, feed)[0], run(onnx.load(result.model_path), feed)[0]) > 25


def test_attention_keeps_its_cache(tmp_path):
    text = f"""g (float[N,S,8] x, float[2,N,2,P,4] past) => (float[N,S,8] y, float[2,N,2,T,4] present) {{
        y, present = {MS}.Attention<num_heads=2, unidirectional=1>(x, qkv, bias, "", past)
    }}"""
    feed = {"x": normal(3, 2, 8), "past": normal(2, 3, 2, 5, 4)}
    assert op_counts(prepare(build(text, qkv=normal(8, 24), bias=normal(24)), feed, tmp_path))["MatMul"] == 3


@pytest.mark.parametrize(
    ("overrides", "products"),
    [
        ([], 4),
        ([{"name": "attend", "precision": "float"}], 1),
        ([{"op_type": "Attention", "precision": "float"}], 1),
        ([{"op_type": "MultiHeadAttention", "precision": "float"}], 4),
    ],
)
def test_its_layers_are_quantized_and_overrides_go_by_the_source(overrides, products, tmp_path):
    model = bert("<num_heads=4>(e, qkv, bias, lengths)")
    result = quantmill.quantize(model, sentences(128), overrides=overrides, output_dir=tmp_path)
    assert result.metrics["integer_layers"] == products and result.metrics["sqnr_db"] > 30
    assert "MultiHeadAttention" in optimized_op_types(result.model_path)
    assert not any("fused" in warning for warning in result.warnings)
