"""im2col: a Conv along one axis becomes a MatMul on its patches, where quantizing its output does harm.

The integer Conv has to quantize its output, even if only float ops consume it. The MatMul writes float, and can also
take a dynamic scale.
"""

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx_ir as ir
import torch

from quantmill.data import Samples, first
from quantmill.executor import TorchExecutor
from quantmill.graph import PreparedModel, clone_model
from quantmill.graph.editor import Editor, attribute, constant_of, input_at, is_op, operand
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.shape_inference import annotate
from quantmill.quantization import Plan
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.layers import Layer, layers_of
from quantmill.stages.sensitivity import sensitivities

_SAMPLES = 16
# Copying the patches costs time. Only a wide layer does enough work on each, and only a large gain is worth it.
_MIN_OUTPUTS = 128
_MIN_SHARE_OF_ERROR = 0.15


@REFINEMENTS.register("unfolding", "im2col", order=20)
def im2col(plan: Plan, context: RefineContext) -> Plan | None:
    rules = (rule for rule in context.settings.target.rules if "MatMul" in rule.ops)
    if not any("input" in rule.ports and "output" not in rule.ports for rule in rules):
        return None
    model = unfold_convolutions(plan, context.data.calibration, context.device, context.overridden(plan))
    return None if model is None else context.recalibrate(plan, model)


def unfold_convolutions(
    plan: Plan, samples: Samples, device: torch.device | str, excluded: Collection[ir.Node]
) -> PreparedModel | None:
    """Return a model that computes the same, or None if no layer would gain."""
    layers = [layer for layer in layers_of(plan) if layer.node not in excluded and _fits(plan, layer)]
    errors = _quantization_errors(plan, samples, device) if layers else {}
    min_error = _MIN_SHARE_OF_ERROR * sum(errors.values())
    layers = [layer for layer in layers if errors.get(name_of(layer.node.outputs[0]), 0) > min_error]
    return unfolded(plan.model, layers) if layers else None


def _fits(plan: Plan, layer: Layer) -> bool:
    node = layer.node
    if not is_op(node, "Conv") or layer.groups > 1 or layer.outputs < _MIN_OUTPUTS or _long_axis(node) is None:
        return False
    consumers = (plan.operations.get(name_of(consumer)) for consumer in node.outputs[0].consumers())
    is_read_as_float = not any(consumer is not None and consumer.reads_integers for consumer in consumers)
    has_plain_bias = input_at(node, 2) is None or operand(node, 2).is_initializer()
    return layer.operation.outputs[0].rounds and is_read_as_float and has_plain_bias


def _long_axis(conv: ir.Node) -> int | None:
    """Return the spatial axis, counted from 0, beside which all others have one unpadded position."""
    shape = operand(conv, 0).shape
    if shape is None or attribute(conv, "auto_pad", "NOTSET").startswith("SAME"):
        return None
    pads = np.reshape(attribute(conv, "pads", [0] * 2 * len(shape[2:])), (2, -1))
    long = [axis for axis, size in enumerate(shape[2:]) if size != 1 or pads[:, axis].any()] or [0]
    return long[0] if len(long) == 1 else None


def _quantization_errors(plan: Plan, samples: Samples, device: torch.device | str) -> dict[str, float]:
    """Return what quantizing each activation adds to the outputs' error."""
    ports = (port for port in plan.ports() if port.config.rounds and not port.value.is_initializer())
    configs = {name_of(port.value): port.config for port in ports}
    errors: dict[str, float] = defaultdict(float)
    for name, tensor, sensitivity, batch in sensitivities(
        TorchExecutor(plan, device), configs, first(samples, _SAMPLES)
    ):
        errors[name] += float(
            batch.unmasked((configs[name].fake_quantize(tensor) - tensor) ** 2 * sensitivity).nansum()
        )
    return errors


def unfolded(source: PreparedModel, layers: list[Layer]) -> PreparedModel:
    editor = Editor(clone_model(source.ir))
    nodes = {node.name: node for node in editor.model.graph.all_nodes()}
    for layer in layers:
        _Unfolder(editor, nodes[layer.node.name]).replace()
    annotate(editor.model)
    return PreparedModel(editor.model, source.notes)


class _Unfolder:
    def __init__(self, editor: Editor, conv: ir.Node) -> None:
        weight, axis = constant_of(operand(conv, 1)), _long_axis(conv)
        assert weight is not None and axis is not None
        self._editor, self._conv, self._axis, self._rank = editor, conv, axis, weight.ndim - 2
        self._weight = weight.reshape(*weight.shape[:2], math.prod(weight.shape[2:]))

    def replace(self) -> None:
        """The MatMul takes the Conv's name, and the last new tensor the name of its result."""
        conv, name = self._conv, name_of(self._conv)
        short = [2 + axis for axis in range(self._rank) if axis != self._axis]
        value = self._op("Squeeze", operand(conv, 0), short) if short else operand(conv, 0)
        matrix = np.ascontiguousarray(self._weight.T.reshape(-1, len(self._weight)))
        product = self._op("MatMul", self._patches(value), self._editor.constant(f"{name}_matrix", matrix))
        value = product if input_at(conv, 2) is None else self._op("Add", product, operand(conv, 2))
        value = self._op("Transpose", value, perm=[0, 2, 1])
        self._editor.absorb(conv, self._op("Unsqueeze", value, short) if short else value)
        product.producer().name = name  # type: ignore[union-attr]

    def _patches(self, value: ir.Value) -> ir.Value:
        """From samples x channels x length to samples x positions x (taps x channels)."""
        before, after = attribute(self._conv, "pads", [0] * 2 * self._rank)[self._axis :: self._rank]
        stride, dilation = (
            attribute(self._conv, key, [1] * self._rank)[self._axis] for key in ("strides", "dilations")
        )
        value = self._op("Pad", value, [0, 0, before, 0, 0, after]) if before or after else value
        value = self._op("Transpose", value, perm=[0, 2, 1])
        _, channels, count = self._weight.shape
        if count == stride == 1:
            return value
        taps = [dilation * tap for tap in range(count)]
        end = self._op("Sub", self._op("Gather", self._op("Shape", value), 1), taps[-1])
        starts = self._op("Unsqueeze", self._op("Range", 0, end, stride), [1])
        patches = self._op("Gather", value, self._op("Add", starts, taps), axis=1)
        return self._op("Reshape", patches, [0, 0, count * channels])

    def _op(self, op_type: str, *operands: ir.Value | int | list[int], **attributes: object) -> ir.Value:
        hint = f"{self._conv.name}_{op_type}_operand"
        inputs = [
            item if isinstance(item, ir.Value) else self._editor.constant(hint, np.array(item, np.int64))
            for item in operands
        ]
        return self._editor.before(self._conv, op_type, inputs, **attributes)
