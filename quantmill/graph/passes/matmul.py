"""Writes products with a constant as MatMul, the form that targets know as a layer."""

import math

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, attribute, constant_of, input_at, nodes_of, operand, rank_of
from quantmill.graph.passes.shared_constants import is_matrix


def use_matmuls(model: ir.Model) -> None:
    """Expects simplified Gemms."""
    editor = Editor(model)
    for node in nodes_of(model, "Einsum"):
        _from_einsum(editor, node)
    for node in nodes_of(model, "Gemm"):
        if is_matrix(operand(node, 0)) and operand(node, 1).const_value is None and input_at(node, 2) is None:
            for index, flag in enumerate(("transA", "transB")):
                if attribute(node, flag):
                    node.replace_input_with(index, editor.before(node, "Transpose", [operand(node, index)]))
            node.op_type = "MatMul"
            node.attributes.clear()


def _from_einsum(editor: Editor, node: ir.Node) -> None:
    """Handles a dense layer: the input's last axes are summed over, and the weight's other axes take their place."""
    terms, arrow, result = attribute(node, "equation").replace(" ", "").replace("...", ".").partition("->")
    if not arrow or len(node.inputs) != 2 or is_matrix(operand(node, 0)) == is_matrix(operand(node, 1)):
        return
    index = int(is_matrix(operand(node, 1)))
    source, weight = operand(node, 1 - index), operand(node, index)
    read, stored = terms.split(",")[1 - index], terms.split(",")[index]
    summed, made = "".join(a for a in read if a in stored), "".join(a for a in result if a in stored)
    kept = read.removesuffix(summed)
    is_dense = summed and made and kept + made == result and sorted(summed + made) == sorted(stored)
    if not is_dense or "." in stored or len({*kept, *stored}) != len(kept + stored):
        return
    order = [stored.index(axis) for axis in summed + made]
    if len(stored) == 2:
        weight = weight if order == [0, 1] else editor.before(node, "Transpose", [weight], perm=order)
    else:
        rank = rank_of(source) if "." in kept else len(read)
        if rank is None:
            return
        content, same = np.asarray(constant_of(weight)).transpose(order), [0] * (rank - len(summed))
        matrix = np.ascontiguousarray(content).reshape(math.prod(content.shape[: len(summed)]), -1)
        weight = editor.constant(f"{node.name}_weight", matrix)
        if len(summed) > 1:
            source = editor.before(node, "Reshape", [source, _shape(editor, node, [*same, len(matrix)])])
        if len(made) > 1:
            editor.append(node.outputs[0], "Reshape", [_shape(editor, node, [*same, *content.shape[len(summed) :]])])
            node.outputs[0].shape = None
    node.replace_input_with(0, source)
    node.replace_input_with(1, weight)
    node.op_type = "MatMul"
    node.attributes.clear()


def _shape(editor: Editor, node: ir.Node, sizes: list[int]) -> ir.Value:
    return editor.constant(f"{node.name}_shape", np.array(sizes, np.int64))
