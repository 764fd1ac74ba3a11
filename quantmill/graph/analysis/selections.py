"""Selections (data-dependent indices) and random values, which a quantized model is fed from the float model.

A value is "held" when it is fed so. After a TopK, an ArgMin, an NMS or a random op, the two models would otherwise
compute on different rows, and their difference would say nothing about the layers there.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.analysis.dataflow import Edge, Flow
from quantmill.graph.analysis.equivalence import is_random
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.editor import is_op
from quantmill.graph.nodes import name_of, subgraphs

_VARIABLE_LENGTH = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_STEP_FUNCTIONS = ("Ceil", "Floor", "Round", "Sign")


class Selections:
    def __init__(self, model: ir.Model) -> None:
        self.flow = flow = Flow(model)
        self._graph = model.graph
        self._layer_outputs = _outputs(node for node in flow.nodes if weight_indices(node))
        self.learned = flow.downstream(self._layer_outputs)
        self._random = _outputs(filter(is_random, flow.nodes))
        self._rearranging = [edge for edge in flow.edges if edge.source in self.learned and _rearranges(edge)]
        self.chosen = {value for value in self._steering() if self._is_decision(value) and self._can_feed(value)}
        self.held = self.chosen | {value for value in self._random if self._can_feed(value)}
        self.dependents = _dependents(self.held)

    @property
    def held_names(self) -> list[str]:
        return self._in_order(self.held)

    @property
    def noise_names(self) -> list[str]:
        """The noise that can be held while the model makes its own selections: no selection decides its shape."""
        return self._in_order(self.held - self.chosen - _dependents(self.chosen))

    def deciding_nodes(self) -> list[ir.Node]:
        """Return the nodes on which a selection depends."""
        before = self.flow.upstream(self.chosen)
        return [node for node in self.flow.nodes if not before.isdisjoint(node.outputs)]

    def unstable(self) -> set[ir.Value]:
        """Return what differs between two models even so: it follows a selection or noise inside a subgraph."""

        def is_free(edge: Edge) -> bool:
            return edge.target not in self.held

        perturbed = self.flow.downstream(self._layer_outputs, is_free)
        moved = (edge.target for edge in self._rearranging if edge.source in perturbed)
        return self.flow.downstream({*self._random, *moved} - self.held, is_free)

    def selected_outputs(self) -> dict[str, bool]:
        """Map each float output that follows a selection, and no noise that is free, to whether its length varies."""
        free_noise = {value for value in self._random if name_of(value) not in self.noise_names}
        selected = self.flow.downstream(self.chosen | self.unstable()) - self.flow.downstream(free_noise)
        ragged = self.flow.downstream(edge.target for edge in self._rearranging if is_op(edge.node, *_VARIABLE_LENGTH))
        return {
            name_of(value): value in ragged for value in self._graph.outputs if value in selected and is_float(value)
        }

    def _steering(self) -> set[ir.Value]:
        """Return what decides an index or a length, back to the nearest decision. A Cast may only follow one."""

        def passes_on(edge: Edge) -> bool:
            return not weight_indices(edge.node) and (is_op(edge.node, "Cast") or not self._is_decision(edge.target))

        starts = (edge.target if is_float(edge.source) else edge.source for edge in self._rearranging)
        return self.flow.upstream(starts, passes_on)

    def _is_decision(self, value: ir.Value) -> bool:
        """Whether it is a discrete function of what a layer computed."""
        node = value.producer()
        if node is None or value not in self.learned or (is_float(value) and not is_op(node, *_STEP_FUNCTIONS)):
            return False
        return bool(subgraphs(node)) or any(item in self.learned and is_float(item) for item in node.inputs if item)

    def _can_feed(self, value: ir.Value) -> bool:
        return value.graph is self._graph and bool(value.name) and isinstance(value.type, ir.TensorType)

    def _in_order(self, values: set[ir.Value]) -> list[str]:
        return [name_of(value) for value in _outputs(self._graph) if value in values]


def held_names(model: ir.Model) -> list[str]:
    return Selections(model).held_names


def holding(feed: Mapping[str, Any], reference: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return `feed` with the float model's values of `names`."""
    return {**feed, **{name: reference[name] for name in names}}


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _rearranges(edge: Edge) -> bool:
    """Whether a small change of the source can change the length or the order of the target."""
    if is_op(edge.node, "Compress"):
        return edge.source is edge.node.inputs[1]
    is_index = edge.role in (ops.Role.SHAPE, ops.Role.INDEX)
    return not subgraphs(edge.node) and (is_index or is_op(edge.node, *_VARIABLE_LENGTH))


def _outputs(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


def _dependents(values: set[ir.Value]) -> set[ir.Value]:
    """Unlike `Flow`, this follows a consumer that reads only a shape."""
    reached: set[ir.Value] = set()
    for graph in {value.graph for value in values}:
        for node in graph or ():
            if any(item in values or item in reached for item in (*node.inputs, *ops.outer_values(node))):
                reached.update(node.outputs)
    return reached
