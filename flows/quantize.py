"""The flow of one run: its stages as tasks, then its outputs, its gates and its place in the registry."""

import dataclasses
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from quantmill import outputs
from quantmill.flows.composing import settings_from
from quantmill.flows.prefect_run import attending, link_runs, log_result, own_pool
from quantmill.gates import GateError, missed_gates, score_sign, with_evidence
from quantmill.memory import OutOfMemoryError
from quantmill.stages.findings import Findings
from quantmill.stages.report import Run, render
from quantmill.tasks import pools, presence, recovery
from quantmill.tasks.checking import check_inputs
from quantmill.tasks.faults import explaining_faults
from quantmill.tasks.job import Job
from quantmill.tasks.pipeline import run_stages
from quantmill.tasks.registry import register
from quantmill.tasks.result import Result
from quantmill.tasks.stage_task import stage_task
from quantmill.tasks.store import Entry
from quantmill.tasks.tracking import Tracker, run_name, tracked_run

logger = logging.getLogger("quantmill")


@flow(name="quantmill", persist_result=False)
def quantize(config: dict[str, Any], overrides: list[str] | None = None, trial: dict[str, Any] | None = None) -> Result:
    """Quantize a model.

    Args:
        config: The settings, as in a config.yaml.
        overrides: Changes for this run, written as on the command line: ["precision=w4a8", "train=lsq"].
        trial: Set by a sweep. Leave it empty.
    """
    with attending(), explaining_faults(), presence.workspace() as workspace:
        settings, trial = settings_from(config, overrides or []), trial or {}
        tags = {"mlflow.parentRunId": trial["sweep"]} if trial else {}
        with tracked_run(trial.get("name") or run_name(settings), workspace, tags) as tracker:
            job = Job(settings, workspace, tracker, trial.get("by") or str(flow_run.id), trial.get("sweep"))
            job.pool, job.submitted = own_pool(), trial.get("submitted")
            try:
                tracker.log_settings(settings, workspace)
                link_runs(tracker)
                _tidy(tracker)
                result = _run(job, tracker)
            finally:
                tracker.log_late_settings(job.settings)
        log_result(result)
        if result.missed:
            raise GateError("\n".join(result.missed), result)
        return result


def _tidy(tracker: Tracker) -> None:
    """What earlier runs left undone is no reason to fail this one, and the next will try again."""
    if not tracker.flush():
        return
    with suppress(Exception):
        recovery.log_unlogged(tracker.client)
        for run in recovery.end_killed_runs(tracker.client, tracker.experiment):
            if killed := run.data.tags.get("prefect.flow_run_id"):
                pools.mark_crashed(killed, "Its process was killed.")


def _run(job: Job, tracker: Tracker) -> Result:
    check_inputs(job)
    while True:
        try:
            exported, findings = run_stages(job)
            break
        except OutOfMemoryError as error:
            stage = str(error)  # The stage's tensors are freed only once the exception is gone.
        job.halve_batch(stage)
    result = publish(job, exported, findings)
    if job.settings.model.name and not result.missed:
        if flaws := _findings(job, findings).details["flaws"]:
            logger.warning("Nothing is registered as %s, since %s.", job.settings.model.name, " and ".join(flaws))
        elif tracker.flush():
            result.notes.append(register(job, tracker, exported.folder))
        else:
            logger.warning("Nothing is registered while MLflow is down. Run again later: every stage will be reused.")
    return result


def _findings(job: Job, measured: list[Entry]) -> Findings:
    return with_evidence(Findings.merged(*(Findings.load(entry.folder) for entry in measured)), job.inputs)


@stage_task
def publish(job: Job, exported: Entry, measured: list[Entry]) -> Result:
    settings, record, folder = job.settings, job.record, Path(job.settings.output_dir)
    findings = _findings(job, measured)
    for warning in findings.warnings:
        if warning not in job.inputs.logged:
            logger.warning("%s", warning)
    sign = score_sign(settings, job.inputs)
    missed = missed_gates(settings.gate, findings, sign)
    report = render(Run(findings, settings, missed, job.inputs.source, job.inputs.data))
    written = outputs.publish(folder, exported.folder, findings.metrics, settings, report)
    verdict = "missed" if missed else "met" if settings.gate.stated() else None
    record.tag({"score_name": findings.score_name, "gates": verdict, "gates.missed": "\n".join(missed)})
    record.tag({"evidence.flaws": "\n".join(findings.details["flaws"])})
    if fallback := findings.details.get("fallback"):
        record.tag({"fallback": "\n".join(f"{name}: {precision}" for name, precision in fallback.items())})
    record.log_metrics(findings.metrics)
    files = [file for path in written for file in (path, *path.rglob("*")) if file.is_file()]
    record.log_files(files, folder)
    record.model = {"folder": str(exported.folder), "interface": dataclasses.asdict(job.inputs.source.interface)}
    return Result(
        metrics=findings.metrics,
        score_name=findings.score_name,
        score_sign=sign,
        notes=findings.notes,
        output_dir=str(folder),
        files=[path.relative_to(folder).as_posix() for path in written],
        run_id=record.run_id,
        has_eval=job.inputs.data.has_eval,
        missed=missed,
    )
