"""Brings a graph into the form that the other passes expect, without changing what it computes."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from quantmill.graph.editor import Editor, nodes_of
from quantmill.graph.nodes import name_of, name_uniquely
from quantmill.graph.passes.shape_inference import forget_annotations

_INITIALIZERS_NEED_NO_INPUT = 4  # The IR version from which an initializer need not be listed as an input.
_LITERAL_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def normalize(model: ir.Model) -> None:
    """Inline functions, sort, name everything uniquely, and make every constant a main-graph initializer."""
    model.ir_version = max(model.ir_version, _INITIALIZERS_NEED_NO_INPUT)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _inline_functions(model)
    model.graph.sort()
    for node in model.graph.all_nodes():
        _drop_omitted_ports(node)
    name_uniquely(model)
    editor = Editor(model)
    for graph in list(model.graphs()):
        _hoist_initializers(editor, graph)
    for node in nodes_of(model, "Constant"):
        replace_with_constants(editor, node, [_content(node)])
    forget_annotations(model)


def replace_with_constants(editor: Editor, node: ir.Node, contents: list[ir.TensorProtocol]) -> list[ir.Value]:
    """Replace a node with initializers, which take the names of its outputs where those are free."""
    constants = [
        editor.constant(name_of(old), content)
        if old.is_graph_output()
        else editor.named_constant(name_of(old), content)
        for old, content in zip(node.outputs, contents, strict=True)
    ]
    editor.bypass(node, constants)
    return constants


def _inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    model.graph.sort()
    for function in model.functions.values():
        function.sort()
        # ONNX lets the two differ only where that changes no op, but the inliner wants them equal.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    InlinePass()(model)
    model.functions.clear()


def _drop_omitted_ports(node: ir.Node) -> None:
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    while len(node.outputs) > 1 and not node.outputs[-1].name and node.op_type != "Split":
        node.resize_outputs(len(node.outputs) - 1)


def _hoist_initializers(editor: Editor, graph: ir.Graph) -> None:
    fed = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(fed)
    for index, value in enumerate(graph.outputs):
        if value.is_initializer():
            node = editor.node("Identity", [value], name_of(value))
            graph.append(node)
            result = graph.outputs[index] = node.outputs[0]
            result.type, result.shape = value.type, value.shape
            name, value.name = value.name, editor.names.fresh(name_of(value))
            result.name = name
    if graph is not editor.model.graph:
        for name in list(graph.initializers):
            editor.model.graph.register_initializer(graph.initializers.pop(name))


def _content(node: ir.Node) -> ir.TensorProtocol:
    ((name, item),) = node.attributes.items()
    if name == "value":
        return item.as_tensor()
    if name in _LITERAL_TYPES:
        return ir.tensor(np.array(item.value, _LITERAL_TYPES[name]))
    texts = np.array(item.value, object)
    encoded = [text.encode() if isinstance(text, str) else text for text in texts.flat]
    return ir.StringTensor(encoded, shape=ir.Shape(texts.shape))
