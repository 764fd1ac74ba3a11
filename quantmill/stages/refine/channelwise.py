"""The ops that let a positive factor on each channel pass through: f(s x) = s f(x).

A channel axis is 1, or -1 for the last.
"""

import onnx_ir as ir

from quantmill.graph.editor import input_at, is_op, only_consumer, rank_of

_ELEMENTWISE = ("Relu", "LeakyRelu")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


def axes_through(node: ir.Node, channels: int, axis: int, forward: bool) -> tuple[int, int] | None:
    """Return the channel axes of a node's inputs and of its output, given the former if `forward`, else the latter."""
    source, result = input_at(node, 0), node.outputs[0]
    if source is None:
        return None
    if is_op(node, "Add"):
        fits = all(has_channels(value, axis, channels, rank_of(result)) for value in node.inputs)
        return (axis, axis) if fits else None
    if is_op(node, *_ELEMENTWISE) or (is_op(node, *_POOLS) and axis == 1):
        return axis, axis
    if not is_op(node, "Flatten", "Reshape", "Squeeze", "Resize") or source.shape is None or result.shape is None:
        return None
    if is_op(node, "Resize"):
        return (1, 1) if axis == 1 and source.shape[1] == result.shape[1] == channels else None
    if len(result.shape) == 2 and [*source.shape][1:] == [channels] + [1] * (len(source.shape) - 2):
        return (1, -1) if result.shape[1] == channels and (axis == 1 or not forward) else None
    return (-1, -1) if axis == -1 and source.shape[-1] == result.shape[-1] == channels else None


def gated_input(node: ir.Node | None) -> ir.Value | None:
    """Return the x of `x * Sigmoid(y)`, as in SiLU and squeeze-and-excitation. The product is linear in it."""
    if node is None or not is_op(node, "Mul"):
        return None
    others = [value for value in node.inputs if value and not is_op(value.producer(), "Sigmoid")]
    return others[0] if len(others) == 1 else None


def is_silu_gate(node: ir.Node) -> bool:
    return is_op(node, "Sigmoid") and gated_input(only_consumer(node.outputs[0])) is node.inputs[0]


def has_channels(value: ir.Value | None, axis: int, channels: int, rank: int | None) -> bool:
    shape = None if value is None else value.shape
    return shape is not None and len(shape) == rank and rank > 1 and shape[axis] == channels


def axes_after_channels(value: ir.Value, axis: int) -> int | None:
    """None if that takes a rank, and the rank is unknown."""
    if axis == -1:
        return 0
    return None if value.shape is None else len(value.shape) - 2
