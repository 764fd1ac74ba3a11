"""`quantmill deploy`: a config as a Prefect deployment."""

import dataclasses
import os
import shlex
from datetime import timedelta
from pathlib import Path

from quantmill.errors import InputError
from quantmill.flows.cli.parser import Parser
from quantmill.flows.config.arguments import to_overrides
from quantmill.flows.config.composition import compose_settings, given_keys, hydra_session
from quantmill.flows.server.api import prefect_api
from quantmill.settings import Settings
from quantmill.settings.placement import require_prefect_name
from quantmill.settings.unused import warn_of_unused
from quantmill.tasks.sources import require_model_with_data

# The form that Prefect's pages show for a custom run.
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


def deploy_command(words: list[str]) -> int:
    parser = Parser()
    parser.add_argument("--config", type=Path)
    parser.add_argument("--pool", default="cpu")
    parser.add_argument("--timezone")
    schedule = parser.add_mutually_exclusive_group()
    schedule.add_argument("--cron")
    schedule.add_argument("--interval", type=float)
    options, rest = parser.split(words)
    name = rest.pop(0) if rest and "=" not in rest[0] else None
    overrides = to_overrides(rest, multirun=False)
    with hydra_session(overrides, options.config):
        settings = compose_settings(overrides)
    if (name := name or settings.model.name) is None:
        raise InputError("Name the deployment, as in: quantmill deploy nightly --cron '0 3 * * *' --config FILE")
    warn_of_unused(given_keys(overrides, options.config), [settings])
    print(deploy(name, settings, options.pool, options.cron, options.timezone, options.interval), flush=True)
    return 0


def deploy(name: str, settings: Settings, pool: str, cron: str | None, zone: str | None, seconds: float | None) -> str:
    """Create the deployment, or update the one of that name. Return what to tell the user."""
    require_prefect_name("The deployment's name", name)
    require_prefect_name("--pool", pool)
    require_model_with_data(settings)
    if not os.environ.get("PREFECT_API_URL"):
        raise InputError(
            "A deployment needs a Prefect server that stays up. Start one with `prefect server start`, and set "
            "PREFECT_API_URL=http://127.0.0.1:4200/api."
        )
    from prefect import get_client

    from quantmill.tasks.workers.pools import require_pools

    schedules, when = _schedules(cron, zone, seconds)
    with prefect_api() as wait_until_ready, get_client(sync_client=True) as client:
        wait_until_ready()
        require_pools([pool])
        client.create_deployment(
            client.create_flow_from_name("quantmill"),
            name=name,
            work_pool_name=pool,
            entrypoint="quantmill.flows.quantize.quantize",
            path=".",
            pull_steps=[],
            schedules=schedules,
            parameters={"config": dataclasses.asdict(settings), "overrides": []},
            parameter_openapi_schema=_PARAMETERS,
        )
    start = f"prefect deployment run {shlex.quote(f'quantmill/{name}')}"
    return f"Deployed quantmill/{name} on the pool '{pool}', {when}. To run it now: {start}"


def _schedules(cron: str | None, zone: str | None, seconds: float | None) -> tuple[list, str]:
    from prefect.client.schemas.actions import DeploymentScheduleCreate
    from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

    if zone is not None and cron is None:
        raise InputError("--timezone says when a cron schedule fires. Add --cron, or leave it out.")
    try:
        if cron is not None:
            schedule, when = CronSchedule(cron=cron, timezone=zone or "UTC"), f"at '{cron}' {zone or 'UTC'}"
            return [DeploymentScheduleCreate(schedule=schedule)], when
        if seconds is not None:
            interval = IntervalSchedule(interval=timedelta(seconds=seconds))
            return [DeploymentScheduleCreate(schedule=interval)], f"every {seconds:g} s"
    except (ValueError, OverflowError) as error:
        given = f"--interval {seconds:g}" if cron is None else f"--cron '{cron}' in {zone or 'UTC'}"
        raise InputError(
            f"{given} is no schedule. Give seconds above 0, or five fields and a zone, as in --cron '0 3 * * *' "
            "--timezone Europe/Berlin."
        ) from error
    return [], "with no schedule"
