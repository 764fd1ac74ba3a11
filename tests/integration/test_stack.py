"""Schedules and work pools on the compose file's servers. The GPU worker has no GPU here, and computes on its CPU."""

import dataclasses
import http.server
import json
import os
import queue
import re
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from unittest import mock

import httpx
import numpy as np
import onnx
import psutil
import pytest
import yaml

from quantmill.tasks.cache.shared_store import SharedStore
from tests.chat.models import write_optimum
from tests.flows.command import Command, noise, stages
from tests.flows.tiny import write_tiny
from tests.integration.stack import PASSWORDS, ROOT, compose_config, wait_until
from tests.seq2seq.models import sentences, write_export
from tests.support.tasks import detector, draw_squares, write_coco

QUICK = ["calibration=minmax", "refine=none", "verify=none"]


class Team:
    """A user at a third host, with the workers' addresses and a home of their own."""

    def __init__(self, stack):
        self.stack, self.folder, self.inputs = stack, stack.folder, write_tiny(stack.folder / "inputs")
        given = stack.config["services"]["cpu-worker"]["environment"]
        self.variables = {key: value for key, value in stack.environment("cpu-worker").items() if key in given}
        del self.variables["QUANTMILL_HOME"]
        self.variables["QUANTMILL_LEASE_SECONDS"] = "15"
        self.command = Command(stack.folder / "user", self.variables["PREFECT_API_URL"], self.variables)
        login = tuple(self.variables["PREFECT_API_AUTH_STRING"].split(":", 1))
        self.api = httpx.Client(base_url=self.variables["PREFECT_API_URL"], auth=login, trust_env=False, timeout=60)
        wait_until(lambda: {"cpu", "gpu"} <= {pool["name"] for pool in self.post("/work_pools/filter")}, "the pools")

    def post(self, path, **content):
        return self.api.post(path, json=content).raise_for_status().json()

    def flow_runs(self, deployment, *states):
        found = self.post("/flow_runs/filter", deployments={"name": {"any_": [deployment]}}, sort="START_TIME_ASC")
        return [run for run in found if not states or run["state_type"] in states]

    def finished(self, run):
        def final():
            state = self.api.get(f"/flow_runs/{run['id']}").json()["state"]
            return state if state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") else None

        return wait_until(final, f"the end of {run['name']}")

    def log(self, run):
        lines = self.post("/logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}}, sort="TIMESTAMP_ASC")
        return "\n".join(line["message"] for line in lines)

    def deployment(self, name):
        [found] = self.post("/deployments/filter", deployments={"name": {"any_": [name]}})
        return found

    def deploy_and_run(self, name, *words, cwd):
        self.command.call("deploy", name, *words, cwd=cwd)
        return self.post(f"/deployments/{self.deployment(name)['id']}/create_flow_run")

    def nights(self, deployment, *years):
        """Have the schedule's runs of past years fall due."""
        span = {"start_time": f"{years[0]}-01-01T00:00Z", "end_time": f"{years[-1]}-12-31T00:00Z"}
        self.post(f"/deployments/{deployment['id']}/schedule", **span, min_runs=len(years))
        return [run for run in self.flow_runs(deployment["name"]) if int(run["expected_start_time"][:4]) in years]

    def artifact(self, run, key):
        [found] = self.post(
            "/artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}, "key": {"any_": [key]}}
        )
        return found["data"]

    def shared(self, pattern):
        with mock.patch.dict(os.environ, self.variables):
            store = SharedStore(self.variables["QUANTMILL_STORE"])
            return store.filesystem.glob(f"{store.root}/{pattern}")

    def champion(self):
        """Return its version, its source and the run that made it."""
        version = self.command.mlflow.get_model_version_by_alias("tiny", "champion")
        return version.version, version.tags["source.uri"], version.run_id

    @contextmanager
    def using_mlflow(self):
        import mlflow

        with mock.patch.dict(os.environ, self.variables):
            mlflow.set_tracking_uri(self.variables["MLFLOW_TRACKING_URI"])
            try:
                yield mlflow
            finally:
                mlflow.set_tracking_uri(None)

    def register_float_models(self):
        """Two versions of `float`, logged as a training job would log them."""
        first, second = (onnx.load(self.folder / "inputs" / "model.onnx") for _ in range(2))
        weight = second.graph.initializer[0]
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.05, weight.name))
        options = dict(pip_requirements=[], registered_model_name="float", save_as_external_data=False)
        with self.using_mlflow() as mlflow, mlflow.start_run(experiment_id="0"):
            self.float_ids = [mlflow.onnx.log_model(model, name="net", **options).model_id for model in (first, second)]


@pytest.fixture(scope="module")
def team(stack):
    team = Team(stack)
    with closing(team.api):
        yield team


def test_ports_are_on_loopback_and_no_password_has_a_default(described, tmp_path):
    services = described.config["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, service in services.items() if service.get("profiles")] == ["gpu-worker"]
    cpu, gpu = ({volume["source"] for volume in services[name]["volumes"]} for name in ("cpu-worker", "gpu-worker"))
    assert not cpu & gpu
    for name in PASSWORDS:
        lines = (described.folder / ".env").read_text().splitlines()
        (tmp_path / ".env").write_text("\n".join(line for line in lines if not line.startswith(name)))
        assert f"Set {name}" in compose_config(tmp_path / ".env").stderr


@pytest.mark.slow
def test_a_nightly_follows_its_source_and_outlives_a_gpu_worker(team, tmp_path):
    client, held_out = team.command.mlflow, dict(np.load(team.folder / "inputs" / "eval.npz"))
    labels, source = held_out.pop("labels"), "models:/float@production"
    team.register_float_models()
    client.set_registered_model_alias("float", "production", "1")
    team.command.call(*team.inputs, *QUICK, f"model.path={source}", "output_dir=trial", cwd=tmp_path)
    stalling = "train.activations={_target_: tests.integration.stalling.Stalling, on_home: gpu-worker}"
    words = ["--config", "trial/config.yaml", "train=lsq", "train.scope=blocks", "train.steps=20", stalling]
    words += ["placement.train=gpu", "model.name=tiny", "output_dir=out"]
    team.command.call("deploy", "nightly", "--interval", 30, *words, cwd=tmp_path)
    first = wait_until(lambda: team.flow_runs("nightly", "PENDING", "RUNNING"), "the schedule")[0]
    team.command.call("deploy", "nightly", "--cron", "0 3 29 2 *", *words, cwd=tmp_path)
    deployment, stage_deployment = team.deployment("nightly"), f"/deployments/{team.deployment('gpu')['id']}"
    assert [item["schedule"]["cron"] for item in deployment["schedules"]] == ["0 3 29 2 *"]
    operators = {"tags": ["costly"], "job_variables": {"env": {"OMP_NUM_THREADS": "1"}}, "description": "Ours."}
    team.api.patch(stage_deployment, json=operators).raise_for_status()

    # The first night: the GPU worker is lost in mid-training, and one on another home takes over.
    wait_until(lambda: team.shared("train/*.checkpoints/*.safetensors"), "a checkpoint in the shared store")
    wait_until(lambda: "block_loss" in team.command.runs()[-1].data.metrics, "the curve of a stage that still runs")
    team.stack.kill("gpu-worker")
    team.stack.start("gpu-worker", QUANTMILL_HOME=str(team.folder / "spare"))
    assert (team.finished(first)["type"], first["auto_scheduled"]) == ("COMPLETED", True), team.log(first)
    lost, placed = team.flow_runs("gpu")
    assert (lost["state_type"], placed["state_type"]) == ("CRASHED", "COMPLETED")
    assert wait_until(lambda: stages(team.log(placed), "computed"), "the worker's log") == ["train"]
    assert list((team.folder / "spare" / "store" / "input").glob("*/files/model.onnx"))
    run, made = team.command.runs()[-1], (tmp_path / "out" / "model.onnx").read_bytes()
    resumed = int(run.data.metrics["resumed_at_step"])
    steps = sorted(point.step for point in client.get_metric_history(run.info.run_id, "block_loss"))
    assert steps == list(range(1, len(steps) + 1)) and 0 < resumed < len(steps)
    assert f"Resuming train from the checkpoint at step {resumed}" in team.log(placed)
    assert f"resumed at step {resumed}" in team.log(first)
    assert not team.shared("train/*.checkpoints/*") + team.shared("workers/*/*")
    assert run.data.tags["prefect.flow_run_url"].endswith(first["id"])
    assert run.info.run_id in team.artifact(first, "mlflow-run")
    assert team.champion() == ("1", "models:/float/1", run.info.run_id)

    # A new float version. Three nights are overdue, and one run stands for them.
    client.set_registered_model_alias("float", "production", "2")
    nights = team.nights(deployment, 2012, 2016, 2020)
    assert sorted(team.finished(night)["name"] for night in nights) == ["Completed", "Skipped", "Skipped"]
    assert team.champion() == ("2", "models:/float/2", team.command.runs()[-1].info.run_id)
    assert (tmp_path / "out" / "model.onnx").read_bytes() != made

    # The rollback: nothing is computed or registered again, and the alias follows.
    client.set_registered_model_alias("float", "production", "1")
    changes = {"overrides": [f"output_dir={tmp_path / 'again'}"]}
    again = team.post(f"/deployments/{deployment['id']}/create_flow_run", parameters=changes)
    assert team.finished(again)["type"] == "COMPLETED", team.log(again)
    assert (tmp_path / "again" / "model.onnx").read_bytes() == made
    latest = team.command.runs()[-1]
    assert {value for name, value in latest.data.tags.items() if name.startswith("stage.")} == {"reused"}
    assert (len(client.search_model_versions("name = 'tiny'")), len(team.flow_runs("gpu"))) == (2, 3)
    assert team.champion() == ("1", "models:/float/1", run.info.run_id)
    assert (latest.data.tags["source.given"], latest.data.tags["source.uri"]) == (source, "models:/float/1")
    inputs = client.get_run(latest.info.run_id).inputs
    assert [model.model_id for model in inputs.model_inputs] == [team.float_ids[0]]
    assert sorted(each.dataset.name for each in inputs.dataset_inputs) == ["data.npz", "eval.npz"]
    [result] = json.loads(team.artifact(again, "quantmill-result"))
    assert result["registered"].items() > {"name": "tiny", "version": 1, "holds_alias": True, "is_new": False}.items()
    with team.using_mlflow() as mlflow:
        [scores] = mlflow.pyfunc.load_model("models:/tiny@champion").predict(held_out).values()
    assert np.mean(scores.argmax(1) == labels) > 0.8
    assert team.api.get(stage_deployment).json().items() > operators.items()
    assert {each.info.status for each in team.command.runs()} == {"FINISHED"}

    told = [team.log(first), team.log(placed), json.dumps(deployment), str(run), team.stack.log("cpu-worker")]
    told += [team.stack.log("gpu-worker"), (tmp_path / "out" / "config.yaml").read_text()]
    told += [json.dumps(team.post("/automations/filter"))]
    assert not [password for password in team.stack.passwords.values() if password in "".join(told)]


@pytest.mark.slow
@pytest.mark.parametrize("login", ["admin:wrong", ""])
def test_a_wrong_login_to_prefect_is_named(team, login, tmp_path):
    stranger = dataclasses.replace(team.command, variables=team.variables | {"PREFECT_API_AUTH_STRING": login})
    for words in ([], ["deploy", "never"]):
        [message] = stranger.call(*words, *team.inputs, cwd=tmp_path, code=2).stderr.splitlines()
        assert "refuses the login" in message and "PREFECT_API_AUTH_STRING" in message


@pytest.mark.long
def test_a_missed_gate_has_its_own_state_no_traceback_and_the_documented_notification(team, tmp_path):
    heard = queue.Queue()

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.put(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as chat:
        threading.Thread(target=chat.handle_request, daemon=True).start()
        kind = team.api.get("/block_types/slug/custom-webhook").json()["id"]
        [schema] = team.post("/block_schemas/filter", block_schemas={"block_type_id": {"any_": [kind]}})
        data = {"name": "chat", "url": f"http://127.0.0.1:{chat.server_port}", "json_data": {"text": "{{body}}"}}
        block = team.post("/block_documents/", name="chat", data=data, block_type_id=kind, block_schema_id=schema["id"])
        documented = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/reference/prefect.md").read_text(), re.DOTALL)[1]
        automation = team.post("/automations/", **yaml.safe_load(documented.replace("BLOCK_ID", block["id"])))
        run = team.deploy_and_run("strict", *team.inputs, *QUICK, "gate.max_size_mb=1e-9", cwd=tmp_path)
        state, text = team.finished(run), heard.get(timeout=300)
        team.api.delete(f"/automations/{automation['id']}").raise_for_status()
    assert (state["type"], state["name"], state["message"][:16]) == ("FAILED", "GateMissed", "gate.max_size_mb")
    assert state["message"] in text and run["id"] in text
    wait_until(lambda: not psutil.Process(team.stack.processes["cpu-worker"].pid).children(), "the end of its process")
    assert "Traceback" not in team.log(run) + team.stack.log("cpu-worker").partition(run["id"])[2]


@pytest.mark.long
@pytest.mark.parametrize("lost", ["host", "worker"])
def test_a_run_whose_worker_is_killed_ends_in_prefect_and_mlflow(team, lost, tmp_path):
    """Without its host, the Prefect server tells the MLflow server. A database has only the watchdog to tell it."""
    uri = team.variables["MLFLOW_TRACKING_URI"] if lost == "host" else f"sqlite:///{tmp_path / 'mlflow.db'}"
    client = dataclasses.replace(team.command, variables={"MLFLOW_TRACKING_URI": uri}).mlflow
    experiment = client.create_experiment(lost, None if lost == "host" else tmp_path.as_uri())
    words = [f"--job-variable=env.MLFLOW_TRACKING_URI={uri}", f"--job-variable=env.MLFLOW_EXPERIMENT_NAME={lost}"]
    run = team.deploy_and_run(lost, *words, *team.inputs, *QUICK, "train=lsq", "train.steps=10000000", cwd=tmp_path)
    [tracked] = wait_until(lambda: client.search_runs([experiment], "metrics.train_loss >= 0"), "training")
    team.stack.kill("cpu-worker", daemons=lost == "host")
    try:
        assert team.finished(run)["type"] == "CRASHED"
        [ended] = wait_until(lambda: client.search_runs([experiment], "attributes.status = 'KILLED'"), "MLflow")
    finally:
        team.stack.start("cpu-worker")
    assert ended.info.run_id == tracked.info.run_id and ended.info.end_time >= ended.info.start_time


@pytest.mark.long
def test_a_sweep_fans_out_and_a_workers_refusal_comes_back_untried_again(team, tmp_path):
    before = len(team.flow_runs("gpu"))
    words = [*team.inputs, *QUICK, "seed=1", "overrides=[],[{name:absent}]"]
    done = team.command.call("-m", "--pool", "gpu", *words, cwd=tmp_path, code=2)
    assert "absent" in "".join(noise(done.stderr))
    # Either trial may be the first to ask for the stages that they share.
    assert {"observe", "calibrate", "export", "size"} <= set(stages(done.stdout, "computed on gpu"))
    assert stages(done.stdout, "computed in") == []
    assert sorted(run["state_name"] for run in team.flow_runs("gpu")[before:]) == ["BadInput", "Completed"]
    assert len(list(tmp_path.glob("out/*/model.onnx"))) == 1


@pytest.mark.long
def test_a_lost_worker_is_replaced_and_cancelling_stops_the_stage(team, tmp_path):
    words = [*team.inputs, *QUICK, "train=lsq", "train.steps=10000000", "placement.train=gpu"]
    with team.command.start(*words, cwd=tmp_path) as process:
        try:
            [lost] = wait_until(lambda: team.flow_runs("gpu", "RUNNING"), "the stage")
            wait_until(lambda: "train_loss" in team.command.runs()[-1].data.metrics, "the curve")
            team.stack.kill("gpu-worker")
            team.stack.start("gpu-worker")
            assert team.finished(lost)["type"] == "CRASHED"
            [second] = wait_until(lambda: team.flow_runs("gpu", "RUNNING"), "the second try")
            own = team.command.runs()[-1].data.tags["prefect.flow_run_id"]
            team.post(f"/flow_runs/{own}/set_state", state={"type": "CANCELLING"})
            stderr = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert (process.returncode, "Try 1 of train failed" in stderr) == (1, True), stderr
    assert team.finished(second)["type"] == "CANCELLED"
    run = team.command.runs()[-1]
    assert (run.info.status, "train_loss" in run.data.metrics) == ("KILLED", True)


@pytest.mark.long
def test_the_s3_store_is_listed_and_supplies_inputs(team, tmp_path):
    upload = f"import s3fs; s3fs.S3FileSystem().put({str(team.folder / 'inputs')!r}, 'quantmill/in', recursive=True)"
    subprocess.run([sys.executable, "-c", upload], env=team.stack.environment("bucket"), check=True)
    words = "model.path=s3://quantmill/in/model.onnx", "data.path=s3://quantmill/in/data.npz", *QUICK
    assert "load" in stages(team.command.call(*words, cwd=tmp_path).stdout, "reused")
    listed = team.command.call("cache", "--max-size", "0", cwd=tmp_path).stdout.partition("s3://")[2]
    assert "Others are in use" in listed
    assert "calibrate" in listed


@pytest.mark.long
def test_a_run_outlives_the_mlflow_server_and_is_logged_when_it_is_back(team, tmp_path):
    with team.command.start(*team.inputs, *QUICK, "train=lsq", "train.steps=100", cwd=tmp_path) as process:
        next(line for line in process.stdout if line.startswith("inputs"))
        team.stack.kill("mlflow")
        stderr = process.communicate()[1]
    assert (process.returncode, noise(stderr), "quantmill log" in stderr) == (0, [], True)
    team.stack.start("mlflow")
    team.stack.wait_until_healthy("mlflow")
    assert "Runs logged: 1." in team.command.call("log", cwd=tmp_path).stdout
    run = team.command.mlflow.get_run(team.command.runs()[-1].info.run_id)
    assert (run.info.status, len(run.outputs.model_outputs)) == ("FINISHED", 1)
    assert run.data.metrics.items() > json.loads((tmp_path / "out" / "metrics.json").read_text()).items()


@pytest.mark.slow
def test_a_chat_models_layers_are_quantized_on_a_pool(team, tmp_path):
    words = f"model.path={write_optimum(tmp_path / 'model', 'merged')}", "precision=w4", "data.samples=8"
    done = team.command.call(*words, "data.max_length=16", "placement.refine=gpu", cwd=tmp_path)
    assert re.findall(r"^(\w+) +computed on gpu", done.stdout, re.MULTILINE) == ["quantize"]
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert 0 < metrics["kl"] < 0.05


@pytest.mark.slow
def test_the_graphs_of_an_encoder_and_a_decoder_share_weights_on_a_pool(team, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(sentences(16)))
    words = f"model.path={write_export(tmp_path / 'model', 'uncached')}", "data.path=texts.txt", "refine=none"
    done = team.command.call(
        *words, "search.floor_db=null", "placement.refine=gpu", "placement.export=gpu", cwd=tmp_path
    )
    assert re.findall(r"^(\w+) +computed on gpu", done.stdout, re.MULTILINE) == [
        "export",
        "share",
        "export",
        "assemble",
    ]
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["encoder_shared_weights"] == 1


@pytest.mark.slow
def test_a_worker_gets_the_configs_beside_the_model_and_the_labels_beside_the_photos(team, tmp_path):
    onnx.save(detector(), tmp_path / "model.onnx")
    (tmp_path / "preprocessor_config.json").write_text('{"size": 64, "do_normalize": false}')
    write_coco(tmp_path / "boxes.json", draw_squares(tmp_path / "photos", 24))
    words = "model.path=model.onnx", "data.path=photos", "data.resize=letterbox", "refine=none", "search.floor_db=null"
    done = team.command.call(*words, "placement.verify=gpu", cwd=tmp_path)
    assert re.search(r"^verify +computed on gpu", done.stdout, re.MULTILINE)
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["float_score"] == pytest.approx(100)
