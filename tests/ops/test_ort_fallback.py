import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch

from quantmill import ops
from quantmill.ops import layers, ort_fallback
from tests.ops.running import assert_same, from_text, one_node, run_in_runtime, run_in_torch, runner_for

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
AROUND_A_CONTRIB_OP = """g (float[N,4] x, float[4] w) => (float[N,4] y) {
    fused = com.microsoft.BiasGelu(x, w)
    scaled = Mul(fused, w)
    y = Add(scaled, x)
}"""


def test_training_goes_on_around_a_fallback():
    x, w = torch.tensor(X, requires_grad=True), torch.ones(4, requires_grad=True)
    (y,) = runner_for(from_text(AROUND_A_CONTRIB_OP)).run({"x": x, "w": w}, ["y"])
    y.sum().backward()
    torch.testing.assert_close(w.grad, torch.nn.functional.gelu(x.detach() + 1).sum(0))
    torch.testing.assert_close(x.grad, torch.ones_like(x))


def test_a_session_is_reused_and_few_are_kept(monkeypatch):
    opened, open_session = [], ort_fallback.open_session
    monkeypatch.setattr(ort_fallback, "open_session", lambda *given: opened.append(1) or open_session(*given))
    runner = runner_for(from_text(AROUND_A_CONTRIB_OP))

    def sessions_after(*batches):
        for batch, wanted in zip(batches, ["y", "fused"] * 3, strict=False):
            assert len(runner.run({"x": torch.ones(batch, 4), "w": torch.ones(4)}, [wanted])[0]) == batch
        return len(opened)

    assert sessions_after(8, 8, 3, 8, 3) == 2
    assert sessions_after(5, 8) == 4


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        one_node("Softmax", [X.reshape(3, 2, 2)], opset=11, axis=1),
        one_node("Clip", [X], opset=10, min=-1.0),
        one_node("Add", [np.uint32([1, 2]), np.uint32([3, 4])]),
        one_node("Equal", [np.array(["a", "é"], object), np.array(["a", "e"], object)]),
        one_node("Cast", [np.int64([3])], to=ir.DataType.STRING),
        one_node("Scaler", [X], domain="ai.onnx.ml", offset=[1.0], scale=[2.0]),
        one_node("SkipLayerNormalization", [X[None], X[None], X[0], None, X[1]], domain="com.microsoft"),
    ],
    ids=["old meaning", "old attribute", "uint32", "strings in", "strings out", "other domain", "absent input"],
)
def test_what_is_not_native_is_said_so_and_equals_the_runtime(model, feed, fallbacks):
    loaded = ir.from_proto(model)
    assert not ops.is_native(loaded.graph[0], loaded.opset_imports)
    assert_same(run_in_torch(model, feed), run_in_runtime(model, feed))
    assert fallbacks == [loaded.graph[0].op_type]


def test_an_unknown_attribute_or_choice_is_not_native():
    def is_native(**attributes):
        return ops.is_native(ir.from_proto(one_node("Gelu", [X], **attributes)[0]).graph[0], {"": 21})

    assert is_native(approximate="tanh")
    assert not is_native(approximate="sigmoid")
    assert not is_native(invented=1)


def test_an_op_may_decline_at_run_time(fallbacks):
    model, feed = one_node(
        "Resize", [np.uint8([[[[0, 90], [40, 255]]]]), None, np.float32([1, 1, 2, 2])], mode="linear"
    )
    assert_same(run_in_torch(model, feed), run_in_runtime(model, feed))
    assert fallbacks == ["Resize"]


def test_an_error_in_a_native_op_is_not_hidden(monkeypatch, fallbacks):
    def broken(x):
        raise RuntimeError("broken")

    monkeypatch.setattr(layers, "_require_product_kernel", broken)
    with pytest.raises(RuntimeError, match="broken"):
        run_in_torch(*one_node("MatMul", [X, X.T]))
    assert not fallbacks


def test_int4_crosses_in_both_directions():
    model = from_text(
        """g (float[5] x, int4 zero) => (int4[5] q, float[5] y) <float s = {0.5}> {
            q = QuantizeLinear(x, s, zero)
            y = DequantizeLinear(q, s, zero)
        }"""
    )
    q, y = run_in_torch(model, {"x": np.float32([-9, -1, 0, 1.2, 9]), "zero": np.array(1, ml_dtypes.int4)})
    assert (q.dtype, q.tolist()) == (ml_dtypes.int4, [-8, -1, 1, 3, 7])
    assert y.tolist() == [-4.5, -1, 0, 1, 3]


def test_string_constants_stay_text():
    model = from_text('g (string[2] x) => (bool[2] y) <string[2] known = {"é", "b"}> { y = Equal(x, known) }')
    assert run_in_torch(model, {"x": np.array(["é", "a"], object)})[0].tolist() == [True, False]


def test_one_value_may_differ_between_two_ports():
    model = from_text("g (float[4] x) => (float[4] y) { y = com.microsoft.BiasGelu(x, x) }")
    kernel = ops.kernel_for(ir.from_proto(model).graph[0], {"": 21, "com.microsoft": 1})
    assert kernel([torch.full([4], 10.0), torch.full([4], 20.0)], {})[0].tolist() == [30] * 4


def test_a_fallbacks_body_reads_outer_values(fallbacks):
    model = from_text(
        """g (float[1,4] start, float[1,3,4] x, float[4] w) => (float[1,4] y) {
            step = Neg(w)
            y = Scan("", start, x) <num_scan_inputs = 1, body = b (float[4] total, float[4] row) => (float[4] new) {
                scaled = Mul(row, step)
                new = Add(total, scaled)
            }>
        }""",
        opset=8,
    )
    (y,) = run_in_torch(model, {"start": X[:1], "x": X[None], "w": X[1]})
    np.testing.assert_allclose(y, X[:1] - (X * X[1]).sum(0), atol=1e-6)
    assert fallbacks == ["Scan"]
