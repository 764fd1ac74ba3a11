"""x86 without VNNI adds two products of uint8 and int8 in 16 bits, which full-range weights overflow."""

from quantmill.backends import backend_of
from quantmill.graph.analysis.integer_kernels import reduction_axes
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.editor import operand
from quantmill.numerics import SAFE_PAIR_SUM
from quantmill.ort_session import processor_saturates
from quantmill.quantization import OperationQuantizationConfig, Plan
from quantmill.settings import Target


def may_overflow(operation: OperationQuantizationConfig) -> bool:
    """Whether the layer's formats allow a pair of products beyond int16."""
    node = operation.node
    if 1 not in weight_indices(node) or not operation.reads_integers or operation.inputs[0].policy.bits != 8:
        return False
    policy, shape = operation.inputs[1].policy, operand(node, 1).shape
    largest_sum = policy.pairs.limit if policy.pairs else 2 * max(-policy.qmin, policy.qmax)
    has_pairs = shape is None or reduction_axes(node, shape.numpy()) is not None
    return has_pairs and policy.signed and largest_sum > SAFE_PAIR_SUM


def saturation_remedy(target: Target) -> str | None:
    """Return the setting that helps, if this processor serves the target's file on kernels that can saturate."""
    backend = backend_of(target)
    remedy = backend.saturation_remedy() if target.integer_kernels and backend.is_served_here() else None
    return remedy if remedy and processor_saturates() else None


def can_saturate(plan: Plan, target: Target) -> bool:
    return saturation_remedy(target) is not None and any(map(may_overflow, plan.operations.values()))


def early_warning(target: Target) -> str | None:
    """Return what to tell the user before calibration, about a plan that `may_overflow`."""
    return (remedy := saturation_remedy(target)) and (
        f"This processor has no VNNI, so the 8-bit kernels of target={target.name} can saturate on it, and this run's "
        f"metrics will include that. For a file that is right on every x86 processor, use {remedy}."
    )
