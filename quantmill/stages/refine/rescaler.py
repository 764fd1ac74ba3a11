"""Rewrites a model so that each region's channels are divided by its factors."""

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from quantmill.graph import PreparedModel, clone_model
from quantmill.graph.editor import Editor, only_consumer, operand
from quantmill.graph.nodes import all_values, name_of
from quantmill.stages.refine.channelwise import axes_after_channels
from quantmill.stages.refine.foldable_constants import Operand
from quantmill.stages.refine.layers import Layer
from quantmill.stages.refine.regions import Region


class Divided(NamedTuple):
    """How a tensor of the new model follows from one of the old."""

    source: str
    axis: int
    factors: torch.Tensor


def rescale(source: PreparedModel, factors: Mapping[Region, torch.Tensor]) -> tuple[PreparedModel, dict[str, Divided]]:
    """Return the new model, and those of its tensors that are divided, by name."""
    rewriter, divided = _Rewriter(clone_model(source.ir)), {}
    for region, vector in factors.items():
        renamed = rewriter.divide(region, vector.cpu().numpy())
        for value, axis in region.values.items():
            divided[renamed.get(value, name_of(value))] = Divided(name_of(value), axis, vector.cpu())
    rewriter.write_constants()
    return PreparedModel(rewriter.editor.model, source.notes), divided


class _Rewriter:
    """Regions point into the old graph, and are followed into the clone by name."""

    def __init__(self, model: ir.Model) -> None:
        self.editor = Editor(model)
        self._nodes = {node.name: node for node in model.graph.all_nodes()}
        self._values = {value.name: value for value in all_values(model)}
        self._multipliers: dict[Operand, list[np.ndarray]] = defaultdict(list)

    def divide(self, region: Region, factors: np.ndarray) -> dict[ir.Value, str]:
        """Return the name of the divided tensor, for each whose old name keeps the old values."""
        renamed = {}
        for layer in region.sinks:
            self._multipliers[layer.node, 1].append(_along_inputs(layer, factors))
        for layer in region.sources:
            self._multipliers[layer.node, 1].append(_trailed(1 / factors, len(layer.shape) - 1 - layer.output_axis))
        for place, trailing in region.constants:
            self._multipliers[place].append(_trailed(1 / factors, trailing))
        for old in region.new_ops:
            value = self._values[old.name]
            uses = [(self._nodes[node.name], index) for node, index in old.uses() if (node, index) in region.inner_uses]
            vector = _trailed(factors, axes_after_channels(old, region.values[old]) or 0)
            if old in region.entries:
                inner = self._enter(value, vector)
            else:
                inner = self._exit(value, vector, old in region.integer_exits)
            for node, index in uses:
                node.replace_input_with(index, inner)
            renamed[old] = name_of(inner)
        return renamed

    def _enter(self, value: ir.Value, factors: np.ndarray) -> ir.Value:
        constant = self.editor.constant(f"{value.name}_smoothing", 1 / factors)
        node, producer = self.editor.node("Mul", [value, constant], name_of(value)), value.producer()
        assert value.graph is not None
        if producer is None:
            value.graph.insert_before(value.graph[0], node)
        else:
            value.graph.insert_after(producer, node)
        node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
        return node.outputs[0]

    def _exit(self, value: ir.Value, factors: np.ndarray, in_integers: bool) -> ir.Value:
        """A Mul by a constant runs in float. A depthwise Conv does the same and has an integer kernel."""
        constant = self.editor.constant(f"{value.name}_smoothing", factors[:, None] if in_integers else factors)
        if in_integers:
            self.editor.append(value, "Conv", [constant], group=len(factors))
        else:
            self.editor.append(value, "Mul", [constant])
        return value

    def write_constants(self) -> None:
        for (old, index), multipliers in self._multipliers.items():
            node = self._nodes[old.name]
            value = operand(node, index)
            assert value.const_value is not None
            product = _product(value.const_value, multipliers)
            if only_consumer(value) is node:
                value.const_value, value.shape = product, product.shape
                product.name = value.name
            else:
                node.replace_input_with(index, self.editor.constant(name_of(value), product))


def _product(tensor: ir.TensorProtocol, multipliers: list[np.ndarray]) -> ir.LazyTensor:
    """Computed on use, so that the new model holds no second copy of the weights."""
    shape = np.broadcast_shapes(tensor.shape.numpy(), *(multiplier.shape for multiplier in multipliers))
    return ir.LazyTensor(
        lambda: ir.Tensor(reduce(np.multiply, multipliers, tensor.numpy())), tensor.dtype, ir.Shape(shape)
    )


def _trailed(vector: np.ndarray, axes: int) -> np.ndarray:
    return vector.reshape(-1, *[1] * axes)


def _along_inputs(layer: Layer, factors: np.ndarray) -> np.ndarray:
    if layer.groups == 1:
        return _trailed(factors, len(layer.shape) - 2 + layer.output_axis)
    by_output = np.repeat(factors.reshape(layer.groups, -1), layer.outputs // layer.groups, 0)
    return by_output.reshape(*by_output.shape, *[1] * (len(layer.shape) - 2))
