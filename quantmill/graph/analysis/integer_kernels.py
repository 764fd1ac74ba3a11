"""Limits of ONNX Runtime's integer kernels: their order of summation, and the pools that they cannot run."""

from collections.abc import Sequence

import onnx_ir as ir

from quantmill.graph.editor import attribute, is_op


def reduction_axes(layer: ir.Node, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the axes of the layer's weight, innermost last, or None if its kernel sums in 32 bits throughout.

    A Conv runs channels-last. The depthwise kernel upcasts before it multiplies.
    """
    if is_op(layer, "Conv"):
        return None if is_depthwise(layer, shape) else (*range(2, len(shape)), 1)
    if is_op(layer, "LSTM"):
        return (2,)
    if layer.op_type == "DynamicQuantizeLSTM":
        return (1,)
    if is_op(layer, "Gemm"):
        return (1,) if attribute(layer, "transB", 0) else (0,)
    return (len(shape) - 2,) if is_op(layer, "MatMul", "MatMulInteger") else None


def is_depthwise(conv: ir.Node, weight: Sequence[int]) -> bool:
    """Whether each group has one input and one output channel, as the depthwise kernels need."""
    return weight[1] == 1 and 1 < attribute(conv, "group", 1) == weight[0]


def breaks_integer_pool(node: ir.Node) -> bool:
    """The kernel refuses dilations, and takes the overhang of `ceil_mode` for padding."""
    counts_overhang = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return is_op(node, "AveragePool") and bool("dilations" in node.attributes or counts_overhang)
