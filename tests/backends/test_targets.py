"""Every target at every precision, and what each demands of its file."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import quantmill
from quantmill.backends import backend_of
from quantmill.errors import InputError
from quantmill.settings import choice, choice_names
from quantmill.settings.target_file import read_target_file
from quantmill.stages.verify.latency import speed_advice
from quantmill.stages.verify.saturation import can_saturate
from tests.support.models import (
    Case,
    images,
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

NETWORKS = {"cnn": (residual_cnn, images), "transformer": (transformer, token_ids)}
PAIRS = [
    (target, precision)
    for target in choice_names("target")
    for precision in (["w8a8", "w4a4", "w4"] if target == "academic" else choice("target", target)["precisions"])
]
QUICK = dict(calibration="minmax", refine="none")
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra")


def constants(model):
    return {item.name: numpy_helper.to_array(item) for item in model.graph.initializer}


def nodes(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("target", "precision"), PAIRS)
def test_every_pair_gives_a_file_that_runs_and_passes_verification(network, target, precision):
    model, data = NETWORKS[network]
    case = Case(model(), data(), target, precision)
    plan = case.calibrated()
    path = case.exported(plan)
    onnx.checker.check_model(path, full_check=True)
    least_db = {"w4a4": 8, "w4a8": 14, "w4": 14, "w2": 4, "fp8": 20}.get(precision, 26)
    if target == "onnxruntime-vnni" and can_saturate(plan, target_of(target)):
        pytest.skip("this file is for processors with VNNI")
    # Other targets' files are not made for ONNX Runtime's fused x86 kernels.
    is_fused = target_of(target).runtime == "onnxruntime" and backend_of(target_of(target)).is_served_here()
    assert sqnr_db(run(case.proto, case.feed)[0], run(path, case.feed, optimize=is_fused)[0]) > least_db
    findings = case.verified(plan, path)
    assert findings.metrics["sqnr_db"] > least_db
    assert findings.metrics["compared_tensors"] >= 3 or precision == "fp16"
    assert not [warning for warning in findings.warnings if "End to end" in warning]
    if (
        precision.endswith("a8")
        and target.startswith(("onnxruntime", "openvino"))
        and backend_of(target_of(target)).version()
    ):
        assert findings.metrics["integer_share"] > 95


@pytest.mark.parametrize("target", ["npu-pow2", "qnn", "tensorrt"])
def test_a_run_says_what_ran_and_times_only_that(target, tmp_path):
    result = quantmill.quantize(residual_cnn(), images(), target=target, output_dir=tmp_path)
    backend = backend_of(target_of(target))
    assert result.metrics["sqnr_db"] > 30 and ("speedup" in result.metrics) == backend.can_time()
    assert (backend.version() is None) == any("did not run" in note for note in result.notes)
    assert (tmp_path / "qnn").exists() == (target == "qnn")


def test_a_precision_that_the_target_cannot_run_is_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(InputError, match="does not run on target=tensorrt, which runs w8a8, fp8, w4"):
        quantmill.quantize("missing.onnx", "missing.npz", target="tensorrt", precision="w4a8", output_dir=tmp_path)


def test_the_share_of_integer_multiply_adds_is_counted_in_the_runtime():
    case = Case(residual_cnn(), images(), overrides=({"name": "C1"},))
    plan = case.calibrated()
    first, second, head = 8 * 8 * 8 * 27, 4 * 4 * 8 * 72, 5 * 8
    share = case.verified(plan, case.exported(plan)).metrics["integer_share"]
    assert share == pytest.approx(100 * (second + head) / (first + second + head))


def test_a_file_that_is_slower_than_float_gets_a_warning_with_the_ops_at_fault():
    case = Case(residual_cnn(), images(), precision="w8a16")
    plan = case.calibrated()
    path = case.exported(plan)
    assert "3 of the 3 quantized layers in float, which costs speed: C1, C2, Y" in case.verified(plan, path).warnings[0]
    assert re.search(
        r"(uantizeLinear|float \w+) \(\d+%\)", speed_advice(backend_of(target_of("onnxruntime")), path, case.feed, 1)
    )


@needs_openvino
def test_openvino_runs_and_times_its_own_file(tmp_path):
    result = quantmill.quantize(residual_cnn(), images(), target="openvino", output_dir=tmp_path, **QUICK)
    assert result.metrics["integer_layers"] == 3 and result.metrics["integer_share"] == 100
    assert result.metrics["simulation_sqnr_db"] > result.metrics["sqnr_db"] > 30 and result.metrics["speedup"] > 0
    assert any(note.startswith("Scores and latency come from OpenVINO") for note in result.notes)


@needs_openvino
def test_openvino_reads_a_shared_weight_both_ways(tmp_path):
    text = "g (float[N,32] x) => (float[N,32] y) { a = MatMul(x, w)  r = Relu(a)  t = Transpose(w)  y = MatMul(r, t) }"
    model = model_from(text, w=weight(32, 32))
    assert (
        quantmill.quantize(model, normal(64, 32), target="openvino", output_dir=tmp_path, **QUICK).metrics["sqnr_db"]
        > 28
    )


def test_tensorrt_rounds_the_skip_input_and_leaves_nothing_between_the_conv_and_its_add():
    case = Case(residual_cnn(), images(), "tensorrt")
    model = onnx.load(case.exported(case.calibrated()))
    made_by = {output: node for node in model.graph.node for output in node.output}
    (add,), (_, conv) = nodes(model, "Add"), nodes(model, "Conv")
    assert list(add.input) == [conv.output[0], conv.input[0]] and made_by[add.input[1]].op_type == "DequantizeLinear"
    assert constants(model)[conv.input[2]].dtype == np.float32


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "precision"), [pair for pair in PAIRS if pair[0] in ("tensorrt", "onnxruntime-cuda")]
)
def test_a_gpus_runtime_runs_and_times_its_file(target, precision, tmp_path):
    if backend_of(target_of(target)).version() is None:
        pytest.skip("needs a GPU and its runtime")
    settings = dict(target=target, precision=precision, output_dir=tmp_path)
    result = quantmill.quantize(transformer(), token_ids(), **settings, **QUICK)
    assert result.metrics["sqnr_db"] > 14 and result.metrics["speedup"] > 0


def test_every_scale_of_npu_pow2_is_one_power_of_two():
    case = Case(residual_cnn(), images(), "npu-pow2")
    model = onnx.load(case.exported(case.calibrated("auto")))
    scales = [constants(model)[node.input[1]] for node in nodes(model, "DequantizeLinear")]
    assert len(scales) > 10 and all(scale.shape == () and np.log2(scale) % 1 == 0 for scale in scales)


def test_a_float_bias_beside_a_dead_channel_survives_the_runtimes_own_rounding():
    kernel = weight(4, 3, 1, 1)
    kernel[1] = 0
    text = "g (float[N,3,8,8] x) => (float[N,4,8,8] y) { y = Conv(x, w, b) }"
    case = Case(model_from(text, w=kernel, b=np.float32([0, 2, 0, 0])), images(), "qnn")
    np.testing.assert_allclose(run(case.exported(case.calibrated()), case.feed)[0][:, 1], 2, atol=0.05)


@pytest.mark.parametrize(("target", "is_spared"), [("onnxruntime", True), ("qnn", False), ("npu-pow2", False)])
def test_only_a_cpus_plan_keeps_a_light_layer_in_float_for_speed(target, is_spared, tmp_path):
    text = """g (float[N,8,32,32] x) => (float[N,8,32,32] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  s = Sin(a)  light = Conv(s, v)  t = Sin(light)
        depthwise = Conv<group=8, pads=[1,1,1,1]>(t, u)  y = Sin(depthwise)
    }"""
    model = model_from(text, w=weight(8, 8, 3, 3), v=weight(8, 8, 1, 1), u=weight(8, 1, 3, 3))
    quantmill.quantize(model, normal(64, 8, 32, 32), target=target, verify="none", output_dir=tmp_path)
    layers = {item["name"]: item for item in json.loads((tmp_path / "encodings.json").read_text())["quantized"]}
    assert [layers[name]["inputs"][0]["state"] == "fp32" for name in ("LIGHT", "DEPTHWISE")] == [is_spared] * 2


def test_the_target_in_the_docs_works_from_a_file_of_its_own(tmp_path):
    page = (Path(__file__).parents[2] / "docs/reference/targets.md").read_text(encoding="utf-8")
    (tmp_path / "my-chip.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    target = read_target_file(tmp_path / "my-chip.yaml")
    result = quantmill.quantize(residual_cnn(), images(), target=target, output_dir=tmp_path / "out", **QUICK)
    weights = [item for item in onnx.load(result.model_path).graph.initializer if len(item.dims) > 1]
    assert [item.data_type for item in weights] == [TensorProto.INT8] * 3 and result.metrics["sqnr_db"] > 30
    assert json.loads((tmp_path / "out" / "encodings.json").read_text())["target"] == "my-chip"


RULES = "rules: [{ops: [Conv], ports: [input, weight]}]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("precisions: [w8a8\nrules: []", "is not YAML.*line 2"),
        ("- w8a8", "needs the keys precisions and rules"),
        ("precisions: [int8]\n" + RULES, "'int8' is not fp8, wN or wNaM"),
        ("precisions: [w8a8]\nweight: {}\n" + RULES, "Did you mean weights"),
        ("precisions: [w8a8]\nweights: {signed: false}\n" + RULES, "cannot be negative"),
        ("precisions: [w8a8]\nweights: {limits: [1, 5]}\n" + RULES, "low <= 0 < high"),
        ("precisions: [w8a8]\nrules: [{ops: [Conv], ports: [inputs]}]", "Did you mean input"),
        ("precisions: [w8a8]\nrules: [{ops: [conv], ports: [input]}]", "Did you mean Conv"),
        ("precisions: [w4]\nrules: [{ops: [MatMul], ports: [weight], blocks: true}]", "block_size"),
    ],
)
def test_a_faulty_target_file_gets_one_message_that_names_it(text, message, tmp_path):
    if text is not None:
        (tmp_path / "chip.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"chip\.yaml.*{message}"):
        read_target_file(tmp_path / "chip.yaml")
