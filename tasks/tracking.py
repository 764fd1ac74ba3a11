"""One MLflow run. Every call names the run, because MLflow's notion of an active run does not survive threads."""

import dataclasses
import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from quantmill.outputs import publish
from quantmill.settings import Settings
from quantmill.tasks.fingerprint import package_versions
from quantmill.tasks.mlflow_store import open_experiment

_LONGEST_VALUE = 6000
_SECONDS_BETWEEN_WRITES = 2.0


class Tracker:
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self.client = client
        self.run_id = run_id
        self._pending: list[Metric] = []
        self._written_at = -_SECONDS_BETWEEN_WRITES

    def tag(self, tags: Mapping[str, str | None]) -> None:
        given = [RunTag(name, value[:_LONGEST_VALUE]) for name, value in tags.items() if value]
        self.client.log_batch(self.run_id, tags=given)

    def log_settings(self, settings: Settings) -> None:
        params = [Param(name, value[:_LONGEST_VALUE]) for name, value in flat_params(settings).items()]
        self.client.log_batch(self.run_id, params=params)
        with tempfile.TemporaryDirectory(prefix="quantmill-") as folder:  # Logged now, so that a failed run has it.
            publish(Path(folder), Path(folder), {}, settings)
            self.log_files([Path(folder, "config.yaml")])

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Queue the metrics. They are written every few seconds: often enough to watch, and no drag on training."""
        now = int(time.time() * 1000)
        self._pending += [Metric(name, float(value), now, step) for name, value in metrics.items()]
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        self.client.log_batch(self.run_id, metrics=pending)
        self._written_at = time.monotonic()

    def log_files(self, files: Iterable[Path]) -> None:
        for file in files:
            self.client.log_artifact(self.run_id, str(file))


@contextmanager
def tracked_run(settings: Settings, name: str | None = None) -> Iterator[Tracker]:
    """Open a run that ends FINISHED, FAILED on an exception, or KILLED on an interruption."""
    client, experiment = open_experiment()
    tracker = Tracker(client, client.create_run(experiment, run_name=name or _run_name(settings)).info.run_id)
    try:
        tracker.log_settings(settings)
        tracker.tag({f"version.{package}": version for package, version in package_versions().items()})
        yield tracker
        tracker.flush()
    except BaseException as error:
        with suppress(Exception):  # If MLflow is what failed, the first error is the one to show.
            client.set_terminated(tracker.run_id, "FAILED" if isinstance(error, Exception) else "KILLED")
            tracker.tag({"error": str(error) or type(error).__name__})
            tracker.flush()
        raise
    client.set_terminated(tracker.run_id, "FINISHED")


def flat_params(settings: Settings) -> dict[str, str]:
    """Return the settings under their command-line names, and the target as just its name."""
    return dict(_flatten(settings, ""))


def _flatten(section: Any, prefix: str) -> Iterator[tuple[str, str]]:
    for name, plain in dataclasses.asdict(section).items():
        value = getattr(section, name)
        if prefix + name == "target":
            yield name, value.name
        elif dataclasses.is_dataclass(value):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            # A map stays whole: its keys are the user's, and MLflow refuses many characters in a name.
            yield prefix + name, value if isinstance(value, str) else json.dumps(plain, ensure_ascii=False)


def _run_name(settings: Settings) -> str:
    words = [Path(settings.model.path or "example").stem[:100], settings.target.name, settings.precision]
    return " ".join(words if settings.train.method == "none" else [*words, settings.train.method])
