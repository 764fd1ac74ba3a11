"""Fuses the ops that spell out a LayerNormalization or a Gelu. In integers, each step between them would round."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir
import torch

from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    input_at,
    is_op,
    nodes_of,
    only_consumer,
    operand,
    rank_of,
    retype,
    set_attributes,
)
from quantmill.graph.passes.fused_ops import CONTRIB
from quantmill.graph.passes.opset_upgrade import convert_opset

LAYER_NORM_OPSET, _GELU_OPSET = 17, 20
_ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    "Add": torch.add,
    "Div": torch.div,
    "Erf": torch.erf,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "Tanh": torch.tanh,
}
_MAX_STEPS = 5  # Between a Gelu's Erf or Tanh and either of its ends.


def fuse_layer_norms(model: ir.Model) -> None:
    found = {node: match for node in nodes_of(model, "Div") if (match := _normalized(node)) is not None}
    editor = Editor(convert_opset(model, LAYER_NORM_OPSET) if found else model)
    for node, (source, epsilon) in found.items():
        node, gain = _with_vector(node, "Mul")
        node, shift = _with_vector(node, "Add")
        if gain is None:
            shape = (shift or source).shape
            if not shape or not isinstance(width := shape[-1], int):
                continue
            gain = editor.constant(f"{node.name}_gain", np.ones(width, np.float32))
        retype(node, "LayerNormalization", [source, gain, shift])
        set_attributes(node, epsilon=epsilon)


def _normalized(division: ir.Node) -> tuple[ir.Value, float] | None:
    """Return x and epsilon, if the node gives (x - mean) / sqrt(variance + epsilon) over the last axis."""
    centred, root = operand(division, 0), operand(division, 1).producer()
    difference = centred.producer()
    if difference is None or root is None or not (is_op(difference, "Sub") and is_op(root, "Sqrt")):
        return None
    source, total = operand(difference, 0), operand(root, 0).producer()
    if total is None or not is_op(total, "Add") or _averaged(operand(difference, 1)) is not source:
        return None
    for variance, epsilon in (total.inputs, total.inputs[::-1]):
        squares = None if variance is None else _averaged(variance)
        number = _scalar(epsilon)
        if squares is not None and number is not None and _is_square(squares.producer(), centred):
            return (source, number) if source.dtype == ir.DataType.FLOAT else None
    return None


def _averaged(mean: ir.Value) -> ir.Value | None:
    """Return the tensor of which this is the mean over the last axis."""
    node = mean.producer()
    if node is None or not is_op(node, "ReduceMean") or not attribute(node, "keepdims", 1):
        return None
    axes, rank = attribute(node, "axes", constant_of(input_at(node, 1))), rank_of(operand(node, 0))
    return node.inputs[0] if axes is not None and list(axes) in ([-1], [(rank or 0) - 1]) else None


def _is_square(node: ir.Node | None, value: ir.Value) -> bool:
    if node is None or not is_op(node, "Mul", "Pow") or node.inputs[0] is not value:
        return False
    return node.inputs[1] is value if node.op_type == "Mul" else _scalar(node.inputs[1]) == 2


def _with_vector(node: ir.Node, op_type: str) -> tuple[ir.Node, ir.Value | None]:
    """Return the next node and its constant, if it is of this type and has a number for each feature."""
    after = only_consumer(node.outputs[0])
    for value in filter(None, after.inputs if after is not None and is_op(after, op_type) else ()):
        if after is not None and (content := constant_of(value)) is not None and content.ndim == 1 < content.size:
            return after, value
    return node, None


def fuse_gelus(model: ir.Model) -> None:
    """Exporters order a Gelu's factors in many ways, so it is recognized by its values."""
    found = [match for node in nodes_of(model, "Erf", "Tanh") for match in _gelus_around(node)]
    for node in model.graph.all_nodes():
        if node.domain == CONTRIB and node.op_type in ("FastGelu", "Gelu") and len(node.inputs) == 1:
            found.append((node, operand(node, 0), "tanh" if node.op_type == "FastGelu" else "none"))
    if found:
        convert_opset(model, _GELU_OPSET)
    for node, source, approximate in found:
        retype(node, "Gelu", [source])
        set_attributes(node, approximate=approximate)


def _gelus_around(core: ir.Node) -> Iterator[tuple[ir.Node, ir.Value, str]]:
    points, approximate = torch.linspace(-6, 6, 25), "tanh" if core.op_type == "Tanh" else "none"
    expected = torch.nn.functional.gelu(points, approximate=approximate)
    sources, last = list(_sources(operand(core, 0))), core
    for _ in range(_MAX_STEPS):
        if (after := only_consumer(last.outputs[0])) is None:
            return
        last = after
        for source in sources:
            result = _evaluated(last.outputs[0], source, points, 2 * _MAX_STEPS)
            if result is not None and torch.allclose(result, expected, rtol=1e-4, atol=1e-4):
                yield last, source, approximate
                return


def _sources(value: ir.Value) -> Iterator[ir.Value]:
    for _ in range(_MAX_STEPS):
        node = value.producer()
        computed = [item for item in node.inputs if item and _scalar(item) is None] if node is not None else []
        if not (computed and is_op(node, *_ELEMENTWISE)):
            return
        if (value := computed[0]).dtype == ir.DataType.FLOAT:
            yield value


def _evaluated(value: ir.Value, source: ir.Value, points: torch.Tensor, depth: int) -> torch.Tensor | None:
    """Return `value` where `source` is `points`, if it follows from that and from scalars alone."""
    if value is source:
        return points
    if (number := _scalar(value)) is not None:
        return torch.tensor(number)
    node = value.producer()
    if node is None or not depth or not is_op(node, *_ELEMENTWISE):
        return None
    operands = [_evaluated(operand(node, index), source, points, depth - 1) for index in range(len(node.inputs))]
    return None if any(item is None for item in operands) else _ELEMENTWISE[node.op_type](*operands)


def _scalar(value: ir.Value | None) -> float | None:
    tensor = None if value is None else value.const_value
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
