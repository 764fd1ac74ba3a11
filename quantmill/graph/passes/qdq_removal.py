"""Takes the QuantizeLinear and DequantizeLinear nodes out of a source, and keeps their scales beside the graph."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantmill.graph.editor import Editor, attribute, constant_of, input_at, is_op, operand
from quantmill.graph.io.validation import QDQ_OPS
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.dead_code import prune, remove_dead_code

# Quantizers drop a Relu or Clip after these, where the zero point does its work.
_MAY_HIDE_RELU = (
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Sub", "Sum"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
)


@dataclass(frozen=True)
class SourceEncoding:
    """One scale and zero point for a tensor, or one for each channel."""

    tensor: str
    is_weight: bool
    scale: list[float]
    zero_point: list[int]
    qmin: int
    qmax: int


def remove_qdq(model: ir.Model) -> list[SourceEncoding]:
    """Leave a float graph, with each weight as it was quantized. Raises ValueError where integers are computed on."""
    prune(model)
    editor, found = Editor(model), list[tuple[ir.Value, bool, np.ndarray, np.ndarray, int, int]]()
    for node in [node for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"]:
        _fold_transposes(node, editor)
        start, quantize, (qmin, qmax) = _traced(node)
        scale, zero_point = _encoding(node)
        if (stored := constant_of(start)) is not None:
            values = stored.astype(np.float64) if quantize is None else _quantized(stored, quantize).clip(qmin, qmax)
            weight = (values - _along(zero_point, node, values)) * _along(scale, node, values)
            value = editor.constant(f"{name_of(start)}_dequantized", weight.astype(scale.dtype))
        elif quantize is None or not all(map(np.array_equal, _encoding(quantize), (scale, zero_point))):
            raise ValueError(f"its node '{node.name}' does not undo a QuantizeLinear")
        elif (value := start) and (zero_point == qmin).all() and is_op(value.producer(), *_MAY_HIDE_RELU):
            ends = (np.array(end, scale.dtype) for end in (0, (qmax - qmin) * scale.max()))
            value = editor.before(node, "Clip", [value, *(editor.constant("bound", end) for end in ends)])
        editor.bypass(node, [value])
        if stored is None or stored.ndim > 1:  # A bias's scale follows from its layer's.
            found.append((value, stored is not None, scale.ravel(), zero_point.ravel(), qmin, qmax))
    remove_dead_code(model)
    for node in model.graph.all_nodes():
        if node.op_type in QDQ_OPS:
            raise ValueError(f"the integers of its node '{node.name}' are not just dequantized")
    return [
        SourceEncoding(name_of(value), is_weight, scale.tolist(), zero_point.astype(int).tolist(), qmin, qmax)
        for value, is_weight, scale, zero_point, qmin, qmax in found
    ]


def _fold_transposes(dequantize: ir.Node, editor: Editor) -> None:
    """Weights in blocks may be stored in another layout than their layer takes."""
    for node in [value.producer() for value in dequantize.inputs if value is not None]:
        if node is not None and is_op(node, "Transpose") and (stored := constant_of(operand(node, 0))) is not None:
            transposed = np.ascontiguousarray(stored.transpose(attribute(node, "perm")))
            editor.bypass(node, [editor.constant(name_of(node.outputs[0]), transposed)])


def _traced(dequantize: ir.Node) -> tuple[ir.Value, ir.Node | None, tuple[int, int]]:
    """Return the float tensor with its QuantizeLinear, or the stored integers; and their limits.

    Between the two there may be Casts, and a Clip to fewer bits than the type has.
    """
    value, low, high = operand(dequantize, 0), -np.inf, np.inf
    while (node := value.producer()) is not None and is_op(node, "Cast", "Clip"):
        bottom, top = (constant_of(input_at(node, index)) for index in (1, 2))
        low, high = max(low, low if bottom is None else int(bottom)), min(high, high if top is None else int(top))
        value = operand(node, 0)
    quantize = node if node is not None and node.op_type == "QuantizeLinear" else None
    typed = input_at(quantize, 2) if quantize else value
    if quantize and (typed is None or typed.const_value is None):
        dtype = ir.DataType(attribute(quantize, "output_dtype") or ir.DataType.UINT8)
    else:
        dtype = typed.const_value.dtype if typed is not None and typed.const_value is not None else ir.DataType.UINT8
    if not dtype.is_integer():
        raise ValueError(f"its node '{dequantize.name}' has the type {dtype.name.lower()}")
    return operand(quantize, 0) if quantize else value, quantize, (int(max(low, dtype.min)), int(min(high, dtype.max)))


def _encoding(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    scale, zero_point = (_constant(node, input_at(node, index)) for index in (1, 2))
    assert scale is not None
    return scale, np.zeros(scale.shape) if zero_point is None else zero_point.astype(np.float64)


def _constant(node: ir.Node, value: ir.Value | None) -> np.ndarray | None:
    if value is not None and (cast := value.producer()) is not None and is_op(cast, "Cast"):
        return np.asarray(_constant(node, operand(cast, 0))).astype(ir.DataType(attribute(cast, "to")).numpy())
    if value is not None and value.const_value is None:
        raise ValueError(f"its node '{node.name}' computes its scale or zero point")
    return constant_of(value)


def _quantized(weight: np.ndarray, node: ir.Node) -> np.ndarray:
    scale, zero_point = (_along(part, node, weight) for part in _encoding(node))
    return np.asarray(np.rint(weight / scale) + zero_point)


def _along(values: np.ndarray, node: ir.Node, tensor: np.ndarray) -> np.ndarray:
    if values.size == 1:
        return values.reshape(())
    axis = attribute(node, "axis", 1) % tensor.ndim
    if size := attribute(node, "block_size"):
        return values.repeat(size, axis).take(range(tensor.shape[axis]), axis)
    return values.reshape(-1, *[1] * (tensor.ndim - axis - 1))
