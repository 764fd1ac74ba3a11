import dataclasses
import itertools
import json
import re

import numpy as np
import pytest
import yaml

import quantmill
from quantmill.backends import backend_of
from quantmill.data import Batch
from quantmill.errors import InputError
from quantmill.metrics.accuracy import Accuracy
from quantmill.metrics.comparison import score_drop
from quantmill.ort_session import open_session, runner_of
from quantmill.settings import CalibrationSettings, GateSettings, Override, RefineSettings, Settings
from quantmill.stages.search import costs, latency_costs
from quantmill.stages.search.gate_search import meet_gates
from quantmill.stages.search.held_out import HeldOut, _bound, unseen
from quantmill.stages.search.replanner import Replanner
from quantmill.stages.search.saturation_error import saturation_factors
from quantmill.stages.search.solver import Limit, solve
from quantmill.stages.search.space import FLOAT, START, Space
from quantmill.stages.search.spliced_text import spliced
from tests.support.models import (
    Case,
    images,
    layer_stack,
    model_from,
    normal,
    residual_cnn,
    run,
    sqnr_db,
    target_of,
    token_ids,
    transformer,
    weight,
)

PLAIN = dict(calibration="minmax", refine="none")


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr("quantmill.stages.verify.stopwatch._MAX_ROUNDS", 5)


def rows(count=256, seed=0, width=64):
    return {"h0": normal(count, width, seed=seed)}


def unseen_db(model, result, feed, optimize=True):
    return sqnr_db(run(model, feed)[0], run(result.model_path, feed, optimize)[0])


def saved(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def plan_of(folder):
    return {entry["name"]: entry["precision"] for entry in saved(folder)["overrides"]}


def space_of(case, precisions, **settings):
    settings = Settings(target=target_of(case.target), precision=case.precision, **settings)
    return Space(Replanner(case.calibrated(), settings, case.data, "cpu"), settings, precisions), settings


def test_the_default_widens_just_the_activations_that_ruin_the_model_and_says_which(tmp_path):
    model = layer_stack(outliers=[1, 4])
    ruined = quantmill.quantize(model, rows(), output_dir=tmp_path / "off", search__floor_db=None, **PLAIN)
    mended = quantmill.quantize(model, rows(), output_dir=tmp_path / "on", **PLAIN)
    assert unseen_db(model, ruined, rows(seed=1)) < 15 and unseen_db(model, mended, rows(seed=1)) > 25
    assert any("M1, M4 to w8a16." in note for note in mended.notes)
    assert mended.metrics["changed_layers"] == 2 and mended.metrics["size_ratio"] > 3


@pytest.mark.parametrize("gate", [dict(gate__max_size_mb=10), dict(gate__min_sqnr_db=20)])
def test_a_gate_leaves_the_fallback_on_and_the_run_records_it(gate, tmp_path):
    model = layer_stack(outliers=[1, 4])
    plain = quantmill.quantize(model, rows(), output_dir=tmp_path / "plain", **PLAIN)
    gated = quantmill.quantize(model, rows(), output_dir=tmp_path / "gated", **PLAIN, **gate)
    assert gated.model_path.read_bytes() == plain.model_path.read_bytes()
    recorded = json.loads((tmp_path / "gated" / "encodings.json").read_text())["fallback"]
    assert recorded == {"M1": "w8a16", "M4": "w8a16"}


def test_the_fallback_blames_no_override_and_claims_no_shortfall_that_there_was_not(tmp_path):
    model, settings = layer_stack(outliers=[1]), PLAIN | dict(target="onnxruntime-avx2", output_dir=tmp_path)
    notes = " ".join(quantmill.quantize(model, rows(), **settings).notes)
    assert "M1 to float" in notes and "under the floor" in notes
    assert "override" not in notes + (tmp_path / "encodings.json").read_text()
    before = float(re.search(r"SQNR was (\S+) dB", notes)[1])
    notes = " ".join(quantmill.quantize(model, rows(), search__floor_db=before - 0.1, **settings).notes)
    assert "too near" in notes and "under the floor" not in notes


def test_widening_leaves_most_layers_on_integer_kernels_and_says_when_that_is_not_enough(tmp_path):
    result = quantmill.quantize(layer_stack(outliers=range(5)), rows(), output_dir=tmp_path, **PLAIN)
    assert result.metrics["changed_layers"] <= 2
    assert any("cannot reach 20 dB" in warning for warning in result.warnings)


def test_widening_keeps_70_percent_of_the_weights_in_8_bits(tmp_path):
    settings = PLAIN | dict(target="onnxruntime-avx2", output_dir=tmp_path)  # It has only float to widen to.
    assert quantmill.quantize(layer_stack(outliers=[1]), rows(), **settings).metrics["sqnr_db"] > 20
    assert quantmill.quantize(layer_stack(outliers=[1, 4]), rows(), **settings).metrics["changed_layers"] <= 1


@pytest.mark.parametrize("settings", [dict(precision="w4a8"), dict(verify="none")])
def test_nothing_falls_back_under_8_bits_or_with_nothing_judged(settings, tmp_path):
    result = quantmill.quantize(layer_stack(outliers=[1]), rows(64), output_dir=tmp_path, **PLAIN, **settings)
    assert "changed_layers" not in result.metrics


@pytest.mark.parametrize(
    ("kind", "target"), [("cnn", "onnxruntime"), ("cnn", "tensorrt"), ("text", "onnxruntime"), ("text", "qnn")]
)
def test_a_gate_above_the_default_is_met_and_the_saved_plan_gives_the_same_file(kind, target, tmp_path):
    model, make = (residual_cnn(), images) if kind == "cnn" else (transformer(), token_ids)
    arrays, other = make(256), make(320)
    settings = dict(target=target, calibration="minmax", refine="gptq", verify="auto")
    other = {name: array[-64:] for name, array in other.items()}
    fused = target == "onnxruntime"  # The other files are not made for its x86 kernels.
    gate = unseen_db(model, quantmill.quantize(model, arrays, output_dir=tmp_path, **settings), other, fused) + 3
    found = quantmill.quantize(model, arrays, output_dir=tmp_path, search="auto", gate__min_sqnr_db=gate, **settings)
    assert unseen_db(model, found, other, fused) > gate
    config, settings = saved(tmp_path), settings | dict(verify="none", search__floor_db=None)
    assert config["search"]["method"] == "none" and config["overrides"]
    again = quantmill.quantize(model, arrays, output_dir=tmp_path / "again", overrides=config["overrides"], **settings)
    assert again.model_path.read_bytes() == found.model_path.read_bytes()


def test_a_size_gate_is_filled_and_its_bits_go_where_they_matter(tmp_path):
    text = """g (float[N,128] x) => (float[N,128] y) {
        a = MatMul(x, w0)  b = MatMul(x, w1)  c = MatMul(x, w2)  d = MatMul(x, w3)  y = Sum(a, b, c, d)
    }"""
    gains = [0.05, 1, 0.05, 1]
    model = model_from(text, **{f"w{at}": gain * weight(128, 128, seed=at) for at, gain in enumerate(gains)})
    settings = PLAIN | dict(search="auto", search__objective="size", target="qnn", output_dir=tmp_path)
    result = quantmill.quantize(model, {"x": normal(64, 128)}, gate__max_size_mb=0.06, **settings)
    assert {name for name, precision in plan_of(tmp_path).items() if precision == "w4a8"} == {"A", "C"}
    assert result.metrics["size_mb"] <= 0.06


@pytest.mark.slow
def test_the_search_comes_within_5_percent_of_the_smallest_of_all_plans(tmp_path):
    case = Case(layer_stack(outliers=[2], depth=4), rows(512), target="openvino")
    # With the search's own rounding, samples and margin, or chance would decide which plans meet a gate.
    space, _ = space_of(case, ["w4"], calibration=CalibrationSettings("minmax"), refine=RefineSettings("none"))
    in_float, plans = runner_of(open_session(case.proto.SerializeToString())), []
    held_out = HeldOut(unseen(case.data, 128), [case.proto.graph.output[0].name], in_float)
    for options in itertools.product([START, "w4", FLOAT], repeat=4):
        choice = {name: option for name, option in zip(space.layers, options, strict=True) if option != START}
        if set(options) != {FLOAT}:
            file = case.exported(space.replanner.with_overrides(space.overrides(choice)))
            plans.append(
                (held_out.evaluate(backend_of(target_of("openvino")).open(file, 1)).safe_sqnr_db, file.stat().st_size)
            )
    for gate in (15, 21, 24, 30):
        best = min(size for reached, size in plans if reached >= gate)
        settings = PLAIN | dict(target="openvino", search="auto", search__objective="size", gate__min_sqnr_db=gate)
        result = quantmill.quantize(case.proto, case.arrays, output_dir=tmp_path, **settings)
        assert result.model_path.stat().st_size <= 1.05 * best


def test_a_search_for_speed_says_so_where_the_runtime_is_missing():
    case = Case(layer_stack(depth=2), rows(64), target="qnn")
    settings = Settings(target=target_of("qnn"), gate=GateSettings(min_speedup=2))
    with pytest.raises(InputError, match=r"placement\.search"):
        meet_gates(Replanner(case.calibrated(), settings, case.data, "cpu"), settings, None, case.data, "cpu")


def test_the_margin_is_wide_only_where_a_few_samples_hold_the_error():
    samples = unseen(Case(layer_stack(depth=1), rows(512)).data, 128)
    held_out = HeldOut(samples, ["h0"], lambda feed: feed)

    def margin(loud_share):
        def noisy(feed):
            is_loud = feed["h0"][:, :1] > np.quantile(rows(512)["h0"], 1 - loud_share)
            return {"h0": feed["h0"] + np.where(is_loud, 0.1, 0.01) * feed["h0"][:, ::-1]}

        accuracy = held_out.evaluate(noisy)
        return accuracy.sqnr_db - accuracy.safe_sqnr_db

    assert 0.25 <= margin(1) < 1 and 5 < margin(0.1) <= 8


@pytest.mark.parametrize(("sqnr_db", "changed", "has_margin"), [(35, 1, False), (25, 1, True), (35, 12, True)])
def test_a_drop_needs_a_margin_unless_it_is_chance_in_a_faithful_model(sqnr_db, changed, has_margin):
    logits, scorers = np.eye(2, dtype=np.float32)[np.zeros(200, int)], (Accuracy("y", True), Accuracy("y", True))
    for scorer, wrong in zip(scorers, (0, changed), strict=True):
        scorer.update({"y": np.concatenate([1 - logits[:wrong], logits[wrong:]])}, Batch({}, np.zeros(200, int), 200))
    drop, bound = score_drop(*scorers).points, _bound(score_drop(*scorers), sqnr_db)
    assert drop == pytest.approx(changed / 2) and (bound > drop) == has_margin


def test_spliced_text_is_new_and_keeps_each_length_and_last_token():
    text = """g (int64[N,6] ids, int64[N,6] mask) => (float[N,6] y) {
        e = Gather(table, ids)  m = Cast<to=1>(mask)  y = Mul(e, m)
    }"""
    lengths = np.random.default_rng(0).integers(3, 7, (64, 1))
    arrays = {"ids": np.arange(64 * 6).reshape(64, 6), "mask": (np.arange(6) < lengths).astype(np.int64)}
    samples = dataclasses.replace(Case(model_from(text, table=normal(384)), arrays).data.fit, mask=("mask", 1))
    before, after = (next(each.batches()).inputs for each in (samples, spliced(samples)))
    changed, lengths = before["ids"] != after["ids"], before["mask"].sum(1, keepdims=True)
    assert changed[:, 0].all() and not changed[np.arange(6) >= lengths // 2].any()
    assert np.array_equal(after["mask"], before["mask"])
    assert spliced(Case(residual_cnn(), images()).data.fit) is None


def test_a_stated_margin_replaces_the_estimated_one(tmp_path):
    settings = PLAIN | dict(search="auto", search__objective="size", gate__min_sqnr_db=5, output_dir=tmp_path)
    model = layer_stack(depth=3)
    loose, tight = (quantmill.quantize(model, rows(), search__margin_db=db, **settings).metrics for db in (0, 22))
    assert loose["sqnr_db"] < 25 < tight["sqnr_db"] and loose["size_mb"] < tight["size_mb"]


def test_the_solver_agrees_with_trying_every_choice():
    space, _ = space_of(Case(residual_cnn(), images()), ["w4a8"])
    choices = [dict(zip(space.columns, options, strict=True)) for options in itertools.product(*space.columns.values())]
    vectors = np.array([space.vector(each) for each in choices if any(each[name] != FLOAT for name in space.layers)])
    for seed in range(10):
        objective, errors = np.random.default_rng(seed).random((2, space.width))
        most = np.quantile(vectors @ errors, 0.2)
        found = space.vector(solve(space, objective, [Limit(errors, most)]))
        assert found @ objective == pytest.approx((vectors @ objective)[vectors @ errors <= most].min(), rel=3e-3)
    assert solve(space, objective, [Limit(errors, 0.99 * (vectors @ errors).min())]) is None


def test_a_rounding_between_two_convs_stays_until_both_are_widened_and_an_island_pays_for_conversions():
    text = "g (float[N,3,8,8] x) => (float[N,4,8,8] y) { a = Conv(x, w0)  b = Conv(a, w1)  y = Conv(b, w2) }"
    space, _ = space_of(
        Case(model_from(text, w0=weight(8, 3, 1, 1), w1=weight(8, 8, 1, 1), w2=weight(4, 8, 1, 1)), images()), []
    )

    def rounded_and_converted(*floats):
        flags = space.vector(dict.fromkeys(floats, FLOAT))[len(space.picks) :].reshape(2, -1)
        return [{item.tensor for item, flag in zip(space.junctions, row, strict=True) if flag} for row in flags]

    assert rounded_and_converted() == [{"a", "b", "y"}, set()]
    assert rounded_and_converted("B") == [{"a", "b", "y"}, {"a", "b"}]
    assert rounded_and_converted("A", "B") == [{"b", "y"}, {"b"}]


@pytest.mark.parametrize(("model", "arrays"), [(residual_cnn, images), (transformer, token_ids)])
def test_the_runtimes_kernels_are_traced_to_their_layers(model, arrays, monkeypatch):
    case, matches, match = Case(model(), arrays()), [], latency_costs._longest_match
    space, settings = space_of(case, ["w8"])
    monkeypatch.setattr(latency_costs, "_longest_match", lambda *names: matches.append(match(*names)) or matches[-1])
    profiler = latency_costs._Profiler(space, costs.Work(space, case.data.select, "cpu"), settings, case.feed)
    for plan in (None, *space.plans.values()):
        matches.clear()
        profiler.by_layer(plan)
        assert set(matches) >= set(space.layers)


def test_gates_that_conflict_give_the_nearest_plan_and_name_the_obstacle(tmp_path):
    settings = PLAIN | dict(search="auto", search__objective="size", output_dir=tmp_path)
    with pytest.raises(quantmill.GateError, match=r"^gate.min_sqnr_db=90 is missed[^\n]*$") as miss:
        quantmill.quantize(layer_stack(), rows(64), gate__min_sqnr_db=90, gate__max_size_mb=0.05, **settings)
    assert any("would break gate.max_size_mb" in warning for warning in miss.value.result.warnings)
    with pytest.raises(quantmill.GateError) as miss:
        quantmill.quantize(layer_stack(), rows(64), gate__max_size_mb=0.001, **settings)
    assert set(plan_of(tmp_path).values()) == {"w4a8"} and len(plan_of(tmp_path)) == 6
    assert any("The smallest takes" in warning for warning in miss.value.result.warnings)


def test_a_drop_is_searched_on_the_labels_of_the_data_and_never_on_the_evaluation(tmp_path):
    model = layer_stack(outliers=[3])
    data, held = (arrays | {"labels": run(model, arrays)[0].argmax(1)} for arrays in (rows(512), rows(512, seed=1)))
    settings = PLAIN | dict(search="auto", search__objective="size", gate__max_drop=5, output_dir=tmp_path)
    first = quantmill.quantize(model, data, eval=held, **settings).model_path.read_bytes()
    assert json.loads((tmp_path / "metrics.json").read_text())["score"] >= 95 and "M3" in plan_of(tmp_path)
    noise = {"h0": 5 * held["h0"][:16], "labels": np.arange(16)}
    with pytest.raises(quantmill.GateError, match="near chance") as miss:
        quantmill.quantize(model, data, eval=noise, **settings)
    assert miss.value.result.model_path.read_bytes() == first
    with pytest.raises(quantmill.InputError, match=r"needs labels in data\.path"):
        quantmill.quantize(model, rows(), eval=held, **settings)


def test_the_users_overrides_stand(tmp_path):
    settings = PLAIN | dict(search="auto", search__objective="size", search__floor_db=5, output_dir=tmp_path)
    kept = [dict(name="M0", precision="float"), dict(name="M1", precision="w8a8", late=True)]
    quantmill.quantize(layer_stack(), rows(64), overrides=kept, **settings)
    assert plan_of(tmp_path) == {"M0": "float", "M1": "w8a8"} | {f"M{index}": "w4a8" for index in range(2, 6)}


def test_a_late_override_keeps_the_other_layers_roundings_and_drops_its_own():
    case = Case(residual_cnn(), images())
    refined = case.calibrated()
    refined.tuned = {
        name: refined.variable(value).value * 1.01 for name, value in case.model.ir.graph.initializers.items()
    }
    settings = Settings(target=target_of("onnxruntime"), overrides=[Override("C2", late=True)])
    plan = Replanner(refined, settings, case.data, "cpu").with_overrides()
    assert set(plan.tuned) == {"w1", "b1", "w3", "b3"} and "C2" not in plan.operations
    assert plan.operations["R1"].outputs[0].scale == refined.operations["R1"].outputs[0].scale


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(search="auto", search__floor_db=None), "something to meet"),
        (dict(search__objective="sise"), "size"),
        (dict(search__floor_db=np.inf), "finite"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(settings, message, tmp_path):
    with pytest.raises(quantmill.InputError, match=message):
        quantmill.quantize(layer_stack(), rows(), output_dir=tmp_path, **settings)


def test_the_estimate_of_saturation_is_that_of_summing_neighbours_in_16_bits():
    weights = np.where(normal(16, 8) > -1, 1, -1).astype(np.float32) * (1 + normal(16, 8, seed=1, std=0.1))
    arrays = {"x": np.abs(normal(64, 16))}
    model = model_from("g (float[N,16] x) => (float[N,8] y) { y = MatMul(x, w) }", w=weights)
    case = Case(model, arrays, "onnxruntime-vnni")
    plan, rows = case.calibrated(), next(case.data.select.batches()).inputs["x"]
    step, steps = (config.scale.numpy() for config in plan.operations["Y"].inputs)
    codes = np.round(weights / steps).clip(-128, 127)
    pairs = (np.round(rows / step).clip(0, 255)[:, :, None] * codes).reshape(8, 8, 2, 8).sum(2)
    cut = (pairs - pairs.clip(-(2**15), 2**15 - 1)).sum(1) * step * steps
    expected = 1 + np.square(cut).sum() / np.square(rows @ (codes * steps - weights)).sum()
    assert expected > 10
    assert saturation_factors(plan, case.data.select, "cpu") == {"Y:in1": pytest.approx(expected, rel=1e-3)}


def test_the_floor_is_for_the_output_itself_and_not_for_its_logits(tmp_path):
    text = """g (float[N,64] h0) => (float[N,64] y) {
        p = Add(h0, outlier)  a = MatMul(p, w0)  b = MatMul(a, w1)  c = MatMul(b, w2)  s = Add(c, level)  y = Softmax(s)
    }"""
    weights = {f"w{index}": weight(64, 64, seed=index) for index in range(3)}
    weights["w0"][0] = 0
    model = model_from(text, outlier=np.float32([300] + [0] * 63), level=np.float32(100), **weights)
    result = quantmill.quantize(model, rows(), output_dir=tmp_path, calibration="minmax", refine="bias_correction")
    assert result.metrics["changed_layers"] == 1 and unseen_db(model, result, rows(seed=1)) > 20


def test_text_that_hides_the_error_is_judged_spliced(tmp_path):
    """Each training row repeats its token, and only rows that mix tokens leave the calibrated range."""
    text = """g (int64[N,2] ids) => (float[N,64] y) <int64 zero = {0}, int64 one = {1}> {
        left = Gather<axis=1>(ids, zero)  right = Gather<axis=1>(ids, one)  same = Equal(left, right)
        mixed = Not(same)  flag = Cast<to=7>(mixed)  shift = Gather(shifts, flag)  e = Gather(table, left)
        p = Add(e, shift)  a = MatMul(p, w0)  b = MatMul(a, w1)  y = MatMul(b, w2)
    }"""
    weights = {f"w{index}": weight(64, 64, seed=index) for index in range(3)}
    shifts = np.zeros((2, 64), np.float32)
    shifts[1] = normal(64, std=30)
    model = model_from(text, table=normal(256, 64), shifts=shifts, **weights)
    settings = dict(calibration="minmax", refine="none", target="qnn", output_dir=tmp_path)
    result = quantmill.quantize(model, {"ids": np.arange(256).repeat(2).reshape(-1, 2)}, **settings)
    assert result.metrics["sqnr_db"] > 30 and "changed_layers" in result.metrics
