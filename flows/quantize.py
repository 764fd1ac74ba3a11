"""The public flow of one run. Deployments store this module's path."""

from collections.abc import Callable
from typing import Any, cast

from prefect import flow

from quantmill.errors import InputError
from quantmill.flows.config.composition import settings_from
from quantmill.pipeline.gates import GateError
from quantmill.pipeline.runs import run_all
from quantmill.pipeline.state import RunState
from quantmill.result import Result
from quantmill.tasks.faults import ServiceError, explaining_faults
from quantmill.tasks.stage_tasks import TASKS
from quantmill.tasks.tracked_run import finish, started
from quantmill.tasks.tracking.flow_run import failed, watched_flow_run
from quantmill.tasks.workers.deployments import skip_late_runs

__all__ = ["quantize"]


@flow(name="quantmill", persist_result=False)
def quantize(
    config: dict[str, Any] | None = None, overrides: list[str] | None = None, trial: dict[str, Any] | None = None
) -> Result:
    """Quantize a model.

    Args:
        config: A config.yaml's content, or only what differs from the defaults: {"train": "lsq", "train.steps": 100}.
        overrides: Changes for this run, written as on the command line: ["precision=w4a8", "train=lsq"].
        trial: Set by a sweep. Leave it empty.

    Raises:
        InputError: The model, the data or a setting cannot be used.
        GateError: A gate is missed, and the flow run's state is GateMissed. Its `result` is what would be returned.
    """
    try:
        with watched_flow_run(), explaining_faults():
            skip_late_runs()
            with started(settings_from(config or {}, overrides or []), trial or {}) as start:
                return finish(run_all(start, lambda stage, state: TASKS[stage.name](state), _as_subflow))
    except GateError as miss:
        return cast(Result, failed(miss, "GateMissed", str(miss)))  # Prefect raises the error of a returned state.
    except (InputError, ServiceError) as error:
        return cast(Result, failed(error))


def _as_subflow(name: str, work: Callable[[], RunState]) -> RunState:
    """For each graph of an encoder and a decoder. A closure, as Prefect sends parameters to its server."""
    states = []

    @flow(name="quantmill-graph", flow_run_name=name, persist_result=False)
    def graph() -> Any:
        try:
            states.append(work())
        except (InputError, ServiceError) as error:
            return failed(error)
        return None

    graph()
    return states[0]
