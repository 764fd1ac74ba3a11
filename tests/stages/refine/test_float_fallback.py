"""The float fallback, and the minimum cut that decides it."""

import itertools

import numpy as np
import pytest

import quantmill
from quantmill.stages.refine.min_cut import Labelling
from tests.support.models import Case, model_from, normal, optimized_op_types, weight

QUICK = dict(calibration="minmax", search__floor_db=None)


def narrow_then_wide():
    """The first two Convs do almost no work on large maps. The last does a lot on a small one."""
    text = """g (float[N,1,96,96] x) => (float[N,128,12,12] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1)  r = Relu(a)  b = Conv<strides=[2,2]>(r, w2)  s = Relu(b)
        p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(s)  y = Conv<pads=[2,2,2,2]>(p, w3)
    }"""
    return model_from(text, w1=weight(6, 1, 3, 3), w2=weight(64, 6, 1, 1), w3=weight(128, 64, 5, 5))


@pytest.mark.parametrize(
    ("settings", "integer_convs"),
    [
        (dict(refine="none"), 3),
        (dict(refine="sparing"), 1),
        (dict(refine="auto"), 1),
        (dict(refine="sparing", overrides=[{"op_type": "Conv", "precision": "w8a8"}]), 3),
        (dict(refine="sparing", overrides=[{"op_type": "Conv", "precision": "w8a8", "late": True}]), 3),
    ],
)
def test_only_the_layers_that_lose_compute_in_float_with_small_weights(settings, integer_convs, tmp_path):
    result = quantmill.quantize(narrow_then_wide(), normal(16, 1, 96, 96), output_dir=tmp_path, **QUICK | settings)
    assert optimized_op_types(result.model_path).count("QLinearConv") == integer_convs
    assert result.metrics["size_ratio"] > 3.8 and result.metrics["simulation_sqnr_db"] > 40
    assert any("would save less time" in note for note in result.notes) == (integer_convs == 1)


def test_a_model_that_would_be_slower_computes_all_in_float(tmp_path):
    text = """g (float[N,1,64,64] x) => (float[N,8,64,64] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  y = Conv<pads=[1,1,1,1]>(r, v)
    }"""
    model = model_from(text, w=weight(8, 1, 3, 3), v=weight(8, 8, 3, 3))
    result = quantmill.quantize(model, normal(16, 1, 64, 64), output_dir=tmp_path, **QUICK)
    assert not {"DequantizeLinear", "QLinearConv", "QuantizeLinear"} & set(optimized_op_types(result.model_path))
    assert result.metrics["size_ratio"] > 1 and result.metrics["sqnr_db"] > 40


def test_a_narrow_3d_conv_computes_in_float(tmp_path):
    text = """g (float[N,8,8,16,16] x) => (float[] y) {
        a = Conv<pads=[1,1,1,1,1,1]>(x, w)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2,2], strides=[2,2,2]>(r)
        y = Conv<pads=[1,1,1,1,1,1]>(p, v)
    }"""
    model = model_from(text, w=weight(16, 8, 3, 3, 3), v=weight(128, 16, 3, 3, 3))
    plan = quantmill.prepare(model, normal(8, 8, 8, 16, 16), refine="sparing", **QUICK)
    assert [plan.operations[name].reads_integers for name in "AY"] == [False, True]


def test_the_file_for_vnni_keeps_a_layer_that_only_loses_without_it(tmp_path):
    text = "g (float[N,32,56,56] x) => (float[N,32,56,56] y) { a = Conv(x, w)  r = Relu(a)  y = Conv(r, v) }"
    model, counts = model_from(text, w=weight(96, 32, 1, 1), v=weight(32, 96, 1, 1)), []
    for target in ("onnxruntime", "onnxruntime-vnni"):
        settings = QUICK | dict(target=target, refine="sparing", verify="none", output_dir=tmp_path)
        counts.append(optimized_op_types(quantmill.quantize(model, normal(8, 32, 56, 56), **settings).model_path))
    assert [ops.count("QLinearConv") for ops in counts] == [0, 2]


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest_of_all_labellings(seed):
    random, labelling, items = np.random.default_rng(seed), Labelling(2), [True, False, *"abcdef"]

    def some(count):
        return [items[index] for index in random.choice(len(items), count, replace=False)]

    for _ in range(14):
        labelling.pay_if(*some(2), random.random(2))
    for _ in range(4):
        labelling.pay_if_mixed(some(3), random.random(2))
    weights = random.random(2)
    subsets = (subset for count in range(6) for subset in itertools.combinations("bcdef", count))
    least = min((labelling.total({True, "a", *subset}) * weights).sum() for subset in subsets)
    found = labelling.cheapest(weights, {"a": True})
    assert "a" in found and (labelling.total(found) * weights).sum() == pytest.approx(least)


def test_a_branch_that_the_first_sample_skips_stays_as_it_is(tmp_path):
    text = """g (float[N,16] x) => (float[N,16] y) {
        top = ReduceMax<keepdims=0>(x)  is_large = Greater(top, limit)
        y = If(is_large) <then_branch = a () => (float[N,16] p) { p = MatMul(x, w) },
                          else_branch = b () => (float[N,16] q) { q = Tanh(x) }>
    }"""
    model, data = model_from(text, w=weight(16, 16), limit=np.float32(5)), normal(64, 16)
    data[Case(model, {"x": data}).data.calibration.indices[1::2]] *= 10
    assert quantmill.prepare(model, data, **QUICK).operations["P"].reads_integers
