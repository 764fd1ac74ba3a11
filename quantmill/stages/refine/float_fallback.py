"""Float fallback: a group of integer Convs that does too little work to pay for its conversions computes in float.

Its weights are still stored quantized. Narrow mobile networks are made of such groups, between activations that have
no integer kernel.
"""

from collections import defaultdict
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch

from quantmill.backends import backend_of
from quantmill.data import Batch, first
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.editor import is_op
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Platform, State
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.hooks import run_with_hook
from quantmill.stages.refine.layers import Layer, layers_of

if TYPE_CHECKING:
    from quantmill.stages.refine.context import RefineContext

# Converting an element to or from integers, with its change of layout, costs what this many integer MACs save.
_MACS_PER_CONVERSION = 32
_MIN_CONVERSIONS = 1 << 14  # In all. Fewer take microseconds, for which no layer should leave its precision.
_REASON = "its integer kernels would save less time than the conversions around them cost"

Group = set[ir.Node]


@REFINEMENTS.register("sparing", "float_fallback", order=30)
def float_fallback(plan: Plan, context: "RefineContext") -> Plan | None:
    """The group with the most multiply-adds always stays in integers."""
    target = context.settings.target
    if not target.integer_kernels or (context.is_auto and not backend_of(target).plans_for_cpu):
        return None
    layers = {layer.node: layer for layer in layers_of(plan)}
    groups = [group for group in _integer_groups(plan) if any(_quantizes_output(layers.get(node)) for node in group)]
    if len(groups) < 2:
        return None
    sizes: dict[str, int] = defaultdict(int)

    def count(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        sizes[name] += tensor.numel()

    names = {
        name_of(value) for group in groups for node in group for value in (*_activations(plan, node), *node.outputs)
    }
    run_with_hook(
        TorchExecutor(plan, context.device), names, first(context.data.calibration, 1), "Measuring sizes", count
    )

    def macs(group: Group) -> int:
        return sum(sizes[name_of(node.outputs[0])] * layers[node].row_length for node in group if node in layers)

    def conversions(group: Group) -> int:
        return sum(sizes[name_of(value)] for value in _converted(plan, group))

    overridden = context.overridden(plan)
    free = [group for group in sorted(groups, key=macs)[:-1] if group.isdisjoint(overridden)]
    light = [group for group in free if macs(group) < _MACS_PER_CONVERSION * conversions(group)]
    if sum(map(conversions, light)) < _MIN_CONVERSIONS:
        return None
    return _fall_back(plan, [name_of(node) for group in light for node in group])


def with_float_fallback(plan: Plan, earlier: Plan) -> Plan:
    """Apply the float fallback of an earlier plan to one that was just dispatched."""
    names = [name for name, reason in earlier.reasons.items() if reason == _REASON]
    names += [name for name, operation in earlier.operations.items() if operation.inputs[0].reason == _REASON]
    return _fall_back(plan, names)


def _fall_back(plan: Plan, names: list[str]) -> Plan:
    for name in sorted(plan.operations.keys() & names):
        operation = plan.operations[name]
        weights = [operation.inputs[index] for index in weight_indices(operation.node)]
        for config in operation:
            if config not in weights:
                config.keep_float(_REASON)
        if not weights:
            del plan.operations[name]
            plan.platforms[name], plan.reasons[name] = Platform.FLOAT, _REASON
    return plan


def _integer_groups(plan: Plan) -> list[Group]:
    """Return the sets of ops that are joined by the scales of activations."""
    group_of: dict[ir.Node, Group] = {}
    for ports in plan.groups().values():
        if not any(port.value.is_initializer() for port in ports):
            largest, *others = sorted(
                (group_of.setdefault(node, {node}) for node, _, _ in ports), key=len, reverse=True
            )
            for node in set().union(*(group for group in others if group is not largest)):
                largest.add(node)
                group_of[node] = largest
    return list({id(group): group for group in group_of.values()}.values())


def _quantizes_output(layer: Layer | None) -> bool:
    return layer is not None and is_op(layer.node, "Conv") and layer.operation.outputs[0].state is not State.FP32


def _activations(plan: Plan, node: ir.Node) -> list[ir.Value]:
    ports = plan.operations[name_of(node)].ports()
    return [value for _, value, config in ports if config.state is not State.FP32 and not value.is_initializer()]


def _converted(plan: Plan, group: Group) -> set[ir.Value]:
    values = {value for node in group for value in _activations(plan, node)}
    return {value for value in values if value.is_graph_output() or not group >= {value.producer(), *value.consumers()}}
