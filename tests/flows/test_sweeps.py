"""Sweeps through Hydra's sweepers and launchers, and comparing their trials."""

import csv
import io
import json
import shlex
import time
from types import SimpleNamespace

import onnx
import optuna
import pytest

from quantmill.errors import InputError
from quantmill.findings import Findings
from quantmill.flows.sweep.ranking import Objective, labels, pareto_front, ranked
from quantmill.flows.sweep.search_space import distributions, violations
from quantmill.pipeline.gates import missed_gates
from quantmill.result import Result
from quantmill.settings import GateSettings
from tests.flows.command import OUTPUTS, Command, contents, noise, stages
from tests.support.models import residual_cnn

CALLBACK = """
from hydra.experimental.callback import Callback

class Mine(Callback):
    def on_job_end(self, config, job_return, **_):
        print("ended", job_return.status.name)
"""


def family(command):
    """Return the latest sweep's run, and its trials."""
    runs = command.runs()
    parent = [run for run in runs if "quantmill.sweep" in run.data.tags][-1]
    return parent, [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]


def flow_runs(command, sweep):
    """Return the state of the sweep's flow run, and those of its subflows by name."""
    run = sweep.data.tags["prefect.flow_run_id"]
    [[state]] = command.prefect_rows(f"SELECT state_name FROM flow_run WHERE id = '{run}'")
    under = f"JOIN task_run ON task_run.id = parent_task_run_id WHERE task_run.flow_run_id = '{run}'"
    return state, dict(command.prefect_rows(f"SELECT flow_run.name, flow_run.state_name FROM flow_run {under}"))


@pytest.fixture(scope="module")
def grid(first, prefect_url, tiny, tmp_path_factory):
    command, folder = Command(first.command.home, prefect_url), tmp_path_factory.mktemp("grid")
    words = "precision=w8a8,w4a4", "target=academic", "-m", "calibration=minmax,percentile", "seed=11"
    words += "model.name=swept", "run.tags.team=vision"
    done = command.call(*tiny, *words, "--objective", "sqnr_db", cwd=folder)
    parent, trials = family(command)
    return SimpleNamespace(folder=folder, done=done, parent=parent, trials=trials)


def test_a_sweep_is_one_parent_with_a_child_and_a_folder_for_each_trial(grid):
    names = [f"calibration-{o}_precision-{p}" for o in ("minmax", "percentile") for p in ("w8a8", "w4a4")]
    assert [(run.info.run_name, run.info.status) for run in grid.trials] == [(name, "FINISHED") for name in names]
    assert grid.parent.info.status == "FINISHED"
    assert sorted(path.name for path in (grid.folder / "out").iterdir()) == [*sorted(names), "pareto.png"]
    assert all(sorted(contents(grid.folder / "out" / name)) == OUTPUTS for name in names)
    assert (grid.folder / "out" / "pareto.png").read_bytes().startswith(b"\x89PNG")
    computed = stages(grid.done.stdout, "computed")
    assert [computed.count(stage) for stage in ("observe", "calibrate", "export")] == [1, 4, 4]
    assert noise(grid.done.stderr) == []
    assert [path.name for path in grid.folder.iterdir()] == ["out"]


def test_a_sweep_is_one_flow_run_with_its_trials_under_it(grid, command):
    assert flow_runs(command, grid.parent) == ("Completed", {run.info.run_name: "Completed" for run in grid.trials})
    assert {run.data.tags["team"] for run in (grid.parent, *grid.trials)} == {"vision"}


def test_a_sweep_registers_only_its_best_trial_and_says_so(grid, command):
    [version] = command.mlflow.search_model_versions("name = 'swept'")
    assert version.run_id == grid.parent.data.tags["best.run_id"]
    assert f"registers only its best trial, here {grid.parent.data.tags['best.trial']}." in grid.done.stdout


def test_a_sweep_ends_ranked_with_a_command_that_gives_the_best_again(grid, prefect_url, first, tmp_path):
    best_first = sorted(grid.trials, key=lambda run: -run.data.metrics["sqnr_db"])
    rows = [line for line in grid.done.stdout.splitlines() if line.startswith("calibration-")]
    assert [row.split()[0] for row in rows] == [run.info.run_name for run in best_first]
    assert f"{best_first[0].data.metrics['sqnr_db']:.1f} dB" in rows[0]
    assert grid.parent.data.tags["best.run_id"] == best_first[0].info.run_id
    repeat = grid.done.stdout.partition("Repeat it with: ")[2].splitlines()[0]
    elsewhere = {"MLFLOW_TRACKING_URI": first.command.mlflow.tracking_uri}
    cold = Command(tmp_path / "home", prefect_url, elsewhere)
    assert (
        stages(cold.call(*shlex.split(repeat)[1:], "output_dir=.", "model.name=null", cwd=tmp_path).stdout, "reused")
        == []
    )
    before = grid.folder / "out" / best_first[0].info.run_name
    assert all(
        (tmp_path / name).read_bytes() == (before / name).read_bytes() for name in ("model.onnx", "encodings.json")
    )


def test_compare_shows_only_the_settings_that_differ(grid, command, tmp_path):
    def compare(*words):
        return command.call("compare", *words, cwd=tmp_path).stdout

    sweep = grid.parent.info.run_id[:8]
    assert compare(sweep).split()[:5] == ["run", "status", "calibration.method", "precision", "float"]
    rows = list(csv.DictReader(io.StringIO(compare(sweep, "--format", "csv"))))
    assert [float(row["sqnr_db"]) for row in rows] == [run.data.metrics["sqnr_db"] for run in grid.trials]
    pair = json.loads(compare(grid.trials[0].info.run_id, grid.trials[1].info.run_name, "--format=json"))["runs"]
    assert [run["settings"] for run in pair] == [{"precision": "w8a8"}, {"precision": "w4a4"}]
    assert "No run is called" in command.call("compare", "' or 1=1", cwd=tmp_path, code=2).stderr

    command.mlflow.update_run(grid.trials[3].info.run_id, name="=1+1")
    assert ",'=1+1," in compare(sweep, "--format", "csv")


def test_a_sweep_goes_on_after_a_trial_fails(command, tiny, tmp_path):
    done = command.call(*tiny, "-m", "overrides=[{name:absent}],[]", "verify=none", cwd=tmp_path, code=2)
    [message] = noise(done.stderr)
    assert "absent" in message
    failed, finished = family(command)[1]
    assert (failed.info.status, finished.info.status) == ("FAILED", "FINISHED")
    assert f"{failed.info.run_name} failed" in " ".join(done.stdout.split())
    assert sorted(contents(tmp_path / "out" / finished.info.run_name)) == OUTPUTS
    assert not (tmp_path / "out" / failed.info.run_name).exists()
    assert flow_runs(command, family(command)[0])[0] == "Failed"


def test_a_misspelt_objective_is_named_after_the_first_trial(command, tiny, tmp_path):
    done = command.call(*tiny, "-m", "verify=none", "--objective", "size_md", cwd=tmp_path, code=2)
    assert [line.split()[0] for line in done.stderr.splitlines() if "size_mb?" in line] == ["warning:", "error:"]


@pytest.mark.parametrize("objective", ["size_mb", "size_ratio,min:float_size_mb"])
def test_optuna_searches_past_trials_that_are_refused(command, tiny, objective, tmp_path):
    words = (
        "-m",
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=3",
        "hydra.sweeper.sampler.seed=1",
        "verify=none",
        "calibration=percentile",
    )
    done = command.call(
        *tiny, *words, "calibration.percentile=interval(0.0,100.0)", "--objective", objective, cwd=tmp_path, code=2
    )
    parent, trials = family(command)
    drawn = {float(run.data.params["calibration.percentile"]) for run in trials}
    assert len(drawn) + int(parent.data.tags["trials.failed"]) == 3
    assert min(drawn) > 50
    assert "Give a number above 50" in done.stderr
    assert "The best is" in done.stdout


@pytest.mark.slow
def test_a_stored_study_goes_on_and_knows_its_gates(command, tiny, tmp_path):
    def search(*more, code):
        words = "-m", "hydra/sweeper=optuna", "hydra.sweeper.storage=sqlite:///a study.db", "--objective", "size_mb"
        words += "verify=none", "seed=range(0,1000)", "gate.max_size_mb=1e-6", "model.name=searched"
        words += ("model.path=m.onnx",)
        return command.call(*tiny, *words, *more, cwd=tmp_path, code=code)

    onnx.save(model := residual_cnn(), tmp_path / "m.onnx")
    done = search("hydra.sweeper.n_trials=1", code=3)
    assert "Nothing is registered as searched, since no trial meets its gates" in done.stdout
    assert command.mlflow.search_model_versions("name = 'searched'") == []
    assert flow_runs(command, family(command)[0])[0] == "GateMissed"

    study = optuna.load_study(study_name="quantmill", storage=f"sqlite:///{tmp_path}/a study.db")
    for seed, silence in ((77, 3600), (88, -3600)):  # Of a command that was killed, and of one that is at work.
        study.enqueue_trial({"seed": seed})
        study.ask(study.trials[0].distributions).set_user_attr("quantmill.heartbeat", time.time() - silence)
    done = search("hydra.sweeper.n_trials=2", code=3)
    first, _, _, again, new = study.trials
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "FAIL", "RUNNING", "COMPLETE", "COMPLETE"]
    assert again.params == {"seed": 77} and new.params != first.params
    size = family(command)[1][0].data.metrics["size_mb"]
    assert (study.direction.name, again.value) == ("MINIMIZE", size)
    assert again.constraints == {"gate.max_size_mb": pytest.approx(size / 1e-6 - 1)}
    ranked_trials = sorted(line.split()[0] for line in done.stdout.splitlines() if line.endswith("missed a gate"))
    assert ranked_trials == [f"{trial.number + 1}_seed-{trial.params['seed']}" for trial in (first, again, new)]

    assert "was run with precision=w8a8, not w8" in search("precision=w8", code=2).stderr
    assert "other choices for seed" in search("seed=1,2", code=2).stderr
    assert "storage cannot be opened" in search("hydra.sweeper.storage=study.db", code=2).stderr
    model.doc_string = "Retrained."
    onnx.save(model, tmp_path / "m.onnx")
    assert "was run with the model's content" in search(code=2).stderr
    assert len(study.trials) == 5


def test_hydras_sweep_syntax_becomes_optunas_distributions():
    space = distributions(
        ["++a=int(interval(1,9))", "b=tag(log,interval(1e-3,1))", "c=range(0,1,0.25)", "d=2,x,[1]", "e=1"]
    )
    assert space == {
        "a": optuna.distributions.IntDistribution(1, 9),
        "b": optuna.distributions.FloatDistribution(1e-3, 1, log=True),
        "c": optuna.distributions.FloatDistribution(0, 1, step=0.25),
        "d": optuna.distributions.CategoricalDistribution([2, "x", "[1]"]),
    }
    with pytest.raises(InputError, match="cannot search a=tag"):
        distributions(["++a=tag(log,interval(0,1))"])


def test_a_gates_constraint_is_0_if_met_and_grows_with_the_gap():
    gate = GateSettings(min_sqnr_db=30, max_drop=2, min_speedup=1.5, max_size_mb=4)
    metrics = {"sqnr_db": 24, "float_score": 20, "score": 23, "speedup": 2, "size_mb": 3}
    doubted = {"latency": {"doubt": "the host was busy", "interval": None}}
    missed = missed_gates(gate, Findings(metrics, details=doubted), -1)
    found = violations(gate, Result(None, metrics, [], [], missed, "perplexity", -1))
    assert found == {"gate.min_sqnr_db": 0.2, "gate.max_drop": 0.5, "gate.min_speedup": 1, "gate.max_size_mb": 0}


@pytest.mark.slow
def test_a_run_and_a_trial_are_hydra_jobs(command, tiny, tmp_path, monkeypatch):
    (tmp_path / "job_callback.py").write_text(CALLBACK)
    monkeypatch.syspath_prepend(tmp_path)
    words = *tiny, "verify=none", "+hydra.callbacks.mine._target_=job_callback.Mine", "hydra.output_subdir=.hydra"
    assert "ended COMPLETED" in command.call(*words, "hydra.run.dir=runs/${precision}", cwd=tmp_path).stdout
    assert "ended COMPLETED" in command.call(*words, "-m", "hydra.sweep.dir=sweeps", cwd=tmp_path).stdout
    for folder in ("runs/w8a8", "sweeps/trial"):
        assert sorted(path.name for path in (tmp_path / folder).iterdir()) == [".hydra", *OUTPUTS, "report.html"]
    assert not (tmp_path / "out").exists()


def test_ranks_and_the_front_follow_each_metrics_direction_and_the_gates():
    def result(score, size, missed=()):
        return Result(None, {"score": score, "size_mb": size}, [], [], list(missed), "perplexity", -1, True)

    results = {"large": result(20, 9), "beaten": result(30, 5), "small": result(25, 4), "gated": result(1, 1, ["x"])}
    assert ranked(results, Objective.parse("score")) == ["large", "small", "beaten", "gated"]
    assert ranked(results, Objective.parse("max:size_mb")) == ["large", "beaten", "small", "gated"]
    assert pareto_front(results, Objective.parse("score,size_mb")) == ["large", "small"]


def test_trials_that_overlap_in_the_picture_share_a_label():
    points = {1: (10.0, 44.8), 2: (10.0, 44.2), 3: (5.0, 44.5), 4: (5.0, 13.0)}
    assert list(labels(points).values()) == [[1, 2], [3], [4]]
    assert labels({}) == {}
