"""Buffered MLflow params, metrics and artifacts. They are plain data, and wait on disk while MLflow is down."""

import dataclasses
import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantmill.credentials import redact
from quantmill.storage import read_versioned_json, write_versioned_json

LONGEST_VALUE = 6000
_FORMAT = 2
_FILE = "record.json"

MetricRow = tuple[str, str, int, int]  # Name, value, time and step. The value is text, as JSON has no NaN.


@dataclass
class Spool:
    run_id: str = ""
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: list[MetricRow] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # Paths, by their names among the artifacts.
    # An export to log as a model: its `folder` and `interface`; since format 2, `metrics`, `description` and `copy`.
    model: dict[str, Any] | None = None
    status: str | None = None
    datasets: list[dict[str, str]] = field(default_factory=list)  # The fields of MLflow's Dataset, and a `context`.
    source_model: str | None = None  # The id of the logged model that was quantized.

    def tag(self, tags: Mapping[str, str | None]) -> None:
        self.tags |= {name: redact(value)[:LONGEST_VALUE] for name, value in tags.items() if value}
        self.changed()

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        self.log_rows(metric_rows(metrics, step))

    def log_rows(self, rows: list[MetricRow]) -> None:
        self.metrics += rows
        self.changed()

    def log_files(self, files: Iterable[Path], root: Path | None = None) -> None:
        self.files |= {file.relative_to(root or file.parent).as_posix(): str(file) for file in files}

    def changed(self) -> None:
        """A tracker takes this chance to send. On a worker nothing is sent: the run that it works for logs all."""

    def save(self, folder: Path) -> None:
        """Keep copies of the files, since the next run may replace them."""
        content = {item.name: getattr(self, item.name) for item in dataclasses.fields(Spool)}
        draft = folder.with_suffix(".draft")
        draft.mkdir(parents=True)
        try:
            for name, file in self.files.items():
                (draft / "files" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, draft / "files" / name)
            if self.model:
                shutil.copytree(self.model["folder"], draft / "model")
            write_versioned_json(draft / _FILE, _FORMAT, content)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @staticmethod
    def load(folder: Path) -> "Spool":
        spool = Spool(**read_versioned_json(folder / _FILE, _FORMAT))
        spool.files = {name: str(folder / "files" / name) for name in spool.files}
        spool.model = spool.model and spool.model | {"folder": str(folder / "model")}
        return spool


def metric_rows(metrics: Mapping[str, float], step: int = 0) -> list[MetricRow]:
    now = int(time.time() * 1000)
    names = sorted(metrics, key=lambda name: name != "sqnr_db")  # MLflow's comparison opens on the first.
    return [(name, str(float(metrics[name])), now, step) for name in names]
