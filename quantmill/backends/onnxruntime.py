"""ONNX Runtime's CPU kernels."""

import json
import math
import platform
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from quantmill.backends.base import Backend, Kernel
from quantmill.backends.kernel_costs import Processor
from quantmill.backends.onnxruntime_writer import OnnxRuntimeWriter
from quantmill.graph.io.protos import all_nodes
from quantmill.numerics import SAFE_PAIR_SUM
from quantmill.ort_session import open_session, runner_of, session_options
from quantmill.settings.target import BACKENDS

_INTEGER_PRODUCTS = {"DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QGemm"}
_INTEGER_LAYERS = {*_INTEGER_PRODUCTS, "DynamicQuantizeLSTM", "QLinearConv", "QLinearMatMul"}


@BACKENDS.register("onnxruntime")
class OnnxRuntime(Backend):
    writer = OnnxRuntimeWriter
    plans_for_cpu = has_dynamic_scales = runs_chat_models = True

    def profile(self, model: Path, feed: Mapping[str, Any], threads: int, rounds: int) -> list[Kernel]:
        """Take each kernel's fastest round, which other work on the machine disturbs least."""
        by_name, fastest = defaultdict(list), list[Kernel]()
        for kernel in _profile(model, feed, session_options(threads=threads), rounds):
            by_name[kernel.name].append(kernel)
        for calls in by_name.values():
            by_round = [[calls[at] for at in part] for part in np.array_split(range(len(calls)), rounds) if len(part)]
            fastest += min(by_round, key=lambda part: sum(call.seconds for call in part))
        return fastest

    def count_kernels(self, model: Path, feed: Mapping[str, Any]) -> tuple[list[Kernel], int] | None:
        if not self.target.integer_kernels:
            return None
        options = session_options()
        # Later passes only change layouts, and pad channels as they do.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        if self.target.activations.signed:
            options.add_session_config_entry("session.qdqisint8allowed", "1")  # As it is by default on Arm.
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            kernels = _profile(model, feed, options, 1)
            optimized = onnx.load(options.optimized_model_filepath, load_external_data=False)
        return kernels, sum(node.op_type in _INTEGER_LAYERS for node in all_nodes(optimized))

    def processors(self) -> list[Processor]:
        """Full-range weights are right only with VNNI."""
        if self.target.activations.signed:
            return super().processors()
        is_portable = self.target.weights.pair_limit or self.target.weights.limits
        return [Processor.named(name) for name in ("avx2", "vnni") if is_portable or name == "vnni"]

    def quantizes_block_inputs(self, on_this_processor: bool) -> bool:
        return self.target.integer_kernels

    def saturation_remedy(self) -> str:
        is_built_in = self.target.name == "onnxruntime-vnni"
        return "target=onnxruntime" if is_built_in else f"target.weights.pair_limit={SAFE_PAIR_SUM}"

    def is_served_here(self) -> bool:
        """Signed activations are for Arm."""
        return not self.target.activations.signed or platform.machine().lower() in ("aarch64", "arm64")


def _profile(model: Path, feed: Mapping[str, Any], options: ort.SessionOptions, rounds: int) -> list[Kernel]:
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
    """Of an integer kernel. Weights are listed only if the session does not prepack them."""
    if op_type == "QLinearConv":
        return math.prod(output) * math.prod(inputs[3][1:]) if len(inputs) > 3 else 0
    if op_type == "DynamicQuantizeLSTM":
        return math.prod(inputs[0][:-1]) * sum(map(math.prod, inputs[1:3]))
    if op_type == "QGemm":  # Its input may be transposed.
        return math.prod(inputs[0]) * output[-1]
    return math.prod(output) * inputs[0][-1]
