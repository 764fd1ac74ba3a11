"""One Prefect task a stage. Each takes the run's state and returns the next."""

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run

from quantmill.pipeline.runs import ALL_STAGES
from quantmill.pipeline.stage import Stage
from quantmill.pipeline.state import RunState, run_stage
from quantmill.tasks.faults import describe, explaining_faults, is_transient

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

RETRY_SECONDS = [2.0, 10.0, 50.0]

# The id of the task run that began last, if any: an embedded server is not stopped until it has recorded that one.
latest_task_run: list[UUID] = []

logger = logging.getLogger("quantmill")


def retried_task(function: Callable[Arguments, Returned]) -> Task[Arguments, Returned]:
    """Prefect's own cache is off: it cannot tell that a file has changed or gone."""

    @task(
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=_is_worth_retrying,
    )
    @functools.wraps(function)
    def as_task(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        latest_task_run[:] = [UUID(task_run.id)]
        with explaining_faults():
            return function(*args, **kwargs)

    return as_task


def _is_worth_retrying(failed: Any, run: Any, state: Any) -> bool:
    if again := isinstance(state.data, Exception) and is_transient(state.data):
        logger.warning("Try %d of %s failed: %s", run.run_count, failed.name, describe(state.data))
    return again


def _task_for(stage: Stage) -> Task[[RunState], RunState]:
    def run(state: RunState) -> RunState:
        return run_stage(stage, state)

    run.__name__, run.__qualname__, run.__doc__ = stage.name, stage.name, stage.function.__doc__
    return retried_task(run)


TASKS = {name: _task_for(stage) for name, stage in ALL_STAGES.items()}
