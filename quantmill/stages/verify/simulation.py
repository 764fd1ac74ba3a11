"""The exported file against the simulation: op by op, on the file's own values, and end to end."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.findings import Findings, VerificationError
from quantmill.graph.analysis.compared_tensors import between_selections
from quantmill.graph.analysis.operands import stored_weight, weight_indices
from quantmill.graph.editor import is_op, operand
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.downcast import emulate_float16
from quantmill.memory import trim_heap
from quantmill.numerics import NumberFormat
from quantmill.ort_session import runner_of
from quantmill.quantization import OperationQuantizationConfig, Plan, State, TensorQuantizationConfig
from quantmill.settings import Target
from quantmill.stages.rng import repeatable
from quantmill.stages.sqnr import SqnrMeter
from quantmill.stages.verify.runners import session_exposing
from quantmill.stages.verify.saturation import can_saturate, saturation_remedy

_SAMPLES = 2
_MAX_STEPS = 2.0  # Fused kernels round once where the simulation rounds twice, and break ties their own way.
_MAX_MEAN_STEPS = 0.05  # A missing Q moves values by a quarter of a step.
_STATE_STEPS = 60  # So the mean may be about ten times the expected error.
_FLOAT_ERROR = 2e-5  # Of a tensor's largest value: sums in another order.
_FLOAT16_ERROR = 1e-3  # The file's scales and constants are then rounded.
_MAX_SIMULATED = 16
_MIN_SIMULATED_VALUES = 4096  # With fewer, two SQNRs differ by chance.
# Kernels differ from the simulation by a step here and there, which moves the error about but does not double it.
_MAX_MISMATCH_DB = 3.0
_NOTICEABLE_SATURATION_DB = 1.0
_FLOAT_NOISE_DB = 60.0


@dataclass
class _Mismatch:
    """How far one tensor is from its simulation, in steps, beyond what float32 accounts for."""

    float_error: float = _FLOAT_ERROR
    largest: float = 0.0
    total: float = 0.0
    count: int = 0

    def add(self, expected: torch.Tensor, actual: torch.Tensor, step: float, ties_abound: bool) -> None:
        if expected.shape == actual.shape and not _is_finite(expected):
            expected, actual = expected[finite := expected.isfinite()], actual[finite]
        if expected.shape != actual.shape or not _is_finite(actual):
            self.largest = math.inf
            return
        if not expected.numel():
            return
        slack = self.float_error * max(-float(expected.amin()), float(expected.amax())) / step
        steps = (expected - actual).abs_().div_(step)
        self.largest = max(self.largest, float(steps.max()) - slack)
        # Where whole steps are common, what shows a fault is a value off the grid.
        self.total += float((steps.sub_(steps.round()).abs_() if ties_abound else steps).sum()) - slack * steps.numel()
        self.count += steps.numel()

    @property
    def mean(self) -> float:
        return max(self.total - _MAX_STEPS, 0) / max(self.count, 1)  # In a small tensor, one tie is no trend.


def _is_finite(tensor: torch.Tensor) -> bool:
    """By its extremes, which takes no mask of its size."""
    return not tensor.numel() or -math.inf < float(tensor.amin()) <= float(tensor.amax()) < math.inf


@torch.no_grad()
def compare_steps(plan: Plan, exported: ir.Model, samples: Samples, device: torch.device | str = "cpu") -> Findings:
    """Raise `VerificationError` at the first tensor that does not match."""
    operations = [item for item in plan.operations.values() if item.node.graph is plan.model.ir.graph]
    names = _shared_tensors(plan, operations, exported)
    if not names:
        return Findings({"compared_tensors": 0, "max_departure_steps": 0.0})
    float_error = _FLOAT16_ERROR if emulate_float16(exported, rounds=False) else _FLOAT_ERROR
    results = _file_values(exported, names, first(samples, _SAMPLES))
    trim_heap()
    executor, mismatches = TorchExecutor(plan, device), defaultdict[str, _Mismatch](partial(_Mismatch, float_error))
    with repeatable(executor.device):
        for seen in results:
            for operation in operations:
                _measure(executor, operation, seen, mismatches)
    for name, mismatch in mismatches.items():
        if mismatch.largest > _MAX_STEPS + _MAX_MEAN_STEPS or mismatch.mean > _MAX_MEAN_STEPS:
            raise VerificationError(
                f"The exported file does not match the simulation, first at the tensor '{name}': by up to "
                f"{mismatch.largest:.3g} steps and {mismatch.mean:.2g} on average, where kernels differ by up to "
                f"{_MAX_STEPS:g} and {_MAX_MEAN_STEPS:g}. Keep the op that makes it in float with an override."
            )
    largest = max((mismatch.largest for mismatch in mismatches.values()), default=0.0)
    findings = Findings({"compared_tensors": len(mismatches), "max_departure_steps": largest})
    if inner := len(plan.operations) - len(operations):
        findings.notes.append(f"{inner} quantized ops lie inside If, Loop or Scan, and were compared only end to end.")
    return findings


def _file_values(exported: ir.Model, names: list[str], samples: Samples) -> list[dict[str, Any]]:
    """Return each batch's inputs and named tensors. The session is closed before the simulation takes its memory."""
    run = runner_of(session_exposing(exported, names, exact=True, runs_once=True))
    results = ((batch, batch.inputs | run(batch.inputs)) for batch in samples.batches())
    return [{name: ops.to_torch(values[name]) for name in (*batch.inputs, *names)} for batch, values in results]


def _shared_tensors(plan: Plan, operations: list[OperationQuantizationConfig], exported: ir.Model) -> list[str]:
    """Return what the quantized ops read and write, but nothing inside a kernel: to look at that would split it."""
    values: list[ir.Value] = []
    for operation in operations:
        node = operation.node
        values += [_before_exact_ops(plan, value) for value in node.inputs if value is not None]
        values += [] if _is_fused(operation) else node.outputs
    made = {name_of(value) for node in exported.graph for value in node.outputs}
    inside_kernels = {operation.node.outputs[0] for operation in operations if _is_fused(operation)}
    kept = (
        value for value in values if value.name in made and value not in inside_kernels and not stored_weight(value)
    )
    return list(dict.fromkeys(map(name_of, kept)))


def _before_exact_ops(plan: Plan, value: ir.Value) -> ir.Value:
    """A runtime may merge a Relu or a Clip into the Q after it, and that merger is to be checked too."""
    while (node := value.producer()) is not None and is_op(node, "Clip", "Relu") and node.name not in plan.operations:
        value = operand(node, 0)
    return value


def _is_fused(operation: OperationQuantizationConfig) -> bool:
    return operation.is_active and operation.outputs[0].state is State.OVERLAPPED


def _measure(
    executor: TorchExecutor,
    operation: OperationQuantizationConfig,
    seen: Mapping[str, Any],
    mismatches: dict[str, _Mismatch],
) -> None:
    """Simulate one op, with any that is fused into it, from the file's values."""
    wanted = [name_of(value) for value in operation.node.outputs if value.name in seen]
    if not wanted:
        return
    last: dict[str, Any] = {}

    def interceptor(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        def remembering(quantized: Sequence[Any]) -> Sequence[Any]:
            last.update(inputs=quantized, compute=compute)
            return compute(quantized)

        return executor.compute_quantized(node, inputs, remembering)

    for name, expected in executor.run_through(interceptor, _nearest_before(operation.node, seen), wanted).items():
        index = [value.name for value in operation.node.outputs].index(name)
        config, actual = operation.outputs[index], seen[name].to(executor.device)
        if not actual.is_floating_point():
            continue
        if is_op(operation.node, "LSTM") and operation.reads_integers:
            # Its kernel also rounds the state at each step, which moves the result about as rounding R does.
            steps = (
                _step_seen_through(operation, port, last["inputs"], last["compute"], expected, index) for port in (0, 2)
            )
            step = next(steps) + _STATE_STEPS * next(steps)
        elif config.scale is None:
            port = next((port for port, item in enumerate(operation.inputs) if item.state is not State.FP32), 0)
            step = _step_seen_through(operation, port, last["inputs"], last["compute"], expected, index)
        else:
            step = _step_of(config, expected)
        mismatches[name].add(
            expected, actual, step, config.scale is not None and not _ends_a_layer(executor.plan, operation)
        )
    last.clear()  # It is in a cycle with the interceptor, and holds the op's quantized weights.


def _nearest_before(node: ir.Node, seen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the few of the file's values from which `node` can be computed."""
    given, visited, pending = {}, {node}, [node]
    while pending:
        consumer = pending.pop()
        for value in filter(None, (*consumer.inputs, *ops.outer_values(consumer))):
            if value.name in seen:
                given[name_of(value)] = seen[name_of(value)]
            elif (producer := value.producer()) is not None and producer not in visited:
                visited.add(producer)
                pending.append(producer)
    return given


def _ends_a_layer(plan: Plan, operation: OperationQuantizationConfig) -> bool:
    """A layer's long sums hardly ever tie, whereas the mean of two quantized values does every other time."""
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
    operation: OperationQuantizationConfig,
    index: int,
    inputs: list[Any],
    compute: Compute,
    result: torch.Tensor,
    output: int,
) -> float:
    """A float output has no step of its own. It gets the one whose noise equals that of the op's input."""
    config, tensor = operation.inputs[index], inputs[index]
    noise = torch.rand_like(tensor).sub_(0.5).mul_(_step_of(config, tensor))
    moved = compute([*inputs[:index], noise.add_(tensor), *inputs[index + 1 :]])[output]
    return max(float((moved - result).nan_to_num_(0, 0, 0).square_().mean().mul(12).sqrt()), 1e-30)


def samples_to_simulate(samples: Samples, affordable: int, values_a_sample: float) -> Samples:
    needed = math.ceil(_MIN_SIMULATED_VALUES / max(values_a_sample, 1))
    return first(samples, min(max(affordable, needed), _MAX_SIMULATED))


class SimulationCheck:
    def __init__(self, plan: Plan, names: list[str], device: torch.device | str) -> None:
        self._executor = TorchExecutor(plan, device)
        lenient = between_selections(plan.model.ir)
        self._simulated, self._file, self._match = (SqnrMeter(names, lenient) for _ in range(3))

    @torch.no_grad()
    def add(
        self, feed: Mapping[str, Any], reference: Mapping[str, Any], result: Mapping[str, Any], batch: Batch
    ) -> None:
        simulated = self._executor.run(feed, self._match.names)
        self._simulated.add(reference, simulated, batch)
        self._file.add(reference, result, batch)
        self._match.add(simulated, result, batch)

    def findings(self, target: Target) -> Findings:
        findings = Findings({"simulation_sqnr_db": self._match.sqnr_db})
        simulated_db, file_db = self._simulated.sqnr_db, self._file.sqnr_db
        comparison = f"{file_db:.1f} dB at {self._file.worst} where the simulation gives {simulated_db:.1f} dB"
        if file_db < min(simulated_db - _MAX_MISMATCH_DB, _FLOAT_NOISE_DB):
            findings.details["departure"] = {"file_db": file_db, "simulated_db": simulated_db}
        if file_db < simulated_db - _NOTICEABLE_SATURATION_DB and can_saturate(self._executor.plan, target):
            findings.details["saturation_remedy"] = saturation_remedy(target)
            findings.warnings.append(
                f"This processor has no VNNI, and its 8-bit kernels saturate: the file gives {comparison}. "
                f"To serve on such processors, use {saturation_remedy(target)}."
            )
        elif "departure" in findings.details:
            findings.warnings.append(f"End to end, the file gives {comparison}.")
        return findings
