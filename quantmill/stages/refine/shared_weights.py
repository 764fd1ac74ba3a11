"""Gives a graph the quantized weights of another graph of the same model, wherever their float weights are equal.

The other's refinement is repeated as far as it changed those weights or what they are multiplied with.
"""

import glob
import hashlib

import numpy as np
import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Split
from quantmill.findings import Findings, some_of
from quantmill.graph import PreparedModel
from quantmill.graph.editor import input_at, is_op
from quantmill.graph.nodes import name_of
from quantmill.quantization import OperationQuantizationConfig, Plan, State
from quantmill.settings import Override, Settings, changed
from quantmill.stages.biases import settle_biases
from quantmill.stages.calibration import Statistics
from quantmill.stages.linear_ops import LinearOp, as_linear_op
from quantmill.stages.refine.bias_correction import bias_of
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.layers import layers_of
from quantmill.stages.refine.outlier_split import with_outliers_apart
from quantmill.stages.refine.regions import Region, find_regions
from quantmill.stages.refine.rescaler import rescale

_TOLERANCE = 1e-4  # Of a weight's norm.


@torch.no_grad()
def share_weights(
    plan: Plan, other: Plan, other_float: PreparedModel, settings: Settings, data: Split, device: torch.device | str
) -> tuple[Plan, Findings]:
    """`other_float` is the other graph as it was loaded."""
    twins = _twins(plan.model, other_float, other.model)
    by_weight = {op.weight: op for node in other.model.ir.graph if (op := as_linear_op(node))}
    layers = {
        name_of(own.node): by_weight[twin]
        for own in layers_of(plan)
        if (twin := twins.get(name_of(own.weight))) in by_weight
    }
    if factors := _factors(plan, layers):
        plan = _recalibrated(plan, rescale(plan.model, factors)[0], settings, data, device)
    if outliers := {own: found for own in layers_of(plan) if len(found := _outliers(layers.get(name_of(own.node))))}:
        plan = _recalibrated(plan, with_outliers_apart(plan, outliers)[0], settings, data, device)
    precisions = {
        name: _precision(other.operations.get(name_of(op.node)), settings.precision) for name, op in layers.items()
    }
    if raised := [
        Override(glob.escape(name), precision=text)
        for name, text in precisions.items()
        if text != _precision(plan.operations[name], settings.precision)
    ]:
        plan = _recalibrated(
            plan, plan.model, changed(settings, overrides=[*settings.overrides, *raised]), data, device
        )
    plan, shared, apart = plan.copy(), set[str](), set[str]()
    for node, value, config in plan.ports():
        if config.state is State.ACTIVATED and (twin := twins.get(name_of(value))) is not None:
            offered = [port for port in other.ports() if port.value is twin and port.config.state.rounds]
            if offered and _is_close(_stored(value), _stored(twin)):
                source = next((port for port in offered if port.node.op_type == node.op_type), offered[0]).config
                config.policy = source.policy
                config.activate(*source.encoding())
                plan.tuned[name_of(value)] = other.variable(twin).value
                shared.add(name_of(value))
            else:
                apart.add(name_of(node))
    _share_layers(plan, other, {name: op for name, op in layers.items() if name not in apart})
    settle_biases(plan)
    note = f"These could not take the other file's encoding, and have their own: {some_of(sorted(apart))}."
    return plan, Findings({"shared_weights": float(len(shared))}, [note] * bool(apart))


def _twins(own: PreparedModel, other_float: PreparedModel, other: PreparedModel) -> dict[str, ir.Value]:
    """Return, by the name of each weight, the other's that was equal to it before refinement."""

    def by_content(model: PreparedModel) -> dict[str, tuple[object, ...]]:
        tensors = ((name, value.const_value) for name, value in model.ir.graph.initializers.items())
        return {
            name: (*t.shape.numpy(), hashlib.sha256(t.tobytes()).digest())
            for name, t in tensors
            if t and len(t.shape) > 1
        }

    refined = other.ir.graph.initializers
    names = {content: name for name, content in by_content(other_float).items() if name in refined}
    return {name: refined[names[content]] for name, content in by_content(own).items() if content in names}


def _factors(plan: Plan, layers: dict[str, LinearOp]) -> dict[Region, torch.Tensor]:
    """Recover the factors of smoothing. Later regions go first, as they divide the outputs of earlier layers."""
    factors, divisors = {}, dict[ir.Node, torch.Tensor]()
    order = {node: at for at, node in enumerate(plan.model.ir.graph)}
    regions = [region for region in find_regions(plan) if region.sinks and region.sinks[0].node in order]
    for region in sorted(regions, key=lambda region: -order[region.sinks[0].node]):
        own = region.sinks[0]
        if (twin := layers.get(name_of(own.node))) is None or own.node.op_type == "Conv":
            continue
        before, after = (op.blocks(_stored(op.weight))[0, :, :, 0].double() for op in (own, twin))
        after = after * divisors.get(own.node, torch.ones(1))[:, None]
        found = ((before * after).sum(0) / before.square().sum(0)).nan_to_num(1).float()
        if not _is_close(found, torch.ones_like(found)):
            factors[region] = found
            divisors |= {layer.node: found for layer in region.sources}
    return factors


def _outliers(layer: LinearOp | None) -> np.ndarray:
    """Return the input channels that an outlier split has zeroed."""
    producer = layer and layer.input.producer()
    mask = input_at(producer, 1) if producer and is_op(producer, "Mul") else None
    values = np.ones(1) if mask is None or mask.const_value is None else mask.const_value.numpy()
    return np.flatnonzero(values == 0) if np.isin(values, (0, 1)).all() else np.zeros(0, np.int64)


def _precision(operation: OperationQuantizationConfig | None, own: str) -> str:
    """A layer that computes in float only for its speed on whole sequences keeps its integer kernel here."""
    if operation is None or operation.inputs[1].state is State.FP32:
        return "float"
    source, weight = operation.inputs[0], operation.inputs[1].policy
    if weight.block_size is not None:
        return f"w{weight.bits}"
    return f"w{weight.bits}a16" if source.state is not State.FP32 and source.policy.bits == 16 else own


def _share_layers(plan: Plan, other: Plan, layers: dict[str, LinearOp]) -> None:
    """A bias was corrected for its weights, and a static range has seen every position in the other graph."""
    theirs = {layer.node: layer for layer in layers_of(other)}
    for own in layers_of(plan):
        if (op := layers.get(name_of(own.node))) is None or (twin := theirs.get(op.node)) is None:
            continue
        if (bias := bias_of(own)) and (its := bias_of(twin)) and its.name in other.tuned:
            plan.tuned[name_of(bias)] = other.tuned[name_of(its)].reshape(_stored(bias).shape)
        root, source = (layer.operation.inputs[0].dominated_by for layer in (own, twin))
        if root.scale is not None and source.scale is not None and root.policy == source.policy:
            root.activate(*source.encoding())


def _recalibrated(
    plan: Plan, model: PreparedModel, settings: Settings, data: Split, device: torch.device | str
) -> Plan:
    return RefineContext(settings, data, device, Statistics()).recalibrate(plan, model)


def _stored(value: ir.Value) -> torch.Tensor:
    assert value.const_value is not None
    return ops.to_torch(value.const_value)


def _is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= _TOLERANCE * second.norm())
