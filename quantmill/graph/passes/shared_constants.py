"""Decides which constants are shared: tied weights are, and biases and other small vectors are not."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, constant_of, is_op, nodes_of, operand, replace_input
from quantmill.graph.nodes import name_of

_MAX_COPIED_ELEMENTS = 2**16
_ROWS_COMPARED_AT_ONCE = 1024


def is_matrix(value: ir.Value) -> bool:
    """Tell a weight from a bias, gain or scalar, which extend along one axis at most."""
    tensor = value.const_value
    return (
        tensor is not None and tensor.dtype.is_floating_point() and sum(size > 1 for size in tensor.shape.numpy()) > 1
    )


def separate_vectors(model: ir.Model) -> None:
    """Give each consumer its own copy, since exporters merge equal constants, such as zero biases."""
    editor = Editor(model)
    for value in list(model.graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or not tensor.dtype.is_floating_point() or is_matrix(value):
            continue
        for node, index in list(value.uses())[1:]:
            if tensor.size <= _MAX_COPIED_ELEMENTS or (index == 2 and is_op(node, "Conv", "ConvTranspose", "Gemm")):
                node.replace_input_with(index, editor.constant(name_of(value), tensor))


def tie_embeddings(model: ir.Model) -> None:
    """Store once an embedding table that the exporter wrote again for the output layer, transposed or not."""
    editor = Editor(model)
    tables = defaultdict(list)
    for table in dict.fromkeys(operand(node, 0) for node in nodes_of(model, "Gather")):
        if is_matrix(table):
            tables[tuple(table.shape or ())].append(table)
    for weight in dict.fromkeys(operand(node, 1) for node in nodes_of(model, "MatMul", "Gemm")):
        shape = tuple(weight.shape or ())
        if not is_matrix(weight) or len(shape) != 2 or weight in tables[shape]:
            continue
        if twin := next((table for table in tables[shape] if _equal(table, weight, transposed=False)), None):
            _redirect(weight, twin)
        elif twin := next((table for table in tables[shape[::-1]] if _equal(table, weight, transposed=True)), None):
            node = editor.node("Transpose", [twin], name_of(twin), perm=[1, 0])
            model.graph.insert_before(model.graph[0], node)
            _redirect(weight, node.outputs[0])
            node.outputs[0].name = weight.name


def _equal(table: ir.Value, weight: ir.Value, *, transposed: bool) -> bool:
    first, second = np.asarray(constant_of(table)), np.asarray(constant_of(weight))
    second = second.T if transposed else second
    parts = (slice(start, start + _ROWS_COMPARED_AT_ONCE) for start in range(0, len(first), _ROWS_COMPARED_AT_ONCE))
    return first.dtype == second.dtype and all(np.array_equal(first[rows], second[rows]) for rows in parts)


def _redirect(old: ir.Value, new: ir.Value) -> None:
    for node, index in old.uses():
        replace_input(node, index, new)
