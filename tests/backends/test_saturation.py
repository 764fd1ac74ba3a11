"""The default file on x86 without VNNI, whose kernels add two neighbouring products in a saturating int16."""

import logging
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import quantmill
from quantmill.findings import VerificationError
from quantmill.graph.io.reader import read_model
from quantmill.numerics import PairLimit, Policy, quantize
from quantmill.ort_session import processor_saturates
from quantmill.stages.verify import saturation
from quantmill.stages.verify.rules import check_rules
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, sqnr_db, target_of

_RUN_FILES = """
import sys, numpy, onnxruntime
for path in sys.argv[1:]:
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": numpy.load(path + ".x.npy")})
    numpy.save(path + ".y.npy", result)
"""


def near_one(*shape):
    return 1 - np.abs(normal(*shape, std=0.02))


def opposed(outputs, length):
    """Full-range rows in which only the pairs (0, 1), (2, 3) and so on cancel: any other pairing overflows."""
    signs = np.sign(normal(outputs, length // 2 + 1)).repeat(2, 1) * np.resize([1, -1], length // 2 * 2 + 2)
    return (signs[:, :length] * (1 - np.abs(normal(outputs, length, std=0.002)))).astype(np.float32)


def conv(outputs, channels, taps, groups=1):
    def build(rows):
        kernel = np.moveaxis(rows(outputs, channels * int(np.prod(taps))).reshape(outputs, *taps, channels), -1, 1)
        sample, free = (channels * groups, *[6] * len(taps)), ",".join("ABC"[: len(taps)])
        sizes = ",".join(map(str, sample))
        text = f"g (float[N,{sizes}] x) => (float[N,{outputs},{free}] y) {{ y = Conv<group={groups}>(x, w) }}"
        return model_from(text, w=np.ascontiguousarray(kernel)), sample

    return build


def product(body, length, is_transposed=False, sample=()):
    def build(rows):
        sizes, weight = "".join(f"{size}," for size in sample), rows(24, length)
        text = f"g (float[N,{sizes}{length}] x) => (float[N,{sizes}24] y) {{ {body} }}"
        return model_from(text, w=weight if is_transposed else weight.T.copy()), (*sample, length)

    return build


LAYERS = {
    "conv": conv(16, 8, (3, 3)),
    "conv on RGB": conv(16, 3, (3, 3)),
    "conv on one channel": conv(8, 1, (5, 5)),
    "conv with odd channels": conv(7, 5, (3, 2)),
    "conv on six channels": conv(16, 6, (3, 3)),
    "pointwise": conv(32, 64, (1, 1)),
    "grouped": conv(12, 3, (3, 3), groups=4),
    "depthwise with a multiplier": conv(16, 1, (3, 3), groups=8),
    "conv 1d": conv(8, 5, (3,)),
    "conv 3d": conv(8, 3, (2, 3, 3)),
    "matmul": product("y = MatMul(x, w)", 1031, sample=(3,)),
    "gemm": product("y = Gemm(x, w)", 33),
    "gemm transposed": product("y = Gemm<transB=1>(x, w)", 34, is_transposed=True),
    "matmul of a transpose": product("t = Transpose(w) y = MatMul(x, t)", 17, is_transposed=True, sample=(3,)),
}


def case_of(layer, rows, **settings):
    model, sample = layer(rows)
    return Case(model, {"x": near_one(32, *sample)}, **settings)


def run_without_vnni(files):
    """`files` maps each path to its input. valgrind hides VNNI from a processor that has it."""
    if platform.machine() not in ("x86_64", "AMD64") or not (processor_saturates() or shutil.which("valgrind")):
        pytest.skip("needs x86, and valgrind to hide VNNI")
    for path, rows in files.items():
        np.save(f"{path}.x.npy", rows)
    hiding = [] if processor_saturates() else ["valgrind", "--quiet", "--tool=none"]
    subprocess.run([*hiding, sys.executable, "-c", _RUN_FILES, *files], check=True)
    return {path: np.load(f"{path}.y.npy") for path in files}


def mismatches_without_vnni(cases, method="minmax"):
    """Return the names of the cases whose fused kernels differ from the same file's float arithmetic."""
    paths = {name: case.exported(case.calibrated(method)) for name, case in cases.items()}
    results = run_without_vnni({paths[name]: case.feed["x"] for name, case in cases.items()})
    exact = {name: run(paths[name], case.feed, optimize=False)[0] for name, case in cases.items()}
    return {name for name in cases if sqnr_db(exact[name], results[paths[name]]) < 40}


def largest_code(path):
    codes = (item for item in onnx.load(path).graph.initializer if item.name.endswith("_codes"))
    return max(np.abs(onnx.numpy_helper.to_array(item).astype(int)).max() for item in codes)


def test_no_layer_saturates_by_default_and_every_one_does_at_full_range():
    cases = {
        (name, kind, target): case_of(layer, rows, target=target)
        for name, layer in LAYERS.items()
        for kind, rows, target in [
            ("alike", near_one, "onnxruntime"),
            ("opposed", opposed, "onnxruntime"),
            ("alike", near_one, "onnxruntime-avx2"),
            ("alike", near_one, "onnxruntime-vnni"),
        ]
    }
    assert mismatches_without_vnni(cases) == {(name, "alike", "onnxruntime-vnni") for name in LAYERS}


def test_no_precision_or_format_of_the_default_target_saturates():
    default = vars(target_of("onnxruntime").weights)
    target = quantmill.settings.choice("target", "onnxruntime")
    layers = {"conv": LAYERS["conv"], "matmul": product("y = MatMul(x, w)", 64, sample=(3,))}
    cases = {
        (name, precision): case_of(layer, near_one, precision=precision)
        for name, layer in layers.items()
        for precision in target["precisions"]
    }
    for change in ({"symmetric": False}, {"per_channel": False}, {"power_of_two": True}):
        cases[str(change)] = case_of(LAYERS["conv"], near_one, target=target | {"weights": default | change})
    text = "g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t) }"
    cases["summed along both axes"] = Case(model_from(text, w=opposed(16, 16) + 0.1), {"x": near_one(32, 16)})
    cases["depthwise"] = case_of(conv(16, 1, (3, 3), groups=16), near_one)
    assert not mismatches_without_vnni(cases)
    assert not mismatches_without_vnni({"dynamic": case_of(LAYERS["matmul"], near_one)}, "dynamic")


@pytest.mark.parametrize(
    ("layer", "rows", "largest"),
    [
        (LAYERS["conv"], opposed, 127),
        (LAYERS["conv on RGB"], opposed, 127),
        (LAYERS["gemm transposed"], opposed, 127),
        (conv(16, 1, (3, 3), groups=16), near_one, 127),
        (LAYERS["conv"], near_one, 64),
    ],
)
def test_weights_keep_their_full_range_where_no_pair_can_overflow(layer, rows, largest):
    case = case_of(layer, rows)
    assert largest <= largest_code(case.exported(case.calibrated())) <= largest + 1


@pytest.mark.parametrize(
    "settings",
    [
        dict(refine="gptq"),
        dict(refine="reconstruction"),
        dict(calibration="mse", refine="none"),
        dict(train="lsq", train__steps=20, train__weight_rate=2.0),
        dict(train="lsq", train__weights="adaround", train__steps=10),
    ],
    ids=str,
)
def test_methods_that_move_weights_or_scales_leave_every_pair_within_the_limit(settings, tmp_path):
    result = quantmill.quantize(residual_cnn(), images(), output_dir=tmp_path, verify="none", **settings)
    stored = {item.name: onnx.numpy_helper.to_array(item) for item in onnx.load(result.model_path).graph.initializer}
    for name in ("w1", "w2", "w3"):
        codes = np.moveaxis(stored[f"{name}_codes"].astype(int), 1, -1)
        rows = codes.reshape(len(codes), -1)
        assert 100 < np.abs(rows[:, :-1:2] + rows[:, 1::2]).max() <= 128


@pytest.mark.parametrize("shape", [(4, 6, 3), (4, 5, 3), (4, 1, 1)])
def test_clipping_changes_only_the_pairs_beyond_the_limit_and_bounds_need_none(shape):
    pairs, one = PairLimit(128, (2, 1)), torch.ones(())
    weight = torch.from_numpy(normal(*shape, std=70))
    plain, limited = (quantize(weight, one, 0 * one, Policy(pairs=item)) for item in (None, pairs))
    assert torch.equal(pairs.sums(limited), pairs.sums(plain).clamp(-128, 128))
    assert torch.equal(limited != plain, (limited != plain) & (pairs.sums(plain).abs() > 128))
    assert all(pairs.sums(side).abs().max() <= 128 + 64 * (shape[1] % 2) for side in pairs.bounds(weight))
    moved = (weight + torch.from_numpy(normal(*shape, seed=1, std=30))).clamp(*pairs.bounds(weight))
    assert pairs.sums(quantize(moved, one, 0 * one, Policy())).abs().max() <= 128


@pytest.mark.parametrize("name", ["conv on RGB", "matmul of a transpose", "gemm transposed"])
def test_verification_refuses_a_full_range_file_for_the_default_target(name):
    case = case_of(LAYERS[name], near_one, target="onnxruntime-vnni")
    with pytest.raises(VerificationError, match="neighbouring weights that sum to more than 128"):
        check_rules(read_model(case.exported(case.calibrated())), target_of("onnxruntime"))


@pytest.mark.parametrize(
    ("layer", "settings", "saturates", "warns"),
    [
        (LAYERS["gemm"], dict(target="onnxruntime-vnni"), True, True),
        (LAYERS["gemm"], dict(target="onnxruntime-vnni"), False, False),
        (LAYERS["gemm"], dict(target="onnxruntime-vnni", precision="w8a16"), True, False),
        (LAYERS["gemm"], dict(target="onnxruntime"), True, False),
        (LAYERS["gemm"], dict(target="onnxruntime-avx2"), True, False),
        (conv(16, 1, (3, 3), groups=16), dict(target="onnxruntime-vnni"), True, False),
    ],
)
def test_saturation_is_warned_of_before_calibration(layer, settings, saturates, warns, monkeypatch, caplog, tmp_path):
    def stop(*arguments, **options):
        raise InterruptedError

    monkeypatch.setattr(saturation, "processor_saturates", lambda: saturates)
    monkeypatch.setattr("quantmill.stages.calibration.collect_statistics", stop)
    model, sample = layer(near_one)
    with pytest.raises(InterruptedError), caplog.at_level(logging.WARNING, "quantmill"):
        quantmill.quantize(model, near_one(32, *sample), output_dir=tmp_path, **settings)
    assert ("no VNNI" in caplog.text and "use target=onnxruntime." in caplog.text) == warns


@pytest.mark.parametrize("rows", [near_one, opposed])
def test_the_result_warns_only_if_the_kernels_did_saturate(rows):
    case = case_of(LAYERS["gemm"], rows, target="onnxruntime-vnni")
    plan = case.calibrated()
    warnings = case.verified(plan, case.exported(plan)).warnings
    assert any("saturate" in warning for warning in warnings) == (rows is near_one and processor_saturates())
