"""A cost model of CPU kernels: the work that an op does, by kind, and the nanoseconds that each kind takes.

It reads shapes alone, so it gives the same answer on any machine. `benchmarks.kernel_costs` fits the rates.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import onnx_ir as ir

from quantmill.graph.analysis.integer_kernels import is_depthwise
from quantmill.graph.editor import attribute

Shape = Sequence[int]
Work = dict[str, float]

CONVERSION, TRANSPOSE, REORDER = "conversion", "transpose", "reorder"
POOLS = ("AveragePool", "GlobalAveragePool", "MaxPool")
_ELEMENTWISE = ("Add", "Concat", "HardSigmoid", "LeakyRelu", "Mul", "Resize", "Sigmoid")
_INTEGER_LANES = 16
_FLOAT_LANES = {"avx2": 8, "vnni": 16}


@dataclass(frozen=True)
class Processor:
    rates: Mapping[str, float]
    lanes: int  # The floats in a vector, to which blocked kernels pad their channels.

    @staticmethod
    @cache
    def named(name: str) -> "Processor":
        """ONNX Runtime on x86, as "avx2" or "vnni"."""
        rates = json.loads(files(__package__).joinpath("kernel_costs.json").read_text(encoding="utf-8"))
        return Processor(rates[name], _FLOAT_LANES[name])

    def work(self, node: ir.Node, inputs: Sequence[Shape], output: Shape, in_integers: bool) -> Work:
        """`inputs` are the shapes of the first operands. Ops that only move values do no work that counts."""
        if node.op_type == "Conv":
            work = (_integer_conv if in_integers else self._float_conv)(node, inputs[1], output)
        elif node.op_type in ("Gemm", "MatMul"):
            depth = inputs[0][0 if attribute(node, "transA") else -1]
            work = _product(math.prod(output[:-1]), depth, output[-1] if output else 1)
        elif node.op_type == "LSTM":
            work = _lstm(*inputs[:3])
        elif node.op_type in POOLS:
            window = math.prod(attribute(node, "kernel_shape", inputs[0][2:]))
            work = {node.op_type: math.prod(output) * window}
        elif node.op_type in _ELEMENTWISE:
            work = {node.op_type: math.prod(output)}
        else:
            return {}
        return {"call": 1} | {f"{'integer' if in_integers else 'float'} {kind}": count for kind, count in work.items()}

    def nanoseconds(self, work: Work) -> float:
        return sum(self.rates[kind] * count for kind, count in work.items())

    def is_blocked(self, conv: ir.Node, weight: Shape) -> bool:
        """Whether the float Conv runs on channels in blocks (NCHWc), and not by im2col."""
        groups, outputs, inputs = attribute(conv, "group", 1), *weight[:2]
        if len(weight) != 4:
            return False
        if groups == 1:
            return inputs < self.lanes or inputs % 4 == 0
        if is_depthwise(conv, weight):
            return outputs % 4 == 0
        return inputs % self.lanes == outputs // groups % self.lanes == 0

    def _float_conv(self, conv: ir.Node, weight: Shape, output: Shape) -> Work:
        groups, outputs, inputs, taps = attribute(conv, "group", 1), *weight[:2], math.prod(weight[2:])
        positions = math.prod(output) // outputs
        work: Work = {"Conv weights": math.prod(weight)}
        if not self.is_blocked(conv, weight):
            copies = positions * groups * inputs * taps * (taps > 1)
            return work | {"im2col products": positions * math.prod(weight), "im2col": copies, "groups": groups}
        results = positions * _padded(outputs, self.lanes)
        if is_depthwise(conv, weight):
            return {"depthwise products": results * taps, "depthwise results": results}
        kind = "stem" if inputs < self.lanes else "Conv"
        depth = taps * (inputs if inputs < self.lanes else _padded(inputs, self.lanes))
        return work | {f"{kind} products": results * depth, "Conv results": results}


class AnyProcessor(Processor):
    """For a runtime whose kernels were not timed. Converting an element costs what 32 integer products save."""

    def __init__(self) -> None:
        super().__init__({"product": 0.01, CONVERSION: 0.32}, 1)

    def work(self, node: ir.Node, inputs: Sequence[Shape], output: Shape, in_integers: bool) -> Work:
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return {}
        products = math.prod(output) * (math.prod(inputs[1][1:]) if "Conv" in node.op_type else inputs[0][-1])
        return {"product": products * (1 if in_integers else 2)}

    def nanoseconds(self, work: Work) -> float:
        return sum(self.rates.get(kind, 0) * count for kind, count in work.items())


def _integer_conv(conv: ir.Node, weight: Shape, output: Shape) -> Work:
    groups, outputs, inputs, taps = attribute(conv, "group", 1), *weight[:2], math.prod(weight[2:])
    positions = math.prod(output) // outputs
    # Beyond two axes, a general and slower loop finds each tap's address.
    addressing = {"3-D taps": positions * taps * (len(weight) > 4)}
    if is_depthwise(conv, weight):
        kind = "depthwise" if outputs % _INTEGER_LANES == 0 else "odd depthwise"
        return addressing | {
            f"{kind} products": positions * outputs * taps,
            f"{kind} results": positions * outputs,
            f"{kind} taps": positions * taps,
        }
    # The direct kernel needs whole vectors of channels. Other layers go through im2col.
    is_direct = groups == 1 and inputs % 4 == 0 and outputs % 4 == 0 and outputs >= 8
    kind, results = "Conv" if is_direct else "im2col", positions * groups * _padded(outputs // groups, _INTEGER_LANES)
    # Without groups, im2col copies a whole row of a 2-D window at once.
    copied_together = weight[-1] if not is_direct and groups == 1 and len(weight) < 5 else 1
    return addressing | {
        "Conv products": results * _padded(inputs * taps, 4),
        f"{kind} results": results,
        f"{kind} taps": positions * groups * taps / copied_together,
        "im2col": 0 if is_direct else positions * groups * taps * inputs,
        "Conv weights": math.prod(weight),
    }


def _product(rows: int, depth: int, columns: int) -> Work:
    results = rows * _padded(columns, _INTEGER_LANES)
    return {"products": results * depth, "results": results, "inputs": rows * depth, "weights": depth * columns}


def _lstm(source: Shape, weight: Shape, recurrence: Shape) -> Work:
    steps = math.prod(source[:-1])
    return {
        "LSTM input products": steps * math.prod(weight),
        "LSTM state products": steps * math.prod(recurrence),
        "LSTM gates": steps * math.prod(recurrence[:2]),
        "LSTM steps": steps * weight[0],
        "LSTM weights": math.prod(weight) + math.prod(recurrence),
    }


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
