"""Removes no-ops and dead code.

onnx-ir's RemoveUnusedNodesPass blanks the names of unused outputs, and leaves the nodes of a dead subgraph as consumers
of outer values. Its IdentityEliminationPass overwrites the declared shape of a graph output with the inferred one.
"""

import onnx
import onnx_ir as ir

from quantmill.graph.editor import (
    Editor,
    attribute,
    can_become_output,
    constant_of,
    graph_of,
    input_at,
    is_op,
    nodes_of,
    operand,
    remove_node,
)
from quantmill.graph.nodes import subgraphs


def prune(model: ir.Model) -> None:
    remove_dead_code(model)
    editor = Editor(model)
    for node in nodes_of(model, "Identity", "Dropout", "Cast", "CastLike"):
        source, result = operand(node, 0), node.outputs[0]
        if not _is_no_op(node):
            continue
        if not is_op(node, "Identity") or not result.is_graph_output() or can_become_output(source, graph_of(node)):
            editor.bypass(node, [source])
    remove_dead_code(model)


def is_inference_dropout(node: ir.Node) -> bool:
    training = input_at(node, 2)
    flag = constant_of(training)
    return is_op(node, "Dropout") and (training is None or (flag is not None and not flag.any()))


def _is_no_op(node: ir.Node) -> bool:
    if is_op(node, "Dropout"):
        return is_inference_dropout(node) and not any(map(_is_used, node.outputs[1:]))
    if is_op(node, "Identity"):
        return True
    target = attribute(node, "to") if is_op(node, "Cast") else operand(node, 1).dtype
    return target is not None and operand(node, 0).dtype == target


def remove_dead_code(model: ir.Model) -> None:
    _sweep(model.graph, model.opset_imports.get("", 1))
    for name, value in list(model.graph.initializers.items()):
        if not _is_used(value):
            del model.graph.initializers[name]


def _is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def _sweep(graph: ir.Graph, opset: int) -> None:
    for node in reversed(graph):
        if not any(map(_is_used, node.outputs)):
            remove_node(node)
            continue
        while len(node.outputs) > 1 and not _is_used(node.outputs[-1]) and _may_omit_last_output(node, opset):
            node.resize_outputs(len(node.outputs) - 1)
        for subgraph in subgraphs(node).values():
            _sweep(subgraph, opset)


def _may_omit_last_output(node: ir.Node, opset: int) -> bool:
    # The number of BatchNormalization's outputs tells whether it is training.
    if node.domain or node.op_type == "BatchNormalization" or not onnx.defs.has(node.op_type, opset):
        return False
    formal = onnx.defs.get_schema(node.op_type, opset).outputs[: len(node.outputs)][-1]
    return formal.option == onnx.defs.OpSchema.FormalParameterOption.Optional
