"""TensorRT's explicit quantization. An engine is built only where TensorRT and a GPU exist."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from quantmill.backends.base import Backend
from quantmill.backends.qdq.axes import wrong_axes
from quantmill.backends.qdq.writer import Writer
from quantmill.backends.tensorrt_engine import Engine
from quantmill.errors import InputError
from quantmill.graph.editor import attribute, input_at, is_op, nodes_of, operand
from quantmill.ort_session import Runner
from quantmill.settings.target import BACKENDS, Rule

_INTEGER_OPS = ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_BYTE_TYPES = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
_BLOCK_SIZES = (64, 128)


class _Writer(Writer):
    quantizes_in_float16 = True  # A strongly typed engine takes a layer's float type from its scales.


@BACKENDS.register("tensorrt")
class TensorRT(Backend):
    writer = _Writer
    unavailable = "TensorRT did not run, as it needs its package and a GPU: the file was checked against its rules"
    timed_on_cpu = False
    uses_cuda = True

    def fitted_rule(self, node: ir.Node, rule: Rule) -> Rule | str:
        if rule.blocks and (size := self.target.weights.block_size) not in _BLOCK_SIZES:
            raise InputError(f"target.weights.block_size is {size}, which TensorRT has no kernel for. Give 64 or 128.")
        return rule

    def check(self, model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
        """TensorRT's documented rules, beyond the formats that its target file states."""
        for node in nodes_of(model, *_INTEGER_OPS):
            yield node, f"is a {node.op_type}, which TensorRT does not parse"
        rules = {"QuantizeLinear": _quantizer_faults, "DequantizeLinear": _dequantizer_faults}
        for node in nodes_of(model, *rules):
            yield from ((node, fault) for fault in rules[node.op_type](node))
        yield from wrong_axes(model)

    def version(self) -> str | None:
        if importlib.util.find_spec("tensorrt") is None or not torch.cuda.is_available():
            return None
        import tensorrt

        return f"TensorRT {tensorrt.__version__} on {torch.cuda.get_device_name()}"

    def open(self, model: Path, threads: int) -> Runner:
        return Engine(model, self._expected_feeds)

    def _expected_feeds(self) -> Iterator[Mapping[str, Any]]:
        """Any batch of the samples lies between these: each sample alone, and a full batch."""
        if self.samples is not None:
            yield next(self.samples.take([0] * self.samples.batch_size).batches()).inputs
            yield from (batch.inputs for batch in self.samples.with_batch_size(1).batches())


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
