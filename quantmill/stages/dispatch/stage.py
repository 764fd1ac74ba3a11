"""The dispatch stage."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence

import onnx_ir as ir

from quantmill.errors import InputError
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.operands import activation_bounds, weight_indices
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Platform, State
from quantmill.settings import Override, Target
from quantmill.stages.dispatch.configs import ConfigBuilder
from quantmill.stages.dispatch.selection import SLOWER_IN_INTEGERS, UNFUSED_ADVICE, Selection, fused_weight_count


def dispatch(
    model: PreparedModel,
    target: Target,
    precision: str,
    overrides: Sequence[Override] = (),
    in_float: Collection[str] = (),
) -> Plan:
    """Return an uncalibrated plan: exact values first, then the target's rules, then the overrides.

    `in_float` names the ops that compute in float for speed.
    """
    selection = Selection(model.ir, target, precision, overrides, in_float)
    if not selection.choices and all(platform is not Platform.FLOAT16 for platform, _ in selection.left_out.values()):
        raise InputError(_nothing_to_quantize(selection, target, bool(overrides)))
    operations = ConfigBuilder(selection.choices, target).operations
    plan = Plan(model, {}, {})
    for node in model.ir.graph.all_nodes():
        name = name_of(node)
        if node in operations:
            plan.operations[name], plan.platforms[name] = operations[node], Platform.QUANTIZED
        else:
            plan.platforms[name], plan.reasons[name] = selection.left_out[node]
    _pin_zero_points_after_relu(plan)
    return plan


def float_fallback_of(plan: Plan) -> set[str]:
    """Return the `in_float` that gives this plan's float fallback again."""
    reasons = plan.reasons | {name: operation.inputs[0].reason for name, operation in plan.operations.items()}
    return {name for name, reason in reasons.items() if reason == SLOWER_IN_INTEGERS}


def _pin_zero_points_after_relu(plan: Plan) -> None:
    """A kernel absorbs a Relu only while the zero point is the type's minimum, so training must not move it."""
    for root, ports in plan.groups().items():
        quantized = [port.value for port in ports if port.config.state is not State.OVERLAPPED]
        if not root.policy.signed and all(map(_is_non_negative, quantized)):
            root.policy = dataclasses.replace(root.policy, symmetric=True)


def _is_non_negative(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and activation_bounds(producer)[0] >= 0


def _nothing_to_quantize(selection: Selection, target: Target, has_overrides: bool) -> str:
    reasons = Counter(reason for node, (_, reason) in selection.left_out.items() if weight_indices(node))
    if reasons:
        listed = "; ".join(f"{count} because {reason}" for reason, count in reasons.most_common())
        remedy = "Loosen the overrides, or try another target" if has_overrides else "Try another target or precision"
        return f"Nothing would be quantized. Layers left out: {listed}. {remedy}."
    if any(map(fused_weight_count, selection.left_out)):
        return f"Nothing would be quantized: the weights are all in fused com.microsoft ops. {UNFUSED_ADVICE}"
    kinds = sorted({op_type for rule in target.rules if "weight" in rule.ports for op_type in rule.ops})
    return (
        f"Nothing would be quantized: the model has no {', '.join(kinds)} with a constant float weight. "
        "Export it with its weights stored in the file."
    )
