"""What the commands do once their settings are checked. The slow imports are inside the functions."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from quantmill.errors import InputError
from quantmill.flows.cli import terminal
from quantmill.flows.cli.interrupts import raising_on_interrupt
from quantmill.flows.config.jobs import run_as_job
from quantmill.flows.server.api import prefect_api
from quantmill.pipeline.outputs import check_output_dir
from quantmill.settings import Settings
from quantmill.tasks.cache.leases import lease_seconds
from quantmill.tasks.cache.shared_store import shared_url
from quantmill.tasks.faults import require_room
from quantmill.tasks.gc_freeze import importing
from quantmill.tasks.sources import local_model, named_as, require_model_with_data


def run_once(settings: Settings, overrides: list[str]) -> int:
    with services([settings]):
        from quantmill.flows.quantize import quantize
        from quantmill.pipeline.gates import GateError

        try:
            result = run_as_job(overrides, settings.output_dir, lambda: quantize(dataclasses.asdict(settings)))
        except GateError as miss:
            result = miss.result
        terminal.show_result(result)
    return 3 if result.missed else 0


def inspect_model(path: str, settings: Settings) -> str:
    from quantmill.inspection import describe_model

    with raising_on_interrupt(), tempfile.TemporaryDirectory(prefix="quantmill-") as workspace:
        local = local_model(path, Path(workspace))
        with named_as(path, local):
            # The suggested command must name the URI, since the download is about to be deleted.
            return describe_model(local, settings, Path(workspace)).replace(local, path)


def log_unlogged() -> int:
    from quantmill.tasks.tracking import recovery
    from quantmill.tasks.tracking.mlflow_store import open_experiment

    client, experiment = open_experiment()
    logged, waiting = recovery.log_unlogged(client)
    killed = recovery.end_killed_runs(client, experiment)
    print(f"Runs logged: {logged}. Still waiting: {waiting}. Marked as killed: {len(killed)}.")
    return 1 if waiting else 0


@contextmanager
def services(runs: Sequence[Settings], pool: str | None = None) -> Iterator[None]:
    """Refuse what can be refused at once, and have Prefect and MLflow ready."""
    lease_seconds()
    for settings in runs:
        require_model_with_data(settings)
    for settings in runs:
        check_output_dir(settings)
    pooled = pool or any(settings.placement.pools() for settings in runs)
    if not (shared_url() and os.environ.get("PREFECT_API_URL")) and pooled:
        raise InputError(
            "Work pools need a Prefect server that stays up, and a store that the workers can reach. Set "
            "PREFECT_API_URL, and QUANTMILL_STORE to a folder or an s3:// URL."
        )
    require_room()
    with prefect_api() as wait_until_ready:
        # An embedded server starts in its own process meanwhile.
        with importing():
            import quantmill.flows.quantize  # noqa: F401
            from quantmill.tasks.tracking.mlflow_store import open_experiment
            from quantmill.tasks.workers import pools

            open_experiment()
        wait_until_ready()
        pools.require_pools([pool] if pool else [])
        with raising_on_interrupt():
            yield
