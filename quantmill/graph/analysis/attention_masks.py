"""Finds the masks that are applied to attention scores, and the values that they can take."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.analysis.dataflow import Flow
from quantmill.graph.analysis.operands import activation_bounds, activation_indices
from quantmill.graph.editor import attribute, constant_of, is_op, nodes_of, operand

Interval = tuple[float, float]

_PRODUCTS = ("Einsum", "Gemm", "MatMul")
_MASKING = ("Add", "Max", "Sub", "Where")
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Max": max,
    "Min": min,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


class Masking(NamedTuple):
    """An op between a product and a Softmax, whose input at `port` comes from no product."""

    node: ir.Node
    port: int
    scores: ir.Value

    @property
    def mask(self) -> ir.Value:
        return operand(self.node, self.port)


def maskings(model: ir.Model) -> list[Masking]:
    if not (softmaxes := list(nodes_of(model, "Softmax"))):
        return []
    scored = Flow(model).downstream(node.outputs[0] for node in nodes_of(model, *_PRODUCTS))
    return [masking for softmax in softmaxes for masking in _before(operand(softmax, 0), scored)]


def _before(value: ir.Value, scored: set[ir.Value]) -> Iterator[Masking]:
    while (node := value.producer()) is not None and (ops.is_passive(node) or is_op(node, *_MASKING, "Div", "Mul")):
        indices = activation_indices(node)
        if len(scores := [index for index in indices if node.inputs[index] in scored]) != 1:
            return
        value = operand(node, scores[0])
        if is_op(node, *_MASKING):
            yield from (Masking(node, index, value) for index in indices if index not in scores)


def mask_values(model: ir.Model, found: list[Masking]) -> set[ir.Value]:
    """Return the masks, and the float tensors from which they are computed."""
    if not found:
        return set()
    sources = Flow(model).upstream((item.mask for item in found), lambda edge: edge.role is ops.Role.DATA)
    return {value for value in sources if value.dtype == ir.DataType.FLOAT}


def mask_ranges(model: ir.Model) -> dict[ir.Value, Interval]:
    """Return what each mask and each masked score must be able to hold, even if no sample at hand is padded."""
    found, known = maskings(model), dict[ir.Value, Interval | None]()
    ranges = {value: span for value in mask_values(model, found) if (span := _interval(value, known))}
    for item in found:
        if span := ranges.get(item.mask):
            low = -span[1] if is_op(item.node, "Sub") and item.port == 1 else span[0]
            ranges[item.node.outputs[0]] = min(low, 0.0), 0.0
    return ranges


def _interval(value: ir.Value, known: dict[ir.Value, Interval | None]) -> Interval | None:
    if value not in known:
        known[value] = _computed_interval(value, known)
    return known[value]


def _computed_interval(value: ir.Value, known: dict[ir.Value, Interval | None]) -> Interval | None:
    node = value.producer()
    content = constant_of(value)
    if is_op(node, "ConstantOfShape") and node is not None and (fill := attribute(node, "value")) is not None:
        content = fill.numpy()
    if content is not None:
        return (float(content.min()), float(content.max())) if content.size else None
    if node is None or value.dtype == ir.DataType.BOOL:
        return 0.0, 1.0
    if is_op(node, "Clip"):
        return activation_bounds(node)
    if ops.is_passive(node) or is_op(node, "Cast"):
        return _interval(operand(node, 0), known)
    if not is_op(node, *_ARITHMETIC, "Concat", "Where"):
        return None
    found = [_interval(operand(node, index), known) for index in activation_indices(node)]
    if len(spans := list(filter(None, found))) < len(found):
        return None
    if node.op_type in _ARITHMETIC and len(spans) == 2:
        ends = list(itertools.starmap(_ARITHMETIC[node.op_type], itertools.product(*spans)))
    else:
        ends = list(itertools.chain(*spans))
    return min(ends), max(ends)
