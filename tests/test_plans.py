"""`prepare`, `export` and `load_plan`."""

import copy
import dataclasses
import gc
import json
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
import yaml

import quantmill
from quantmill.graph import prepared
from tests.support.models import images, model_from, normal, optimized_op_types, residual_cnn, run, sqnr_db, weight

QUICK = dict(calibration="minmax", refine="gptq")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    onnx.save(residual_cnn(), folder / "float.onnx")
    return quantmill.quantize(folder / "float.onnx", images(), output_dir=folder / "${out}", **QUICK)


def test_every_way_to_a_plan_exports_the_same_file_with_the_same_figure(whole, tmp_path):
    prepared = quantmill.prepare(residual_cnn(), images(), **QUICK)
    gc.collect()  # The float model that was given in memory must outlive the call.
    plans = [prepared, whole.plan, quantmill.load_plan(whole.output_dir), copy.copy(whole).plan]
    for number, plan in enumerate(plans):
        again = quantmill.export(plan, images(), output_dir=tmp_path / str(number))
        assert again.model_path.read_bytes() == whole.model_path.read_bytes()
        assert again.metrics["sqnr_db"] == whole.metrics["sqnr_db"]
        assert again.plan.operations.keys() == plan.operations.keys()
    assert plans[2].origin.settings == whole.plan.origin.settings


def test_the_temporary_float_model_goes_with_its_plan():
    plan = quantmill.prepare(residual_cnn(), images(), **QUICK)
    file = Path(plan.origin.float_model)
    assert file.is_file()
    del plan
    gc.collect()
    assert not file.exists()


def test_a_changed_plan_is_exported_as_it_stands_and_its_config_gives_it_again(whole, tmp_path):
    plan = whole.plan.copy()
    reads, weights, bias = plan.operations["Y"].inputs
    reads.keep_float("the head is sensitive")
    weights.policy = dataclasses.replace(weights.policy, bits=4, pairs=None)
    weights.activate(plan.variable("w3").value.abs().amax(1) / 7)
    result = quantmill.export(plan, images(), output_dir=tmp_path)
    assert bias.state is quantmill.State.PASSIVE  # The caller's plan is left alone.
    assert result.plan.operations["Y"].inputs[2].state is quantmill.State.FP32
    simulated = quantmill.TorchExecutor(result.plan).run(images(8))["y"]
    assert sqnr_db(simulated, run(result.model_path, images(8))[0]) > 45 > whole.metrics["sqnr_db"] - 5
    assert result.metrics["sqnr_db"] < whole.metrics["sqnr_db"] - 6
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert config["export"]["encodings"] == str(tmp_path / "encodings.json")


def test_export_trains_if_asked_and_judges_gates(whole, tmp_path):
    with pytest.raises(quantmill.GateError) as miss:
        quantmill.export(whole.plan, images(), output_dir=tmp_path, train="lsq", train__steps=2, gate__min_sqnr_db=90)
    assert any("Training" in line for line in miss.value.result.notes + miss.value.result.warnings)


def test_a_plan_without_its_float_model_claims_no_accuracy(tmp_path):
    first = quantmill.quantize(residual_cnn(), images(), output_dir=tmp_path / "first", **QUICK)
    blind = quantmill.export(quantmill.load_plan(first.output_dir), images(), output_dir=tmp_path / "blind")
    assert "sqnr_db" not in blind.metrics and any("model__path" in warning for warning in blind.warnings)
    assert blind.model_path.read_bytes() == first.model_path.read_bytes()
    onnx.save(residual_cnn(), tmp_path / "float.onnx")
    told = quantmill.export(blind.plan, images(), model__path=tmp_path / "float.onnx", output_dir=tmp_path / "told")
    assert told.metrics["sqnr_db"] == first.metrics["sqnr_db"]


def test_a_loaded_plan_is_compared_with_the_float_weights_at_an_inner_tensor_too(tmp_path):
    text = "g (float[N,16] x) => (int64[N,1] y) { h = MatMul(x, w) y = ArgMax<axis=1>(h) }"
    onnx.save(model_from(text, w=weight(16, 16)), tmp_path / "float.onnx")
    first = quantmill.quantize(tmp_path / "float.onnx", normal(96, 16), precision="w4", output_dir=tmp_path / "first")
    again = quantmill.export(quantmill.load_plan(first.output_dir), normal(96, 16), output_dir=tmp_path / "again")
    assert again.metrics["sqnr_db"] == first.metrics["sqnr_db"] < 60


def test_a_tensor_is_found_by_its_name(whole):
    stored = next(item for item in residual_cnn().graph.initializer if item.name == "w3")
    np.testing.assert_array_equal(whole.plan.variable("w3").stored_value, onnx.numpy_helper.to_array(stored))
    with pytest.raises(quantmill.InputError, match=r"no tensor 'w33'.*w3"):
        whole.plan.variable("w33")


@pytest.mark.parametrize("settings", [dict(precision="w8"), dict(target="openvino"), dict(calibration="kl")])
def test_export_refuses_what_the_plan_has_settled(whole, settings, tmp_path):
    with pytest.raises(quantmill.InputError, match=r"prepare\(\)"):
        quantmill.export(whole.plan, images(), output_dir=tmp_path, **settings)


def test_a_result_survives_as_json(whole):
    assert quantmill.Result.from_dict(json.loads(json.dumps(whole.to_dict()))) == whole


def edited(whole, folder, edit):
    plan = whole.plan.copy()
    edit(plan)
    return quantmill.export(plan, images(), output_dir=folder)


@pytest.mark.parametrize(("name", "port"), [("C1", 0), ("C1", 1), ("C2", 1), ("R1", 1), ("M", 1), ("Y", 1)])
def test_a_port_that_is_set_to_float_is_so_in_the_verified_file(name, port, whole, tmp_path):
    def edit(plan):
        [*plan.operations[name]][port].state = quantmill.State.FP32

    result = edited(whole, tmp_path, edit)
    assert [*quantmill.load_plan(tmp_path).operations[name]][port].state is quantmill.State.FP32
    assert result.model_path.read_bytes() != whole.model_path.read_bytes()
    assert result.metrics["sqnr_db"] > whole.metrics["sqnr_db"] - 3


def test_a_whole_layer_is_kept_in_float(whole, tmp_path):
    result = edited(whole, tmp_path, lambda plan: plan.operations["C2"].keep_float("it is mine"))
    assert "In float, as it is mine: C2." in result.notes
    assert optimized_op_types(result.model_path).count("QLinearConv") == 1


@pytest.mark.parametrize(("name", "port"), [("C2", 0), ("R1", 1), ("C2", 1)], ids=["follower", "root", "weight"])
def test_fewer_bits_keep_the_range_and_reach_the_file(name, port, whole, tmp_path):
    config = [*(plan := whole.plan.copy()).operations[name]][port]
    top = (config.policy.qmax - config.zero_point) * config.scale
    config.policy = dataclasses.replace(config.policy, bits=5, limits=None, pairs=None)
    assert config.dominated_by.policy.bits == 5
    torch.testing.assert_close((config.policy.qmax - config.zero_point) * config.scale, top)
    assert 15 < quantmill.export(plan, images(), output_dir=tmp_path).metrics["sqnr_db"] < whole.metrics["sqnr_db"] - 1


def per_tensor(config):
    config.policy = dataclasses.replace(config.policy, axis=None)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan, x, w: plan.operations.pop("C2"), r"C2 was removed.*keep_float"),
        (lambda plan, x, w: per_tensor(w), r"has no scale.*activate"),
        (lambda plan, x, w: w.activate(torch.ones(3)), r"of shape \[\d+\], not \[3\]"),
        (lambda plan, x, w: w.activate(0 * w.scale), "positive and finite"),
        (lambda plan, x, w: w.activate(w.scale, w.zero_point + 1), "from 0 to 0"),
        (lambda plan, x, w: x.activate(x.scale, torch.tensor(300.0)), "from 0 to 255"),
    ],
)
def test_an_edit_that_cannot_be_exported_is_refused(edit, message, whole, tmp_path):
    with pytest.raises(quantmill.InputError, match=message):
        edited(whole, tmp_path, lambda plan: edit(plan, *plan.operations["C1"].inputs[:2]))


def test_a_loaded_plan_is_neither_trained_nor_diagnosed_without_its_float_weights(whole, tmp_path):
    plan = quantmill.load_plan(whole.output_dir)
    with pytest.raises(quantmill.InputError, match="no float weights"):
        quantmill.export(plan, images(), output_dir=tmp_path, train="lsq")
    assert any("not traced" in note for note in quantmill.export(plan, images(), output_dir=tmp_path).notes)


def test_a_delegate_for_another_plans_config_is_refused(whole):
    config = whole.plan.copy().operations["Y"].inputs[1]
    delegate = quantmill.LSQDelegator(config, whole.plan.variable("w3"))
    with pytest.raises(ValueError, match="another plan"):
        quantmill.TorchExecutor(whole.plan).register_quantize_delegate(config, delegate)


def test_weights_that_are_mapped_already_are_not_saved_again(tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "_SMALL_BYTES", 0)
    model = model_from("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    onnx.save(model, tmp_path / "inline.onnx")
    onnx.save(model, tmp_path / "external.onnx", save_as_external_data=True)
    for name, saves in (("inline.onnx", 1), ("external.onnx", 0)):
        with mock.patch.object(prepared, "save_onnx", wraps=prepared.save_onnx) as save:
            assert quantmill.prepare(tmp_path / name, normal(64, 64), refine="none").model.is_mapped
        assert save.call_count == saves


def test_a_plan_whose_weights_are_mapped_outlives_its_run_and_gives_the_same_file(tmp_path, monkeypatch):
    model = model_from("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    data, files = normal(64, 64), []
    for limit in (prepared._SMALL_BYTES, 0):
        monkeypatch.setattr(prepared, "_SMALL_BYTES", limit)
        plan = quantmill.prepare(model, data)
        gc.collect()
        files.append(quantmill.export(plan, data, output_dir=tmp_path).model_path.read_bytes())
    assert files[0] == files[1]
