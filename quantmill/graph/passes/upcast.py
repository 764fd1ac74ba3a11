"""Upcasts float16 and bfloat16 models, and downcasts float64 ones, to float32. Inputs and outputs keep their types."""

from collections import Counter
from collections.abc import Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, attribute, set_attributes
from quantmill.graph.nodes import all_values, name_of

_HALF_TYPES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_TYPE_ATTRIBUTES = "to", "dtype", "output_datatype", "softmax_precision", "stash_type"


def types_to_replace(model: ir.Model) -> list[ir.DataType]:
    """Return the float types other than float32 that the model computes in."""
    used = {value.dtype for value in all_values(model)}
    used |= {attribute(node, "to") for node in model.graph.all_nodes() if node.op_type == "Cast"}
    stored: Counter[ir.DataType] = Counter()
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            stored[value.const_value.dtype] += value.const_value.size
    # A little float64 in a float32 model is there because its precision is needed.
    double = [ir.DataType.DOUBLE] if stored[ir.DataType.DOUBLE] > stored[ir.DataType.FLOAT] else []
    return [dtype for dtype in _HALF_TYPES if dtype in used] + double


def compute_in_float32(model: ir.Model) -> None:
    replaced = types_to_replace(model)
    if not replaced:
        return
    for node in model.graph.all_nodes():
        _retype_attributes(node, replaced)
    _cast_at_interface(model, replaced)
    interface = {*model.graph.inputs, *model.graph.outputs}
    for value in all_values(model):
        if value.dtype in replaced and value not in interface:
            value.type = _as_float32_type(value.type)
            if value.const_value is not None:
                value.const_value = _as_float32(value.const_value)


def convert_to_float32(model: ir.Model) -> None:
    """Change the inputs and outputs too. A weight is converted each time it is read, so it takes no memory."""
    for node in model.graph.all_nodes():
        _retype_attributes(node, _HALF_TYPES)
    for value in all_values(model):
        tensor = value.const_value
        if tensor is not None and tensor.dtype in _HALF_TYPES:
            value.const_value = ir.LazyTensor(
                partial(_as_float32, tensor), ir.DataType.FLOAT, ir.Shape(tensor.shape.numpy()), name=value.name
            )
        if value.dtype in _HALF_TYPES:
            value.type = _as_float32_type(value.type)


def _as_float32_type(old: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(old, ir.SequenceType | ir.OptionalType):
        return type(old)(_as_float32_type(old.elem_type))
    return ir.TensorType(ir.DataType.FLOAT)


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    content = tensor.numpy()
    if tensor.dtype == ir.DataType.DOUBLE:  # A mask of the lowest float64 must stay finite.
        largest = np.finfo(np.float32).max
        content = np.where(np.isinf(content), content, np.clip(content, -largest, largest))
    return ir.tensor(content.astype(np.float32))


def _retype_attributes(node: ir.Node, replaced: Collection[ir.DataType]) -> None:
    for name, item in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and item.type == ir.AttributeType.INT and item.value in replaced:
            set_attributes(node, **{name: int(ir.DataType.FLOAT)})
        elif item.type == ir.AttributeType.TENSOR and item.value.dtype in replaced:
            set_attributes(node, **{name: _as_float32(item.value)})


def _cast_at_interface(model: ir.Model, replaced: Collection[ir.DataType]) -> None:
    editor, graph = Editor(model), model.graph
    for value in graph.inputs:
        if value.dtype in replaced and (uses := value.uses()):
            cast = editor.node("Cast", [value], name_of(value), to=int(ir.DataType.FLOAT))
            graph.insert_before(graph[0], cast)
            for node, index in uses:
                node.replace_input_with(index, cast.outputs[0])
    for value in dict.fromkeys(graph.outputs):
        if value.dtype in replaced and value.producer() is not None:
            uses = value.uses()
            editor.append(value, "Cast", to=int(value.dtype or 0))
            for node, index in uses:  # Inner consumers continue in float32.
                node.replace_input_with(index, value)
