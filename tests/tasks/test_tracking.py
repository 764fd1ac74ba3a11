import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import mlflow
import pytest
import yaml

from quantmill.errors import InputError
from quantmill.settings import Settings, build, changed, choice, unpinned, with_pin
from quantmill.tasks.cache import workspaces
from quantmill.tasks.environment import home
from quantmill.tasks.tracking import recovery
from quantmill.tasks.tracking.lineage import host_tags
from quantmill.tasks.tracking.mlflow_store import open_experiment
from quantmill.tasks.tracking.tracker import run_name, tracked_run


def settings(**values):
    return build(Settings, {"target": choice("target", "onnxruntime"), **values})


@contextmanager
def tracked(given):
    with workspaces.workspace() as workspace, tracked_run(run_name(given), workspace) as tracker:
        tracker.log_settings(given, workspace)
        tracker.log_late_settings(given)
        yield tracker


def test_a_run_holds_flat_settings_versions_metrics_and_files(client, mlflow_home, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"bytes")
    given = settings(train={"method": "lsq", "steps": 7}, overrides=[{"name": "/a/[b]" + "c" * 7000}])
    with tracked(given) as tracker:
        for step in range(1500):  # More than MLflow takes in one batch.
            tracker.log_metrics({"train_loss": 1 / (step + 1)}, step)
        tracker.log_files([tmp_path / "model.onnx"])
    run = client.get_run(tracker.run_id)
    params = run.data.params
    assert (run.info.status, run.info.run_name) == ("FINISHED", "example onnxruntime w8a8 lsq")
    assert (params["target"], params["train.steps"], params["model.path"]) == ("onnxruntime", "7", "null")
    assert params["overrides"].startswith('[{"name": "/a/[b]ccc')
    assert not [name for name in params if name.startswith(("target.", "output_dir"))]
    assert run.data.tags["output_dir"] == "out"
    assert {"version.torch", "version.onnxruntime", "version.quantmill"} <= set(run.data.tags)
    history = client.get_metric_history(tracker.run_id, "train_loss")
    assert sorted((point.step, point.value) for point in history) == [(step, 1 / (step + 1)) for step in range(1500)]
    assert [file.read_bytes() for file in mlflow_home.rglob(f"{tracker.run_id}/**/model.onnx")] == [b"bytes"]
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"], "MLflow littered the current folder"
    assert [path.name for path in mlflow_home.parent.iterdir()] == [mlflow_home.name]


def test_parameters_hold_what_was_asked_of_a_search_and_the_batch_size_that_was_used(client):
    searched = settings(overrides=[{"name": "found", "late": True}], data={"batch_size": 2})
    with workspaces.workspace() as workspace, tracked_run("search", workspace) as tracker:
        tracker.log_settings(settings(search={"method": "auto"}), workspace)
        tracker.flush()
        tracker.log_late_settings(searched)
    run = client.get_run(tracker.run_id)
    assert run.info.status == "FINISHED"
    assert [run.data.params[name] for name in ("search.method", "overrides", "data.batch_size")] == ["auto", "[]", "2"]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ({"path": "/zoo/resnet.onnx"}, "resnet"),
        ({"path": "hf://owner/minilm/onnx/model.onnx"}, "minilm"),
        ({"path": "/model.onnx"}, "model"),
        ({"path": "/zoo/resnet.onnx", "name": "classifier"}, "classifier"),
    ],
)
def test_a_run_is_named_for_its_model(model, name):
    assert run_name(settings(model=model)) == f"{name} onnxruntime w8a8"


def test_the_first_loss_can_be_seen_while_the_run_goes_on(client):
    with tracked(settings()) as tracker:
        tracker.log_metrics({"train_loss": 0.5}, 0)
        assert client.get_run(tracker.run_id).data.metrics == {"train_loss": 0.5}


@pytest.mark.parametrize(("error", "status"), [(InputError("bad data"), "FAILED"), (KeyboardInterrupt(), "KILLED")])
def test_a_run_that_stops_is_marked_and_keeps_its_config_and_losses(client, error, status, tmp_path):
    with pytest.raises(type(error)), tracked(settings(seed=5)) as tracker:
        tracker.log_metrics({"train_loss": 0.5}, 0)
        tracker.log_metrics({"train_loss": 0.25}, 1)
        raise error
    run = client.get_run(tracker.run_id)
    assert (run.info.status, run.data.metrics) == (status, {"train_loss": 0.25})
    assert run.data.tags["error"] == (str(error) or "KeyboardInterrupt")
    saved = Path(client.download_artifacts(tracker.run_id, "config.yaml", str(tmp_path)))
    assert yaml.safe_load(saved.read_text())["seed"] == 5


def test_a_run_of_another_host_is_marked_killed_only_after_long_silence(client):
    experiment, long_ago = open_experiment()[1], "1000"
    with workspaces.workspace() as workspace:
        tags = {
            "KILLED": {recovery.WORKSPACE_TAG: "far", recovery.ALIVE_TAG: long_ago},
            "lately alive": {recovery.WORKSPACE_TAG: "far"},
            "alive here": {recovery.WORKSPACE_TAG: workspace.name, recovery.ALIVE_TAG: long_ago},
            "not ours": {recovery.ALIVE_TAG: long_ago},
        }
        runs = [client.create_run(experiment, tags=given).info.run_id for given in tags.values()]
        recovery.end_killed_runs(client, experiment)
    assert [client.get_run(run).info.status for run in runs] == ["KILLED", "RUNNING", "RUNNING", "RUNNING"]


def test_a_run_that_can_be_neither_logged_nor_kept_is_ended_by_the_next(client, caplog, tmp_path):
    with tracked(settings()) as tracker:
        tracker.log_files([tmp_path / "unreadable.onnx"])
    assert "Nor could it be kept" in caplog.text
    assert not list(recovery.unlogged_folder(client).glob("*.draft"))
    recovery.end_killed_runs(client, tracker.experiment)
    assert client.get_run(tracker.run_id).info.status == "KILLED"
    assert not list((home() / "running").iterdir())


def test_runs_that_start_together_share_one_new_store(tmp_path):
    (tmp_path / "mlflow.draft-1.db").write_bytes(b"left by a killed run")
    script = "from quantmill.tasks.tracking.mlflow_store import open_experiment; print(open_experiment()[1])"
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    env["QUANTMILL_HOME"] = str(tmp_path)
    runs = [subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE) for _ in range(2)]
    assert [run.communicate()[0].strip() for run in runs] == [b"1", b"1"]
    assert [file.name for file in tmp_path.glob("*.db")] == ["mlflow.db"]


def test_a_deleted_experiment_is_explained(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "it's gone")
    client.delete_experiment(open_experiment()[1])
    with pytest.raises(InputError, match="'it's gone' was deleted"):
        open_experiment()


def test_an_absent_server_is_explained_without_its_password(client, monkeypatch):
    with socket.socket() as ours:  # Bound and not listening, so that it refuses.
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:secret@127.0.0.1:{ours.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(InputError, match="MLFLOW_TRACKING_URI cannot be opened") as refusal:
            open_experiment()
    assert "secret" not in str(refusal.value)


def test_an_unwritable_home_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QUANTMILL_HOME", str(tmp_path / "file" / "home"))
    with pytest.raises(InputError, match="Set QUANTMILL_HOME"):
        home()


@pytest.mark.parametrize("form", ["file:{}", "{}"])
def test_a_file_store_is_explained(client, monkeypatch, tmp_path, form):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", form.format(tmp_path / "mlruns"))
    with pytest.raises(InputError, match=r"no longer opens such file: stores.*migrate-filestore"):
        open_experiment()


def test_a_run_goes_to_the_callers_experiment_and_under_its_active_run(client, monkeypatch, tmp_path):
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)  # Has it restored.
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    assert open_experiment()[1] == "0"
    experiment = client.create_experiment("the caller's", (tmp_path / "theirs").as_uri())
    mlflow.set_experiment("the caller's")
    with tracked(settings()) as alone, mlflow.start_run() as parent:
        with tracked(settings()) as nested:
            pass
        assert client.get_run(mlflow.active_run().info.run_id).info.status == "RUNNING"
    runs = [client.get_run(tracker.run_id) for tracker in (alone, nested)]
    found = [(run.info.experiment_id, run.data.tags.get("mlflow.parentRunId")) for run in runs]
    assert found == [(experiment, None), (experiment, parent.info.run_id)]


def test_the_commit_is_that_of_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert not host_tags()["mlflow.source.git.commit"]
    subprocess.run(["git", "init", "-qb", "main"], check=True)
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm.", "--allow-empty"], check=True)
    assert host_tags()["mlflow.source.git.commit"] == (tmp_path / ".git/refs/heads/main").read_text().strip()


@pytest.mark.parametrize(
    "values",
    [
        {"registry": {"alias": "Latest"}},
        {"registry": {"alias": "v2"}},
        {"registry": {"alias": "a b"}},
        {"registry": {"promote": "maybe"}},
        {"run": {"name": " "}},
        {"run": {"tags": {"a=b": 1}}},
        {"run": {"tags": {"a/../b": 1}}},
        {"run": {"tags": {"hash": {"model": "x"}}}},
        {"run": {"tags": {"mlflow.parentRunId": "x"}}},
        {"model": {"pin": {"given": "x"}}},
    ],
)
def test_what_mlflow_would_refuse_late_is_refused_at_once(values):
    [(section, keys)] = values.items()
    with pytest.raises(InputError, match=f"{section}.{next(iter(keys))}"):
        settings(**values)


def test_a_pin_lasts_only_as_long_as_its_path():
    given = settings(model={"path": "models:/net@live"})
    pinned = with_pin(given, "models:/net/3")
    assert (pinned.model.path, unpinned(pinned)) == ("models:/net/3", given)
    assert unpinned(changed(pinned, model__path="models:/net/4")) == settings(model={"path": "models:/net/4"})
