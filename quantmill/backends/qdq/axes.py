"""Checks the axis of each weight's scales. ONNX Runtime's fused kernels ignore it, and other runtimes do not."""

from collections.abc import Iterator

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.analysis.operands import permutation
from quantmill.graph.editor import attribute, constant_of, is_op, nodes_of, operand


def wrong_axes(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    for node in nodes_of(model, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        yield from ((node, fault) for fault in _layer_faults(node))


def _layer_faults(layer: ir.Node) -> Iterator[str]:
    source = operand(layer, 1).producer()
    transpose = source if is_op(source, "Transpose") else None
    source = source if transpose is None else operand(transpose, 0).producer()
    quantized = constant_of(operand(source, 0)) if source is not None and is_op(source, "DequantizeLinear") else None
    if source is None or quantized is None:
        return
    scale = constant_of(operand(source, 1))
    if scale is None or scale.size == 1:
        return
    outputs = quantized.ndim - 1 if is_op(layer, "MatMul") else ops.weight_axis(layer, 1) or 0
    outputs = outputs if transpose is None else permutation(transpose, quantized.ndim)[outputs]
    wanted = 1 - outputs if attribute(source, "block_size", 0) else outputs
    if attribute(source, "axis", 1) % quantized.ndim != wanted:
        yield f"has its weight's scales along axis {attribute(source, 'axis', 1)}, and not {wanted}"
