"""Each checker can fail: a file is damaged after export, and verification must name the place."""

import cProfile
import pstats

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from quantmill.backends import backend_of
from quantmill.findings import VerificationError
from quantmill.graph.io.reader import read_model
from quantmill.stages.verify.multiply_adds import multiply_adds
from quantmill.stages.verify.rules import check_rules
from quantmill.stages.verify.simulation import compare_steps
from tests.ops.random_graphs import random_model
from tests.support.models import (
    Case,
    images,
    model_from,
    normal,
    residual_cnn,
    target_of,
    token_ids,
    transformer,
    weight,
)


class File:
    def __init__(self, case):
        self.case, self.plan = case, case.calibrated()
        self.path = case.exported(self.plan)
        self.model = onnx.load(self.path)

    def node(self, name):
        return next(node for node in self.model.graph.node if node.name == name)

    def maker(self, name):
        return next(node for node in self.model.graph.node if name in node.output)

    def pair(self, name):
        """Return the Q and the DQ that give this tensor."""
        return self.maker(self.maker(name).input[0]), self.maker(name)

    def change(self, nodes, index, how):
        old = next(item for item in self.model.graph.initializer if item.name == nodes[0].input[index])
        self.model.graph.initializer.append(numpy_helper.from_array(how(numpy_helper.to_array(old)), "changed"))
        for node in nodes:
            node.input[index] = "changed"

    def drop(self, name):
        quantize, dequantize = self.pair(name)
        dequantize.op_type, dequantize.input[:] = "Identity", quantize.input[:1]
        self.model.graph.node.remove(quantize)

    def fails(self, message):
        onnx.save(self.model, self.path)
        with pytest.raises(VerificationError, match=message):
            self.case.verified(self.plan, self.path)


def cnn(target="onnxruntime", precision="w8a8"):
    return File(Case(residual_cnn(), images(), target, precision))


def times(factor):
    return lambda array: np.asarray(array * np.float32(factor))


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
@pytest.mark.parametrize("tensor", ["r1", "c2", "r2"])
def test_a_changed_scale_of_an_activation(tensor, precision):
    file = cnn(precision=precision)
    file.change(file.pair(tensor), 1, times(1.02 if precision == "w8a8" else 0.5))
    file.fails(f"first at the tensor '{tensor}'")


@pytest.mark.parametrize(("layer", "tensor"), [("C1", "r1"), ("C2", "c2"), ("Y", "y")])
def test_a_changed_scale_of_a_weight(layer, tensor):
    file = cnn("qnn")
    file.change([file.maker(file.node(layer).input[1])], 1, times(1.05))
    file.fails(f"first at the tensor '{tensor}'")


def test_a_changed_scale_of_one_block():
    file = File(Case(transformer(), token_ids(), precision="w4"))
    file.change([file.maker(file.node("K").input[1])], 1, lambda scale: scale * np.float32([[1], [1.1]]))
    file.fails("first at the tensor 'k'")


@pytest.mark.parametrize("target", ["qnn", "tensorrt"])
def test_a_wrong_axis(target):
    file = cnn(target)
    file.maker(file.node("C2").input[1]).attribute[0].i = 1
    file.fails("'C2' has its weight's scales along axis 1, and not 0")


def test_an_unsigned_type_for_tensorrt():
    file = cnn("tensorrt")
    file.change(file.pair(file.node("C1").input[0]), 2, lambda _: np.array(128, np.uint8))
    file.fails("'C1_QuantizeLinear' has the unsigned type uint8")


@pytest.mark.parametrize("tensor", ["r1", "c2", "r2"])
def test_a_dropped_q_after_an_op(tensor):
    file = cnn()
    file.drop(tensor)
    file.fails(f"first at the tensor '{tensor}'")


@pytest.mark.parametrize(
    ("target", "precision", "tensor"),
    [("onnxruntime", "w8a8", "r1"), ("tensorrt", "w8a8", "c1"), ("tensorrt", "fp8", "c1"), ("academic", "w4a4", "c1")],
)
def test_a_dropped_q_before_a_layer(target, precision, tensor):
    file = cnn(target, precision)
    file.drop(file.node("C1").input[0])
    file.fails(f"first at the tensor '{tensor}'")


def test_a_scale_that_is_not_a_power_of_two():
    file = cnn("npu-pow2")
    file.change(file.pair("c2"), 1, times(1.0001))
    file.fails("'C2_QuantizeLinear' has a scale that is not a power of two")


def test_weights_that_can_saturate_are_refused_for_avx2():
    case = Case(transformer(), token_ids())
    for path in (cnn().path, case.exported(case.calibrated("dynamic"))):
        with pytest.raises(VerificationError, match="has quantized values beyond -64 to 63"):
            check_rules(read_model(path), target_of("onnxruntime-avx2"))


def test_random_lengths_between_layers_do_not_upset_the_comparison():
    text = """g (float[N,16] x) => (float[M,16] y) {
        h = MatMul(x, w)  dice = RandomUniformLike(many)  keep = Greater(dice, half)
        tall = Tile(h, repeats)  some = Compress<axis=0>(tall, keep)  g = MatMul(some, v)  s = Add(g, some)
        y = MatMul(s, w)
    }"""
    constants = dict(many=np.zeros(64, np.float32), half=np.float32(0.5), repeats=np.int64([64, 1]))
    case = Case(model_from(text, w=weight(16, 16), v=weight(16, 16, seed=1), **constants), {"x": normal(32, 16)})
    file = File(case)
    assert compare_steps(file.plan, read_model(file.path), case.data.verify).metrics["compared_tensors"] == 3


def test_a_file_for_onnx_runtime_breaks_the_rules_of_tensorrt():
    file = File(Case(transformer(), token_ids()))
    faults = [fault for _, fault in backend_of(target_of("tensorrt")).check(read_model(file.path))]
    assert "is a MatMulInteger, which TensorRT does not parse" in faults


@pytest.mark.parametrize("seed", range(12))
def test_no_checker_fails_on_the_sound_export_of_a_random_graph(seed):
    target, precision = [("onnxruntime", "w8a8"), ("tensorrt", "fp8"), ("qnn", "w8a16"), ("npu-pow2", "w8a8")][seed % 4]
    model, make_feed = random_model(seed)
    file = File(Case(model, make_feed(32), target, precision))
    assert check_rules(read_model(file.path), target_of(target)) > 0
    plan = backend_of(target_of(target)).fitted_plan(file.plan)
    findings = compare_steps(plan, read_model(file.path), file.case.data.verify)
    assert findings.metrics["compared_tensors"] > 0 and findings.metrics["max_departure_steps"] <= 2


def test_the_work_of_the_comparison_grows_in_step_with_the_graph():
    def calls(layers):
        steps = " ".join(f"h{at} = MatMul(x{at}, w{at}) x{at + 1} = Tanh(h{at})" for at in range(layers))
        weights = {f"w{at}": weight(4, 4, seed=at) for at in range(layers)}
        model = model_from(f"g (float[N,4] x0) => (float[N,4] x{layers}) {{ {steps} }}", **weights)
        case = Case(model, {"x0": normal(16, 4)})
        plan = case.calibrated()
        exported = read_model(case.exported(plan))
        with cProfile.Profile() as profiler:
            compare_steps(plan, exported, case.data.verify)
        return pstats.Stats(profiler).total_calls

    _, small, middle, large = map(calls, (2, 4, 20, 36))  # The first fills the caches.
    assert large - middle < 1.02 * (middle - small)


@pytest.mark.parametrize(
    ("left", "right", "count"), [((2, 4, 4), (4, 4), 128), ((4, 4), (2, 4, 4), 128), ((2, 4, 4), (4,), 32)]
)
def test_the_multiply_adds_of_a_product(left, right, count):
    inputs = [normal(*left), normal(*right)]
    assert multiply_adds(ir.node("MatMul", [None, None]), inputs, [np.matmul(*inputs)]) == count
