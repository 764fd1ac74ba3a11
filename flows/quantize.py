"""The flow of one run. Deployments store this module's path."""

from typing import Any

from prefect import flow

from quantmill.flows.config.composition import settings_from
from quantmill.pipeline.stages import STAGES
from quantmill.pipeline.state import run_stages
from quantmill.result import Result
from quantmill.tasks.faults import explaining_faults
from quantmill.tasks.stage_tasks import TASKS
from quantmill.tasks.tracked_run import finish, started
from quantmill.tasks.tracking.flow_run import watched_flow_run


@flow(name="quantmill", persist_result=False)
def quantize(config: dict[str, Any], overrides: list[str] | None = None, trial: dict[str, Any] | None = None) -> Result:
    """Quantize a model.

    Args:
        config: The settings, as in a config.yaml.
        overrides: Changes for this run, written as on the command line: ["precision=w4a8", "train=lsq"].
        trial: Set by a sweep. Leave it empty.
    """
    with watched_flow_run(), explaining_faults(), started(settings_from(config, overrides or []), trial or {}) as start:
        return finish(run_stages(list(STAGES.values()), start, lambda stage, state: TASKS[stage.name](state)))
