import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantmill.errors import InputError
from quantmill.graph import convert_opset
from quantmill.graph.passes import opset_upgrade
from quantmill.graph.passes.normal_form import normalize
from quantmill.graph.passes.shape_inference import annotate
from tests.graph.models import assert_well_formed, build, ints, normal, op_types, prepare, run, run_graph

FEED = {"x": normal(2, 4, 6, 6)}
CONSTANTS = {
    "up": np.float32([1, 1, 1.7, 3]),
    "down": np.float32([1, 1, 0.7, 0.4]),
    "four": np.float32([1, 2, 3, 4]),
    "two": np.float32([1, 2]),
    "index": np.zeros((1, 4, 6, 6), np.int64),
    "updates": normal(1, 4, 6, 6),
    "boxes": np.float32([[0.5, 1, 4, 5]]),
    "images": ints(1),
    "grid": normal(2, 3, 3, 2),
    "signal": ints(2, 4, 36, 1),
}
BRANCH = "() => (float[] r) { r = ReduceMean<axes=[1]>(x) }"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = BatchNormalization<spatial=1>(x, four, four, four, four)"),
        (7, 'y = Upsample<mode="nearest", scales=[1.0, 1.0, 2.0, 3.0]>(x)'),
        (8, "y = ImageScaler<scale=2.0, bias=[1.0, 2.0, 3.0, 4.0]>(x)"),
        (8, "y = Affine<alpha=2.0, beta=3.0>(x)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "y, i = TopK<k=2>(x)"),
        (9, "y = Scatter(x, index, updates)"),
        (9, "y = Dropout<ratio=0.3>(x)"),
        (10, "y = Resize(x, up)"),
        (10, "y = Resize(x, down)"),
        (10, 'y = Resize<mode="linear">(x, down)'),
        (10, "y = Clip<max=0.5>(x)"),
        (10, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0>(x)"),
        (11, "u = Unsqueeze<axes=[0, 2]>(x) y = Squeeze<axes=[2]>(u)"),
        (11, "y, z = Split<axis=1, split=[1, 3]>(x)"),
        (11, "y = ReduceSum<axes=[-1]>(x)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=3>(x)"),
        (11, "y = Hardmax<axis=-2>(x)"),
        (13, "y, z = Split<axis=1>(x)"),
        (13, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, images)"),
        (13, f"c = Constant<value=bool {{1}}>() y = If<then_branch = a {BRANCH}, else_branch = b {BRANCH}>(c)"),
        (17, "y = ReduceL2<axes=[1, 2], keepdims=0>(x)"),
        (17, "y = ReduceMax(x)"),
        (17, "s = Reshape(x, signal) y = DFT(s)"),
        (17, 'y = GridSample<mode="bicubic">(x, grid)'),
    ],
)
def test_conversion_keeps_results_and_names(tmp_path, opset, body):
    source = build(f"g (float[N,4,6,6] x) => (float[] y) {{ {body} }}", opset, **CONSTANTS)
    source.ir_version, source.graph.node[-1].name = 7, "last"
    (expected,) = run(source, FEED)
    model = ir.from_proto(source)
    normalize(model)
    annotate(model)
    convert_opset(model, 21)
    assert (model.opset_imports[""], model.ir_version) == (21, 10)
    assert "last" in [node.name for node in model.graph]
    np.testing.assert_allclose(run_graph(model, FEED, tmp_path)[0], expected, rtol=1e-5, atol=1e-5)
    assert_well_formed(prepare(source, FEED, tmp_path))


def test_group_normalization_gets_a_scale_for_each_channel(tmp_path):
    text = "g (float[2,4,6,6] x) => (float[2,4,6,6] y) { y = GroupNormalization<num_groups=2>(x, s, b) }"
    model = convert_opset(ir.from_proto(build(text, 18, s=np.float32([2, 3]), b=np.float32([0, 1]))), 21)
    groups = FEED["x"].reshape(2, 2, -1)
    plain = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    expected = (plain * [[2], [3]] + [[0], [1]]).reshape(2, 4, 6, 6)
    np.testing.assert_allclose(run_graph(model, FEED, tmp_path)[0], expected, atol=1e-4)


def test_softmax_after_a_computed_shape_needs_no_flattening(tmp_path):
    body = """s = Shape(x) n = Gather(s, zero) u = Unsqueeze<axes=[0]>(n) shape = Concat<axis=0>(u, rest)
        r = Reshape(x, shape) y = Softmax<axis=2>(r)"""
    source = build(f"g (float[N,4,6,6] x) => (float[] y) {{ {body} }}", 11, zero=np.int64(0), rest=ints(4, 36))
    assert op_types(prepare(source, FEED, tmp_path))[-2:] == ["Reshape", "Softmax"]


def test_the_opset_is_never_lowered():
    model = ir.from_proto(build("g (float[2] x) => (float[2] y) { y = Relu(x) }", 22))
    assert convert_opset(model, 13).opset_imports[""] == 22


def test_every_attribute_that_onnx_withdrew_has_an_adapter():
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
    for schema in schemas:
        version = schema.since_version
        if version > 7 and onnx.defs.has(schema.name, version - 1):
            withdrawn = set(onnx.defs.get_schema(schema.name, version - 1).attributes) - set(schema.attributes)
            assert not withdrawn or (version, schema.name) in opset_upgrade._ADAPTERS


def test_an_op_without_a_newer_form_stays_at_its_opset(tmp_path):
    body = "b (float[2] s, float[2] e) => (float[2] t) { t = Add(s, e) }"
    text = (
        f'g (float[1,2] a, float[1,3,2] x) => (float[1,2] y) {{ y = Scan<num_scan_inputs=1, body={body}>("", a, x) }}'
    )
    model = prepare(build(text, 8), {"a": normal(1, 2), "x": normal(1, 3, 2)}, tmp_path, notes=1)
    assert (model.opset_imports[""], op_types(model)) == (8, ["Scan", "Add"])
    with pytest.raises(InputError, match=r"Scan node .* newer opset"):
        convert_opset(model, 21)
