"""The lowest opset and IR version that a model needs, and the oldest ONNX Runtime that has its kernels."""

import contextlib

import onnx
import onnx_ir as ir

from quantmill.errors import InputError
from quantmill.graph import convert_opset
from quantmill.graph.editor import attribute, constant_of, input_at, is_op, nodes_of, operand, replace_input
from quantmill.ort_session import open_session, session_options
from quantmill.settings.export import BLOCKS_OPSET, LOWEST_OPSET

# Any other new version of an op only takes more attributes, inputs or types, which its schema shows.
_CHANGED_MEANING = {"Attention", "DFT", "GridSample", "GroupNormalization", "RoiAlign"}
_NEW_CHOICES = {"half_pixel_symmetric": 19, "max": 18, "min": 18, "wrap": 19}
_POOL_WINDOWS_CHANGE = 22
_AXES_BECAME_INPUT = 18
# By opset, the first release of ONNX Runtime 1 that supports it.
_RELEASES = {13: 6, 14: 8, 15: 9, 16: 11, 17: 12, 18: 14, 19: 15, 20: 17, 21: 18, 22: 21, 23: 23}


def set_opset(model: ir.Model, needed: int, asked: int | None) -> None:
    """Convert to `asked`, or else to the lowest opset from `needed` on that holds every node."""
    current = model.opset_imports[""]
    nodes = [node for node in model.graph.all_nodes() if not node.domain and onnx.defs.has(node.op_type, current)]
    floors = {node: _lowest_for(node, current) for node in nodes}
    lowest = max([needed, *floors.values()])
    if asked is not None and asked < lowest:
        node = next((node for node, floor in floors.items() if floor == lowest), None)
        cause = "its number formats need" if node is None else f"its {node.op_type} node '{node.name}' needs"
        raise InputError(f"export.opset is {asked}, but {cause} {lowest}. Raise it, or leave it out.")
    version = asked or lowest
    if version > onnx.defs.onnx_opset_version():
        raise InputError(f"export.opset is {version}. Give {lowest} to {onnx.defs.onnx_opset_version()}.")
    if version < current:
        for node in nodes:
            _lower(node, current, version)
        model.opset_imports[""] = version
    convert_opset(model, version)
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]
    imports = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    model.ir_version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)


def oldest_onnxruntime(model: ir.Model) -> str | None:
    """Return None for an opset that is newer than the table. Ops outside ONNX's own domain are not considered."""
    if (release := _RELEASES.get(model.opset_imports[""])) is None:
        return None
    q_types = {zero.dtype for node in nodes_of(model, "QuantizeLinear") if (zero := input_at(node, 2)) is not None}
    has_matmul, has_float8 = bool(list(nodes_of(model, "MatMul"))), ir.DataType.FLOAT8E4M3FN in q_types
    has_bytes = not q_types.isdisjoint((ir.DataType.INT8, ir.DataType.UINT8))
    in_blocks = [node for node in nodes_of(model, "DequantizeLinear") if attribute(node, "block_size")]
    # Kernels came later than their opsets, and the optimizer formed some before they existed.
    later = {
        17: has_float8,
        19: bool(in_blocks) or any(map(_is_narrow, model.graph.initializers.values())),
        20: has_matmul and has_bytes and model.opset_imports[""] >= BLOCKS_OPSET,
        23: any(_is_narrow(operand(node, 0)) for node in nodes_of(model, "Cast")),
        24: has_matmul and has_float8,
        25: any(map(_is_fused_late, in_blocks)),
    }
    return f"1.{max([release, *(number for number, applies in later.items() if applies)])}"


def newest_loadable_opset() -> int:
    """Ask the installed ONNX Runtime, which trails the onnx package and does not state how far."""
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    graph = onnx.helper.make_graph([], "probe", [value], [value])
    for version in range(onnx.defs.onnx_opset_version(), LOWEST_OPSET, -1):
        model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", version)])
        with contextlib.suppress(Exception):
            open_session(model.SerializeToString(), session_options(threads=1))
            return version
    return LOWEST_OPSET


def _is_fused_late(dequantize: ir.Node) -> bool:
    """Before 1.25, MatMulNBits is formed only from a 4-bit MatMul. Other weights are dequantized on every call."""
    return not _is_narrow(operand(dequantize, 0)) or any(is_op(node, "Gemm") for node in dequantize.successors())


def _is_narrow(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.INT4, ir.DataType.UINT4)


def _lowest_for(node: ir.Node, current: int) -> int:
    newest = schema = onnx.defs.get_schema(node.op_type, current)
    choices = [item.value for item in node.attributes.values() if item.type == ir.AttributeType.STRING]
    floor = max([LOWEST_OPSET, *(_NEW_CHOICES.get(choice, 0) for choice in choices)])
    if attribute(node, "ceil_mode") and current >= _POOL_WINDOWS_CHANGE:
        floor = _POOL_WINDOWS_CHANGE
    while schema.since_version > floor and node.op_type not in _CHANGED_MEANING:
        if not onnx.defs.has(node.op_type, schema.since_version - 1):
            break
        older = onnx.defs.get_schema(node.op_type, schema.since_version - 1)
        if not _fits(node, newest, older):
            break
        schema = older
    return max(schema.since_version, min(floor, current))


def _fits(node: ir.Node, newest: onnx.defs.OpSchema, older: onnx.defs.OpSchema) -> bool:
    for name in node.attributes.keys() - older.attributes.keys():
        default = newest.attributes[name].default_value if name in newest.attributes else None
        if default is None or not default.name or ir.from_proto(default).value != attribute(node, name):
            return False
    inputs = node.inputs[:1] if _has_constant_axes(node) else node.inputs
    allowed = {item.type_param_str: item.allowed_type_strs for item in older.type_constraints}
    for values, formals, limit in (
        (inputs, older.inputs, older.max_input),
        (node.outputs, older.outputs, older.max_output),
    ):
        if len(values) > limit:
            return False
        for index, value in enumerate(values):
            kind = formals[min(index, len(formals) - 1)].type_str
            if value is not None and value.name and _type_name(value) not in allowed.get(kind, [kind]):
                return False
    return True


def _type_name(value: ir.Value) -> str | None:
    return f"tensor({value.type.dtype.name.lower()})" if isinstance(value.type, ir.TensorType) else None


def _has_constant_axes(node: ir.Node) -> bool:
    axes = constant_of(input_at(node, 1)) if node.op_type.startswith("Reduce") else None
    return axes is not None and axes.size > 0 and not is_op(node, "ReduceSum")


def _lower(node: ir.Node, current: int, version: int) -> None:
    schema = onnx.defs.get_schema(node.op_type, version)
    if version < _AXES_BECAME_INPUT <= current and _has_constant_axes(node):
        node.attributes["axes"] = ir.AttrInt64s("axes", operand(node, 1).const_value.numpy().tolist())  # type: ignore[union-attr]
        replace_input(node, 1, None)
        node.resize_inputs(1)
    for name in node.attributes.keys() - schema.attributes.keys():
        del node.attributes[name]
    node.version = None
