"""Ends a run in Prefect and in MLflow when its process is lost.

The run emits Prefect events, and an automation on the server acts when they stop. Prefect's own heartbeats would not
do: they come every 180 s unless the worker's environment says otherwise, and they do not name the MLflow run.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.blocks.webhook import Webhook
from prefect.client.schemas.objects import StateType
from prefect.events import emit_event
from prefect.events.actions import CallWebhook, ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from quantmill.storage import json_digest
from quantmill.tasks.cache.leases import lease_seconds, repeating
from quantmill.tasks.environment import home
from quantmill.tasks.faults import describe

_LEASES_OF_SILENCE = 1.5
_BEATS_A_TIMEOUT = 5
_SHORTEST_TIMEOUT = 10  # Prefect takes no less.
_ENDED = "quantmill.run.ended"
# The server's own events, in case the run's last one is lost. After these states MLflow has been told.
_FINISHED = [f"prefect.flow-run.{state}" for state in ("Completed", "Failed", "GateMissed")]
_KILL_IN_MLFLOW = json.dumps(
    {
        "run_id": "{{ event.resource['quantmill.mlflow-run'] }}",
        "status": "KILLED",
        "end_time": "{{ (event.occurred.timestamp() * 1000) | int }}",
    }
)
# In the background of a shell that exits, it is no descendant of the worker. `read` fails if no line ever comes.
_WATCHDOG = 'exec 3<&0; (read -r line <&3 || exec "$0" -m quantmill log) &'

logger = logging.getLogger("quantmill")


def crashing_if_lost(run: UUID) -> AbstractContextManager[None]:
    def action() -> ChangeFlowRunState:
        message = "Its heartbeat timed out: the process or its host was lost."
        return ChangeFlowRunState(name="Crashed", state=StateType.CRASHED, message=message, force=False)

    return _heartbeats(run, "Prefect", action, {})


def killing_in_mlflow_if_lost(run: UUID, server: str, mlflow_run: str) -> AbstractContextManager[None]:
    """Have the Prefect server call the MLflow server at `server`, which works when nothing is left of this host."""

    def action() -> CallWebhook:
        name = f"quantmill-mlflow-{json_digest(server)[:8]}"
        call = {"url": f"{server}/api/2.0/mlflow/runs/update", "headers": {"Content-Type": "application/json"}}
        with suppress(ValueError):  # It exists, perhaps with an operator's credentials.
            Webhook.model_validate(call).save(name)
        with get_client(sync_client=True) as client:
            block = client.read_block_document_by_name(name, "webhook", include_secrets=False)
        return CallWebhook(block_document_id=block.id, payload=_KILL_IN_MLFLOW)

    return _heartbeats(run, f"MLflow at {server}", action, {"quantmill.mlflow-run": mlflow_run})


@contextmanager
def watchdog() -> Iterator[None]:
    """Run `quantmill log` if this process dies in the block. Unlike the server, that can reach any MLflow store."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, sys.executable],
        cwd=home(),
        env=os.environ | {"QUANTMILL_HOME": str(home())},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        shell.wait()
        try:
            yield
        finally:
            with suppress(BrokenPipeError):
                os.write(shell.stdin.fileno(), b"\n")  # type: ignore[union-attr]


@contextmanager
def _heartbeats(run: UUID, place: str, action: Callable[[], Any], labels: dict[str, str]) -> Iterator[None]:
    """Each automation has an event name of its own, so a run triggers only those with its timeout and its MLflow."""
    seconds = max(_LEASES_OF_SILENCE * lease_seconds(), _SHORTEST_TIMEOUT)
    name = f"quantmill: end runs in {place} after {seconds:g} s of silence"
    event = f"quantmill.run.heartbeat.{json_digest(name)[:8]}"
    resource = {"prefect.resource.id": f"prefect.flow-run.{run}", **labels}
    try:
        _ensure_automation(name, event, seconds, action)
    except Exception as error:
        cause = describe(error).splitlines()[0]
        logger.warning("If this run is lost, %s will show it as running: no automation was created (%s).", place, cause)
    emit_event(event, resource)
    try:
        with repeating(lambda: emit_event(event, resource), seconds / _BEATS_A_TIMEOUT):
            yield
    finally:
        emit_event(_ENDED, resource)


def _ensure_automation(name: str, heartbeat: str, seconds: float, action: Callable[[], Any]) -> None:
    """One that exists is left as its operator has it."""
    with get_client(sync_client=True) as client:
        if client.read_automations_by_name(name):
            return
        trigger = EventTrigger(
            match={"prefect.resource.id": "prefect.flow-run.*"},
            for_each={"prefect.resource.id"},
            after={heartbeat},
            expect={heartbeat, _ENDED, *_FINISHED},
            posture=Posture.Proactive,
            within=timedelta(seconds=seconds),
        )
        client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[action()]))
