"""Trials in other processes: joblib's, Submitit's local executor's and a local Ray cluster's."""

import importlib.util
import ipaddress
import signal
import sys
import time
from contextlib import suppress

import optuna
import psutil
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from quantmill.flows.cli import main
from tests.flows.command import OUTPUTS, Command, contents, noise
from tests.flows.test_sweeps import family, flow_runs


def needs(module, extra):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs the {extra} extra")


JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
LAUNCHERS = [
    pytest.param(JOBLIB, id="joblib"),
    pytest.param(["hydra/launcher=submitit_local"], id="submitit", marks=needs("submitit", "submitit")),
    pytest.param(
        ["hydra/launcher=ray", "hydra.launcher.ray.init.num_cpus=2"], id="ray", marks=needs("prefect_ray", "ray")
    ),
]


@pytest.mark.long
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_parallel_trials_share_a_stage_and_a_flow_run(launcher, command, tiny, tmp_path):
    seed = f"seed={len(launcher[0])}"  # Samples that no other test has observed.
    done = command.run(*tiny, "-m", *launcher, "calibration=minmax,percentile", f"{seed}00", cwd=tmp_path)
    sweep, trials = family(command)
    assert sorted(run.data.tags["stage.observe"] for run in trials) == ["computed", "reused"]
    assert [(run.info.status, "speedup" in run.data.metrics) for run in trials] == [("FINISHED", True)] * 2
    assert flow_runs(command, sweep) == ("Completed", {run.info.run_name: "Completed" for run in trials})
    assert sorted(contents(tmp_path / "out" / "calibration-minmax")) == OUTPUTS
    logs = [file.read_text() for file in (tmp_path / "out").glob(".submitit/*/*.out")]
    assert "[2] export" in "".join([done.stdout, *logs])
    assert [line for line in noise(done.stderr) if " warning: " not in line] == []  # Ray puts its own prefix first.


@pytest.mark.long
@pytest.mark.parametrize("launcher", [pytest.param([], id="basic"), *LAUNCHERS])
def test_one_cancel_stops_a_sweep_and_all_its_processes(launcher, command, prefect_api, tiny, tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.storage=sqlite:///study.db", "--objective", "sqnr_db"
    words = "-m", *launcher, *search, "train=lsq", "train.steps=range(1000000,2000000)"
    earlier = {run.info.run_id for run in command.runs()}
    with command.start(*tiny, *words, cwd=tmp_path) as process:
        try:
            while not any("stage.calibrate" in r.data.tags for r in command.runs() if r.info.run_id not in earlier):
                assert process.poll() is None, process.communicate()
                time.sleep(1)
            processes = psutil.Process(process.pid).children(recursive=True)
            assert_on_loopback(processes)
            run = family(command)[0].data.tags["prefect.flow_run_id"]
            prefect_api.post(f"/flow_runs/{run}/set_state", json={"state": {"type": "CANCELLING"}})
            stderr = process.communicate(timeout=300)[1]
        finally:
            process.send_signal(signal.SIGTERM)
    assert (process.returncode, [line[:18] for line in noise(stderr)]) == (1, ["error: Interrupted"])
    assert [p for p in psutil.wait_procs(processes, timeout=120)[1] if p.status() != psutil.STATUS_ZOMBIE] == []
    sweep, trials = family(command)
    assert {run.info.status for run in (sweep, *trials)} == {"KILLED"}
    state, subflows = flow_runs(command, sweep)
    assert (state, set(subflows.values())) == ("Cancelled", {"Cancelled"})

    study = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/study.db")
    assert [trial.state.name for trial in study.trials] == ["FAIL", "FAIL", "WAITING", "WAITING"]


def assert_on_loopback(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline()), "it queries cloud metadata"
            for connection in process.net_connections("tcp"):
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process.cmdline()


@pytest.mark.long
@needs("prefect_ray", "ray")
def test_ray_runs_on_the_embedded_server_and_refuses_what_it_could_never_place(first, command, tiny, tmp_path):
    words = *tiny, "-m", "hydra/launcher=ray", "hydra.launcher.ray.init.num_cpus=1", "verify=none"
    assert "The best is trial" in Command(first.command.home).run(*words, cwd=tmp_path).stdout
    [message] = noise(command.run(*words, "hydra.launcher.ray.remote.num_cpus=2", cwd=tmp_path, code=2).stderr)
    assert "asks for 2 CPU a trial, and this host has 1" in message


@pytest.mark.parametrize(("launcher", "extra"), [("ray", "ray"), ("submitit_local", "submitit")])
def test_a_launcher_that_is_not_installed_names_its_extra(launcher, extra, capsys, monkeypatch):
    Plugins.instance()  # Registers the installed launchers, once.
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "submitit_local.yaml", raising=False)
    monkeypatch.setitem(sys.modules, "prefect_ray", None)
    assert main(["-m", f"hydra/launcher={launcher}"]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert message.endswith(f"'.[{extra}]'")


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["hydra/launcher=submitit_slurm"], marks=needs("submitit", "submitit")),
        pytest.param(["hydra/launcher=ray", "hydra.launcher.ray.init.address=auto"], marks=needs("prefect_ray", "ray")),
    ],
)
def test_a_cluster_is_refused_without_servers_that_it_can_reach(words, tmp_path):
    assert "Set PREFECT_API_URL and MLFLOW" in Command(tmp_path).call("-m", *words, cwd=tmp_path, code=2).stderr
