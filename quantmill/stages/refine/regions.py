"""Regions: sets of tensors whose channels can be rescaled together without changing what the float model computes."""

from dataclasses import dataclass, field

import onnx_ir as ir

from quantmill.graph.analysis.compared_tensors import compared_names, fitted_names
from quantmill.graph.analysis.operands import activation_indices
from quantmill.graph.editor import input_at, is_op, operand, rank_of
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, State
from quantmill.stages.refine.channelwise import (
    axes_after_channels,
    axes_through,
    gated_input,
    has_channels,
    is_silu_gate,
)
from quantmill.stages.refine.foldable_constants import Operand, find_fold
from quantmill.stages.refine.layers import Layer, layers_of


@dataclass(eq=False)
class Region:
    """Inside, every channel is divided by its factor. The boundary compensates for that."""

    channels: int
    values: dict[ir.Value, int] = field(default_factory=dict)  # With the axis of their channels: 1, or -1 for last.
    sinks: list[Layer] = field(default_factory=list)  # Their input channels are multiplied.
    sources: list[Layer] = field(default_factory=list)  # Their output channels are divided.
    constants: list[tuple[Operand, int]] = field(default_factory=list)  # Divided, with this many axes after channels.
    inner_uses: set[Operand] = field(default_factory=set)
    entries: list[ir.Value] = field(default_factory=list)  # A new Mul divides these for the inner uses.
    exits: list[ir.Value] = field(default_factory=list)  # A new Mul restores these for all other uses.
    integer_exits: set[ir.Value] = field(default_factory=set)  # Those that a depthwise Conv restores instead.

    @property
    def new_ops(self) -> list[ir.Value]:
        return self.entries + self.exits


class _Impossible(Exception):
    pass


def find_regions(plan: Plan) -> list[Region]:
    finder, regions, taken = _Finder(plan), [], set[ir.Value]()
    for layer in finder.layers.values():
        ends = {layer.input: layer.inputs}
        if layer.operation.outputs[0].state is not State.FP32:
            ends[layer.node.outputs[0]] = layer.outputs
        for value, channels in ends.items():
            if value not in taken and channels > 1:
                region = Region(channels)
                try:
                    finder.grow(region, value, layer.channel_axis)
                    if taken.isdisjoint(region.values):
                        regions.append(region)
                except _Impossible:
                    pass
                taken.update(region.values)
    return regions


class _Finder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.layers = {layer.node: layer for layer in layers_of(plan)}
        self._compared = {*compared_names(plan.model.ir), *fitted_names(plan.model.ir)}

    def grow(self, region: Region, seed: ir.Value, axis: int) -> None:
        """Take in all that quantized ops tie to `seed`, since a Mul between those would break up their integers."""
        pending = [(seed, axis)]
        while pending:
            value, axis = pending.pop()
            if value not in region.values:
                region.values[value] = axis
                pending += self._through_consumers(region, value, axis) + self._through_producer(region, value, axis)
        if any(axes_after_channels(value, region.values[value]) is None for value in region.new_ops):
            raise _Impossible

    def _through_consumers(self, region: Region, value: ir.Value, axis: int) -> list[tuple[ir.Value, int]]:
        tied = []
        for node, index in value.uses():
            if node in self.layers and index == 0:
                region.sinks.append(self._own_weight(self.layers[node], value, axis))
            elif self._reads_integers(node) and is_silu_gate(node) and axis == 1 and (rank_of(value) or 0) > 2:
                region.integer_exits.add(value)
                continue
            elif self._reads_integers(node):
                if gated_input(node) not in (None, value):
                    raise _Impossible
                tied += self._tied_by(node, region, axis, forward=True)
            elif not is_op(node, "Shape", "Size"):
                continue
            region.inner_uses.add((node, index))
        return tied

    def _through_producer(self, region: Region, value: ir.Value, axis: int) -> list[tuple[ir.Value, int]]:
        producer = value.producer()
        is_seen_outside = (
            value.is_graph_output() or value.name in self._compared or not region.inner_uses >= {*value.uses()}
        )
        if producer in self.layers and not self.layers[producer].is_on_axis(value, axis):
            raise _Impossible  # SmoothQuant measures a tensor along one axis only.
        operation = None if producer is None else self._plan.operations.get(name_of(producer))
        if producer is None or operation is None or operation.outputs[0].state is State.FP32:
            if is_seen_outside or not self._fold(region, value, axis):
                region.entries.append(value)
            return []
        if is_seen_outside:
            region.exits.append(value)
        if producer not in self.layers:
            return self._tied_by(producer, region, axis, forward=False)
        self._add_source(region, self._own_weight(self.layers[producer], value, axis))
        return []

    def _tied_by(self, node: ir.Node, region: Region, axis: int, forward: bool) -> list[tuple[ir.Value, int]]:
        inputs = [operand(node, index) for index in activation_indices(node)]
        axes = axes_through(node, region.channels, axis, forward)
        if (gated := gated_input(node)) and has_channels(gated, axis, region.channels, rank_of(node.outputs[0])):
            inputs, axes = [gated], (axis, axis)
        if axes is None or any(value.is_initializer() for value in inputs):
            raise _Impossible
        return [(node.outputs[0], axes[1]), *((value, axes[0]) for value in inputs)]

    def _fold(self, region: Region, value: ir.Value, axis: int) -> bool:
        fold = find_fold(self._plan, self.layers, self._compared, value, axis, region.channels)
        if fold is None:
            return False
        if fold.source is not None:
            self._add_source(region, fold.source)
        region.constants += fold.constants
        region.values |= fold.passed
        return True

    def _add_source(self, region: Region, layer: Layer) -> None:
        bias = input_at(layer.node, 2)
        if bias is not None and not bias.is_initializer():
            raise _Impossible
        region.sources.append(layer)
        if bias is not None:
            region.constants.append(((layer.node, 2), 0))

    def _own_weight(self, layer: Layer, value: ir.Value, axis: int) -> Layer:
        if not layer.can_rescale(value, axis):
            raise _Impossible
        return layer

    def _reads_integers(self, node: ir.Node) -> bool:
        operation = self._plan.operations.get(name_of(node))
        return operation is not None and operation.reads_integers
