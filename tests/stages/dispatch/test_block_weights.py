"""Weights in blocks, with activations in float."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

from quantmill import TorchExecutor
from quantmill.numerics import Policy, fake_quantize
from quantmill.stages.calibration.weights import full_range_encoding, least_error_encoding
from quantmill.stages.refine.gptq import apply_gptq
from tests.support.models import Case, model_from, normal, optimized_op_types, run, sqnr_db, weight

LAYERS = {
    "MatMul": ("y = MatMul(x, w)", (64, 24)),
    "MatMul and Add": ("h = MatMul(x, w)  y = Add(h, b)", (64, 24)),
    "Gemm": ("y = Gemm(x, w, b)", (64, 24)),
    "transposed Gemm": ("y = Gemm<transB=1>(x, w, b)", (24, 64)),
    "Transpose": ("t = Transpose(w)  y = MatMul(x, t)", (24, 64)),
}


def layer(name, precision="w4", rows=None):
    body, shape = LAYERS[name]
    model = model_from(f"g (float[N,64] x) => (float[N,24] y) {{ {body} }}", w=weight(*shape), b=normal(24))
    return Case(model, {"x": normal(32, 64) if rows is None else rows}, precision=precision)


def simulated(plan, feed):
    return TorchExecutor(plan).run(feed)["y"].numpy()


@pytest.mark.parametrize(("precision", "dtype"), [("w4", TensorProto.INT4), ("w8", TensorProto.INT8)])
@pytest.mark.parametrize("name", LAYERS)
def test_every_form_of_a_product_runs_as_one_matmulnbits(name, precision, dtype):
    case = layer(name, precision)
    plan = case.calibrated("auto")
    path = case.exported(plan)
    onnx.checker.check_model(path, full_check=True)
    assert optimized_op_types(path) == ["MatMulNBits"]
    stored = {(item.data_type, int(np.prod(item.dims))) for item in onnx.load(path).graph.initializer}
    assert stored - {(TensorProto.FLOAT, 24)} == {(dtype, 64 * 24), (TensorProto.FLOAT, 2 * 24)}
    assert sqnr_db(simulated(plan, case.feed), run(path, case.feed, optimize=False)[0]) > 100
    assert sqnr_db(simulated(plan, case.feed), run(path, case.feed)[0]) > 40


def test_a_weight_that_fills_no_whole_blocks_gets_a_scale_a_channel():
    model = model_from("g (float[N,40] x) => (float[N,8] y) { y = MatMul(x, w) }", w=weight(40, 8))
    policy = Case(model, {"x": normal(32, 40)}, precision="w4").dispatched().operations["Y"].inputs[1].policy
    assert (policy.bits, policy.axis, policy.block_size) == (4, 1, None)


@pytest.mark.parametrize(("overrides", "bits"), [((), 8), (({"op_type": "Gather", "precision": "w4"},), 4)])
def test_a_tied_table_is_stored_once_and_keeps_8_bits_unless_overridden(overrides, bits):
    text = """g (int64[N,6] ids) => (float[N,6,50] y) {
        e = Gather(table, ids)  h = MatMul(e, w)  t = Transpose(table)  y = MatMul(h, t)
    }"""
    ids = {"ids": np.random.default_rng(0).integers(50, size=(32, 6))}
    case = Case(model_from(text, table=normal(50, 32), w=weight(32, 32)), ids, precision="w4", overrides=overrides)
    plan = case.calibrated()
    path = case.exported(plan)
    assert plan.operations["E"].inputs[0].policy == Policy(bits, axis=0)
    assert [list(item.dims) for item in onnx.load(path).graph.initializer].count([50, 32]) == 1
    assert optimized_op_types(path).count("MatMulNBits") == 1 and "DequantizeLinear" not in optimized_op_types(path)
    assert sqnr_db(simulated(plan, case.feed), run(path, case.feed)[0]) > 40


@pytest.mark.parametrize(("axis", "length"), [(0, 64), (1, 64), (0, 40), (1, 40)])
def test_each_block_is_clipped_as_it_would_be_alone(axis, length):
    tensor = torch.from_numpy(normal(length, 6)).movedim(0, axis)
    policy = Policy(4, axis=axis, block_size=32)
    scale, offset = least_error_encoding(tensor, policy)
    alone = dataclasses.replace(policy, axis=1 - axis, block_size=None)
    expected = torch.stack([least_error_encoding(block, alone)[0] for block in tensor.split(32, axis)], axis)
    assert torch.equal(scale, expected)
    plain = fake_quantize(tensor, *full_range_encoding(tensor, policy), policy)
    assert (fake_quantize(tensor, scale, offset, policy) - tensor).norm() < (plain - tensor).norm()


@pytest.mark.parametrize("name", ["Gemm", "transposed Gemm", "Transpose"])
def test_hessian_rounding_works_on_each_blocks_own_grid(name):
    rows = normal(160, 6) @ normal(6, 64) + normal(160, 64, std=0.05)
    case = layer(name, rows=rows)
    plan = case.calibrated()
    config = plan.operations["Y"].inputs[1].dominated_by
    uneven = torch.tensor([1.0, 3.0]).reshape([2, 1] if config.policy.axis == 0 else [1, 2])
    config.activate(config.scale * uneven)
    tuned = apply_gptq(plan, case.data.calibration, "cpu")
    (reference,) = run(case.proto, case.feed)
    assert sqnr_db(reference, simulated(tuned, case.feed)) > sqnr_db(reference, simulated(plan, case.feed)) + 8
