"""The tasks that measure the exported file, and the one that hands everything to the user."""

import dataclasses
import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

from quantmill import outputs
from quantmill.stages import verification
from quantmill.stages.export import MODEL_FILE
from quantmill.stages.verification import Findings
from quantmill.tasks.environment import home
from quantmill.tasks.fingerprint import processor
from quantmill.tasks.job import Job
from quantmill.tasks.result import Result
from quantmill.tasks.stage_task import stage_task
from quantmill.tasks.stages import read_plan
from quantmill.tasks.store import Entry, waiting_for

logger = logging.getLogger("quantmill")


@stage_task
def size(job: Job, model: Entry, plan: Entry, exported: Entry) -> Entry:
    def build(folder: Path) -> str:
        findings = verification.measure_size(read_plan(model, plan), job.inputs.source, exported.folder / MODEL_FILE)
        findings.save(folder)
        return f"{findings.metrics['size_mb']:,.3f} MB"

    return job.fetch("size", {"exported": exported}, build)


@stage_task
def verify(job: Job, model: Entry, plan: Entry, exported: Entry) -> Entry:
    settings, inputs, samples = job.settings, job.inputs, job.inputs.data.verify

    def build(folder: Path) -> str:
        file = exported.folder / MODEL_FILE
        verification.verify(
            read_plan(model, plan), settings.target, inputs.source, file, samples, settings.eval, inputs.device
        ).save(folder)
        return f"{len(samples)} samples in ONNX Runtime"

    scoring = dataclasses.replace(settings.eval, path=None)  # The samples count by their content.
    # Integer kernels differ between processors: one without VNNI can saturate.
    depends_on = {
        "exported": exported,
        "samples": samples.digest,
        "eval": scoring,
        "on": [job.device_name, processor()],
    }
    return job.fetch("verify", depends_on, build)


@stage_task
def latency(job: Job, exported: Entry) -> Entry:
    samples, threads = job.inputs.data.verify, job.settings.verify.threads

    def build(folder: Path) -> str:
        file = exported.folder / MODEL_FILE
        with _timing_alone():
            verification.measure_latency(job.inputs.source, file, samples, threads, job.settings.target).save(folder)
        return f"{threads} thread{'s' * (threads > 1)}"

    depends_on = {"exported": exported, "samples": samples.digest, "threads": threads, "processor": processor()}
    return job.fetch("latency", depends_on, build)


@stage_task
def publish(job: Job, exported: Entry, measured: list[Entry]) -> Result:
    findings = Findings.merged(*(Findings.load(entry.folder) for entry in measured))
    for warning in findings.warnings:
        logger.warning("%s", warning)
    files = outputs.publish(Path(job.settings.output_dir), exported.folder, findings.metrics, job.settings)
    job.tracker.log_metrics(findings.metrics)
    job.tracker.tag({"score_name": findings.score_name})
    job.tracker.log_files(files)
    return Result(findings.metrics, findings.score_name, findings.notes, files, job.tracker.run_id)


def _timing_alone() -> ExitStack:
    """Hold the machine's one timing lock, so that two runs never time their models at once."""
    stack, what = ExitStack(), "another run to finish timing its model"
    try:
        stack.enter_context(waiting_for(Path(tempfile.gettempdir()) / "quantmill-latency.lock", what))
    except PermissionError:  # The file is another user's.
        stack.enter_context(waiting_for(home() / "latency.lock", what))
    return stack
