"""A Prefect flow run's log, heartbeats, links to MLflow, cancellation and failed states."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from prefect import get_client, get_run_logger
from prefect.artifacts import create_link_artifact, create_table_artifact
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from prefect.states import Failed, State

from quantmill.credentials import redact
from quantmill.result import HEADLINES, Result, cell
from quantmill.tasks.cache.leases import repeating
from quantmill.tasks.environment import DEFAULT_PORT, EMBEDDED
from quantmill.tasks.faults import describe
from quantmill.tasks.log_capture import capturing_log
from quantmill.tasks.tracking import heartbeat

if TYPE_CHECKING:  # A worker that only computes stages is spared the import of MLflow.
    from quantmill.tasks.tracking.tracker import Tracker

_SECONDS_BETWEEN_LOOKS = 3

# What lasts until the innermost `watched_flow_run` ends, and so until MLflow has been told how the run ended.
_watches: ContextVar[ExitStack] = ContextVar("watches")


def own_pool() -> str | None:
    return _run().work_pool_name


@contextmanager
def watched_flow_run() -> Iterator[None]:
    """Copy quantmill's log to the flow run's, send heartbeats, and stop if the run is cancelled."""
    run, run_logger, cancelled = _run(), get_run_logger(), list[object]()

    def look() -> None:
        """A worker stops the runs that it started. Nothing of Prefect's stops one that a command started."""
        if run.deployment_id is None and _has_lasting_server() and not cancelled:
            with get_client(sync_client=True) as client:
                state = client.read_flow_run(run.id).state
            if state is not None and (state.is_cancelling() or state.is_cancelled()):
                cancelled.append(state)
                signal.raise_signal(signal.SIGTERM)

    own = logging.getLogger("quantmill")
    own.propagate = own.propagate and run.deployment_id is None  # A worker would print each line twice.
    with (
        capturing_log(lambda record: run_logger.log(record.levelno, "%s", redact(record.getMessage())), logging.INFO),
        repeating(look, _SECONDS_BETWEEN_LOOKS),
        ExitStack() as watches,
    ):
        watches.callback(_watches.reset, _watches.set(watches))
        if _has_lasting_server():
            watches.enter_context(heartbeat.crashing_if_lost(run.id))
        yield


def failed(error: Exception, name: str = "Failed", message: str | None = None) -> State[Any]:
    """Return the state for an error whose message says all. A caller of the flow still has it raised."""
    if _run().deployment_id:  # Its caller is then Prefect's engine, which would log a traceback.
        for log in ("prefect.flow_runs", "prefect.engine"):
            logging.getLogger(log).addFilter(lambda record: not record.exc_info or record.exc_info[1] is not error)
    get_run_logger().error("%s", message := message or describe(error))
    return Failed(name=name, message=message, data=error)


def link_runs(tracker: "Tracker") -> None:
    """Link the two runs' pages, and see that the MLflow run ends if this process is lost."""
    from quantmill.tasks.tracking.mlflow_store import TRAINING_PAGES

    run, uri = _run(), tracker.client.tracking_uri
    is_served = uri.startswith(("http:", "https:"))
    if is_served and _has_lasting_server():
        _watches.get().enter_context(heartbeat.killing_in_mlflow_if_lost(run.id, _public(uri), tracker.run_id))
    if run.deployment_id and sys.platform != "win32":
        _watches.get().enter_context(heartbeat.watchdog())
    served = get_current_settings().ui_url if _has_lasting_server() else None
    prefect = f"{_public(served or 'http://127.0.0.1:4200')}/runs/flow-run/{run.id}"
    mlflow = os.environ.get("QUANTMILL_MLFLOW_URL") or (uri if is_served else f"http://127.0.0.1:{DEFAULT_PORT}")
    note = f"[This run in Prefect]({prefect})"
    tracker.tag({"prefect.flow_run_id": str(run.id), "prefect.flow_run_url": prefect, "mlflow.note.content": note})
    link = f"{_public(mlflow)}/#/experiments/{tracker.experiment}/runs/{tracker.run_id}?{TRAINING_PAGES}"
    create_link_artifact(link, "This run in MLflow", key="mlflow-run")
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(run.id, tracker.name)


def log_result(result: Result) -> None:
    """A scheduled run has no terminal on which to show it, and no caller to return it to."""
    shown = {name: headline for name, headline in HEADLINES.items() if name in result.metrics}
    figures = ", ".join(f"{label} {cell(result.metrics, name, form)}" for name, (label, form) in shown.items())
    get_run_logger().info("%s", redact("\n".join([f"Result: {figures}", *result.notes])))
    texts = {"notes": list(map(redact, result.notes)), "warnings": list(map(redact, result.warnings))}
    create_table_artifact([result.to_dict() | texts], key="quantmill-result")


def _has_lasting_server() -> bool:
    """An embedded or temporary one ends with this process."""
    return bool(get_current_settings().api.url) and not os.environ.get(EMBEDDED)


def _public(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _run() -> Any:
    context = FlowRunContext.get()
    assert context is not None
    return context.flow_run
