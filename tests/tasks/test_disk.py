"""A model's bytes are stored once, and `quantmill cache` prunes the home."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pytest

from quantmill.errors import InputError
from quantmill.flows.cli.cache import show_cache
from quantmill.tasks.cache import workspaces
from quantmill.tasks.cache.eviction import folder_bytes
from quantmill.tasks.tracking import recovery
from quantmill.tasks.tracking.mlflow_spool import Spool
from quantmill.tasks.tracking.mlflow_store import open_experiment
from quantmill.tasks.tracking.tracker import tracked_run

SIZE = 1_000_000
TENSOR = {"dtype": "float32", "shape": [1, 500]}


def log_export(scale, copy=False):
    """Log a run whose model of SIZE bytes multiplies by `scale`, with a backend's file of that size beside it."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> g (float[1,500] x) => (float[1,500] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(scale * np.eye(500, dtype=np.float32), "w"))
    with workspaces.workspace() as folder, tracked_run("run", folder) as tracker:
        (folder / "qnn").mkdir()
        onnx.save(model, folder / "model.onnx")
        (folder / "qnn" / "model.onnx").write_bytes(bytes([scale]) * SIZE)
        (folder / "metrics.json").write_text("{}")
        tracker.log_files([file for file in folder.rglob("*") if file.is_file()], folder)
        interface = {"inputs": [TENSOR | {"name": "x"}], "outputs": [TENSOR | {"name": "y"}]}
        tracker.model = {"folder": str(folder), "interface": interface, "copy": copy}
    assert tracker.failure is None
    return tracker.run_id


@contextmanager
def using_the_store():
    mlflow.set_tracking_uri(open_experiment()[0].tracking_uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(None)


def scale_at(uri):
    with using_the_store():
        return mlflow.pyfunc.load_model(uri).predict({"x": np.ones((1, 500), np.float32)})["y"][0, 0]


def stored(folder):
    return round(folder_bytes(folder, set()) / SIZE)


@pytest.fixture
def home(client, mlflow_home, tmp_path, monkeypatch):
    """A home of this test's own. Copying the tables is quicker than creating them."""
    monkeypatch.setenv("QUANTMILL_HOME", str(shutil.copytree(mlflow_home, tmp_path / "own hôme")))
    return tmp_path / "own hôme"


@pytest.mark.slow
def test_in_a_folder_every_run_has_all_its_files_and_pruning_spares_what_is_registered(home, tmp_path, capsys):
    client, experiment = open_experiment()
    old, registered, again, other, by_uri = map(log_export, (2, 2, 2, 3, 4))
    assert stored(home / "artifacts") == 6
    assert scale_at(f"runs:/{again}/model") == 2
    assert Path(client.download_artifacts(again, "model.onnx", str(tmp_path))).stat().st_size > SIZE
    client.create_registered_model("kept")
    model = client.get_logged_model(client.get_run(registered).outputs.model_outputs[0].model_id)
    client.create_model_version("kept", model.artifact_location)
    with using_the_store():
        mlflow.register_model(f"runs:/{by_uri}/model", "kept")
    client.log_text(foreign := client.create_run(experiment).info.run_id, "mine", "note.txt")
    client.set_terminated(foreign)

    show_cache(None, "0")
    show_cache("1d", None, "all")
    assert stored(home / "artifacts") == 6
    assert re.search(r"^artifacts +6\.\d MB", capsys.readouterr().out, re.MULTILINE)
    with workspaces.workspace() as folder, tracked_run("live", folder) as live:
        client.log_text(live.run_id, "going on", "note.txt")
        show_cache(None, "0", "artifacts")
        assert (stored(home / "artifacts"), client.list_artifacts(other)) == (4, [])
        assert client.get_run(other).info.status == "FINISHED"
        show_cache(None, "0", "runs")
        assert all(client.list_artifacts(run) for run in (foreign, live.run_id))
    left = {run.info.run_id for run in client.search_runs([experiment], run_view_type=3)}
    assert left & {old, registered, again, other, by_uri} == {registered, by_uri}
    assert (scale_at("models:/kept/1"), scale_at("models:/kept/2")) == (2, 4)
    assert scale_at(f"runs:/{log_export(3)}/model") == 3


@pytest.mark.long
def test_the_model_that_mlflow_gc_leaves_is_pruned(home):
    client, run = open_experiment()[0], log_export(2)
    client.delete_run(run)
    gc = [sys.executable, "-m", "mlflow", "gc", "--backend-store-uri", client.tracking_uri]
    subprocess.run([*gc, "--tracking-uri", client.tracking_uri], check=True)
    assert stored(home / "artifacts") == 1
    show_cache("30d", None, "artifacts")
    assert stored(home / "artifacts") == 0


@pytest.fixture
def served(home, tmp_path, monkeypatch):
    """The folder in which a real MLflow server keeps what it is sent."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--backend-store-uri", open_experiment()[0].tracking_uri, "--artifacts-destination", tmp_path / "served"
    command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--port", str(port), *options]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
            monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "served")
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield tmp_path / "served"
        finally:
            os.killpg(server.pid, 15)


@pytest.mark.long
def test_on_a_server_an_unchanged_run_refers_to_the_stored_model(served, monkeypatch):
    client = open_experiment()[0]
    first = log_export(2)
    assert "model.onnx" in [item.path for item in client.list_artifacts(first)] and stored(served) == 3
    again = log_export(2)
    assert stored(served) == 3
    models = [client.get_run(run).outputs.model_outputs[0].model_id for run in (first, again)]
    assert models[0] == models[1]
    assert [item.path for item in client.list_artifacts(again)] == ["metrics.json", "model"]
    copied = log_export(2, copy=True)
    assert "model.onnx" in [item.path for item in client.list_artifacts(copied)]
    for run in (first, again):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
        assert scale_at(f"runs:/{run}/model") == 2


def test_unlogged_runs_are_given_up_only_when_asked(home, tmp_path):
    waiting = recovery.unlogged_folder(open_experiment()[0]) / "0123"
    Spool("0123").save(waiting)
    show_cache(None, "0")
    show_cache("1h", None, "unlogged")
    assert waiting.exists()
    show_cache(None, "0", "unlogged")
    assert not waiting.exists()


@pytest.mark.parametrize(("limit", "part", "message"), [(None, "runs", "needs a limit"), ("0", "run", "runs")])
def test_a_wrong_part_or_a_missing_limit_is_refused(client, limit, part, message):
    with pytest.raises(InputError, match=message):
        show_cache(None, limit, part)
