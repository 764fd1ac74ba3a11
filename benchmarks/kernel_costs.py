"""Times ONNX Runtime's float and integer kernels on random shapes, and fits the cost model's rates for this processor.

Run it on x86 with AVX-512 VNNI, and on x86 with AVX2 alone. It rewrites quantmill/backends/kernel_costs.json.
"""

import argparse
import json
import math
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from scipy.optimize import nnls

from benchmarks.processes import ROOT
from quantmill.backends.kernel_costs import CONVERSION, POOLS, REORDER, TRANSPOSE, Processor, Work
from quantmill.ort_session import processor_saturates

_RATES = ROOT / "quantmill" / "backends" / "kernel_costs.json"
_CASES, _ROUNDS = 3600, 5
_AT_ONCE = 12  # Ops in one graph, so that each meets caches as cold as in a model.
_MAX_PRODUCTS, _MAX_ELEMENTS = 2e8, 6e5
_CHANNELS = 1, 3, 6, 8, 10, 16, 16, 24, 32, 32, 40, 48, 64, 64, 72, 96, 120, 128, 192, 256, 384, 512, 960
_MOVES = {"QuantizeLinear": CONVERSION, "DequantizeLinear": CONVERSION, "Transpose": TRANSPOSE}
_MOVES |= {"ReorderInput": REORDER, "ReorderOutput": REORDER}


@dataclass
class Case:
    op_type: str
    inputs: list[list[int]]  # The first is fed, and so are the others of an op without weights.
    output: list[int]
    attributes: dict[str, Any] = field(default_factory=dict)


def cases(chance: random.Random) -> Iterator[Case]:
    while True:
        case = chance.choice([_conv] * 6 + [_weightless] * 2 + [_product, _lstm])(chance)
        weights = math.prod(case.inputs[1][1:]) if case.op_type == "Conv" else case.inputs[0][-1]
        if math.prod(case.output) * weights < _MAX_PRODUCTS and 200 < math.prod(case.inputs[0]) < _MAX_ELEMENTS:
            yield from [case] * (math.prod(case.output) < _MAX_ELEMENTS)


def _conv(chance: random.Random) -> Case:
    axes, stride = chance.choice([1, 2, 2, 2, 2, 2, 3]), chance.choice([1, 1, 1, 2])
    sizes = [chance.choice({1: [50, 200, 1000], 2: [2, 8, 14, 28, 56, 112], 3: [4, 8, 16]}[axes])] * axes
    inputs, outputs, groups, side = chance.choice(_CHANNELS), chance.choice(_CHANNELS[2:]), 1, chance.choice([1, 3])
    if chance.random() < 0.3:
        inputs, groups, side = outputs, outputs, chance.choice([3, 3, 5])
    elif chance.random() < 0.1 and inputs % 4 == outputs % 4 == 0:
        groups = 4
    elif chance.random() < 0.1:
        inputs, side = chance.choice([1, 3]), chance.choice([3, 5, 7])
    shapes = [[1, inputs, *sizes], [outputs, inputs // groups, *[side] * axes]]
    attributes = dict(group=groups, pads=[side // 2] * 2 * axes, strides=[stride] * axes)
    return Case("Conv", shapes, [1, outputs, *(size // stride for size in sizes)], attributes)


def _weightless(chance: random.Random) -> Case:
    op_type = chance.choice(["Add", "Concat", "HardSigmoid", "LeakyRelu", "Mul", "Resize", "Sigmoid", *POOLS])
    channels, side = chance.choice([16, 32, 64, 128]), chance.choice([8, 14, 28, 56])
    shape = [1, channels, side, side]
    outputs = {"Concat": [1, 2 * channels, side, side], "Resize": [1, channels, 2 * side, 2 * side]}
    outputs |= {pool: [1, channels, side // 2, side // 2] for pool in POOLS} | {
        "GlobalAveragePool": [1, channels, 1, 1]
    }
    window = dict(kernel_shape=[chance.choice([2, 3])] * 2, strides=[2, 2], auto_pad="SAME_UPPER")
    attributes: dict[str, Any] = {"Concat": {"axis": 1}, "MaxPool": window, "AveragePool": window}
    count = 2 if op_type in ("Add", "Concat", "Mul") else 1
    return Case(op_type, [shape] * count, outputs.get(op_type, shape), attributes.get(op_type, {}))


def _product(chance: random.Random) -> Case:
    rows, depth, columns = chance.choice([1, 1, 16, 64, 500]), *chance.choices([8, 16, 64, 128, 384, 1024], k=2)
    return Case("MatMul", [[rows, depth], [depth, columns]], [rows, columns])


def _lstm(chance: random.Random) -> Case:
    steps, inputs, width = chance.choice([1, 10, 40]), *chance.choices([16, 32, 64, 128, 256], k=2)
    shapes = [[steps, 1, inputs], [1, 4 * width, inputs], [1, 4 * width, width]]
    return Case("LSTM", shapes, [steps, 1, 1, width], {"hidden_size": width})


class Graph:
    """Independent ops, each named by its number. One without weights follows a Conv, whose layout it takes."""

    def __init__(self, some: list[Case], in_integers: bool) -> None:
        self._in_integers, self._nodes, self._constants = in_integers, list[Any](), list[Any]()
        self.feed: dict[str, np.ndarray] = {}
        self._outputs = [self._add(str(index), case) for index, case in enumerate(some)]

    def model(self) -> bytes:
        inputs = [onnx.helper.make_tensor_value_info(name, 1, array.shape) for name, array in self.feed.items()]
        outputs = [onnx.helper.make_tensor_value_info(name, 1, None) for name in self._outputs]
        graph = onnx.helper.make_graph(self._nodes, "kernels", inputs, outputs, self._constants)
        opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    def _add(self, number: str, case: Case) -> str:
        name, op_type, attributes = f"case_{number}_", case.op_type, case.attributes
        if op_type == "LSTM":
            return self._lstm(name, case)
        if op_type in ("Conv", "MatMul"):
            inputs = [self._rounded(self._input(case.inputs[0])), self._weight(case.inputs[1])]
        else:
            inputs = [self._convolved(shape) for shape in case.inputs]
            inputs += ["", self._constant(np.float32([1, 1, 2, 2]))] if op_type == "Resize" else []
        if op_type == "HardSigmoid" and self._in_integers:  # As the writer has it.
            op_type, inputs = "Add", [*inputs, self._weight([], np.uint8)]
        result = self._node(op_type, inputs, name, **attributes)
        return result if op_type == "MatMul" else self._rounded(result)

    def _lstm(self, name: str, case: Case) -> str:
        source = self._input(case.inputs[0])
        if not self._in_integers:
            return self._node("LSTM", [source, *map(self._weight, case.inputs[1:])], name, **case.attributes)
        weights = [self._constant(np.ones(shape, np.int8).transpose(0, 2, 1)) for shape in case.inputs[1:]]
        encoding = [self._constant(np.full(case.inputs[1][:2], number)) for number in (np.float32(1e-3), np.int8(0))]
        inputs = [source, *weights, *[""] * 5, *encoding, *encoding]
        return self._node("DynamicQuantizeLSTM", inputs, name, domain="com.microsoft", **case.attributes)

    def _convolved(self, shape: list[int]) -> str:
        """The Relu keeps the float Conv from absorbing the op that is to be timed."""
        inputs = [self._rounded(self._input(shape)), self._weight([shape[1], 1, 1, 1])]
        result = self._node("Conv", inputs, group=shape[1])
        return self._rounded(result if self._in_integers else self._node("Relu", [result]))

    def _input(self, shape: list[int]) -> str:
        self.feed[name := f"input_{len(self.feed)}"] = np.random.default_rng(0).random(shape, np.float32)
        return name

    def _weight(self, shape: list[int], dtype: type = np.int8) -> str:
        values = np.random.default_rng(len(self._constants)).integers(1, 60, shape)
        if not self._in_integers:
            return self._constant(values.astype(np.float32) / 1000)
        parts = values.astype(dtype), np.float32(1e-3), dtype(0)
        return self._node("DequantizeLinear", [self._constant(part) for part in parts])

    def _rounded(self, value: str) -> str:
        if not self._in_integers:
            return value
        encoding = [self._constant(np.float32(0.1)), self._constant(np.uint8(9))]
        return self._node("DequantizeLinear", [self._node("QuantizeLinear", [value, *encoding]), *encoding])

    def _constant(self, array: Any) -> str:
        self._constants.append(onnx.numpy_helper.from_array(np.asarray(array), f"constant_{len(self._constants)}"))
        return self._constants[-1].name

    def _node(self, op_type: str, inputs: list[str], name: str = "", **attributes: Any) -> str:
        name = name or f"node_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(op_type, inputs, [name], name, **attributes))
        return name


def measured(some: list[Case], in_integers: bool, processor: Processor) -> Iterator[tuple[Work, float]]:
    """Yield the work and the nanoseconds of each op, and of each conversion that the runtime put around it."""
    graph, options, calls = Graph(some, in_integers), ort.SessionOptions(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = ort.InferenceSession(graph.model(), options)
        for _ in range(_ROUNDS):
            session.run(None, graph.feed)
        for event in json.loads(Path(session.end_profiling()).read_text(encoding="utf-8")):
            calls[event["name"]] += [event] * event["name"].endswith("_kernel_time")
    for name, events in filter(lambda item: item[1], calls.items()):
        details, nanoseconds = events[0]["args"], 1000.0 * min(event["dur"] for event in events)
        if details["op_name"] in _MOVES:
            (shape,) = details["output_type_shape"][0].values()
            yield {"call": 1, _MOVES[details["op_name"]]: math.prod(shape)}, nanoseconds
        elif name.startswith("case_"):
            case = some[int(name.split("_")[1])]
            node = ir.node(case.op_type, [], case.attributes)
            yield processor.work(node, case.inputs, case.output, in_integers), nanoseconds


def fitted(rows: list[tuple[Work, float]]) -> tuple[dict[str, float], np.ndarray]:
    """Return the rates with the least relative error, and each row's estimate over its time."""
    kinds = sorted({kind for work, _ in rows for kind in work})
    matrix = np.array([[work.get(kind, 0) / max(time, 1000) for kind in kinds] for work, time in rows])
    norms, weights = np.linalg.norm(matrix, axis=0), np.ones(len(rows))
    for _ in range(8):  # A squared relative error alone would favour low estimates.
        rates = nnls(matrix / norms * weights[:, None], weights)[0] / norms
        weights = (matrix @ rates).clip(0.3) ** -0.5
    return {kind: float(f"{rate:.3g}") for kind, rate in zip(kinds, rates, strict=True)}, matrix @ rates


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    name, stream, rows = "avx2" if processor_saturates() else "vnni", cases(random.Random(0)), list[Any]()
    for _ in range(_CASES // _AT_ONCE):
        some = list(islice(stream, _AT_ONCE))
        rows += [row for in_integers in (False, True) for row in measured(some, in_integers, Processor.named(name))]
    rates, ratios = fitted(rows)
    rates["call"] /= 4  # The rest is the profiler's.
    content = json.loads(_RATES.read_text(encoding="utf-8")) | {name: rates}
    _RATES.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    print(f"{name}: estimate over time, at the 10th, 50th and 90th percentile: {np.percentile(ratios, [10, 50, 90])}")


if __name__ == "__main__":
    main()
