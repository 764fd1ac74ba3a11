"""The deployments of the two flows, and the backlog of a schedule."""

import itertools
import logging
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.context import get_run_context
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled

STAGES_FLOW = "quantmill-stages"
_PAGE = 200  # The most that the server returns.

logger = logging.getLogger("quantmill")


def find_deployment(flow: str, name: str) -> DeploymentResponse | None:
    try:
        with get_client(sync_client=True) as client:
            return client.read_deployment_by_name(f"{flow}/{name}")
    except ObjectNotFound:
        return None


def create_deployment(flow: str, name: str, entrypoint: str, **fields: Any) -> UUID:
    """The flow comes from the installed package. Prefect would erase all that is not given from one that exists."""
    with get_client(sync_client=True) as client:
        flow_id = client.create_flow_from_name(flow)
        return client.create_deployment(flow_id, name, entrypoint=entrypoint, path=".", pull_steps=[], **fields)


def stage_deployment(pool: str) -> UUID:
    """Create it on first use. From then on it is the operator's."""
    if found := find_deployment(STAGES_FLOW, pool):
        return found.id
    about = "Computes the stages that other runs place on this pool."
    entrypoint = "quantmill.flows.working.run_stages"
    return create_deployment(STAGES_FLOW, pool, entrypoint, work_pool_name=pool, description=about)


def skip_late_runs() -> None:
    """Cancel the runs of this run's schedule that are due, as this one is about to do their work."""
    context: Any = get_run_context()
    if not (run := context.flow_run).auto_scheduled:
        return
    due = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [run.deployment_id]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    with get_client(sync_client=True) as client:
        pages = (client.read_flow_runs(flow_run_filter=due, limit=_PAGE, offset=n) for n in itertools.count(0, _PAGE))
        waiting = [other for page in itertools.takewhile(bool, pages) for other in page if other.auto_scheduled]
        same = [other for other in waiting if other.parameters == run.parameters and not other.run_count]
        for other in same:
            client.set_flow_run_state(other.id, Cancelled(name="Skipped", message=f"Run {run.id} does its work."))
    if same:
        logger.info("Late runs of this schedule that were skipped: %d", len(same))
