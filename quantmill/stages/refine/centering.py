"""`refine=centering`: shifts each channel of a layer's input to the middle of a symmetric range.

After a Relu or a SiLU, half of such a range is unused. An Add does the shift, and the layer's bias undoes it.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from quantmill.backends import backend_of
from quantmill.data import first
from quantmill.graph import PreparedModel, clone_model
from quantmill.graph.editor import Editor, attribute, constant_of, input_at, is_op, operand, take_attribute
from quantmill.graph.nodes import name_of
from quantmill.numerics import NumberFormat
from quantmill.quantization import Plan, State
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.attribution import port_errors
from quantmill.stages.dispatch import dispatch, float_fallback_of
from quantmill.stages.refine.context import CannotPay, RefineContext
from quantmill.stages.refine.layers import Layer, layers_of

_SAMPLES = 8
_MIN_NARROWING = 1.3
# Each Add costs a pass over a tensor, so the least useful are left out until they would have saved this much error.
# It is no share of the whole, which the few layers that later fall back to float may dominate.
_ERROR_TRADED_FOR_SPEED = 1e-3


class _Shift(NamedTuple):
    centres: torch.Tensor  # Whole steps of the new scale, so that zero stays exact.
    scale: torch.Tensor


@REFINEMENTS.register("centering", order=90)
def centering(plan: Plan, context: RefineContext) -> Plan | None:
    if context.is_auto and not backend_of(context.settings.target).quantizes_each_input:
        return None
    shifts = {layer: shift for layer in layers_of(plan) if (shift := _shift_of(layer, context)) is not None}
    if shifts and context.is_auto and not (shifts := _worthwhile(plan, shifts, context)):
        raise CannotPay
    return _centered(plan, shifts, context) if shifts else None


def _shift_of(layer: Layer, context: RefineContext) -> _Shift | None:
    config, bias = layer.operation.inputs[0], input_at(layer.node, 2)
    policy, peaks = config.policy, context.peaks(name_of(layer.input), layer.channel_axis, layer.inputs)
    is_plain = is_op(layer.node, "Conv", "Gemm") and attribute(layer.node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    has_own_bias = bias is None or np.size(np.asarray(constant_of(bias))) == layer.outputs > 1
    is_symmetric = policy.symmetric and policy.signed and policy.format is NumberFormat.INTEGER
    if peaks is None or not (is_plain and has_own_bias and is_symmetric and config.rounds) or policy.power_of_two:
        return None
    limit, seen = policy.qmax * config.encoding()[0], peaks.values.amax(1)
    highs, lows = (seen * (limit / seen.max()).clamp(min=1)).clamp(max=limit)  # With the room that calibration chose.
    scale = (highs + lows).max() / (2 * policy.qmax - 1)
    return (
        _Shift(((highs - lows) / 2 / scale).round() * scale, scale)
        if limit > _MIN_NARROWING * policy.qmax * scale
        else None
    )


def _worthwhile(plan: Plan, shifts: dict[Layer, _Shift], context: RefineContext) -> dict[Layer, _Shift]:
    errors = defaultdict(float, port_errors([plan], first(context.data.calibration, _SAMPLES), context.device)[0])

    def gain(layer: Layer) -> float:
        config = layer.operation.inputs[0]
        return errors[config.id] * (1 - float(shifts[layer].scale / config.encoding()[0]) ** 2)

    budget, kept = _ERROR_TRADED_FOR_SPEED, set()
    for layer in sorted(shifts, key=gain):
        if (budget := budget - gain(layer)) < 0:
            kept.add(layer)
    return {layer: shift for layer, shift in shifts.items() if layer in kept}


def _bias(layer: Layer, centres: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
    assert weight is not None
    restored = (layer.blocks(weight).sum(3) @ centres.reshape(layer.groups, -1, 1)).flatten()
    return restored if bias is None else bias.flatten() + restored


def _centered(plan: Plan, shifts: dict[Layer, _Shift], context: RefineContext) -> Plan:
    """It comes after the weights are final, since the bias must undo the shift for the quantized weights."""
    editor, tuned, settings = Editor(clone_model(plan.model.ir)), dict(plan.tuned), context.settings
    nodes = {node.name: node for node in editor.model.graph.all_nodes()}
    for layer, (centres, _) in shifts.items():
        node, weight, bias = nodes[layer.node.name], plan.variable(layer.weight), input_at(layer.node, 2)
        source, trailing = operand(node, 0), len(layer.shape) - 2
        if any(pads := take_attribute(node, "pads", ())):  # The padding must be shifted too.
            widths = np.array([0, 0, *pads[:trailing], 0, 0, *pads[trailing:]], np.int64)
            source = editor.before(node, "Pad", [source, editor.constant(f"{node.name}_pads", widths)])
            source.type = layer.input.type
        addend = editor.constant(f"{node.name}_centering", -centres.numpy().reshape(-1, *[1] * trailing))
        node.replace_input_with(0, centered := editor.before(node, "Add", [source, addend]))
        centered.type = layer.input.type
        own = None if bias is None else plan.variable(bias)
        stored = _bias(layer, centres, weight.stored_value, own.stored_value if own else None)
        refined = _bias(layer, centres, layer.config.fake_quantize(weight.value), own.value if own else None)
        editor.set_constant(node, 2, stored.numpy(), "bias")
        tuned[name_of(operand(node, 2))] = refined
    model = PreparedModel(editor.model, plan.model.notes)
    result = dispatch(model, settings.target, settings.precision, settings.early_overrides, float_fallback_of(plan))
    result.tuned = {name: tensor for name, tensor in tuned.items() if name in model.ir.graph.initializers}
    earlier = {port.config.id: port.config for port in plan.ports()}
    scales = {layer.operation.inputs[0].id: shift.scale for layer, shift in shifts.items()}
    for root, ports in result.groups().items():
        if root.id in scales:
            root.activate(scales[root.id])
        elif (old := earlier.get(root.id)) is not None and old.state is not State.FP32:
            root.policy = old.policy
            root.activate(old.scale, old.offset)
        else:
            for port in ports:
                port.config.keep_float((old and old.reason) or "a shift beside it computes in float")
    return result
