from pathlib import Path

import mlflow
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from quantmill.errors import InputError
from quantmill.graph import open_model
from quantmill.settings import Settings, build, choice
from quantmill.tasks.sources import local_model, named_as, pinned, require_model_with_data
from quantmill.tasks.tracking.mlflow_store import open_experiment

WEIGHT = np.arange(1024, dtype=np.float32).reshape(32, 32)


def matmul():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 32]) for name in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "matmul", [x], [y], [numpy_helper.from_array(WEIGHT, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def weight_at(uri, tmp_path):
    (tmp_path / "workspace").mkdir()
    path = Path(local_model(uri, tmp_path / "workspace"))
    assert path.is_relative_to(tmp_path / "workspace")
    return numpy_helper.to_array(onnx.load(path).graph.initializer[0])


@pytest.fixture
def run_id(client, tmp_path):
    """A run that holds one model with its weights in a file beside it, two models in one folder, and a note."""
    run_id = client.create_run(open_experiment()[1]).info.run_id
    for folder in ("one", "two", "none"):
        (tmp_path / "logged" / folder).mkdir(parents=True)
    onnx.save(matmul(), tmp_path / "logged/one/net.onnx", save_as_external_data=True, location="weights.bin")
    for name in ("a.onnx", "b.onnx"):
        onnx.save(matmul(), tmp_path / "logged/two" / name)
    (tmp_path / "logged/none/note.txt").write_text("no model here")
    client.log_artifacts(run_id, str(tmp_path / "logged"))
    return run_id


@pytest.mark.parametrize("path", ["one", "one/net.onnx", "two/b.onnx"])
def test_a_model_comes_from_a_run_with_its_external_weights(run_id, path, tmp_path):
    np.testing.assert_array_equal(weight_at(f"runs:/{run_id}/{path}", tmp_path), WEIGHT)


@pytest.mark.parametrize("form", ["models:/{name}/1", "models:/{name}@champion", "runs:/{run}/net", "models:/{id}"])
def test_a_model_that_mlflow_logged_and_registered_is_found(client, form, tmp_path):
    mlflow.set_tracking_uri(client.tracking_uri)
    with mlflow.start_run(experiment_id=open_experiment()[1]) as run:
        logged = mlflow.onnx.log_model(matmul(), name="net", pip_requirements=[], registered_model_name=tmp_path.name)
    client.set_registered_model_alias(tmp_path.name, "champion", "1")
    mlflow.set_tracking_uri(None)
    uri = form.format(name=tmp_path.name, run=run.info.run_id, id=logged.model_id)
    np.testing.assert_array_equal(weight_at(uri, tmp_path), WEIGHT)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("runs:/{run}/two", "several ONNX files: a.onnx, b.onnx"),
        ("runs:/{run}/none", "no ONNX file"),
        ("runs:/{run}/absent.onnx", "cannot supply"),
        ("runs:/0123/model.onnx", "cannot supply"),
        ("runs:/", "cannot supply"),
        ("models:/absent@champion", "cannot supply"),
        ("models:/absent", "cannot supply"),
    ],
)
def test_a_uri_without_one_model_is_explained(run_id, uri, message, tmp_path):
    with pytest.raises(InputError, match=message):
        weight_at(uri.format(run=run_id), tmp_path)


def test_external_weights_come_with_a_model_whose_output_is_a_map(client, run_id, tmp_path):
    model = matmul()
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.node.append(helper.make_node("ZipMap", ["y"], ["z"], domain="ai.onnx.ml", classlabels_int64s=range(32)))
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output.append(helper.make_value_info("z", helper.make_sequence_type_proto(scores)))
    onnx.save(model, tmp_path / "logged/none/net.onnx", save_as_external_data=True, location="weights.bin")
    client.log_artifacts(run_id, str(tmp_path / "logged/none"), "map")
    np.testing.assert_array_equal(weight_at(f"runs:/{run_id}/map/net.onnx", tmp_path), WEIGHT)


def test_a_damaged_model_is_refused_by_its_uri(client, run_id, tmp_path):
    client.log_text(run_id, "not a model", "bad.onnx")
    uri = f"runs:/{run_id}/bad.onnx"
    local = local_model(uri, tmp_path)
    with pytest.raises(InputError, match=uri), named_as(uri, local):
        open_model(local, workspace=tmp_path)


@pytest.mark.parametrize("path", ["/data/models:/a.onnx", "hf://owner/repo/model.onnx"])
def test_any_other_path_is_left_to_the_engine(path, tmp_path):
    assert local_model(path, tmp_path) == path


def settings(path, name=None):
    sections = {"model": {"path": path, "name": name}, "data": {"path": "d.npz"}}
    return build(Settings, {"target": choice("target", "onnxruntime"), **sections})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_can_move_in_the_registry_is_pinned(client, run_id):
    client.create_registered_model("a net")
    for _ in range(3):
        client.create_model_version("a net", f"runs:/{run_id}/one")
    client.set_registered_model_alias("a net", "live", "1")
    client.transition_model_version_stage("a net", "2", "Production")
    for suffix, version in {"@live": 1, "/Production": 2, "/latest": 3, "/2": 2}.items():
        model = pinned(settings(given := f"models:/a net{suffix}")).model
        assert (model.path, model.resolved_from) == (f"models:/a net/{version}", None if suffix == "/2" else given)
        with pytest.raises(InputError, match="the float model's own name"):
            require_model_with_data(settings(given, "a net"))
    for suffix in ("@absent", "/Staging"):
        with pytest.raises(InputError, match="cannot supply"):
            pinned(settings(f"models:/a net{suffix}"))
    local_model("models:/a net/1", Path.cwd())
    assert not mlflow.is_tracking_uri_set(), "The caller's own MLflow calls would go to our store"


def test_a_branch_on_the_hub_is_pinned_to_its_commit(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--owner--repo", "c0" * 20
    (repository / "snapshots" / commit / "onnx").mkdir(parents=True)
    onnx.save(matmul(), repository / "snapshots" / commit / "onnx" / "m.onnx")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for given in ("hf://owner/repo/onnx/m.onnx", "hf://owner/repo@main/onnx/m.onnx"):
        found = pinned(settings(given))
        assert (found.model.path, found.model.resolved_from) == (f"hf://owner/repo@{commit}/onnx/m.onnx", given)
    (repository / "refs" / "main").write_text("d1" * 20)
    assert pinned(found) == found
    assert commit in open_model(found.model.path, workspace=tmp_path).path.parts
