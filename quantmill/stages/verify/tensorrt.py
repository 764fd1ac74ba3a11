"""TensorRT's documented rules for explicit quantization, beyond the formats that its target file states."""

from collections.abc import Iterator

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.analysis.operands import permutation
from quantmill.graph.editor import attribute, constant_of, input_at, is_op, nodes_of, operand

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INTEGER_OPS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_BYTE_TYPES = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
_BLOCK_SIZES = (64, 128)


def tensorrt_faults(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    for node in nodes_of(model, *_INTEGER_OPS):
        yield node, f"is a {node.op_type}, which TensorRT does not parse"
    for node in nodes_of(model, "QuantizeLinear"):
        yield from ((node, fault) for fault in _quantizer_faults(node))
    for node in nodes_of(model, "DequantizeLinear"):
        yield from ((node, fault) for fault in _dequantizer_faults(node))
    for node in nodes_of(model, *_LAYERS):
        yield from ((node, fault) for fault in _layer_faults(node))


def _quantizer_faults(node: ir.Node) -> Iterator[str]:
    zero_point = input_at(node, 2)
    if zero_point is None or zero_point.dtype not in _BYTE_TYPES:
        yield "rounds to a type other than int8 or float8"
    if not all(is_op(reader, "DequantizeLinear") for reader in node.outputs[0].consumers()):
        yield "is read by something other than a DequantizeLinear"


def _dequantizer_faults(node: ir.Node) -> Iterator[str]:
    codes, block_size = operand(node, 0), attribute(node, "block_size", 0)
    if codes.const_value is None:
        if not is_op(codes.producer(), "QuantizeLinear"):
            yield "has no QuantizeLinear before it"
    elif codes.dtype == ir.DataType.INT4:
        if block_size not in _BLOCK_SIZES or codes.const_value.shape.rank() != 2:
            yield "has int4 weights that are not a matrix in blocks of 64 or 128"
    elif codes.dtype not in _BYTE_TYPES:
        yield "stores a type other than int8, int4 or float8"


def _layer_faults(layer: ir.Node) -> Iterator[str]:
    source = operand(layer, 1).producer()
    transpose = source if is_op(source, "Transpose") else None
    source = source if transpose is None else operand(transpose, 0).producer()
    codes = constant_of(operand(source, 0)) if source is not None and is_op(source, "DequantizeLinear") else None
    if source is None or codes is None:
        return
    scale = constant_of(operand(source, 1))
    if scale is None or scale.size == 1:
        return
    outputs = codes.ndim - 1 if is_op(layer, "MatMul") else ops.weight_axis(layer, 1) or 0
    outputs = outputs if transpose is None else permutation(transpose, codes.ndim)[outputs]
    wanted = 1 - outputs if attribute(source, "block_size", 0) else outputs
    if attribute(source, "axis", 1) % codes.ndim != wanted:
        yield f"has its weight's scales along axis {attribute(source, 'axis', 1)}, and not {wanted}"
