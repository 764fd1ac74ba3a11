"""One MLflow run. Every call names the run, because MLflow's notion of an active run does not survive threads."""

import dataclasses
import getpass
import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient

from quantmill.credentials import redact
from quantmill.pipeline.gates import GateError
from quantmill.settings import Settings
from quantmill.settings.methods import with_arguments_inline
from quantmill.settings.saved_config import as_yaml
from quantmill.tasks.cache import workspaces
from quantmill.tasks.cache.fingerprint import package_versions
from quantmill.tasks.cache.leases import lease_seconds, repeating
from quantmill.tasks.faults import describe
from quantmill.tasks.sources import unversioned
from quantmill.tasks.tracking import recovery
from quantmill.tasks.tracking.mlflow_sender import send
from quantmill.tasks.tracking.mlflow_spool import LONGEST_VALUE, Spool
from quantmill.tasks.tracking.mlflow_store import open_experiment

PARENT_TAG = "mlflow.parentRunId"
# The clock or free memory may yet change these, and a parameter can be logged only once.
_DECIDED_LATE = ("data.batch_size", "train.batch_size", "train.steps", "train.max_minutes")
_SECONDS_BETWEEN_WRITES = 2.0
_SECONDS_AFTER_FAILURE = 120.0

logger = logging.getLogger("quantmill")


class Tracker(Spool):
    """Sends every few seconds: often enough to watch, and no drag on training. MLflow's failures stop nothing."""

    def __init__(self, client: MlflowClient, experiment: str, run_id: str, name: str) -> None:
        super().__init__(run_id)
        self.client, self.experiment, self.name = client, experiment, name
        self.is_trial = False  # A sweep registers only its best, once all have run.
        self.failure: str | None = None  # Of the last try.
        self._due_at, self._has_late_settings = 0.0, False

    def log_settings(self, settings: Settings, workspace: Path) -> None:
        """Log what was asked for, with a config.yaml, so that a failed run has one too."""
        params = flat_params(settings)
        self.tags["output_dir"] = params.pop("output_dir")  # As a parameter it would be an axis of every comparison.
        self.params |= {name: value[:LONGEST_VALUE] for name, value in params.items() if name not in _DECIDED_LATE}
        self.tags |= {name: redact(value)[:LONGEST_VALUE] for name, value in settings.run.tag_texts().items()}
        self.log_config(settings, workspace)

    def log_config(self, settings: Settings, workspace: Path) -> None:
        (workspace / "config.yaml").write_text(as_yaml(settings), encoding="utf-8", errors="replace")
        self.log_files([workspace / "config.yaml"])

    def log_late_settings(self, settings: Settings) -> None:
        """Log the rest, as they were used. Whatever else a stage has changed, as a search does, is in config.yaml."""
        if not self._has_late_settings:
            self.params |= {name: value for name, value in flat_params(settings).items() if name in _DECIDED_LATE}
        self._has_late_settings = True

    def changed(self) -> None:
        if time.monotonic() >= self._due_at:
            self.flush()

    def flush(self) -> bool:
        try:
            send(self.client, self)
            self.failure = None
        except Exception as error:
            self.failure = describe(error).splitlines()[0][:200]
        self._due_at = time.monotonic() + (_SECONDS_AFTER_FAILURE if self.failure else _SECONDS_BETWEEN_WRITES)
        return self.failure is None


@contextmanager
def tracked_run(name: str, workspace: Path, tags: Mapping[str, str] | None = None) -> Iterator[Tracker]:
    """Open a run that ends FINISHED, FAILED on an exception, or KILLED on an interruption.

    It is a child of the run that `tags` name, or else of the caller's active run.
    """
    client, experiment = open_experiment()
    versions = {f"version.{package}": version for package, version in package_versions().items()}
    tags = {**(tags or {}), **versions, recovery.WORKSPACE_TAG: workspace.name}
    if caller := mlflow.active_run():
        tags.setdefault(PARENT_TAG, caller.info.run_id)
    if PARENT_TAG in tags:  # MLflow's pages nest runs only within an experiment.
        experiment = client.get_run(tags[PARENT_TAG]).info.experiment_id
    with suppress(KeyError, OSError):  # A container's user may have no name.
        tags["mlflow.user"] = getpass.getuser()
    tracker = Tracker(client, experiment, client.create_run(experiment, run_name=name, tags=tags).info.run_id, name)
    try:
        with repeating(lambda: client.set_tag(tracker.run_id, recovery.ALIVE_TAG, int(time.time())), lease_seconds()):
            yield tracker
        tracker.status = "FINISHED"
    except GateError:  # The work was done, and the tag `gates` has the verdict.
        tracker.status = "FINISHED"
        raise
    except BaseException as error:
        tracker.status = "FAILED" if isinstance(error, Exception) else "KILLED"
        tracker.tags["error"] = describe(error)[:LONGEST_VALUE]
        raise
    finally:
        if not tracker.flush():
            _keep_for_later(tracker, workspace)


def _keep_for_later(tracker: Tracker, workspace: Path) -> None:
    try:
        tracker.save(recovery.unlogged_folder(tracker.client) / tracker.run_id)
        remedy = "The next run logs it, and so does: quantmill log"
    except OSError as error:
        workspaces.abandon(workspace)
        remedy = f"Nor could it be kept ({error.strerror}), so run the command again."
    logger.warning("MLflow did not take all of run %s (%s). %s", tracker.run_id, tracker.failure, remedy)


def flat_params(settings: Settings) -> dict[str, str]:
    """Return the settings under their command-line names, and the target as just its name."""
    return {name: value for name, value in _flatten(settings, "") if not name.startswith(("run.", "model.pin"))}


def _flatten(section: Any, prefix: str) -> Iterator[tuple[str, str]]:
    for name, plain in dataclasses.asdict(section, dict_factory=with_arguments_inline).items():
        value = vars(section).get(name, plain)
        if prefix + name == "target":
            yield name, value.name
        elif dataclasses.is_dataclass(value):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            # A map stays whole: its keys are the user's, and MLflow refuses many characters in a name.
            yield prefix + name, value if isinstance(value, str) else json.dumps(plain, ensure_ascii=False)


def run_name(settings: Settings) -> str:
    """Most files are called model.onnx, and are then known by their folder."""
    if settings.run.name:
        return settings.run.name
    given = settings.model.path or "example"
    path = Path(str(unversioned(given)) if given.startswith("models:/") else given)
    telling = (part for part in (path.stem, *reversed(path.parent.parts[1:])) if part not in ("model", "onnx"))
    words = [(settings.model.name or next(telling, path.stem))[:100], settings.target.name, settings.precision]
    return " ".join(words if settings.train.method == "none" else [*words, settings.train.method])
