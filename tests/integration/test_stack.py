"""Schedules and work pools on the compose file's servers. The GPU worker has no GPU here, and computes on its CPU."""

import json
import os
import subprocess
import sys
from contextlib import closing
from unittest import mock

import httpx
import numpy as np
import pytest

from tests.flows.command import Command, noise, stages
from tests.flows.tiny import write_tiny
from tests.integration.stack import PASSWORDS, compose_config, wait_until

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


def test_a_schedule_fires_trains_on_the_gpu_pool_and_registers_once(team, tmp_path):
    import mlflow

    words = [*team.inputs, *QUICK, "train=lsq", "train.steps=3", "placement.train=gpu", "model.name=tiny"]
    team.command.call("deploy", "nightly", "--interval", 30, *words, cwd=tmp_path)
    first = wait_until(lambda: team.flow_runs("nightly", "PENDING", "RUNNING"), "the schedule")[0]
    team.command.call("deploy", "nightly", "--cron", "0 3 29 2 *", *words, cwd=tmp_path)
    [deployment] = team.post("/deployments/filter", deployments={"name": {"any_": ["nightly"]}})
    assert [item["schedule"]["cron"] for item in deployment["schedules"]] == ["0 3 29 2 *"]
    assert (team.finished(first)["type"], first["auto_scheduled"]) == ("COMPLETED", True), team.log(first)

    [placed] = team.flow_runs("gpu")
    assert wait_until(lambda: stages(team.log(placed), "computed"), "the worker's log") == ["train"]
    assert list((team.folder / "gpu-worker" / "store" / "input").glob("*/files/model.onnx"))
    with mock.patch.dict(os.environ, team.variables):
        mlflow.set_tracking_uri(team.variables["MLFLOW_TRACKING_URI"])
        try:
            held_out = dict(np.load(team.folder / "inputs" / "eval.npz"))
            labels = held_out.pop("labels")
            [scores] = mlflow.pyfunc.load_model("models:/tiny@champion").predict(held_out).values()
        finally:
            mlflow.set_tracking_uri(None)
    assert np.mean(scores.argmax(1) == labels) > 0.8
    run = team.command.runs()[0]
    assert run.data.tags["prefect.flow_run_url"].endswith(first["id"])
    assert "train_loss" in run.data.metrics
    [link] = team.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [first["id"]]}})
    assert run.info.run_id in link["data"]

    changes = {"overrides": [f"output_dir={tmp_path / 'again'}"]}
    again = team.post(f"/deployments/{deployment['id']}/create_flow_run", parameters=changes)
    assert team.finished(again)["type"] == "COMPLETED", team.log(again)
    assert (tmp_path / "again" / "model.onnx").read_bytes() == (tmp_path / "out" / "model.onnx").read_bytes()
    latest = team.command.runs()[-1]
    assert {value for name, value in latest.data.tags.items() if name.startswith("stage.")} == {"reused"}
    assert len(team.command.mlflow.search_model_versions("name = 'tiny'")) == len(team.flow_runs("gpu")) == 1

    told = [team.log(first), team.log(placed), json.dumps(deployment), str(run), team.stack.log("cpu-worker")]
    told += [team.stack.log("gpu-worker"), (tmp_path / "out" / "config.yaml").read_text()]
    assert not [password for password in team.stack.passwords.values() if password in "".join(told)]


@pytest.mark.long
def test_a_sweep_fans_out_and_a_workers_refusal_comes_back_untried_again(team, tmp_path):
    before = len(team.flow_runs("gpu"))
    words = [*team.inputs, *QUICK, "seed=1", "overrides=[],[{name:absent}]"]
    done = team.command.call("-m", "--pool", "gpu", *words, cwd=tmp_path, code=2)
    assert "absent" in "".join(noise(done.stderr))
    assert stages(done.stdout, "computed on gpu")[-4:] == ["observe", "calibrate", "export", "size"]
    assert stages(done.stdout, "computed in") == []
    assert sorted(run["state_name"] for run in team.flow_runs("gpu")[before:]) == ["BadInput", "Completed"]
    assert len(list(tmp_path.glob("out/*/model.onnx"))) == 1


@pytest.mark.long
def test_a_lost_worker_is_replaced_and_cancelling_stops_the_stage(team, tmp_path):
    words = [*team.inputs, *QUICK, "train=lsq", "train.steps=10000000", "placement.train=gpu"]
    with team.command.start(*words, cwd=tmp_path) as process:
        try:
            [lost] = wait_until(lambda: team.flow_runs("gpu", "RUNNING"), "the stage")
            wait_until(lambda: "calibrate" in team.log(lost), "the worker's first stages")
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
    assert team.command.runs()[-1].info.status == "KILLED"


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
