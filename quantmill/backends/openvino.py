"""OpenVINO's CPU plugin, which is an optional extra."""

import importlib
import importlib.metadata
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir

from quantmill.backends.base import Backend, Kernel
from quantmill.backends.qdq.writer import Writer
from quantmill.findings import VerificationError
from quantmill.graph.editor import is_op, operand
from quantmill.ort_session import Runner, processor_saturates
from quantmill.quantization import OperationQuantizationConfig
from quantmill.settings.target import BACKENDS

_PRODUCTS = ("FullyConnected", "MatMul")
_INTEGER_TYPES = ("i8", "u8")


class _Writer(Writer):
    def write_parameter(self, node: ir.Node, index: int, operation: OperationQuantizationConfig) -> None:
        # If a tied embedding had a second DQ, OpenVINO would expand it and run the output layer in float.
        if is_op(node, "Gather") and len(operand(operation.node, index).uses()) > 1:
            self.parameters.write_lookup(node, self.parameter(operation, index))
        elif _is_also_read_untransposed(operand(operation.node, index)):
            # OpenVINO would move a Transpose after the DQ into the scales that both layers share.
            node.replace_input_with(index, self.parameters.dequantized(node, self.parameter(operation, index)))
        else:
            super().write_parameter(node, index, operation)


def _is_also_read_untransposed(weight: ir.Value) -> bool:
    transpose = weight.producer()
    return transpose is not None and not all(
        is_op(node, "Gather", "Transpose") for node in operand(transpose, 0).consumers()
    )


@BACKENDS.register("openvino")
class OpenVINO(Backend):
    writer = _Writer
    unavailable = "OpenVINO did not run, as it is not installed (pip install openvino)"
    plans_for_cpu = True

    def version(self) -> str | None:
        try:
            return f"OpenVINO {importlib.metadata.version('openvino')}"
        except importlib.metadata.PackageNotFoundError:
            return None

    def open(self, model: Path, threads: int) -> Runner:
        compiled = _compile(model, threads)
        request = compiled.create_infer_request()
        inputs = {name for port in compiled.inputs for name in port.get_names()}

        def run(feed: Mapping[str, Any]) -> dict[str, Any]:
            results = request.infer({name: array for name, array in feed.items() if name in inputs})
            return {name: results[port] for port in compiled.outputs for name in port.get_names()}

        return run

    def profile(self, model: Path, feed: Mapping[str, Any], threads: int, rounds: int) -> list[Kernel]:
        compiled = _compile(model, threads, feed)
        request = compiled.create_infer_request()
        for _ in range(rounds):
            request.infer({name: feed[name] for port in compiled.inputs for name in port.get_names() & feed.keys()})
        seconds = {item.node_name: item.real_time.total_seconds() for item in request.profiling_info}
        return [_kernel(node, seconds.get(node.friendly_name, 0.0)) for node in compiled.get_runtime_model().get_ops()]

    @staticmethod
    def expects_integer_kernel(operation: OperationQuantizationConfig) -> bool:
        """Block-wise weights are expanded inside a float kernel."""
        return operation.reads_integers and operation.node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")

    def quantizes_block_inputs(self, on_this_processor: bool) -> bool:
        return on_this_processor and not processor_saturates()  # Only with VNNI.

    def saturation_remedy(self) -> str:
        return "target.weights.limits=[-64,63]"


def _compile(model: Path, threads: int, feed: Mapping[str, Any] | None = None) -> Any:
    """With `feed`, compile for its shapes and with profiling."""
    with mock.patch.dict(os.environ, CI="true"):  # Importing it sends a usage report, unless this is set.
        core = importlib.import_module("openvino").Core()
    # Left to itself, it computes the float parts in 16 bits on some processors.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERF_COUNT": feed is not None}
    try:
        network = core.read_model(model)
        if feed is not None:
            names = [name for port in network.inputs for name in port.get_names() & feed.keys()]
            network.reshape({name: list(feed[name].shape) for name in names})
        return core.compile_model(network, "CPU", options)
    except RuntimeError as error:
        cause = " ".join(line.strip() for line in str(error).splitlines() if line and "Exception from" not in line)
        raise VerificationError(
            f"OpenVINO cannot load {model}: {cause[:400].rstrip('.')}. Use another target for this model."
        ) from error


def _kernel(node: Any, seconds: float) -> Kernel:
    details = {key: value.astype(str) for key, value in node.get_rt_info().items()}
    op_type, work = details["layerType"], 0
    if op_type in (*_PRODUCTS, "Convolution", "Deconvolution"):
        ports = node.input(0), node.input(1), node.output(0)
        if all(port.get_partial_shape().is_static for port in ports):
            source, weight, result = (list(port.get_shape()) for port in ports)
            per_channel = source if op_type == "Deconvolution" else result
            if op_type in _PRODUCTS:
                work = math.prod(source) * math.prod(result[-1:])
            else:
                work = math.prod(per_channel) * math.prod(weight) // per_channel[1]
    is_integer = work > 0 and node.input(0).get_element_type().get_type_name() in _INTEGER_TYPES
    return Kernel(details["originalLayersNames"], op_type, is_integer, work, seconds)
