"""The two ends of a run in a flow: opening it in MLflow with checked inputs, and publishing and registering it."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from quantmill.backends import backend_of
from quantmill.errors import InputError
from quantmill.pipeline.chat_stages import reference_of
from quantmill.pipeline.folder_inputs import require_room_to_mirror
from quantmill.pipeline.gates import require_measurable, with_evidence
from quantmill.pipeline.inputs import Inputs
from quantmill.pipeline.outputs import check_output_dir
from quantmill.pipeline.publish import publish as write_result
from quantmill.pipeline.publish import require_gates
from quantmill.pipeline.state import RunState
from quantmill.plugins import code_digests
from quantmill.result import Registration, Result
from quantmill.settings import Settings
from quantmill.settings.keywords import settings_from_keywords
from quantmill.settings.saved_config import read_saved
from quantmill.stages.export import MODEL_FILE
from quantmill.tasks.cache import workspaces
from quantmill.tasks.faults import explaining_faults
from quantmill.tasks.runner import CachedRunner
from quantmill.tasks.sources import can_move, pinned, require_model_with_data
from quantmill.tasks.stage_tasks import retried_task
from quantmill.tasks.tracking import recovery
from quantmill.tasks.tracking.flow_run import link_runs, log_result, own_pool, watched_flow_run
from quantmill.tasks.tracking.lineage import describe_model, host_tags, input_hashes, log_lineage, source_model_id
from quantmill.tasks.tracking.mlflow_spool import Spool, metric_rows
from quantmill.tasks.tracking.mlflow_store import open_experiment
from quantmill.tasks.tracking.promotion import Candidate
from quantmill.tasks.tracking.registry import register, require_other_model
from quantmill.tasks.tracking.system_metrics import logging_system_metrics
from quantmill.tasks.tracking.tracker import PARENT_TAG, Tracker, run_name, tracked_run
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
    tags = {PARENT_TAG: trial["sweep"]} if trial else {}
    with (
        workspaces.workspace() as workspace,
        tracked_run(trial.get("name") or run_name(settings), workspace, tags) as tracker,
        logging_system_metrics(tracker),
    ):
        tracker.log_settings(settings, workspace)
        tracker.tag(host_tags())
        try:
            link_runs(tracker)
            _tidy(tracker)
            if can_move(settings.model.path):
                tracker.log_config(settings := resolve_source(settings), workspace)
            by, placement = trial.get("by") or str(flow_run.id), Placement(settings, own_pool())
            runner = CachedRunner(placement, workspace, tracker, by, trial.get("sweep"))
            runner.queued += filter(None, [trial.get("submitted")])
            tracker.is_trial = bool(trial)
            state = check_inputs(runner)
            log_lineage(tracker, settings, state.inputs)
            if settings.model.name and (source := source_model_id(settings, state.inputs)) and tracker.flush():
                require_other_model(tracker.client, settings, source)
            yield state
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
    result = publish(state, tracker)
    flaws = with_evidence(state.findings, state.inputs).details["flaws"]
    if not tracker.is_trial and _may_register(state.settings, result, flaws):
        if tracker.flush():
            file, reference = state.load("exported") / MODEL_FILE, partial(reference_of, state)
            candidate = Candidate(state.settings, state.inputs, tracker.run_id, file, runner.workspace, reference)
            result = _with_registration(result, retried_task(register)(tracker.client, candidate))
        else:
            logger.warning("Nothing is registered while MLflow is down. Run again later: every stage will be reused.")
    log_result(result)
    return require_gates(result)


def register_trial(result: Result) -> Result:
    """Register a sweep's finished trial, if its saved config has a `model.name`. It needs no flow."""
    settings = read_saved(Path(result.output_dir, "config.yaml"))
    if settings.model.name is None:
        return result
    client, _ = open_experiment()
    run = client.get_run(str(result.run_id))
    if not _may_register(settings, result, run.data.tags.get("evidence.flaws", "").splitlines()):
        return result
    if run.info.status != "FINISHED":
        logger.warning("Nothing is registered, as MLflow lacks part of the trial. Run again: its stages are reused.")
        return result
    with opened_inputs(settings, run.info.run_id) as (inputs, workspace):
        if any(run.data.tags.get(name) != digest for name, digest in input_hashes(inputs).items()):
            logger.warning("Nothing is registered, since the model or the samples changed after the trial. Run again.")
            return result
        state = RunState(CachedRunner(Placement(settings), workspace, Spool(), run.info.run_id), settings, inputs)
        is_folder = inputs.chat is not None or inputs.generates
        file, reference = (
            Path(result.output_dir, MODEL_FILE) if is_folder else result.model_path,
            partial(reference_of, state),
        )
        candidate = Candidate(settings, inputs, run.info.run_id, file, workspace, reference)
        return _with_registration(result, register(client, candidate))


@contextmanager
def opened_inputs(settings: Settings, by: str) -> Iterator[tuple[Inputs, Path]]:
    """Open a trial's inputs outside its flow, in a scratch folder. Their warnings are the trial's to give."""
    with workspaces.workspace() as workspace, ExitStack() as quiet:
        runner = CachedRunner(Placement(settings), workspace, Spool(), by)
        logger.addFilter(silence := lambda record: False)
        quiet.callback(logger.removeFilter, silence)
        inputs = runner.open_inputs(runner.local)
        quiet.close()
        yield inputs, workspace


def _may_register(settings: Settings, result: Result, flaws: list[str]) -> bool:
    if not settings.model.name or result.missed:
        return False
    if flaws:
        logger.warning("Nothing is registered as %s, since %s.", settings.model.name, " and ".join(flaws))
    return not flaws


def _with_registration(result: Result, registration: Registration) -> Result:
    return dataclasses.replace(result, registered=registration, notes=[*result.notes, registration.summary])


@retried_task
def resolve_source(settings: Settings) -> Settings:
    require_model_with_data(settings)
    resolved = pinned(settings)
    logger.info("%-10s %-20s %s is %s", "source", "resolved", settings.model.path, resolved.model.path)
    return resolved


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
    if inputs.folder is not None:
        require_room_to_mirror(inputs.folder, settings)
    logger.info("%-10s %-20s %s", "inputs", "checked", inputs.data.description)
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
    tracker.log_rows(metrics := metric_rows(result.metrics))
    written = [folder / name for name in result.files]
    tracker.log_files([file for path in written for file in (path, *path.rglob("*")) if file.is_file()], folder)
    interface = dataclasses.asdict(state.inputs.source.interface)
    # A reference loads only as a pyfunc, which cannot generate.
    copy = state.settings.run.copy_model or state.inputs.chat is not None or state.inputs.generates
    tracker.model = {"folder": str(state.load("exported")), "interface": interface, "metrics": metrics}
    tracker.model |= {"description": describe_model(state.settings, result), "copy": copy}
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
