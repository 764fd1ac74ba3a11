"""Layers after TopK, ArgMin, NMS or a random op: calibrated, protected and measured like any other."""

import numpy as np
import onnx
import pytest
import torch

import quantmill
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.selections import Selections
from quantmill.stages.selected_outputs import aligned
from tests.support.models import Case, model_from, normal, run, sqnr_db, weight

PLAIN = dict(calibration="minmax", refine="none", search__floor_db=None)
PICKS = {
    "topk": "top, index = TopK<axis=1>(score, four)  tiled = Tile(index, wide)  p = GatherElements<axis=1>(r, tiled)",
    "argmin": "index = ArgMin<axis=1>(score)  tiled = Tile(index, wide)  p = GatherElements<axis=1>(r, tiled)",
    "noise": "noise = RandomNormalLike<seed=1.0>(r)  p = Add(r, noise)",
}


def picker(pick, uneven=300.0):
    """The head has two features that are far larger than the rest, which one 8-bit scale cannot hold."""
    sizes = np.where(np.arange(32) < 2, uneven, 1).astype(np.float32)
    text = f"""g (float[N,8,32] x) => (float[N,K,6] y) {{
        h = MatMul(x, w)  r = Relu(h)  score = MatMul(r, s)  {PICKS[pick]}
        up = MatMul(p, u)  gate = Sigmoid(up)  act = Mul(up, gate)  y = MatMul(act, v)
    }}"""
    constants = dict(w=weight(32, 32), s=normal(32, 1), u=weight(32, 32, seed=1) * sizes)
    constants |= dict(v=weight(32, 6) / sizes[:, None], four=np.int64([4]), wide=np.int64([1, 1, 32]))
    return model_from(text, **constants)


def samples(count=192, seed=0):
    return {"x": normal(count, 8, 32, seed=seed)}


def outputs_and_indices(model, rows):
    """In the batches of the run, since a dynamic scale depends on its batch."""
    model.graph.output.append(onnx.ValueInfoProto(name="index"))
    results = [run(model, {"x": batch}) for batch in np.split(rows["x"], len(rows["x"]) // 8)]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def detector():
    text = """g (float[1,24,16] x) => (float[M,6] y) {
        corner = MatMul(x, c)  far = Add(corner, one)  boxes = Concat<axis=2>(corner, far)
        logit = MatMul(x, s)  chance = Sigmoid(logit)  scores = Transpose<perm=[0,2,1]>(chance)
        kept = NonMaxSuppression(boxes, scores, most, half, half)  index = Gather<axis=1>(kept, two)
        rows = Squeeze(x, first)  p = Gather(rows, index)  y = MatMul(p, v)
    }"""
    constants = dict(c=weight(16, 2), s=normal(16, 1), v=weight(16, 6), one=np.float32(1), half=np.float32([0.5]))
    return model_from(text, **constants, most=np.int64([24]), two=np.int64(2), first=np.int64([0]))


@pytest.mark.parametrize("pick", ["topk", "argmin"])
def test_a_head_after_a_selection_is_protected_and_both_figures_are_true(pick, tmp_path):
    model, fresh = picker(pick), samples(256, seed=1)
    result = quantmill.quantize(model, samples(), eval=fresh, output_dir=tmp_path)
    expected, chosen = outputs_and_indices(model, fresh)
    actual, own = outputs_and_indices(onnx.load(result.model_path), fresh)
    same = (chosen == own).all((1, 2))
    assert 0.5 < same.mean() < 1 and sqnr_db(expected[same], actual[same]) > 20
    assert result.metrics["held_sqnr_db"] == pytest.approx(sqnr_db(expected[same], actual[same]), abs=1)
    assert (
        result.metrics["sqnr_db"]
        == result.metrics["served_sqnr_db"]
        == pytest.approx(sqnr_db(expected, actual), abs=0.1)
    )
    assert any("decide in float: H, SCORE." in warning for warning in result.warnings) == (
        result.metrics["sqnr_db"] < 20
    )


@pytest.mark.parametrize("pick", PICKS)
def test_a_ruined_head_is_reported_and_falls_back(pick, tmp_path):
    ruined = quantmill.quantize(picker(pick), samples(), output_dir=tmp_path, **PLAIN)
    assert ruined.metrics["held_sqnr_db"] < 10
    assert any("the layers that add most are Y" in warning for warning in ruined.warnings)
    mended = quantmill.quantize(picker(pick), samples(), output_dir=tmp_path, **PLAIN | dict(search__floor_db=20))
    assert mended.metrics["held_sqnr_db"] > 20 and mended.metrics["changed_layers"] == 1


def test_the_served_outputs_decide_a_gate_and_a_search(tmp_path):
    model, settings = picker("topk", uneven=1), dict(output_dir=tmp_path, gate__min_sqnr_db=28, **PLAIN)
    with pytest.raises(quantmill.GateError) as miss:
        quantmill.quantize(model, samples(512), **settings)
    assert miss.value.result.metrics["held_sqnr_db"] > 28
    exact_scores = [{"name": "H"}, {"name": "SCORE"}]
    assert quantmill.quantize(model, samples(512), overrides=exact_scores, **settings).metrics["sqnr_db"] > 28
    assert quantmill.quantize(model, samples(512), search="auto", **settings).metrics["served_sqnr_db"] > 28


@pytest.mark.parametrize("pick", ["topk", "noise"])
@pytest.mark.parametrize("method", [dict(refine="reconstruction"), dict(train="lsq", train__steps=60)], ids=str)
def test_reconstruction_and_training_improve_the_layers_after_it(pick, method, tmp_path):
    before_head = [{"name": "H"}, *[{"name": "SCORE"}] * (pick == "topk")]
    settings = PLAIN | dict(target="academic", precision="w3a8", target__edge_bits=None, overrides=before_head)
    plain, tuned = (
        quantmill.quantize(picker(pick, uneven=1), samples(), output_dir=tmp_path, **settings | more).metrics
        for more in ({}, method)
    )
    assert tuned["held_sqnr_db"] > plain["held_sqnr_db"] + 1


@pytest.mark.parametrize(
    "method",
    [
        dict(refine="reconstruction"),
        dict(train="lsq", train__steps=20),
        dict(train="lsq", train__steps=20, train__max_minutes=60),
    ],
    ids=str,
)
def test_a_model_with_noise_gives_one_file_and_leaves_the_callers_generator(method, tmp_path):
    settings = PLAIN | dict(target="academic", precision="w3a8", target__edge_bits=None) | method
    files = []
    for callers_seed in range(2):
        with torch.random.fork_rng([]):
            before = torch.default_generator.manual_seed(callers_seed).get_state()
            result = quantmill.quantize(picker("noise", uneven=1), samples(), output_dir=tmp_path, **settings)
            assert torch.equal(torch.get_rng_state(), before)
        files.append(result.model_path.read_bytes())
    assert files[0] == files[1]


def test_a_search_keeps_what_decides_a_selection_in_float_when_nothing_else_helps(tmp_path):
    settings = dict(search="auto", search__objective="size", gate__min_sqnr_db=30, output_dir=tmp_path, **PLAIN)
    result = quantmill.quantize(picker("topk", uneven=1), samples(640), eval=samples(512, seed=1), **settings)
    assert result.plan.operations.keys() == {"UP", "Y"}


def test_a_head_after_nms_is_measured_though_the_lists_differ_in_length(tmp_path):
    rows = {"x": normal(160, 24, 16)}
    result = quantmill.quantize(detector(), rows, eval=rows, output_dir=tmp_path)
    feeds = [{"x": row[None]} for row in rows["x"]]
    assert any(len(run(detector(), feed)[0]) != len(run(result.model_path, feed)[0]) for feed in feeds)
    assert result.metrics["held_sqnr_db"] > 30 > result.metrics["served_sqnr_db"] > 10


@pytest.mark.parametrize(
    ("output", "tail", "held", "judged", "selected"),
    [
        ("int64[N,1] y", "y = ArgMax<axis=1>(h)", [], ["h"], {}),
        ("float[N,16] y", "up = Greater(h, zero) y = Where(up, h, zero)", [], ["y"], {}),
        ("float[N,16] y", "n = RandomNormalLike(h) y = Add(h, n)", ["n"], ["y"], {}),
        ("float[M] y", "f = Reshape(h, flat) k = Greater(f, zero) y = Compress(f, k)", ["k"], ["f", "y"], {"y": True}),
        ("float[N,16] y", "i = ArgMin<axis=1, keepdims=0>(h) y = Gather(w, i)", ["i"], ["h", "y"], {"y": False}),
        (
            "float[M] y",
            "d = MatMul(h, w) c = Ceil(d) a = Abs(c) t = ReduceSum(a) i = Cast<to=7>(t) s = Reshape(i, flat) "
            "z = ConstantOfShape(s) n = RandomNormalLike(z) m = ReduceMax<keepdims=0>(h) y = Add(n, m)",
            ["c", "i", "n"],
            ["d", "t", "y"],
            {},
        ),
    ],
)
def test_what_is_held_and_what_is_judged(output, tail, held, judged, selected, tmp_path):
    text = f"g (float[N,16] x) => ({output}) {{ h = MatMul(x, w) {tail} }}"
    model = model_from(text, w=weight(16, 16), flat=np.int64([-1]), zero=np.float32(0))
    graph = Case(model, {"x": normal(160, 16)}).model.ir
    assert (Selections(graph).held_names, compared_names(graph)) == (held, judged)
    assert Selections(graph).selected_outputs() == selected
    metrics = quantmill.quantize(model, normal(160, 16), output_dir=tmp_path).metrics
    assert 30 < metrics.get("held_sqnr_db", metrics["sqnr_db"]) < 60


def test_a_held_bin_that_no_longer_fits_does_not_ruin_the_figure(tmp_path):
    """A step function is used beside its argument, as in a spline, and then decides a second selection."""
    text = """g (float[N,16] x) => (float[N,16] y) {
        h = MatMul(x, w)  above = Greater(h, zero)  bin = Cast<to=7>(above)  sign = Gather(signs, bin)
        size = Mul(h, sign)  root = Sqrt(size)  best = ArgMax<axis=1, keepdims=0>(root)  row = Gather(table, best)
        y = MatMul(row, v)
    }"""
    constants = dict(w=weight(16, 16), v=weight(16, 16, seed=1), table=normal(16, 16))
    model = model_from(text, **constants, zero=np.float32(0), signs=np.float32([-1, 1]))
    metrics = quantmill.quantize(model, normal(512, 16), output_dir=tmp_path, **PLAIN).metrics
    assert metrics["held_sqnr_db"] > 25


def test_rows_of_a_list_are_matched_and_a_missing_one_counts_in_full():
    rows = normal(1, 5, 3)
    expected, actual = aligned({"y": rows}, {"y": rows[:, [3, 0, 1, 4]]}, {"y": True})
    np.testing.assert_array_equal(actual["y"], expected["y"] * np.float32([1, 1, 0, 1, 1])[:, None])
    np.testing.assert_array_equal(aligned({"y": rows}, {"y": rows[:, ::-1]}, {"y": False})[1]["y"], rows[:, ::-1])
