"""The Prefect flow of a sweep. Its trials are subflows, in whatever process they run, and they end when it does."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State, StateType
from prefect.context import FlowRunContext, hydrated_context
from prefect.states import Cancelled, Completed, Failed

from quantmill.errors import InputError
from quantmill.flows.cli.interrupts import raising_on_interrupt
from quantmill.flows.sweep.trials import Outcome
from quantmill.tasks.cache.leases import repeating
from quantmill.tasks.environment import EMBEDDED
from quantmill.tasks.faults import ServiceError, describe, explaining_faults
from quantmill.tasks.tracking.flow_run import watched_flow_run
from quantmill.tasks.workers import pools

_SECONDS_BETWEEN_LOOKS = 3
_ENDED = [StateType.COMPLETED, StateType.FAILED, StateType.CANCELLED]

# No parameter of the flow, since those are recorded, and sent to every trial.
_work: ContextVar[Callable[[], list[Outcome]]] = ContextVar("work")


def run_as_flow(arguments: list[str], work: Callable[[], list[Outcome]]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    runs: list[UUID] = []

    def recorded() -> list[Outcome]:
        runs.append(_context().flow_run.id)
        outcomes.extend(work())
        return outcomes

    token = _work.set(recorded)
    try:
        state = flow(name="quantmill-sweep", persist_result=False)(_sweep)(arguments, return_state=True)
        if not outcomes:
            state.result()  # Raises what ended it.
    except BaseException as error:
        for run in runs:
            with suppress(Exception):
                _cancel_subflows(run)
                if not isinstance(error, Exception):
                    _mark_cancelled(run)
        raise
    finally:
        _work.reset(token)
    return outcomes


def _sweep(arguments: list[str]) -> State[Any]:
    """Quantize a model in several ways, and rank the results."""
    try:
        with watched_flow_run(), explaining_faults():
            codes = [outcome.code for outcome in _work.get()()]
    except (InputError, ServiceError) as error:
        return Failed(message=describe(error), data=error)
    if failures := sum(code in (1, 2) for code in codes):
        return Failed(message=f"{failures} of {len(codes)} trials failed.")
    return Completed() if 0 in codes else Failed(name="GateMissed", message="No trial meets its gates.")


def parent_context() -> dict[str, Any]:
    """Return what makes a flow in another process a subflow of this one. A launcher may write it to disk."""
    return _context().serialize(include_secrets=False)


def is_in_sweeps_process() -> bool:
    return (context := FlowRunContext.get()) is not None and not context.detached


@contextmanager
def under_sweep(parent: dict[str, Any]) -> Iterator[None]:
    """In a launcher's process: run flows as subflows of the sweep, and raise KeyboardInterrupt once it has stopped."""
    run, stopped = parent["flow_run"]["id"], list[bool]()

    def look() -> None:
        if not stopped and not _is_running(run):
            stopped.append(True)
            signal.raise_signal(signal.SIGTERM)

    require_running(run)
    try:
        with (
            raising_on_interrupt(),
            hydrated_context({"flow_run_context": parent}),
            repeating(look, _SECONDS_BETWEEN_LOOKS),
        ):
            yield
    except KeyboardInterrupt:
        with suppress(Exception):  # This process may outlive the command's own try.
            if not _is_running(run):
                _cancel_subflows(run)
        raise


def require_running(run: UUID) -> None:
    if not _is_running(run):
        raise KeyboardInterrupt


def _is_running(run: UUID) -> bool:
    try:
        with get_client(sync_client=True) as client:
            state = client.read_flow_run(run).state
    except Exception:
        return not os.environ.get(EMBEDDED)  # An embedded server ends with the command. Any other may come back.
    return state is not None and not (state.is_final() or state.is_cancelling())


def _cancel_subflows(parent: UUID) -> None:
    """A trial that is interrupted ends as crashed, and one that a launcher kills cannot record its end at all."""
    unfinished: Any = {"parent_flow_run_id": {"any_": [parent]}, "state": {"type": {"not_any_": _ENDED}}}
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(flow_run_filter=FlowRunFilter(**unfinished))
    for run in runs:
        if run.deployment_id:
            pools.cancel(str(run.id))
        else:
            _cancel_subflows(run.id)
            _mark_cancelled(run.id)


def _mark_cancelled(run: UUID) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(run, Cancelled(message="The sweep was stopped."), force=True)


def _context() -> Any:
    return FlowRunContext.get()
