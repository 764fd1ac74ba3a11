"""The tasks of training: its budget of steps, and the training itself."""

import dataclasses
import functools
from pathlib import Path

from quantmill.data.user_code import code_digest, resolve
from quantmill.settings import TrainSettings
from quantmill.stages import training
from quantmill.stages.report import TrainingCurves
from quantmill.storage import json_digest, read_versioned_json, write_versioned_json
from quantmill.tasks.job import Job
from quantmill.tasks.shared_store import STORE_FORMAT
from quantmill.tasks.stage_task import stage_task
from quantmill.tasks.stages import read_plan
from quantmill.tasks.store import Entry, checkpoints_beside

_BUDGET = "budget.json"
_HISTORY = "history.json"


@stage_task
def budget(job: Job, model: Entry, plan: Entry) -> TrainSettings:
    """Return the settings with the steps that fit into the time. Stored, so that a killed run resumes with the same."""
    settings, data = job.settings.train, job.inputs.data

    def build(folder: Path) -> str:
        steps = training.fit_to_budget(read_plan(model, plan), data.fit, data.select, settings, job.device).steps
        write_versioned_json(folder / _BUDGET, STORE_FORMAT, {"steps": steps})
        return f"{steps} steps in {settings.max_minutes:g} minutes"

    entry = job.fetch("budget", _depends_on(job, plan), build)
    return dataclasses.replace(settings, max_minutes=None, **read_versioned_json(entry.folder / _BUDGET, STORE_FORMAT))


@stage_task
def train(job: Job, model: Entry, plan: Entry) -> Entry:
    settings, seed, data = job.settings.train, job.settings.seed, job.inputs.data

    def build(folder: Path) -> str:
        history: list[tuple[int, dict[str, str]]] = []
        curves = TrainingCurves()

        def on_step(step: int, metrics: dict[str, float]) -> None:
            history.append((step, {name: str(value) for name, value in metrics.items()}))  # JSON has no NaN.
            curves.add(step, metrics)
            job.record.log_metrics(metrics, step)

        trained = training.train(
            read_plan(model, plan),
            data.fit,
            data.select,
            settings,
            seed,
            job.device,
            on_step,
            _checkpoints(job, folder),
        )
        trained.save(folder)
        curves.findings().save(folder)
        write_versioned_json(folder / _HISTORY, STORE_FORMAT, {"steps": history})
        return f"{settings.method}, {history[-1][0]} steps"

    entry = job.fetch("train", _depends_on(job, plan), build)
    if entry.reused:
        for step, metrics in read_versioned_json(entry.folder / _HISTORY, STORE_FORMAT)["steps"]:
            job.record.log_metrics({name: float(value) for name, value in metrics.items()}, step)
    return entry


def _checkpoints(job: Job, draft: Path) -> Path:
    """A killed run never checked its inputs, so its checkpoints count only while those files are untouched."""
    private = job.workspace, job.store.root  # Downloads, which nobody else writes to.
    stamps = [stamp for file, stamp in job.stamps.items() if not any(map(file.is_relative_to, private))]
    (folder := checkpoints_beside(draft) / json_digest(sorted(stamps))[:16]).mkdir(exist_ok=True)
    return folder


def _depends_on(job: Job, plan: Entry) -> dict[str, object]:
    return {
        "plan": plan,
        "settings": job.settings.train,
        "code": delegates_code(job.settings.train),
        "seed": job.settings.seed,
        "samples": [job.inputs.data.fit.digest, job.inputs.data.select.digest],
        "on": job.where("train"),
    }


def delegates_code(settings: TrainSettings) -> list[str]:
    return [_imported_code(key, path, resolve(key, path)) for key, path in settings.own_delegates().items()]


@functools.cache
def _imported_code(key: str, path: str, delegate: object) -> str:
    """Hashed once, on import: the process goes on running that code however the file is edited."""
    return code_digest(key, path)
