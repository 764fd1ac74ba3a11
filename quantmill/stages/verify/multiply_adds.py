"""The multiply-adds of a node: those of its matrix products and convolutions. Elementwise ops have none."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from quantmill.graph.analysis.operands import stored_size

Shapes = Sequence[tuple[int, ...]]  # An absent operand has an empty shape.
_Formula = Callable[[ir.Node, Shapes, Shapes], int]

_FORMULAS: dict[str, _Formula] = {}
_MAX_OPERANDS = 10


def multiply_adds(node: ir.Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """`inputs` and `outputs` are the tensors of one call."""
    shapes = [[tuple(getattr(item, "shape", ())) for item in side] + [()] * _MAX_OPERANDS for side in (inputs, outputs)]
    return _FORMULAS.get(node.op_type, _any_other)(node, *shapes)


def has_multiply_adds(op_type: str) -> bool:
    return op_type in _FORMULAS


def weight_count(node: ir.Node) -> int:
    """How many stored weights the node multiplies by. An embedding has none."""
    return stored_size(node.inputs) if node.op_type in _FORMULAS else 0


def _formula(*op_types: str) -> Callable[[_Formula], _Formula]:
    def register(function: _Formula) -> _Formula:
        _FORMULAS.update(dict.fromkeys(op_types, function))
        return function

    return register


@_formula("MatMul", "FusedMatMul", "FusedMatMulActivation", "GemmFastGelu", "TransposeMatMul", "Gemm", "FusedGemm")
def _product(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    axis = -1
    if node.attributes.get_int("transA", 0) and len(inputs[0]) > 1:
        axis = 0 if node.attributes.get_int("transBatchA", 0) else -2
    return math.prod(outputs[0]) * inputs[0][axis]


@_formula("CDist")
def _distances(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0]) * inputs[0][-1]


@_formula("Conv", "DeformConv", "FusedConv", "NhwcConv", "NhwcFusedConv", "CausalConvWithState")
def _convolution(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0]) * math.prod(inputs[1][1:])


@_formula("ConvTranspose", "ConvTransposeWithDynamicPads")
def _transposed_convolution(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(inputs[0]) * math.prod(inputs[1][1:])


@_formula("GRU", "LSTM", "RNN", "AttnLSTM")
def _recurrent(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    return _rows(inputs[0]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


@_formula("Einsum")
def _einsum(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    """Operands are contracted in pairs from the left, as ONNX Runtime does."""
    left, arrow, result = str(node.attributes.get_string("equation")).replace(" ", "").partition("->")
    operands = [_sizes_by_label(term, shape) for term, shape in zip(left.split(","), inputs, strict=False)]
    if not arrow:
        result = "".join(label for label in left if left.count(label) == 1)
    total, held = 0, operands[0]
    for position, other in enumerate(operands[1:], start=2):
        sizes = {label: max(held.get(label, 1), other.get(label, 1)) for label in held | other}
        later = {*result, *(label for operand in operands[position:] for label in operand)}
        held = {label: size for label, size in sizes.items() if label in later or isinstance(label, int)}
        total += math.prod(sizes.values()) if len(held) < len(sizes) else 0  # With no sum, it is elementwise.
    return total


def _sizes_by_label(term: str, shape: tuple[int, ...]) -> dict[str | int, int]:
    """The axes of an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = term.partition("...")
    labels: list[str | int] = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
    return dict(zip(labels, shape, strict=True))


@_formula("Attention", "DecoderMaskedSelfAttention")
def _attention(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    """ONNX's takes Q, K and V. That of com.microsoft projects them itself, with one weight."""
    query, result = inputs[0], outputs[0]
    if not node.domain:
        return (math.prod(query) + math.prod(result)) * (inputs[1][-2] + _length(inputs[4]))
    keys = _length(outputs[1]) or query[1] + _length(inputs[4])
    query_width = (inputs[1][1] - result[-1]) // 2
    return _rows(query) * (math.prod(inputs[1]) + keys * (query_width + result[-1]))


@_formula("MultiHeadAttention", "DecoderMaskedMultiHeadAttention", "GroupQueryAttention", "SparseAttention")
def _projected_attention(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    """Scores and values, with every key counted whatever the mask. Q, K and V may come packed in one tensor."""
    query, key, result = inputs[0], inputs[1] or inputs[0], outputs[0]
    is_by_head = len(key) == 4
    keys = _length(outputs[1]) or key[2 if is_by_head else 1]
    return (math.prod(query if inputs[1] else result) + math.prod(result)) * keys


@_formula("MoE")
def _experts(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    one_expert = sum(math.prod(inputs[index][1:]) for index in (2, 4, 6) if inputs[index])
    return _rows(inputs[0]) * node.attributes.get_int("k", 1) * one_expert


@_formula("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
def _linear_model(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    weights = node.attributes.get_floats("support_vectors") or node.attributes.get_floats("coefficients") or ()
    return _rows(inputs[0]) * len(weights)


def _any_other(node: ir.Node, inputs: Shapes, outputs: Shapes) -> int:
    """In an op outside ONNX's domain, a stored matrix that fits the input's rows is taken to multiply each."""
    if not node.domain or not inputs[0] or "Embed" in node.op_type:
        return 0
    stored = [shape for value, shape in zip(node.inputs, inputs, strict=False) if value and value.is_initializer()]
    matrices = [shape for shape in stored if len(shape) == 2 and min(shape) > 1 and inputs[0][-1] in shape]
    return _rows(inputs[0]) * sum(map(math.prod, matrices))


def _rows(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1])


def _length(cache: tuple[int, ...]) -> int:
    return cache[-2] if cache else 0
