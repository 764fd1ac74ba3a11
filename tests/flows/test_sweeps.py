"""Sweeps through Hydra's sweepers and launchers, and comparing their trials."""

import csv
import io
import json
import shlex
from types import SimpleNamespace

import pytest

from quantmill.flows.sweep.ranking import Objective, labels, pareto_front, ranked
from quantmill.result import Result
from tests.flows.command import OUTPUTS, Command, contents, noise, stages


def family(command):
    """Return the latest sweep's run, and its trials."""
    runs = command.runs()
    parent = [run for run in runs if "quantmill.sweep" in run.data.tags][-1]
    return parent, [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]


@pytest.fixture(scope="module")
def grid(first, prefect_url, tiny, tmp_path_factory):
    command, folder = Command(first.command.home, prefect_url), tmp_path_factory.mktemp("grid")
    words = "precision=w8a8,w4a4", "target=academic", "-m", "calibration=minmax,percentile", "seed=11"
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


def test_a_sweep_ends_ranked_with_a_command_that_gives_the_best_again(grid, prefect_url, first, tmp_path):
    best_first = sorted(grid.trials, key=lambda run: -run.data.metrics["sqnr_db"])
    rows = [line for line in grid.done.stdout.splitlines() if line.startswith("calibration-")]
    assert [row.split()[0] for row in rows] == [run.info.run_name for run in best_first]
    assert f"{best_first[0].data.metrics['sqnr_db']:.1f} dB" in rows[0]
    assert grid.parent.data.tags["best.run_id"] == best_first[0].info.run_id
    repeat = grid.done.stdout.partition("Repeat it with: ")[2].splitlines()[0]
    elsewhere = {"MLFLOW_TRACKING_URI": first.command.mlflow.tracking_uri}
    cold = Command(tmp_path / "home", prefect_url, elsewhere)
    assert stages(cold.call(*shlex.split(repeat)[1:], "output_dir=.", cwd=tmp_path).stdout, "reused") == []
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


def test_a_misspelt_objective_is_named_after_the_first_trial(command, tiny, tmp_path):
    done = command.call(*tiny, "-m", "verify=none", "--objective", "size_md", cwd=tmp_path, code=2)
    assert [line.split()[0] for line in done.stderr.splitlines() if "size_mb?" in line] == ["warning:", "error:"]


@pytest.mark.long
def test_parallel_trials_compute_a_shared_stage_once(command, tiny, tmp_path):
    words = "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "calibration=minmax,percentile", "seed=12"
    done = command.run(*tiny, *words, cwd=tmp_path)
    trials = family(command)[1]
    assert sorted(run.data.tags["stage.observe"] for run in trials) == ["computed", "reused"]
    assert [(run.info.status, "speedup" in run.data.metrics) for run in trials] == [("FINISHED", True)] * 2
    assert "[2] export" in done.stdout
    assert noise(done.stderr) == []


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
