"""Folds a per-channel division of a float tensor into the constants that produce it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from quantmill.graph.editor import is_op, operand, rank_of
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, State
from quantmill.stages.refine.channelwise import axes_after_channels, axes_through, has_channels
from quantmill.stages.refine.layers import Layer

Operand = tuple[ir.Node, int]


@dataclass
class Fold:
    constants: list[tuple[Operand, int]] = field(default_factory=list)  # With the number of axes after channels.
    passed: dict[ir.Value, int] = field(default_factory=dict)  # Tensors on the way, which are divided too.
    source: Layer | None = None


def find_fold(
    plan: Plan, layers: Mapping[ir.Node, Layer], excluded: Collection[str], value: ir.Value, axis: int, channels: int
) -> Fold | None:
    """Walk back from `value` to a layer, a normalization or a Mul that can take the division in."""
    fold = Fold()
    while (node := value.producer()) is not None and value.name not in excluded:
        if node in layers:
            fold.source = layers[node]
            writes_float = fold.source.operation.outputs[0].state is State.FP32
            return fold if writes_float and fold.source.can_rescale(value, axis) else None
        # A scalar is left alone: it is often part of a pattern, such as Gelu's, that the runtime fuses.
        vectors = [index for index, item in enumerate(node.inputs) if _is_vector(item, channels)]
        trailing = axes_after_channels(value, axis)
        if _is_normalization(node, axis, vectors):
            fold.constants += [((node, index), 0) for index in vectors[:2]]
            return fold
        if is_op(node, "Mul", "Add"):
            if len(vectors) != 1 or trailing is None:
                return None
            fold.constants.append(((node, vectors[0]), trailing))
            if is_op(node, "Mul"):
                return fold
            value = operand(node, 1 - vectors[0])
            if not has_channels(value, axis, channels, rank_of(node.outputs[0])):
                return None
        elif axes := axes_through(node, channels, axis, forward=False):
            value, axis = operand(node, 0), axes[0]
        else:
            return None
        if not _only_feeds(value, node) or name_of(node) in plan.operations:
            return None
        fold.passed[value] = axis
    return None


def _is_vector(value: ir.Value | None, channels: int) -> bool:
    return value is not None and value.const_value is not None and value.const_value.size % channels == 0


def _is_normalization(node: ir.Node, axis: int, vectors: list[int]) -> bool:
    if is_op(node, "LayerNormalization"):
        return axis == -1 and vectors == [*range(1, len(node.inputs))]
    return is_op(node, "BatchNormalization", "InstanceNormalization") and axis == 1 and vectors[:2] == [1, 2]


def _only_feeds(value: ir.Value, node: ir.Node) -> bool:
    consumers = [consumer for consumer in value.consumers() if not is_op(consumer, "Shape", "Size")]
    return consumers == [node] and not value.is_graph_output()
