"""Prunes the MLflow runs whose files lie under QUANTMILL_HOME. What a registered version needs is never touched."""

import functools
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import ViewType

from quantmill.tasks.cache.eviction import Stored, folder_bytes, prune
from quantmill.tasks.cache.store import waiting_for
from quantmill.tasks.environment import home
from quantmill.tasks.tracking.logged_model import MODEL_NAME
from quantmill.tasks.tracking.mlflow_database import erase
from quantmill.tasks.tracking.mlflow_store import is_local_store, local_folder, open_experiment
from quantmill.tasks.tracking.tracker import PARENT_TAG


@dataclass
class _Owned:
    """What one run has logged."""

    ended_at: float = 0.0  # Stays 0 for a run that was deleted in MLflow, which so goes first.
    exists: bool = False
    models: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)


def prune_runs(seconds: float, size: float, records: bool) -> int:
    """Remove the oldest runs' artifacts and logged models, and return of how many runs.

    With `records`, their parameters and metrics go too, if they are in the home's own database.
    """
    client, _ = open_experiment()
    records = records and is_local_store(client.tracking_uri)
    with waiting_for(home() / "registry.lock", "a run to finish registering"):
        runs, kept = _own_runs(client)
        seen: set[tuple[int, int]] = set()
        # A file with several links counts for its last user, since only that one's removal frees it.
        order = sorted(runs, key=lambda run: (run in kept, runs[run].ended_at), reverse=True)
        sizes = {run: sum(folder_bytes(folder, seen) for folder in runs[run].folders) for run in order}
        share = (home() / "mlflow.db").stat().st_size // max(len(runs), 1) if records else 0
        entries = [Stored(run, sizes[run] + share, runs[run].ended_at) for run in reversed(order)]
        entries = [entry for entry in entries if records or runs[entry.name].folders]
        left = prune(entries, lambda entry: entry.name not in kept, seconds, size)
        removed = {entry.name: runs[entry.name] for entry in set(entries) - set(left)}
        for owned in removed.values():
            for model in owned.models:
                client.delete_logged_model(model)
            for folder in owned.folders:
                shutil.rmtree(folder, ignore_errors=True)
        if records and removed:
            models = [model for owned in removed.values() for model in owned.models]
            existing = [run for run, owned in removed.items() if owned.exists]
            erase(client.tracking_uri, (home() / "artifacts").as_uri(), existing, models)
    return len(removed)


def _own_runs(client: MlflowClient) -> tuple[dict[str, _Owned], set[str]]:
    """Return quantmill's runs by id, and the ids of those that must stay."""
    experiments = [found.experiment_id for found in _all(client.search_experiments, ViewType.ALL)]
    runs = {run.info.run_id: run for run in _all(client.search_runs, experiments, run_view_type=ViewType.ALL)}
    owned, kept = defaultdict[str, _Owned](_Owned), _registered_ids(client)
    for name, run in runs.items():
        if "version.quantmill" in run.data.tags:
            is_active = run.info.lifecycle_stage == "active"
            ended_at = (run.info.end_time or run.info.start_time) / 1000 if is_active else 0
            owned[name] = _Owned(ended_at, True, [], _in_home(run.info.artifact_uri))
            parent = runs.get(run.data.tags.get(PARENT_TAG))  # A sweep that goes on may yet register this trial.
            if any(found and found.info.status == "RUNNING" for found in (run, parent)):
                kept.add(name)
    for model in _all(client.search_logged_models, experiments):
        run, folders = model.source_run_id, _in_home(model.artifact_location)
        # `mlflow gc` leaves the logged model of a run that it removes.
        is_orphan = run and run not in runs and model.name == MODEL_NAME
        if run in owned or (is_orphan and folders):
            owned[run].models += [model.model_id] * len(folders)
            owned[run].folders += folders
            if model.model_id.removeprefix("m-") in kept:
                kept.add(run)
    parents = {runs[run].data.tags.get(PARENT_TAG) for run in kept & runs.keys()}
    return dict(owned), kept | parents


def _registered_ids(client: MlflowClient) -> set[str]:
    """A version may name its run, its logged model, or just a folder of either."""
    ids: set[str] = set()
    for version in _all(client.search_model_versions):
        place = client.get_model_version_download_uri(version.name, version.version)
        ids.update(re.findall(r"[0-9a-f]{32}", f"{version.run_id} {version.source} {place}"))
    return ids


def _in_home(location: str) -> list[Path]:
    """MLflow keeps the files of a run or a model in ID/artifacts."""
    folder = local_folder(location)
    is_ours = folder and folder.name == "artifacts" and (home() / "artifacts") in folder.parent.parents
    return [folder.parent] if folder and is_ours and folder.parent.exists() else []


def _all(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    ask = functools.partial(search, *arguments, **options)
    yield from (page := ask())
    while page.token:
        yield from (page := ask(page_token=page.token))
