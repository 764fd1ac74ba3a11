"""What the tasks of one run share."""

import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch

from quantmill.example import write_example
from quantmill.inputs import Inputs, open_inputs
from quantmill.settings import Settings
from quantmill.tasks.sources import local_model, named_as
from quantmill.tasks.store import Builder, Entry, Store
from quantmill.tasks.tracking import Tracker

logger = logging.getLogger("quantmill")


class Job:
    """Not a dataclass, because Prefect would walk through a dataclass's fields on every call of a task."""

    def __init__(self, settings: Settings, store: Store, tracker: Tracker, workspace: Path) -> None:
        self.settings = settings
        self.store = store
        self.tracker = tracker
        self.workspace = workspace

    @functools.cached_property
    def inputs(self) -> Inputs:
        """The checked model and data. Samples stay on disk until a stage reads them."""
        local = self._with_local_paths()
        with named_as(self.settings.model.path, local.model.path):
            return open_inputs(local, self.workspace)

    @property
    def device_name(self) -> str:
        """Part of a stage's key, because devices differ in the last bits of what they compute."""
        device = self.inputs.device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"

    def fetch(self, stage: str, depends_on: Mapping[str, Any], build: Builder) -> Entry:
        """Return the stage's result from the store, and say in a line whether it had to be computed."""
        began = time.monotonic()
        entry = self.store.fetch(stage, {name: _plain(value) for name, value in depends_on.items()}, build)
        if not entry.reused:
            gc.collect()  # Graphs are cyclic, so the stage's weights would otherwise stay in memory through the next.
        how = "reused" if entry.reused else f"computed in {time.monotonic() - began:.1f} s"
        logger.info("%-10s %-20s %s", stage, how, entry.summary)
        self.tracker.tag({f"stage.{stage}": "reused" if entry.reused else "computed"})
        return entry

    def _with_local_paths(self) -> Settings:
        settings = self.settings
        if settings.model.path is not None:
            paths = {"model": local_model(settings.model.path, self.workspace)}
        else:
            folder = self.fetch("example", {}, _write_example).folder
            files = {"model": "model.onnx", "data": "data.npz", "eval": "eval.npz"}
            paths = {section: str(folder / name) for section, name in files.items()}
        sections = {name: dataclasses.replace(getattr(settings, name), path=path) for name, path in paths.items()}
        return dataclasses.replace(settings, **sections)


def _write_example(folder: Path) -> str:
    write_example(folder)
    return "a small CNN, trained on scikit-learn's digits"


def _plain(value: Any) -> Any:
    if isinstance(value, Entry):
        return value.key
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return dataclasses.asdict(cast(Any, value)) if dataclasses.is_dataclass(value) else value
