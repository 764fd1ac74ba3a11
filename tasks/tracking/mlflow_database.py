"""All that quantmill does to MLflow's SQL store behind its client, which has no calls for these jobs."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sqlalchemy import Connection, NullPool, create_engine, text

from quantmill.tasks.faults import private_api

_LOCATIONS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def create_database(uri: str, artifacts: str) -> None:
    """Create the tables and close the file, which a client would keep open."""
    with private_api("mlflow", "create its local store"):
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        SqlAlchemyStore(uri, artifacts).engine.dispose()


def erase(uri: str, artifacts: str, runs: Sequence[str], models: Sequence[str]) -> None:
    """Remove records from a SQLite store for good, and shrink it. `mlflow gc` would take all deleted ones along."""
    with private_api("mlflow", "remove runs from its local store"):
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        store = SqlAlchemyStore(uri, artifacts)
        for model in models:
            store._hard_delete_logged_model(model)
        for run in runs:
            store._hard_delete_run(run)
    with create_engine(uri, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as database:
        database.execute(text("VACUUM"))


def relocate_artifacts(uri: str, home: Path, is_local: bool) -> list[Path]:
    """Point the database at the artifacts of a QUANTMILL_HOME that was moved, and return the old homes.

    `is_local` says that the database lies in `home`.
    """
    new = (home / "artifacts").as_uri()
    with create_engine(uri, poolclass=NullPool).begin() as database:
        roots = set(_under(database, "experiments", "artifact_location", "file:"))
        # The Default experiment shows where a local database was created.
        default = database.scalar(text("SELECT artifact_location FROM experiments WHERE experiment_id = 0")) or ""
        first = {default.removesuffix("/0")} if is_local else set()
        # Any other location may be the user's own or another home's, unless its runs are here now.
        found = first | {root for root in roots - {new} if _is_here(database, root, new)}
        old_roots = [root for root in sorted(found - {new}) if root.endswith("/artifacts")]
        for old in old_roots:
            for table, column in _LOCATIONS:
                for location in _under(database, table, column, f"{old}/"):
                    moved = new + location.removeprefix(old)
                    if _path(moved).exists() or not _path(location).exists():  # Else it was left behind.
                        _update(database, table, column, location, moved)
            for suffix in ("", "/0"):  # The second is MLflow's own Default experiment.
                _update(database, "experiments", "artifact_location", old + suffix, new + suffix)
    return [_path(old).parent for old in old_roots]


def _is_here(database: Connection, old: str, new: str) -> bool:
    runs = _under(database, "runs", "artifact_uri", f"{old}/")
    return any(_path(new + location.removeprefix(old)).exists() for location in runs)


def _under(database: Connection, table: str, column: str, prefix: str) -> list[str]:
    found = database.scalars(text(f"SELECT DISTINCT {column} FROM {table}"))
    return [location for location in found if location and location.startswith(prefix)]


def _update(database: Connection, table: str, column: str, old: str, new: str) -> None:
    database.execute(text(f"UPDATE {table} SET {column} = :new WHERE {column} = :old"), {"old": old, "new": new})


def _path(uri: str) -> Path:
    return Path(url2pathname(urlsplit(uri).path))
