"""encodings.json, read back."""

import json

import numpy as np
import pytest

import quantmill
from quantmill.errors import InputError
from quantmill.graph import save_onnx
from quantmill.settings import choice
from quantmill.stages.export import read_encodings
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


def read(case, folder):
    return read_encodings(folder / "encodings.json", case.source.interface, target_of(case.target))


def edit(folder, change):
    content = json.loads((folder / "encodings.json").read_text())
    change(content)
    (folder / "encodings.json").write_text(json.dumps(content), encoding="utf-8-sig")


def port(content, name, index):
    return next(entry for entry in content["quantized"] if entry["name"] == name)["inputs"][index]


@pytest.mark.parametrize(
    ("network", "data", "target", "precision"),
    [
        (residual_cnn, images, "onnxruntime", "w4a8"),
        (transformer, token_ids, "onnxruntime", "w8a8"),
        (transformer, token_ids, "onnxruntime", "w4"),
        (residual_cnn, images, "tensorrt", "fp8"),
    ],
)
def test_a_refined_run_is_exported_again_byte_for_byte(network, data, target, precision, tmp_path):
    settings = dict(target=target, precision=precision, verify="none", output_dir=tmp_path)
    result = quantmill.quantize(network(), data(), **settings)
    assert result.metrics["gptq_gain_db"] > 0
    case = Case(network(), data(), target, precision)
    assert case.exported(read(case, tmp_path)).read_bytes() == result.model_path.read_bytes()


@pytest.fixture
def exported():
    case = Case(residual_cnn(), images(), "qnn")
    return case, case.exported(case.calibrated()).parent


def test_an_edited_scale_rounds_the_same_weights_anew(exported):
    case, folder = exported
    edit(folder, lambda content: port(content, "C2", 1).update(scale=[0.02] * 8))
    plan = read(case, folder)
    np.testing.assert_allclose(plan.operations["C2"].inputs[1].scale, 0.02)
    assert 20 < sqnr_db(run(folder / "model.onnx", case.feed)[0], run(case.exported(plan), case.feed)[0]) < 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(format_version=99), "Upgrade quantmill"),
        (lambda content: content.update(target="openvino"), "made for target=openvino"),
        (lambda content: content.update(model_sha256="0"), "model.onnx of the same run"),
        (lambda content: content.update(graph="AAAA"), "changed in more than"),
        (lambda content: port(content, "C1", 0).update(dominated_by="C1:in0"), "changed in more than"),
        (lambda content: port(content, "C1", 0)["policy"].update(bits=4), "changed in more than"),
        (lambda content: port(content, "C2", 0).update(scale=0.1, offset=0), "changed in more than"),
        (lambda content: port(content, "C1", 0).update(scale="0,1"), "C1:in0 has a scale or an offset that is not a"),
        (lambda content: content.pop("others"), "'others' is missing"),
        (lambda content: port(content, "C1", 0).update(scale=-1), "C1:in0 has a scale that its policy does not allow"),
        (lambda content: port(content, "C1", 0).update(offset=300), "C1:in0 has an offset"),
        (lambda content: port(content, "C1", 0).update(scale=[1, 2]), "C1:in0 has the wrong number"),
        (lambda content: port(content, "C1", 1).update(scale=[1, 2]), "C1:in1 has the wrong number"),
    ],
)
def test_a_damaged_file_gets_one_message(exported, change, message):
    case, folder = exported
    edit(folder, change)
    with pytest.raises(InputError, match=message):
        read(case, folder)


def test_a_file_that_another_tool_saved_again_gives_the_same_model(exported):
    case, folder = exported
    content = json.loads((folder / "encodings.json").read_text(), parse_int=float)
    (folder / "encodings.json").write_text(json.dumps(content, sort_keys=True, indent=4), encoding="utf-16")
    assert case.exported(read(case, folder)).read_bytes() == (folder / "model.onnx").read_bytes()


def test_the_encodings_of_another_model_are_refused(exported):
    with pytest.raises(InputError, match="other inputs or outputs"):
        read(Case(transformer(), token_ids(), "qnn"), exported[1])


def test_an_edited_offset_leaves_the_weights_where_they_were():
    target = choice("target", "academic") | {"weights": {"symmetric": False, "signed": False, "per_channel": True}}
    case = Case(residual_cnn(), images(), target)
    folder = case.exported(case.calibrated()).parent
    before = read(case, folder).tuned["w2"]
    edit(folder, lambda content: port(content, "C2", 1).update(offset=[100] * 8))
    np.testing.assert_array_equal(read(case, folder).tuned["w2"], before)
    assert sqnr_db(weight(8, 8, 3, 3), before) > 40


def test_a_scale_that_leaves_no_room_for_the_bias_is_refused():
    case = Case(residual_cnn(), images())
    folder = case.exported(case.calibrated()).parent
    edit(folder, lambda content: port(content, "C1", 0).update(scale=1e-12))
    with pytest.raises(InputError, match="C1:in0 and C1:in1 are so small"):
        read(case, folder)


def test_the_data_file_of_another_run_is_refused(monkeypatch):
    monkeypatch.setitem(save_onnx.__kwdefaults__, "single_file_limit", 0)
    model = model_from("g (float[N,300] x) => (float[N,300] y) { y = MatMul(x, w) }", w=weight(300, 300))
    case = Case(model, {"x": normal(16, 300)})
    folder = case.exported(case.calibrated()).parent
    read(case, folder)
    data = folder / "model.onnx.data"
    (other := folder / "other").write_bytes(data.read_bytes()[::-1])
    other.replace(data)
    with pytest.raises(InputError, match=r"model\.onnx\.data of the same run"):
        read(case, folder)
