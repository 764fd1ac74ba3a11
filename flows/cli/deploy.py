"""`quantmill deploy`: a config as a Prefect deployment."""

import os
import shlex
from argparse import Namespace
from datetime import timedelta
from typing import Any

from quantmill.errors import InputError, require_positive
from quantmill.flows.cli.parser import Parser, add_config_options, config_sources
from quantmill.flows.config.composition import composing
from quantmill.flows.server.api import prefect_api
from quantmill.settings import Settings, unpinned
from quantmill.settings.placement import require_prefect_name
from quantmill.tasks.sources import require_model_with_data


def deploy_command(words: list[str]) -> int:
    parser = Parser()
    add_config_options(parser)
    parser.add_argument("--pool")
    parser.add_argument("--timezone")
    schedule = parser.add_mutually_exclusive_group()
    schedule.add_argument("--cron")
    schedule.add_argument("--interval", type=float)
    parser.add_argument("--image")
    parser.add_argument("--job-variable", action="append", default=[])
    parser.add_argument("--tag", action="append", default=[])
    parser.add_argument("--concurrency-limit", type=int)
    options, rest = parser.split(words)
    name = rest.pop(0) if rest and "=" not in rest[0] else None
    with composing(rest, config_sources(options)) as job:
        settings = job.settings()
        # A saved config is pinned to what its run read, and a schedule follows the alias.
        if "model.path" not in job.given():
            settings = unpinned(settings)
    if (name := name or settings.model.name) is None:
        raise InputError("Name the deployment, as in: quantmill deploy nightly --cron '0 3 * * *' --config FILE")
    print(_deploy(name, settings, options), flush=True)
    return 0


def _deploy(name: str, settings: Settings, options: Namespace) -> str:
    """Return what to tell the user."""
    require_prefect_name("The deployment's name", name)
    if options.pool is not None:
        require_prefect_name("--pool", options.pool)
    if options.concurrency_limit is not None:
        require_positive("--concurrency-limit", options.concurrency_limit)
    require_model_with_data(settings)
    if not os.environ.get("PREFECT_API_URL"):
        raise InputError(
            "A deployment needs a Prefect server that stays up. Start one with `prefect server start`, and set "
            "PREFECT_API_URL=http://127.0.0.1:4200/api."
        )
    schedule, when = _schedule(options.cron, options.timezone, options.interval)
    variables = options.job_variable + ([] if options.image is None else [f"image={options.image}"])
    with prefect_api() as wait_until_ready:
        from quantmill.flows.server.deployment import apply_deployment

        wait_until_ready()
        found = apply_deployment(
            name, settings, options.pool, schedule, variables, options.tag, options.concurrency_limit
        )
    if others := len(found.schedules) - (schedule is not None):
        when = f"{when}, {'and' if schedule else 'except for'} {others} that an operator added in Prefect"
    lines = [f"Deployed quantmill/{name} on the pool '{found.work_pool_name}', {when}."]
    if found.paused or not all(item.active for item in found.schedules):
        lines.append("What is paused in Prefect stays paused.")
    if kept := found.parameters.get("overrides"):
        lines.append(f"Its overrides in Prefect still apply: {shlex.join(kept)}.")
    return " ".join([*lines, f"To run it now: prefect deployment run {shlex.quote(f'quantmill/{name}')}"])


def _schedule(cron: str | None, zone: str | None, seconds: float | None) -> tuple[Any, str]:
    from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

    if zone is not None and cron is None:
        raise InputError("--timezone says when a cron schedule fires. Add --cron, or leave it out.")
    try:
        if cron is not None:
            return CronSchedule(cron=cron, timezone=zone or "UTC"), f"at '{cron}' {zone or 'UTC'}"
        if seconds is not None:
            return IntervalSchedule(interval=timedelta(seconds=seconds)), f"every {seconds:g} s"
    except (ValueError, OverflowError) as error:
        given = f"--interval {seconds:g}" if cron is None else f"--cron '{cron}' in {zone or 'UTC'}"
        raise InputError(
            f"{given} is no schedule. Give seconds above 0, or five fields and a zone, as in --cron '0 3 * * *' "
            "--timezone Europe/Berlin."
        ) from error
    return None, "with no schedule"
