import numpy as np
import pytest
import torch

from quantmill.numerics import Policy
from quantmill.quantization import State
from quantmill.settings.methods import OBSERVERS
from quantmill.stages.calibration import Statistics, collect_statistics
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.calibration.weights import full_range_encoding, least_error_encoding
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, weight

GENERATOR = np.random.default_rng(0)
TENSORS = {
    "normal": normal(200_000),
    "skewed to the negative": -GENERATOR.lognormal(size=200_000).astype(np.float32) + 1,
    "after a Relu": np.maximum(GENERATOR.laplace(size=200_000), 0).astype(np.float32),
    "tiny": normal(200_000, std=1e-9),
}


def histogram_of(values, batches=1):
    return sum((Histogram.of(torch.from_numpy(part)) for part in np.array_split(values, batches)), Histogram())


def observe(method, values, bits=8, **settings):
    policy = Policy(bits=bits, signed=False, symmetric=False)
    return OBSERVERS[method](histogram_of(values, 7), policy, **settings)


def squared_error(values, low, high, bits):
    low = min(low, 0)
    scale = (high - low) / (2**bits - 1)
    offset = round(-low / scale)
    return np.sum(((np.clip(np.round(values / scale) + offset, 0, 2**bits - 1) - offset) * scale - values) ** 2.0)


@pytest.mark.parametrize("name", TENSORS)
class TestAgainstTheWholeTensor:
    def test_the_histogram_does_not_depend_on_the_batches(self, name):
        whole, split = histogram_of(TENSORS[name]), histogram_of(TENSORS[name][::-1].copy(), 13)
        assert torch.equal(whole.bins, split.bins) and torch.equal(whole.counts, split.counts)

    def test_minmax(self, name):
        assert observe("minmax", TENSORS[name]) == (TENSORS[name].min(), TENSORS[name].max())

    def test_percentile(self, name):
        expected = np.percentile(TENSORS[name], [0.1, 99.9]).tolist()
        assert observe("percentile", TENSORS[name], percentile=99.9) == pytest.approx(expected, rel=0.01, abs=1e-30)

    @pytest.mark.parametrize("bits", [4, 8])
    def test_mse(self, name, bits):
        values = TENSORS[name][:20_000].astype(np.float64)
        shares = np.linspace(0.05, 1, 24)
        least = min(squared_error(values, a * values.min(), b * values.max(), bits) for a in shares for b in shares)
        assert squared_error(values, *observe("mse", values.astype(np.float32), bits), bits) <= 1.05 * least


def test_non_finite_values_are_skipped_and_counted():
    histogram = histogram_of(np.float32([1, np.nan, -np.inf, -2, np.inf]), 2)
    assert (histogram.low, histogram.high, histogram.non_finite, int(histogram.counts.sum())) == (-2, 1, 3, 2)


def test_counting_goes_on_past_2_to_the_24():
    histogram = Histogram.of(torch.ones(2**24)) + Histogram.of(torch.ones(3))
    assert histogram.counts.tolist() == [2**24 + 3]


def test_percentile_does_not_erase_a_sparse_tensor():
    values = np.zeros(100_000, np.float32)
    values[5] = 3
    assert observe("percentile", values) == (0, 3)


def test_statistics_cover_inputs_and_outputs_and_survive_saving(tmp_path):
    case = Case(residual_cnn(), images())
    collect_statistics(case.model, ["x", "y"], case.data.calibration).save(tmp_path)
    histograms = Statistics.load(tmp_path).histograms
    (batch,) = case.data.calibration.with_batch_size(1000).batches()
    for name, values in dict(x=batch.inputs["x"], y=run(case.proto, batch.inputs)[0]).items():
        assert (histograms[name].low, histograms[name].high) == pytest.approx((values.min(), values.max()), rel=1e-5)
        assert histograms[name].counts.sum() == values.size


def test_clipping_weights_lowers_their_error_in_every_channel():
    kernel, policy = torch.from_numpy(normal(6, 500)), Policy(bits=3, axis=0)

    def errors(scale, _):
        return ((kernel / scale[:, None]).round().clamp(-4, 3) * scale[:, None] - kernel).square().sum(1)

    assert (errors(*least_error_encoding(kernel, policy)) < 0.9 * errors(*full_range_encoding(kernel, policy))).all()


def test_a_tensor_that_was_always_zero_stays_in_float_with_the_reason():
    model = model_from(
        "g (float[N,8] x, float[N,8] state) => (float[N,8] y) { a = Gemm(x, w) b = Gemm(state, v, c) y = Add(a, b) }",
        w=weight(8, 8, seed=1),
        v=weight(8, 8, seed=2),
        c=normal(8),
    )
    case = Case(model, {"x": normal(32, 8), "state": np.zeros((32, 8), np.float32)})
    plan = case.calibrated()
    state, kernel, bias = plan.operations["B"].inputs
    assert (state.state, kernel.state, bias.state) == (State.FP32, State.ACTIVATED, State.FP32)
    assert "no calibration sample" in state.reason
    feed = case.feed | {"state": normal(len(case.feed["x"]), 8, std=10)}
    np.testing.assert_allclose(run(case.exported(plan), feed)[0], run(model, feed)[0], atol=0.3)


def exact_divergence(values, clip, levels, cells=2048):
    """The textbook computation, on the values themselves."""
    mass, edges = np.histogram(values[values != 0], cells, (min(values.min(), 0), values.max()))
    inside = np.flatnonzero((edges[:-1] >= -clip) & (edges[1:] <= clip * (1 + 1e-6)))
    kept = mass[inside].astype(float)
    p = kept.copy()
    p[0] += mass[: inside[0]].sum()
    p[-1] += mass[inside[-1] + 1 :].sum()
    q, level = np.zeros_like(p), np.arange(len(p)) * levels // len(p)
    for index in range(levels):
        used = (level == index) & (p > 0)
        q[used] = kept[level == index].sum() / max(used.sum(), 1)
    p, q = p / p.sum(), np.maximum(q / q.sum(), 1e-12)
    return np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0]))


@pytest.mark.parametrize("name", TENSORS)
def test_kl_agrees_with_the_computation_on_the_whole_tensor(name):
    values = TENSORS[name]
    least = min(exact_divergence(values, clip, 16) for clip in np.abs(values).max() * np.geomspace(0.05, 1, 40))
    low, high = observe("kl", values, bits=4)
    assert exact_divergence(values, max(-low, high), 16) <= 1.15 * least
