import numpy as np
import pytest

from tests.graph.models import build, ints, normal, op_types, prepare

IMAGE, ROWS = {"x": normal(2, 4, 6, 6)}, {"x": normal(4, 4)}
CONSTANTS = {
    "w": normal(4, 4, 3, 3),
    "grouped": normal(4, 2, 3, 3),
    "m": normal(4, 4, seed=1),
    "v": normal(4),
    "positive": np.abs(normal(4, seed=1)) + 0.5,
    "channel": normal(1, 4, 1, 1),
    "row": normal(1, 4),
    "column": normal(4, 1),
    "scalar": np.float32(3),
    "pads": ints(0, 0, 1, 2, 0, 0, 3, 0),
    "crop": ints(0, 0, -1, 0, 0, 0, 0, 0),
}
NORM = "y = BatchNormalization<epsilon=0.1>(c, v, v, v, positive)"
TO_FIRST, TO_LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"


def cleaned(body, feed, folder):
    shape = ",".join(map(str, feed["x"].shape[1:]))
    return prepare(build(f"g (float[N,{shape}] x) => (float[] y) {{ {body} }}", **CONSTANTS), feed, folder)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"c = Conv(x, w, v) {NORM}", "Conv"),
        (f"c = ConvTranspose<group=2>(x, grouped) {NORM}", "ConvTranspose"),
        ("c = Conv<group=2>(x, grouped) d = Mul(channel, c) e = Add(d, channel) y = Div(e, scalar)", "Conv"),
        ("c = Conv(x, w) y = Sub(channel, c)", "Conv"),
        ("c = Conv(x, w) y = Div(channel, c)", "Conv Div"),
        ("c = Conv(x, w) y = Add(c, v)", "Conv Add"),  # Along the width, which happens to be 4 too.
        ("c = Conv(x, w) d = Mul(c, channel) y = Add(c, d)", "Conv Mul Add"),
        (f"d = Conv(x, w) c = Conv(d, w) {NORM}", "Conv Conv BatchNormalization"),
        ("p = Pad(x, pads) y = Conv<pads=[1,0,1,0]>(p, w)", "Conv"),
        ('p = Pad(x, pads) y = Conv<auto_pad="VALID">(p, w)', "Conv"),
        ('p = Pad(x, pads) y = Conv<auto_pad="SAME_UPPER">(p, w)', "Pad Conv"),
        ("p = Pad(x, pads, scalar) y = Conv(p, w)", "Pad Conv"),
        ('p = Pad<mode="edge">(x, pads) y = Conv(p, w)', "Pad Conv"),
        ("p = Pad(x, crop) y = Conv(p, w)", "Pad Conv"),
        ("c = Conv(x, w) r = MatMul(c, m) y = Add(r, v)", "Conv MatMul Add"),
        (f"c = Conv(x, w) t = {TO_LAST}(c) a = Add(t, v) r = Relu(a) s = Add(r, a) y = {TO_FIRST}(s)", "Conv Relu Add"),
        (f"t = {TO_LAST}(x) y = {TO_LAST}(t)", "Transpose"),
        (f"t = {TO_LAST}(x) y = {TO_FIRST}(t)", "Identity"),
        (f"t = {TO_LAST}(x) s = Softmax(t) y = {TO_FIRST}(s)", "Transpose Softmax Transpose"),
    ],
)
def test_convolutions(tmp_path, body, expected):
    assert op_types(cleaned(body, IMAGE, tmp_path)) == expected.split()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = MatMul(x, m) y = Add(v, c)", "Gemm"),
        (f"c = MatMul(x, m) {NORM}", "Gemm"),
        (f"c = Gemm<transB=1>(x, m, row) {NORM}", "Gemm"),
        ("y = Gemm<alpha=0.5, beta=2.0>(x, m, row)", "Gemm"),
        ("y = Gemm<beta=2.0, transA=1>(x, m, scalar)", "Gemm"),
        ("y = Gemm<beta=2.0>(x, m, column)", "Gemm Add"),
        ("y = Gemm<beta=2.0>(x, m, x)", "Mul Gemm Add"),
        ("y = Gemm<alpha=0.5>(x, x, v)", "Gemm Mul Add"),
    ],
)
def test_gemm_is_plain(tmp_path, body, expected):
    model = cleaned(body, ROWS, tmp_path)
    assert op_types(model) == expected.split()
    (gemm,) = (node for node in model.graph if node.op_type == "Gemm")
    assert not {"alpha", "beta"} & set(gemm.attributes)
    assert all(bias.const_value.shape == (4,) for bias in gemm.inputs[2:])


def test_a_layer_keeps_its_name_and_takes_that_of_the_folded_result(tmp_path):
    (conv, _) = cleaned("[first] c = Conv(x, w) scaled = Mul(c, channel) y = Relu(scaled)", IMAGE, tmp_path).graph
    assert (conv.name, conv.inputs[1].name, conv.outputs[0].name) == ("first", "w", "scaled")


def test_layers_share_their_weight_but_not_their_bias(tmp_path):
    first, second = cleaned("same = Identity(v) c = Conv(x, w, v) y = Conv(c, w, same)", IMAGE, tmp_path).graph
    assert first.inputs[1] is second.inputs[1]
    assert first.inputs[2] is not second.inputs[2]
