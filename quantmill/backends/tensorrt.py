"""TensorRT's explicit quantization. An engine is built only where TensorRT and a GPU exist."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.backends.base import Backend
from quantmill.findings import VerificationError
from quantmill.graph.analysis.operands import permutation
from quantmill.graph.editor import attribute, constant_of, input_at, is_op, nodes_of, operand
from quantmill.ort_session import Runner
from quantmill.settings.target import BACKENDS

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INTEGER_OPS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_BYTE_TYPES = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
_BLOCK_SIZES = (64, 128)


@BACKENDS.register("tensorrt")
class TensorRT(Backend):
    unavailable = "TensorRT did not run, as it needs its package and a GPU: the file was checked against its rules"
    timed_on_cpu = False

    def check(self, model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
        """TensorRT's documented rules, beyond the formats that its target file states."""
        for node in nodes_of(model, *_INTEGER_OPS):
            yield node, f"is a {node.op_type}, which TensorRT does not parse"
        rules = {"QuantizeLinear": _quantizer_faults, "DequantizeLinear": _dequantizer_faults}
        for node in nodes_of(model, *rules, *_LAYERS):
            yield from ((node, fault) for fault in rules.get(node.op_type, _layer_faults)(node))

    def version(self) -> str | None:
        if importlib.util.find_spec("tensorrt") is None or not torch.cuda.is_available():
            return None
        import tensorrt

        return f"TensorRT {tensorrt.__version__} on {torch.cuda.get_device_name()}"

    def open(self, model: Path, threads: int) -> Runner:
        """An engine is built for each shape of the inputs, at the first call with it. torch holds the buffers."""
        engines: dict[object, tuple[Any, Any]] = {}

        def run(feed: Mapping[str, Any]) -> dict[str, Any]:
            shapes = {name: tuple(array.shape) for name, array in feed.items()}
            if (key := tuple(shapes.items())) not in engines:
                engine = _build(model, shapes)
                engines[key] = engine, engine.create_execution_context()
            return _execute(*engines[key], feed)

        return run


def _quantizer_faults(node: ir.Node) -> Iterator[str]:
    zero_point = input_at(node, 2)
    if zero_point is None or zero_point.dtype not in _BYTE_TYPES:
        yield "quantizes to a type other than int8 or float8"
    if not all(is_op(consumer, "DequantizeLinear") for consumer in node.outputs[0].consumers()):
        yield "is read by something other than a DequantizeLinear"


def _dequantizer_faults(node: ir.Node) -> Iterator[str]:
    quantized, block_size = operand(node, 0), attribute(node, "block_size", 0)
    if quantized.const_value is None:
        if not is_op(quantized.producer(), "QuantizeLinear"):
            yield "has no QuantizeLinear before it"
    elif quantized.dtype == ir.DataType.INT4:
        if block_size not in _BLOCK_SIZES or quantized.const_value.shape.rank() != 2:
            yield "has int4 weights that are not a matrix in blocks of 64 or 128"
    elif quantized.dtype not in _BYTE_TYPES:
        yield "stores a type other than int8, int4 or float8"


def _layer_faults(layer: ir.Node) -> Iterator[str]:
    source = operand(layer, 1).producer()
    transpose = source if is_op(source, "Transpose") else None
    source = source if transpose is None else operand(transpose, 0).producer()
    quantized = constant_of(operand(source, 0)) if source is not None and is_op(source, "DequantizeLinear") else None
    if source is None or quantized is None:
        return
    scale = constant_of(operand(source, 1))
    if scale is None or scale.size == 1:
        return
    outputs = quantized.ndim - 1 if is_op(layer, "MatMul") else ops.weight_axis(layer, 1) or 0
    outputs = outputs if transpose is None else permutation(transpose, quantized.ndim)[outputs]
    wanted = 1 - outputs if attribute(source, "block_size", 0) else outputs
    if attribute(source, "axis", 1) % quantized.ndim != wanted:
        yield f"has its weight's scales along axis {attribute(source, 'axis', 1)}, and not {wanted}"


def _build(model: Path, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        raise VerificationError(f"TensorRT cannot parse {model.name}: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name in (network.get_input(index).name for index in range(network.num_inputs)):
        profile.set_shape(name, shapes[name], shapes[name], shapes[name])
    config.add_optimization_profile(profile)
    built = builder.build_serialized_network(network, config)
    if built is None:
        raise VerificationError(f"TensorRT cannot build an engine from {model.name}. Its log above says why.")
    return tensorrt.Runtime(logger).deserialize_cuda_engine(built)


def _execute(engine: Any, context: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    import tensorrt

    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    types = {name: tensorrt.nptype(engine.get_tensor_dtype(name)) for name in names}
    inputs = {
        name: torch.from_numpy(np.array(feed[name], types[name], order="C")).cuda() for name in feed.keys() & types
    }
    for name, tensor in inputs.items():
        context.set_input_shape(name, tuple(tensor.shape))
    shapes = {name: tuple(context.get_tensor_shape(name)) for name in names if name not in inputs}
    outputs = {name: torch.from_numpy(np.empty(shape, types[name])).cuda() for name, shape in shapes.items()}
    for name, tensor in (inputs | outputs).items():
        context.set_tensor_address(name, tensor.data_ptr())
    if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
        raise VerificationError("TensorRT built an engine, but cannot run it. Its log above says why.")
    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
