"""encodings.json, read back."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quantmill
from quantmill.errors import InputError
from quantmill.graph import save_onnx
from quantmill.quantization import encodings_file
from quantmill.settings import choice
from quantmill.stages.export import encodings, encodings_digest, read_encodings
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


@pytest.fixture
def in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(encodings_file, "_MAX_NUMBERS", 1000)
    model = model_from("g (float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }", w=weight(256, 256))
    settings = dict(precision="w4", target__weights__symmetric=False, target__weights__signed=False, verify="none")
    result = quantmill.quantize(model, normal(32, 256), output_dir=tmp_path, **settings)
    return Case(model, {"x": normal(32, 256)}), result


def test_many_scales_go_into_a_file_beside_it(in_blocks, tmp_path):
    case, result = in_blocks
    content = json.loads((tmp_path / "encodings.json").read_text())
    assert content["format_version"] == 2 and (tmp_path / "encodings.json").stat().st_size < 3000
    assert "encodings.safetensors" in result.files
    assert load_file(tmp_path / "encodings.safetensors")[port(content, "Y", 1)["scale"]["array"]].shape == (8, 256)
    plan = quantmill.load_plan(tmp_path)
    assert case.exported(plan).read_bytes() == result.model_path.read_bytes()
    (saved := tmp_path / "saved").mkdir()
    plan.save(saved)
    assert quantmill.Plan.load(saved, plan.model).to_dict() == plan.to_dict()


def test_many_zero_points_are_sealed_by_their_bytes_and_an_older_seal_still_opens(in_blocks, tmp_path, monkeypatch):
    case, result = in_blocks
    monkeypatch.setattr(encodings, "_MAX_HASHED_AS_TEXT", 1000)
    newer = case.exported(quantmill.load_plan(tmp_path)).with_name("encodings.json")
    seals = {json.loads(file.read_text())["plan_sha256"] for file in (newer, tmp_path / newer.name)}
    plan = encodings.read_encodings(newer, None, target_of("onnxruntime"))
    assert len(seals) == 2 and case.exported(plan).read_bytes() == result.model_path.read_bytes()
    file = newer.with_suffix(".safetensors")
    arrays = {name: array.copy() for name, array in load_file(file).items()}
    arrays["w:code_offset"][0, 0] ^= 1
    save_file(arrays, file)
    with pytest.raises(InputError, match="changed in more than"):
        encodings.read_encodings(newer, None, target_of("onnxruntime"))


def test_edited_arrays_count_and_missing_or_foreign_ones_are_refused(in_blocks, tmp_path):
    file, before = tmp_path / "encodings.safetensors", encodings_digest(tmp_path / "encodings.json")
    arrays = {name: array.copy() for name, array in load_file(file).items()}
    save_file(arrays | {"Y:in1:scale": np.full((8, 256), 0.5, np.float32)}, file)
    assert (quantmill.load_plan(tmp_path).operations["Y"].inputs[1].scale == 0.5).all()
    assert encodings_digest(tmp_path / "encodings.json") != before
    save_file(arrays, file, {"quantmill.model_sha256": "0"})
    with pytest.raises(InputError, match="scales of another model"):
        quantmill.load_plan(tmp_path)
    file.unlink()
    with pytest.raises(InputError, match=r"Put the encodings\.safetensors of the same run"):
        quantmill.load_plan(tmp_path)


def test_a_later_run_removes_its_own_arrays_and_spares_the_users(in_blocks, tmp_path):
    file, settings = tmp_path / "encodings.safetensors", dict(refine="none", verify="none", output_dir=tmp_path)
    quantmill.quantize(residual_cnn(), images(), **settings)
    assert not file.exists() and json.loads((tmp_path / "encodings.json").read_text())["format_version"] == 1
    save_file({"mine": np.ones(1)}, file)
    with pytest.raises(InputError, match=r"holds encodings\.safetensors"):
        quantmill.quantize(residual_cnn(), images(), **settings)


def test_a_float16_source_does_not_grow_where_it_stays_in_float(tmp_path):
    text = "g (float16[N,256,64] x) => (float16[N,256,64] y) { p = Add(x, places)  y = MatMul(p, w) }"
    model = model_from(text, places=normal(256, 64).astype(np.float16), w=weight(64, 64).astype(np.float16))
    data = normal(16, 256, 64).astype(np.float16)
    result = quantmill.quantize(model, data, refine="none", output_dir=tmp_path)
    assert result.metrics["size_ratio"] > 1 and result.metrics["sqnr_db"] > 30
    assert (
        Case(model, {"x": data}).exported(quantmill.load_plan(tmp_path)).read_bytes() == result.model_path.read_bytes()
    )
