"""What `calibration=auto` decides, dynamic scales, and padding."""

import numpy as np
import pytest
import torch

import quantmill
from quantmill import TorchExecutor
from quantmill.data.masks import find_mask
from quantmill.ort_session import open_session, runner_of
from quantmill.stages.calibration import collect_statistics
from tests.support.models import Case, model_from, normal, optimized_op_types, run, sqnr_db, weight


def input_range(plan, name):
    config = plan.operations[name].inputs[0]
    return config.scale.item() * (config.policy.qmax - config.policy.qmin)


def test_auto_clips_an_outlier_that_does_not_matter_and_keeps_one_that_does():
    """Both layers read equal values. One ignores the channel with the outliers."""
    deaf, data = weight(8, 64, 1), normal(128, 64, 200)
    deaf[:, 0], data[:, 0, 0] = 0, 40
    text = "g (float[N,64,200] x) => (float[N,8,200] y, float[N,8,200] z) { y = Conv(x, w) n = Neg(x) z = Conv(n, v) }"
    plan = Case(model_from(text, w=deaf, v=weight(8, 64, 1)), {"x": data}).calibrated("auto")
    assert input_range(plan, "Y") < 20 and input_range(plan, "Z") > 40


@pytest.mark.parametrize("op", ["MatMul(x, w)", "Gemm(x, w, b)", "Gemm<transB=1>(x, w, b)"])
@pytest.mark.parametrize("precision", ["w8a8", "w4a8"])
def test_a_dynamic_layer_fuses_and_equals_the_simulation(op, precision):
    model = model_from(f"g (float[N,16] x) => (float[N,16] y) {{ y = {op} }}", w=weight(16, 16), b=normal(16))
    case = Case(model, {"x": normal(64, 16)}, precision=precision)
    plan = case.calibrated("dynamic")
    path, far_beyond_calibration = case.exported(plan), {"x": normal(8, 16, std=1000)}
    assert optimized_op_types(path) == ["DynamicQuantizeMatMul"]
    result = run(path, far_beyond_calibration)[0]
    assert sqnr_db(TorchExecutor(plan).run(far_beyond_calibration)["y"], result) > 80
    assert sqnr_db(run(model, far_beyond_calibration)[0], result) > 18


@pytest.mark.parametrize(("spread", "is_dynamic"), [(0, False), (3, True)])
def test_auto_turns_dynamic_only_where_no_static_scale_holds(spread, is_dynamic):
    text = "g (float[N,50,16] x) => (float[N,50,16] y) { h = MatMul(x, w) y = LayerNormalization(h, gain) }"
    model = model_from(text, w=weight(16, 16), gain=np.ones(16, np.float32))
    data = normal(256, 50, 16) * np.exp(normal(256, 1, 1, std=spread))
    assert Case(model, {"x": data}).calibrated("auto").operations["H"].inputs[0].policy.dynamic is is_dynamic


def attending(shown):
    """The padding token's embedding is a thousand times the others."""
    text = """g (int64[N,8] ids, int64[N,8] kinds, int64[N,8] m) => (float[N,8,16] y) {
        a = Gather(table, ids)  b = Gather(kind_table, kinds)  e = Add(a, b)  v = MatMul(e, w)
        keep = Equal(m, shown)  bias = Where(keep, zero, masked)  wide = Unsqueeze(bias, one)  p = Softmax(wide)
        mixed = MatMul(p, v)  y = Add(mixed, v)
    }"""
    table = normal(20, 16)
    table[0] *= 1000
    constants = dict(zero=np.float32(0), masked=np.float32(-1e9), one=np.int64([1]), shown=np.int64(shown))
    generator = np.random.default_rng(0)
    visible = np.arange(8) < generator.integers(2, 9, (128, 1))
    data = dict(
        ids=generator.integers(1, 20, (128, 8)) * visible,
        kinds=np.tile(np.arange(8) % 2, (128, 1)),
        m=np.where(visible, shown, 1 - shown),
    )
    return model_from(text, table=table, kind_table=normal(2, 16), w=weight(16, 16), **constants), data, visible


@pytest.mark.parametrize("shown", [1, 0])
def test_a_mask_is_found_by_what_it_does_and_padding_sets_no_range(shown):
    case = Case(*attending(shown)[:2])
    mask = find_mask(runner_of(open_session(case.source.path)), case.data.calibration)
    assert mask == ("m", shown)
    for split, is_small in ((case.data, False), (case.data.with_mask(mask), True)):
        assert (collect_statistics(case.model, ["e"], split.calibration).histograms["e"].high < 10) is is_small


def test_the_visible_positions_of_a_padded_batch_come_out_well(tmp_path):
    model, data, visible = attending(1)
    result = quantmill.quantize(model, data, output_dir=tmp_path)
    assert sqnr_db(run(model, data)[0][visible], run(result.model_path, data)[0][visible]) > 35
    assert result.metrics["sqnr_db"] > 35


def test_a_few_held_out_samples_do_not_license_clipping_what_they_never_showed():
    model = model_from("g (float[N,64,200] x) => (float[N,8,200] y) { y = Conv(x, w) }", w=weight(8, 64, 1))
    data = normal(16, 64, 200)
    data[Case(model, {"x": data}).data.calibration.indices[0], 0, 0] = 100
    assert input_range(Case(model, {"x": data}).calibrated("auto"), "Y") > 90


def test_a_range_leaves_room_for_a_heavy_tail_but_not_beyond_a_bound():
    """Pooling averages the rounding errors away, and keeps those of clipping."""
    text = """g (float[N,4,256] x) => (float[N,4,1] y, float[N,4,1] z) {
        c = Conv(x, w)  y = GlobalAveragePool(c)  r = Clip(x, zero, one)  d = Conv(r, v)  z = GlobalAveragePool(d)
    }"""
    model = model_from(text, w=weight(4, 4, 1), v=weight(4, 4, 1), zero=np.float32(0), one=np.float32(1))
    case = Case(model, {"x": np.exp(normal(192, 4, 1, std=0.5) + normal(192, 4, 256, std=0.05))})
    plan, seen = case.calibrated("auto"), input_range(case.calibrated("minmax"), "C")
    assert input_range(plan, "C") > 1.15 * seen and input_range(plan, "D") == pytest.approx(1)


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_rescaled_peaks_equal_those_of_the_rescaled_samples(batch_size):
    model = model_from("g (float[N,6,9] x) => (float[N,6,9] y) { y = Conv(x, w) }", w=weight(6, 6, 1))
    case, factors = Case(model, {"x": normal(64, 6, 9)}), np.exp(normal(6))
    samples = case.data.calibration.with_batch_size(batch_size)
    peaks = collect_statistics(case.model, ["x"], samples).peaks["x"].divided(torch.from_numpy(factors))
    values = np.concatenate([batch.inputs["x"] for batch in samples.batches()]) / factors[:, None]
    expected = [np.sort((sign * values).max((1, 2)))[::-1][:16] for sign in (1, -1)]
    np.testing.assert_allclose(peaks.pooled().values[:, :, 0], expected, rtol=1e-6)
