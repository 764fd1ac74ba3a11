"""Which of a node's operands are weights, and which are activations. A layer is a node that has a weight."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.editor import is_op

# A Gather's constant with fewer rows or columns holds anchors or token types. Quantizing it saves little.
_MIN_EMBEDDING_SIZE = 16


def stored_weight(value: ir.Value) -> ir.Value | None:
    """Return the float initializer that `value` is, or is the Transpose of."""
    producer = value.producer()
    source = producer.inputs[0] if producer is not None and producer.op_type == "Transpose" else value
    if source is None or source.const_value is None or not source.is_initializer():
        return None
    tensor = source.const_value
    return source if tensor.dtype == ir.DataType.FLOAT and tensor.shape.rank() >= 2 and tensor.size else None


def stored_size(values: Iterable[ir.Value | None]) -> int:
    """Count the elements of those values that are stored weights."""
    weights = filter(None, (stored_weight(value) for value in values if value is not None))
    return sum(weight.const_value.size for weight in weights if weight.const_value is not None)


def layer_weight_count(node: ir.Node) -> int:
    return stored_size(node.inputs[index] for index in weight_indices(node))


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    return list(transpose.attributes.get_ints("perm") or reversed(range(rank)))


def weight_indices(node: ir.Node) -> list[int]:
    """Return the positions of the node's weights among its inputs."""
    operands = enumerate(zip(node.inputs, ops.roles_of(node), strict=True))
    return [
        index
        for index, (value, role) in operands
        if value is not None and role is ops.Role.WEIGHT and _is_weight(node, value)
    ]


def activation_indices(node: ir.Node) -> list[int]:
    """Return the positions of the inputs that are neither weights nor biases, and may be quantized."""
    if is_op(node, "GRU", "LSTM", "RNN"):  # Its states never are.
        return [0]
    weights = weight_indices(node)
    operands = enumerate(zip(node.inputs, ops.roles_of(node), strict=True))
    return [
        index
        for index, (value, role) in operands
        if value is not None and role in (ops.Role.DATA, ops.Role.WEIGHT) and index not in weights
    ]


def activation_bounds(node: ir.Node) -> tuple[float, float]:
    """Return the interval to which a Relu, a HardSigmoid or a Clip with constant bounds clamps its output."""
    if node.op_type in ("HardSigmoid", "Relu"):
        return 0.0, math.inf if node.op_type == "Relu" else 1.0
    bounds = [-math.inf, math.inf]
    for side, value in enumerate(node.inputs[1:] if node.op_type == "Clip" else ()):
        if value is not None and value.const_value is not None:
            bounds[side] = value.const_value.numpy().item()
    return bounds[0], bounds[1]


def _is_weight(node: ir.Node, value: ir.Value) -> bool:
    stored = stored_weight(value)
    if stored is None or stored.const_value is None:
        return False
    if node.op_type != "Gather":
        return True
    shape = stored.const_value.shape.numpy()
    is_embedding = stored is value and len(shape) == 2 and node.attributes.get_int("axis", 0) in (0, -2)
    return is_embedding and min(shape) >= _MIN_EMBEDDING_SIZE
