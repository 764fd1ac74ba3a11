import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import yaml

import quantmill
from quantmill.backends.qdq.versions import newest_loadable_opset
from quantmill.example import write_example
from quantmill.inspection import describe_model
from quantmill.pipeline import outputs
from quantmill.settings import Settings, build, choice
from tests.support.models import images, model_from, normal, residual_cnn, run, sqnr_db, warnings_on_accuracy, weight


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    write_example(folder)
    return folder


def test_the_public_names():
    assert {name: getattr(quantmill, name).__name__ for name in quantmill.__all__} == {
        name: name
        for name in (
            *("GateError", "InputError", "LSQDelegator", "OperationQuantizationConfig", "PACTFakeQuantize"),
            *("QuantableVariable", "Result", "TensorQuantizationConfig", "TorchExecutor", "TorchQuantizeDelegate"),
            *("VerificationError", "quantize"),
            *("Backend", "Kernel", "Plan", "Policy", "State", "export", "load_plan", "prepare", "register_op"),
        )
    }


@pytest.mark.slow
def test_it_runs_without_the_pipelines_packages(example, tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["prefect", "hydra", "omegaconf", "mlflow", "PIL", "sklearn", "scipy", "pyarrow"]))
import quantmill
quantmill.quantize({str(example / "model.onnx")!r}, {str(example / "data.npz")!r}, calibration="minmax", output_dir=".",
    target="onnxruntime-avx2")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    by_the_clock = "The quantized model is", "The latency cannot"
    said = [line for line in done.stderr.splitlines() if not line.startswith(by_the_clock)]
    assert (done.returncode, done.stdout, said) == (0, "", [])
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "config.yaml",
        "encodings.json",
        "metrics.json",
        "model.onnx",
        "report.html",
    ]


def test_the_figures_are_those_of_the_exported_file(example, tmp_path):
    result = quantmill.quantize(
        example / "model.onnx", example / "data.npz", eval=example / "eval.npz", output_dir=tmp_path
    )
    held_out = np.load(example / "eval.npz")
    before, after = (run(path, {"image": held_out["image"]})[0] for path in (example / "model.onnx", result.model_path))
    expected = {
        "sqnr_db": sqnr_db(before, after),
        "cosine": np.sum(before * after) / np.linalg.norm(before) / np.linalg.norm(after),
        "agreement": 100 * np.mean(before.argmax(1) == after.argmax(1)),
        "float_score": 100 * np.mean(before.argmax(1) == held_out["labels"]),
        "score": 100 * np.mean(after.argmax(1) == held_out["labels"]),
        "size_ratio": (example / "model.onnx").stat().st_size / result.model_path.stat().st_size,
        "speedup": result.metrics["float_latency_ms"] / result.metrics["latency_ms"],
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert json.loads((tmp_path / "metrics.json").read_text()) == result.metrics


@pytest.mark.slow
def test_at_four_bits_lsq_and_pact_each_beat_calibration_on_unseen_digits(example, tmp_path):
    def sqnr(method):
        paths = dict(model=example / "model.onnx", data=example / "data.npz", eval=example / "eval.npz")
        settings = dict(target="academic", precision="w4a4", refine="none", train=method, train__steps=100)
        return quantmill.quantize(**paths, **settings, output_dir=tmp_path).metrics["sqnr_db"]

    assert min(sqnr("lsq"), sqnr("pact")) > sqnr("none") + 3


def test_it_takes_a_module(tmp_path):
    torch.manual_seed(0)
    module, data = (
        torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)),
        normal(160, 16),
    )
    path = quantmill.quantize(module, data, output_dir=tmp_path).model_path
    result = run(path, {onnx.load(path).graph.input[0].name: data})[0]
    assert sqnr_db(module(torch.from_numpy(data)).detach(), result) > 30


def test_settings_as_names_maps_and_single_keys(tmp_path):
    settings = dict(calibration__percentile=99.9, calibration="percentile", train={"method": "pact", "steps": 2})
    quantmill.quantize(residual_cnn(), images(), output_dir=tmp_path, **settings)
    saved = build(Settings, yaml.safe_load((tmp_path / "config.yaml").read_text()))
    assert (saved.calibration.method, saved.calibration.percentile) == ("percentile", 99.9)
    assert (saved.train.method, saved.train.steps, saved.target.name) == ("pact", 2, "onnxruntime")


def test_numpy_values_are_settings_like_any_other(tmp_path):
    text = "g (float[N,16] x, float[16] gain) => (float[N,16] y) { h = MatMul(x, w) y = Mul(h, gain) }"
    settings = dict(seed=np.int64(3), gate__min_sqnr_db=np.float32(5), data__fill={"gain": np.ones(16, np.float32)})
    quantmill.quantize(model_from(text, w=weight(16, 16)), normal(64, 16), output_dir=tmp_path, **settings)
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (saved["seed"], saved["data"]["fill"]) == (3, {"gain": [1.0] * 16})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(calibraton="mse"), "Did you mean calibration"),
        (dict(train="lqs"), "Did you mean lsq"),
        (dict(train__step=3), "Did you mean steps"),
        (dict(train__steps="many"), "whole number"),
        (dict(precision="w4a4"), "which runs w8a8, "),
        (dict(precision__bits=4), "precision"),
        (dict(device="cuda:99"), "CUDA devices"),
        (dict(export__opset=newest_loadable_opset() + 1), "loads none above"),
        (dict(data__fill={"x": object()}), "data.fill.x cannot be"),
        (dict(target={"name": "chip"}), "lists no precisions"),
        (dict(target={"precisions": ["w8a8"], "rules": [{"ops": ["conv"], "ports": ["weight"]}]}), "mean Conv"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(quantmill.InputError, match=message):
        quantmill.quantize(residual_cnn(), images(), output_dir=tmp_path, **settings)


def test_the_float_model_is_never_overwritten(tmp_path):
    onnx.save(residual_cnn(), tmp_path / "model.onnx")
    with pytest.raises(quantmill.InputError, match="overwrite the float model"):
        quantmill.quantize(tmp_path / "model.onnx", images(), output_dir=tmp_path)


def test_a_tilde_means_home_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    onnx.save(residual_cnn(), tmp_path / "model.onnx")
    with pytest.raises(quantmill.InputError, match="overwrite the float model"):
        quantmill.quantize("~/model.onnx", images(), output_dir="~")


def test_the_weights_of_a_renamed_float_model_are_never_replaced(tmp_path):
    external = dict(save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    onnx.save(residual_cnn(), tmp_path / "float.onnx", **external)
    with pytest.raises(quantmill.InputError, match="the float model's weights"):
        quantmill.quantize(tmp_path / "float.onnx", images(), output_dir=tmp_path)


def test_a_full_disk_leaves_earlier_outputs_whole(tmp_path, monkeypatch):
    quantmill.quantize(residual_cnn(), images(), output_dir=tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(outputs.shutil, "copyfile", fail)
    with pytest.raises(quantmill.InputError, match="No space left"):
        quantmill.quantize(residual_cnn(), images(), precision="w4a8", output_dir=tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_poor_result_says_so_and_names_the_layer_at_fault(tmp_path):
    sizes = np.float32([1e4] + [1] * 15)
    text = "g (float[N,16] x) => (float[N,16] y) { a = MatMul(x, w) wide = Mul(a, sizes) y = MatMul(wide, v) }"
    model = model_from(text, w=weight(16, 16), sizes=sizes, v=weight(16, 16, seed=1) / sizes[:, None])
    result = quantmill.quantize(model, normal(160, 16), refine="none", search__floor_db=None, output_dir=tmp_path)
    (warning,) = warnings_on_accuracy(result)
    assert "under the 20 dB" in warning and "the layers that add most are Y (100%)." in warning


def test_what_stays_float_is_listed_with_its_reason(tmp_path):
    result = quantmill.quantize(residual_cnn(), images(), overrides=[{"name": "C2"}], output_dir=tmp_path)
    assert "In float, as an override keeps it in float: C2." in result.notes
    others = json.loads((tmp_path / "encodings.json").read_text())["others"]
    assert {"name": "C2", "platform": "float", "reason": "an override keeps it in float"} in others


def test_inspect_needs_no_data_even_if_made_up_inputs_do_not_run(tmp_path):
    text = "g (float[N,K] x) => (float[M,4] y) { r = Reshape(x, shape) h = MatMul(r, w) y = Tanh(h) }"
    onnx.save(model_from(text, shape=np.int64([-1, 7]), w=weight(7, 4)), tmp_path / "m.onnx")
    text = describe_model(
        str(tmp_path / "m.onnx"), build(Settings, {"target": choice("target", "onnxruntime")}), tmp_path
    )
    assert "1 MatMul   quantized: 8-bit weights, 8-bit inputs" in text
    assert "1 Tanh     float: the onnxruntime target has no integer form of this op" in text
    assert "x: float32[N, K]" in text and "data.path=samples.npz" in text


@pytest.mark.parametrize("part", ["data", "eval"])
def test_one_token_id_out_of_range_is_bad_input(tmp_path, part):
    text = "g (int64[N,4] x) => (float[N,4,16] y) { e = Gather(table, x) y = MatMul(e, w) }"
    model = model_from(text, table=normal(20, 16), w=weight(16, 16))
    parts = {name: np.random.default_rng(seed).integers(0, 20, (64, 4)) for seed, name in enumerate(["data", "eval"])}
    parts[part][40, 0] = 20
    with pytest.raises(quantmill.InputError, match="cannot run one of the samples"):
        quantmill.quantize(model, **parts, output_dir=tmp_path)


@pytest.mark.parametrize(("part", "index"), [("data", 40), ("eval", 40), ("eval", 0)])
def test_one_sample_that_is_too_long_is_bad_input(tmp_path, part, index):
    text = "g (float[N,L,16] x) => (float[N,L,16] y) { placed = Add(x, positions) y = MatMul(placed, w) }"
    model = model_from(text, positions=normal(4, 16), w=weight(16, 16))
    parts = {name: list(normal(64, 4, 16, seed=seed)) for seed, name in enumerate(["data", "eval"])}
    parts[part][index] = normal(5, 16)
    with pytest.raises(quantmill.InputError, match=r"cannot run one of the samples, in a batch of x \[1, 5, 16\]"):
        quantmill.quantize(model, **parts, output_dir=tmp_path)


def test_a_float_model_that_gives_only_nans_is_not_called_exact_in_silence(tmp_path):
    text = "g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) l = Log(h) y = MatMul(l, w) }"
    result = quantmill.quantize(model_from(text, w=weight(16, 16)), normal(64, 16), output_dir=tmp_path)
    assert any("cannot be verified" in warning for warning in result.warnings)


@pytest.mark.parametrize("gate", ["min_sqnr_db", "max_drop"])
def test_a_float_model_that_gives_only_nans_meets_no_gate_on_accuracy(tmp_path, gate):
    text = "g (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w) l = Log(h) y = MatMul(l, w) }"
    samples = {"x": -np.abs(normal(64, 16)), "labels": np.arange(64) % 16}
    with pytest.raises(quantmill.GateError, match=f"{gate}=1 is missed: .* could not be measured"):
        quantmill.quantize(model_from(text, w=np.abs(weight(16, 16))), samples, gate={gate: 1}, output_dir=tmp_path)


def test_a_grouped_conv_transpose_keeps_a_float_bias_beside_scales_by_channel(tmp_path):
    text = "g (float[N,4,8,8] x) => (float[N,6,9,9] y) { y = ConvTranspose<group=2>(x, w, b) }"
    rule = {"ops": ["ConvTranspose"], "ports": ["input", "weight", "bias", "output"]}
    target = {"name": "chip", "precisions": ["w8a8"], "weights": {"per_channel": True}, "rules": [rule]}
    model = model_from(text, w=weight(4, 3, 2, 2), b=normal(6))
    assert quantmill.quantize(model, normal(64, 4, 8, 8), target=target, output_dir=tmp_path).metrics["sqnr_db"] > 30
