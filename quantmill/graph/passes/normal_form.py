"""Brings a graph into the form that the other passes expect, without changing what it computes."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from quantmill.graph.editor import Editor, is_op, nodes_of, set_attributes, take_attribute
from quantmill.graph.nodes import name_of, name_uniquely
from quantmill.graph.passes.shape_inference import forget_annotations

_INITIALIZERS_NEED_NO_INPUT = 4  # The IR version from which an initializer need not be listed as an input.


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
    common.RemoveInitializersFromInputsPass()(model)
    _separate_constant_outputs(model)
    _strings_to_tensors(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    forget_annotations(model)


def _inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    model.graph.sort()
    for function in model.functions.values():
        function.sort()
        # ONNX lets the two differ only where that changes no op, but the inliner wants them equal.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    common.InlinePass()(model)
    model.functions.clear()


def _drop_omitted_ports(node: ir.Node) -> None:
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    while len(node.outputs) > 1 and not node.outputs[-1].name and node.op_type != "Split":
        node.resize_outputs(len(node.outputs) - 1)


def _separate_constant_outputs(model: ir.Model) -> None:
    """Put an Identity after each constant that is a graph output, since onnx-ir's passes do not lift those."""
    editor = Editor(model)
    for graph in list(model.graphs()):
        for index, value in enumerate(graph.outputs):
            if value.is_initializer() or is_op(value.producer(), "Constant"):
                node = editor.node("Identity", [value], name_of(value.producer() or value))
                graph.append(node)
                result = graph.outputs[index] = node.outputs[0]
                result.type, result.shape = value.type, value.shape
                name, value.name = value.name, editor.names.fresh(name_of(value))
                result.name = name


def _strings_to_tensors(model: ir.Model) -> None:
    """onnx-ir's own conversion fails on text that is not ASCII."""
    for node in nodes_of(model, "Constant"):
        for name in node.attributes.keys() & {"value_string", "value_strings"}:
            texts = np.array(take_attribute(node, name), object)
            encoded = [text.encode() if isinstance(text, str) else text for text in texts.flat]
            set_attributes(node, value=ir.StringTensor(encoded, shape=ir.Shape(texts.shape)))
