"""The MLflow store: the one at MLFLOW_TRACKING_URI, or else a SQLite file under QUANTMILL_HOME."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from quantmill.errors import InputError
from quantmill.tasks.environment import home

_DEFAULT_EXPERIMENT = "quantmill"
# MLflow's pages otherwise open in their mode for language-model traces, which hides a run's metrics and parameters.
TRAINING_PAGES = "workflowType=machine_learning"
_KIND = {"mlflow.experimentKind": "custom_model_development"}


def tracking_uri() -> str:
    """Return the store's address, creating the local store if it is the one in use and is not there yet."""
    if given := os.environ.get("MLFLOW_TRACKING_URI"):
        return given
    database = home() / "mlflow.db"
    with FileLock(home() / "mlflow.lock"):
        if not database.exists():
            _create(database)
    return _sqlite_uri(database)


def open_experiment() -> tuple[MlflowClient, str]:
    """Return a client, and the id of the experiment that runs go to."""
    try:
        client = MlflowClient(tracking_uri())
        return client, _experiment_id(client, os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT)
    except Exception as error:
        from sqlalchemy.exc import SQLAlchemyError  # Slow to import, and of no other use beside a server.

        if not isinstance(error, MlflowException | SQLAlchemyError):
            raise
        # MLflow's own message can quote the address, and with it a password.
        if os.environ.get("MLFLOW_TRACKING_URI"):
            cause = error.error_code if isinstance(error, MlflowException) else type(error).__name__
            raise InputError(
                f"The MLflow store at MLFLOW_TRACKING_URI cannot be opened ({cause}). Start its server, correct the "
                "address or the credentials, or unset the variable to use the local store."
            ) from error
        raise InputError(
            f"The MLflow store {home() / 'mlflow.db'} cannot be opened: {str(error).splitlines()[0].rstrip('.')}. "
            "Move the file away to start a new store."
        ) from error


def _experiment_id(client: MlflowClient, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        # A server chooses where its artifacts go. A bare database would put them in the current folder.
        served = client.tracking_uri.startswith(("http:", "https:", "databricks"))
        with suppress(MlflowException):  # Another run may have been quicker; any other cause shows below.
            client.create_experiment(name, None if served else _artifacts(), _KIND)
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        raise InputError(f"MLflow refuses to create the experiment '{name}'. Set MLFLOW_EXPERIMENT_NAME to another.")
    if experiment.lifecycle_stage == "deleted":
        raise InputError(
            f"The MLflow experiment '{name}' was deleted. Set MLFLOW_EXPERIMENT_NAME to another name, or bring it back "
            f"with: mlflow experiments restore --experiment-id {experiment.experiment_id}"
        )
    return str(experiment.experiment_id)


def _create(database: Path) -> None:
    """MLflow cannot open a store whose creation was cut short, so it gets its name only when it is whole."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    draft = database.with_name(f"mlflow.draft-{os.getpid()}.db")
    for leftover in database.parent.glob("mlflow.draft-*"):
        leftover.unlink()
    SqlAlchemyStore(_sqlite_uri(draft), _artifacts()).engine.dispose()
    draft.rename(database)


def _artifacts() -> str:
    return (home() / "artifacts").as_uri()


def _sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(database.as_posix(), safe='/: ')}"
