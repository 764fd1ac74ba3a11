"""The stages in their order, each handed the store entries of those before it."""

import dataclasses
import logging

from quantmill.graph import PreparedModel
from quantmill.reexport import settings_for_plan
from quantmill.stages.findings import Findings
from quantmill.stages.search import frozen, has_work
from quantmill.stages.verification.saturation import early_warning
from quantmill.tasks import measuring, searching, stages, training
from quantmill.tasks.job import Job
from quantmill.tasks.store import Entry

logger = logging.getLogger("quantmill")


def run_stages(job: Job) -> tuple[Entry, list[Entry]]:
    """Return the export, and the entries that hold findings."""
    if job.settings.export.encodings is None:
        model, plan, findings = _make_plan(job)
    else:
        model = plan = stages.read(job)
        job.settings = settings_for_plan(stages.read_plan(model, plan), job.settings)
        findings = []
    exported = stages.export(job, model, plan)
    findings.append(measuring.size(job, model, plan, exported))
    if job.settings.verify.method != "none":
        findings += [measuring.verify(job, model, plan, exported), measuring.latency(job, exported)]
    return exported, findings


def _make_plan(job: Job) -> tuple[Entry, Entry, list[Entry]]:
    settings = job.settings
    model = stages.load(job)
    plan = stages.dispatch(job, model)
    if warning := early_warning(settings.target, lambda: stages.read_plan(model, plan)):
        logger.warning("%s", warning)
    statistics = stages.observe(job, model, plan)
    plan = stages.calibrate(job, model, plan, statistics)
    findings = []
    if settings.refine.method != "none":
        plan = stages.refine(job, model, plan, statistics)
        model = plan if PreparedModel.is_saved_in(plan.folder) else model
        findings.append(plan)
    refinement = Findings.merged(*(Findings.load(entry.folder) for entry in findings))
    if settings.search.method == "auto":
        findings.append(searching.search(job, model, plan, refinement))
        job.settings = settings = frozen(settings, Findings.load(findings[-1].folder))
    if has_work(settings, refinement):
        findings.append(plan := searching.replan(job, model, plan, refinement))
    if settings.train.method != "none":
        if settings.train.max_minutes is not None:
            job.settings = dataclasses.replace(settings, train=training.budget(job, model, plan))
        plan = training.train(job, model, plan)
        findings.append(plan)
    return model, plan, findings
