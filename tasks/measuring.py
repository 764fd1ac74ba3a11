"""The tasks that measure the exported file."""

import dataclasses
from pathlib import Path

from quantmill.stages import verification
from quantmill.stages.export import MODEL_FILE
from quantmill.stages.findings import Findings
from quantmill.tasks.job import Job
from quantmill.tasks.stage_task import stage_task
from quantmill.tasks.stages import read_plan
from quantmill.tasks.store import Entry


@stage_task
def size(job: Job, model: Entry, plan: Entry, exported: Entry) -> Entry:
    calibration = job.inputs.data.calibration

    def build(folder: Path) -> str:
        read = read_plan(model, plan)
        size = verification.measure_size(read, job.inputs.source, exported.folder / MODEL_FILE)
        findings = Findings.merged(size, verification.uncalibrated_branches(read.model, calibration))
        findings.save(folder)
        return f"{findings.metrics['size_mb']:,.3f} MB"

    return job.fetch("size", {"exported": exported, "calibration": calibration.digest}, build)


@stage_task
def verify(job: Job, model: Entry, plan: Entry, exported: Entry) -> Entry:
    settings, inputs, samples = job.settings, job.inputs, job.inputs.data.verify

    def build(folder: Path) -> str:
        read, file = read_plan(model, plan), exported.folder / MODEL_FILE
        accuracy = verification.verify(read, settings.target, inputs.source, file, samples, settings.eval, job.device)
        Findings.merged(accuracy, verification.unverified_branches(read.model, inputs.data, job.device)).save(folder)
        return f"{len(samples)} samples"

    scoring = dataclasses.replace(settings.eval, path=None)  # The samples count by their content.
    # Integer kernels differ between processors: one without VNNI can saturate.
    depends_on = {
        "exported": exported,
        "samples": samples.digest,
        "calibration": inputs.data.calibration.digest,
        "eval": scoring,
        "on": job.where("verify"),
    }
    return job.fetch("verify", depends_on, build)


@stage_task
def latency(job: Job, exported: Entry) -> Entry:
    samples, threads = job.inputs.data.verify, job.settings.verify.threads

    def build(folder: Path) -> str:
        file = exported.folder / MODEL_FILE
        verification.measure_latency(job.inputs.source, file, samples, threads, job.settings.target).save(folder)
        return f"{threads} thread{'s' * (threads > 1)}"

    depends_on = {"exported": exported.key, "samples": samples.digest, "threads": threads, "on": job.where("latency")}
    attempt = 0
    while _is_stale(job, job.store.find(job.store.name("latency", depends_on | {"attempt": attempt}))):
        attempt += 1
    return job.fetch("latency", depends_on | {"attempt": attempt}, build)


def _is_stale(job: Job, timing: Entry | None) -> bool:
    """A doubtful timing serves only the run that took it."""
    if timing is None or timing.by == job.store.by:
        return False
    return bool(Findings.load(timing.folder).details.get("latency", {}).get("doubt"))
