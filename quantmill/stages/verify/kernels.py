"""What ONNX Runtime makes of a file: the kernels that it really runs."""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime as ort

from quantmill.findings import Findings, some_of
from quantmill.graph.analysis.operands import weight_indices
from quantmill.graph.io.protos import all_nodes
from quantmill.ort_session import open_session, runner_of, session_options
from quantmill.quantization import OperationQuantizationConfig, Plan
from quantmill.settings import Target
from quantmill.stages.verify.integer_share import integer_share

_INTEGER_PRODUCTS = {"DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QGemm"}
_INTEGER_LAYERS = {*_INTEGER_PRODUCTS, "QLinearConv", "QLinearMatMul"}


class Kernel(NamedTuple):
    """One call of one kernel."""

    name: str
    op_type: str
    is_integer: bool
    multiply_adds: int  # May be 0 for a float kernel.
    seconds: float = 0.0


def optimized_op_types(model: Path) -> list[str]:
    options = session_options()
    with _recording_op_types(options) as op_types:
        open_session(model, options)
    return op_types


@contextmanager
def _recording_op_types(options: ort.SessionOptions) -> Iterator[list[str]]:
    """Yield a list, which ends up with the ops of the session that was opened with `options`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
        op_types: list[str] = []
        yield op_types
        optimized = onnx.load(options.optimized_model_filepath, load_external_data=False)
        op_types += [node.op_type for node in all_nodes(optimized)]


def profile(model: Path, feed: Mapping[str, Any], options: ort.SessionOptions, rounds: int = 1) -> list[Kernel]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = open_session(model, options)
        for _ in range(rounds):
            runner_of(session)(feed)
        # The runtime does not escape the names of nodes, so only the lines that parse are read.
        lines = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace").splitlines()
    return [kernel for line in lines if "_kernel_time" in line and (kernel := _kernel(line))]


def _kernel(line: str) -> Kernel | None:
    try:
        event = json.loads(line.rstrip(","))
    except ValueError:
        return None
    details, op_type = event["args"], event["args"]["op_name"]
    inputs, outputs = (
        [shape for item in details.get(f"{side}_type_shape", ()) for shape in item.values()]
        for side in ("input", "output")
    )
    is_integer = op_type in _INTEGER_LAYERS
    work = _multiply_adds(op_type, inputs, outputs[0]) if is_integer and inputs and outputs else 0
    name = event["name"].removesuffix("_kernel_time")
    return Kernel(name, op_type, is_integer, work, event["dur"] / 1e6)


def _multiply_adds(op_type: str, inputs: Sequence[Sequence[int]], output: Sequence[int]) -> int:
    """Of an integer kernel. A Conv's weight is listed only if the session does not prepack it."""
    if op_type == "QLinearConv":
        return math.prod(output) * math.prod(inputs[3][1:]) if len(inputs) > 3 else 0
    if op_type == "QGemm":  # Its input may be transposed.
        return math.prod(inputs[0]) * output[-1]
    return math.prod(output) * inputs[0][-1]


def wants_integer_kernel(operation: OperationQuantizationConfig) -> bool:
    in_blocks = any(config.policy.block_size for config in operation.inputs)
    return bool(weight_indices(operation.node)) and (operation.reads_integers or in_blocks)


def check_kernels(plan: Plan, target: Target, exported: Path, feed: Mapping[str, Any]) -> Findings:
    options = session_options()
    # Later passes only change layouts, and pad channels as they do.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    if target.activations.signed:
        options.add_session_config_entry("session.qdqisint8allowed", "1")  # As it is by default on Arm.
    with _recording_op_types(options) as op_types:
        kernels = profile(exported, feed, options)
    planned = [name for name, operation in plan.operations.items() if wants_integer_kernel(operation)]
    fused = sum(op_type in _INTEGER_LAYERS for op_type in op_types)
    return kernel_findings("ONNX Runtime", plan, feed, kernels, fused, planned)


def kernel_findings(
    runtime: str, plan: Plan, feed: Mapping[str, Any], kernels: Sequence[Kernel], fused: int, planned: Sequence[str]
) -> Findings:
    """`fused` counts the integer kernels in the runtime's graph, and `planned` names the layers that should be."""
    work = sum(kernel.multiply_adds for kernel in kernels if kernel.is_integer)
    share, is_estimate = integer_share(plan, feed, work, set(planned))
    findings = Findings({"integer_layers": fused, "integer_share": share})
    estimate = " That includes an estimate for branches which the profiled sample did not take." * is_estimate
    findings.notes.append(f"{runtime} ran {share:.1f}% of the multiply-adds on integer kernels.{estimate}")
    if fused < len(planned):
        in_float = {part for kernel in kernels if not kernel.is_integer for part in _name_parts(kernel)}
        named = [name for name in planned if name in in_float]
        findings.warnings.append(
            f"{runtime} runs {len(planned) - fused} of the {len(planned)} quantized layers in float, which costs speed"
            f"{f': {some_of(named)}' if named else ''}."
        )
    return findings


def _name_parts(kernel: Kernel) -> Iterable[str]:
    """Runtimes name a fused kernel after the nodes in it."""
    name = kernel.name.removeprefix("fused ").partition("/MatMulAddFusion")[0]
    return name, *name.split(",")
