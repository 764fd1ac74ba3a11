"""Runs stages on a work pool: one run of the `quantmill-stages` flow, which leaves its results in the store."""

import logging
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import State, StateType, WorkerStatus
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Crashed

from quantmill.errors import InputError
from quantmill.pipeline.out_of_memory import OutOfMemoryError
from quantmill.tasks.cache.shared_store import SharedStore
from quantmill.tasks.faults import ServiceError, TransientError
from quantmill.tasks.workers.deployments import stage_deployment

# A worker's error travels as the name and the message of its failed state.
FAILURES = {"Lost": TransientError, "BadInput": InputError, "OutOfMemory": OutOfMemoryError, "Failed": ServiceError}

_POLL_SECONDS = 0.5

logger = logging.getLogger("quantmill")


def submit(pool: str, request: Mapping[str, Any]) -> str:
    """Return the id of the flow run."""
    require_pools([pool])
    run: Any = run_deployment(stage_deployment(pool), parameters={"request": dict(request)}, timeout=0)
    return str(run.id)


def require_pools(pools: Iterable[str]) -> None:
    for pool in set(pools):
        try:
            with get_client(sync_client=True) as client:
                client.read_work_pool(pool)
        except ObjectNotFound:
            raise InputError(f"Prefect has no work pool '{pool}'. {_how_to_start(pool)}") from None


def wait_for(run: str, shared: SharedStore, wait_seconds: float, on_poll: Callable[[], None]) -> None:
    """Return once the run has completed, or raise its error. If this run is stopped first, so is that."""
    try:
        state = _final_state(UUID(run), shared, wait_seconds, on_poll)
    except BaseException:
        cancel(run)
        raise
    if state.is_crashed():
        raise TransientError(f"A worker stopped in mid-stage. {state.message}")
    if state.is_cancelled():
        raise ServiceError(f"The stages on the work pool were cancelled (Prefect flow run {run}).")
    if not state.is_completed():
        raise FAILURES.get(state.name or "", ServiceError)(state.message)


def cancel(run: str, if_begun: bool = True) -> None:
    with suppress(Exception), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(run)).state
        if state is not None and state.is_scheduled():
            client.set_flow_run_state(UUID(run), Cancelled(), force=True)
        elif state is not None and if_begun and not state.is_final():
            client.set_flow_run_state(UUID(run), Cancelling())


def mark_crashed(run: str, message: str) -> None:
    with suppress(Exception), get_client(sync_client=True) as client:
        if (state := client.read_flow_run(UUID(run)).state) is not None and not state.is_final():
            client.set_flow_run_state(UUID(run), Crashed(message=message), force=True)


def _final_state(run: UUID, shared: SharedStore, wait_seconds: float, on_poll: Callable[[], None]) -> State[Any]:
    lease, worker_seen_at, warned = None, time.monotonic(), False
    with get_client(sync_client=True) as client:
        while True:
            found = client.read_flow_run(run)
            state, pool = found.state, found.work_pool_name or ""
            if state is not None and state.is_final():
                return state
            if found.state_type != StateType.SCHEDULED:
                on_poll()
                # Prefect learns of a dead process from its worker, and so not when both are killed.
                lease = lease or shared.lease(f"workers/{run.hex}")
                if lease.has_timed_out(wait_seconds):
                    mark_crashed(str(run), f"Worker heartbeat timed out on work pool '{pool}'.")
            elif any(worker.status == WorkerStatus.ONLINE for worker in client.read_workers_for_work_pool(pool)):
                worker_seen_at = time.monotonic()
            elif time.monotonic() - worker_seen_at > wait_seconds:
                raise ServiceError(
                    f"The work pool '{pool}' had no worker for {wait_seconds:g} s (placement.wait_seconds). "
                    f"{_how_to_start(pool)}"
                )
            elif not warned:
                warned = True
                logger.info("Waiting up to %g s for a worker in the pool '%s'", wait_seconds, pool)
            time.sleep(_POLL_SECONDS)


def _how_to_start(pool: str) -> str:
    return f"Start a worker with: prefect worker start --type process --pool {shlex.quote(pool)}"
