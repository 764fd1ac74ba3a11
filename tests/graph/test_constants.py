import numpy as np
import onnx
import pytest

from tests.graph.models import build, ints, normal, op_counts, op_types, prepare

ROWS, TOKENS = {"x": normal(2, 128)}, {"ids": ints(1, 5, 7)}


def stored(model):
    return sum(value.const_value.size for value in model.graph.initializers.values())


def on_rows(body, folder, **weights):
    return prepare(build(f"g (float[N,128] x) => (float[] y) {{ {body} }}", **weights), ROWS, folder)


def test_a_chain_on_a_large_weight_is_folded(tmp_path):
    body = "r = Reshape(w, shape) c = Cast<to=1>(r) t = Transpose(c) y = MatMul(x, t)"
    model = on_rows(body, tmp_path, w=np.arange(256 * 128, dtype=np.int32), shape=ints(256, 128))
    assert (op_types(model), stored(model)) == (["MatMul"], 256 * 128)


def test_the_parts_of_a_packed_weight_are_folded(tmp_path):
    body = "p = Slice(w, a, b) q = Slice(w, b, c) h = MatMul(x, p) y = MatMul(h, q)"
    model = on_rows(body, tmp_path, w=normal(256, 128), a=ints(0), b=ints(128), c=ints(256))
    assert (op_types(model), stored(model)) == (["MatMul", "MatMul"], 256 * 128)


def test_a_weight_that_each_use_transposes_is_stored_once(tmp_path):
    model = on_rows("p = Transpose(w) q = Transpose(w) h = MatMul(x, p) y = MatMul(h, q)", tmp_path, w=normal(128, 128))
    assert (op_types(model), stored(model)) == (["MatMul", "MatMul"], 128 * 128)


@pytest.mark.parametrize(
    "maker",
    ["ConstantOfShape<value=float[1] {2}>(shape)", "Expand(one, shape)", "Tile(one, shape)", "Mul(row, column)"],
)
def test_folding_never_inflates(tmp_path, maker):
    weights = {"shape": ints(128, 512), "one": normal(1, 1), "row": normal(1, 512), "column": normal(128, 1)}
    assert stored(on_rows(f"w = {maker} y = MatMul(x, w)", tmp_path, **weights)) <= 640


def test_only_fixed_shapes_are_folded(tmp_path):
    body = "a = Shape<start=1>(x) b = Shape<end=1>(x) s = Concat<axis=0>(a, b) y = Reshape(x, s)"
    assert op_types(on_rows(body, tmp_path)) == ["Shape", "Concat", "Reshape"]


@pytest.mark.parametrize("rows", [16, 2000])
@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("t = Transpose(table) y = MatMul(e, t)", {"Gather": 1, "Transpose": 1, "MatMul": 1}),
        ("y = MatMul(e, transposed)", {"Gather": 1, "Transpose": 1, "MatMul": 1}),
        ("y = Gemm<transB=1>(e, copy)", {"Gather": 1, "Gemm": 1}),
    ],
)
def test_a_tied_table_is_stored_once(tmp_path, rows, head, expected):
    table = normal(rows, 8)
    text = f"g (int64[N] ids) => (float[] y) {{ e = Gather(table, ids) {head} }}"
    model = prepare(build(text, table=table, transposed=table.T, copy=table), TOKENS, tmp_path)
    assert (op_counts(model), list(model.graph.initializers)) == (expected, ["table"])


def test_a_table_that_differs_in_one_number_is_not_tied(tmp_path):
    other = normal(2000, 8).T.copy()
    other[-1, -1] += 1e-3
    text = "g (int64[N] ids) => (float[] y) { e = Gather(table, ids) y = MatMul(e, other) }"
    assert stored(prepare(build(text, table=normal(2000, 8), other=other), TOKENS, tmp_path)) == 2 * other.size


def test_sparse_constants_become_dense(tmp_path):
    source = build("g (float[N,128] x) => (float[] y) { y = MatMul(x, w) }")
    parts = onnx.numpy_helper.from_array(np.float32([2, 3]), "w"), onnx.numpy_helper.from_array(ints(1, 200))
    source.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [128, 2]))
    assert prepare(source, ROWS, tmp_path).graph.initializers["w"].const_value.numpy()[100, 0] == 3


def test_constant_outputs_keep_their_names(tmp_path):
    text = """g (float[N,128] x) => (float[N,128] y, float[3] w, float[3] folded, float literal)
        { y = Relu(x) folded = Neg(w) literal = Constant<value_float=2.0>() }"""
    assert op_counts(prepare(build(text, w=normal(3)), ROWS, tmp_path)) == {"Relu": 1, "Identity": 3}
