"""The channel and block axes of a stored weight."""

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.analysis.operands import permutation, stored_weight, weight_indices
from quantmill.graph.editor import attribute, operand


def stored_axis(node: ir.Node, index: int) -> tuple[ir.Value, int | None]:
    """Return a weight as it is stored, and its axis of output channels there."""
    value = operand(node, index)
    stored = stored_weight(value)
    assert stored is not None and stored.const_value is not None
    axis, transpose = ops.weight_axis(node, index), value.producer()
    if transpose is None or axis is None:
        return stored, axis
    return stored, permutation(transpose, stored.const_value.shape.rank())[axis]


def block_axis(node: ir.Node, block_size: int | None) -> int | None:
    """Return the stored axis that a matrix product sums over, if whole blocks fill it."""
    if block_size is None or weight_indices(node) != [1] or attribute(node, "transA"):
        return None
    stored, outputs = stored_axis(node, 1)
    assert stored.const_value is not None
    shape = stored.const_value.shape.numpy()
    return None if outputs is None or len(shape) != 2 or shape[1 - outputs] % block_size else 1 - outputs
