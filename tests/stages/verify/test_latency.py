"""What is said of given timings and sizes. Nothing here depends on how long anything takes."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import quantmill
from quantmill.backends import backend_of
from quantmill.pipeline.gates import missed_gates
from quantmill.settings import GateSettings
from quantmill.stages.verify import stopwatch
from quantmill.stages.verify.latency import speed_advice, timing_findings
from quantmill.stages.verify.stopwatch import Timing, time_pair
from tests.support.models import Case, images, model_from, normal, residual_cnn, target_of, weight


def rounds(speedup, noise=0.02, count=200, float_ms=0.01):
    return [float_ms, float_ms / speedup] * np.random.default_rng(0).lognormal(0, noise, (count, 2))


def said(timing, target="onnxruntime"):
    return timing_findings(timing, backend_of(target_of(target)), lambda: "Its time goes to Conv. ")


@pytest.mark.parametrize(
    ("timing", "expected"),
    [
        (Timing(rounds(1.3)), []),
        (Timing(rounds(0.47)), ["slower than float on this machine (0.47x its speed). Its time goes to Conv."]),
        (Timing(rounds(0.98)), ["slower than float"]),
        (Timing(rounds(1.005)), ["not measurably faster than float"]),
        (Timing(rounds(1, noise=0.8, count=15)), ["cannot be trusted, as the timings scatter"]),
        (Timing(rounds(0.1, noise=0.8, count=15)), ["cannot be trusted", "slower than float"]),
        (Timing(rounds(0.64), is_cpu_time=False, was_busy=True), ["too few free cores"]),
        (Timing(rounds(3.84), is_cpu_time=False, was_busy=True), ["With verify.threads=1"]),
    ],
)
def test_a_timing_is_called_slower_only_where_it_shows_that(timing, expected):
    assert all(part in warning for part, warning in zip(expected, said(timing).warnings, strict=True))


def test_a_simulated_target_is_not_blamed_for_this_machines_speed():
    case = Case(residual_cnn(), images(), "academic")
    advice = speed_advice(backend_of(target_of("academic")), case.exported(case.calibrated()), case.feed, 1)
    assert "only simulated here" in advice


def test_stalls_and_drift_do_not_move_the_speedup():
    times = rounds(0.98) * np.linspace(1, 1.2, 200)[:, None]
    times[np.random.default_rng(1).random(times.shape) < 0.1] *= 30
    assert Timing(times).speedup == pytest.approx(0.98, abs=0.02) and Timing(times).doubt is None


@pytest.mark.parametrize(
    ("timing", "is_met"),
    [
        (Timing(rounds(1.3)), True),
        (Timing(rounds(9, noise=0.8, count=15)), True),
        (Timing(rounds(2.2, noise=0.8, count=15)), False),
        (Timing(rounds(9), is_cpu_time=False, was_busy=True), False),
    ],
)
def test_a_doubtful_timing_meets_a_gate_only_with_its_whole_interval(timing, is_met):
    assert timing.speedup > 1.2
    assert bool(missed_gates(GateSettings(min_speedup=1.2), said(timing), 0)) != is_met


@pytest.fixture
def shared_core(monkeypatch):
    """Clocks on which every 3 ms of work are followed by 20 ms of waiting. Returns a maker of calls."""
    spent = SimpleNamespace(cpu=0.0)
    clocks = SimpleNamespace(
        thread_time=lambda: spent.cpu,
        perf_counter=lambda: spent.cpu + 0.02 * (spent.cpu // 0.003),
        thread_time_ns=time.perf_counter_ns,
    )
    monkeypatch.setattr(stopwatch, "time", clocks)
    monkeypatch.setattr(stopwatch, "_lacks_cores", lambda threads: True)
    return lambda seconds: lambda: setattr(spent, "cpu", spent.cpu + seconds)


def test_one_thread_is_timed_without_the_waits_for_its_core(shared_core):
    calls = [shared_core(0.0017), shared_core(0.0011)]
    alone, together = time_pair(calls, threads=1), time_pair(calls, threads=2)
    assert alone.medians_ms == pytest.approx([1.7, 1.1]) and alone.doubt is None
    assert together.speedup > 5 and "too few free cores" in together.doubt


def test_a_timing_ends_early_only_once_it_is_settled(shared_core):
    close = time_pair([shared_core(0.002), shared_core(0.002)], threads=1)
    settled = time_pair([shared_core(0.003), shared_core(0.001)], threads=1)
    assert settled.speedup == pytest.approx(3) and 3 * len(settled.rounds_ms) < len(close.rounds_ms)
    assert not Timing(rounds(3, noise=0.3, count=15)).is_settled


@pytest.mark.parametrize(
    ("width", "overrides", "expected"),
    [
        (128, [], None),
        (2, [], ("larger than float", "scales take more room than")),
        (128, [{"name": "H"}], ("hardly smaller than float", "stay in float")),
    ],
)
def test_a_file_that_is_no_smaller_gets_a_warning(width, overrides, expected, tmp_path):
    text = f"g (float[N,{width}] x) => (float[N,8] y) {{ h = MatMul(x, w)  t = Tanh(h)  y = MatMul(t, v) }}"
    model = model_from(text, w=weight(width, width), v=weight(width, 8))
    result = quantmill.quantize(model, normal(64, width), overrides=overrides, verify="none", output_dir=tmp_path)
    assert len(result.warnings) == bool(expected) and all(part in result.warnings[0] for part in expected or ())
