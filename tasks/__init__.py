"""Each stage as a Prefect task, for flows of your own; and the stage cache, work pools and MLflow behind them."""

import importlib
from typing import Any

from quantmill.tasks.environment import quiet_dependencies

quiet_dependencies()  # Before Prefect and MLflow are imported. A worker never sees the command line.

_STAGES = [
    "read",
    "load",
    "dispatch",
    "observe",
    "calibrate",
    "refine",
    "search",
    "replan",
    "budget",
    "train",
    "export",
    "size",
    "verify",
    "latency",
]
__all__ = ["open_run", *_STAGES, "finish"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `quantmill --help` need not wait for Prefect and torch."""
    if name in _STAGES:
        return importlib.import_module("quantmill.tasks.stage_tasks").TASKS[name]
    if name in __all__:
        return getattr(importlib.import_module("quantmill.tasks.tracked_run"), name)
    raise AttributeError(f"module 'quantmill.tasks' has no attribute '{name}'")
