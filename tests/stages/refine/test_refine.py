from collections import Counter

import numpy as np
import onnx
import pytest
import torch

import quantmill
from quantmill import TorchExecutor
from quantmill.graph import prepared
from quantmill.numerics import Policy
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.calibration import collect_statistics
from quantmill.stages.refine.cross_layer_equalization import equalizing_factors
from quantmill.stages.refine.gptq_solver import Factored, Grid, compensated
from quantmill.stages.refine.layers import layers_of
from quantmill.stages.refine.outlier_split import split_outliers
from quantmill.stages.refine.regions import find_regions
from quantmill.stages.refine.rescaler import rescale
from tests.ops.random_graphs import random_model
from tests.support.models import (
    Case,
    images,
    model_from,
    normal,
    optimized_op_types,
    residual_cnn,
    run,
    sqnr_db,
    weight,
)

UNEVEN = np.float32([100, 1, 1, 1] * 4)
PER_TENSOR = {
    "name": "chip",
    "precisions": ["w8"],
    "rules": [{"ops": ["Conv"], "ports": ["weight"]}],
}


def transformer_block(post_norm=False):
    """Its LayerNorm makes a few channels a hundred times the rest, and the next weights undo that."""
    text = f"""g (float[N,6,16] x) => (float[N,6,16] y) {{
        n = LayerNormalization(x, gain, shift)  h = MatMul(n, up)  hb = Add(h, b)  a = Tanh(hb)
        d = MatMul(a, down)  r = Div({"n" if post_norm else "x"}, skip)  y = Add(d, r)
    }}"""
    up = weight(16, 32) / UNEVEN[:, None]
    constants = dict(gain=UNEVEN, shift=normal(16, std=0.1), b=normal(32, std=0.1), skip=100 * UNEVEN)
    return model_from(text, up=up, down=weight(32, 16), **constants)


def separable_convolutions():
    text = """g (float[N,3,8,8] x) => (float[N,4,4,4] y) {
        a = Conv(x, w1, b1)  r = Relu(a)  b = Conv<group=16, pads=[1,1,1,1], strides=[2,2]>(r, w2, b2)  s = Relu(b)
        y = Conv<group=2>(s, w3)
    }"""
    sizes = UNEVEN.reshape(-1, 1, 1, 1)
    kernels = dict(w1=weight(16, 3, 1, 1) * sizes, w2=weight(16, 1, 3, 3) / sizes, w3=weight(4, 8, 1, 1))
    return model_from(text, b1=normal(16, std=0.1), b2=normal(16, seed=1, std=0.1), **kernels)


def silu_convolutions():
    text = """g (float[N,3,8,8] x) => (float[N,4,8,8] y) {
        a = Conv(x, w1)  gate = Sigmoid(a)  r = Mul(a, gate)  b = Conv<group=16, pads=[1,1,1,1]>(r, w2)  y = Conv(b, w3)
    }"""
    sizes = UNEVEN.reshape(-1, 1, 1, 1) / 20
    return model_from(text, w1=weight(16, 3, 1, 1) * sizes, w2=weight(16, 1, 3, 3) / sizes, w3=weight(4, 16, 1, 1))


def tied_language_model():
    text = """g (int64[N,6] x) => (float[N,6,50] y) {
        e = Gather(table, x)  n = LayerNormalization(e, gain, shift)  t = Transpose(table)  y = MatMul(n, t)
    }"""
    table, shift = normal(50, 128), np.zeros(128, np.float32)
    table[:, 7], shift[7] = table[:, 7] / 100, 100
    return model_from(text, table=table, gain=np.ones(128, np.float32), shift=shift)


def linear():
    return model_from("g (float[N,32] x) => (float[N,8] y) { y = Gemm(x, w, b) }", w=weight(32, 8), b=normal(8))


def correlated(count, seed):
    return normal(count, 4, seed=seed) @ normal(4, 32) + normal(count, 32, seed=seed + 1, std=0.05)


def smooth_images(count, seed):
    return normal(count, 3, 1, 1, seed=seed) + normal(count, 3, 8, 8, seed=seed + 1, std=0.05)


def one_convolution():
    text = "g (float[N,3,8,8] x) => (float[N,24,2,4] y) { y = Conv<group=3, strides=[2,1]>(x, w) }"
    return model_from(text, w=weight(24, 1, 5, 5))


def tokens(count, seed):
    return normal(count, 6, 16, seed=seed)


def pictures(count, seed):
    return images(count, seed)["x"]


NEEDS = {
    "smoothing before a norm": ("smoothing", transformer_block, tokens, {}),
    "smoothing after a norm": ("smoothing", lambda: transformer_block(post_norm=True), tokens, {}),
    "smoothing convolutions": ("smoothing", separable_convolutions, pictures, {}),
    "smoothing through SiLU": ("smoothing", silu_convolutions, pictures, {}),
    "equalization": ("equalization", separable_convolutions, pictures, dict(target=PER_TENSOR, precision="w8")),
    "gptq on a Gemm": ("gptq", linear, correlated, dict(precision="w4a8")),
    "gptq on a Conv": ("gptq", one_convolution, smooth_images, dict(precision="w4a8")),
    "bias correction": ("bias_correction", linear, lambda *a: correlated(*a) / 10 + 3, dict(precision="w4a8")),
    "bypass": ("bypass", tied_language_model, lambda n, s: np.random.default_rng(s).integers(0, 50, (n, 6)), {}),
}


@pytest.mark.parametrize("need", NEEDS)
def test_each_refinement_lowers_the_error_on_a_graph_built_to_need_it(need, tmp_path):
    name, make_model, make_data, settings = NEEDS[need]
    model, unseen, found = make_model(), {"x": make_data(64, 50)}, {}
    for refine in ("none", name, "auto"):
        result = quantmill.quantize(
            model, make_data(200, 0), refine=refine, search__floor_db=None, output_dir=tmp_path, **settings
        )
        found[refine] = sqnr_db(run(model, unseen)[0], run(result.model_path, unseen)[0])
        if refine == name:
            assert result.metrics[f"{name}_gain_db"] == pytest.approx(found[name] - found["none"], abs=3)
    assert min(found[name], found["auto"]) > found["none"] + 4


def assert_same_floats(case, model):
    for before, after in zip(run(case.proto, case.feed), TorchExecutor(model).run(case.feed).values(), strict=True):
        assert sqnr_db(before, after) > 80


def test_a_smoothed_silu_keeps_its_floats_and_its_integer_kernels(tmp_path):
    case = Case(silu_convolutions(), images())
    assert_same_floats(case, rescaled_at_random(case)[0])
    result = quantmill.quantize(case.proto, images(), refine="smoothing", search__floor_db=None, output_dir=tmp_path)
    kernels = optimized_op_types(result.model_path)
    assert kernels.count("QLinearConv") == 4 and not {"Conv", "Mul", "Sigmoid"}.intersection(kernels)


def rescaled_at_random(case):
    generator = torch.Generator().manual_seed(0)
    regions = find_regions(case.calibrated())
    factors = {region: torch.rand(region.channels, generator=generator).mul(4).sub(2).exp() for region in regions}
    return rescale(case.model, factors)[0], regions


def new_ops(case, model):
    def count(prepared_model):
        return Counter(node.op_type for node in prepared_model.ir.graph.all_nodes())

    return count(model) - count(case.model)


@pytest.mark.parametrize(
    ("make_model", "make_data", "regions", "muls"),
    [
        (transformer_block, tokens, 2, 1),  # The norm takes one in, and the Tanh cannot.
        (lambda: transformer_block(post_norm=True), tokens, 2, 2),  # Now the skip reads the norm too.
        (separable_convolutions, pictures, 4, 2),  # At the model's input and output.
        (residual_cnn, pictures, 2, 1),
    ],
)
def test_rescaling_leaves_the_float_outputs_unchanged_and_folds_where_it_can(make_model, make_data, regions, muls):
    case = Case(make_model(), {"x": make_data(32, 0)})
    model, found = rescaled_at_random(case)
    assert_same_floats(case, model)
    assert (len(found), new_ops(case, model)) == (regions, {"Mul": muls})


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("target", ["onnxruntime", "academic"])
def test_rescaling_leaves_a_random_graph_unchanged(seed, target):
    model, make_feed = random_model(seed)
    case = Case(model, make_feed(16), target)
    assert_same_floats(case, rescaled_at_random(case)[0])


def test_equalization_evens_out_the_weights_and_leaves_the_float_outputs_unchanged():
    case = Case(separable_convolutions(), images())
    model, _ = rescale(case.model, equalizing_factors(case.calibrated()))
    assert_same_floats(case, model)
    first, second = (
        np.abs(model.ir.graph.initializers[name].const_value.numpy()).max((1, 2, 3)) for name in ("w1", "w2")
    )
    np.testing.assert_allclose(first, second, rtol=0.01)
    assert not new_ops(case, model)


def test_a_bypass_leaves_the_float_outputs_unchanged_and_the_table_stored_once():
    case = Case(tied_language_model(), {"x": np.arange(192).reshape(32, 6) % 50})
    model, _ = split_outliers(case.calibrated(), collect_statistics(case.model, ["n"], case.data.calibration).peaks)
    assert_same_floats(case, model)
    assert model.ir.graph.initializers["Y_outliers"].const_value.numpy().tolist() == [7]
    assert [value.const_value.size for value in model.ir.graph.initializers.values()].count(50 * 128) == 1


def test_rows_times_the_weight_are_the_convolution():
    text = """g (float[N,4,7,6] x) => (float[N,6,A,B] y) {
        y = Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,0,2,1]>(x, w)
    }"""
    case = Case(model_from(text, w=weight(6, 2, 3, 2)), {"x": normal(16, 4, 7, 6)})
    (layer,) = layers_of(case.calibrated())
    rows = layer.sample_rows(torch.from_numpy(case.feed["x"]), 10**6)
    products = (rows @ layer.blocks(torch.from_numpy(weight(6, 2, 3, 2))).flatten(2).mT).mT.reshape(6, -1)
    expected = np.moveaxis(run(case.proto, case.feed)[0], 1, 0).reshape(6, -1)
    np.testing.assert_allclose(products.sort().values, np.sort(expected), atol=1e-5)


def test_gptq_equals_the_papers_update_by_the_inverse_hessian():
    inputs = torch.from_numpy(normal(500, 40) @ normal(40, 40)).double() * torch.linspace(3, 1, 40)
    hessian, weights = inputs.T @ inputs, torch.from_numpy(normal(40, 5, std=3)).double()
    hessian += 0.1 * hessian.diag().diag()
    order = hessian.diag().argsort(descending=True)
    expected, ordered = weights[order], hessian[order][:, order]
    for index in range(40):
        inverse = torch.linalg.inv(ordered[index:, index:])
        expected[index:] -= inverse[:, :1] / inverse[0, 0] * (expected[index] - expected[index].round())
    grid = Grid(torch.ones(1, 1, 5).double(), torch.zeros(1, 1, 5).double(), Policy(bits=8))
    found = compensated(weights[None], Factored.of(hessian[None], 0.0), grid)[0].round()
    assert torch.equal(found[order], expected.round()) and not torch.equal(found, weights.round())


def test_auto_drops_a_refinement_that_does_harm(tmp_path, monkeypatch):
    def harmful(plan, context):
        plan.tuned["b"] = torch.zeros(8)
        return plan

    assert "bias_correction" in REFINEMENTS.in_order()
    monkeypatch.setitem(REFINEMENTS._methods, "bias_correction", harmful)
    result = quantmill.quantize(linear(), correlated(200, 0), output_dir=tmp_path)
    assert result.metrics["bias_correction_gain_db"] == 0 and result.metrics["sqnr_db"] > 35
    assert any("bias_correction" in note and "(dropped)" in note for note in result.notes)


def test_a_large_model_gets_the_same_file_in_less_memory(tmp_path, monkeypatch):
    def codes():
        result = quantmill.quantize(transformer_block(), tokens(200, 0), output_dir=tmp_path, verify="none")
        return [
            item.raw_data for item in onnx.load(result.model_path).graph.initializer if item.name.endswith("_codes")
        ]

    usual = codes()
    monkeypatch.setattr(prepared, "_LARGE_BYTES", 0)
    assert codes() == usual and len(usual) == 2
