"""The file against the simulation, op by op. Each op is simulated on the file's own inputs, so no error piles up."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Samples, first
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.findings import Findings, VerificationError
from quantmill.graph.analysis.operands import stored_weight, weight_indices
from quantmill.graph.editor import is_op, operand
from quantmill.graph.nodes import name_of
from quantmill.numerics import NumberFormat
from quantmill.ort_session import runner_of
from quantmill.quantization import OperationQuantizationConfig, Plan, State, TensorQuantizationConfig
from quantmill.stages.hooks import repeatable
from quantmill.stages.verify.variants import session_exposing

_SAMPLES = 2
_MOST_STEPS = 2.0  # Fused kernels round once where the simulation rounds twice, and break ties their own way.
_MOST_ON_AVERAGE = 0.05  # A rounding that is missing moves values by a quarter of a step.
_FLOAT_ERROR = 2e-5  # Of a tensor's largest value: sums in another order.


@dataclass
class _Gap:
    """How far one tensor is from its simulation, in steps, beyond what float32 accounts for."""

    largest: float = 0.0
    total: float = 0.0
    count: int = 0

    def add(self, expected: torch.Tensor, actual: torch.Tensor, step: float, ties_abound: bool) -> None:
        if expected.shape != actual.shape or (expected.isfinite() & ~actual.isfinite()).any():
            self.largest = math.inf
            return
        finite = expected.isfinite()
        if not finite.any():
            return
        slack = _FLOAT_ERROR * float(expected[finite].abs().max()) / step
        steps = (expected - actual)[finite].abs_() / step
        self.largest = max(self.largest, float(steps.max()) - slack)
        # Where whole steps are common, what shows a fault is a value off the grid.
        self.total += float((steps - steps.round()).abs_().sum() if ties_abound else steps.sum()) - slack * len(steps)
        self.count += len(steps)

    @property
    def mean(self) -> float:
        return max(self.total - _MOST_STEPS, 0) / max(self.count, 1)  # In a small tensor, one tie is no trend.


@torch.no_grad()
def compare_steps(plan: Plan, exported: ir.Model, samples: Samples, device: torch.device | str = "cpu") -> Findings:
    """Raise `VerificationError` at the first tensor that departs."""
    operations = [item for item in plan.operations.values() if item.node.graph is plan.model.ir.graph]
    names = _shared_tensors(plan, operations, exported)
    run = runner_of(session_exposing(exported, names, exact=True))
    executor, gaps = TorchExecutor(plan, device), defaultdict[str, _Gap](_Gap)
    with repeatable(executor.device):
        for batch in first(samples, _SAMPLES).batches():
            values = {**batch.inputs, **run(batch.inputs)}
            seen = {name: ops.to_torch(values[name]) for name in (*batch.inputs, *names)}
            for operation in operations:
                _measure(executor, operation, seen, gaps)
    for name, gap in gaps.items():
        if gap.largest > _MOST_STEPS + _MOST_ON_AVERAGE or gap.mean > _MOST_ON_AVERAGE:
            raise VerificationError(
                f"The exported file departs from the simulation, first at the tensor '{name}': by up to "
                f"{gap.largest:.3g} steps and {gap.mean:.2g} on average, where kernels differ by up to {_MOST_STEPS:g} "
                f"and {_MOST_ON_AVERAGE:g}. Keep the op that makes it in float with an override."
            )
    largest = max((gap.largest for gap in gaps.values()), default=0.0)
    findings = Findings({"compared_tensors": len(gaps), "max_departure_steps": largest})
    if inner := len(plan.operations) - len(operations):
        findings.notes.append(f"{inner} quantized ops lie inside If, Loop or Scan, and were compared only end to end.")
    return findings


def _shared_tensors(plan: Plan, operations: list[OperationQuantizationConfig], exported: ir.Model) -> list[str]:
    """Return what the quantized ops read and write, but nothing inside a kernel: to look at that would split it."""
    values: list[ir.Value] = []
    for operation in operations:
        node = operation.node
        values += [_before_exact_ops(plan, value) for value in node.inputs if value is not None]
        values += [] if _is_fused(operation) else node.outputs
    made = {name_of(value) for node in exported.graph for value in node.outputs}
    hidden = {operation.node.outputs[0] for operation in operations if _is_fused(operation)}
    kept = (value for value in values if value.name in made and value not in hidden and not stored_weight(value))
    return list(dict.fromkeys(map(name_of, kept)))


def _before_exact_ops(plan: Plan, value: ir.Value) -> ir.Value:
    """A runtime may merge a Relu or a Clip into the Q after it, and that merger is to be checked too."""
    while (node := value.producer()) is not None and is_op(node, "Clip", "Relu") and node.name not in plan.operations:
        value = operand(node, 0)
    return value


def _is_fused(operation: OperationQuantizationConfig) -> bool:
    return operation.is_active and operation.outputs[0].state is State.OVERLAPPED


def _measure(
    executor: TorchExecutor, operation: OperationQuantizationConfig, seen: Mapping[str, Any], gaps: dict[str, _Gap]
) -> None:
    """Simulate one op, with any that is fused into it, from the file's values."""
    wanted = [name_of(value) for value in operation.node.outputs if value.name in seen]
    if not wanted:
        return
    last: dict[str, Any] = {}

    def interceptor(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        def remembering(rounded: Sequence[Any]) -> Sequence[Any]:
            last.update(inputs=rounded, compute=compute)
            return compute(rounded)

        return executor.compute_quantized(node, inputs, remembering)

    for name, expected in executor.run_through(interceptor, _nearest_before(operation.node, seen), wanted).items():
        index = [value.name for value in operation.node.outputs].index(name)
        config, actual = operation.outputs[index], seen[name].to(executor.device)
        if not actual.is_floating_point():
            continue
        if config.scale is None:
            step = _step_seen_through(operation, last["inputs"], last["compute"], expected, index)
        else:
            step = _step_of(config, expected)
        gaps[name].add(expected, actual, step, config.scale is not None and not _ends_a_layer(executor.plan, operation))


def _nearest_before(node: ir.Node, seen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the few of the file's values from which `node` can be computed."""
    given, visited, pending = {}, {node}, [node]
    while pending:
        reader = pending.pop()
        for value in filter(None, (*reader.inputs, *ops.outer_values(reader))):
            if value.name in seen:
                given[name_of(value)] = seen[name_of(value)]
            elif (producer := value.producer()) is not None and producer not in visited:
                visited.add(producer)
                pending.append(producer)
    return given


def _ends_a_layer(plan: Plan, operation: OperationQuantizationConfig) -> bool:
    """A layer's long sums hardly ever tie, whereas the mean of two codes does every other time."""
    before = (plan.operations.get(name_of(node)) for node in operation.node.predecessors())
    kernel = next((item for item in before if item is not None and _is_fused(item)), operation)
    return bool(weight_indices(kernel.node))


def _step_of(config: TensorQuantizationConfig, tensor: torch.Tensor) -> float:
    """Return the typical distance between neighbouring values."""
    policy, values = config.policy, tensor.nan_to_num(0, 0, 0)
    if not values.numel():
        return 1.0
    if policy.format is not NumberFormat.INTEGER:
        return max(float(values.square().mean().sqrt()) / 8, 1e-30)
    if config.scale is None:
        return max(float(values.max().clamp(min=0) - values.min().clamp(max=0)) / (policy.qmax - policy.qmin), 1e-30)
    return float(config.scale.max())


def _step_seen_through(
    operation: OperationQuantizationConfig, inputs: list[Any], compute: Compute, result: torch.Tensor, output: int
) -> float:
    """A float output has no step of its own. It gets the one whose rounding is as loud as that of the op's input."""
    index = next((index for index, config in enumerate(operation.inputs) if config.state is not State.FP32), 0)
    config, tensor = operation.inputs[index], inputs[index]
    noise = torch.rand_like(tensor).sub_(0.5).mul_(_step_of(config, tensor))
    moved = compute([*inputs[:index], tensor + noise, *inputs[index + 1 :]])[output]
    return max(float((moved - result).nan_to_num_(0, 0, 0).square_().mean().mul(12).sqrt()), 1e-30)
