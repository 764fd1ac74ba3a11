"""`refine=sparing`: a run of integer Convs that does too little work to pay for its conversions computes in float.

Its weights are still stored small. Narrow mobile networks are made of such runs, between activations that have no
integer kernel.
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

# Converting an element to or from integers, with its change of layout, takes the time that this many products save.
_PRODUCTS_PER_CONVERSION = 32
_LEAST_CONVERSIONS = 1 << 14  # In all. Fewer take microseconds, for which no layer should leave its precision.
_REASON = "its integer kernels would save less time than the conversions around them cost"

Run = set[ir.Node]


@REFINEMENTS.register("sparing", "float_fallback", order=30)
def float_fallback(plan: Plan, context: "RefineContext") -> Plan | None:
    """The subgraph with the most multiply-adds always stays in integers."""
    target = context.settings.target
    if not target.integer_kernels or (context.is_auto and not backend_of(target).plans_for_cpu):
        return None
    layers = {layer.node: layer for layer in layers_of(plan)}
    runs = [run for run in _runs(plan) if any(_rounds_its_result(layers.get(node)) for node in run)]
    if len(runs) < 2:
        return None
    sizes: dict[str, int] = defaultdict(int)

    def count(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        sizes[name] += tensor.numel()

    names = {name_of(value) for run in runs for node in run for value in (*_activations(plan, node), *node.outputs)}
    run_with_hook(
        TorchExecutor(plan, context.device), names, first(context.data.calibration, 1), "Measuring sizes", count
    )

    def products(run: Run) -> int:
        return sum(sizes[name_of(node.outputs[0])] * layers[node].row_length for node in run if node in layers)

    def conversions(run: Run) -> int:
        return sum(sizes[name_of(value)] for value in _converted(plan, run))

    overridden = context.overridden(plan)
    free = [run for run in sorted(runs, key=products)[:-1] if run.isdisjoint(overridden)]
    light = [run for run in free if products(run) < _PRODUCTS_PER_CONVERSION * conversions(run)]
    if sum(map(conversions, light)) < _LEAST_CONVERSIONS:
        return None
    return _spared(plan, [name_of(node) for run in light for node in run])


def spared_again(plan: Plan, earlier: Plan) -> Plan:
    """Spare, in a plan just dispatched, what was spared in an earlier one."""
    names = [name for name, reason in earlier.reasons.items() if reason == _REASON]
    names += [name for name, operation in earlier.operations.items() if operation.inputs[0].reason == _REASON]
    return _spared(plan, names)


def _spared(plan: Plan, names: list[str]) -> Plan:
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


def _runs(plan: Plan) -> list[Run]:
    """Return the sets of ops that are joined by the scales of activations."""
    run_of: dict[ir.Node, Run] = {}
    for ports in plan.groups().values():
        if not any(port.value.is_initializer() for port in ports):
            largest, *others = sorted((run_of.setdefault(node, {node}) for node, _, _ in ports), key=len, reverse=True)
            for node in set().union(*(run for run in others if run is not largest)):
                largest.add(node)
                run_of[node] = largest
    return list({id(run): run for run in run_of.values()}.values())


def _rounds_its_result(layer: Layer | None) -> bool:
    return layer is not None and is_op(layer.node, "Conv") and layer.operation.outputs[0].state is not State.FP32


def _activations(plan: Plan, node: ir.Node) -> list[ir.Value]:
    ports = plan.operations[name_of(node)].ports()
    return [value for _, value, config in ports if config.state is not State.FP32 and not value.is_initializer()]


def _converted(plan: Plan, run: Run) -> set[ir.Value]:
    values = {value for node in run for value in _activations(plan, node)}
    return {value for value in values if value.is_graph_output() or not run >= {value.producer(), *value.consumers()}}
