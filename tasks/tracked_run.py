"""The two ends of a run in a flow: opening it in MLflow with checked inputs, and publishing and registering it."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from quantmill.backends import backend_of
from quantmill.errors import InputError
from quantmill.pipeline.gates import require_measurable, with_evidence
from quantmill.pipeline.outputs import check_output_dir
from quantmill.pipeline.publish import publish as write_result
from quantmill.pipeline.publish import require_gates
from quantmill.pipeline.state import RunState
from quantmill.plugins import code_digests
from quantmill.result import Result
from quantmill.settings import Settings
from quantmill.settings.keywords import settings_from_keywords
from quantmill.tasks.cache import workspaces
from quantmill.tasks.faults import explaining_faults
from quantmill.tasks.runner import CachedRunner
from quantmill.tasks.sources import require_model_with_data
from quantmill.tasks.stage_tasks import retried_task
from quantmill.tasks.tracking import recovery
from quantmill.tasks.tracking.flow_run import link_runs, log_result, own_pool, watched_flow_run
from quantmill.tasks.tracking.registry import register
from quantmill.tasks.tracking.tracker import Tracker, run_name, tracked_run
from quantmill.tasks.workers import pools
from quantmill.tasks.workers.placement import Placement

logger = logging.getLogger("quantmill")

_Path = str | os.PathLike[str]


@contextmanager
def open_run(model: _Path, data: _Path, *, eval: _Path | None = None, **settings: Any) -> Iterator[RunState]:
    """Open an MLflow run inside a Prefect flow, and yield the state that the first stage's task takes.

    Args:
        model: As `model.path`.
        data: As `data.path`.
        eval: As `eval.path`.
        **settings: As for `quantmill.quantize`.
    """
    paths = {f"{name}__path": path for name, path in dict(model=model, data=data, eval=eval).items() if path}
    with watched_flow_run(), explaining_faults(), started(settings_from_keywords(settings | paths), {}) as state:
        yield state


@contextmanager
def started(settings: Settings, trial: Mapping[str, Any]) -> Iterator[RunState]:
    """`trial` places the run in a sweep."""
    tags = {"mlflow.parentRunId": trial["sweep"]} if trial else {}
    with (
        workspaces.workspace() as workspace,
        tracked_run(trial.get("name") or run_name(settings), workspace, tags) as tracker,
    ):
        by, placement = trial.get("by") or str(flow_run.id), Placement(settings, own_pool())
        runner = CachedRunner(placement, workspace, tracker, by, trial.get("sweep"))
        runner.queued += filter(None, [trial.get("submitted")])
        tracker.log_settings(settings, workspace)
        try:
            link_runs(tracker)
            _tidy(tracker)
            yield check_inputs(runner)
        finally:
            tracker.log_late_settings(settings)


def finish(state: RunState) -> Result:
    """Write `output_dir`, log the metrics and files to MLflow and, with `model.name`, register the file.

    Args:
        state: From the last stage's task.

    Raises:
        GateError: A gate is missed. All is written and logged, and nothing is registered.
    """
    runner = state.runner
    assert isinstance(runner, CachedRunner) and isinstance(runner.spool, Tracker)
    tracker = runner.spool
    result, name = publish(state, tracker), state.settings.model.name
    if name and not result.missed:
        if flaws := with_evidence(state.findings, state.inputs).details["flaws"]:
            logger.warning("Nothing is registered as %s, since %s.", name, " and ".join(flaws))
        elif tracker.flush():
            result.notes.append(register(state, runner, tracker))
        else:
            logger.warning("Nothing is registered while MLflow is down. Run again later: every stage will be reused.")
    log_result(result)
    return require_gates(result)


@retried_task
def check_inputs(runner: CachedRunner) -> RunState:
    """Refuse all that can be refused before any work. A scheduled run has had no command to check it."""
    settings = runner.placement.settings
    require_model_with_data(settings)
    check_output_dir(settings, backend_of(settings.target).files)
    if runner.cache.shared:
        runner.cache.shared.check()
    elif set(settings.placement.pools().values()) - {runner.placement.own_pool}:
        raise InputError("Work pools need a store that they share. Set QUANTMILL_STORE to a folder or an s3:// URL.")
    pools.require_pools(settings.placement.pools().values())
    runner.spool.tag({"device": runner.placement.flow_device})
    code_digests(dataclasses.asdict(settings))
    inputs = runner.open_inputs(runner.local)
    require_measurable(settings, inputs)
    data = inputs.data
    runner.spool.tag({"hash.model": inputs.source.digest, "hash.data": data.digest, "hash.eval": data.eval_digest})
    logger.info("%-10s %-20s %s", "inputs", "checked", data.description)
    return RunState(runner, settings, inputs)


@retried_task
def publish(state: RunState, tracker: Tracker) -> Result:
    result, folder = write_result(state), Path(state.settings.output_dir)
    details = with_evidence(state.findings, state.inputs).details
    verdict = "missed" if result.missed else "met" if state.settings.gate.stated() else None
    tracker.log_late_settings(state.settings)
    tracker.tag({"score_name": result.score_name, "gates": verdict, "gates.missed": "\n".join(result.missed)})
    fallback = (f"{name}: {precision}" for name, precision in details.get("fallback", {}).items())
    tracker.tag({"evidence.flaws": "\n".join(details["flaws"]), "fallback": "\n".join(fallback)})
    tracker.log_metrics(result.metrics)
    written = [folder / name for name in result.files]
    tracker.log_files([file for path in written for file in (path, *path.rglob("*")) if file.is_file()], folder)
    interface = dataclasses.asdict(state.inputs.source.interface)
    tracker.model = {"folder": str(state.load("exported")), "interface": interface}
    return dataclasses.replace(result, run_id=tracker.run_id)


def _tidy(tracker: Tracker) -> None:
    """What earlier runs left undone is no reason to fail this one, and the next will try again."""
    if not tracker.flush():
        return
    with suppress(Exception):
        recovery.log_unlogged(tracker.client)
        for run in recovery.end_killed_runs(tracker.client, tracker.experiment):
            if killed := run.data.tags.get("prefect.flow_run_id"):
                pools.mark_crashed(killed, "Its process was killed.")
