import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantmill import ops
from quantmill.ops.registry import OPS


def node(op_type, count=0, *, inputs=None, domain="", **attributes):
    return ir.node(op_type, inputs or [ir.val(f"x{index}") for index in range(count)], attributes, domain=domain)


def constant(array):
    return ir.Value(name="constant", const_value=ir.tensor(np.asarray(array)))


@pytest.mark.parametrize(
    ("op_type", "roles"),
    [
        ("Conv", "data weight bias"),
        ("Conv", "data weight"),
        ("Gemm", "data weight bias"),
        ("MatMul", "weight weight"),
        ("Gather", "weight index"),
        ("LSTM", "data weight weight data index data data data"),
        ("Concat", "data data data data"),
        ("Where", "mask data data"),
        ("Attention", "data data data mask data data index"),
        ("Shape", "measured"),
        ("CastLike", "data measured"),
        ("Resize", "data shape shape shape"),
        ("Pad", "data shape data shape"),
        ("Slice", "data shape shape shape shape"),
        ("Range", "shape shape shape"),
        ("Loop", "shape shape data data"),
        ("If", "shape"),
        ("Upsample", "data shape"),
        ("NonMaxSuppression", "data data index shape shape"),
        ("com.microsoft.Attention", "data data data mask data mask"),
        ("com.microsoft.EmbedLayerNormalization", "index index data data"),
    ],
)
def test_roles(op_type, roles):
    domain, _, op_type = op_type.rpartition(".")
    expected = tuple(map(ops.Role, roles.split()))
    assert ops.roles_of(node(op_type, len(expected), domain=domain)) == expected


def test_roles_of_an_op_with_no_schema_follow_its_types():
    inputs = [ir.val("x", dtype) for dtype in (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL)]
    roles = ops.roles_of(node("Conv", inputs=[*inputs, None], domain="custom"))
    assert roles == (ops.Role.DATA, ops.Role.INDEX, ops.Role.MASK, ops.Role.DATA)


@pytest.mark.parametrize(
    ("op_type", "attributes", "index", "rank", "axis"),
    [
        ("Conv", {}, 1, 4, 0),
        ("Conv", {}, 0, 4, None),
        ("ConvTranspose", {}, 1, 4, 1),
        ("Gemm", {}, 1, 2, 1),
        ("Gemm", {"transB": 1}, 1, 2, 0),
        ("MatMul", {}, 1, 2, 1),
        ("MatMul", {}, 0, 2, 0),
        ("MatMul", {}, 1, 1, None),
        ("MatMul", {}, 1, 3, None),
        ("Gather", {}, 0, 2, 0),
        ("Gather", {"axis": -1}, 0, 3, 2),
        ("GRU", {}, 1, 3, 1),
        ("LSTM", {}, 2, 3, 1),
        ("Add", {}, 1, 2, None),
        ("Unique", {}, 0, 2, None),
    ],
)
def test_weight_axis(op_type, attributes, index, rank, axis):
    inputs = [constant(np.ones([2] * rank)) if port == index else ir.val("x") for port in range(3)]
    assert ops.weight_axis(node(op_type, inputs=inputs, **attributes), index) == axis


def test_passive_ops_only_move_their_first_input():
    x, pads = ir.val("x"), ir.val("pads")
    passive = [node(op_type, 1) for op_type in ("MaxPool", "Pad", "Reshape", "Transpose", "Gather", "Split", "Resize")]
    passive += [node("Pad", inputs=[x, pads, constant(0.0)]), node("Pad", 3, mode="edge"), node("Dropout", 2)]
    active = [node(op_type, 1) for op_type in ("AveragePool", "Relu", "Concat", "Unique")]
    active += [node("Resize", 1, mode="linear"), node("Pad", inputs=[x, pads, constant(9.0)]), node("Pad", 3)]
    active += [node("Dropout", 3), node("Transpose", 1, domain="custom")]
    assert [each for each in passive if not ops.is_passive(each)] == []
    assert [each for each in active if ops.is_passive(each)] == []


def test_every_keyword_is_an_attribute_with_the_default_of_the_schema():
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if s.domain == "" and ("", s.name) in OPS]
    newest = {schema.name: onnx.defs.get_schema(schema.name) for schema in schemas}
    for op_type, schema in newest.items():
        known = {name for each in schemas if each.name == op_type for name in each.attributes}
        assert set(OPS["", op_type].keywords) <= {*known, "node", "opset", "output_count"}, op_type
        for name, default in (OPS["", op_type].function.__kwdefaults__ or {}).items():
            stated = schema.attributes[name].default_value if name in schema.attributes else None
            if default is not None and stated is not None and stated.name:
                expected = ir.serde.deserialize_attribute(stated).value
                assert default == (pytest.approx(expected) if isinstance(default, float) else expected), op_type
