"""Infers the type and shape of every value afresh.

onnx-ir's ShapeInferencePass keeps stale annotations, and stops at ONNX Runtime's own ops.
"""

import contextlib
from typing import Any

import onnx
import onnx_ir as ir

from quantmill import ort_session
from quantmill.graph.io import protos
from quantmill.graph.io.writer import lean_options, skeleton_of
from quantmill.graph.nodes import all_values, name_of, subgraphs


def forget_annotations(model: ir.Model) -> None:
    """Drop what the file says about inner values, which editing tools often leave stale."""
    interface = {*model.graph.inputs, *model.graph.outputs}
    for value in all_values(model):
        if value.const_value is not None:
            value.type, value.shape = ir.TensorType(value.const_value.dtype), ir.Shape(value.const_value.shape.numpy())
        elif value not in interface:
            value.shape = _shape_in_any_iteration(value) if value.is_graph_input() else None
            # ONNX Runtime has checked the types of a subgraph's inputs and outputs, and may need them.
            value.type = value.type if value.is_graph_input() or value.is_graph_output() else None
        elif value.shape is not None and any(isinstance(size, int) and size < 0 for size in value.shape):
            value.shape = ir.Shape([None if isinstance(size, int) and size < 0 else size for size in value.shape])


def _shape_in_any_iteration(value: ir.Value) -> ir.Shape | None:
    """A value that a Loop carries may change size. Its counter and condition, which come first, need their shape."""
    if value.shape is None or (value.graph is not None and value in value.graph.inputs[:2] and value.shape == [1]):
        return value.shape
    return ir.Shape([None] * len(value.shape))


def annotate(model: ir.Model) -> None:
    """Set types and shapes as far as inference goes. The model's inputs and outputs stay as declared."""
    forget_annotations(model)
    _infer_with_onnx(model)
    # ONNX stops at ops that it does not know, such as com.microsoft's.
    for fill_gaps in (_ask_runtime, _bind_type_variables):
        if any(value.type is None and value.uses() for value in all_values(model)):
            fill_gaps(model)
            _infer_with_onnx(model)
    _bind_type_variables(model)


def _infer_with_onnx(model: ir.Model) -> None:
    proto, _ = skeleton_of(model)
    for output in proto.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for opset in proto.opset_import:
        if not opset.domain and opset.version == 13:
            opset.version = 14  # The same ops, but from here on Reshape's inference follows a computed shape.
    _show_constants_to_subgraphs(proto)
    try:
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except onnx.shape_inference.InferenceError:
        try:
            proto = onnx.shape_inference.infer_shapes(proto)
        except onnx.shape_inference.InferenceError:
            return
    protos.hide_map_types(proto)
    found = {
        info.name: info
        for subgraph in protos.all_graphs(proto)
        for info in (*subgraph.input, *subgraph.value_info, *subgraph.output)
    }
    interface = {*model.graph.inputs, *model.graph.outputs}
    for value in all_values(model):
        info = found.get(name_of(value))
        if info is not None and value.const_value is None and (value not in interface or value.type is None):
            value.type = _type_in(info) or value.type
            value.shape = ir.serde.deserialize_type_proto_for_shape(info.type)


def _type_in(info: onnx.ValueInfoProto) -> ir.TypeProtocol | None:
    found = ir.serde.deserialize_type_proto_for_type(info.type)
    return None if found is None or found.dtype == ir.DataType.UNDEFINED else found


def _show_constants_to_subgraphs(proto: onnx.ModelProto) -> None:
    """Inference reads the content of a graph's own initializers only."""
    constants = {tensor.name: tensor for tensor in proto.graph.initializer}
    for subgraph in protos.all_graphs(proto)[1:]:
        read = dict.fromkeys(name for node in subgraph.node for name in node.input)
        subgraph.initializer.extend(constants[name] for name in read if name in constants)


def _ask_runtime(model: ir.Model) -> None:
    """ONNX Runtime infers through its own ops, and tells what it found for any output of the main graph."""
    untyped = {name_of(value): value for node in model.graph for value in node.outputs if value.type is None}
    proto, _ = skeleton_of(model)
    declared = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in untyped if name not in declared)
    with contextlib.suppress(Exception):  # The values stay unknown; a graph that cannot run fails its check later.
        for output in ort_session.open_session(proto.SerializeToString(), lean_options(threads=1)).get_outputs():
            if output.name in untyped and (found := _tensor_type(output.type)) is not None:
                untyped[output.name].type = found
                # It reports a scalar and an unknown rank alike.
                untyped[output.name].shape = ir.Shape(output.shape) if output.shape else None


def _tensor_type(text: str) -> ir.TensorType | None:
    name = text.removeprefix("tensor(").removesuffix(")").upper()
    return ir.TensorType(ir.DataType[name]) if name in ir.DataType.__members__ else None


def _bind_type_variables(model: ir.Model) -> None:
    """Give an output the type of an input with the same type variable, or the only type that it may have."""
    for node in model.graph.all_nodes():
        if all(value.type is not None for value in node.outputs):
            continue
        schema = ort_session.operator_schemas().get((node.domain, node.op_type))
        if schema is None or not schema.outputs or subgraphs(node):
            continue
        bound: dict[str, Any] = {
            constraint.type_param_str: _tensor_type(constraint.allowed_type_strs[0])
            for constraint in schema.type_constraints
            if len(constraint.allowed_type_strs) == 1
        }
        for formal, value in zip(schema.inputs, node.inputs, strict=False):
            if value is not None and isinstance(value.type, ir.TensorType):
                bound[formal.typeStr] = ir.TensorType(value.type.dtype)
        for index, value in enumerate(node.outputs):
            variable = schema.outputs[min(index, len(schema.outputs) - 1)].typeStr
            value.type = value.type or bound.get(variable) or _tensor_type(variable)
