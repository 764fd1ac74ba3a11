"""Each stage as a Prefect task, for flows of your own; and the stage cache, work pools and MLflow behind them."""

import importlib
import sys
from typing import Any

from quantmill.tasks.environment import quiet_dependencies

quiet_dependencies()  # Before Prefect and MLflow are imported. A worker never sees the command line.
if "prefect" in sys.modules:  # A user's flow imported it first, and it has read the environment.
    from quantmill.tasks.faults import private_api

    with private_api("prefect", "switch telemetry off"):
        importlib.import_module("prefect.context").refresh_global_settings_context()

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
    "share",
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
