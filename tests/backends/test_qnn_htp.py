"""Files of target=qnn in the real HTP backend."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import quantmill
from quantmill.backends import backend_of
from quantmill.errors import InputError
from tests.support.attention import encoder, padded_tokens
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, sqnr_db, target_of, weight

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs the qnn extra")
QUICK = dict(target="qnn", calibration="minmax", refine="none")
WHOLE = "The whole graph ran on the HTP backend, with no fallback to the CPU."


@pytest.mark.parametrize("mask", ["product", "where"])
def test_an_encoder_runs_whole_and_its_mask_works_though_calibration_saw_no_padding(mask, tmp_path):
    model, padded = encoder(mask), padded_tokens(8, seed=1)
    unpadded = padded_tokens(64) | {"mask": np.ones((64, 6), np.int64)}
    result = quantmill.quantize(model, unpadded, eval=padded, precision="w8a16", output_dir=tmp_path, **QUICK)
    assert result.metrics["refused_ops"] == 0 and WHOLE in result.notes and result.metrics["sqnr_db"] > 32
    assert not {"speedup", "latency_ms"} & result.metrics.keys()
    assert any(note.startswith("Scores come from QNN's HTP backend") for note in result.notes)
    op_types = {node.op_type for node in onnx.load(result.model_path).graph.node}
    assert {"Gelu", "LayerNormalization"} <= op_types and not {"Erf", "IsNaN", "Sqrt"} & op_types
    ignoring_the_mask = run(model, padded | {"mask": unpadded["mask"][:8]})[0]
    assert sqnr_db(run(model, padded)[0], ignoring_the_mask) < 20


def test_constants_whose_quantized_values_are_equal_keep_their_own_scales():
    text = "g (float[N,16] x) => (float[N,16] y) { m = MatMul(x, w)  a = Mul(m, half)  t = Tanh(a)  y = Mul(t, five) }"
    case = Case(
        model_from(text, w=weight(16, 16), half=np.float32(0.5), five=np.float32(5)), normal(64, 16), "qnn", "w8a16"
    )
    served = backend_of(target_of("qnn")).open(case.exported(case.calibrated()), 0)(case.feed)["y"]
    assert sqnr_db(run(case.proto, case.feed)[0], served) > 25


def test_each_refused_op_is_named(tmp_path):
    text = """g (float[N,16] x) => (float[N,16] y) {
        m = MatMul(x, w)  odd = Atanh(m)  plain = Gelu(odd)  y = MatMul(plain, v)
    }"""
    model = model_from(text, 20, w=weight(16, 16) / 8, v=weight(16, 16, seed=1))
    result = quantmill.quantize(model, normal(64, 16), overrides=[{"name": "PLAIN"}], output_dir=tmp_path, **QUICK)
    (warning,) = (warning for warning in result.warnings if "HTP" in warning)
    assert "'ODD' (Atanh, on the CPU)" in warning and "'PLAIN' (Gelu, in float)" in warning
    assert result.metrics["refused_ops"] == 2 and result.metrics["sqnr_db"] > 20 and WHOLE not in result.notes


def test_the_search_mixes_8_with_16_bits_and_leaves_nothing_in_float(tmp_path):
    text = """g (float[N,512] x) => (float[N,32] y) {
        a = MatMul(x, u)  r = Relu(a)  b = MatMul(r, v)  wide = Add(b, spike)  y = MatMul(wide, w)
    }"""
    last, spike = weight(32, 32), np.float32([200, *[0] * 31])
    last[0] = 0
    model = model_from(text, u=weight(32, 512).T, v=weight(32, 32, seed=2), w=last, spike=spike)
    result = quantmill.quantize(
        model, normal(160, 512), search="auto", gate__min_sqnr_db=22, output_dir=tmp_path, target="qnn", refine="none"
    )
    operations = result.plan.operations
    assert operations["A"].inputs[0].policy.bits == 8 and operations["Y"].inputs[0].policy.bits == 16
    assert not result.plan.reasons and WHOLE in result.notes


def test_shapes_are_fixed_by_a_setting(tmp_path):
    shapes = {"N": 1, "ids": [1, 6]}
    result = quantmill.quantize(encoder("where"), padded_tokens(32), model__shapes=shapes, output_dir=tmp_path, **QUICK)
    graph = onnx.load(result.model_path).graph
    sizes = [[size.dim_value for size in port.type.tensor_type.shape.dim] for port in (*graph.input, *graph.output)]
    assert sizes == [[1, 6], [1, 6], [1, 6, 32]] and WHOLE in result.notes
    assert not [note for note in result.notes if "model.shapes" in note]
    again = quantmill.export(result.plan, padded_tokens(32), verify="none", output_dir=tmp_path / "again")
    assert again.model_path.read_bytes() == result.model_path.read_bytes()


def test_no_speedup_can_be_gated(tmp_path):
    with pytest.raises(InputError, match=r"gate\.min_speedup cannot be judged"):
        quantmill.quantize(residual_cnn(), images(), gate__min_speedup=1.5, output_dir=tmp_path, **QUICK)


def test_a_detectors_tail_gets_16_bits(tmp_path):
    text = """g (float[N,3,8,8] x) => (float[N,8,8,8] y) {
        c = Conv(x, w)  boxes = Mul(c, stride)  d = Conv(x, v)  scores = Sigmoid(d)  y = Concat<axis=1>(boxes, scores)
    }"""
    model = model_from(text, w=weight(4, 3, 1, 1), v=weight(4, 3, 1, 1, seed=1), stride=np.float32(64))
    result = quantmill.quantize(model, images(), output_dir=tmp_path, **QUICK)
    expected, served = run(model, images(8))[0], backend_of(target_of("qnn")).open(result.model_path, 0)(images(8))["y"]
    assert np.abs(expected - served)[:, 4:].max() < 0.03 and WHOLE in result.notes
    layers = json.loads((tmp_path / "encodings.json").read_text())["quantized"]
    assert {item["inputs"][0]["policy"]["bits"] for item in layers if item["op_type"] == "Conv"} == {8}


@pytest.mark.parametrize(
    "steps",
    [
        "c = Conv(x, w)  y = Relu(c)",
        "c = Conv(x, w)  g = Sigmoid(c)  y = Mul(c, g)",
        "c = Conv(x, w)  h = Add(c, three)  t = Tanh(h)  y = Conv(t, v)",
        "c = Conv(x, spiked)  y = Slice(c, one, end, one)",
    ],
    ids=["relu", "silu", "tanh", "a range set by another channel"],
)
def test_the_16_bit_kernels_give_what_the_file_says(steps, tmp_path):
    spiked = weight(4, 4, 1, 1) * np.float32([30, 1, 1, 1])[:, None, None, None]
    constants = dict(w=weight(4, 4, 1, 1), v=weight(4, 4, 1, 1, seed=1), spiked=spiked, three=np.float32(3))
    constants |= dict(one=np.int64([1]), end=np.int64([4]))
    model = model_from(f"g (float[N,4,11,9] x) => (float[N,C,11,9] y) {{ {steps} }}", **constants)
    result = quantmill.quantize(model, normal(24, 4, 11, 9), precision="w8a16", output_dir=tmp_path, **QUICK)
    assert result.metrics["simulation_sqnr_db"] > 52 and WHOLE in result.notes


def test_a_target_saved_without_whole_graph_still_runs_and_is_told_what_stays_in_float(tmp_path):
    saved = yaml.safe_load((Path(__file__).parents[1] / "compatibility/60d6c3d/qnn/config.yaml").read_bytes())["target"]
    settings = QUICK | dict(target=saved, precision="w8a16", output_dir=tmp_path)
    result = quantmill.quantize(encoder("product"), padded_tokens(32), **settings)
    assert result.metrics["refused_ops"] > 5 and result.metrics["sqnr_db"] > 15
