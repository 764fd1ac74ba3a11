"""What makes a function one of quantmill's Prefect tasks."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar
from uuid import UUID

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

# The id of the task run that began last, if any: an embedded server is not stopped until it has recorded that one.
latest_task_run: list[UUID] = []


def stage_task(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Make `function` a Prefect task. Prefect's cache is off: it cannot tell that a file has changed or gone."""

    @functools.wraps(function)
    def noted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        latest_task_run[:] = [UUID(task_run.id)]
        return function(*args, **kwargs)

    return task(cache_policy=NO_CACHE, persist_result=False)(noted)
