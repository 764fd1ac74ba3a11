"""Prunes the embedded Prefect server's database. It is done in SQL, as no server need run and its API frees no room."""

import sqlite3
from contextlib import closing
from pathlib import Path

from quantmill.tasks.cache.eviction import Stored, prune
from quantmill.tasks.faults import ServiceError

_HAS_ENDED = "state_type IN ('COMPLETED', 'FAILED', 'CRASHED', 'CANCELLED')"
_UPDATED_AT = "(julianday(updated) - julianday('1970-01-01')) * 86400"


def prune_flow_runs(file: Path, seconds: float, size: float) -> int:
    """Remove the oldest flow runs that have ended, with their tasks, logs and events. Return how many."""
    if not file.exists():
        return 0
    try:
        with closing(sqlite3.connect(file, timeout=60)) as database:
            database.execute("PRAGMA foreign_keys = ON")  # Tasks and states go with their flow run.
            query = f"SELECT id, {_UPDATED_AT}, {_HAS_ENDED} FROM flow_run ORDER BY updated"
            rows = database.execute(query).fetchall()
            ended = {run for run, _, has_ended in rows if has_ended}
            entries = [Stored(run, file.stat().st_size // len(rows), when) for run, when, _ in rows]
            removed = set(entries) - set(prune(entries, lambda entry: entry.name in ended, seconds, size))
            if removed:
                _delete(database, [entry.name for entry in removed])
    except sqlite3.Error as error:
        raise ServiceError(f"{file} cannot be pruned ({error}). Try again while nothing runs, or delete it.") from error
    return len(removed)


def _delete(database: sqlite3.Connection, runs: list[str]) -> None:
    with database:
        database.executemany("DELETE FROM flow_run WHERE id = ?", [(run,) for run in runs])
        for table in ("log", "artifact", "artifact_collection"):
            database.execute(f"DELETE FROM {table} WHERE flow_run_id NOT IN (SELECT id FROM flow_run)")
        for table in ("events", "event_resources"):
            database.execute(f"DELETE FROM {table} WHERE occurred < (SELECT coalesce(min(created), 'z') FROM flow_run)")
    database.execute("VACUUM")
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
