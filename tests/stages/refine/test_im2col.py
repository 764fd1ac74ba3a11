"""im2col, which spares a Conv the rounding of its output."""

import numpy as np
import pytest

import quantmill
from quantmill import TorchExecutor
from quantmill.stages.refine.im2col import unfold_convolutions, unfolded
from quantmill.stages.refine.layers import layers_of
from tests.support.models import Case, model_from, normal, optimized_op_types, run, sqnr_db, weight


@pytest.mark.parametrize(
    ("conv", "sizes", "kernel"),
    [
        ("Conv(x, w)", [9], [1]),
        ("Conv<strides=[2]>(x, w, b)", [9], [1]),
        ("Conv<strides=[3], dilations=[2], pads=[1,4]>(x, w, b)", [12], [3]),
        ("Conv<pads=[2,0,1,0], strides=[2,1]>(x, w, b)", [9, 1], [5, 1]),
        ("Conv<pads=[0,1,0,0], dilations=[1,3]>(x, w)", [1, 9], [1, 2]),
    ],
)
def test_unfolding_leaves_the_float_outputs_unchanged_at_any_length(conv, sizes, kernel):
    shape = ",".join("1" if size == 1 else "L" for size in sizes)
    model = model_from(
        f"g (float[N,4,{shape}] x) => (float[] y) {{ y = {conv} }}", w=weight(6, 4, *kernel), b=normal(6)
    )
    case = Case(model, {"x": normal(16, 4, *sizes)})
    result = unfolded(case.model, layers_of(case.calibrated()))
    assert [node.op_type for node in result.ir.graph if node.name == "Y" or node.op_type == "Conv"] == ["MatMul"]
    for extra in (0, 1, 5):
        feed = {"x": normal(3, 4, *(size + extra * (size > 1) for size in sizes))}
        np.testing.assert_allclose(TorchExecutor(result).run(feed)["y"], run(model, feed)[0], atol=1e-5)


def spectrum(reader="Tanh(c)"):
    """A large bias on a few channels makes the Conv's result coarse, though the Tanh ignores their size."""
    text = f"g (float[N,4,20] x) => (float[N,128,18] y) {{ c = Conv(x, w, b)  y = {reader} }}"
    return model_from(text, w=weight(128, 4, 3), v=weight(128, 128, 1), b=np.float32([60, 0, 0, 0] * 32))


def test_unfolding_lowers_the_error_and_keeps_an_integer_kernel(tmp_path):
    unseen, found = {"x": normal(32, 4, 20)}, {}
    for refine in ("none", "unfolding"):
        settings = dict(calibration="minmax", refine=refine, verify="none", output_dir=tmp_path)
        result = quantmill.quantize(spectrum(), normal(64, 4, 20), **settings)
        found[refine] = sqnr_db(run(spectrum(), unseen)[0], run(result.model_path, unseen)[0])
    assert found["unfolding"] > found["none"] + 10
    assert {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"} & set(optimized_op_types(result.model_path))


def test_a_conv_that_feeds_integers_is_not_unfolded():
    case = Case(spectrum("Conv(c, v)"), {"x": normal(32, 4, 20)})
    model = unfold_convolutions(case.calibrated(), case.data.calibration, "cpu", ())
    assert next(node.op_type for node in (model or case.model).ir.graph if node.name == "C") == "Conv"
