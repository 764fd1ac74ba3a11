"""The flow that a work pool runs for another run. It needs only Prefect and the shared store."""

from typing import Any
from uuid import UUID

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Completed, State

from quantmill.errors import InputError
from quantmill.pipeline.runs import ALL_STAGES
from quantmill.pipeline.stage import Decisions
from quantmill.pipeline.state import RunState
from quantmill.settings import Settings, build
from quantmill.tasks.cache import workspaces
from quantmill.tasks.cache.fingerprint import engine_digest
from quantmill.tasks.cache.shared_store import SharedStore, shared_url
from quantmill.tasks.faults import TransientError, explaining_faults, is_transient
from quantmill.tasks.runner import CachedRunner
from quantmill.tasks.stage_tasks import TASKS
from quantmill.tasks.tracking.flow_run import failed, own_pool, watched_flow_run
from quantmill.tasks.workers.curves import CurveWriter
from quantmill.tasks.workers.deployments import STAGES_FLOW
from quantmill.tasks.workers.input_transfer import receive_inputs
from quantmill.tasks.workers.placement import Placement
from quantmill.tasks.workers.pools import FAILURES


@flow(name=STAGES_FLOW, persist_result=False)
def run_stages(request: dict[str, Any]) -> State[Any]:
    """Run the stages that `request` names, on the cache entries that it names. `CachedRunner.submit` writes it."""
    try:
        with watched_flow_run(), explaining_faults():
            _compute(request)
    except Exception as error:
        name = (
            "Lost"
            if is_transient(error)
            else next((n for n, kind in FAILURES.items() if isinstance(error, kind)), None)
        )
        if name is None:
            raise
        return failed(error, name, str(error) if name == "OutOfMemory" else None)
    return Completed()


def _compute(request: dict[str, Any]) -> None:
    pool = own_pool()
    if request["engine"] != engine_digest():
        raise InputError(
            f"The worker in the pool '{pool}' has another version of quantmill, or of a library that it computes "
            "with. Install the same on every host, with the same constraints.txt."
        )
    if (url := shared_url()) is None:
        raise InputError(f"The worker in the pool '{pool}' has no store. Start it with QUANTMILL_STORE set.")
    shared = SharedStore(url)
    curves = CurveWriter(shared, str(flow_run.id))
    with workspaces.workspace() as workspace:
        settings = build(Settings, request["config"])
        runner = CachedRunner(Placement(settings, pool), workspace, curves, request["by"], request["sweep"])
        with shared.lease(f"workers/{UUID(flow_run.id).hex}").held("an earlier start of this run"), curves.streaming():
            inputs = runner.open_inputs(receive_inputs(settings, request["inputs"], runner.cache))
            artifacts = {name: runner.cache.find(entry) for name, entry in request["artifacts"].items()}
            if None in artifacts.values():
                raise TransientError("The store has lost an earlier stage. Give every host the same QUANTMILL_STORE.")
            state = RunState(runner, settings, inputs, artifacts, build(Decisions, request["decisions"]))
            for name in request["stages"]:
                if state.needs(ALL_STAGES[name]):
                    state = TASKS[name].with_options(retries=0)(state)  # The run that asked does the retrying.
