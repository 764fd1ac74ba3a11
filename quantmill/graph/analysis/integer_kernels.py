"""Limits of ONNX Runtime's integer kernels: their order of summation, and the pools that they cannot run."""

import onnx_ir as ir

from quantmill.graph.editor import attribute, is_op


def reduction_axes(layer: ir.Node, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the axes of the layer's weight, innermost last, or None if its kernel sums in 32 bits throughout.

    A Conv runs channels-last. The depthwise kernel upcasts before it multiplies.
    """
    if is_op(layer, "Conv"):
        groups = attribute(layer, "group", 1)
        is_depthwise = groups > 1 and shape[:2] == (groups, 1)
        return None if is_depthwise else (*range(2, len(shape)), 1)
    if is_op(layer, "LSTM"):
        return (2,)
    if layer.op_type == "DynamicQuantizeLSTM":
        return (1,)
    if is_op(layer, "Gemm"):
        return (1,) if attribute(layer, "transB", 0) else (0,)
    return (len(shape) - 2,) if is_op(layer, "MatMul", "MatMulInteger") else None


def breaks_integer_pool(node: ir.Node) -> bool:
    """The kernel refuses dilations, and takes the overhang of `ceil_mode` for padding."""
    counts_overhang = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return is_op(node, "AveragePool") and bool("dilations" in node.attributes or counts_overhang)
