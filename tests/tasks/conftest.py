import pytest

from quantmill.tasks.environment import quiet_dependencies

quiet_dependencies()  # Before any test imports MLflow, which reads its telemetry switch then.


@pytest.fixture(scope="session")
def mlflow_home(tmp_path_factory):
    """One home for all these tests, since creating MLflow's tables takes seconds. Its name is hard on a URI."""
    return tmp_path_factory.mktemp("state") / "my hôme?50%20#[1]"


@pytest.fixture
def client(mlflow_home, tmp_path, monkeypatch):
    from quantmill.tasks.tracking.mlflow_store import open_experiment

    monkeypatch.setenv("QUANTMILL_HOME", str(mlflow_home))
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.setenv(name, "")  # Has the variable restored even if MLflow sets it.
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    return open_experiment()[0]
