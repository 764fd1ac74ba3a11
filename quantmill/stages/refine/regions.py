"""Regions: sets of tensors whose channels can be rescaled together without changing what the float model computes."""

from dataclasses import dataclass, field

import onnx_ir as ir

from quantmill.graph.editing import input_at, is_op, only_reader, operand, rank_of
from quantmill.graph.judged import fitted_names, judged_names
from quantmill.graph.operands import activation_indices
from quantmill.graph.walking import name_of
from quantmill.quantization import Plan, State
from quantmill.stages.refine.layers import Layer, layers_of

# f(s x) = s f(x) for a positive s, channel by channel.
_ELEMENTWISE = ("Relu", "LeakyRelu", "Add")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")

Operand = tuple[ir.Node, int]


@dataclass(eq=False)
class Region:
    """Inside, every channel is divided by its factor. The boundary makes up for that."""

    channels: int
    values: dict[ir.Value, int] = field(default_factory=dict)  # With the axis of their channels: 1, or -1 for last.
    sinks: list[Layer] = field(default_factory=list)  # Their input channels are multiplied.
    sources: list[Layer] = field(default_factory=list)  # Their output channels are divided.
    constants: list[tuple[Operand, int]] = field(default_factory=list)  # Divided, with this many axes after channels.
    inner_uses: set[Operand] = field(default_factory=set)
    entries: list[ir.Value] = field(default_factory=list)  # A new Mul divides these for the inner uses.
    exits: list[ir.Value] = field(default_factory=list)  # A new Mul restores these for all other uses.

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


def _is_vector(value: ir.Value | None, channels: int) -> bool:
    return value is not None and value.const_value is not None and value.const_value.size % channels == 0


def _is_on_axis(layer: Layer, value: ir.Value, axis: int) -> bool:
    return layer.channel_axis == axis or rank_of(value) == 2


class _Finder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.layers = {layer.node: layer for layer in layers_of(plan)}
        self._judged = {*judged_names(plan.model.ir), *fitted_names(plan.model.ir)}

    def grow(self, region: Region, seed: ir.Value, axis: int) -> None:
        """Take in all that quantized ops tie to `seed`, since a Mul between those would break up their integers."""
        pending = [(seed, axis)]
        while pending:
            value, axis = pending.pop()
            if value not in region.values:
                region.values[value] = axis
                pending += self._through_readers(region, value, axis) + self._through_producer(region, value, axis)
        if any(self._rank(value, axis) is None for value, axis in region.values.items() if value in region.new_ops):
            raise _Impossible

    def _through_readers(self, region: Region, value: ir.Value, axis: int) -> list[tuple[ir.Value, int]]:
        tied = []
        for node, index in value.uses():
            if node in self.layers and index == 0:
                region.sinks.append(self._own_weight(self.layers[node], value, axis))
            elif self._reads_integers(node):
                tied += self._tied_by(node, region, axis, forward=True)
            elif not is_op(node, "Shape", "Size"):
                continue
            region.inner_uses.add((node, index))
        return tied

    def _through_producer(self, region: Region, value: ir.Value, axis: int) -> list[tuple[ir.Value, int]]:
        producer = value.producer()
        is_seen_outside = (
            value.is_graph_output() or value.name in self._judged or not region.inner_uses >= {*value.uses()}
        )
        if producer in self.layers and not _is_on_axis(self.layers[producer], value, axis):
            raise _Impossible  # Smoothing measures a tensor along one axis only.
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
        axes = self._axes(node, region.channels, axis, forward)
        if axes is None or any(value.is_initializer() for value in inputs):
            raise _Impossible
        return [(node.outputs[0], axes[1]), *((value, axes[0]) for value in inputs)]

    def _axes(self, node: ir.Node, channels: int, axis: int, forward: bool) -> tuple[int, int] | None:
        """Return the channel axes of a node's inputs and output, if it treats each channel alone and in proportion."""
        source, result = input_at(node, 0), node.outputs[0]
        if source is None:
            return None
        if is_op(node, "Add"):
            fits = all(self._has_channels(value, axis, channels, rank_of(result)) for value in node.inputs)
            return (axis, axis) if fits else None
        if is_op(node, *_ELEMENTWISE) or (is_op(node, *_POOLS) and axis == 1):
            return axis, axis
        if not is_op(node, "Flatten", "Reshape", "Squeeze", "Resize") or source.shape is None or result.shape is None:
            return None
        if is_op(node, "Resize"):
            return (1, 1) if axis == 1 and source.shape[1] == result.shape[1] == channels else None
        if len(result.shape) == 2 and [*source.shape][1:] == [channels] + [1] * (len(source.shape) - 2):
            return (1, -1) if result.shape[1] == channels and (axis == 1 or not forward) else None
        return (-1, -1) if axis == -1 and source.shape[-1] == result.shape[-1] == channels else None

    def _fold(self, region: Region, value: ir.Value, axis: int) -> bool:
        """Divide a float value by changing the constants that made it, if there is a way."""
        passed: dict[ir.Value, int] = {}
        constants: list[tuple[Operand, int]] = []
        while (node := value.producer()) is not None and value.name not in self._judged:
            trailing = (self._rank(value, axis) or 0) - 2 if axis == 1 else 0
            # A scalar is left alone: it is often part of a pattern, such as Gelu's, that the runtime fuses.
            fixed = [index for index, item in enumerate(node.inputs) if _is_vector(item, region.channels)]
            if node in self.layers and self._is_own(self.layers[node], value, axis):
                if self.layers[node].operation.outputs[0].state is not State.FP32:
                    return False
                self._add_source(region, self.layers[node])
            elif is_op(node, "LayerNormalization") and axis == -1 and fixed == [*range(1, len(node.inputs))]:
                constants += [((node, index), 0) for index in fixed]
            elif is_op(node, "BatchNormalization", "InstanceNormalization") and axis == 1 and fixed[:2] == [1, 2]:
                constants += [((node, index), 0) for index in (1, 2)]
            elif is_op(node, "Mul") and len(fixed) == 1 and trailing >= 0:
                constants.append(((node, fixed[0]), trailing))
            else:
                if is_op(node, "Add") and len(fixed) == 1 and trailing >= 0:
                    constants.append(((node, fixed[0]), trailing))
                    value = operand(node, 1 - fixed[0])
                    if not self._has_channels(value, axis, region.channels, rank_of(node.outputs[0])):
                        return False
                elif not is_op(node, "Add") and (axes := self._axes(node, region.channels, axis, forward=False)):
                    value, axis = operand(node, 0), axes[0]
                else:
                    return False
                if not self._only_feeds(value, node) or name_of(node) in self._plan.operations:
                    return False
                passed[value] = axis
                continue
            region.constants += constants
            region.values |= passed
            return True
        return False

    def _add_source(self, region: Region, layer: Layer) -> None:
        bias = input_at(layer.node, 2)
        if bias is not None and not bias.is_initializer():
            raise _Impossible
        region.sources.append(layer)
        region.constants += [] if bias is None else [((layer.node, 2), 0)]

    def _own_weight(self, layer: Layer, value: ir.Value, axis: int) -> Layer:
        if not self._is_own(layer, value, axis):
            raise _Impossible
        return layer

    def _is_own(self, layer: Layer, value: ir.Value, axis: int) -> bool:
        """Whether the layer's channels are on this axis, and its weight may change without harm to another."""
        return only_reader(layer.weight) is layer.node and _is_on_axis(layer, value, axis)

    def _reads_integers(self, node: ir.Node) -> bool:
        operation = self._plan.operations.get(name_of(node))
        return operation is not None and operation.reads_integers

    def _rank(self, value: ir.Value, axis: int) -> int | None:
        """A Mul along the last axis needs no rank."""
        return rank_of(value) if axis == 1 else 0

    @staticmethod
    def _only_feeds(value: ir.Value, node: ir.Node) -> bool:
        readers = [reader for reader in value.consumers() if not is_op(reader, "Shape", "Size")]
        return readers == [node] and not value.is_graph_output()

    @staticmethod
    def _has_channels(value: ir.Value | None, axis: int, channels: int, rank: int | None) -> bool:
        shape = None if value is None else value.shape
        return shape is not None and len(shape) == rank and rank > 1 and shape[axis] == channels
