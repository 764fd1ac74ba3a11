"""The file's Q and DQ nodes against the number formats of its target. It reads the file, and not the plan."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch

from quantmill.backends import backend_of
from quantmill.findings import VerificationError, some_of
from quantmill.graph.analysis.integer_kernels import reduction_axes
from quantmill.graph.analysis.operands import permutation
from quantmill.graph.editor import attribute, constant_of, input_at, is_op, nodes_of, operand
from quantmill.numerics import PairLimit
from quantmill.settings import Target
from quantmill.settings.target import Format


def check_rules(model: ir.Model, target: Target) -> int:
    """Raise `VerificationError` if a rule is broken, and return how many nodes were checked."""
    nodes = list(nodes_of(model, "QuantizeLinear", "DequantizeLinear"))
    faults = [(node, fault) for node in nodes for fault in _faults(node, target)]
    lstms = (node for node in model.graph.all_nodes() if node.op_type == "DynamicQuantizeLSTM")
    recurrent = [(node, index) for node in lstms for index in (1, 2)]
    for node, index in [(node, 1) for node in nodes_of(model, "MatMulInteger")] + recurrent:
        faults += [(node, fault) for fault in _limit_faults(stored_behind(operand(node, index)), target.weights)]
    if target.weights.pair_limit is not None:
        layers = nodes_of(model, "Conv", "Gemm", "MatMul", "MatMulInteger")
        weights = [(node, 1) for node in layers if _reads_bytes(node)] + recurrent
        limit = target.weights.pair_limit
        faults += [(node, fault) for node, index in weights for fault in _pair_faults(node, index, limit)]
    faults += backend_of(target).check(model)
    if faults:
        listed = some_of([f"'{node.name}' {fault}" for node, fault in faults])
        raise VerificationError(f"The exported file breaks the rules of target={target.name}: {listed}.")
    return len(nodes)


def stored_behind(value: ir.Value | None) -> np.ndarray | None:
    """Return a constant, also one behind the Casts and Transposes that a runtime folds."""
    while value is not None and (producer := value.producer()) is not None and is_op(producer, "Cast", "Transpose"):
        value = producer.inputs[0]
    return constant_of(value)


def _faults(node: ir.Node, target: Target) -> Iterator[str]:
    quantized, scale, zero_point = (stored_behind(input_at(node, index)) for index in range(3))
    if scale is None:
        yield "has a scale that is not a constant"
        return
    if not (np.isfinite(scale) & (scale > 0)).all():
        yield "has a scale that is not positive and finite"
    is_weight = quantized is not None and is_op(node, "DequantizeLinear")
    if quantized is not None and is_weight and (quantized.ndim == 0 or quantized.dtype == np.int32):
        return  # A bias, whose scale follows from those that are checked, or a number that the writer adds.
    typed = quantized if is_weight else zero_point
    dtype = ir.DataType.UINT8 if typed is None else ir.DataType.from_numpy(typed.dtype)
    has_weight_format = is_weight
    if target.whole_graph and (is_weight or _is_lookup(node)):  # A constant that is no weight counts as an activation.
        has_weight_format = _is_layers_weight(node) or dtype.is_signed() != target.activations.signed
    number_format = target.weights if has_weight_format else target.activations
    if dtype.is_integer():
        yield from _integer_faults(dtype, zero_point, number_format)
    if number_format.power_of_two and (np.frexp(scale)[0] != 0.5).any():
        yield "has a scale that is not a power of two"
    block_size = attribute(node, "block_size", 0)
    if block_size and block_size != number_format.block_size:
        yield f"has blocks of {block_size}"
    if scale.size > 1 and not (number_format.per_channel or block_size):
        yield "has more than one scale"
    if has_weight_format and is_weight and _meets_integers(node):
        yield from _limit_faults(quantized, number_format)


def _is_layers_weight(constant: ir.Node) -> bool:
    return any(
        index == 1 and is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")
        for node, index in constant.outputs[0].uses()
    )


def _is_lookup(node: ir.Node) -> bool:
    """Whether a Q or a DQ holds an embedding's rows as they are stored."""
    source = operand(node, 0).producer()
    if source is not None and is_op(source, "QuantizeLinear"):
        return _is_lookup(source)
    table = operand(source, 0).producer() if source is not None and is_op(source, "Gather") else None
    return table is not None and is_op(table, "DequantizeLinear") and operand(table, 0).is_initializer()


def _limit_faults(quantized: np.ndarray | None, number_format: Format) -> Iterator[str]:
    if quantized is not None and number_format.limits:
        low, high = number_format.limits
        if not low <= quantized.astype(np.int16).min() <= quantized.astype(np.int16).max() <= high:
            yield f"has quantized values beyond {low} to {high}"


def _pair_faults(layer: ir.Node, index: int, limit: int) -> Iterator[str]:
    quantized = _weight_as_read(operand(layer, index))
    if quantized is not None and quantized.dtype == np.int8 and (axes := reduction_axes(layer, quantized.shape)):
        sums = PairLimit(limit, axes).sums(torch.from_numpy(quantized.astype(np.int16)))
        if sums.abs().max() > limit:
            yield f"has neighbouring weights that sum to more than {limit}"


def _reads_bytes(layer: ir.Node) -> bool:
    source = operand(layer, 0).producer()
    if source is None or not is_op(source, "DequantizeLinear"):
        return is_op(layer, "MatMulInteger")
    zero_point = stored_behind(input_at(source, 2))
    return zero_point is None or zero_point.itemsize == 1


def _weight_as_read(value: ir.Value) -> np.ndarray | None:
    """Return a stored weight in the layout in which its consumer gets it."""
    producer = value.producer()
    if producer is None or not is_op(producer, "Cast", "DequantizeLinear", "Transpose"):
        return constant_of(value)
    quantized = _weight_as_read(operand(producer, 0))
    if quantized is None or not is_op(producer, "Transpose"):
        return quantized
    return quantized.transpose(permutation(producer, quantized.ndim))


def _integer_faults(dtype: ir.DataType, zero_point: np.ndarray | None, number_format: Format) -> Iterator[str]:
    if dtype.is_signed() != number_format.signed:
        yield f"has the {'signed' if dtype.is_signed() else 'unsigned'} type {dtype.name.lower()}"
    if number_format.symmetric and zero_point is not None and zero_point.astype(np.int32).any():
        yield "has a zero point that is not 0"


def _meets_integers(weight: ir.Node) -> bool:
    return any(
        index == 1 and is_op(operand(layer, 0).producer(), "DequantizeLinear")
        for layer, index in weight.outputs[0].uses()
    )
