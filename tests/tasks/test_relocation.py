"""A QUANTMILL_HOME that was moved or copied."""

import shutil
from pathlib import Path

import pytest

from quantmill.tasks.cache import workspaces
from quantmill.tasks.tracking import recovery
from quantmill.tasks.tracking.mlflow_spool import Spool
from quantmill.tasks.tracking.mlflow_store import open_experiment
from quantmill.tasks.tracking.tracker import tracked_run


def log_file(text):
    with workspaces.workspace() as workspace, tracked_run("run", workspace) as tracker:
        (workspace / "note.txt").write_text(text)
        tracker.log_files([workspace / "note.txt"])
    return tracker.run_id


def logged_text(run):
    return Path(open_experiment()[0].download_artifacts(run, "note.txt")).read_text()


@pytest.fixture
def old(client, mlflow_home, tmp_path, monkeypatch):
    """A home of this test's own. Copying the tables is quicker than creating them."""
    monkeypatch.setenv("QUANTMILL_HOME", str(shutil.copytree(mlflow_home, tmp_path / "old hôme%20")))
    return tmp_path / "old hôme%20"


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("database", ["in the home", "elsewhere"])
def test_nothing_is_written_to_the_old_place_and_earlier_runs_open(transfer, database, old, tmp_path, monkeypatch):
    if database == "elsewhere":
        open_experiment()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy(old / 'mlflow.db', tmp_path)}")
    earlier = log_file("before")
    monkeypatch.setenv("QUANTMILL_HOME", str(transfer(old, tmp_path / "new")))
    left = sorted(old.rglob("*")), old.exists()
    later = log_file("after")
    assert (sorted(old.rglob("*")), old.exists()) == left
    shutil.rmtree(old, ignore_errors=True)
    assert (logged_text(earlier), logged_text(later)) == ("before", "after")


def test_a_run_that_waits_to_be_logged_moves_along(old, tmp_path, monkeypatch):
    client, experiment = open_experiment()
    run = client.create_run(experiment).info.run_id
    (tmp_path / "note.txt").write_text("late")
    Spool(run, files={"note.txt": str(tmp_path / "note.txt")}).save(recovery.unlogged_folder(client) / run)
    monkeypatch.setenv("QUANTMILL_HOME", str(old.rename(tmp_path / "new")))
    assert recovery.log_unlogged(open_experiment()[0]) == (1, 0)
    assert (logged_text(run), old.exists()) == ("late", False)


def test_artifacts_that_stayed_behind_and_a_location_of_the_users_own_are_left_alone(old, tmp_path, monkeypatch):
    behind, own = log_file("behind"), (tmp_path / "mine" / "artifacts").as_uri()
    open_experiment()[0].create_experiment("own", own)
    (tmp_path / "new").mkdir()
    shutil.move(old / "mlflow.db", tmp_path / "new")
    monkeypatch.setenv("QUANTMILL_HOME", str(tmp_path / "new"))
    assert logged_text(behind) == "behind"
    assert open_experiment()[0].get_experiment_by_name("own").artifact_location == own
