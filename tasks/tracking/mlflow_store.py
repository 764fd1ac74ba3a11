"""The MLflow store: the one at MLFLOW_TRACKING_URI, or else a SQLite file under QUANTMILL_HOME."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from quantmill.errors import InputError
from quantmill.storage import json_digest
from quantmill.tasks.environment import home
from quantmill.tasks.faults import private_api

_DEFAULT_EXPERIMENT = "quantmill"
# MLflow's pages otherwise open in their mode for language-model traces, which hides a run's metrics and parameters.
TRAINING_PAGES = "workflowType=machine_learning"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_KIND = {"mlflow.experimentKind": "custom_model_development"}


def tracking_uri() -> str:
    """Return the store's address, creating the local store if it is the one in use and is not there yet."""
    if given := os.environ.get("MLFLOW_TRACKING_URI"):
        return given
    if _callers_experiment():  # It is in MLflow's own default store.
        return mlflow.get_tracking_uri()
    database = home() / "mlflow.db"
    with FileLock(home() / "mlflow.lock"):
        if not database.exists():
            _create(database)
    return _sqlite_uri(database)


def open_experiment() -> tuple[MlflowClient, str]:
    """Return a client, and the id of the experiment that runs go to."""
    try:
        client = MlflowClient(tracking_uri())
        return client, _experiment_id(client, _experiment_name(client))
    except Exception as error:
        from sqlalchemy.exc import SQLAlchemyError  # Slow to import, and of no other use beside a server.

        if not isinstance(error, MlflowException | SQLAlchemyError):
            raise
        if "MLFLOW_ALLOW_FILE_STORE" in str(error):
            raise InputError(
                "MLFLOW_TRACKING_URI names a folder, and MLflow no longer opens such file: stores. Give a database, "
                "as in sqlite:///mlflow.db (`mlflow migrate-filestore` moves your runs there), or set "
                "MLFLOW_ALLOW_FILE_STORE=true, or unset the variable to use the local store."
            ) from error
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


def _callers_experiment() -> str | None:
    """Return the id of the active run's experiment, or else of the one from `mlflow.set_experiment`."""
    if run := mlflow.active_run():
        return str(run.info.experiment_id)
    with private_api("mlflow", "find the caller's experiment"):
        return mlflow.tracking.fluent._active_experiment_id


def _experiment_name(client: MlflowClient) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if not (chosen := _callers_experiment() or (not name and os.environ.get("MLFLOW_EXPERIMENT_ID"))):
        return name or _DEFAULT_EXPERIMENT
    try:
        return str(client.get_experiment(chosen).name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        raise InputError(
            f"The MLflow store has no experiment with the id {chosen}. Correct or unset MLFLOW_EXPERIMENT_ID, or call "
            "mlflow.set_experiment after mlflow.set_tracking_uri."
        ) from error


def _experiment_id(client: MlflowClient, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        _follow_moved_home(client.tracking_uri)  # For the sake of the other experiments' models.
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
    if experiment.artifact_location.startswith("file:") and experiment.artifact_location != _artifacts():
        _follow_moved_home(client.tracking_uri)
    return str(experiment.experiment_id)


def is_local_store(uri: str) -> bool:
    return uri == _sqlite_uri(home() / "mlflow.db")


def local_folder(location: str | None) -> Path | None:
    """Return the folder of an artifact location, or None for one on a server or in a bucket."""
    parts = urlsplit(location or "")
    return Path(url2pathname(parts.path)) if location and parts.scheme in ("", "file") else None


def unlogged_folder_of(uri: str) -> Path:
    """Each MLflow store has its own, whatever password it is reached with."""
    return home() / "unlogged" / json_digest(uri.rpartition("@")[2].rpartition("://")[2])[:16]


def _follow_moved_home(uri: str) -> None:
    """MLflow stores absolute locations, so after a move it would read and write artifacts at the old place."""
    if urlsplit(uri).scheme.partition("+")[0] not in _DATABASES:
        return
    from quantmill.tasks.tracking.mlflow_database import relocate_artifacts

    is_local = is_local_store(uri)
    with FileLock(home() / "mlflow.lock"):
        for old_home in relocate_artifacts(uri, home(), is_local):
            waiting = unlogged_folder_of(_sqlite_uri(old_home / "mlflow.db"))
            for record in list(waiting.glob("*/")) if is_local else ():
                unlogged_folder_of(uri).mkdir(exist_ok=True)
                record.rename(unlogged_folder_of(uri) / record.name)


def _create(database: Path) -> None:
    """MLflow cannot open a store whose creation was cut short, so it gets its name only when it is whole."""
    from quantmill.tasks.tracking.mlflow_database import create_database

    draft = database.with_name(f"mlflow.draft-{os.getpid()}.db")
    for leftover in database.parent.glob("mlflow.draft-*"):
        leftover.unlink()
    create_database(_sqlite_uri(draft), _artifacts())
    draft.rename(database)


def _artifacts() -> str:
    return (home() / "artifacts").as_uri()


def _sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(database.as_posix(), safe='/: ')}"
