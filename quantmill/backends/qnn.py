"""Qualcomm's NPU, through the HTP backend of ONNX Runtime's QNN provider. On x86 that backend emulates the chip."""

import functools
import importlib
import importlib.metadata
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch

from quantmill.backends.base import Backend
from quantmill.backends.qdq.axes import wrong_axes
from quantmill.backends.qdq.containers import container
from quantmill.backends.qdq.writer import Writer
from quantmill.backends.qnn_encodings import CONVERTER_FILES, write_converter_files
from quantmill.errors import first_line
from quantmill.findings import Findings, VerificationError, some_of
from quantmill.graph import save_onnx
from quantmill.graph.analysis.operands import activation_indices, weight_indices
from quantmill.graph.editor import is_op, operand
from quantmill.graph.io.fixed_shapes import fed_inputs, fix_shapes
from quantmill.graph.io.reader import read_model
from quantmill.ort_session import Runner, runner_of, session_options
from quantmill.quantization import OperationQuantizationConfig, Plan, Platform
from quantmill.settings.target import BACKENDS, Target

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_PROVIDER = "QNNExecutionProvider"
_SOC_WITH_FLOAT16 = "43"  # SM8550. The default SoC has no float kernels.
_KEPT_SESSIONS = 2  # Each holds a copy of the weights, and compiling takes less time than emulating a batch.
_MAX_NAMED = 20


class _Writer(Writer):
    def __init__(self, model: ir.Model, plan: Plan, target: Target) -> None:
        super().__init__(model, plan, target)
        self.parameters.shares_values = False  # QNN gives a tensor one scale, whatever its other DQs say.

    def write_operation(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        super().write_operation(node, operation)
        if is_op(node, "Gather") and weight_indices(operation.node) and operation.outputs[0].rounds:
            self._keep_encoding(node, operation)
        elif is_op(node, "Sigmoid") and _gates_a_16_bit_conv(operation):
            self._read_a_copy(node, operation)

    def _read_a_copy(self, sigmoid: ir.Node, operation: OperationQuantizationConfig) -> None:
        """At some sizes, such as 11 x 9, the backend fuses a 16-bit Conv and its SiLU into a wrong result."""
        editor, policy, value = self.editor, operation.inputs[0].policy, operand(sigmoid, 0)
        if (source := value.producer()) is None or not is_op(source, "DequantizeLinear"):
            return
        one = [
            editor.stored("one", torch.tensor(policy.qmax), container(policy), shared=False),
            editor.stored("one_scale", torch.tensor(1 / policy.qmax)),
            editor.stored("zero", torch.tensor(0), container(policy)),
        ]
        value = editor.before(sigmoid, "Mul", [value, editor.before(sigmoid, "DequantizeLinear", one)])
        for op_type in ("QuantizeLinear", "DequantizeLinear"):
            value = editor.before(sigmoid, op_type, [value, operand(source, 1), operand(source, 2)])
        sigmoid.replace_input_with(0, value)

    def _keep_encoding(self, lookup: ir.Node, operation: OperationQuantizationConfig) -> None:
        """An integer Gather must write the table's own encoding. The Q after it becomes a Convert."""
        config, value = operation.inputs[0], lookup.outputs[0]
        if config.rounds and config.policy.axis is None:
            scale, zero_point = config.encoding()
            encoding = [
                self.editor.stored(f"{lookup.name}_scale", scale),
                self.editor.stored(f"{lookup.name}_zero_point", zero_point, container(config.policy)),
            ]
            for op_type in ("QuantizeLinear", "DequantizeLinear"):
                value = self.editor.append(value, op_type, encoding)


@BACKENDS.register("qnn")
class QNN(Backend):
    files = CONVERTER_FILES
    writer = _Writer
    unavailable = "QNN did not run, as it is not installed (pip install onnxruntime-qnn)"
    is_emulated = True

    def check(self, model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
        return wrong_axes(model)

    def version(self) -> str | None:
        try:
            return f"QNN's HTP backend (onnxruntime-qnn {importlib.metadata.version('onnxruntime-qnn')})"
        except importlib.metadata.PackageNotFoundError:
            return None

    def fitted_plan(self, plan: Plan) -> Plan:
        """Move each weight scale of a 16-bit layer, by under 0.05%, to where the kernel's multiplier is exact.

        The kernel keeps 11 bits of it, and applies it to the output's zero point too. That would shift each channel.
        """
        plan = plan.copy()
        groups = plan.groups()
        for operation in plan.operations.values():
            if weight_indices(operation.node) != [1] or not operation.reads_integers:
                continue
            source, weight, result = operation.inputs[0], operation.inputs[1].dominated_by, operation.outputs[0]
            if source.scale is None or weight.scale is None or result.scale is None or result.policy.bits <= 8:
                continue
            if sum(port.node.op_type != "Transpose" for port in groups[weight]) == 1:
                ratio = source.scale.double() / result.scale
                mantissa, exponent = torch.frexp(weight.scale * ratio)
                weight.activate((torch.ldexp(mantissa.half().double(), exponent) / ratio).float(), weight.offset)
        return plan

    def write_files(self, plan: Plan, folder: Path, opset: int | None) -> None:
        write_converter_files(plan, folder, opset)

    def open(self, model: Path, threads: int) -> Runner:
        """The graph is compiled for each shape of the inputs."""
        compiled = functools.lru_cache(_KEPT_SESSIONS)(lambda shapes: runner_of(_compile(model, shapes)[0]))
        return lambda feed: compiled(_shapes_of(feed))(feed)

    def placement(self, plan: Plan, model: Path, feed: Mapping[str, Any]) -> Findings:
        if self.version() is None:
            return Findings()
        session, failure = _compile(model, _shapes_of(feed))
        refused = _refused_ops(plan, session)
        findings = Findings({"refused_ops": len(refused)})
        if failure is None and not refused:
            findings.notes.append("The whole graph ran on the HTP backend, with no fallback to the CPU.")
        else:
            named = some_of([f"'{name}' ({why})" for name, why in refused.items()], _MAX_NAMED)
            cause = f"they refuse {named}" if refused else failure
            findings.warnings.append(
                f"The graph does not run whole on the HTP backend's integer kernels: {cause}. It was scored with "
                "float16 kernels and the CPU at hand. Serve it so, or change those ops."
            )
        if free := [value for value in fed_inputs(plan.model.ir) if value.shape is None or value.shape.is_dynamic()]:
            sizes = ", ".join(f"{value.name}: {list(feed[str(value.name)].shape)}" for value in free)
            findings.notes.append(f'QNN needs fixed shapes. To fix them in the file, add "model.shapes={{{sizes}}}".')
        return findings


def _gates_a_16_bit_conv(sigmoid: OperationQuantizationConfig) -> bool:
    source = operand(sigmoid.node, 0)
    is_silu = any(is_op(node, "Mul") and source in node.inputs for node in sigmoid.node.successors())
    return is_silu and is_op(source.producer(), "Conv") and sigmoid.reads_integers and sigmoid.inputs[0].policy.bits > 8


def _shapes_of(feed: Mapping[str, Any]) -> Shapes:
    return tuple((name, array.shape) for name, array in feed.items() if hasattr(array, "shape"))


def _compile(path: Path, shapes: Shapes) -> tuple[ort.InferenceSession, str | None]:
    """Return a session, and why the default SoC cannot run the whole graph, if it cannot."""
    fix_shapes(model := read_model(path), dict(shapes))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_onnx(model, fixed := Path(folder, path.name))
        try:
            return _session(fixed, is_whole=True), None
        except Exception as error:  # The runtime's exceptions share no narrower base.
            failure = first_line(error)
        try:
            return _session(fixed, is_whole=False), failure
        except Exception as error:
            raise VerificationError(
                f"QNN's HTP backend cannot compile the file, even with a fallback to the CPU: {first_line(error)}. "
                "Try another precision, or export it unchecked with verify=none."
            ) from error


def _session(model: Path, is_whole: bool) -> ort.InferenceSession:
    options = session_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(is_whole)))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    backend = {"backend_path": _registered().get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    devices = [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]
    options.add_provider_for_devices(devices, backend | ({} if is_whole else {"soc_model": _SOC_WITH_FLOAT16}))
    ort.set_default_logger_severity(options.log_severity_level)
    return ort.InferenceSession(str(model), options, enable_fallback=False)


@functools.cache
def _registered() -> Any:
    package = importlib.import_module("onnxruntime_qnn")
    ort.disable_telemetry_events()
    if all(device.ep_name != _PROVIDER for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(_PROVIDER, package.get_library_path())
    return package


def _refused_ops(plan: Plan, session: ort.InferenceSession) -> dict[str, str]:
    """The provider takes a float op without a word, and the compiler only at times fails on it."""
    parts = session.get_provider_graph_assignment_info()
    placed = [
        (part.ep_name, node) for part in parts for node in part.get_nodes() if "uantizeLinear" not in node.op_type
    ]
    in_float = {node.name for node in plan.model.ir.graph.all_nodes() if _computes_in_float(plan, node)}
    return {
        node.name: f"{node.op_type}, {'in float' if provider == _PROVIDER else 'on the CPU'}"
        for provider, node in placed
        if provider != _PROVIDER or node.name.partition("/MatMulAddFusion")[0] in in_float
    }


def _computes_in_float(plan: Plan, node: ir.Node) -> bool:
    if (operation := plan.operations.get(str(node.name))) is not None:
        return bool(activation_indices(node)) and not (operation.reads_integers or is_op(node, "Add", "Clip", "Pad"))
    floats = [value for value in node.inputs if value is not None and value.dtype == ir.DataType.FLOAT]
    if not floats or is_op(node, "Shape", "Size"):
        return False
    reads_integers = all(plan.variable(value).source_op_platform is Platform.QUANTIZED for value in floats)
    return not reads_integers or any(value.dtype == ir.DataType.FLOAT for value in node.outputs)  # Not so an ArgMax.
