"""Creates a deployment of the flow `quantmill`, or changes in one only what the user has stated."""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from prefect import get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.objects import WorkPool
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import PrefectHTTPStatusError
from prefect.utilities.collections import deep_merge_dicts

from quantmill.errors import InputError, suggest
from quantmill.settings import Settings
from quantmill.tasks.workers.deployments import create_deployment, find_deployment, stage_deployment
from quantmill.tasks.workers.pools import require_pools

_FLOW, _ENTRYPOINT = "quantmill", "quantmill.flows.quantize.quantize"
_OWN_SCHEDULE = "quantmill"  # Its slug.
# The form that Prefect's pages show for a custom run.
_ABOUT = "Quantizes and verifies a model. Made by quantmill deploy."
_PARAMETERS = {
    "type": "object",
    "title": "Parameters",
    "required": ["config"],
    "properties": {
        "overrides": {
            "position": 0,
            "title": "overrides",
            "type": "array",
            "items": {"type": "string"},
            "description": "Changes for this run, written as on the command line: precision=w4a8",
        },
        "config": {"position": 1, "title": "config", "type": "object", "description": "As in a config.yaml."},
    },
}


def apply_deployment(
    name: str,
    settings: Settings,
    pool: str | None,
    schedule: Any,
    variables: Sequence[str],
    tags: Sequence[str],
    limit: int | None,
) -> DeploymentResponse:
    """Return the deployment as it then is. Each of `variables` is KEY=VALUE."""
    old = find_deployment(_FLOW, name)
    pool = pool or (old and old.work_pool_name) or "cpu"
    require_pools([pool])
    own = _own_schedules(old) if old else []
    if old and old.global_concurrency_limit:
        limit = limit or old.global_concurrency_limit.limit
    elif schedule and not (old and old.version and own):
        limit = limit or 1  # Or a worker that comes back would start every late run at once.
    with get_client(sync_client=True) as client:
        job_variables = _with_variables(old.job_variables if old else {}, variables, client.read_work_pool(pool))
        fields: dict[str, Any] = {
            "version": version("quantmill"),
            "work_pool_name": pool,
            "work_queue_name": old.work_queue_name if old and old.work_pool_name == pool else "default",
            "parameters": {"overrides": [], **(old.parameters if old else {}), "config": dataclasses.asdict(settings)},
            "parameter_openapi_schema": _PARAMETERS,
            "job_variables": job_variables,
            "tags": list(dict.fromkeys([*(old.tags if old else []), *tags])),
            "concurrency_limit": limit,
        }
        try:
            if old:
                client.update_deployment(old.id, DeploymentUpdate(**fields))
            deployment = old.id if old else create_deployment(_FLOW, name, _ENTRYPOINT, description=_ABOUT, **fields)
        except PrefectHTTPStatusError as error:
            if error.response.status_code not in (409, 422):
                raise
            raise InputError(f"Prefect refuses the deployment. {error.response.json().get('detail')}") from None
        for item in own:
            client.delete_deployment_schedule(deployment, item.id)
        if schedule:
            active, changes = all(item.active for item in own), own[0].parameters if own else None
            client.create_deployment_schedules(deployment, [(schedule, active)], parameters=changes, slug=_OWN_SCHEDULE)
        for placed in set(settings.placement.pools().values()) - {pool}:
            with suppress(InputError):  # The pool need not exist before the first run.
                require_pools([placed])
                stage_deployment(placed)  # For the operator to set up before that run.
        return client.read_deployment(deployment)


def _own_schedules(deployment: DeploymentResponse) -> list[Any]:
    """The first release gave its deployments no version, and their schedule no slug."""
    slug = _OWN_SCHEDULE if deployment.version else None
    return [item for item in deployment.schedules if item.slug in (slug, _OWN_SCHEDULE)]


def _with_variables(variables: dict[str, Any], words: Sequence[str], pool: WorkPool) -> dict[str, Any]:
    """Prefect ignores a variable that the pool's template lacks, so that is refused here."""
    known = pool.base_job_template.get("variables", {}).get("properties", {})
    for word in words:
        key, equals, text = word.partition("=")
        name, _, inner = key.partition(".")
        if not equals:
            raise InputError("--job-variable takes KEY=VALUE, as in env.OMP_NUM_THREADS=4.")
        if name not in known:
            hint = "Use a pool that runs containers." if name == "image" else suggest(name, known)
            raise InputError(f"The {pool.type} pool '{pool.name}' has no job variable '{name}'. {hint}")
        value: Any = text
        types = [option.get("type") for option in known[name].get("anyOf", [known[name]])]
        if not inner and "string" not in types:  # The entries of env and labels are text too.
            with suppress(ValueError):
                value = json.loads(text)
        variables = deep_merge_dicts(variables, {name: {inner: value} if inner else value})
    return variables
