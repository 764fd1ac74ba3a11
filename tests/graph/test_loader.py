import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantmill.graph import PreparedModel, load_model, loader, open_model, save_onnx
from quantmill.graph.analysis.equivalence import agrees
from quantmill.graph.editor import nodes_of
from quantmill.graph.nodes import NameSource, all_values
from tests.graph.models import build, ints, normal, op_counts, op_types, prepare

ROWS = {"x": normal(2, 4)}
HEAD = "g (float[N,4] x) => (float[N,4] y)"


def test_an_untidy_graph_is_tidied_and_its_metadata_kept(tmp_path):
    text = """g (float[N,4] x, float[4,4] w) => (float[N,4] y, float[N,4] twin, float[N,4] echo) <int64[7] h> {
        y = Identity(d) twin = Identity(d) echo = Identity(x) d, mask = Dropout(r) dead = Neg(h)
        r = Relu(h) [same] h = MatMul(x, w) }"""
    source = build(text, w=normal(4, 4))
    source.graph.value_info[0].CopyFrom(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, [7, 9]))
    onnx.helper.set_model_props(source, {"classes": "a,b"})
    model = prepare(source, ROWS, tmp_path)
    assert op_counts(model) == {"MatMul": 1, "Relu": 1, "Identity": 2}
    (matmul,) = nodes_of(model, "MatMul")
    assert (matmul.name, matmul.outputs[0].shape) == ("same", ir.Shape(["N", 4]))
    assert model.metadata_props == {"classes": "a,b"}


def test_functions_are_inlined(tmp_path):
    function = """<domain: "local", opset_import: ["" : 16]>
        f <k> (a) => (b) { s = Constant<value_float: float = @k>() b = Mul(a, s) }"""
    source = build(f"{HEAD} {{ s = local.f<k=2.0>(x) y = local.f<k=3.0>(s) }}", functions=function)
    assert op_types(prepare(source, ROWS, tmp_path)) == ["Mul", "Mul"]


def test_subgraphs_are_cleaned_like_the_main_graph(tmp_path):
    text = """g (float[N,4] x, bool c) => (float[] y) { y = If<
        then_branch = a () => (float[] r) <float[4] b = {1,2,3,4}> { h = MatMul(x, w) s = Add(h, b) r = Identity(s) },
        else_branch = b () => (float[] r) { b = Constant<value=float[2] {5,6}>() r = Neg(b) }>(c) }"""
    for flag in (True, False):
        model = prepare(build(text, w=normal(4, 4)), ROWS | {"c": np.array(flag)}, tmp_path)
        assert op_counts(model) == {"If": 1, "Gemm": 1, "Identity": 1}


def test_a_constant_condition_leaves_only_its_branch(tmp_path):
    branches = (
        "then_branch = a () => (float[] r) { r = Relu(x) }, else_branch = b () => (float[] r) { r = MatMul(x, w) }"
    )
    model = prepare(build(f"{HEAD} {{ y = If<{branches}>(c) }}", c=np.array(True), w=normal(4, 4)), ROWS, tmp_path)
    assert (op_types(model), list(model.graph.initializers)) == (["Relu"], [])


def test_a_loop_keeps_what_its_body_needs(tmp_path):
    body = """b (int64 i, bool go, float[N,4] s) => (bool more, float[N,4] t)
        { more = Identity(go) u = Transpose(w) h = MatMul(s, u) t = Tanh(h) }"""
    source = build(f'{HEAD} {{ y = Loop<body={body}>(n, "", x) }}', 11, n=np.int64(3), w=normal(4, 4))
    assert op_types(prepare(source, ROWS, tmp_path)) == ["Loop", "Identity", "MatMul", "Tanh"]


def test_types_are_known_after_the_runtimes_own_ops(tmp_path):
    branch = "() => (float[] r) { f = com.microsoft.FastGelu(h) s = Shape(f) r = Reshape(f, s) }"
    text = f"""g (float[1,N,4] x, bool c) => (float[] y) {{
        n, "", "", sum = com.microsoft.SkipLayerNormalization(x, x, gain) a = Add(n, sum) h = com.microsoft.Gelu(a)
        y = If<then_branch = a {branch}, else_branch = b {branch}>(c) }}"""
    model = prepare(build(text, gain=normal(4)), {"x": normal(1, 2, 4), "c": np.array(True)}, tmp_path)
    values = {value.name: value for value in all_values(model)}
    assert (values["f"].dtype, values["s"].dtype) == (ir.DataType.FLOAT, ir.DataType.INT64)
    assert values["h"].shape == ir.Shape([1, "N", 4])


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_float_types_compute_in_float32(tmp_path, name, dtype):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = f"""g ({name}[N,4] x) => ({name}[N,4] h, {name}[N,4] y) {{
        m = MatMul(x, w) h = Add(m, b) wide = Cast<to=1>(h) s = Softmax(wide) y = Cast<to={code}>(s) }}"""
    source = build(text, w=normal(4, 4, dtype=dtype), b=normal(4, dtype=dtype))
    model = prepare(source, {"x": normal(2, 4, dtype=dtype)}, tmp_path, notes=1, tolerance=1e-2)
    assert op_counts(model) == {"Cast": 3, "Gemm": 1, "Softmax": 1}
    interface = {*model.graph.inputs, *model.graph.outputs}
    assert {value.dtype for value in all_values(model) if value not in interface} == {ir.DataType.FLOAT}


def test_bfloat16_weights_become_float32(tmp_path):
    weight = normal(4, 4).astype(ir.DataType.BFLOAT16.numpy())
    model = prepare(build(f"{HEAD} {{ c = Cast<to=1>(w) y = MatMul(x, c) }}", w=weight), ROWS, tmp_path, notes=1)
    assert op_types(model) == ["MatMul"]


def test_a_float64_passage_in_a_float32_model_is_kept(tmp_path):
    body = "h = MatMul(x, w) d = Cast<to=11>(h) e = Add(d, big) f = Sub(e, big) y = Cast<to=1>(f)"
    model = prepare(build(f"{HEAD} {{ {body} }}", w=normal(4, 4), big=np.float64(1e9)), ROWS, tmp_path)
    assert op_types(model).count("Cast") == 2


def test_outputs_that_are_maps_and_strings_are_compared(tmp_path):
    text = """g (float[N,4] x) => (string[N] label) { h = MatMul(x, w) s = Add(h, b) i = ArgMax<axis=1, keepdims=0>(s)
        names = Constant<value_strings=["a", "é"]>() label = Gather(names, i)
        scores = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(s) }"""
    source = build(text, w=normal(4, 2), b=normal(2))
    source.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    scores = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, onnx.helper.make_tensor_type_proto(1, []))
    source.graph.output.append(onnx.helper.make_value_info("scores", onnx.helper.make_sequence_type_proto(scores)))
    prepared = load_model(open_model(source, workspace=tmp_path), ROWS)
    assert (prepared.notes, op_types(prepared.ir)) == ((), ["Gemm", "ArgMax", "Gather", "ZipMap"])
    prepared.save(tmp_path / "saved")
    save_onnx(PreparedModel.load(tmp_path / "saved").ir, tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").graph.output == source.graph.output


def spoil(model):
    next(nodes_of(model, "Relu")).op_type = "Abs"


def crash(model):
    raise RuntimeError("no such luck")


@pytest.mark.parametrize("noise", ["Identity(b)", "RandomNormalLike(b)"])
@pytest.mark.parametrize(("step", "reason"), [(spoil, "the output 'y' changed"), (crash, "no such luck")])
def test_only_the_step_at_fault_is_left_out(tmp_path, monkeypatch, noise, step, reason):
    monkeypatch.setitem(loader._PASSES, "cancelling Transposes", step)
    body = f"h = MatMul(x, w) s = Add(h, b) r = Relu(s) n = {noise} y = Add(r, n)"
    source = open_model(build(f"{HEAD} {{ {body} }}", w=normal(4, 4), b=normal(4)), workspace=tmp_path)
    prepared = load_model(source, ROWS)
    assert prepared.notes == (f"Loading skipped the pass for cancelling Transposes: {reason}.",)
    assert [op for op in op_types(prepared.ir) if op != "Add"] == [
        "Gemm",
        "Relu",
        *["RandomNormalLike"] * ("Random" in noise),
    ]


@pytest.mark.parametrize(
    ("expected", "found", "same"),
    [
        ([1.0, 2.0], [1.0, 2.0001], True),
        ([1.0, 2.0], [1.0, 2.1], False),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, -np.inf], [1.0, -np.inf], True),
        ([1.0, -3e38], [2.0, -3e38], False),
        ([1.0, -3e38], [1.0, -1.0], False),
        ([1, 2], [1, 3], False),
        ([1.0], [1.0, 1.0], False),
    ],
)
def test_agreement(expected, found, same):
    assert agrees(np.array(expected), np.array(found), 1e-3) == same


def test_a_long_graph_loads(tmp_path):
    layer = "m{0} = MatMul(h{0}, w) s{0} = Reshape(b, shape) a{0} = Add(m{0}, s{0}) h{1} = Tanh(a{0})"
    body = " ".join(layer.format(index, index + 1) for index in range(500))
    source = build(
        f"g (float[N,4] h0) => (float[N,4] h500) {{ {body} }}", w=normal(4, 4) / 9, b=normal(4), shape=ints(1, 4)
    )
    assert op_counts(prepare(source, {"h0": normal(2, 4)}, tmp_path)) == {"Gemm": 500, "Tanh": 500}


def test_fresh_names_avoid_nodes_values_and_each_other():
    branch = "() => (float[] inner) { [n_1] inner = Neg(x) }"
    names = NameSource(ir.from_proto(build(f"{HEAD} {{ [n] y = If<then_branch = a {branch}>(x) }}")))
    assert [names.fresh(hint) for hint in ("new", "new", "n", "inner")] == ["new", "new_1", "n_2", "inner_1"]
