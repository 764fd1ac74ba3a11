"""Recovers the MLflow runs that were killed, or that ended while MLflow was down."""

import logging
import shutil
import time
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run

from quantmill.tasks.cache import workspaces
from quantmill.tasks.cache.leases import lease_seconds
from quantmill.tasks.faults import describe
from quantmill.tasks.tracking.mlflow_sender import send
from quantmill.tasks.tracking.mlflow_spool import Spool
from quantmill.tasks.tracking.mlflow_store import unlogged_folder_of

WORKSPACE_TAG = "quantmill.workspace"
ALIVE_TAG = "quantmill.alive_at"
_LEASES_OF_SILENCE = 5  # For a run of another host, whose clock may be off too.

logger = logging.getLogger("quantmill")


def unlogged_folder(client: MlflowClient) -> Path:
    return unlogged_folder_of(client.tracking_uri)


def log_unlogged(client: MlflowClient) -> tuple[int, int]:
    """Return how many runs were logged, and how many still wait."""
    root, logged = unlogged_folder(client), 0
    if not root.exists():
        return 0, 0
    with FileLock(root / "log.lock"):
        waiting = [folder for folder in sorted(root.iterdir()) if not folder.suffix]
        for folder in waiting:
            try:
                send(client, Spool.load(folder))
            except Exception as error:
                cause = describe(error).splitlines()[0]
                logger.warning("An earlier run still cannot be logged (%s). To give it up, delete %s", cause, folder)
            else:
                shutil.rmtree(folder)
                logger.info("Logged the earlier run %s", folder.name)
                logged += 1
    return logged, len(waiting) - logged


def end_killed_runs(client: MlflowClient, experiment: str) -> list[Run]:
    """Mark the runs whose process is gone, clear what they left behind, and return them."""
    dead = workspaces.workspaces(alive=False)
    names, alive = {folder.stem for folder in dead}, {folder.stem for folder in workspaces.workspaces(alive=True)}
    killed = []
    # A caller chooses the experiment, and the folders that tell of its killed runs are about to be cleared.
    experiments = {experiment, *(other.experiment_id for other in (client.search_experiments() if dead else []))}
    for run in client.search_runs(sorted(experiments), "attributes.status = 'RUNNING'"):
        workspace = run.data.tags.get(WORKSPACE_TAG)
        silence = time.time() - float(run.data.tags.get(ALIVE_TAG, run.info.start_time / 1000))
        if workspace in names or (
            workspace and workspace not in alive and silence > _LEASES_OF_SILENCE * lease_seconds()
        ):
            killed.append(run)
    for run in killed:
        if client.get_run(run.info.run_id).info.status == "RUNNING":  # It may have ended of itself meanwhile.
            client.set_tag(run.info.run_id, "error", "Its process was killed, or could not record how it ended.")
            client.set_terminated(run.info.run_id, "KILLED")
    for folder in dead:
        workspaces.clear(folder)
    return killed
