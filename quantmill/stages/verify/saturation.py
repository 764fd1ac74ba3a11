"""x86 without VNNI adds two products of uint8 and int8 in 16 bits, which full-range weights overflow."""

from quantmill.graph.analysis.integer_kernels import reduction_axes
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.editor import operand
from quantmill.numerics import SAFE_PAIR_SUM
from quantmill.quantization import OperationQuantizationConfig, Plan
from quantmill.settings import Target
from quantmill.stages.verify.processor import processor_saturates
from quantmill.stages.verify.runtimes import is_served_here


def may_overflow(operation: OperationQuantizationConfig) -> bool:
    """Whether the layer's formats allow a pair of products beyond int16."""
    node = operation.node
    if 1 not in weight_indices(node) or not operation.reads_integers or operation.inputs[0].policy.bits != 8:
        return False
    policy, shape = operation.inputs[1].policy, operand(node, 1).shape
    largest_sum = policy.pairs.limit if policy.pairs else 2 * max(-policy.qmin, policy.qmax)
    has_pairs = shape is None or reduction_axes(node, shape.numpy()) is not None
    return has_pairs and policy.signed and largest_sum > SAFE_PAIR_SUM


def can_saturate(plan: Plan, target: Target) -> bool:
    """Whether this processor, serving the file, would run one of its layers on a kernel that can saturate."""
    return _saturates_here(target) and any(map(may_overflow, plan.operations.values()))


def early_warning(target: Target) -> str | None:
    """Return what to tell the user before calibration, about a plan that `may_overflow`."""
    if not _saturates_here(target):
        return None
    return (
        f"This processor has no VNNI, so the 8-bit kernels of target={target.name} can saturate on it, and this run's "
        f"figures will include that. For a file that is right on every x86 processor, use {remedy_for(target)}."
    )


def remedy_for(target: Target) -> str:
    if target.runtime != "onnxruntime":
        return "target.weights.limits=[-64,63]"
    return "target=onnxruntime" if target.name == "onnxruntime-vnni" else f"target.weights.pair_limit={SAFE_PAIR_SUM}"


def _saturates_here(target: Target) -> bool:
    is_on_this_cpu = target.integer_kernels and target.runtime != "tensorrt" and is_served_here(target)
    return is_on_this_cpu and processor_saturates()
