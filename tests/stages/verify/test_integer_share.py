"""The share of multiply-adds on integer kernels, and the branches that no sample reaches."""

import numpy as np
import pytest

import quantmill
from tests.support.models import Case, model_from, normal, weight

STEPS, WIDTH = 6, 16
TOKENS = normal(48, STEPS, WIDTH)
LAYER = STEPS * WIDTH * WIDTH
ATTENDING = 2 * STEPS * STEPS * WIDTH
QUICK = dict(calibration="minmax", refine="none", search__floor_db=None)
CONSTANTS = dict(
    w=weight(WIDTH, WIDTH),
    v=weight(WIDTH, WIDTH, seed=1),
    u=weight(WIDTH, WIDTH, seed=2),
    qkv=weight(WIDTH, 3 * WIDTH),
    bias=normal(3 * WIDTH),
    gates=weight(1, 3 * WIDTH, WIDTH),
    states=weight(1, 3 * WIDTH, WIDTH, seed=1),
    filters=weight(STEPS, STEPS, 3),
    one=np.int64([1]),
    three=np.int64(3),
    yes=np.bool_(True),
)


def after_a_layer(tail, opset=17, inputs=""):
    text = f"g (float[N,{STEPS},{WIDTH}] x{inputs}) => (float[N,A,B] y) {{ h = MatMul(x, w)  {tail} }}"
    used = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return model_from(text, opset, **{name: value for name, value in CONSTANTS.items() if name in used})


@pytest.mark.parametrize(
    ("tail", "opset", "work"),
    [
        ("y = com.microsoft.Attention<num_heads=2>(h, qkv, bias)", 17, 3 * LAYER + ATTENDING),
        ("y = com.microsoft.MultiHeadAttention<num_heads=2>(h, x, x)", 17, ATTENDING),
        ("y = Attention<q_num_heads=2, kv_num_heads=2>(h, x, x)", 23, ATTENDING),
        ('y = com.microsoft.FusedConv<activation="Relu", pads=[1,1]>(h, filters)', 17, STEPS * WIDTH * STEPS * 3),
        ("y = com.microsoft.FusedMatMul<transA=1>(h, x)", 17, WIDTH * WIDTH * STEPS),
        ('y = Einsum<equation="nsd,ntd->nst">(h, x)', 17, ATTENDING / 2),
        ('y = Einsum<equation="...sd,...td,...te->...se">(h, x, x)', 17, ATTENDING),
        ('y = Einsum<equation="nsd,nsd->nsd">(h, x)', 17, 0),
        (
            f"t = Transpose<perm=[1,0,2]>(h)  r = GRU<hidden_size={WIDTH}>(t, gates, states)  s = Squeeze(r, one)"
            "  y = Transpose<perm=[1,0,2]>(s)",
            17,
            6 * LAYER,
        ),
    ],
)
def test_float_work_of_every_kind_counts(tail, opset, work):
    case = Case(after_a_layer(tail, opset), {"x": TOKENS}, "onnxruntime-avx2", overrides=({"name": "Y"},))
    plan = case.calibrated()
    share = case.verified(plan, case.exported(plan)).metrics["integer_share"]
    assert share == pytest.approx(100 * LAYER / (LAYER + work))


def test_each_turn_of_a_loop_counts(tmp_path):
    model = after_a_layer("""y = Loop(three, yes, h) <body = b (int64 i, bool c, float[N,6,16] s) =>
        (bool d, float[N,6,16] t) { d = Identity(c)  m = MatMul(s, v)  t = MatMul(m, u) }>""")
    result = quantmill.quantize(model, TOKENS, overrides=[{"name": "T"}], output_dir=tmp_path, **QUICK)
    assert result.metrics["integer_share"] == pytest.approx(100 * 4 / 7)
    assert not any("reached" in warning for warning in result.warnings)


def branching(tmp_path, calibration, verification, **settings):
    model = after_a_layer(
        """y = If(cached) <
            then_branch = a () => (float[N,6,16] q) { n = Tanh(h)  o = MatMul(n, v)  p = Tanh(o)  q = MatMul(p, u) },
            else_branch = b () => (float[N,6,16] f) { e = Sin(h)  f = MatMul(e, v) }>""",
        inputs=", bool[1] cached",
    )
    data, evaluation = (
        {"x": normal(32, STEPS, WIDTH, seed=seed), "cached": np.resize(flags, (32, 1))}
        for seed, flags in enumerate([calibration, verification])
    )
    result = quantmill.quantize(model, data, eval=evaluation, output_dir=tmp_path, **QUICK | settings)
    return result.metrics.get("integer_share"), [warning for warning in result.warnings if "reached" in warning]


def test_a_branch_that_calibration_missed_is_named_and_counts_as_float(tmp_path):
    share, [warning] = branching(tmp_path, [False], [False])
    assert share == pytest.approx(50)
    assert "No calibration sample reached the then_branch of the If node 'Y' (2 layers, taken when 'cached'" in warning
    assert branching(tmp_path, [False], [False], verify="none") == (None, [warning])


def test_a_branch_that_only_verification_missed_is_named_and_counts_as_planned(tmp_path):
    share, [warning] = branching(tmp_path, [False, True], [True])
    assert share == pytest.approx(100) and warning.startswith("No verification sample reached the else_branch")
    assert branching(tmp_path, [False, True], [True, False]) == (pytest.approx(100), [])


def test_a_loop_that_never_turns_is_named(tmp_path):
    model = after_a_layer(
        """l = Loop(turns, yes, h) <body = b (int64 i, bool c, float[N,6,16] s) =>
        (bool d, float[N,6,16] t) { d = Identity(c)  m = Tanh(s)  t = MatMul(m, v) }>  y = Tanh(l)""",
        inputs=", int64 turns",
    )
    result = quantmill.quantize(model, TOKENS, data__fill={"turns": 0}, output_dir=tmp_path, **QUICK)
    assert any("reached the body of the Loop node 'L' (1 layer)" in warning for warning in result.warnings)
