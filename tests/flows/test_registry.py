"""Gates, the logged model and the registry."""

import json
import os
import pickle
from contextlib import contextmanager
from unittest import mock

import mlflow
import numpy as np
import onnx
import pytest
import yaml

from quantmill.flows.server.api import drain
from quantmill.result import Registration, Result
from quantmill.settings import unpinned
from quantmill.settings.saved_config import read_saved
from tests.flows.command import OUTPUTS, contents, noise, stages
from tests.support.models import residual_cnn, run


@pytest.fixture
def load(command):
    mlflow.set_tracking_uri(command.mlflow.tracking_uri)
    yield mlflow.pyfunc.load_model
    mlflow.set_tracking_uri(None)


def test_the_logged_model_has_a_signature_and_predicts_as_the_file_does(first, example, load):
    images = np.load(example / "eval.npz")["image"][:9]
    for uri in ("models:/digits@champion", f"runs:/{first.run.info.run_id}/model"):
        model = load(uri)
        [spec] = model.metadata.signature.inputs.inputs
        assert (spec.name, spec.shape, spec.type) == ("image", (-1, 1, 8, 8), np.float32)
        [scores] = model.predict({"image": images}).values()
        [expected] = run(first.folder / "out" / "model.onnx", {"image": images})
        assert scores.argmax(1).tolist() == expected.argmax(1).tolist()


def test_a_missed_gate_exits_3_keeps_the_outputs_and_registers_nothing(command, tiny, tmp_path):
    done = command.call(*tiny, "gate.min_sqnr_db=140", "gate.max_drop=100", "model.name=gated", cwd=tmp_path, code=3)
    [message] = noise(done.stderr)
    latest = command.runs()[-1]
    assert f"gate.min_sqnr_db=140 is missed by {140 - latest.data.metrics['sqnr_db']:.3g} dB" in message
    assert (latest.info.status, latest.data.tags["gates"]) == ("FINISHED", "missed")
    assert sorted(contents(tmp_path / "out")) == OUTPUTS
    assert not command.mlflow.search_registered_models("name = 'gated'")


def test_the_champion_changes_only_when_beaten_on_the_same_samples(command, tiny, tmp_path):
    def register(*words):
        command.call(*tiny, "model.name=net 1", "target=academic", "verify=none", *words, cwd=tmp_path)
        champion = command.mlflow.get_registered_model("net 1").aliases["champion"]
        return len(command.mlflow.search_model_versions("name = 'net 1'")), int(champion)

    assert register("precision=w3a4") == (1, 1)
    assert register("precision=w8a8") == (2, 2)
    assert register("precision=w8a8") == (2, 2)
    # On the answers of version 3 itself, no other file can score better.
    assert register("precision=w4a4") == (3, 2)
    held_out = dict(np.load(tiny[2].partition("=")[2]))
    del held_out["labels"]
    np.savez(tmp_path / "other.npz", **held_out, labels=run(tmp_path / "out" / "model.onnx", held_out)[0].argmax(1))
    assert register("precision=w4a4", "eval.path=other.npz") == (3, 3)


@pytest.mark.parametrize(("word", "code"), [("verify=auto", 0), ("verify=none", 0), ("gate.min_sqnr_db=1", 3)])
def test_nothing_is_registered_on_constant_samples(command, tiny, tmp_path, word, code):
    np.savez(tmp_path / "zeros.npz", x=np.zeros((40, 3, 8, 8), np.float32))
    done = command.call(*tiny, "eval.path=zeros.npz", "model.name=unproven", word, cwd=tmp_path, code=code)
    assert ("is missed" if code else "Nothing is registered") in done.stderr
    assert command.runs()[-1].data.tags["evidence.flaws"] == "the verification samples are constant"
    assert not command.mlflow.search_registered_models("name = 'unproven'")


def test_a_timing_on_more_threads_than_cores_meets_no_gate_and_is_not_reused(command, tiny, tmp_path):
    words = *tiny, f"verify.threads={4 * os.cpu_count()}", "gate.min_speedup=0.0001"
    _, again = (command.call(*words, cwd=tmp_path, code=3) for _ in range(2))
    assert "could not be measured, as the machine had too few free cores" in again.stderr
    assert stages(again.stdout, "computed") == ["latency"]


@contextmanager
def inside(command):
    """For calls in this process, on the command's home and server."""
    from prefect import settings

    with (
        mock.patch.dict(os.environ, command.environment(), clear=True),
        settings.temporary_settings({settings.PREFECT_API_URL: command.prefect_url}),
    ):
        yield
        drain()


def register_float(client, name, seed, folder):
    """Log and register a float model as its owner would, and point `live` at it. Return the logged model's id."""
    model, experiment = residual_cnn(), client.get_experiment_by_name("quantmill").experiment_id
    weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    values = onnx.numpy_helper.to_array(weight)
    weight.CopyFrom(onnx.numpy_helper.from_array(values * np.float32(1 + seed / 50), weight.name))
    logged = client.create_logged_model(experiment, "float")
    (folder := folder / f"float-{seed}").mkdir()
    onnx.save(model, folder / "model.onnx")
    (folder / "MLmodel").write_text(f"model_id: {logged.model_id}")
    client.log_model_artifacts(logged.model_id, str(folder))
    if not seed:
        client.create_registered_model(name)
    client.set_registered_model_alias(name, "live", client.create_model_version(name, logged.artifact_location).version)
    return logged.model_id


@pytest.mark.slow
def test_a_nightly_follows_its_source_through_a_rollback_and_respects_a_person(command, tiny, tmp_path):
    client, words = command.mlflow, [*tiny, "model.path=models:/source@live", "model.name=nightly", "verify=none"]

    def night(*given):
        done = command.call(*(given or words), cwd=tmp_path)
        return int(client.get_registered_model("nightly").aliases["champion"]), "another source" in done.stderr

    logged = register_float(client, "source", 0, tmp_path)
    assert night() == (1, False)
    first, version = client.get_run(command.runs()[-1].info.run_id), client.get_model_version("nightly", "1")
    assert [model.model_id for model in first.inputs.model_inputs] == [logged]
    for tags in (first.data.tags, version.tags, client.get_logged_model(version.tags["model_id"]).tags):
        assert (tags["source.uri"], tags["source.given"]) == ("models:/source/1", "models:/source@live")
    assert "`models:/source/1` (then `models:/source@live`), quantized to w8a8" in version.description

    register_float(client, "source", 1, tmp_path)
    assert night(*words, "output_dir=second") == (2, True)
    client.set_registered_model_alias("source", "live", "1")
    assert night() == (1, True)
    assert len(client.search_model_versions("name = 'nightly'")) == 2

    # A replay quantizes the version of its day, and that being withdrawn, leaves the alias alone.
    assert night("--config", "second/config.yaml", "data.batch_size=16") == (1, True)
    replay = command.runs()[-1]
    assert replay.data.tags["source.uri"] == "models:/source/2"
    assert unpinned(read_saved(tmp_path / "second" / "config.yaml")).model.path == "models:/source@live"
    compared = command.call("compare", first.info.run_id, replay.info.run_id, cwd=tmp_path)
    assert f"models:/source/2 ({replay.data.tags['hash.model'][:8]})" in compared.stdout
    assert "did not all quantize the same float model" in compared.stderr

    client.set_registered_model_alias("nightly", "champion", "2")
    assert night() == (2, True)
    assert "own name" in command.call(*words, "model.name=source", cwd=tmp_path, code=2).stderr
    by_id = f"model.path=models:/{logged}"
    assert "own name" in command.call(*words, by_id, "model.name=source", cwd=tmp_path, code=2).stderr
    assert "takes the latest" in command.call("compare", first.info.run_name, cwd=tmp_path).stderr


@pytest.mark.slow
def test_a_run_carries_its_lineage_to_the_model_and_the_version(first):
    client = first.command.mlflow
    logged, version = client.get_run(first.run.info.run_id), client.get_model_version("digits", "1")
    model = client.get_logged_model(logged.outputs.model_outputs[0].model_id)
    metrics = json.loads((first.folder / "out" / "metrics.json").read_text())
    assert {metric.key: metric.value for metric in model.metrics} == metrics
    assert len(client.get_metric_history(logged.info.run_id, "sqnr_db")) == 1
    assert model.params == logged.data.params
    assert (version.tags["param.train.method"], version.tags["model_id"]) == ("lsq", model.model_id)
    assert float(version.tags["metric.score"]) == pytest.approx(metrics["score"], rel=1e-5)
    assert f"SQNR {metrics['sqnr_db']:.1f} dB" in version.description == model.tags["mlflow.note.content"]
    datasets = {found.tags[0].value: found.dataset.digest for found in logged.inputs.dataset_inputs}
    tags = logged.data.tags
    assert datasets == {"calibration": tags["hash.data"][:32], "evaluation": tags["hash.eval"][:32]}
    assert (tags["host.name"], int(tags["host.cores"])) == (os.uname().nodename, os.cpu_count())
    assert logged.data.metrics["system/system_memory_usage_megabytes"] > 0


@pytest.mark.slow
def test_a_trial_is_registered_only_afterwards_and_an_unchanged_run_stores_no_bytes(command, tiny, tmp_path):
    words = "model.name=afterwards", "verify=none", "run.name=mine", "run.tags.git.branch=main", "registry.alias=edge"
    command.call(*tiny, *words, "registry.promote=never", cwd=tmp_path)
    single = command.runs()[-1]
    assert (single.info.run_name, single.data.tags["git.branch"]) == ("mine", "main")
    assert command.mlflow.get_registered_model("afterwards").aliases == {}
    command.mlflow.delete_registered_model("afterwards")

    with inside(command):
        from quantmill.flows.quantize import quantize
        from quantmill.tasks.tracked_run import register_trial

        config = yaml.safe_load((tmp_path / "out" / "config.yaml").read_text())
        trial = quantize(config, ["registry.promote=better"], {"name": "trial", "sweep": single.info.run_id})
        assert trial.registered is None and not command.mlflow.search_registered_models("name = 'afterwards'")
        result = register_trial(trial)
    assert result.registered == Registration("afterwards", 1, "edge", True, True, result.notes[-1])
    assert pickle.loads(pickle.dumps(result)) == Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result

    artifacts, content = command.home / "artifacts", result.model_path.read_bytes()
    copies = [file for file in artifacts.rglob("model.onnx") if file.read_bytes() == content]
    assert len(copies) >= 4 and len({file.stat().st_ino for file in copies}) == 1
