"""Makes chosen nodes compute in float16, with a Cast wherever the two float types meet. The interface is kept."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from quantmill import ops, ort_session
from quantmill.graph.editor import Editor, is_op, set_attributes
from quantmill.graph.nodes import all_values, name_of, subgraphs
from quantmill.graph.passes.dead_code import prune
from quantmill.graph.passes.shape_inference import annotate
from quantmill.graph.passes.upcast import compute_in_float32

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_SMALLEST = np.finfo(np.float16).smallest_subnormal


def compute_in_float16(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    """Expects an annotated model. A node whose op has no float16 form is left as it is."""
    editor, reads, writes = Editor(model), set[tuple[ir.Node, int]](), set[ir.Value]()
    for node in nodes:
        if (ports := _float16_inputs(node, model.opset_imports)) is not None:
            reads.update((node, index) for index in ports)
            writes.update(value for value in node.outputs if value.dtype == _FLOAT)
    for value in [value for value in all_values(model) if value.dtype == _FLOAT]:
        in_half = [use for use in value.uses() if (use.node, use.idx) in reads]
        in_float = [use for use in value.uses() if (use.node, use.idx) not in reads and not _takes_any(use.node)]
        if value in writes:
            _write_half(editor, value, in_float)
        elif in_half and value.is_initializer() and not (in_float or value.is_graph_output()):
            _store_half(value, is_scale=all(node.op_type.endswith("uantizeLinear") for node, _ in in_half))
        elif in_half:
            _redirect(in_half, _cast_after(editor, value, _HALF))
    prune(model)


def _float16_inputs(node: ir.Node, opsets: dict[str, int]) -> list[int] | None:
    """Return the inputs that turn float16 with the node's outputs, or None if it cannot compute so."""
    schema = _schema(node, opsets)
    ports = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if schema is None or subgraphs(node) or "dtype" in node.attributes or is_op(node, "ConstantOfShape"):
        return None
    if not all(isinstance(value.type, ir.TensorType) for value in ports) or all(it.dtype != _FLOAT for it in ports):
        return None
    if _takes_any(node):
        return []
    made = [index for index, value in enumerate(node.outputs) if value.dtype == _FLOAT]
    # A further output of another type variable, such as a normalization's mean, would not follow the inputs.
    if not all(
        _allows_half(schema.outputs, at) and _types(schema.outputs, at) == _types(schema.outputs, made[0])
        for at in made
    ):
        return None
    roles = [ops.Role.DATA] * len(node.inputs) if node.domain else ops.roles_of(node)  # Its scales set no shape.
    floats = (index for index, value in enumerate(node.inputs) if value is not None and value.dtype == _FLOAT)
    read = [index for index in floats if roles[index] is not ops.Role.SHAPE]
    return read if read and all(_allows_half(schema.inputs, index) for index in read) else None


def _schema(node: ir.Node, opsets: dict[str, int]) -> Any:
    if not node.domain and onnx.defs.has(node.op_type, opsets[""]):
        return onnx.defs.get_schema(node.op_type, opsets[""])
    return ort_session.operator_schemas().get((node.domain, node.op_type))


def _types(formals: Sequence[Any], index: int) -> set[str]:
    return set(formals[min(index, len(formals) - 1)].types)  # The last may be variadic.


def _allows_half(formals: Sequence[Any], index: int) -> bool:
    return "tensor(float16)" in _types(formals, index)


def _takes_any(node: ir.Node) -> bool:
    return is_op(node, "Cast", "Shape", "Size")


def _write_half(editor: Editor, value: ir.Value, in_float: Sequence[tuple[ir.Node, int]]) -> None:
    producer, others = value.producer(), [use for use in value.uses() if use not in in_float]
    if producer is not None and is_op(producer, "Cast"):
        set_attributes(producer, to=int(_HALF))
    if value.is_graph_output():
        editor.append(value, "Cast", to=int(_FLOAT))
        _redirect(others, value)
    elif in_float:
        _redirect(in_float, _cast_after(editor, value, _FLOAT))
    value.type = ir.TensorType(_HALF)


def _store_half(value: ir.Value, is_scale: bool) -> None:
    assert value.const_value is not None
    halved = value.const_value.numpy().astype(np.float16)
    value.const_value = ir.Tensor(np.asarray(np.maximum(halved, _SMALLEST)) if is_scale else halved, name=value.name)
    value.type = ir.TensorType(_HALF)


def _cast_after(editor: Editor, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    node, producer, graph = editor.node("Cast", [value], name_of(value), to=int(dtype)), value.producer(), value.graph
    assert graph is not None
    if producer is None:
        graph.insert_before(graph[0], node)
    else:
        graph.insert_after(producer, node)
    node.outputs[0].type = ir.TensorType(dtype)
    return node.outputs[0]


def _redirect(uses: Sequence[tuple[ir.Node, int]], value: ir.Value) -> None:
    for node, index in uses:
        node.replace_input_with(index, value)


def emulate_float16(model: ir.Model, rounds: bool = True) -> bool:
    """Compute in float32, and with `rounds` round each result that was float16. Return whether there was any.

    On a CPU, ONNX Runtime keeps float32 between the ops for which it has no float16 kernel, and so hides an overflow.
    """
    given = (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values())
    casts = (node.attributes["to"].value == _HALF for node in model.graph.all_nodes() if is_op(node, "Cast"))
    if not any(casts) and all(value.dtype != _HALF or _is_only_stored(value) for value in given):
        return False
    annotate(model)
    made = [value for node in model.graph.all_nodes() for value in node.outputs if value.type == ir.TensorType(_HALF)]
    if all(is_op(value.producer(), "Cast") for value in made):
        return False
    compute_in_float32(model)
    editor = Editor(model)
    for value in made if rounds else ():
        if not is_op(value.producer(), "DequantizeLinear"):  # An integer kernel never forms it.
            halved = editor.append(value, "Cast", to=int(_HALF))
            editor.append(halved, "Cast", to=int(_FLOAT))
            halved.type = ir.TensorType(_HALF)
    return True


def _is_only_stored(value: ir.Value) -> bool:
    return value.is_initializer() and all(is_op(node, "Cast") for node in value.consumers())
